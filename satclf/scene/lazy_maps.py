"""The map of a Dask-backed scene as a Dask array, with a chunk for each block of its job."""

import uuid
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import dask
import dask.array
import numpy as np
from dask.highlevelgraph import HighLevelGraph

from satclf.inference.drift import report_drift
from satclf.inference.shared_model import FixedPlanPredictor, ModelPackage, PlanChoice, SharedModel
from satclf.raster import Window
from satclf.raster.geo_array import GeoArray
from satclf.scene import worker
from satclf.scene.cluster import create_remote_job
from satclf.scene.legend import Legend
from satclf.scene.mapper import MapRun
from satclf.scene.planes import create_empty_planes, draw_patch, sieve_planes


def create_lazy_planes(run: MapRun, source: GeoArray) -> Any:
    """Return an array of shape (band_count, height, width). No pixel of the scene is read."""
    job, legend, name = run.job, run.mapper.legend, f"classify-{uuid.uuid4().hex}"
    remote = create_remote_job(run.scene, job, run.mapper.model)
    values = source.select_values(slice(None), slice(None), remote.reader.band_indices)
    model = dask.delayed(run.mapper.model, name=f"model-{name}", traverse=False)
    sample_ranges = zip(*map(remote.find_source_ranges, remote.reader.list_sample_windows()), strict=True)
    rows, columns = (sorted(set().union(*ranges)) for ranges in sample_ranges)
    resolved = dask.delayed(partial(_resolve_units, remote, rows, columns), name=f"units-{name}")(
        model, values[rows][:, columns]
    )

    first_column, first_row = (sorted(cells for cells in job.blocks if not cells[axis]) for axis in (1, 0))
    for axis, grid_blocks in enumerate((first_column, first_row)):
        values = _gather_chunks(
            values, axis, (remote.find_source_ranges(job.get_extent(cells))[axis] for cells in grid_blocks)
        )
    values = values.rechunk({2: -1}, method="tasks")

    tasks: dict[Any, Any] = {}
    for cells in job.blocks:
        row, column = cells.top // job.blocks[0].height, cells.left // job.blocks[0].width
        if (mask := run.read_mask(cells)) is not None and not mask.any():
            tasks[name, 0, row, column] = (partial(create_empty_planes, legend, cells),)
        else:
            task = partial(_classify_chunk, legend, cells, worker.pack_mask(mask))
            tasks[name, 0, row, column] = task, model.key, resolved.key, (values.name, row, column, 0)
    chunks = (
        (legend.band_count,),
        tuple(cells.height for cells in first_column),
        tuple(cells.width for cells in first_row),
    )
    graph = HighLevelGraph.from_collections(name, tasks, [values, model, resolved])
    planes = dask.array.Array(graph, name, chunks, legend.values.dtype)
    if run.min_cell_count <= 1:
        return planes
    # A region can cross any number of chunks.
    sieve = partial(sieve_planes, legend=legend, min_cell_count=run.min_cell_count)
    return planes.rechunk(-1, method="tasks").map_blocks(sieve, meta=np.empty((0, 0, 0), planes.dtype))


def _gather_chunks(values: Any, axis: int, ranges: Iterable[range]) -> Any:
    """Return an array with one chunk along `axis` for each of `ranges`, which may overlap."""
    pieces = [values[(slice(None),) * axis + (slice(indices.start, indices.stop),)] for indices in ranges]
    lengths = tuple(piece.shape[axis] for piece in pieces)
    return dask.array.concatenate(pieces, axis).rechunk({axis: lengths}, method="tasks")


def _resolve_units(
    remote: worker.RemoteJob, rows: list[int], columns: list[int], model: SharedModel | ModelPackage, values: np.ndarray
) -> worker.RemoteJob:
    with remote.open_values(values, rows, columns) as raster:
        reader, sample = remote.reader.resolve_units(raster)
    predictor = FixedPlanPredictor(model.predictor, PlanChoice(remote.job.chip_size, 0))
    report_drift(predictor.spec, predictor.predict(sample.__getitem__, len(sample)))
    return replace(remote, reader=reader)


def _classify_chunk(legend: Legend, cells: Window, *arguments: Any) -> np.ndarray:
    planes = create_empty_planes(legend, cells)
    for patch in worker.classify_block(cells, *arguments).patches:
        draw_patch(planes, cells, legend, patch)
    return planes
