"""The positions of windows and blocks. It is pure geometry, and reads nothing."""

import itertools
import math

import numpy as np

from satclf.raster import Size, Window


def get_cell_offsets(length: int, chip_length: int, stride: int) -> np.ndarray:
    """Return the first pixel of each cell's window, which is centred on the cell but kept inside the scene.

    >>> get_cell_offsets(10, 4, 4), get_cell_offsets(10, 4, 2)
    (array([0, 4, 6]), array([0, 1, 3, 5, 6]))
    """
    return np.clip(np.arange(0, length, stride) - (chip_length - stride) // 2, 0, max(length - chip_length, 0))


def get_sliding_offsets(length: int, chip_length: int, stride: int) -> np.ndarray:
    """Return the first pixel of a window at every stride, and of one that ends with the scene.

    >>> get_sliding_offsets(11, 4, 3)
    array([0, 3, 6, 7])
    """
    last_offset = max(length - chip_length, 0)
    return np.append(np.arange(0, last_offset, stride), last_offset)


def partition_grid(shape: Size, stride: Size, file_block: Size, pixel_count: int, max_cell_count: int) -> list[Window]:
    """Divide a grid into blocks of about `pixel_count` pixels: square over a tiled file, and wide over strips."""
    cell_count = max(1, min(pixel_count // (stride[0] * stride[1]), max_cell_count))
    width = min(shape[1], cell_count, max(math.isqrt(cell_count), math.ceil(file_block[1] / stride[1])))
    height = max(1, cell_count // width)
    strip_height = height * math.ceil(file_block[0] / stride[0] / height)  # A tall tile is finished before the next.
    return [
        Window(top, left, height, width).clip(shape)
        for start, left in itertools.product(range(0, shape[0], strip_height), range(0, shape[1], width))
        for top in range(start, min(start + strip_height, shape[0]), height)
    ]
