"""A writer per export format. Each reloads its output and returns the forward function, for verification."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from satclf.inference import facts_of
from satclf.inference.keras_forward import build_forward, get_serving_shape
from satclf.inference.onnx_predictor import OnnxPredictor
from satclf.inference.predictor import INPUT_NAME, OUTPUT_NAMES, Forward
from satclf.inference.tensorflow_predictors import LiteRtPredictor, SavedModelPredictor
from satclf.utils import import_extra
from satclf.utils.errors import suppress_library_logs

OPSET = 17


def _build_serving_function(model: keras.Model) -> Any:
    forward, inputs = build_forward(model), [tf.TensorSpec(get_serving_shape(model), "float32", INPUT_NAME)]
    return tf.function(lambda pixels: dict(zip(OUTPUT_NAMES, forward(pixels), strict=False)), inputs, autograph=False)


@contextmanager
def suppress_output() -> Iterator[None]:
    """Suppress the converters' logs, warnings and standard output."""
    with suppress_library_logs(), redirect_stdout(StringIO()), warnings.catch_warnings(action="ignore"):
        yield


def write_onnx(model: keras.Model, path: Path) -> Forward:
    serve = _build_serving_function(model)
    # By default tf2onnx converts SelectV2 to a multiplication by the nodata mask, and NaN times 0 is NaN.
    handlers = {"SelectV2": (lambda *_: None, ["Where"])}
    convert = import_extra("tf2onnx", "onnx").convert.from_function
    proto, _ = convert(serve, serve.input_signature, opset=OPSET, custom_op_handlers=handlers)
    outputs = sorted(proto.graph.output, key=lambda output: OUTPUT_NAMES.index(output.name))
    del proto.graph.output[:]
    proto.graph.output.extend(outputs)
    for name, text in facts_of(model).to_metadata().items():
        proto.metadata_props.add(key=name, value=text)
    path.write_bytes(proto.SerializeToString())
    return OnnxPredictor(str(path))


def write_saved_model(model: keras.Model, path: Path) -> Forward:
    """Write a SavedModel whose `metadata` signature returns the entries of the model's spec."""
    module, metadata = tf.Module(), facts_of(model).to_metadata()
    module.weights = [variable.value for variable in model.variables]
    module.serve = _build_serving_function(model)
    get_metadata = tf.function(lambda: {key: tf.constant(text) for key, text in metadata.items()}, [], autograph=False)
    tf.saved_model.save(module, str(path), {"serving_default": module.serve, "metadata": get_metadata})
    return SavedModelPredictor(str(path))


def write_litert(model: keras.Model, path: Path) -> Forward:
    from tensorflow.lite.python import schema_py_generated as schema
    from tensorflow.lite.tools import flatbuffer_utils

    write_saved_model(model, saved_model_path := path.with_name("saved_model"))
    flatbuffer = tf.lite.TFLiteConverter.from_saved_model(str(saved_model_path), ["serving_default"]).convert()
    graph = flatbuffer_utils.convert_bytearray_to_object(flatbuffer)
    for name, text in facts_of(model).to_metadata().items():
        entry, buffer = schema.MetadataT(), schema.BufferT()
        entry.name, entry.buffer, buffer.data = name, len(graph.buffers), np.frombuffer(text.encode(), "uint8")
        graph.metadata = [*(graph.metadata or ()), entry]
        graph.buffers.append(buffer)
    path.write_bytes(flatbuffer_utils.convert_object_to_bytearray(graph))
    return LiteRtPredictor(str(path))


WRITERS = {".onnx": write_onnx, ".tflite": write_litert, "": write_saved_model}
