"""The one resampler: bilinear and antialiased, by windows, with invalid pixels excluded."""

from collections.abc import Callable
from functools import lru_cache
from operator import itemgetter

import numpy as np
from scipy.sparse import csr_array

from satclf.raster.pixels import Pixels, Size, Window, cast_values

STRIP_PIXELS = 2**22  # Source pixels that are read at once, whatever the reduction factor.
MAX_INVALID_WEIGHT = 0.4999  # An exact half is common, and its rounding depends on the strips.


def resample_window(read: Callable[[Window], Pixels], source_size: Size, size: Size, window: Window) -> Pixels:
    """Return `window` of a source that is resampled to `size`. Adjacent windows have no seam.

    The dtype is kept. An output pixel is valid if valid source pixels have more than half of its weight.
    """
    top, row_weights = _compute_weights(source_size[0], size[0], window.top, window.height)
    left, column_weights = _compute_weights(source_size[1], size[1], window.left, window.width)
    height, width = row_weights.shape[1], column_weights.shape[1]

    def apply_weights(weights: csr_array, array: np.ndarray) -> np.ndarray:
        rows = weights @ array.astype("float32", copy=False).reshape(len(array), -1)
        columns = rows.reshape(window.height, width, -1).swapaxes(0, 1).reshape(width, -1)
        return np.asarray(column_weights @ columns).reshape(window.width, window.height, -1).swapaxes(0, 1)

    total = invalid_weight = np.zeros((), "float32")
    strip_height = max(1, STRIP_PIXELS // width)
    for start in range(0, height, strip_height):
        weights = row_weights if height <= strip_height else row_weights[:, start : start + strip_height]
        values, valid = read(Window(top + start, left, weights.shape[1], width))
        total = total + apply_weights(weights, values if valid is None else np.where(valid, values, 0))
        if valid is not None:
            invalid_weight = invalid_weight + apply_weights(weights, ~valid)
    if invalid_weight.any():
        total = total / np.maximum(1 - invalid_weight, 0.5)
    return Pixels(cast_values(total, values.dtype)).restrict(invalid_weight < MAX_INVALID_WEIGHT)


def find_source_range(source_length: int, length: int, axis: slice) -> range:
    """Return the source indices that are read for `axis`, a slice of an axis that is resampled to `length`."""
    outputs = range(length)[max(axis.start, 0) : axis.stop]
    if source_length == length:
        return outputs
    start, weights = _compute_weights(source_length, length, outputs.start, len(outputs))
    return range(start, start + weights.shape[1])


def resize_pixels(pixels: Pixels, size: Size) -> Pixels:
    if (source_size := pixels.values.shape[:2]) == size:
        return pixels
    return resample_window(
        lambda window: pixels.apply(itemgetter(window.slices)), source_size, size, Window(0, 0, *size)
    )


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize an array of shape (height, width, bands)."""
    return resize_pixels(Pixels(image), size).values


@lru_cache(maxsize=512)
def _compute_weights(source_length: int, length: int, start: int, count: int) -> tuple[int, csr_array]:
    """Return the first source index, and the weights from there of `count` outputs from `start`.

    The float32 arithmetic follows `tf.image.resize`, on whose exact output saved checkpoints and studies depend.
    """
    step = np.float32(1 / float(np.float32(length) / np.float32(source_length)))
    radius = max(step, np.float32(1))
    centres = (np.arange(start, start + count, dtype="float32")[:, None] + 0.5) * step
    indices = np.ceil(centres - radius - 0.5) + np.arange(2 * int(np.ceil(radius)) + 1, dtype="float32")
    weights = np.maximum(1 - abs((indices + 0.5 - centres) * (1 / radius)), 0)
    weights *= (indices >= 0) & (indices < source_length)
    weights *= 1 / weights.cumsum(axis=1)[:, -1:]
    rows, columns = np.nonzero(weights)[0], indices[weights > 0].astype(int)
    return int(columns.min()), csr_array((weights[weights > 0], (rows, columns - columns.min())))
