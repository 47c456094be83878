import numpy as np
import pandas as pd
import pytest
from helpers import UTM, make_noise, write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.transform import Affine

from satclf import InputError, Notice, data


def make_chips(labels, groups=None, seed=0):
    return data.from_arrays(make_noise((len(labels), 12, 12, 1), seed=seed), labels, groups=groups)


def get_id_sets(splits):
    return [set(split.table["id"]) for split in splits]


@given(
    counts=st.lists(st.integers(3, 60), min_size=2, max_size=5),
    val=st.sampled_from([0, 0.1, 0.25]),
    test=st.sampled_from([0, 0.2, 0.4]),
    seed=st.integers(0, 99),
)
def test_random_split_is_stratified_partition(counts, val, test, seed):
    chips = make_chips(np.repeat(range(len(counts)), counts))
    splits = chips.split(val, test, seed)
    assert sorted(name for split in get_id_sets(splits) for name in split) == sorted(chips.table["id"])
    for split, fraction in zip(splits, (1 - val - test, val, test), strict=True):
        class_counts = np.bincount(split.labels, minlength=len(counts))
        assert np.abs(class_counts - fraction * np.array(counts)).max() < 1.5
        assert (class_counts > 0).all() == (fraction > 0)


@given(sizes=st.lists(st.integers(1, 30), min_size=6, max_size=30), seed=st.integers(0, 99))
def test_group_split_keeps_groups_intact_covers_classes_and_ignores_order(sizes, seed):
    groups = np.repeat(range(len(sizes)), sizes)
    chips = make_chips(groups % 2, groups)
    splits = chips.split(seed=seed)
    assert sum(split.table["group"].nunique() for split in splits) == len(sizes)
    assert all(set(split.labels) == {0, 1} for split in splits)
    assert get_id_sets(chips[np.random.default_rng(seed).permutation(len(chips))].split(seed=seed)) == get_id_sets(
        splits
    )


def test_mixed_class_groups_are_stratified():
    rng = np.random.default_rng(0)
    chips = make_chips(rng.choice(3, 2000, p=[0.8, 0.15, 0.05]), rng.integers(150, size=2000))
    for split, fraction in zip(chips.split(), (0.6, 0.2, 0.2), strict=True):
        np.testing.assert_allclose(np.bincount(split.labels) / np.bincount(chips.labels), fraction, atol=0.04)


def test_seed_determines_split():
    for chips in (make_chips([0, 1] * 30), make_chips([0, 1] * 30, np.arange(60) // 3)):
        assert get_id_sets(chips.split(seed=1)) == get_id_sets(chips.split(seed=1)) != get_id_sets(chips.split(seed=2))


def test_rare_class_emits_notice_and_is_assigned_to_train():
    with pytest.warns(Notice, match="rare: too few"):
        train, _, _ = make_chips(["common"] * 20 + ["rare"]).split()
    assert "rare" in train.table["label"].tolist()


def test_duplicates_are_assigned_to_same_split():
    pixels = make_noise((30, 16, 16, 3))
    chips = data.from_arrays(np.concatenate([pixels, pixels]), [0, 1] * 30)
    for split in chips.split():
        assert (np.bincount(split.table["id"].astype(int) % 30) != 1).all()


def test_spatial_split_keeps_neighbours_together(tmp_path):
    for cluster in range(12):
        for chip in range(6):
            transform = UTM["transform"] @ Affine.translation(cluster % 4 * 3100 + chip * 8, cluster // 4 * 2700)
            path = tmp_path / "ab"[chip % 2] / f"{cluster}_{chip}.tif"
            write_raster(path, make_noise((8, 8, 1), seed=[cluster, chip]), crs=UTM["crs"], transform=transform)
    clusters = [set(split.table["id"].str.extract(r"/(\d+)_")[0]) for split in data.load(tmp_path).split(by="space")]
    assert all(clusters)
    assert sum(map(len, clusters)) == 12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "group"}, "no groups"),
        ({"by": "space"}, "coordinates"),
        ({"by": "x"}, "one of"),
        ({"val": 20}, "fractions"),
    ],
)
def test_split_rejects_invalid_options(options, message):
    with pytest.raises(InputError, match=message):
        make_chips([0, 1] * 5).split(**options)


def test_saved_lists_reproduce_split(tmp_path, pattern_chips, pattern_splits):
    data.save_lists(pattern_splits, tmp_path / "lists")
    loaded_splits = data.read_lists(pattern_chips, tmp_path / "lists").split(seed=7)
    for actual, expected in zip(loaded_splits, pattern_splits, strict=True):
        pd.testing.assert_series_equal(actual.table["id"], expected.table["id"])
    pattern_splits[0].save_list(tmp_path / "lists-test.txt")
    with pytest.raises(InputError, match="more than one list"):
        data.read_lists(pattern_chips, tmp_path / "lists")


def test_audit_counts_duplicates_across_predefined_splits(tmp_path):
    pixels = make_noise((6, 16, 16, 3))
    pixels[4] = pixels[0]
    chips = data.from_arrays(pixels, [0, 1] * 3)
    data.save_lists([chips[:2], chips[2:4], chips[4:]], tmp_path / "a")
    assert data.audit(data.read_lists(chips, tmp_path / "a")).crossing == 1
