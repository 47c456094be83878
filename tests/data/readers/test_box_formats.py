import shutil

import numpy as np
import pytest
from helpers import get_labels_by_id, make_noise, write_image, write_image_tree, write_json

from satclf import InputError, Notice, data

SCENE = make_noise((100, 200, 3))
EXPECTED_BOXES = {"a.png#40,30,60,40": "ship", "a.png#100,50,140,90": "plane"}


def write_files(root, contents):
    """Write each text, or `SCENE` for None."""
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        write_image(root / name, SCENE) if text is None else (root / name).write_text(text)
    return root


def make_voc_document(*objects, size=(200, 100)):
    template = (
        "<object><name>{}</name><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
    )
    header = "<filename>stale.jpg</filename><size><width>{}</width><height>{}</height></size>".format(*size)
    return f"<annotation>{header}{''.join(template.format(*values) for values in objects)}</annotation>"


def make_yolo_files(root, split="train", count=2, line="0 .25 .35 .1 .1"):
    images = {f"{root}/images/{split}/{index}.png": None for index in range(count)}
    return images | {f"{root}/labels/{split}/{index}.txt": line for index in range(count)}


@pytest.mark.parametrize(
    ("header", "first", "second"),
    [
        ("xmin,ymin,xmax,ymax", "40,30,60,40", "100,50,140,90"),
        ("XMin,XMax,YMin,YMax", "40,60,30,40", "100.0,140.0,50.0,90.0"),
        ("x1,y1,x2,y2", "40,30,60,40", "100,50,140,90"),
        ("left,top,right,bottom", "40,30,60,40", "100,50,140,90"),
        ("x,y,width,height", "40,30,20,10", "100,50,40,40"),
        ("x_center,y_center,w,h", "50,35,20,10", "120,70,40,40"),
        ("x1,y1,x2,y2,x3,y3,x4,y4", "50,30,60,35,50,40,40,35", "100,50,140,50,140,90,100,90"),
        ("width,height,xmin,ymin,xmax,ymax", "400,200,80,60,120,80", "400,200,200,100,280,180"),
        ("xmin,ymin,xmax,ymax,width,height", "40,30,60,40,20,10", "100,50,140,90,40,40"),
        ("bbox_x,bbox_y,bbox_width,bbox_height,width,height", "40,30,20,10,200,100", "100,50,40,40,200,100"),
    ],
)
def test_box_table_spellings_give_equal_crops(tmp_path, header, first, second):
    write_files(tmp_path, {"a.png": None, "b.csv": f"image,{header},class\na.png,{first},ship\na.png,{second},plane\n"})
    chips = data.load(tmp_path / "b.csv", size=40, margin=0)
    assert get_labels_by_id(chips) == EXPECTED_BOXES
    np.testing.assert_array_equal(chips.pixels()[1], SCENE[50:90, 100:140])


def test_box_table_keeps_columns_and_unlabelled_boxes(tmp_path):
    rows = "a,1,1,9,9,x,1,s1\na,,,,,,1,s1\nb,1,1,9,9,,0,\n"
    write_files(tmp_path, {"a.png": None, "b.png": None, "t.csv": "file,x1,y1,x2,y2,label,is_valid,scene\n" + rows})
    with pytest.warns(Notice, match="1 with no box"):
        chips = data.load(tmp_path / "t.csv")
    assert chips.labels.tolist() == [0, -1]
    assert chips.table[["group", "split"]].to_numpy().tolist() == [["s1", "val"], ["b.png", "train"]]
    assert len(data.load(tmp_path / "t.csv", labelled=False)) == 2


