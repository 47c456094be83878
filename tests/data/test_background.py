import numpy as np
import pandas as pd
import pytest
from helpers import make_course_document, make_xview_feature, write_image, write_image_tree, write_json

from satclf import InputError, Notice, data

IMAGE_NAMES = [f"{index}.png" for index in range(6)]
SHIPS = [(10, 10, 30, 20), (150, 20, 162, 32), (60, 60, 90, 90)]  # Left, top, right and bottom.
QUAY = (0, 120, 200, 160)


@pytest.fixture
def directory(tmp_path):
    """Images of 200×160 pixels, which are black but for the annotated boxes."""
    pixels = np.zeros((160, 200, 3), "uint8")
    for left, top, right, bottom in (*SHIPS, QUAY):
        pixels[top:bottom, left:right] = 255
    for name in IMAGE_NAMES:
        write_image(tmp_path / name, pixels)
    return tmp_path


def make_table():
    rows = [(name, "quay" if box == QUAY else "ship", *box) for name in IMAGE_NAMES for box in (*SHIPS, QUAY)]
    return pd.DataFrame(rows, columns=["file", "label", "xmin", "ymin", "xmax", "ymax"])


def write_coco_with_crowds(directory):
    annotations = [
        {"image_id": name, "category_id": "ship", "bbox": [x0, y0, x1 - x0, y1 - y0], "iscrowd": int(label == "quay")}
        for name, label, x0, y0, x1, y1 in make_table().to_numpy().tolist()
    ]
    images = [{"id": name, "file_name": name} for name in IMAGE_NAMES]
    return write_json(directory / "a.json", {"images": images, "annotations": annotations}), None


def write_xview(directory):
    features = [
        make_xview_feature(name, 41 if label == "ship" else 77, ",".join(map(str, box)))  # 77 is not a default class.
        for name, label, *box in make_table().to_numpy().tolist()
    ]
    return write_json(directory / "a.geojson", {"features": features}), None


def write_csv(directory):
    make_table().to_csv(directory / "a.csv", index=False)
    return directory / "a.csv", ["ship"]


def write_yolo(directory):
    (directory / "classes.txt").write_text("ship\nquay")
    for name, label, x0, y0, x1, y1 in make_table().to_numpy().tolist():
        with (directory / name).with_suffix(".txt").open("a") as file:
            print(int(label == "quay"), (x0 + x1) / 400, (y0 + y1) / 320, (x1 - x0) / 200, (y1 - y0) / 160, file=file)
    return directory, ["ship", "background"]


def write_voc(directory):
    for name, rows in make_table().groupby("file"):
        objects = "".join(
            f"<object><name>{label}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin><xmax>{x1}</xmax>"
            f"<ymax>{y1}</ymax></bndbox></object>"
            for _, label, x0, y0, x1, y1 in rows.to_numpy().tolist()
        )
        (directory / name).with_suffix(".xml").write_text(f"<annotation>{objects}</annotation>")
    return directory, ["ship"]


def select_background(chips):
    return chips[(chips.table["label"] == "background").to_numpy()]


@pytest.mark.parametrize("size", [32, (24, 40)])
@pytest.mark.parametrize("write_labels", [write_coco_with_crowds, write_xview, write_csv, write_yolo, write_voc])
def test_background_has_sizes_of_selected_boxes_and_shows_no_annotated_pixel(directory, write_labels, size):
    source, classes = write_labels(directory)
    with pytest.warns(Notice, match="Skipped 6"):
        chips = data.load(source, classes=classes, size=size, background=True)
    background = select_background(chips)
    assert (len(chips.classes), len(chips) - len(background)) == (2, 18)
    assert 36 < len(background) <= 54
    assert not background.pixels().any()
    assert chips.table["id"].is_unique
    boxes = background.table["id"].str.extract(r"#(\d+),(\d+),(\d+),(\d+)").to_numpy(int)
    assert set(map(tuple, boxes[:, 2:] - boxes[:, :2])) == {(20, 10), (12, 12), (30, 30)}
    assert (boxes[:, 2:] <= (200, 160)).all()


def test_background_is_independent_of_row_order(directory):
    tables = make_table(), make_table().sample(frac=1, random_state=0)
    first, second = (select_background(data.load(table, images=directory, background=True)) for table in tables)
    assert sorted(first.table["id"]) == sorted(second.table["id"])


def test_background_has_group_and_split_of_its_image(directory):
    splits = dict(zip(IMAGE_NAMES, ["train", "val", "test"] * 2, strict=True))
    table = make_table().assign(group=lambda rows: "scene " + rows["file"], split=lambda rows: rows["file"].map(splits))
    chips = data.load(table, images=directory, background=True)
    for name, subset in zip(("train", "val", "test"), chips.split(), strict=True):
        rows = select_background(subset).table
        images = rows["id"].str.partition("#")[0]
        assert set(images.map(splits)) == {name}
        assert rows["group"].tolist() == ("scene " + images).tolist()


def test_unreadable_image_gets_no_background(directory):
    (directory / "0.png").write_bytes(b"damaged")
    chips = data.load(make_table(), images=directory, background=True)
    assert set(select_background(chips).table["group"]) == set(IMAGE_NAMES[1:])


def test_inspect_command_takes_background_option(directory, run_cli):
    status, stdout, _ = run_cli("inspect", write_csv(directory)[0], "--background")
    assert (status, "background" in stdout) == (0, True)


def test_existing_background_class_is_refused(directory):
    with pytest.raises(InputError, match="already have the class background"):
        data.load(make_table().replace({"quay": "Background"}), images=directory, background=True)


def test_sources_without_single_label_boxes_are_refused(directory):
    with pytest.raises(InputError, match="needs bounding boxes"):
        data.load(write_image_tree(directory / "chips", "a/1.png", "b/2.png"), background=True)
    with pytest.raises(InputError, match="with one label each"):
        data.load(make_table(), images=directory, multilabel=True, background=True)


def test_images_without_free_region_are_refused(tmp_path):
    write_image_tree(tmp_path, "a.png", "b.png")
    path = write_json(tmp_path / "a.json", make_course_document({"a.png": "Bus", "b.png": "Truck"}, 16))
    with pytest.raises(InputError, match="no region without a box"):
        data.load(path, background=True)
