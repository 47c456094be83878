"""A minimum mapping unit: small regions take the class of their largest neighbour, one window at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import rasterio.features
import scipy.ndimage

from satclf.raster import Size, Window
from satclf.scene.grid import partition_grid
from satclf.scene.legend import Legend
from satclf.scene.rasters import to_gdal_window
from satclf.scene.reader import Scene
from satclf.utils import InputError

WINDOW_LENGTH, MAX_MARGIN = 2048, 512
MAX_CELL_COUNT = 2**18  # A window must be able to contain several regions of this size.
MAX_SCALE_ERROR = 0.01


def count_min_cells(min_area: float, scene: Scene, cell_size: Size) -> int:
    """Return the number of cells of a region of `min_area` square metres, at the scene's centre."""
    if not 0 <= min_area < math.inf:
        raise InputError(f"min_area must be square metres, 0 or more; got min_area={min_area}.")
    pixel_area = float(scene.measure_pixel_areas(*np.divide(scene.size, 2)[:, None])[0])
    if not math.isfinite(pixel_area):
        raise InputError(
            f"min_area is in square metres, but {scene.finest} has no pixel size. "
            "Give its metres per pixel as resolution= (--resolution)."
        )
    crs = scene.georeference.crs
    if crs and crs.is_projected and not scene.finest.options.resolution:
        # 400 m² is four 10 m pixels anywhere in a UTM zone, although their ground area varies by 0.3%.
        nominal_area = abs(scene.georeference.transform.determinant) * crs.linear_units_factor[1] ** 2
        pixel_area = nominal_area if math.isclose(nominal_area, pixel_area, rel_tol=MAX_SCALE_ERROR) else pixel_area
    cell_area = pixel_area * math.prod(cell_size)
    if (cell_count := math.ceil(min_area / cell_area - 1e-6)) > MAX_CELL_COUNT:
        raise InputError(
            f"min_area={min_area:g} is {cell_count:,} cells, past the limit of {MAX_CELL_COUNT:,}. "
            f"Use at most {math.floor(MAX_CELL_COUNT * cell_area)} square metres."
        )
    return cell_count


def sieve_map(dataset: Any, legend: Legend, min_cell_count: int) -> np.ndarray:
    """Merge the 4-connected regions below `min_cell_count` in place, and return the new cell count of each class.

    Windows overlap, and each reads the result of the earlier ones, so a region on a boundary is merged whole.
    """
    margin, bin_count = min(min_cell_count, MAX_MARGIN), len(legend.values) + 1
    counts = np.zeros((dataset.count, bin_count), int)
    for band in dataset.indexes:
        for top, left, height, width in _iter_windows(dataset.shape):
            window = Window(top - margin, left - margin, height + 2 * margin, width + 2 * margin).clip(dataset.shape)
            indices = legend.find_indices(dataset.read(band, window=to_gdal_window(window))).astype("uint16")
            is_cut = _find_cut_regions(indices, window, dataset.shape, min_cell_count)
            sieved = _sieve_indices(indices, (indices < len(legend.values)) & ~is_cut, min_cell_count)
            cells = np.append(legend.values, legend.nodata).astype(legend.values.dtype)[sieved]
            dataset.write(cells, band, window=to_gdal_window(window))
        for window in _iter_windows(dataset.shape):
            indices = legend.find_indices(dataset.read(band, window=to_gdal_window(window)))
            counts[band - 1] += np.bincount(indices.ravel(), minlength=bin_count)
    return np.asarray(counts[:, 1] if legend.task.is_multilabel else counts[0, :-1])


def _iter_windows(shape: Size) -> Iterator[Window]:
    yield from partition_grid(shape, (1, 1), (1, 1), WINDOW_LENGTH**2, WINDOW_LENGTH**2)


def _find_cut_regions(indices: np.ndarray, window: Window, shape: Size, min_cell_count: int) -> np.ndarray:
    """Return the cells of regions that are small within the window, but may continue outside it."""
    is_cut, is_border = np.zeros((2, *indices.shape), bool)
    is_border[0] |= window.top > 0
    is_border[-1] |= window.top + window.height < shape[0]
    is_border[:, 0] |= window.left > 0
    is_border[:, -1] |= window.left + window.width < shape[1]
    for index in np.unique(indices[is_border]):
        regions, region_count = scipy.ndimage.label(is_class := indices == index)
        region_ids, is_selected = regions[is_class], np.zeros(region_count + 1, bool)
        is_selected[regions[is_border]] = True
        is_cut[is_class] = (is_selected & (np.bincount(region_ids) < min_cell_count))[region_ids]
    return np.asarray(is_cut)


def _sieve_indices(indices: np.ndarray, valid: np.ndarray, min_cell_count: int) -> np.ndarray:
    """Repeat GDAL's sieve until nothing changes, since one pass keeps small regions that are enclosed by others."""
    while min_cell_count < indices.size:
        sieved = rasterio.features.sieve(indices, min_cell_count, mask=valid).reshape(indices.shape)
        if not ((sieved != indices) & valid).any():
            break
        indices = np.where(valid, sieved, indices)
    return indices
