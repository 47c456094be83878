"""Reading a scene block by block, one block ahead of the model."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from satclf.inference import Predictions, Predictor
from satclf.raster import Size, Window, is_valid_value
from satclf.scene.reader import Scene
from satclf.utils import create_progress_bar

BLOCK_VALUES = 3 * 1024**2


@dataclass
class Block:
    """A rectangle of the grid of windows, with the pixels under them."""

    cells: Window  # Within the grid.
    extent: Window  # Of `pixels`, within the scene.
    tops: np.ndarray  # Of the windows, within `pixels`.
    lefts: np.ndarray
    pixels: np.ndarray

    @cached_property
    def valid_mask(self) -> np.ndarray:
        """Which of `pixels` have a valid band."""
        if self.pixels.dtype.kind != "f":
            return np.ones(self.pixels.shape[:2], bool)
        return np.asarray(np.logical_or.reduce([is_valid_value(band) for band in np.moveaxis(self.pixels, -1, 0)]))

    def count_valid_pixels(self, rows: Sequence[np.ndarray], columns: Sequence[np.ndarray]) -> np.ndarray:
        """Count the pixels with a valid band in each of a grid of rectangles, given by their starts and stops."""
        if self.pixels.dtype.kind != "f":
            return np.outer(rows[1] - rows[0], columns[1] - columns[0])
        sums = np.pad(self.valid_mask.cumsum(axis=0, dtype="int32"), [(1, 0), (0, 0)])
        sums = np.pad((sums[rows[1]] - sums[rows[0]]).cumsum(axis=1), [(0, 0), (1, 0)])
        return np.asarray(sums[:, columns[1]] - sums[:, columns[0]])

    def predict_windows(self, predictor: Predictor, mask: np.ndarray, job_count: int) -> Predictions:
        """Predict the windows that `mask` selects, in row-major order."""
        windows = sliding_window_view(self.pixels, predictor.spec.shape)[:, :, 0]
        rows, columns = np.nonzero(mask)
        return predictor.predict(
            lambda batch: windows[self.tops[rows[batch]], self.lefts[columns[batch]]], len(rows), job_count
        )


def get_extent(chip_size: Size, tops: np.ndarray, lefts: np.ndarray, cells: Window) -> Window:
    """Return the pixels under `cells`, a rectangle of the grid of windows at `tops` and `lefts`."""
    (top, bottom), (left, right) = (
        offsets[axis][[0, -1]].tolist() for offsets, axis in zip((tops, lefts), cells.slices, strict=True)
    )
    return Window(top, left, bottom - top + chip_size[0], right - left + chip_size[1])


def read_block(
    read: Callable[[Window], np.ndarray], chip_size: Size, tops: np.ndarray, lefts: np.ndarray, cells: Window
) -> Block:
    extent, (rows, columns) = get_extent(chip_size, tops, lefts, cells), cells.slices
    return Block(cells, extent, tops[rows] - extent.top, lefts[columns] - extent.left, read(extent))


def iter_blocks(
    scene: Scene, chip_size: Size, tops: np.ndarray, lefts: np.ndarray, grid_blocks: Sequence[Window], task: str | None
) -> Generator[Block]:
    """Yield the blocks of a grid of windows at `tops` and `lefts`, with a progress bar if `task` names one."""
    read = partial(read_block, scene.read, chip_size, tops, lefts)
    with ThreadPoolExecutor(1) as reader, create_progress_bar(task is not None) as bar:
        task_id = bar.add_task(task or "", total=sum(cells.height * cells.width for cells in grid_blocks))
        future = reader.submit(read, grid_blocks[0])
        for next_cells in [*grid_blocks[1:], None]:
            block = future.result()
            future = reader.submit(read, next_cells) if next_cells else future
            yield block
            bar.advance(task_id, block.cells.height * block.cells.width)
