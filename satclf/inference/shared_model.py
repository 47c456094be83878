"""A model that other processes can run with the same results: its files, and the execution plan that it must use."""

import hashlib
import json
import os
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from satclf.inference.onnx_predictor import OnnxPredictor
from satclf.inference.predictor import ExecutionPlan, ExportPredictor, Forward, Model, Predictor
from satclf.inference.serialization import MODEL_FILE, find_model_file, get_predictor, load
from satclf.raster import Size
from satclf.utils import InputError, PathLike
from satclf.utils.errors import suppress_library_logs

UNBOUNDED_PIXEL_COUNT = 2**60
_LOCK = threading.Lock()  # Loading, planning and LiteRT's interpreter are not thread-safe.


class PlanChoice(NamedTuple):
    """The plan that one process chose for a job. It depends on the core count, so workers must not choose their own."""

    size: Size
    pixel_count: int
    is_converted: bool = False  # To another runtime than the model's own.
    is_reduced: bool = False
    batch_multiple: int = 1

    def __str__(self) -> str:
        return f"{'bfloat16' if self.is_reduced else 'float32'}{' on OpenVINO' if self.is_converted else ''}"


def choose_plan(predictor: Predictor, size: Size, pixel_count: int) -> PlanChoice:
    return _describe_plan(predictor, predictor.plan_execution(size, pixel_count), size, pixel_count)


def _describe_plan(predictor: Predictor, plan: ExecutionPlan, size: Size, pixel_count: int) -> PlanChoice:
    is_own = plan.forward is predictor.get_forward() or plan.forward is predictor.get_forward(is_bulk=True)
    return PlanChoice(size, pixel_count, not is_own, plan.is_reduced, plan.batch_multiple)


class FixedPlanPredictor(Predictor):
    """Follows a `PlanChoice`, one batch at a time, since the caller's threads each have their own task."""

    def __init__(self, predictor: Predictor, choice: PlanChoice) -> None:
        self.name, self.spec, self.model, self._predictor = predictor.name, predictor.spec, predictor.model, predictor
        with _LOCK:
            if choice.is_converted:
                plan = predictor.plan_execution(choice.size, UNBOUNDED_PIXEL_COUNT)
            else:
                plan = Predictor.plan_execution(predictor, choice.size, choice.pixel_count if choice.is_reduced else 0)
                plan = replace(plan, batch_multiple=choice.batch_multiple)
            actual = _describe_plan(predictor, plan, choice.size, choice.pixel_count)
        if actual != choice:
            raise InputError(
                f"The client runs the model in {choice}, but a worker in {actual}, so their results would differ. "
                "Give them the same packages and SATCLF_PRECISION=float32, or use an ONNX export."
            )
        is_lite_rt = predictor.name.lower().endswith(".tflite")
        self._plan = replace(plan, thread_count=1, forward=self._call_exclusively if is_lite_rt else plan.forward)

    def plan_execution(self, size: Size, job_pixel_count: int) -> ExecutionPlan:
        return self._plan

    def get_forward(self, is_bulk: bool = False) -> Forward:
        return self._predictor.get_forward(is_bulk)

    def get_batch_size(self, size: Size) -> int:
        return self._predictor.get_batch_size(size)

    def _call_exclusively(self, pixels: np.ndarray) -> Sequence[Any]:
        with _LOCK:
            return self.get_forward()(pixels)


class SharedModel:
    """A model in this process. It pickles as its `ModelPackage`."""

    def __init__(self, model: Model | PathLike) -> None:
        self.predictor = get_predictor(model)
        self._path = getattr(self.predictor, "path", None)
        if isinstance(model, str | os.PathLike):
            self._path = os.path.abspath(find_model_file(model))

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelPackage, (self.digest, *self.files)

    @cached_property
    def digest(self) -> str:
        """It depends only on the model's content. A Keras file also has the date of saving, so it is not hashed."""
        if isinstance(self.predictor, ExportPredictor):
            chunks = list(self.files[1].values())
        else:
            model: Any = self.predictor.model
            config = json.dumps([model.get_config(), self.predictor.spec.to_metadata()], sort_keys=True, default=repr)
            chunks = [config.encode(), *(weights.tobytes() for weights in model.get_weights())]
        return hashlib.sha256(b"".join(chunks)).hexdigest()

    @cached_property
    def files(self) -> tuple[str, dict[str, bytes]]:
        """The name that `load` takes, and the content of each file by its relative path."""
        if self._path:
            return _read_files(Path(self._path))
        with tempfile.TemporaryDirectory() as directory, suppress_library_logs():
            model: Any = self.predictor.model
            model.save(path := Path(directory, MODEL_FILE))
            return _read_files(path)


@dataclass(frozen=True)
class ModelPackage:
    """A model's files. A process loads them on first use, and keeps the model for later jobs."""

    digest: str
    name: str = field(compare=False)
    files: dict[str, bytes] = field(compare=False, repr=False)

    @property
    def predictor(self) -> Predictor:
        with _LOCK:
            return _load_package(self)


@lru_cache(maxsize=2)
def _load_package(package: ModelPackage) -> Predictor:
    with tempfile.TemporaryDirectory() as directory:
        for name, content in package.files.items():
            (file := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        path = os.path.join(directory, package.name)
        try:
            # With one thread a call, a worker's thread count decides how many cores it uses.
            return OnnxPredictor(path, thread_count=1) if path.lower().endswith(".onnx") else get_predictor(load(path))
        except (InputError, ImportError) as error:
            raise InputError(
                f"A worker cannot load the model ({str(error).replace(path, package.name)}). "
                "Give the workers the client's packages, or use an ONNX export."
            ) from error


def _read_files(path: Path) -> tuple[str, dict[str, bytes]]:
    files = sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]
    return path.name, {file.relative_to(path.parent).as_posix(): file.read_bytes() for file in files}
