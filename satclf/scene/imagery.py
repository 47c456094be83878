"""A reduced copy of a scene, sampled from the blocks that mapping reads, so that a preview needs no second pass."""

from dataclasses import dataclass

import numpy as np

from satclf.raster import Window, find_rgb_indices, is_valid_value
from satclf.scene.grid import partition_grid
from satclf.scene.reader import Scene
from satclf.spec import ModelSpec

MAX_LENGTH = 1600
BLOCK_PIXELS, MAX_READ_PIXELS = 2**20, 2**25  # Of the parts that mapping skipped.
STRETCH_PERCENTILES, GAMMA = (2, 98), 0.7  # Vegetation and water are nearly black in a linear stretch.


@dataclass(frozen=True, eq=False)
class ImageryGrid:
    """The rows, columns and bands of a scene that a preview shows."""

    rows: np.ndarray
    columns: np.ndarray
    bands: list[int]

    def sample_pixels(self, window: Window, pixels: np.ndarray) -> np.ndarray:
        """Return the grid's values within `pixels`, the result of `Scene.read(window)`."""
        rows, columns = self.find_slices(window)
        sample = pixels[(self.rows[rows] - window.top)[:, None], self.columns[columns] - window.left]
        return np.asarray(sample[..., self.bands])

    def find_slices(self, window: Window) -> tuple[slice, slice]:
        rows, columns = (
            slice(*np.searchsorted(positions, [axis.start, axis.stop]))
            for positions, axis in zip((self.rows, self.columns), window.slices, strict=True)
        )
        return rows, columns


class ImagerySample:
    """Three display bands of at most `MAX_LENGTH`² evenly spaced pixels within `extent`, a window of the scene."""

    def __init__(self, scene: Scene, spec: ModelSpec, extent: Window) -> None:
        self.extent, self._scene, band_count = extent, scene, len(spec.bands)
        default_bands = [3, 2, 1] if band_count >= 10 else np.minimum([2, 1, 0], band_count - 1).tolist()
        bands = find_rgb_indices(spec.bands, band_count, spec.input.sensor) or default_bands
        step = max(1, max(extent[2:]) / MAX_LENGTH)
        rows, columns = (
            start + ((np.arange(count := max(1, round(length / step))) + 0.5) * length / count).astype(int)
            for start, length in zip(extent[:2], extent[2:], strict=True)
        )
        self.grid = ImageryGrid(rows, columns, bands)
        self._values = np.full((len(rows), len(columns), 3), np.nan, "float32")
        self._is_sampled = np.zeros(self._values.shape[:2], bool)

    def add_pixels(self, window: Window, pixels: np.ndarray) -> None:
        """Sample `pixels`, the result of `Scene.read(window)`."""
        self.add_sample(window, self.grid.sample_pixels(window, pixels))

    def add_sample(self, window: Window, sample: np.ndarray) -> None:
        slices = self.grid.find_slices(window)
        self._values[slices], self._is_sampled[slices] = sample, True

    def render_image(self) -> np.ndarray:
        """Return RGBA from 0 to 1. All but 8-bit colour is stretched, and invalid pixels are transparent."""
        self._read_missing_blocks()
        valid = is_valid_value(self._values).all(axis=2)
        values = np.where(valid[..., None], self._values, 0)
        lower, upper, gamma = np.zeros(3), np.full(3, 255.0), 1.0
        if valid.any():
            sample = values[valid]
            is_true_colour = self._scene.finest.dtype == "uint8" and self._scene.sample.shape[-1] == 3
            if not is_true_colour or sample.max() <= 1:
                lower, upper = np.percentile(sample[:: 1 + len(sample) // 2**18], STRETCH_PERCENTILES, axis=0)
                gamma = GAMMA
        colours = (values - lower.astype("float32")) / np.where(upper > lower, upper - lower, 1).astype("float32")
        return np.dstack([colours.clip(0, 1) ** gamma, valid])

    def _read_missing_blocks(self) -> None:
        blocks = partition_grid(self.extent[2:], (1, 1), self._scene.block_size, BLOCK_PIXELS, BLOCK_PIXELS)
        windows = [block.shift(*self.extent[:2]) for block in blocks]
        windows = [window for window in windows if not self._is_sampled[self.grid.find_slices(window)].all()]
        if sum(window.height * window.width for window in windows) <= MAX_READ_PIXELS:
            for window in windows:
                self.add_pixels(window, self._scene.read(window))
