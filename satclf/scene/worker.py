"""The tasks that run on a Dask worker."""

import os
import queue
import socket
import weakref
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import rasterio

from satclf.inference.shared_model import FixedPlanPredictor, ModelPackage, PlanChoice, SharedModel
from satclf.raster import Location, Raster, Window, list_files
from satclf.raster.geo_array import GeoArray
from satclf.raster.resampling import find_source_range
from satclf.scene.job import BlockResult, MapJob
from satclf.scene.reader import GDAL_CACHE_BYTES, SceneReader, open_raster
from satclf.utils import InputError


@dataclass(frozen=True, eq=False)
class RemoteJob:
    """A job with the address of its scene. A worker keeps the files open until Dask releases this value.

    Attributes:
        location: The scene's files, or an array without its values, which each task then receives.
        file_sizes: Of the files, as the client sees them.
    """

    job: MapJob
    plan: PlanChoice
    reader: SceneReader
    location: Location | GeoArray
    file_sizes: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return RemoteJob, (self.job, self.plan, self.reader, self.location, self.file_sizes)

    def find_source_ranges(self, window: Window) -> list[range]:
        """Return the rows and the columns of an array that reading `window` takes."""
        assert isinstance(self.location, GeoArray)
        return list(map(find_source_range, self.location.size, self.reader.size, window.slices, strict=True))

    def open_values(self, values: np.ndarray, rows: Sequence[int], columns: Sequence[int]) -> Raster:
        """Return the raster of an array, of which `values` are these rows and columns of the model's bands."""
        assert isinstance(self.location, GeoArray)
        array = self.location.attach_values(values, rows, columns, self.reader.band_indices)
        return open_raster(array, self.reader.options, self.reader.spec)

    @contextmanager
    def borrow_raster(self) -> Iterator[Raster]:
        """Yield a handle that no other thread is using."""
        idle_rasters, resources = self._pool
        with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
            try:
                raster = idle_rasters.get_nowait()
            except queue.Empty:
                raster = resources.enter_context(self._open_files())
            yield raster
        idle_rasters.put(raster)

    @cached_property
    def _pool(self) -> tuple[queue.SimpleQueue[Raster], ExitStack]:
        weakref.finalize(self, (resources := ExitStack()).close)
        return queue.SimpleQueue(), resources

    def _open_files(self) -> Raster:
        try:
            if measure_files(self.location) != self.file_sizes:
                raise InputError("its files differ in size from the client's")
            return open_raster(self.location, self.reader.options, self.reader.spec)
        except (InputError, OSError) as error:
            raise InputError(
                f"A worker on {socket.gethostname()} cannot open {self.location} ({error}). "
                "Every worker needs the scene's files at the client's absolute paths, as on a shared file system."
            ) from error


def measure_files(location: Location | GeoArray) -> list[int]:
    return [] if isinstance(location, GeoArray) else [os.path.getsize(file.path) for file in list_files(location)]


def classify_block(
    cells: Window,
    packed_mask: np.ndarray | None,
    model: SharedModel | ModelPackage,
    remote: RemoteJob,
    values: np.ndarray | None = None,
) -> BlockResult:
    """Read and classify one block, on one core. `values` are those under the block, if the scene is an array."""
    job = remote.job
    with (
        remote.borrow_raster()
        if values is None
        else remote.open_values(values, *remote.find_source_ranges(job.get_extent(cells)))
    ) as raster:
        block = job.read_block(partial(remote.reader.read, raster), cells)
    mask = None if packed_mask is None else np.unpackbits(packed_mask, axis=1, count=cells.width).view(bool)
    result = job.classify_block(FixedPlanPredictor(model.predictor, remote.plan), block, mask, thread_count=1)
    return result._replace(patches=list(result.patches))


def pack_mask(mask: np.ndarray | None) -> np.ndarray | None:
    return None if mask is None or mask.all() else np.packbits(mask, axis=1)
