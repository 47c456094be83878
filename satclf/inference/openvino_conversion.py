"""When and how a Keras model runs on OpenVINO."""

import math
from collections.abc import Sequence

import keras
import numpy as np

from satclf.backend import hardware
from satclf.inference.keras_forward import build_forward, build_forward_stages
from satclf.inference.openvino_runtime import CompiledGraph, TracedGraph, import_openvino
from satclf.inference.predictor import ExecutionPlan
from satclf.inference.verification import create_test_pixels, describe_mismatch
from satclf.models.builder import get_spec
from satclf.models.mixed_precision import clone_mixed_precision
from satclf.raster import Size

MIN_PIXELS_PER_THREAD = 512 * 64 * 64  # A smaller job saves less time than the conversion takes, on its one thread.
BATCH_PIXELS = 8 * 64 * 64  # Small enough for the feature maps to stay in the cache.
FLOAT32_TOLERANCE, BFLOAT16_TOLERANCE = 1e-3, 0.1


class OpenVinoConverter:
    """Converts a model for large jobs, and keeps the result while the weights and the input size are unchanged."""

    def __init__(self, model: keras.Model) -> None:
        self._model, self._is_per_pixel, self._has_failed = model, get_spec(model).input.is_per_pixel, False
        self._conversion: _Conversion | None = None

    def plan_execution(self, size: Size, working_size: Size, job_pixel_count: int) -> ExecutionPlan | None:
        """Return None if the job is faster on Keras, or if OpenVINO cannot reproduce the model."""
        thread_count = hardware.count_openvino_threads()
        working_pixel_count = job_pixel_count * math.prod(working_size) / math.prod(size)
        if hardware.uses_bfloat16() and not self._is_per_pixel:
            working_pixel_count /= 2  # Each pixel then takes less time, and the conversion does not.
        is_large = thread_count and working_pixel_count >= MIN_PIXELS_PER_THREAD * thread_count
        if self._has_failed or not is_large or not import_openvino():
            return None
        try:
            if (conversion := self._conversion) is None or conversion.size != size:
                batch_size = max(1, BATCH_PIXELS // math.prod(working_size))
                conversion = self._conversion = _Conversion(self._model, size, batch_size, thread_count)
            return conversion.get_current_plan()
        except Exception:  # A user's layer can fail in tracing, conversion or compilation, with any error class.
            self._has_failed, self._conversion = True, None
            return None


class _Conversion:
    """A model's graphs for one static shape, which OpenVINO runs faster than a dynamic one."""

    def __init__(self, model: keras.Model, size: Size, batch_size: int, thread_count: int) -> None:
        self.size, self._thread_count, self._spec = size, thread_count, get_spec(model)
        self._shape = (batch_size, *size, model.input_shape[-1])
        self._forward = build_forward(model)
        self._is_reduced = not self._spec.input.is_per_pixel and clone_mixed_precision(model) is not model
        # OpenVINO sets the precision of a whole graph, and the raw pixels and the head need float32.
        functions = build_forward_stages(model) if self._is_reduced else [self._forward]
        self._graphs: list[TracedGraph] = []
        for function in functions:
            self._graphs.append(
                TracedGraph(function, self._graphs[-1].output_shapes if self._graphs else [self._shape])
            )
        self._snapshot: tuple[list[list[int]], ExecutionPlan] | None = None

    def get_current_plan(self) -> ExecutionPlan:
        checksums = [graph.compute_checksum() for graph in self._graphs]
        if (snapshot := self._snapshot) is None or snapshot[0] != checksums:
            forward = self._compile()
            if snapshot is None:
                self._verify(forward)
            snapshot = self._snapshot = (
                checksums,
                ExecutionPlan(forward, self._is_reduced, self._thread_count, self._shape[0]),
            )
        return snapshot[1]

    def _compile(self) -> _OpenVinoForward:
        stages = [CompiledGraph(graph, index == 1, self._thread_count) for index, graph in enumerate(self._graphs)]
        crop_size = self._spec.input.size if self._spec.input.is_per_pixel else self.size
        return _OpenVinoForward(stages, self._shape[0], self.size, crop_size)

    def _verify(self, forward: _OpenVinoForward) -> None:
        """Compare with an eager call, which costs less than tracing."""
        pixels = create_test_pixels(self._spec, (2, *forward.crop_size, self._shape[-1]))
        expected = list(map(keras.ops.convert_to_numpy, self._forward(keras.ops.convert_to_tensor(pixels))))
        tolerance = BFLOAT16_TOLERANCE if self._is_reduced else FLOAT32_TOLERANCE
        if mismatch := describe_mismatch(forward(pixels), expected, tolerance):
            raise ValueError(f"The outputs of OpenVINO and Keras differ in their {mismatch}.")


class _OpenVinoForward:
    """Runs `stages` on batches of a static shape. An input gives an output row for each crop of `crop_size` in it."""

    def __init__(self, stages: Sequence[CompiledGraph], batch_size: int, size: Size, crop_size: Size) -> None:
        self._stages, self._batch_size, self._size, self.crop_size = stages, batch_size, size, crop_size

    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        starts = range(0, len(pixels), self._batch_size)
        batches = [self._run_stages(pixels[start : start + self._batch_size]) for start in starts]
        outputs = batches[0] if len(batches) == 1 else map(np.concatenate, zip(*batches, strict=True))
        return [self._remove_padding(output, pixels.shape) for output in outputs]

    def _run_stages(self, pixels: np.ndarray) -> list[np.ndarray]:
        arrays = [pixels]
        for stage in self._stages:
            arrays = stage(arrays)
        return arrays

    def _remove_padding(self, output: np.ndarray, input_shape: Sequence[int]) -> np.ndarray:
        padded_grid, (row_count, column_count) = np.subtract([self._size, input_shape[1:3]], self.crop_size) + 1
        grids = output.reshape(-1, *padded_grid, *output.shape[1:])
        return grids[: input_shape[0], :row_count, :column_count].reshape(-1, *output.shape[1:])
