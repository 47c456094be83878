"""Running a model over the blocks of a scene, in this process or on a cluster."""

import math
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import pandas as pd

from satclf.inference import Model
from satclf.inference.drift import measure_drift
from satclf.inference.shared_model import SharedModel
from satclf.raster import Size, Window
from satclf.scene.areas import AreaEstimator
from satclf.scene.blocks import iter_blocks
from satclf.scene.cells import CellJob
from satclf.scene.cluster import Cluster
from satclf.scene.colours import Colours
from satclf.scene.imagery import ImagerySample
from satclf.scene.job import BlockResult, MapJob
from satclf.scene.legend import Legend
from satclf.scene.masks import Mask, open_mask
from satclf.scene.pixels import PixelJob
from satclf.scene.rasters import WriteBlock
from satclf.scene.reader import Scene, SceneFiles, open_scene
from satclf.scene.sieve import count_min_cells
from satclf.utils import InputError, PathLike, emit_notice

type Advance = Callable[[float], None]  # Reports that a further fraction of a scene is done.


class Mapper:
    """A model with the options of `classify` that apply to any scene. `client` is a `distributed.Client` or None."""

    def __init__(
        self,
        model: Model | PathLike,
        client: Any,
        stride: int | None,
        mask: PathLike | None,
        min_area: float | None,
        colors: Colours | None,
        read_options: dict[str, Any],
    ) -> None:
        self.model = SharedModel(model)
        self.spec = spec = self.model.predictor.spec
        self.legend = Legend.create(spec.task, colors)
        self.cell_size = _get_cell_size(spec.input.size, 1 if stride is None and spec.input.is_per_pixel else stride)
        self.mask, self.min_area, self.read_options = mask, min_area, read_options
        self.cluster = None if client is None else Cluster(client, self.model)

    @contextmanager
    def open_run(self, files: SceneFiles, is_lazy: bool = False) -> Iterator[MapRun]:
        with open_scene(files, self.spec, is_lazy=is_lazy, **self.read_options) as scene, ExitStack() as resources:
            yield MapRun(self, scene, resources)


class MapRun:
    """An open scene, with the `shape` and `georeference` of its map."""

    def __init__(self, mapper: Mapper, scene: Scene, resources: ExitStack) -> None:
        self.mapper, self.scene, cell_size = mapper, scene, mapper.cell_size
        is_dense = mapper.spec.input.is_per_pixel and cell_size == (1, 1)
        self.job: MapJob = PixelJob(scene) if is_dense else CellJob(scene, cell_size)
        self.shape = math.ceil(scene.size[0] / cell_size[0]), math.ceil(scene.size[1] / cell_size[1])
        self.georeference = scene.georeference.scale(*cell_size)
        self.mask: Mask | None = None
        if mapper.mask is not None:
            self.mask = resources.enter_context(open_mask(mapper.mask, self.shape, self.georeference))
        self.input_paths = scene.paths + (self.mask.paths if self.mask else [])
        self.min_cell_count = 0 if mapper.min_area is None else count_min_cells(mapper.min_area, scene, cell_size)

    def read_mask(self, cells: Window) -> np.ndarray | None:
        return self.mask.read(cells) if self.mask else None

    def report_drift(self) -> None:
        sample, predictor = self.scene.sample, self.mapper.model.predictor
        predictions = predictor.predict(sample.__getitem__, len(sample), self.job.cell_count)
        if predictor.spec.calibration and (drift := measure_drift(predictor.spec, predictions)):
            emit_notice(f"{self.scene.finest}: {drift}")  # A batch has many scenes.

    def classify_blocks(
        self, write_block: WriteBlock, advance: Advance, imagery: ImagerySample | None = None
    ) -> tuple[pd.DataFrame, float]:
        """Write every valid cell within the mask. Return the areas, and the fraction of the cells that need review."""
        job, cluster = self.job, self.mapper.cluster
        job.imagery_grid = imagery.grid if imagery else None
        grid_blocks = [cells for cells in job.blocks if not self.mask or self.mask.read(cells).any()]
        cell_count = sum(cells.height * cells.width for cells in grid_blocks)
        estimator, review_count = AreaEstimator(self.mapper.spec), 0
        results = (
            cluster.iter_results(self.scene, job, grid_blocks, self.read_mask)
            if cluster
            else self._iter_local_results(grid_blocks)
        )
        with closing(results):
            # The order is fixed, since the areas depend on it: they come from sums of floats and a random sample.
            for cells, result in zip(grid_blocks, results, strict=True):
                if imagery and result.imagery is not None:
                    imagery.add_sample(result.extent, result.imagery)
                for patch in result.patches:
                    write_block(patch.cells, patch.valid, layers := patch.layers)
                    km2 = job.measure_km2(self.scene, patch)
                    estimator.add_cells(layers["out"], layers["probabilities"], patch.pixel_counts, km2)
                    review_count += int(np.count_nonzero(layers["review"]))
                advance(cells.height * cells.width / cell_count)
        return estimator.estimate_areas(), review_count / max(estimator.cell_count, 1)

    def _iter_local_results(self, grid_blocks: list[Window]) -> Generator[BlockResult]:
        job, predictor, thread_count = self.job, self.mapper.model.predictor, os.process_cpu_count() or 1
        with closing(iter_blocks(self.scene, job.chip_size, job.tops, job.lefts, grid_blocks, None)) as scene_blocks:
            for block in scene_blocks:
                yield job.classify_block(predictor, block, self.read_mask(block.cells), thread_count)


def _get_cell_size(chip_size: Size, stride: int | None) -> Size:
    if stride is not None and stride not in range(1, min(chip_size) + 1):
        raise InputError(
            f"stride must be a whole number from 1 to the chip's {min(chip_size)} pixels, but is {stride}."
        )
    return chip_size if stride is None else (int(stride), int(stride))
