import json

import numpy as np
import pytest
from helpers import (
    get_labels_by_id,
    make_course_document,
    make_noise,
    make_xview_feature,
    write_image,
    write_json,
    write_raster,
)
from hypothesis import given
from hypothesis import strategies as st

import satclf
from satclf import InputError, Notice, data
from satclf.data.sources import BoxSource

SCENE = make_noise((100, 200, 3))


def make_coco_document(*boxes):
    return {
        "images": [{"id": 5, "file_name": "a.png"}],
        "categories": [{"id": 1, "name": "ship"}, {"id": 7, "name": "no"}],
        "annotations": [{"image_id": 5, "category_id": category, "bbox": box} for category, box in boxes],
    }


def test_crop_is_square_window_around_box(tmp_path):
    write_image(tmp_path / "images" / "a.png", SCENE)
    path = write_json(tmp_path / "a.json", make_coco_document((1, [40, 30, 20, 10]), (7, [0, 0, 20, 20])))
    chips = data.load(path, size=30, margin=0.25)
    assert get_labels_by_id(chips) == {"images/a.png#40,30,60,40": "ship", "images/a.png#0,0,20,20": "no"}
    assert chips.table["group"].tolist() == ["images/a.png"] * 2
    np.testing.assert_array_equal(chips.pixels()[0], SCENE[20:50, 35:65])
    np.testing.assert_array_equal(chips.pixels()[1], np.pad(SCENE[:25, :25], [(5, 0), (5, 0), (0, 0)], "edge"))
    assert len(chips.select(["a"])) == 2


@given(
    corner=st.tuples(st.integers(0, 500), st.integers(0, 500)),
    extent=st.tuples(st.integers(1, 300), st.integers(1, 300)),
    size=st.tuples(st.integers(16, 128), st.integers(16, 128)),
    margin=st.floats(0, 1),
)
def test_window_is_centred_contains_box_and_keeps_aspect_ratio(corner, extent, size, margin):
    (left, top), (width, height) = corner, extent
    window = BoxSource([], np.array([[left, top, left + width, top + height]])).get_window(0, (900, 900), size, margin)
    for start, length, box_start, box_length in zip(window[:2], window[2:], (top, left), (height, width), strict=True):
        assert abs(start + length / 2 - (box_start + box_length / 2)) <= 0.5
        assert length >= box_length * (1 + 2 * margin) - 0.5
    assert abs(window[2] * size[1] - window[3] * size[0]) <= sum(size) / 2


def test_source_image_is_decoded_once(tmp_path, monkeypatch):
    write_image(tmp_path / "a.png", SCENE, format="JPEG")
    document = make_coco_document(*((1, [x, 10, 20, 20]) for x in range(0, 100, 10)))
    chips = data.load(write_json(tmp_path / "a.json", document))
    simplejpeg = satclf.raster.decoders.simplejpeg
    decode, calls = simplejpeg.decode_jpeg, []
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *args, **kwargs: calls.append(1) or decode(*args, **kwargs))
    assert sum(len(chips[index].pixels()) for index in range(10)) == 10
    assert len(calls) == 1


def test_xview_clips_boxes_and_counts_skipped_ones(tmp_path):
    write_raster(tmp_path / "10.tif", SCENE)
    features = [
        make_xview_feature("10.tif", 18, "10,10,30,30"),
        make_xview_feature("10.tif", 73, "180,-15,230,20"),
        make_xview_feature("10.tif", 75, "1,1,9,9"),
        make_xview_feature("10.tif", 82, "1,1,9,9"),
        make_xview_feature("10.tif", 15, "1,1,9,9"),
        make_xview_feature("1395.tif", 18, "1,1,9,9"),
        make_xview_feature("10.tif", 18, []),
        make_xview_feature("10.tif", 18, "300,300,320,320"),
    ]
    path = write_json(tmp_path / "xView_train.geojson", {"type": "FeatureCollection", "features": features})
    counts = "6 boxes .*: 2 of an unknown class; 1 of an unselected class; 1 whose image is missing; 1 with no box"
    with pytest.warns(Notice, match=counts):
        chips = data.load(path, size=20, margin=0)
    assert get_labels_by_id(chips) == {"10.tif#10,10,30,30": "Small car", "10.tif#180,0,200,20": "Building"}
    np.testing.assert_array_equal(chips.pixels(), [SCENE[10:30, 10:30], SCENE[:20, 180:]])
    assert data.load(path, classes=[15, "small car"]).classes == ["Helicopter", "Small car"]
    with pytest.raises(InputError, match="xView has no class Boat"):
        data.load(path, classes=["Boat"])