@pytest.mark.parametrize("extent", ["500000,4000000,502000,4001000", "12.1,45.2,12.12,45.21"])
def test_ground_extent_columns_are_not_boxes(tmp_path, extent):
    write_files(tmp_path, {"a.png": None, "t.csv": f"file,xmin,ymin,xmax,ymax,label\na.png,{extent},x\n"})
    with pytest.warns(Notice, match="read whole"):
        assert get_labels_by_id(data.load(tmp_path / "t.csv")) == {"a.png": "x"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("file,x1,y1,x2,y2,label\na,.1,.1,.5,.5,x\n", "fractions from 0 to 1"),
        ("file,x1,y1,x2,y2,label\na,1,1,9,l0,x\na,1,1,9,9,x\na,1,,9,9,x\n", r"Row 2 .*l0.*row 4"),
        ('file,bbox,label\na,"[1,1,9,9]",x\na,"[5,5,9,9]",x\n', "more than one bbox.*xmin"),
    ],
)
def test_invalid_box_tables_are_rejected(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        data.load(write_files(tmp_path, {"a.png": None, "t.csv": text}) / "t.csv")


@pytest.mark.parametrize(("images", "labels"), [("JPEGImages/", "Annotations/"), ("", ""), ("x/", "y/")])
def test_voc_layouts_give_equal_boxes(tmp_path, images, labels):
    document = make_voc_document(("ship", 40, 30, 60, 40), ("plane", 100, 50, 140.0, 90))
    root = write_files(tmp_path / "set", {f"{images}a.png": None, f"{labels}a.xml": document})
    for source in (shutil.make_archive(root, "zip", root), root):
        chips = data.load(source)
        assert get_labels_by_id(chips) == {images + key: label for key, label in EXPECTED_BOXES.items()}
    assert chips.records.label_paths == [str(root / f"{labels}a.xml")]
    for source in (root / labels, root / f"{labels}a.xml"):
        assert get_labels_by_id(data.load(source, images=root / images)) == EXPECTED_BOXES


def test_voc_reads_image_sets_and_ignores_other_images(tmp_path):
    files = {"ImageSets/Main/train.txt": "a\n", "ImageSets/Main/val.txt": "b\n", "ImageSets/Main/x_val.txt": "a -1"}
    for stem in "ab":
        files |= {f"JPEGImages/{stem}.jpg": None, f"Previews/{stem}.png": None}
        files[f"Annotations/{stem}.xml"] = make_voc_document(("x", 1, 1, 9, 9))
    table = data.load(write_files(tmp_path, files)).table
    assert table[["group", "split"]].to_numpy().tolist() == [["JPEGImages/a.jpg", "train"], ["JPEGImages/b.jpg", "val"]]


def test_voc_oriented_box_gives_its_bounds(tmp_path):
    box = "<robndbox><cx>50</cx><cy>35</cy><w>10</w><h>20</h><angle>1.570796</angle></robndbox>"
    write_files(tmp_path, {"a.png": None, "a.xml": f"<annotation><object><name>x</name>{box}</object></annotation>"})
    assert data.load(tmp_path).table["id"].tolist() == ["a.png#40,30,60,40"]


def test_invalid_voc_files_are_reported_together(tmp_path):
    with pytest.raises(InputError, match=r"2 invalid XML files: a\.xml .*b\.xml"):
        data.load(write_files(tmp_path, {"a.png": None, "a.xml": "<annotation>", "b.xml": ""}))


@pytest.mark.parametrize("labels", ["labelTxt-v1.5", "labels", "annfiles"])
def test_dota_reads_bounds_classes_and_splits(tmp_path, labels):
    lines = {
        "train": "imagesource:GoogleEarth\r\ngsd:0.1\r\n50 30 60 35 50 40 40 35 storage tank 0\r\n",
        "val": "100.0 50.0 140.0 50.0 140.0 90.0 100.0 90.0 plane",
    }
    for split, text in lines.items():
        write_files(tmp_path, {f"{split}/images/a.png": None, f"{split}/{labels}/a.txt": text})
    assert data.load(tmp_path).table[["id", "label", "split"]].to_numpy().tolist() == [
        ["train/images/a.png#40,30,60,40", "storage tank", "train"],
        ["val/images/a.png#100,50,140,90", "plane", "val"],
    ]
    write_files(tmp_path, {f"val/{labels}/a.txt": "1 2 3 x\n\n1 2 y"})
    with pytest.raises(InputError, match=r"2 lines .*Line 1 .*Line 3"):
        data.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("mine.yaml", "path: mine\ntrain: images/train\nval: [images/held]"),
        ("mine.yaml", "path: C:\\datasets\\mine\\\ntrain: images\\train\nval: images/held\ntest:"),
        ("mine.yaml", "train: mine/images/train\nval: ./mine/images/held/"),
        ("configs/x.yml", "path: ../mine\ntrain: images/train\nval: images/held"),
        ("configs/x.yml", "train: ../mine/images/train\nval: ../mine/images/held"),
        ("mine/ships.yaml", "path: /content/set\ntrain: /content/set/images/train\nval: ../images/held"),
        ("mine/ships.yaml", "train: lists/fit.txt\nval: images/held"),
    ],
)
def test_yolo_data_file_selects_images_and_splits(tmp_path, name, config):
    files = make_yolo_files("mine") | make_yolo_files("mine", "held", 1) | make_yolo_files("other", count=3)
    files |= {name: f"{config}\nnames: [ship]", "mine/lists/fit.txt": "/old/images/train/0.png\n./train/1.png"}
    chips = data.load(write_files(tmp_path, files) / name)
    assert (chips.classes, chips.table["split"].tolist()) == (["ship"], ["val", "train", "train"])
    assert str(tmp_path / name) in chips.records.label_paths
    assert str(tmp_path / "mine/labels/held/0.txt") in chips.records.label_paths


def test_yolo_missing_path_among_several_data_sets_is_rejected(tmp_path):
    config = {"x.yaml": "path: gone\ntrain: images/train\nnames: [ship]"}
    with pytest.raises(InputError, match="path: gone"):
        data.load(write_files(tmp_path, make_yolo_files("a") | make_yolo_files("b") | config) / "x.yaml")


