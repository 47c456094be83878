import shutil
import zipfile

import numpy as np
import pytest
from helpers import get_labels_by_id, make_noise, write_image_tree, write_raster

from satclf import InputError, Notice, data


@pytest.fixture(params=["directory", "zip"])
def load_tree(request, tmp_path):
    def write_and_load(*names, **options):
        root = write_image_tree(tmp_path / "data", *names)
        source = shutil.make_archive(root, "zip", root) if request.param == "zip" else root
        return data.load(source, **options)

    return write_and_load


@pytest.mark.parametrize("wrapper", ["", "EuroSAT_RGB/", "EuroSAT_RGB/2750/"])
def test_classes_are_found_inside_wrapper_directories(load_tree, wrapper):
    chips = load_tree(f"{wrapper}sea/1.png", f"{wrapper}land/2.JPG", f"{wrapper}land/more/3.Tiff")
    assert chips.classes == ["land", "sea"]
    assert chips.labels.tolist() == [0, 0, 1]
    assert chips.pixels().shape == (3, 16, 16, 3)


def test_system_files_are_ignored_and_unsupported_files_are_counted(tmp_path, load_tree):
    write_image_tree(tmp_path / "data", "sea/1.png", "sea/old.bmp")
    for name in ("sea/Thumbs.db", "sea/1.png.aux.xml", "sea/._1.png", ".DS_Store"):
        (tmp_path / "data" / name).write_text("ignored")
    with pytest.warns(Notice, match=r"Skipped 1 file of .*: 1 \.bmp"):
        chips = load_tree(
            "land/2.png", ".ipynb_checkpoints/3.png", "__MACOSX/sea/1.png", "sea/.ipynb_checkpoints/1.png"
        )
    assert get_labels_by_id(chips) == {"land/2.png": "land", "sea/1.png": "sea"}


@pytest.mark.parametrize(
    "layout", ["{split}/{label}", "set/{split}/{label}", "{label}/{split}", "{split}/{split}/{label}"]
)
def test_predefined_splits_are_kept_and_never_become_classes(load_tree, layout):
    directories = [("train", "land"), ("train", "sea"), ("Validation", "land"), ("Validation", "sea"), ("test", "sea")]
    chips = load_tree(*(f"{layout.format(split=split, label=label)}/1.png" for split, label in directories))
    assert chips.classes == ["land", "sea"]
    assert [split.labels.tolist() for split in chips.split()] == [[0, 1], [0, 1], [1]]


def test_missing_split_is_taken_from_training_chips(load_tree):
    names = [f"{split}/{label}/{index}.png" for split in ("train", "test") for label in "ab" for index in range(5)]
    chips = load_tree(*names)
    train, val, test = chips.split(val=0.2)
    assert (len(train), len(val), len(test)) == (8, 2, 10)
    assert test.table["id"].str.startswith("test/").all()


@pytest.mark.parametrize("subdirectory", ["test", "test/test", "test/unknown"])
def test_kaggle_test_directory_is_unlabelled(load_tree, subdirectory):
    chips = load_tree("train/land/1.png", "train/sea/2.png", f"{subdirectory}/3.png")
    assert (chips.classes, chips.labels.tolist()) == (["land", "sea"], [-1, 0, 1])


def test_class_may_be_named_train(load_tree):
    assert load_tree("ship/1.png", "train/2.png", "truck/3.png").classes == ["ship", "train", "truck"]


def test_flat_directory_is_unlabelled(load_tree):
    assert load_tree("1.png", "2.png").labels.tolist() == [-1, -1]


def test_zipped_flat_directory_is_unlabelled(tmp_path):
    write_image_tree(tmp_path / "outer", "tiles/1.png", "tiles/2.png")
    assert data.load(shutil.make_archive(tmp_path / "a", "zip", tmp_path / "outer")).classes == []


def test_root_level_image_does_not_affect_class_detection(load_tree):
    assert load_tree("preview.png", "set/land/1.png", "set/sea/2.png").labels.tolist() == [-1, 0, 1]


def test_ambiguous_class_depth_is_rejected(load_tree):
    with pytest.raises(InputError, match="could be bands, rgb, or land, sea"):
        load_tree(*(f"{outer}/{inner}/1.png" for outer in ("rgb", "bands") for inner in ("land", "sea")))


def test_directories_that_differ_by_case_are_one_class(load_tree):
    names = ["train/Sea Lake/1.png", "train/Sea Lake/2.png", "train/x/3.png", "test/sealake/4.png", "test/x/5.png"]
    with pytest.warns(Notice, match="one class"):
        chips = load_tree(*names)
    assert chips.classes == ["Sea Lake", "x"]


def test_selected_classes_keep_their_order(load_tree):
    chips = load_tree("a/1.png", "b/2.png", "c/3.png", classes=["c", "A"])
    assert (chips.classes, chips.labels.tolist()) == (["c", "a"], [1, 0])


def test_multiband_tiff_is_read_directly_from_zip(tmp_path):
    pixels = make_noise((8, 8, 13), "uint16")
    with zipfile.ZipFile(tmp_path / "my chips.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(write_raster(tmp_path / "a.tif", pixels), "ms/a.tif")
    np.testing.assert_array_equal(data.load(tmp_path / "my chips.zip").pixels()[0], pixels)


def test_path_list_keeps_order_and_rejects_missing_files(tmp_path):
    paths = [write_image_tree(tmp_path, name) / name for name in ("sea/9.png", "land/1.png")]
    assert list(get_labels_by_id(data.load(paths)).items()) == [(str(paths[0]), "sea"), (str(paths[1]), "land")]
    with pytest.raises(FileNotFoundError, match=r"missing\.png"):
        data.load([*paths, tmp_path / "missing.png"])


def test_chips_decode_after_working_directory_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(write_image_tree(tmp_path, "data/1.png"))
    chips = data.load("data")
    monkeypatch.chdir(tmp_path / "data")
    assert len(chips.pixels()) == 1


def test_symlink_cycle_is_not_followed(tmp_path):
    (write_image_tree(tmp_path, "a/1.png", "b/2.png") / "a" / "loop").symlink_to(tmp_path)
    assert len(data.load(tmp_path)) == 2


def test_invalid_sources_raise_specific_errors(tmp_path):
    with pytest.raises(InputError, match="it is empty"):
        data.load(tmp_path)
    with pytest.raises(FileNotFoundError, match="missing does not exist"):
        data.load(tmp_path / "missing")
    for name, message in (("a.zip", "corrupt zip"), ("a.hdf", "unsupported format"), ("a.json", "JSON")):
        (tmp_path / name).write_text("PK nonsense")
        with pytest.raises(InputError, match=message):
            data.load(tmp_path / name)


def test_small_sibling_directory_does_not_make_wrapper_a_class(load_tree):
    chips = load_tree(
        "docs/overview.png", *(f"2750/{label}/{index}.png" for label in ("land", "sea") for index in range(4))
    )
    assert (chips.classes, chips.labels[-1]) == (["land", "sea"], -1)


def test_path_list_keeps_predefined_split(tmp_path):
    names = ["train2017/a/1.png", "train2017/b/2.png", "val2017/b/3.png"]
    chips = data.load([write_image_tree(tmp_path, name) / name for name in names])
    assert (chips.table["split"].tolist(), chips.labels.tolist()) == (["train", "train", "val"], [0, 1, 1])
