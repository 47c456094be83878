"""Where chips are, and their resolution."""

import numpy as np

from satclf.data.collection import ChipCollection, sample_evenly
from satclf.raster import Raster
from satclf.spec import RESOLUTION_TOLERANCE

MEASURED_CHIP_COUNT = 16


def locate_chips(chips: ChipCollection) -> np.ndarray:
    """Return the longitude and latitude of each chip's centre, from the table or its raster, or else NaN."""
    if {"longitude", "latitude"} <= set(chips.table):
        return np.asarray(chips.table[["longitude", "latitude"]], float)
    source, coordinates = chips.store.source, np.full((len(chips.store.row_info), 2), np.nan)
    for location, rows in source.group_rows(chips.rows.tolist()) if source.files else ():
        with Raster(location) as raster:
            boxes = source.boxes[rows] if source.boxes[rows].any() else np.array([[0, 0, *raster.size[::-1]]])
            x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
            coordinates[rows] = raster.georeference.to_lonlat(y, x).T
    return coordinates[chips.rows]


def measure_pixel_size(chips: ChipCollection) -> np.ndarray | None:
    """Return the ground height and width in metres of the chips' pixels, if a sample of them agrees on it."""
    store, ground_sizes = chips.store, []
    for location, _ in store.source.group_rows(chips.rows[sample_evenly(len(chips), MEASURED_CHIP_COUNT)].tolist()):
        with Raster(location, store.options) as raster:
            if (pixel_size := raster.pixel_size) is None:
                return None
            ground_sizes.append(store.source.get_ground_size(pixel_size, raster.size, store.spec.size))
    if not ground_sizes or ground_sizes[0] is None:
        return None
    median = np.median(np.array(ground_sizes), axis=0)
    return (
        median / store.spec.size if np.allclose(np.array(ground_sizes), median, rtol=4 * RESOLUTION_TOLERANCE) else None
    )