def test_yolo_class_names_come_from_any_yaml_or_class_file(tmp_path):
    root = write_files(tmp_path / "set", make_yolo_files(".") | {"ships.yaml": "nc: 1", "hyp.yaml": "lr0: 0.1"})
    assert data.load(root / "ships.yaml").classes == ["0"]
    assert data.load(write_files(root, {"classes.txt": "boat"})).classes == ["boat"]
    write_files(root, {"ships.yaml": "path: .\ntrain: images/train\nnames: [ship]"})
    assert data.load(root).classes == data.load(shutil.make_archive(root, "zip", tmp_path, "set")).classes == ["ship"]
    with pytest.raises(InputError, match=r"planes\.yaml, ships\.yaml"):
        data.load(write_files(root, {"planes.yaml": "names: [plane]"}))


@pytest.mark.parametrize(
    ("keypoints", "config"), [(".7 .65 2 0 0 0", ""), (".7 .65 1", ""), (".7 .65 .7 .75", "kpt_shape: [2, 2]")]
)
def test_yolo_keypoints_are_ignored(tmp_path, keypoints, config):
    files = make_yolo_files(".", count=1, line=f"0 .7 .7 .2 .2 {keypoints}") | {"data.yaml": f"nc: 1\n{config}"}
    assert data.load(write_files(tmp_path, files)).table["id"].tolist() == ["images/train/0.png#120,60,160,80"]


def test_yolo_keypoints_without_flags_or_shape_are_rejected(tmp_path):
    with pytest.raises(InputError, match="kpt_shape"):
        data.load(write_files(tmp_path, make_yolo_files(".", line="0 .7 .7 .2 .2 .7 .65 .7 .75")))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.png": None, "a.json": '{"version": "5", "shapes": []}'}, "LabelMe"),
        ({"images/a.png": None, "annotations.xml": "<annotations><image/></annotations>"}, "CVAT"),
        ({"image_2/a.png": None, "label_2/a.txt": "Car" + " 0.5" * 14}, "KITTI"),
        ({"images/a.png": None, "annotations/a.txt": "684,8,273,116,0,0,0,0\n"}, "VisDrone"),
        ({"images/a.png": None, "truth/a.mat": "?"}, r"not recognised \(truth/a\.mat"),
        ({"train/images/a.png": None, "val/images/a.png": None, "val/x.json": "{}"}, r"val/x\.json"),
        ({"images/a.png": None, "previews/a.png": None}, "'images' is not a class"),
    ],
)
def test_unread_layout_is_rejected_by_name(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        data.load(write_files(tmp_path, files))
    assert data.load(tmp_path, labelled=False).classes == []


def test_images_directory_without_annotations_is_unlabelled(tmp_path):
    assert data.load(write_files(tmp_path, {"images/a.png": None, "README.txt": "Tiles"})).labels.tolist() == [-1]


def load_coco(directory, annotations, image_ids=(1, 2, 3)):
    document = {
        "images": [{"id": key, "file_name": f"{stem}.png"} for key, stem in zip(image_ids, "abc", strict=True)],
        "categories": [{"id": 1, "name": "ship"}, {"id": 2, "name": "plane"}],
        "annotations": [{"image_id": 1, "category_id": 1} | annotation for annotation in annotations],
    }
    return data.load(write_json(write_image_tree(directory, "a.png", "b.png", "c.png") / "coco.json", document))


def test_coco_repeated_image_id_and_fractional_boxes_are_rejected(tmp_path):
    with pytest.raises(InputError, match="repeated image id 1"):
        load_coco(tmp_path, [{"bbox": [1, 1, 5, 5]}], image_ids=(1, 2, "1"))
    with pytest.raises(InputError, match="fractions from 0 to 1"):
        load_coco(tmp_path, [{"bbox": [0.1, 0.1, 0.5, 0.5]}])


def test_coco_values_may_be_text_or_floats(tmp_path):
    annotations = [
        {"bbox": ["1", "1", "5", "5"], "iscrowd": "0", "image_id": "2", "category_id": 2.0},
        {"bbox": [1, 1, 5, 5], "iscrowd": "1"},
        {"segmentation": [[2, 2, 9, 3, 4, 8]], "iscrowd": "false"},
    ]
    assert get_labels_by_id(load_coco(tmp_path, annotations)) == {"b.png#1,1,6,6": "plane", "a.png#2,2,9,8": "ship"}


def test_coco_without_geometry_gives_whole_images(tmp_path):
    annotations = [{}, {"image_id": 2, "category_id": 2, "bbox": []}]
    chips = load_coco(tmp_path, annotations)
    assert (get_labels_by_id(chips), chips.shape) == ({"a.png": "ship", "b.png": "plane", "c.png": None}, (16, 16, 3))
    assert load_coco(tmp_path, [*annotations, {"category_id": 2}]).records.tags.tolist() == [[1, 1], [1, 0], [-1, -1]]


@pytest.mark.parametrize(("val", "expected"), [("images/held", ["val", "train"]), ("images", ["train", "train"])])
def test_yolo_image_in_two_splits_is_held_out_unless_no_training_image_remains(tmp_path, val, expected):
    files = make_yolo_files(".", count=1) | make_yolo_files(".", "held", 1)
    with pytest.warns(Notice, match="Several splits"):
        chips = data.load(write_files(tmp_path, files | {"data.yaml": f"train: images\nval: {val}\nnc: 1"}))
    assert chips.table["split"].tolist() == expected
