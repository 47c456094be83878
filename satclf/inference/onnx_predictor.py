"""Running an ONNX export, without Keras."""

import os
from collections.abc import Sequence
from types import ModuleType

import numpy as np

from satclf.inference.predictor import INPUT_NAME, OUTPUT_NAMES, ExportPredictor
from satclf.utils import import_extra


def import_onnx_runtime(module: str = "onnxruntime") -> ModuleType:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # It is read once, as the library loads.
    return import_extra(module, "onnx")


class OnnxPredictor(ExportPredictor):
    def __init__(self, path: str, thread_count: int | None = None) -> None:
        self._thread_count = thread_count or os.process_cpu_count()
        super().__init__(path)

    def open_file(self, path: str) -> dict[str, str]:
        runtime = import_onnx_runtime()
        options = runtime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = 3, self._thread_count
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # The cores also decode.
        self._session = runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
        return dict(self._session.get_modelmeta().custom_metadata_map)

    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]:
        return list(self._session.run(OUTPUT_NAMES, {INPUT_NAME: pixels}))
