"""The minimum mapping unit."""

import numpy as np
import pytest
import rasterio
import rasterio.features
import scipy.ndimage
from helpers import UTM, write_raster

from satclf.scene import sieve
from satclf.scene.legend import Legend
from satclf.tasks import Task


def sieve_cells(directory, cells, task, min_cell_count):
    legend = Legend.create(task)
    path = write_raster(directory / "a.tif", np.atleast_3d(cells).astype(legend.values.dtype), **UTM)
    with rasterio.open(path, "r+") as dataset:
        counts = sieve.sieve_map(dataset, legend, min_cell_count)
    with rasterio.open(path) as dataset:
        return dataset.read(), counts.tolist()


def measure_regions(cells):
    """Return the cell count of each cell's 4-connected region."""
    sizes = np.zeros(cells.shape, int)
    for value in np.unique(cells):
        regions, _ = scipy.ndimage.label(cells == value)
        sizes += np.where(regions > 0, np.bincount(regions.ravel())[regions], 0)
    return sizes


@pytest.mark.parametrize("window_length", [16, 37, 2048])
@pytest.mark.parametrize("min_cell_count", [2, 9, 40])
def test_small_regions_are_merged_and_others_are_unchanged(tmp_path, monkeypatch, window_length, min_cell_count):
    monkeypatch.setattr(sieve, "WINDOW_LENGTH", window_length)
    scores = scipy.ndimage.gaussian_filter(np.random.default_rng(0).random((4, 100, 130)), (0, 1.5, 1.5))
    cells = np.array([5, 1, 9, 0])[scores.argmax(axis=0)]
    cells[40:60, :50], cells[10, 100] = 255, 255
    (actual,), counts = sieve_cells(tmp_path, cells, Task(("5", "1", "9", "0")), min_cell_count)
    is_fixed = (measure_regions(cells) >= min_cell_count) | (cells == 255)
    assert not is_fixed.all()
    np.testing.assert_array_equal(actual[is_fixed], cells[is_fixed])
    np.testing.assert_array_equal(actual == 255, cells == 255)
    assert measure_regions(actual)[actual != 255].min() >= min_cell_count
    assert counts == [(actual == value).sum() for value in (5, 1, 9, 0)]


def test_thin_region_across_windows_and_island_in_nodata_are_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(sieve, "WINDOW_LENGTH", 8)
    monkeypatch.setattr(sieve, "MAX_MARGIN", 4)
    cells = np.zeros((30, 60), int)
    cells[5, 3:33], cells[20:25, 20:25], cells[22, 22] = 1, 255, 1
    np.testing.assert_array_equal(sieve_cells(tmp_path, cells, Task.create(2), 30)[0][0], cells)


def test_each_tag_is_sieved_separately(tmp_path):
    cells = (np.random.default_rng(0).random((30, 30, 2)) < [0.2, 0.8]).astype("uint8")
    actual, counts = sieve_cells(tmp_path, cells, Task.create(2, multilabel=True), 3)
    expected = np.array([rasterio.features.sieve(cells[..., band].copy(), 3) for band in range(2)])
    np.testing.assert_array_equal(actual, expected)
    assert counts == expected.sum(axis=(1, 2)).tolist()


@pytest.mark.parametrize("shape", [(1, 1), (1, 9), (9, 1)])
def test_map_of_one_row_or_column_is_sieved(tmp_path, shape):
    cells = (np.arange(np.prod(shape)) == 4).reshape(shape)
    assert sieve_cells(tmp_path, cells, Task.create(2), 3)[1] == [cells.size, 0]