def test_both_xview_course_formats_load_crops_unchanged(tmp_path):
    files = {"xview_train/Bus/a.tif": "Bus", "xview_train/Truck/b.tif": "Truck"}
    pixels = [make_noise((24, 24, 3), seed=seed) for seed in range(2)]
    for name, chip in zip(files, pixels, strict=True):
        write_raster(tmp_path / name, chip)
    coco_document = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(files)],
        "annotations": [{"image_id": index, "category_id": 19 + index, "bbox": [0, 0, 24, 24]} for index in range(2)],
        "categories": [{"id": 19, "name": "Bus"}, {"id": 20, "name": "Truck"}],
    }
    for document in (make_course_document(files, 24), coco_document):
        chips = data.load(write_json(tmp_path / "ann.json", document), size=24)
        assert chips.table["label"].tolist() == ["Bus", "Truck"]
        np.testing.assert_array_equal(chips.pixels(), pixels)


@pytest.mark.parametrize("names", ["names: [ship, no]", "names:\n  0: ship\n  1: no"])
@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_yolo_reads_boxes_polygons_and_splits(tmp_path, names, layout):
    lines = {"train": "0 0.25 0.35 0.1 0.1\r\n\r\n", "val": "1 0.2 0.3 0.3 0.3 0.3 0.4 0.2 0.4"}
    for split, line in lines.items():
        write_image(tmp_path / layout.format(kind="images", split=split) / "a.png", SCENE)
        (tmp_path / layout.format(kind="labels", split=split)).mkdir(parents=True)
        (tmp_path / layout.format(kind="labels", split=split) / "a.txt").write_text(line)
    (tmp_path / "data.yaml").write_text(names)
    for source in (tmp_path, tmp_path / "data.yaml"):
        chips = data.load(source, size=20, margin=0)
        assert chips.table[["label", "split"]].to_numpy().tolist() == [["ship", "train"], ["no", "val"]]
        np.testing.assert_array_equal(chips.pixels(), [SCENE[25:45, 40:60]] * 2)


def test_invalid_yolo_line_error_names_line_number(tmp_path):
    write_image(tmp_path / "a.png", SCENE)
    (tmp_path / "classes.txt").write_text("ship\n")
    (tmp_path / "a.txt").write_text("0 .5 .5 .1 .1\n0 40 30 20 10\n")
    with pytest.raises(InputError, match=r"Line 2 of .*a\.txt"):
        data.load(tmp_path)


def test_missing_images_error_names_images_option(tmp_path):
    with pytest.raises(InputError, match="images="):
        data.load(write_json(tmp_path / "a.json", make_coco_document((1, [0, 0, 5, 5]))))


@pytest.mark.parametrize("document", [[], {}, {"images": [{}], "annotations": [{}]}, 3])
def test_unrecognised_json_is_rejected(tmp_path, document):
    with pytest.raises(InputError, match="is not COCO"):
        data.load(write_json(tmp_path / "a.json", document))


def test_vhr10_splits_by_image_with_every_class_in_every_split(real_data):
    chips = data.load(real_data / "vhr10" / "annotations.json")
    assert len(chips) == 1550
    for seed in range(3):
        splits = chips.split(seed=seed)
        assert sum(split.table["group"].nunique() for split in splits) == chips.table["group"].nunique()
        assert all(len(set(split.labels)) == 10 for split in splits)


def test_real_xview_course_file_lists_labelled_crops(real_data, tmp_path):
    path = real_data / "xview_course" / "xview_ann_test.json"
    names = [image["filename"] for image in json.loads(path.read_text())["images"].values()][:20]
    for name in names:
        write_raster(tmp_path / name, make_noise((224, 224, 3)))
    assert data.load(path, images=tmp_path).table["label"].tolist() == [name.split("/")[1] for name in names]


def test_boxes_scale_with_resized_image_unless_aspect_ratio_differs(tmp_path):
    write_image(tmp_path / "a.png", SCENE)
    document = make_coco_document((1, [80, 60, 40, 40]))
    document["images"][0] |= {"width": 400, "height": 200}
    chips = data.load(write_json(tmp_path / "a.json", document), size=20, margin=0)
    np.testing.assert_array_equal(chips.pixels()[0], SCENE[30:50, 40:60])
    document["images"][0]["height"] = 400
    with pytest.raises(InputError, match="400×400, but it is 200×100"):
        data.load(write_json(tmp_path / "a.json", document))


def test_yolo_reads_darknet_layout(tmp_path):
    write_image(tmp_path / "obj_train_data" / "a.png", SCENE)
    (tmp_path / "obj_train_data" / "a.txt").write_text("1 .5 .5 .1 .1")
    (tmp_path / "obj.names").write_text("ship\nplane\n")
    assert data.load(tmp_path).classes == ["plane"]
