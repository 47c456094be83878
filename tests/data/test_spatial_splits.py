"""The default split of chips that have positions. Overlap is checked by arithmetic on their pixel offsets."""

import itertools

import numpy as np
import pandas as pd
import pytest
from helpers import UTM, make_noise, write_image, write_json, write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.transform import Affine
from rasterio.warp import transform as transform_coordinates

from satclf import Notice, data
from satclf.data import splits
from satclf.data.predefined_splits import report_leaks
from satclf.data.spatial_blocks import drop_overlapping_chips
from satclf.train.cross_validation import assign_folds, find_training_mask

SIZE = 8


def count_overlaps(first, second, size=SIZE):
    return int((abs(first[:, None] - second[None]) < size).all(axis=2).sum())


def get_offsets(chips):
    return chips.table["id"].str.extract(r"(\d+)_(\d+)\.tif").to_numpy(int)


def write_tiles(directory, stride, count=20, crs=UTM["crs"], transform=UTM["transform"]):
    scene = make_noise((stride * count + SIZE, stride * count + SIZE, 1))
    for top, left in itertools.product(range(0, stride * count, stride), repeat=2):
        label = "abc"[(top // (3 * stride) + left // (2 * stride)) % 3]
        position = {"crs": crs, "transform": transform @ Affine.translation(left, top)}
        write_raster(directory / label / f"{top}_{left}.tif", scene[top : top + SIZE, left : left + SIZE], **position)
    return data.load(directory)


@pytest.fixture(scope="module")
def overlapping_tiles(tmp_path_factory):
    return write_tiles(tmp_path_factory.mktemp("tiles"), stride=4)


@pytest.mark.parametrize("seed", range(3))
def test_default_split_of_overlapping_tiles_is_disjoint_and_stratified(overlapping_tiles, seed):
    with pytest.warns(Notice, match="boundary chips") as notices:
        subsets = overlapping_tiles.split(seed=seed)
    for first, second in itertools.combinations(subsets, 2):
        assert count_overlaps(get_offsets(first), get_offsets(second)) == 0
    kept_counts = np.array([np.bincount(subset.labels) for subset in subsets])
    assert f"Dropped {400 - kept_counts.sum()} " in str(notices[-1].message)
    assert kept_counts.sum() > 300
    np.testing.assert_allclose(kept_counts / kept_counts.sum(axis=0), np.tile([[0.6], [0.2], [0.2]], 3), atol=0.1)


def test_random_split_keeps_every_chip(overlapping_tiles):
    train, val, test = overlapping_tiles.split(by="random")
    assert len(train) + len(val) + len(test) == 400
    assert count_overlaps(get_offsets(train), get_offsets(test)) > 0


@pytest.mark.parametrize(
    "position",
    [
        {"transform": UTM["transform"] @ Affine.rotation(30)},
        {"crs": None},
        {"crs": "EPSG:32660", "transform": Affine(10, 0, 714_500, 0, -10, 5_540_000)},  # Across the antimeridian.
    ],
)
@pytest.mark.parametrize("stride", [6, SIZE])
def test_only_overlapping_tiles_are_dropped_on_any_grid(tmp_path, position, stride):
    chips = write_tiles(tmp_path, stride, count=10, **position)
    assignment = splits.assign_splits(chips, 0.2, 0.2, 0, None)
    offsets = get_offsets(chips)
    assert assignment.method == "space"
    assert 2 * len(assignment.overlapping_pairs) == count_overlaps(offsets, offsets) - len(chips)
    assert (assignment.indices < 0).any() == (stride < SIZE)


def test_tiles_in_different_coordinate_systems_overlap(tmp_path):
    x, y = UTM["transform"] @ (4, 4)
    (longitude,), (latitude,) = transform_coordinates(UTM["crs"], "EPSG:4326", [x], [y])
    write_raster(tmp_path / "a/0.tif", make_noise((8, 8, 1)), **UTM)
    geographic = Affine(1e-4, 0, longitude, 0, -1e-4, latitude)
    write_raster(tmp_path / "b/1.tif", make_noise((8, 8, 1), seed=1), crs="EPSG:4326", transform=geographic)
    assert len(splits.assign_splits(data.load(tmp_path), 0, 0.5, 0, None).overlapping_pairs) == 1


def test_boxes_of_one_plain_image_are_split_by_block(tmp_path):
    write_image(tmp_path / "scene.png", make_noise((400, 400, 3)))
    corners = np.random.default_rng(0).integers(380, size=(200, 2))
    annotations = [
        {"id": index, "image_id": 1, "category_id": index % 2, "bbox": [*corner, 20, 20]}
        for index, corner in enumerate(corners.tolist())
    ]
    categories = [{"id": index, "name": name} for index, name in enumerate("ab")]
    document = {"images": [{"id": 1, "file_name": "scene.png"}], "annotations": annotations, "categories": categories}
    train, val, test = data.load(write_json(tmp_path / "boxes.json", document), margin=0).split()
    assert min(len(val), len(test)) > 25
    assert count_overlaps(corners[train.rows], corners[np.r_[val.rows, test.rows]], 20) == 0


def test_groups_with_coordinates_stay_whole(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"file": [f"{index}.png" for index in range(90)], "label": ["a", "b"] * 45})
    table = table.assign(group=np.arange(90) // 6, longitude=rng.random(90), latitude=rng.random(90))
    for index, name in enumerate(table["file"]):
        write_image(tmp_path / name, make_noise(seed=index))
    table.to_csv(tmp_path / "labels.csv", index=False)
    assert [subset.table["group"].nunique() for subset in data.load(tmp_path / "labels.csv").split()] == [9, 3, 3]


def test_roboflow_copies_stay_together(tmp_path):
    for index in range(60):
        write_image(tmp_path / "ab"[index // 30] / f"p{index // 3}_jpg.rf.{index:032x}.png", make_noise(seed=index))
    pictures = [set(subset.table["id"].str.extract(r"p(\d+)_")[0]) for subset in data.load(tmp_path).split()]
    assert list(map(len, pictures)) == [12, 4, 4]


def test_no_fold_is_trained_on_chips_that_overlap_it(overlapping_tiles):
    folds, offsets = assign_folds(overlapping_tiles, 4, 0, None), get_offsets(overlapping_tiles)
    np.testing.assert_allclose(np.bincount(folds.indices), 100, atol=25)
    for fold in range(4):
        mask = find_training_mask(folds, fold)
        assert count_overlaps(offsets[mask], offsets[folds.indices == fold]) == 0
        assert mask.sum() > 180


@given(seed=st.integers(0, 999), pair_count=st.integers(0, 60))
def test_dropped_chips_are_sufficient_and_each_is_necessary(seed, pair_count):
    rng = np.random.default_rng(seed)
    indices, pairs = rng.integers(3, size=30), rng.integers(30, size=(pair_count, 2))
    result = drop_overlapping_chips(indices, pairs)
    conflicts = [(first, second) for first, second in [*pairs, *pairs[:, ::-1]] if indices[first] != indices[second]]
    assert {first for first, second in conflicts if result[second] >= 0} == set(np.flatnonzero(result < 0))


@pytest.mark.parametrize("seed", range(3))
def test_dense_tiles_leave_chips_in_every_split(tmp_path, seed):
    subsets = write_tiles(tmp_path, stride=2, count=10).split(seed=seed)
    assert min(map(len, subsets)) >= 4
    assert count_overlaps(get_offsets(subsets[0]), np.concatenate([*map(get_offsets, subsets[1:])])) == 0


def test_overlap_across_predefined_split_is_reported(overlapping_tiles):
    tops = get_offsets(overlapping_tiles)[:, 0]
    chips = overlapping_tiles.replace(table=overlapping_tiles.table.assign(split=np.where(tops < 40, "train", "test")))
    assert report_leaks(chips)[-1].startswith("20 of the validation and test chips overlap")
