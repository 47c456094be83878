"""Where each record's pixels are: a whole file, a box or a point in a file, or an array."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
import scipy.spatial

from satclf.raster import Location, Size, Window

MARGIN = 0.15  # Shows an object's surroundings, and tolerates a tight box.


class ChipSource:
    """One raster per row, read whole. Subclasses cut a window from it."""

    max_pixel_count: float = 8192**2  # Of a raster that is one chip.

    def __init__(self, files: Sequence[Location] = ()) -> None:
        self.files = files
        self.boxes = np.zeros((len(files), 0))  # Left, top, right and bottom, where a window is cut.

    def take(self, rows: np.ndarray) -> Self:
        subset = copy.copy(self)
        subset.files, subset.boxes = [self.files[row] for row in rows.tolist()], self.boxes[rows]
        return subset

    def group_rows(self, rows: Iterable[int]) -> list[tuple[Location | np.ndarray, list[int]]]:
        """Return each distinct raster with its rows."""
        rows_by_file: dict[Location, list[int]] = {}
        for row in rows:
            rows_by_file.setdefault(self.files[row], []).append(row)
        return list(rows_by_file.items())

    def choose_size(self, margin: float | None) -> Size | None:
        """Return the default chip size, or None if the rasters' own sizes decide it."""
        return None

    def get_window(self, row: int, raster_size: Size, size: Size, margin: float | None) -> Window | None:
        """Return the window for a chip of `size`, or None for the whole raster."""
        return None

    def get_ground_size(self, pixel_size: np.ndarray, raster_size: Size, size: Size) -> np.ndarray | None:
        """Return the ground height and width of a chip, or None if it differs from row to row."""
        return np.asarray(pixel_size * raster_size)

    def find_overlapping_pairs(self, rows: np.ndarray, size: Size) -> np.ndarray:
        """Return the pairs of indices into `rows` whose chips share at least three quarters of their pixels."""
        return np.zeros((0, 2), int)


class ArraySource(ChipSource):
    """An array of shape (chip_count, height, width, bands), which may be masked."""

    max_pixel_count = np.inf

    def __init__(self, arrays: np.ndarray) -> None:
        super().__init__()
        self.arrays = arrays

    def group_rows(self, rows: Iterable[int]) -> list[tuple[Location | np.ndarray, list[int]]]:
        return [(self.arrays[row], [row]) for row in rows]


class BoxSource(ChipSource):
    """A window of the chip's proportions around each box, with a margin."""

    max_pixel_count = np.inf

    def __init__(self, files: Sequence[Location], boxes: np.ndarray) -> None:
        self.files, self.boxes = files, boxes

    def choose_size(self, margin: float | None) -> Size:
        """Return 64, 96 or 128 pixels, whichever is nearest to the median window."""
        box_length = np.median((self.boxes[:, 2:] - self.boxes[:, :2]).max(axis=1))
        length = int(np.clip(32 * round(box_length * (1 + 2 * (MARGIN if margin is None else margin)) / 32), 64, 128))
        return length, length

    def get_window(self, row: int, raster_size: Size, size: Size, margin: float | None) -> Window:
        left, top, right, bottom = self.boxes[row].tolist()
        is_whole_raster = (bottom - top, right - left) == raster_size  # It is a crop already.
        margin = 0 if is_whole_raster else MARGIN if margin is None else margin
        scale = max((bottom - top) / size[0], (right - left) / size[1]) * (1 + 2 * margin)
        return self._centre_window(row, max(1, round(size[0] * scale)), max(1, round(size[1] * scale)))

    def get_ground_size(self, pixel_size: np.ndarray, raster_size: Size, size: Size) -> np.ndarray | None:
        return None

    def _centre_window(self, row: int, height: int, width: int) -> Window:
        left, top, right, bottom = self.boxes[row].tolist()
        return Window(round((top + bottom - height) / 2), round((left + right - width) / 2), height, width)


class PointSource(BoxSource):
    """A window of a fixed pixel count around each box's centre. `zoom` shrinks it, to match a model's resolution."""

    zoom = np.ones(2)

    def choose_size(self, margin: float | None) -> Size:
        left, top, right, bottom = self.boxes[0].tolist()
        return bottom - top, right - left

    def get_window(self, row: int, raster_size: Size, size: Size, margin: float | None) -> Window:
        return self._centre_window(row, *self.get_window_size(size).tolist())

    def get_window_size(self, size: Size) -> np.ndarray:
        return np.asarray(np.maximum(np.round(size / self.zoom), 1), int)

    def get_ground_size(self, pixel_size: np.ndarray, raster_size: Size, size: Size) -> np.ndarray:
        return np.asarray(pixel_size * self.get_window_size(size))

    def find_overlapping_pairs(self, rows: np.ndarray, size: Size) -> np.ndarray:
        centres = (self.boxes[rows, :2] + self.boxes[rows, 2:]) / 2 / size[::-1]
        file_ids: dict[Location, int] = {}  # Chips of different rasters are at least 1 apart on a third axis.
        points = np.c_[centres, [file_ids.setdefault(self.files[row], len(file_ids)) for row in rows.tolist()]]
        return np.asarray(scipy.spatial.KDTree(points).query_pairs(0.25, p=1, output_type="ndarray"))


class PixelSource(PointSource):
    """A window around each labelled pixel. Neighbours resemble each other, so they are not searched for duplicates."""

    def find_overlapping_pairs(self, rows: np.ndarray, size: Size) -> np.ndarray:
        return np.zeros((0, 2), int)


class WindowSource(ChipSource):
    """Exactly each row's box, as if it were a file of its own. An empty box stands for the whole raster.

    Attributes:
        image_sizes: The usual sizes of the rasters that are read whole.
    """

    max_pixel_count = np.inf

    def __init__(self, files: Sequence[Location], boxes: np.ndarray, image_sizes: Iterable[Size] = ()) -> None:
        self.files, self.boxes, self.image_sizes = files, np.asarray(boxes, "int64"), frozenset(image_sizes)

    def count_window_sizes(self) -> Counter[Size]:
        sizes = (self.boxes[:, 2:] - self.boxes[:, :2]).tolist()
        return Counter((height, width) for width, height in sizes if width)

    def choose_size(self, margin: float | None) -> Size | None:
        return next((size for size, _ in self.count_window_sizes().most_common(1)), None)

    def get_window(self, row: int, raster_size: Size, size: Size, margin: float | None) -> Window | None:
        left, top, right, bottom = self.boxes[row].tolist()
        return Window(top, left, bottom - top, right - left) if right > left else None

    def get_ground_size(self, pixel_size: np.ndarray, raster_size: Size, size: Size) -> np.ndarray | None:
        sizes = [raster_size] if raster_size in self.image_sizes else list(self.count_window_sizes())
        return np.asarray(pixel_size * sizes[0]) if len(sizes) == 1 else None
