"""Sending a scene's blocks to a Dask cluster, and receiving their results in order."""

import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np

from satclf.inference.shared_model import SharedModel, choose_plan
from satclf.raster import Window
from satclf.raster.geo_array import GeoArray
from satclf.scene import worker
from satclf.scene.job import BlockResult, MapJob
from satclf.scene.reader import Scene
from satclf.utils import InputError, emit_notice, import_extra

# A block waits on the cluster until the earlier ones are written, so threads need several to stay busy.
BLOCKS_PER_THREAD = 4
# Dask warns of a large task, and advises `scatter`. A scattered value would be lost with the workers that hold it.
DASK_CONFIG = {"distributed.admin.large-graph-warning-threshold": "1 TB"}


class ClusterError(ConnectionError):
    """The scheduler cannot be reached, or the cluster cannot finish a block."""


@contextmanager
def connect_client(address: str) -> Iterator[Any]:
    """Yield a `distributed.Client` of the scheduler at `address`."""
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ClusterError(
            f"No Dask scheduler answers at {address} ({error}). "
            "Start one with `dask scheduler`, and give the address that it prints, such as tcp://HOST:8786."
        ) from error
    with client:
        yield client


def create_remote_job(scene: Scene, job: MapJob, model: SharedModel) -> worker.RemoteJob:
    location: Any = scene.finest.source
    location = location.drop_values() if isinstance(location, GeoArray) else location
    plan = choose_plan(model.predictor, job.input_size, job.pixel_count)
    return worker.RemoteJob(job, plan, scene.reader, location, worker.measure_files(location))


class Cluster:
    """A client, with a model that it sends once for any number of scenes."""

    def __init__(self, client: Any, model: SharedModel) -> None:
        self._distributed = import_extra("distributed", "dask")
        if not isinstance(client, self._distributed.Client):
            raise InputError(f"client must be a distributed.Client, as from Client(ADDRESS); got {client!r}.")
        self.client, self._model = client, model

    def iter_results(
        self, scene: Scene, job: MapJob, grid_blocks: list[Window], read_mask: Callable[[Window], np.ndarray | None]
    ) -> Generator[BlockResult]:
        """Yield each block's result. The scheduler repeats the tasks of a worker that is lost."""
        remote, name = create_remote_job(scene, job, self._model), f"classify-{uuid.uuid4().hex}"
        futures: deque[Any] = deque()
        with self._wrap_cluster_errors():
            if not (thread_count := self._count_threads()):
                emit_notice("The cluster has no workers yet. Mapping starts when one joins.")
            shared_futures = self._model_future, self._share(remote)
            try:
                for index, cells in enumerate(grid_blocks):
                    task = partial(worker.classify_block, cells, worker.pack_mask(read_mask(cells)))
                    arguments = *shared_futures, self._submit_values(scene, remote, cells)
                    futures.append(self.client.submit(task, *arguments, key=(name, index)))
                    if len(futures) >= BLOCKS_PER_THREAD * max(thread_count, 1):
                        yield futures.popleft().result()
                        thread_count = self._count_threads()  # Workers may join at any time.
                while futures:
                    yield futures.popleft().result()
            finally:
                for future in (*futures, shared_futures[1]):  # An exception's traceback would keep them running.
                    future.release()

    @cached_property
    def _model_future(self) -> Any:
        self._model.files  # noqa: B018 - An error is raised here, and not from within Dask's serialisation.
        return self._share(self._model)

    def _count_threads(self) -> int:
        return sum(self.client.nthreads().values())

    def _share(self, value: object) -> Any:
        """Return a future of `value`. The scheduler keeps its task, so it outlives any worker."""
        with import_extra("dask", "dask").config.set(DASK_CONFIG):
            return self.client.submit(partial(_get_value, value), key=f"{type(value).__name__}-{uuid.uuid4().hex}")

    def _submit_values(self, scene: Scene, remote: worker.RemoteJob, cells: Window) -> Any:
        """Return an array's values under `cells`, or their future. Workers read files themselves."""
        if not isinstance(array := scene.finest.source, GeoArray):
            return None
        rows, columns = (
            slice(axis.start, axis.stop) for axis in remote.find_source_ranges(remote.job.get_extent(cells))
        )
        values = array.select_values(rows, columns, scene.reader.band_indices)
        return values if isinstance(values, np.ndarray) else self.client.compute(values)

    @contextmanager
    def _wrap_cluster_errors(self) -> Iterator[None]:
        distributed = self._distributed
        try:
            if self.client.status != "running":
                raise CancelledError(f"the client is {self.client.status}")
            yield
        except distributed.KilledWorker as error:
            raise ClusterError(
                "Several workers died on the same block. Read their logs; they may need more memory."
            ) from error
        except (CancelledError, distributed.comm.CommClosedError, distributed.client.ClosedClientError) as error:
            raise ClusterError(
                "The connection to the Dask scheduler is lost. Check that it is running, and connect again."
            ) from error


def _get_value[T](value: T) -> T:
    return value
