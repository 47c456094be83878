import json
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import UTM, make_noise, write_raster

import satclf
from satclf import InputError, Notice, data, fewlabel
from satclf.inference.predictor import Predictor
from satclf.labelling import tiling
from satclf.raster import ReadOptions


def fill_labels(path):
    table = pd.read_csv(path)
    table.assign(label=np.where(table["window_left"] < 80, "red", "blue")).to_csv(path, index=False)
    return set(zip(table["window_top"], table["window_left"], strict=True))


def parse_commands(stdout):
    return [shlex.split(line)[1:] for line in stdout.splitlines() if line.startswith("  satclf ")]


def test_printed_commands_train_on_every_round(run_cli, scene_pixels):
    status, stdout, stderr = run_cli("suggest", "scene.tif", "--size", 20, "-n", 20, "--out", "round1.csv")
    assert (status, "Skipped 6 tiles of 48" in stderr) == (0, True)
    first_windows, (train, suggest) = fill_labels("round1.csv"), parse_commands(stdout)
    assert run_cli(*train, "--model", "ship", "--epochs", 2)[0] == 0
    train = parse_commands(run_cli(*suggest)[1])[0]
    windows = first_windows | fill_labels("round2.csv")
    assert len(windows) == 40
    assert windows <= {(top, left) for top in range(0, 120, 20) for left in range(20, 160, 20)}
    assert run_cli(*train, "--epochs", 15)[0] == 0
    ids = {path: set(path.read_text().split()) for path in Path().glob("run?/split-*.txt")}
    assert sum(len(ids[Path(f"run2/split-{name}.txt")]) for name in ("train", "val", "test")) == 40
    assert ids[Path("run1/split-train.txt")] | ids[Path("run1/split-val.txt")] <= ids[Path("run2/split-train.txt")]
    assert json.loads(Path("run2/metrics.json").read_text())["accuracy"] == 1
    assert "by spatial block" in Path("run2/report.html").read_text()
    spec = satclf.inference.facts_of("run2")
    assert (spec.shape, spec.input.is_per_pixel, round(spec.input.resolution)) == ((20, 20, 3), False, 10)
    status, _, stderr = run_cli("suggest", "scene.tif", "--model", "run2", "--exclude", "round1.csv", "round2.csv")
    assert (status, "only 2 tiles are left" in stderr) == (0, True)
    assert len(windows | fill_labels("to-label.csv")) == 42


def test_band_files_are_one_scene_and_overlapping_tiles_are_excluded(scene_pixels, tmp_path):
    for name, index in (("B04", 0), ("B03", 1), ("B02", 2)):
        write_raster(tmp_path / f"bands/{name}.tif", scene_pixels[..., [index]], nodata=0, **UTM)
    header = "file,label,window_left,window_top,window_width,window_height"
    Path("earlier.csv").write_text(f"{header}\nbands,,30,0,200,100\n")
    with pytest.warns(Notice, match="only 7 tiles are left"):
        fewlabel.suggest(None, "bands", 10, "labels/next.csv", size=20, exclude="earlier.csv", bands=["B04", "B02"])
    table, chips = pd.read_csv("labels/next.csv"), data.load("labels/next.csv", bands=["B04", "B03", "B02"])
    assert set(table["window_top"]) == {100}
    np.testing.assert_array_equal(chips.pixels(), [scene_pixels[100:120, x : x + 20] for x in table["window_left"]])


def test_large_scene_is_sampled_until_the_pool_is_full(scene_pixels, monkeypatch):
    monkeypatch.setattr(tiling, "MAX_POOL_LIMIT", 50)
    with pytest.warns(Notice, match="has 825 tiles"):
        pool = tiling.tile_scene("scene.tif", 5, ReadOptions())
    assert 45 <= len(pool) <= 50
    assert pool.pixels().all()


def test_later_round_predicts_a_shortlist_of_uncertain_tiles(tmp_path, monkeypatch):
    pixels = make_noise((60 * 18, 60 * 18, 3)) // 8
    redness = np.random.default_rng(0).uniform(0, 200, (60, 60)).repeat(18, axis=0).repeat(18, axis=1)
    pixels[..., 0] += redness.astype("uint8")
    scene = write_raster(tmp_path / "scene.tif", pixels)
    pool = tiling.tile_scene(scene, 18, ReadOptions())
    train = pool[::12].with_labels((redness[::18, ::18].ravel()[::12] > 100).astype(int), ["dark", "red"])
    model = satclf.train.fit("ship", train, epochs=8, augment=False, verbose=False).model
    complete, counts, predict_chips = fewlabel.suggest(model, scene, 5), [], Predictor.predict_chips

    def count_chips(predictor, chips, *arguments, **options):
        counts.append(len(chips))
        return predict_chips(predictor, chips, *arguments, **options)

    monkeypatch.setattr(Predictor, "predict_chips", count_chips)
    shortlisted = fewlabel.suggest(model, scene, 5)
    assert sum(counts) == 700
    confidence = satclf.predict(model, pool)["confidence"]
    assert confidence[[*complete.index, *shortlisted.index]].max() < confidence.quantile(0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "size="),
        ({"size": 500}, "smaller than one tile"),
        ({"size": 0}, "whole number from 1"),
        ({"size": 20, "margin": 1}, "takes no margin"),
        ({"size": 20, "out": "taken.csv"}, "taken.html already exists"),
    ],
)
def test_invalid_request_names_the_remedy(scene_pixels, options, message):
    Path("taken.html").write_text("notes")
    with pytest.raises(InputError, match=message):
        fewlabel.suggest(None, "scene.tif", 2, **options)


def test_scene_without_data_is_refused(tmp_path):
    with pytest.raises(InputError, match="nodata or blank"):
        fewlabel.suggest(None, write_raster(tmp_path / "a.tif", np.zeros((40, 40, 3), "uint8")), 1, size=20)


def test_directory_with_size_is_still_a_pool_of_resized_chips(run_cli, fit_result, pattern_directory, tmp_path):
    satclf.save(fit_result.model, model := tmp_path / "model.keras")
    first, second = tmp_path / "a.csv", tmp_path / "b.csv"
    stdout = run_cli("suggest", pattern_directory, "--size", 24, "-n", 5, "--model", model, "--out", first)[1]
    assert parse_commands(stdout)[0][:3] == ["train", "EARLIER_LABELS", str(first)]
    fewlabel.suggest(model, pattern_directory, 5, second, exclude=first)
    assert len(data.load([first, second])) == 10
