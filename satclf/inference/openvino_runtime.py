"""Converting traced TensorFlow functions to OpenVINO in memory, and running them on the CPU."""

import importlib
import os
import queue
import zlib
from collections.abc import Callable, Sequence
from functools import cache
from types import ModuleType
from typing import Any

import numpy as np

from satclf.backend import Shape, Tensor

TELEMETRY_VARIABLE = "OPENVINO_TELEMETRY_OPTOUT"


@cache
def import_openvino() -> ModuleType | None:
    """Return OpenVINO, or None if it is not installed.

    By default its import sends an event and writes to the home directory. Its only other telemetry is in
    `convert_model`, so satclf calls the TensorFlow frontend directly.
    """
    previous_value, os.environ[TELEMETRY_VARIABLE] = os.environ.get(TELEMETRY_VARIABLE), "1"
    try:
        importlib.import_module("openvino.frontend.tensorflow.graph_iterator")
        return importlib.import_module("openvino")
    except ImportError:
        return None
    finally:
        del os.environ[TELEMETRY_VARIABLE]
        if previous_value is not None:
            os.environ[TELEMETRY_VARIABLE] = previous_value


@cache
def _get_core() -> Any:
    return importlib.import_module("openvino").Core()


class TracedGraph:
    """The TensorFlow graph of a function of float32 tensors, which reads the current values of its variables."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], input_shapes: Sequence[Shape]) -> None:
        import tensorflow as tf

        signature = [tf.TensorSpec(shape, "float32") for shape in input_shapes]
        self._function = tf.function(function, signature, autograph=False).get_concrete_function()
        self._inputs = self._function.inputs[: len(signature)]  # The others are captured variables.
        self.output_shapes = [tuple(output.shape) for output in self._function.outputs]

    def compute_checksum(self) -> list[int]:
        """Return the CRC of each variable, since TensorFlow does not record assignments."""
        return [
            zlib.crc32(np.ascontiguousarray(variable.read_value_no_copy())) for variable in self._function.variables
        ]

    def convert(self) -> Any:
        """Return an OpenVINO model with a copy of the variables."""
        openvino = importlib.import_module("openvino")
        frontend = openvino.frontend.FrontEndManager().load_by_framework("tf")
        iterator = openvino.frontend.tensorflow.graph_iterator.GraphIteratorTFGraph(self._function.graph, False)
        model = frontend.convert(frontend.load(iterator))
        # The frontend does not guarantee the order of the inputs and outputs.
        nodes = {node.friendly_name: node for node in (*model.get_results(), *model.get_parameters())}
        outputs, inputs = ([nodes[tensor.name] for tensor in each] for each in (self._function.outputs, self._inputs))
        return openvino.Model(outputs, inputs)


class CompiledGraph:
    """A snapshot of a `TracedGraph`. A call uses one core, and `thread_count` threads can call it at once."""

    def __init__(self, graph: TracedGraph, is_bfloat16: bool, thread_count: int) -> None:
        config = {
            "INFERENCE_PRECISION_HINT": "bf16" if is_bfloat16 else "f32",
            "NUM_STREAMS": thread_count,
            "INFERENCE_NUM_THREADS": thread_count,
            "ENABLE_HYPER_THREADING": True,
            "ENABLE_CPU_PINNING": False,  # The cores also decode, and may be shared with other processes.
        }
        compiled_model = _get_core().compile_model(graph.convert(), "CPU", config)
        self._idle_requests: queue.SimpleQueue[Any] = queue.SimpleQueue()
        for _ in range(thread_count):
            self._idle_requests.put(compiled_model.create_infer_request())

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Run the graph. An input that is smaller than the traced shape is padded with zeros."""
        request = self._idle_requests.get()
        try:
            for tensor, values in zip(request.input_tensors, inputs, strict=True):
                if (buffer := tensor.data).shape != values.shape:
                    buffer.fill(0)
                buffer[tuple(map(slice, values.shape))] = values
            request.start_async()
            request.wait()
            return [tensor.data.copy() for tensor in request.output_tensors]
        finally:
            self._idle_requests.put(request)
