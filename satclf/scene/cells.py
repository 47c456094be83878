"""Mapping with a model that predicts one label for each chip: a window is predicted for each cell."""

import math
from collections.abc import Iterator

import numpy as np

from satclf.inference import Predictor
from satclf.raster import Size, Window
from satclf.scene import blocks, grid
from satclf.scene.job import MapJob, Patch
from satclf.scene.reader import Scene

MAX_BLOCK_CELLS = 4096


class CellJob(MapJob):
    def __init__(self, scene: Scene, cell_size: Size) -> None:
        super().__init__(scene, cell_size)
        spec = scene.reader.spec
        tops, lefts = map(grid.get_cell_offsets, scene.size, self.chip_size, cell_size, strict=True)
        if spec.input.is_per_pixel:  # The crop's centre must be in the cell, at the scene's edge too.
            axes = zip(scene.size, self.chip_size, cell_size, strict=True)
            tops, lefts = (np.arange(0, length, step) + step // 2 - size // 2 for length, size, step in axes)
        shape, block_pixels = (len(tops), len(lefts)), blocks.BLOCK_VALUES // len(spec.bands)
        self.tops, self.lefts = tops, lefts
        self.blocks = grid.partition_grid(shape, cell_size, scene.block_size, block_pixels, MAX_BLOCK_CELLS)
        self.input_size, self.pixel_count = self.chip_size, self.cell_count * math.prod(self.chip_size)

    def iter_patches(
        self, predictor: Predictor, block: blocks.Block, mask: np.ndarray | None, thread_count: int
    ) -> Iterator[Patch]:
        spec, edges = predictor.spec, self._get_edges(block.cells)
        pixel_counts = block.count_valid_pixels(
            *((axis[:-1] - origin, axis[1:] - origin) for axis, origin in zip(edges, block.extent[:2], strict=True))
        )
        valid = (pixel_counts > 0) & (True if mask is None else mask)
        predictions = block.predict_windows(predictor, valid, self.cell_count)
        layers = {
            "out": spec.task.decide(predictions.probabilities),
            "review": predictions.get_review_reasons(spec.task, spec.calibration) != "",
            "probabilities": predictions.probabilities,
        }
        yield Patch(block.cells, valid, layers, pixel_counts[valid])

    def measure_km2(self, scene: Scene, patch: Patch) -> np.ndarray:
        axes = zip(self._get_edges(patch.cells), np.nonzero(patch.valid), strict=True)
        centres = ((edges[indices] + edges[indices + 1]) / 2 for edges, indices in axes)
        return np.asarray(np.asarray(patch.pixel_counts) * scene.measure_pixel_areas(*centres) / 1e6)

    def _get_edges(self, cells: Window) -> list[np.ndarray]:
        """Return the boundaries of the rows and of the columns, in pixels of the scene."""
        return [
            np.minimum(np.arange(axis.start, axis.stop + 1) * step, length)
            for axis, step, length in zip(cells.slices, self.cell_size, self.scene_size, strict=True)
        ]
