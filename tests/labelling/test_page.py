import csv
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import write_image

import satclf
from satclf import data, fewlabel
from satclf.labelling.images import render_chip_images

FORMULA_NAME, MARKUP_NAME = '=HYPERLINK("a","é")', "</script><img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture
def open_page(browser):
    context, errors = browser.new_context(offline=True), []

    def open_file(path):
        page = context.new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.goto(Path(path).absolute().as_uri())
        return page

    yield open_file
    context.close()
    assert not errors


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def type_class(page, name):
    page.keyboard.press("n")
    page.keyboard.insert_text(name)
    page.keyboard.press("Enter")


def save_table(page, directory):
    with page.expect_download() as download:
        page.keyboard.press("Control+s")
    download.value.save_as(path := directory / "Downloads" / download.value.suggested_filename)
    return path


def get_captions(page):
    return page.locator("figcaption").all_text_contents()


def test_labels_by_keyboard_survive_a_reload_and_train(open_page, run_cli, scene_pixels, tmp_path):
    fewlabel.suggest(None, "scene.tif", 30, "round1.csv", size=20, classes=[MARKUP_NAME])
    page = open_page("round1.html")
    press_keys(page, "s")
    for _ in range(29):
        left = int(page.locator(".tile.current").get_attribute("data-id").split("#")[1].split(",")[0])
        if left >= 80 and page.locator("#classes button").count() == 1:
            type_class(page, FORMULA_NAME)
        else:
            press_keys(page, "1" if left < 80 else "2")
    captions = get_captions(page)
    press_keys(page, "s")
    page.reload()
    press_keys(page, "u")
    assert get_captions(page) == captions
    assert page.locator("#progress").inner_text().startswith("29 of 30 labelled, 1 skipped")
    counts = list(map(int, page.locator("#classes b").all_text_contents()))
    table = save_table(page, tmp_path)
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert {row["label"] for row in rows} == {"", MARKUP_NAME, f"'{FORMULA_NAME}"}
    chips = data.load(table).labelled()
    assert (chips.classes, chips.count_classes().tolist()) == ([MARKUP_NAME, FORMULA_NAME], counts)
    np.testing.assert_array_equal(chips.labels, chips.pixels()[..., 2].mean(axis=(1, 2)) > 2000)
    status, _, stderr = run_cli("train", table, "--model", "ship", "--epochs", 1)
    assert (status, "1 without a label" in stderr) == (0, True)
    assert satclf.inference.facts_of("run").classes == (MARKUP_NAME, FORMULA_NAME)


def test_multiple_selection_labels_many_chips_at_once(open_page, scene_pixels):
    fewlabel.suggest(None, "scene.tif", 30, "round1.csv", size=20, classes=["a", "b"])
    page = open_page("round1.html")
    group_size = page.locator("section").first.locator(".tile").count()
    press_keys(page, "a")
    page.locator(".tile").nth(1).click(modifiers=["Control"])
    press_keys(page, "1", "2")
    assert get_captions(page) == ["a", "b", *["a"] * (group_size - 2), *[""] * (30 - group_size)]
    press_keys(page, "Shift+ArrowRight", "Shift+ArrowRight")
    type_class(page, " B ")
    assert get_captions(page)[group_size : group_size + 4] == ["b", "b", "b", ""]
    type_class(page, "typo")
    press_keys(page, "Control+z")
    assert page.locator("#classes span").all_text_contents() == ["a", "b"]
    fewlabel.suggest(None, "scene.tif", 29, "round1.csv", size=20, overwrite=True)
    page.reload()
    assert set(get_captions(page)) == {""}


def test_suspects_page_corrects_the_source(open_page, run_cli, fit_result, pattern_splits, tmp_path):
    truth = pattern_splits[2]
    for index, (pixels, label) in enumerate(zip(truth.pixels(), truth.table["label"], strict=True)):
        write_image(tmp_path / "chips" / (label if index else "rings") / f"=<b>{index:02}.png", pixels)
    satclf.save(fit_result.model, model := tmp_path / "model.keras")
    options = ["--suspects", tmp_path / "report.csv", "--out", tmp_path / "report.html"]
    assert run_cli("evaluate", model, tmp_path / "chips", *options)[0] == 0
    page = open_page(tmp_path / "report-suspects.html")
    page.locator('[data-id="rings/=<b>00.png"]').click()
    press_keys(page, "Enter", "s")
    chips = data.load([tmp_path / "chips", save_table(page, tmp_path)])
    labels = chips.table["label"][chips.table["id"].str[-6:].argsort()]
    assert labels.tolist() == truth.table["label"].tolist() != ["rings", *truth.table["label"][1:]]


@pytest.mark.parametrize("multilabel", [False, True])
def test_review_queue_page_saves_a_loadable_table(open_page, run_cli, pattern_chips, tmp_path, multilabel):
    for index, pixels in enumerate(pattern_chips.pixels()[:3]):
        write_image(tmp_path / f"new/{index}.png", pixels)
    model = satclf.models.ship(pattern_chips.shape, ["a", "b", "c"], multilabel=multilabel)
    satclf.save(model, path := tmp_path / "model.keras")
    status, stdout, _ = run_cli("predict", path, tmp_path / "new", "--review", tmp_path / "review.csv")
    assert (status, len(stdout.splitlines())) == (0, 4)
    page = open_page(tmp_path / "review.html")
    name = page.locator(".tile.current").get_attribute("data-id")
    press_keys(page, *(["1", "2", "3", "2"] if multilabel else ["3"]))
    chips = data.load(save_table(page, tmp_path)).labelled()
    assert chips.table["label"].tolist() == ["a, c" if multilabel else "c"]
    np.testing.assert_array_equal(chips.pixels()[0], pattern_chips.pixels()[int(Path(name).stem)])


def test_image_shows_stretched_surroundings_and_greys_missing_ground(scene_pixels):
    windows = {"window_left": [60, 80], "window_top": 0, "window_width": 20, "window_height": 20}
    images, ratio = render_chip_images(data.load(pd.DataFrame({"file": "scene.tif", "label": "", **windows})))
    assert (ratio, images[0].shape) == (3, (60, 60, 3))
    assert (images[0][:20] == 60).all()
    own_colour, neighbour_colour = images[0][20:40, 20:40].mean(axis=(0, 1)), images[0][20:, 40:].mean(axis=(0, 1))
    assert own_colour[0] > 200 > 100 > own_colour[2]
    assert neighbour_colour[2] > 200 > 100 > neighbour_colour[0]
