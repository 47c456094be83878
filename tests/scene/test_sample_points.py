import sqlite3
import tracemalloc
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from assessment_helpers import locate_points, read_points, write_map
from helpers import write_raster
from hypothesis import given
from hypothesis import strategies as st
from rasterio.control import GroundControlPoint
from rasterio.transform import from_origin

from satclf import InputError, Notice
from satclf.scene import assess_map, class_rasters, sample_points
from satclf.scene.sampling import allocate_points

NAMES = {1: "forest", 2: "=crops", 5: "Gewässer"}
VALUES = np.random.default_rng(0).choice([0, 1, 2, 5], (150, 200), p=[0.2, 0.592, 0.2, 0.008]).astype("uint8")


@pytest.fixture
def map_path(tmp_path, monkeypatch):
    monkeypatch.setattr(class_rasters, "BLOCK_LENGTH", 64)
    return write_map(tmp_path / "map.tif", VALUES, NAMES, nodata=0, tiled=True, blockxsize=32, blockysize=32)


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".csv"])
def test_file_has_stratified_points_and_omits_the_mapped_class(map_path, tmp_path, suffix):
    returned = sample_points(map_path, 450, path := tmp_path / f"points{suffix}")
    points, crs = read_points(path)
    rows, columns = locate_points(map_path, points["x"], points["y"], crs)
    mapped_names = pd.Series(VALUES[rows, columns]).map(NAMES)
    assert mapped_names.tolist() == returned["map_class"].tolist()
    assert mapped_names.value_counts().to_dict() == pytest.approx({"forest": 299, "=crops": 101, "Gewässer": 50}, abs=3)
    assert len(set(zip(rows, columns, strict=True))) == 450
    assert set(points) == {"id", "label", "map_id", "x", "y"}
    assert (set(points["label"]), points["map_id"].nunique()) == ({""}, 1)
    assert (mapped_names != mapped_names.shift()).sum() > 150  # The order does not reveal the class.


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".csv"])
def test_filled_in_file_is_assessed(map_path, tmp_path, suffix):
    labels = sample_points(map_path, 90, path := tmp_path / f"points{suffix}")["map_class"].tolist()
    with pytest.raises(InputError, match=r"Every label .* is empty"):
        assess_map(map_path, path)
    if suffix == ".gpkg":
        with closing(sqlite3.connect(path)) as database, database:
            for name in ("ST_IsEmpty", "ST_MinX", "ST_MaxX", "ST_MinY", "ST_MaxY"):  # The index's triggers name them.
                database.create_function(name, 1, lambda _: 0)
            database.executemany("UPDATE reference_points SET label = ?2 WHERE id = ?1", enumerate(labels, start=1))
    elif suffix == ".csv":
        pd.read_csv(path).assign(label=labels).to_csv(path, index=False, sep=";", decimal=",")
    else:
        path.write_text(path.read_text().replace("%", "%%").replace('""', '"%s"') % tuple(labels), "utf-8")
    assessment = assess_map(map_path, path)
    assert (assessment.accuracy, assessment.point_count, assessment.skipped) == (pytest.approx(1), 90, {})
    assert "another map" not in str(assessment)


def test_sample_of_another_map_is_reported(map_path, tmp_path):
    points = sample_points(map_path, 90, tmp_path / "points.csv")
    other_path = write_map(tmp_path / "other.tif", np.minimum(VALUES, 2), NAMES, nodata=0)
    assert "stratified by another map" in str(assess_map(other_path, points.assign(label="forest")))


def test_seed_determines_the_points(map_path, tmp_path):
    first, second, third = (sample_points(map_path, 30, tmp_path / "a.csv", seed=seed) for seed in (1, 1, 2))
    assert first.equals(second)
    assert not set(first["longitude"]) & set(third["longitude"])


@pytest.mark.parametrize("block_length", [64, 1024])
def test_points_are_uniform_on_the_ground(tmp_path, monkeypatch, block_length):
    monkeypatch.setattr(class_rasters, "BLOCK_LENGTH", block_length)
    grid = {"crs": "EPSG:4326", "transform": from_origin(170, 90, 0.25, 0.25)}
    path = write_map(tmp_path / "map.tif", np.ones((360, 100), "uint8"), **grid)
    points = sample_points(path, 3000, tmp_path / "points.csv")
    # On a sphere, the sine of the latitude is uniform.
    assert scipy.stats.kstest(np.sin(np.radians(points["latitude"])), "uniform").pvalue > 0.01
    assert scipy.stats.kstest((points["longitude"] - 170) % 360 / 25, "uniform").pvalue > 0.01
    assert points["longitude"].abs().max() <= 180
    assert assess_map(path, points.assign(label=1)).point_count == 3000


