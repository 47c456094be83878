"""The work of mapping one scene, divided into blocks that give the same result in any process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from satclf.inference import Predictor
from satclf.raster import Size, Window
from satclf.scene.blocks import Block, get_extent, read_block
from satclf.scene.imagery import ImageryGrid
from satclf.scene.reader import Scene


class Patch(NamedTuple):
    """The predictions for a rectangle of the map, as `RasterWriter.write_block` takes them."""

    cells: Window
    valid: np.ndarray
    layers: dict[str, np.ndarray]
    pixel_counts: np.ndarray | None = None  # Of the valid cells, unless each is one pixel.


class BlockResult(NamedTuple):
    extent: Window  # Within the scene.
    imagery: np.ndarray | None
    patches: Iterable[Patch]


class MapJob(ABC):
    """It holds no file and no model, so it can be sent to a worker.

    Attributes:
        tops, lefts: The first pixel of each cell's window.
        blocks: They form a regular grid over the map.
        input_size, pixel_count: The arguments of `Predictor.plan_execution` for the whole job.
        imagery_grid: The pixels to return for a preview.
        has_probabilities: Whether the probabilities are written.
    """

    tops: np.ndarray
    lefts: np.ndarray
    blocks: list[Window]
    input_size: Size
    pixel_count: int
    imagery_grid: ImageryGrid | None = None
    has_probabilities = False

    def __init__(self, scene: Scene, cell_size: Size) -> None:
        self.scene_size, self.cell_size, self.chip_size = scene.size, cell_size, scene.reader.spec.input.size
        self.cell_count = int(np.prod(scene.size) // np.prod(cell_size))  # It omits partial cells.

    def get_extent(self, cells: Window) -> Window:
        return get_extent(self.chip_size, self.tops, self.lefts, cells)

    def read_block(self, read: Callable[[Window], np.ndarray], cells: Window) -> Block:
        return read_block(read, self.chip_size, self.tops, self.lefts, cells)

    def classify_block(
        self, predictor: Predictor, block: Block, mask: np.ndarray | None, thread_count: int
    ) -> BlockResult:
        """Classify the valid cells within `mask`. The patches are computed as they are iterated over."""
        imagery = self.imagery_grid.sample_pixels(block.extent, block.pixels) if self.imagery_grid else None
        return BlockResult(block.extent, imagery, self.iter_patches(predictor, block, mask, thread_count))

    @abstractmethod
    def iter_patches(
        self, predictor: Predictor, block: Block, mask: np.ndarray | None, thread_count: int
    ) -> Iterable[Patch]: ...

    @abstractmethod
    def measure_km2(self, scene: Scene, patch: Patch) -> np.ndarray:
        """Return the ground area of each valid cell."""
