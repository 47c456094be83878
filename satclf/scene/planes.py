"""A class map in memory, as an array of shape (band_count, height, width)."""

import numpy as np
import rasterio

from satclf.raster import Window
from satclf.scene.job import Patch
from satclf.scene.legend import Legend
from satclf.scene.rasters import create_planes
from satclf.scene.sieve import sieve_map


def create_empty_planes(legend: Legend, cells: Window) -> np.ndarray:
    return np.full((legend.band_count, cells.height, cells.width), legend.nodata, legend.values.dtype)


def draw_patch(planes: np.ndarray, cells: Window, legend: Legend, patch: Patch) -> None:
    """Write `patch` to `planes`, which hold `cells` of the map."""
    values, window = legend.encode_labels(patch.layers["out"]), patch.cells.shift(-cells.top, -cells.left)
    planes[:, *window.slices] = create_planes(values, patch.valid, len(planes), planes.dtype, legend.nodata)


def sieve_planes(planes: np.ndarray, legend: Legend, min_cell_count: int) -> np.ndarray:
    band_count, height, width = planes.shape
    with rasterio.open("map", "w+", "MEM", width, height, band_count, dtype=planes.dtype) as dataset:
        dataset.write(planes)
        sieve_map(dataset, legend, min_cell_count)
        return np.asarray(dataset.read())
