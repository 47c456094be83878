"""Mapping with a per-pixel model: it runs on whole tiles, each with a margin, so no work is repeated for each crop."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from satclf.inference import Predictor
from satclf.inference.predictor import Forward
from satclf.raster import Window
from satclf.scene.blocks import Block
from satclf.scene.job import MapJob, Patch
from satclf.scene.reader import Scene
from satclf.spec import ModelSpec

TILE_LENGTH = 192  # A larger tile has less margin, but its features do not fit in the processor's cache.
TILES_PER_BLOCK = 16


class PixelJob(MapJob):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene, (1, 1))
        (height, width), (crop_height, crop_width) = scene.size, self.chip_size
        self.tops, self.lefts = np.arange(height) - crop_height // 2, np.arange(width) - crop_width // 2
        self._tile_length, block_width = TILE_LENGTH, TILE_LENGTH * TILES_PER_BLOCK
        corners = itertools.product(range(0, height, TILE_LENGTH), range(0, width, block_width))
        self.blocks = [Window(*corner, TILE_LENGTH, block_width).clip(scene.size) for corner in corners]
        self.input_size = TILE_LENGTH + crop_height - 1, TILE_LENGTH + crop_width - 1
        self.pixel_count = height * width

    def iter_patches(
        self, predictor: Predictor, block: Block, mask: np.ndarray | None, thread_count: int
    ) -> Iterator[Patch]:
        forward, cells = predictor.plan_execution(self.input_size, self.pixel_count).forward, block.cells
        block_valid = block.valid_mask[Window(self.chip_size[0] // 2, self.chip_size[1] // 2, *cells[2:]).slices]
        block_valid = block_valid if mask is None else block_valid & mask
        with ThreadPoolExecutor(thread_count) as executor:
            futures = [
                (left, valid, executor.submit(_classify_tile, forward, predictor.spec, block.pixels[:, left:], valid))
                for left in range(0, cells.width, self._tile_length)
                if (valid := block_valid[:, left : left + self._tile_length]).any()
            ]
            for left, valid, future in futures:
                layers = future.result()
                if not self.has_probabilities:  # They would be most of what a worker sends.
                    layers["probabilities"] = np.empty((0, 0), "float32")
                yield Patch(Window(cells.top, cells.left + left, *valid.shape), valid, layers)

    def measure_km2(self, scene: Scene, patch: Patch) -> np.ndarray:
        top, left, height, width = patch.cells
        row_km2 = scene.measure_pixel_areas(top + np.arange(height) + 0.5, np.full(height, left + width / 2)) / 1e6
        return np.repeat(row_km2, patch.valid.sum(axis=1))


def _classify_tile(forward: Forward, spec: ModelSpec, pixels: np.ndarray, valid: np.ndarray) -> dict[str, np.ndarray]:
    """Return the layers of the valid pixels, which are at the left of `pixels`, inside its margin."""
    outputs = forward(pixels[None, :, : valid.shape[1] + spec.input.size[1] - 1].astype("float32"))
    probabilities, novelty = (
        output if valid.all() else output.compress(valid.ravel(), axis=0) for output in outputs[:2]
    )
    labels, needs_review = spec.task.decide(probabilities), np.ones(len(novelty), bool)
    if spec.calibration:
        needs_review = (novelty > 1) | ~spec.calibration.is_confident(spec.task, probabilities, labels)
    return {"out": labels, "review": needs_review, "probabilities": probabilities}
