"""Where the chips of points and polygons are, in a raster's pixels."""

import json

import numpy as np
import rasterio.features
import shapely

from satclf.raster import Raster, Size, Window
from satclf.utils import InputError

DEFAULT_SIZE = (64, 64)
MAX_CHIP_COUNT = 2_000_000
MAX_CELL_COUNT = 10 * MAX_CHIP_COUNT  # In the bounding boxes of the polygons.
MIN_COVERAGE = 0.75  # This fraction of a chip must be inside its polygon.
SAMPLES_PER_AXIS = 8  # Coverage is measured on a grid of this size per chip.
INTERIOR_GRID_LENGTH = 65  # A small polygon's innermost point is searched on a grid of this size.
CELL_BATCH_SIZE, POLYGON_BATCH_SIZE = 2**14, 2**6
BLOCK_LENGTH = 512  # The chips in a block of this size are checked for valid pixels with one read.


def check_chip_count(count: float, source: object, max_count: int = MAX_CHIP_COUNT) -> None:
    if count > max_count:
        raise InputError(
            f"{source} spans about {count:,.0f} chips, past the limit of {max_count:,}. "
            "Use a larger size= (--size), or fewer labels."
        )


def place_chips(shapes: np.ndarray, size: Size, raster_size: Size, source: object) -> tuple[np.ndarray, np.ndarray]:
    """Return each chip's index into `shapes`, in ascending order, and its left, top, right and bottom.

    A point gets one chip. A polygon gets the cells that it covers, of a grid that is centred on it, or else one chip at
    its innermost point.
    """
    cell_size, extent, bounds = np.array(size[::-1]), raster_size[::-1], shapely.bounds(shapes)
    is_point = shapely.get_dimensions(shapes) == 0
    point_indices = np.flatnonzero(is_point & ((bounds[:, :2] >= 0) & (bounds[:, :2] < extent)).all(axis=1))
    lower, upper = np.maximum(bounds[:, :2], 0), np.minimum(bounds[:, 2:], extent)
    polygon_indices = np.flatnonzero(~is_point & (upper > lower).all(axis=1))
    polygons, lower, upper = shapes[polygon_indices], lower[polygon_indices], upper[polygon_indices]
    is_clipped = (np.hstack([lower, upper]) != bounds[polygon_indices]).any(axis=1)
    clipped = polygons.copy()
    valid_polygons = shapely.buffer(shapely.make_valid(polygons[is_clipped]), 0)  # The buffer drops any lines.
    clipped[is_clipped] = shapely.clip_by_rect(valid_polygons, 0, 0, *extent)
    # Refuse early by area, which overestimates the chips of small polygons.
    if (estimated_count := shapely.area(clipped).sum() / cell_size.prod()) > 2 * MAX_CHIP_COUNT:
        check_chip_count(estimated_count, source)
    cell_indices, cell_centres = _find_covered_cells(polygons, lower, upper, cell_size, source)
    small_indices = np.setdiff1d(np.flatnonzero(~shapely.is_empty(clipped)), cell_indices)
    inner_points = _find_innermost_points(clipped[small_indices], lower[small_indices], upper[small_indices])
    indices = np.concatenate([point_indices, polygon_indices[cell_indices], polygon_indices[small_indices]])
    centres = np.concatenate([bounds[point_indices, :2], cell_centres, inner_points])
    check_chip_count(len(indices), source)
    order = np.argsort(indices, kind="stable")
    order = order[np.isfinite(centres[order]).all(axis=1)]
    corners = np.floor(centres[order] - cell_size / 2 + 0.5).astype(int)
    return indices[order], np.hstack([corners, corners + cell_size])


