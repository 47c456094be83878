"""Running satclf's LiteRT and SavedModel exports."""

import os
import warnings
from collections.abc import Sequence

import numpy as np
import tensorflow as tf
from tensorflow.lite.tools import flatbuffer_utils

from satclf.inference.predictor import INPUT_NAME, OUTPUT_NAMES, ExportPredictor


class LiteRtPredictor(ExportPredictor):
    def open_file(self, path: str) -> dict[str, str]:
        with open(path, "rb") as stream:
            content = stream.read()
        with warnings.catch_warnings(action="ignore"):  # TensorFlow announces the interpreter's move to LiteRT.
            interpreter = tf.lite.Interpreter(model_content=content, num_threads=os.process_cpu_count())
        self._runner, graph = interpreter.get_signature_runner(), flatbuffer_utils.convert_bytearray_to_object(content)
        return {
            entry.name.decode(): bytes(graph.buffers[entry.buffer].data).decode(errors="replace")
            for entry in graph.metadata or ()
        }

    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        outputs = self._runner(**{INPUT_NAME: np.ascontiguousarray(pixels)})
        return [outputs[name] for name in OUTPUT_NAMES]


class SavedModelPredictor(ExportPredictor):
    def open_file(self, path: str) -> dict[str, str]:
        self._module = tf.saved_model.load(path)
        metadata = self._module.signatures["metadata"]() if "metadata" in self._module.signatures else {}
        return {name: text.numpy().decode() for name, text in metadata.items()}

    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        outputs = self._module.signatures["serving_default"](tf.constant(pixels))
        return [outputs[name].numpy() for name in OUTPUT_NAMES]
