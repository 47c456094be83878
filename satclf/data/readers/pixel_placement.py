"""A bounded sample of the labelled pixels, each as the centre of a chip."""

import numpy as np
import pandas as pd
import shapely

from satclf.data.readers.chip_placement import place_chips
from satclf.raster import Size

MAX_PIXEL_COUNT = 12_000  # Neighbours are nearly copies, so more of them add time and no accuracy.
MIN_CLASS_FRACTION = 1 / 24  # Of that count, which a rare class keeps if it can.


def allocate_pixels(class_areas: np.ndarray, max_count: int = MAX_PIXEL_COUNT) -> np.ndarray:
    """Return how many pixels to keep of each class: in proportion, but with a minimum."""
    return np.asarray(max_count * np.maximum(class_areas / max(class_areas.sum(), 1), MIN_CLASS_FRACTION))


def compute_steps(class_areas: np.ndarray, max_count: int = MAX_PIXEL_COUNT) -> list[int]:
    """Return, per class, the spacing of a grid that has at least its allocation."""
    return [max(1, int(step)) for step in np.sqrt(class_areas / allocate_pixels(class_areas, max_count))]


def place_pixels(
    shapes: np.ndarray, labels: np.ndarray, raster_size: Size, source: object, max_count: int = MAX_PIXEL_COUNT
) -> tuple[np.ndarray, np.ndarray]:
    """Return each sampled pixel's index into `shapes`, and its left, top, right and bottom."""
    class_ids, bounds = pd.factorize(labels, use_na_sentinel=False)[0], shapely.bounds(shapes)
    visible_areas = (np.minimum(bounds[:, 2:], raster_size[::-1]) - np.maximum(bounds[:, :2], 0)).clip(0).prod(axis=1)
    areas = np.nan_to_num(np.minimum(shapely.area(shapes), visible_areas))
    steps = np.array(compute_steps(np.bincount(class_ids, areas), max_count), int)[class_ids]
    chunks = [np.zeros((0, 3), int)]
    steps[areas < 4 * steps**2] = 1
    for step in [*np.unique(steps[steps > 1]).tolist(), 1]:
        members = np.flatnonzero(steps == step)
        indices, cells = place_chips(shapes[members], (step, step), raster_size, source)
        chunk = np.column_stack([members[indices], cells[:, :2] + step // 2])
        if step > 1:  # A polygon that is narrower than the step is listed again, pixel by pixel.
            chunk = chunk[shapely.contains_xy(shapes[chunk[:, 0]], *(chunk[:, 1:] + 0.5).T)]
            steps[np.setdiff1d(members, chunk[:, 0])] = 1
        chunks.append(chunk)
    rows = np.concatenate(chunks)
    rows = rows[np.argsort(rows[:, 0], kind="stable")]
    is_only_pixel = np.bincount(rows[:, 0])[rows[:, 0]] == 1
    rows = rows[thin_pixels(class_ids[rows[:, 0]], max_count, is_only_pixel)]
    return rows[:, 0], np.hstack([rows[:, 1:], rows[:, 1:] + 1])


def thin_pixels(class_ids: np.ndarray, max_count: int, is_preferred: np.ndarray | bool = False) -> np.ndarray:
    """Return a mask of a seeded sample that has at most each class's allocation, the preferred pixels first."""
    keys = pd.Series(np.random.default_rng(0).random(len(class_ids)) - is_preferred)
    return np.asarray(
        keys.groupby(class_ids).rank() <= allocate_pixels(np.bincount(class_ids), max_count)[class_ids] + 0.5
    )


def surround_pixels(pixel_boxes: np.ndarray, size: Size) -> np.ndarray:
    """Return the boxes of `size` whose pixel at `size // 2` is each of these."""
    corners = pixel_boxes[:, :2] - np.array(size[::-1]) // 2
    return np.hstack([corners, corners + size[::-1]])