def _find_covered_cells(
    polygons: np.ndarray, lower: np.ndarray, upper: np.ndarray, cell_size: np.ndarray, source: object
) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygon index and the centre of each covered cell, by polygon and then by row."""
    grid_shapes = np.maximum((upper - lower + 0.5) // cell_size, 1).astype(int)
    origins = np.round((lower + upper - grid_shapes * cell_size) / 2)
    # A polygon whose bounds contain too few samples covers no cell.
    is_large = (np.ceil((upper - lower) / cell_size * SAMPLES_PER_AXIS) + 1).prod(
        axis=1
    ) >= MIN_COVERAGE * SAMPLES_PER_AXIS**2
    cell_counts = grid_shapes.prod(axis=1) * is_large
    check_chip_count(cell_counts.sum(), source, MAX_CELL_COUNT)
    indices = np.repeat(np.arange(len(polygons)), cell_counts)
    cell_numbers = np.arange(len(indices)) - (cell_counts.cumsum() - cell_counts)[indices]
    corners = origins[indices] + np.column_stack(np.divmod(cell_numbers, grid_shapes[indices, 0])[::-1]) * cell_size
    offsets = (np.indices((SAMPLES_PER_AXIS,) * 2).reshape(2, -1).T + 0.5) / SAMPLES_PER_AXIS * cell_size
    is_covered = np.zeros(len(indices), bool)
    for start in range(0, len(indices), CELL_BATCH_SIZE):
        batch = slice(start, start + CELL_BATCH_SIZE)
        shapes, cells = polygons[indices[batch]], shapely.box(*corners[batch].T, *(corners[batch] + cell_size).T)
        shapely.prepare(shapes)
        is_covered[batch] = shapely.contains_properly(shapes, cells)
        partial = np.flatnonzero(~is_covered[batch] & shapely.intersects(shapes, cells))
        x, y = (corners[batch][partial, None] + offsets).transpose(2, 0, 1)
        # As in GDAL, a sample on the boundary is inside on a right or a top edge.
        is_inside = shapely.contains_xy(shapes[partial, None], np.nextafter(x, -np.inf), np.nextafter(y, np.inf))
        is_covered[start + partial] = is_inside.mean(axis=1) >= MIN_COVERAGE
        shapely.destroy_prepared(shapes)
    return indices[is_covered], corners[is_covered] + cell_size / 2


def _find_innermost_points(polygons: np.ndarray, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the grid point furthest from each polygon's boundary, or NaN. Of equal points, the most central wins.

    Chip ids contain these positions, so `shapely.maximum_inscribed_circle`, which finds others, cannot replace this.
    """
    length, points = INTERIOR_GRID_LENGTH, (lower + upper) / 2
    steps, grid_points = (upper - lower) / length, np.indices((length, length))[::-1].reshape(2, -1).T
    centre_distances = abs(grid_points - length // 2).sum(axis=1).astype("uint8")
    other_indices = np.flatnonzero(~np.isclose(shapely.area(polygons), (upper - lower).prod(axis=1), 1e-6, 0))
    for start in range(0, len(other_indices), POLYGON_BATCH_SIZE):  # A rectangle keeps its centre.
        indices = other_indices[start : start + POLYGON_BATCH_SIZE]
        # One call rasterises the batch, with each polygon in a tile that has an empty border.
        coordinates, tiles = shapely.get_coordinates(polygons[indices], return_index=True)
        coordinates = (coordinates - lower[indices[tiles]]) / steps[indices[tiles]] + 1
        coordinates[:, 1] += tiles * (length + 2)
        shapes = map(json.loads, shapely.to_geojson(shapely.set_coordinates(polygons[indices], coordinates)))
        masks = rasterio.features.rasterize(shapes, (len(indices) * (length + 2), length + 2), dtype="uint8")
        distances = _compute_squared_distances(masks.reshape(len(indices), length + 2, -1), steps[indices])
        is_maximum = distances >= distances.max(axis=0) * 0.999**2
        best_points = grid_points[np.where(is_maximum, centre_distances[:, None], 255).argmin(axis=0)]
        points[indices] = lower[indices] + (best_points + 0.5) * steps[indices]
        points[indices[~distances.any(axis=0)]] = np.nan
    return np.asarray(points)


def _compute_squared_distances(masks: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean distance transforms, of shape (point_count, mask_count), without their borders.

    SciPy's takes one mask a call where their `steps` differ, which is several times slower.
    """
    distances = np.ascontiguousarray(masks.transpose(1, 2, 0)) * np.uint8(255)
    for row in range(1, len(distances)):
        np.minimum(distances[row], distances[row - 1] + 1, out=distances[row])
    for row in reversed(range(len(distances) - 1)):
        np.minimum(distances[row], distances[row + 1] + 1, out=distances[row])
    # In units of the column step, k columns add k² = 1 + 3 + ... + (2k - 1).
    squares = np.square(distances[1:-1].swapaxes(0, 1) * (steps[:, 1] / steps[:, 0]).astype("float32"), order="C")
    for increment in range(1, len(squares), 2):
        np.minimum(squares[1:-1], np.minimum(squares[:-2], squares[2:]) + increment, out=squares[1:-1])
    return np.asarray(squares[1:-1].swapaxes(0, 1).reshape(-1, len(masks)))


def find_valid_chips(raster: Raster, boxes: np.ndarray) -> np.ndarray:
    """Return whether each chip has a valid pixel in any of the selected bands."""
    band_indices, _ = raster.layout.select(raster.options.bands, raster.options.band_names, raster)
    if not raster.may_have_invalid_pixels or not len(boxes):
        return np.ones(len(boxes), bool)
    boxes, is_valid = boxes.clip(0, raster.size[::-1] * 2), np.zeros(len(boxes), bool)
    block_ids = boxes[:, :2] // BLOCK_LENGTH @ [1, raster.size[1]]
    order = np.argsort(block_ids, kind="stable")
    for rows in np.split(order, np.flatnonzero(np.diff(block_ids[order])) + 1):
        for band_index in band_indices:  # The first band usually settles it.
            if not len(rows := rows[~is_valid[rows]]):
                break
            (left, top), (right, bottom) = boxes[rows, :2].min(axis=0).tolist(), boxes[rows, 2:].max(axis=0).tolist()
            try:
                valid = raster.read(Window(top, left, bottom - top, right - left), [band_index]).valid
            except InputError:
                valid = None  # Decoding reports the error, or skips these chips.
            windows = (boxes[rows] - [left, top] * 2).tolist()
            is_valid[rows] = valid is None or [valid[y0:y1, x0:x1].any() for x0, y0, x1, y1 in windows]
    return is_valid
