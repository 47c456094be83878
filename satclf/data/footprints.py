"""The ground that each chip covers, and which chips overlap."""

from dataclasses import dataclass

import numpy as np
import shapely
from scipy.spatial import KDTree

from satclf.data.collection import ChipCollection, sample_evenly
from satclf.data.georeferencing import MEASURED_CHIP_COUNT
from satclf.raster import Georeference, Raster, Window

INSET = 0.05  # In pixels, so that chips which only touch do not overlap after rounding.
FRAME_SPACING = 1e8  # Rasters that are not on the Earth are this far apart in the plane, and from those that are.
METRES_PER_DEGREE = 111_320


@dataclass(frozen=True)
class Footprints:
    """The chips' `corners` in one plane, of shape (chip_count, 4, 2). They are NaN for a chip of unknown position."""

    corners: np.ndarray
    is_on_earth: np.ndarray
    grid_positions: np.ndarray | None = None  # In window sizes, if all the chips are equal windows of one raster.

    @property
    def centres(self) -> np.ndarray:
        """Return points between which distances are comparable along both axes."""
        centres = self.corners.mean(axis=1)
        if self.is_on_earth.any():
            longitudes, latitudes = centres[self.is_on_earth].T
            centres[self.is_on_earth, 0] = (longitudes - np.median(longitudes)) * np.cos(np.radians(latitudes))
        return np.asarray(centres)

    def find_overlapping_pairs(self) -> np.ndarray:
        """Return the index pairs, of shape (pair_count, 2), of the chips that share any ground."""
        if self.grid_positions is not None:  # Dense points have millions of pairs, which this finds ten times faster.
            return np.asarray(KDTree(self.grid_positions).query_pairs(1 - 1e-6, np.inf, output_type="ndarray"), "int32")
        indices = np.flatnonzero(np.ptp(self.corners, axis=1).min(axis=1) > 0)
        polygons = shapely.polygons(self.corners[indices])
        tree, pairs = shapely.STRtree(polygons), [np.zeros((0, 2), "int32")]
        for start in range(0, len(indices), 4096):
            first, second = tree.query(polygons[start : start + 4096], predicate="intersects")
            pairs.append(indices[np.column_stack([first + start, second])[first + start < second]].astype("int32"))
        return np.concatenate(pairs)


def measure_footprints(chips: ChipCollection) -> Footprints:
    """Locate chips by their rasters' georeferences, by their windows, or else by longitude and latitude columns."""
    source, spec, row_count = chips.store.source, chips.store.spec, len(chips.store.row_info)
    corners, is_on_earth = np.full((row_count, 4, 2), np.nan), np.zeros(row_count, bool)
    grid_positions = None
    has_georeferences = _has_georeferences(chips)
    rasters = source.group_rows(chips.rows.tolist()) if has_georeferences or source.boxes.size else []
    for frame_index, (location, rows) in enumerate(rasters, start=2):
        georeference, size = Georeference(), (0, 0)
        if has_georeferences:
            with Raster(location) as raster:
                georeference, size = raster.georeference, raster.size
        windows = np.array(
            [source.get_window(row, size, spec.size, spec.margin) or Window(0, 0, *size) for row in rows]
        )
        if len(rasters) == 1 and windows[:, 2:].all() and not np.ptp(windows[:, 2:], axis=0).any():
            grid_positions = windows[:, :2] / windows[:, 2:]
        y = windows[:, :1] + INSET + (windows[:, 2:3] - 2 * INSET) * [0, 0, 1, 1]
        x = windows[:, 1:2] + INSET + (windows[:, 3:] - 2 * INSET) * [0, 1, 1, 0]
        if georeference.is_on_earth:
            corners[rows], is_on_earth[rows] = georeference.to_lonlat(y, x).T.reshape(-1, 4, 2), True
        elif not georeference.transform.is_identity:  # World files without a CRS share one grid.
            corners[rows] = np.stack(georeference.transform @ (x, y), axis=-1) + np.array([FRAME_SPACING, 0])
        elif source.boxes[rows].any():
            corners[rows] = np.stack([x + frame_index * FRAME_SPACING, y], axis=-1)
    corners, is_on_earth = corners[chips.rows], is_on_earth[chips.rows]
    if {"longitude", "latitude"} <= set(chips.table):
        missing = np.isnan(corners).any(axis=(1, 2))
        corners[missing], is_on_earth[missing] = _surround_coordinates(chips)[missing], True
    is_on_earth &= np.isfinite(corners).all(axis=(1, 2))
    corners[is_on_earth, :, 0] = _unwrap_longitudes(corners[is_on_earth, :, 0])
    return Footprints(corners, is_on_earth, grid_positions)


def _has_georeferences(chips: ChipCollection) -> bool:
    """Test a sample, so that a directory of plain images is not opened twice."""
    source = chips.store.source
    rows = chips.rows[sample_evenly(len(chips), MEASURED_CHIP_COUNT)].tolist() if source.files else []
    for location, _ in source.group_rows(rows):
        with Raster(location) as raster:
            if not raster.georeference.transform.is_identity:
                return True
    return False


def _surround_coordinates(chips: ChipCollection) -> np.ndarray:
    """Return north-up corners around the table's coordinates. Without a stated resolution they have no extent."""
    centres = np.asarray(chips.table[["longitude", "latitude"]], float)
    height, width = (np.array(chips.store.header.size) - 2) * (chips.store.options.resolution or 0) / METRES_PER_DEGREE
    offsets = np.array([[-width, height], [width, height], [width, -height], [-width, -height]]) / 2
    scales = np.column_stack([1 / np.cos(np.radians(centres[:, 1])), np.ones(len(centres))])
    return np.asarray(centres[:, None] + offsets * scales[:, None])


def _unwrap_longitudes(longitudes: np.ndarray) -> np.ndarray:
    """Move the discontinuity opposite the chips' mean longitude, and out of every chip."""
    mean = np.degrees(np.angle(np.exp(1j * np.radians(longitudes)).sum()))
    first = longitudes[:, :1] - 360 * np.round((longitudes[:, :1] - mean) / 360)
    return np.asarray(longitudes - 360 * np.round((longitudes - first) / 360))
