from pathlib import Path

import numpy as np
import pytest
from helpers import UTM, make_noise, write_image, write_raster

from satclf import InputError, Notice, data

SCENE = make_noise((160, 160, 3))
WINDOW_HEADER = "file,label,window_left,window_top,window_width,window_height\n"


@pytest.fixture(autouse=True)
def sources(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["a/Sea/1.png", "a/land/1.png", "b/Sea/1.png", "b/cloud/1.png"]):
        write_image(tmp_path / name, make_noise(seed=seed))
    write_raster(tmp_path / "scene.tif", SCENE, **UTM)
    Path("windows.csv").write_text(f"{WINDOW_HEADER}scene.tif,sea,16,32,16,16\nscene.tif,,0,0,16,16\n")


def test_directories_and_tables_are_one_data_set():
    chips = data.load(["a", "b", "windows.csv"])
    expected_pixels = [*(make_noise(seed=seed) for seed in range(4)), SCENE[32:48, 16:32], SCENE[:16, :16]]
    np.testing.assert_array_equal(chips.pixels(), expected_pixels)
    assert (chips.classes, chips.labels.tolist()) == (["Sea", "cloud", "land"], [0, 2, 0, 1, 0, -1])
    assert chips.table["id"][:3].tolist() == ["a/Sea/1.png", "a/land/1.png", "b/Sea/1.png"]
    assert np.isfinite(chips.coordinates()[:, 0]).tolist() == [False] * 4 + [True] * 2
    assert {"windows.csv", "scene.tif", "1.png"} == {Path(path).name for path in chips.list_input_paths()}
    assert data.load(["a", "b"], classes=["land", "cloud"]).labels.tolist() == [0, 1]


def test_boxes_keep_their_crops_beside_other_sources():
    Path("boxes.csv").write_text("file,label,xmin,ymin,xmax,ymax\nscene.tif,ship,50,60,70,90\n")
    np.testing.assert_array_equal(
        data.load(["boxes.csv", "a"], size=16).pixels()[0], data.load("boxes.csv", size=16).pixels()[0]
    )


def test_repeated_chip_is_kept_once_and_conflicting_labels_are_refused():
    Path("again.csv").write_text(f"{WINDOW_HEADER}scene.tif,Sea,16,32,16,16\nscene.tif,land,0,0,16,16\n")
    with pytest.warns(Notice, match="2 repeated"):
        assert data.load(["windows.csv", "again.csv"]).table["label"].tolist() == ["sea", "land"]
    Path("other.csv").write_text("file,label\nb/../a/Sea/1.png,land\n")
    with pytest.raises(InputError, match=r"a, other\.csv give different labels to Sea/1\.png"):
        data.load(["a", "other.csv"])


def test_corrections_replace_labels_by_id():
    Path("fixed.csv").write_text("id,label,previous_label\nSea/1.png,ice,Sea\nland/1.png,land,land\n")
    assert data.load(["a", "fixed.csv"]).table["label"].tolist() == ["ice", "land"]
    with pytest.raises(InputError, match=r"corrects Sea/1\.png, which the other sources lack"):
        data.load(["windows.csv", "fixed.csv"])


def test_split_keeps_overlapping_windows_of_different_tables_apart():
    for name, offset in (("even.csv", 0), ("odd.csv", 8)):
        corners = [(x + offset, y) for x in range(0, 144, 24) for y in range(0, 160, 16)]
        rows = "".join(f"scene.tif,{'ab'[y // 16 % 2]},{x},{y},16,16\n" for x, y in corners)
        Path(name).write_text(WINDOW_HEADER + rows)
    coverage = np.zeros((3, 160, 160), bool)
    for index, subset in enumerate(data.load(["even.csv", "odd.csv", "a"]).split()):
        for box in subset.table["id"].str.partition("#")[2].replace("", None).dropna():
            left, top, right, bottom = map(int, box.split(","))
            coverage[index, top:bottom, left:right] = True
    assert coverage.any(axis=(1, 2)).all()
    assert coverage.sum(axis=0).max() == 1


def test_addition_joins_subsets_arrays_and_tags():
    files, arrays = data.load("a"), make_noise((2, 16, 16, 3), seed=9)
    assert (files[1] + files[0]).table["id"].tolist() == ["land/1.png", "Sea/1.png"]
    chips = files + data.from_arrays(arrays, [[1, 1], [0, 0]], classes=["land", "ship"])
    np.testing.assert_array_equal(chips.pixels(), [*files.pixels(), *arrays])
    assert (chips.classes, chips.labels.tolist()) == (
        ["Sea", "land", "ship"],
        [[1, 0, 0], [0, 1, 0], [0, 1, 1], [0, 0, 0]],
    )


def test_incompatible_sources_are_refused(tmp_path):
    write_raster(tmp_path / "c/ice/1.tif", make_noise((16, 16, 5)))
    with pytest.raises(InputError, match="c has 5 bands, but the other chips have 3"):
        data.load(["a", "c"])
    with pytest.raises(InputError, match="part 2 have the dtype uint16"):
        data.load("a") + data.from_arrays(make_noise((1, 16, 16, 3), "uint16"))
    with pytest.raises(InputError, match=r"also the images scene\.tif"):
        data.load(["a", "scene.tif"])