@given(
    st.lists(st.integers(0, 10**12) | st.integers(0, 60), min_size=1, max_size=12).filter(any), st.integers(24, 5000)
)
def test_allocation_sums_to_point_count_and_covers_every_class(pixel_counts, point_count):
    pixel_counts = np.array(pixel_counts)
    counts = allocate_points(pixel_counts * 0.01, pixel_counts, point_count, None)
    assert counts.sum() == point_count
    assert (counts[pixel_counts > 0] >= 2).all()
    assert not counts[pixel_counts == 0].any()


def test_allocation_minimum_and_maximum():
    pixel_counts = np.array([9000, 900, 100, 3])
    assert allocate_points(pixel_counts, pixel_counts, 303, 75).tolist() == [150, 75, 75, 3]
    assert allocate_points(pixel_counts, pixel_counts, 4, None).tolist() == [1, 1, 1, 1]
    with pytest.raises(InputError, match="at least 228"):
        allocate_points(pixel_counts, pixel_counts, 200, 75)


def test_coarse_map_has_several_points_in_a_cell(tmp_path):
    points = sample_points(write_map(tmp_path / "map.tif", np.eye(3, dtype="uint8")), 90, tmp_path / "points.csv")
    assert points["map_class"].value_counts().tolist() == [60, 30]
    assert points["longitude"].is_unique


def test_map_without_georeferencing_has_points_in_its_own_coordinates(tmp_path):
    path = write_raster(tmp_path / "map.png", VALUES[..., None], driver="PNG")
    with pytest.raises(InputError, match="needs longitudes"):
        sample_points(path, 40, tmp_path / "points.geojson")
    with pytest.warns(Notice, match="own x and y"):
        sample_points(path, 40, tmp_path / "points.gpkg")
    points, _ = read_points(tmp_path / "points.gpkg")
    assessment = assess_map(path, points.assign(label=VALUES[points["y"].astype(int), points["x"].astype(int)]))
    assert assessment.areas["km2"].isna().all()
    assert assessment.areas["share"].tolist() == pytest.approx(np.unique_counts(VALUES).counts / VALUES.size)
    assert "Estimated share" in str(assessment)
    with pytest.raises(InputError, match="no coordinate system"):
        assess_map(path, pd.DataFrame({"longitude": [1], "latitude": [2], "label": [1]}))


def test_map_with_control_points(tmp_path):
    gcps = [
        GroundControlPoint(row, column, 10 + column / 1e3 + row * column / 1e7, 50 - row / 1e3)
        for row in (0, 75, 150)
        for column in (0, 100, 200)
    ]
    values = np.repeat(np.arange(2, dtype="uint8"), 15_000).reshape(150, 200)
    path = write_raster(tmp_path / "map.tif", values[..., None], gcps=gcps, crs="EPSG:4326")
    sample_points(path, 40, tmp_path / "points.gpkg")
    points, crs = read_points(tmp_path / "points.gpkg")
    assessment = assess_map(path, points.assign(label=(points["y"] < 49.925).astype(int)), crs=crs)
    assert (assessment.accuracy, assessment.point_count) == (pytest.approx(1), 40)


def test_memory_does_not_grow_with_the_map(tmp_path, monkeypatch):
    monkeypatch.setattr(class_rasters, "BLOCK_LENGTH", 256)
    peak_bytes = []
    for length in (512, 2048):
        path = write_map(tmp_path / "map.tif", np.resize(VALUES, (length, length)), tiled=True)
        tracemalloc.start()
        assess_map(path, sample_points(path, 40, tmp_path / "points.csv").assign(label=1))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 1.2 * peak_bytes[0]


@pytest.mark.parametrize(
    ("point_count", "name", "message"),
    [(0, "a.csv", "point_count must be"), (2.5, "a.csv", "integer"), (2, "a.csv", "at least 3"), (9, "a.shp", ".gpkg")],
)
def test_invalid_arguments_write_nothing(map_path, tmp_path, point_count, name, message):
    with pytest.raises(InputError, match=message):
        sample_points(map_path, point_count, tmp_path / name)
    assert list(tmp_path.iterdir()) == [map_path]
