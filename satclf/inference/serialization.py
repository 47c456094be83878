"""Saving a model atomically, and loading one without running its code."""

import importlib.resources
import json
import os
import zipfile
import zlib
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from satclf.data.tensorflow_check import check_tensorflow_installed
from satclf.inference.onnx_predictor import OnnxPredictor
from satclf.inference.predictor import Model, Predictor
from satclf.spec import ModelSpec
from satclf.utils import InputError, PathLike, emit_notice, require_path, write_atomically
from satclf.utils.errors import suppress_library_logs

KERAS_SUFFIXES = (".keras", ".h5")
SHIPPED_MODELS = ("eurosat", "ships")
MODEL_FILE, UNFINISHED_MODEL_FILE = "model.keras", "unfinished.keras"  # In a run directory.


def save(model: Model, path: PathLike) -> None:
    """Write a Keras model to a `.keras` or `.h5` file. If that fails, an existing file stays intact."""
    if not hasattr(model, "save"):
        raise InputError(f"Only a Keras model can be saved, but got {type(model).__name__}.")
    if not os.fspath(path).endswith(KERAS_SUFFIXES):
        raise InputError(f"A model is saved as .keras or .h5, but the path is {path}.")
    with write_atomically(path) as temporary_path, suppress_library_logs():  # Keras logs that .h5 is a legacy format.
        model.save(temporary_path)


def load(path: PathLike) -> Model:
    """Open a `.keras`, `.h5` or exported model, a run directory, or a shipped model: `"eurosat"` or `"ships"`.

    No code from a Keras file is run: it may hold only Keras's own layers and registered ones.

    >>> load("ships").input_shape
    (None, 80, 80, 3)
    """
    file = find_model_file(path)
    if file.lower().endswith(".onnx"):
        return OnnxPredictor(file)
    if os.path.isdir(file) or file.lower().endswith(".tflite"):
        check_tensorflow_installed(f"Opening {path}")
        from satclf.inference.tensorflow_predictors import LiteRtPredictor, SavedModelPredictor

        return (SavedModelPredictor if os.path.isdir(file) else LiteRtPredictor)(file)
    if not file.endswith(KERAS_SUFFIXES):
        raise InputError(f"{path} is not a .keras, .h5, .onnx or .tflite model.")
    if os.path.basename(file) == UNFINISHED_MODEL_FILE:
        emit_notice(f"{file} is the best model of an interrupted run.")
    import keras

    try:
        for class_name in _find_code_layers(json.loads(_read_config(file))):
            raise InputError(f"{path} holds a {class_name} layer, which would run code from the file.")
        return keras.saving.load_model(os.path.abspath(file), compile=False, safe_mode=True)
    except InputError:
        raise
    except (OSError, ValueError, TypeError, KeyError, zipfile.BadZipFile, zlib.error) as error:
        cause: BaseException = error
        while cause.__context__ and not isinstance(cause, InputError):  # Keras wraps it in the whole model config.
            cause = cause.__context__
        raise InputError(f"{path} cannot be opened as a model: {str(cause).splitlines()[0][:200]}") from error


def get_predictor(model: Model | PathLike) -> Predictor:
    """Return a predictor for a model or its path. A loop that names one file opens and traces it once."""
    if isinstance(model, str | os.PathLike):
        status = os.stat(file := os.path.abspath(find_model_file(model)))
        model = _load_cached(file, status.st_ino, status.st_size, status.st_ctime_ns, status.st_mtime_ns)
    if isinstance(model, Predictor):
        return model
    from satclf.inference.keras_predictor import KerasPredictor

    return KerasPredictor(model)


def facts_of(model: Model | PathLike) -> ModelSpec:
    """Return a model's `ModelSpec`: its `shape`, `bands`, `classes`, `calibration`, and `input` resolution and units.

    >>> facts_of("eurosat").input.resolution
    10.0
    """
    return get_predictor(model).spec


def find_model_file(path: PathLike) -> str:
    """Return the file that `load` opens. A user's run takes precedence over a shipped model of its name."""
    path = os.path.expanduser(path)
    for name in (MODEL_FILE, UNFINISHED_MODEL_FILE):
        if os.path.isfile(file := os.path.join(path, name)):
            return file
    if os.path.isfile(os.path.join(path, "saved_model.pb")):
        return path
    if path in SHIPPED_MODELS:
        return str(importlib.resources.files("satclf.shipped") / f"{path}.keras")
    return require_path(os.path.join(path, MODEL_FILE) if os.path.isdir(path) else path)


@lru_cache(maxsize=1)
def _load_cached(file: str, *_file_version: int) -> Model:
    return load(file)


def _read_config(file: str) -> Any:
    if file.endswith(".keras"):
        with zipfile.ZipFile(file) as archive:
            if damaged_member := archive.testzip():  # Keras reads the weights without checking their checksum.
                raise InputError(f"{file} is damaged: the checksum of {damaged_member} is incorrect.")
            return archive.read("config.json")
    import h5py

    with h5py.File(file) as store:
        return store.attrs["model_config"]


def _find_code_layers(config: Any) -> Iterator[str]:
    """Yield the layers that carry code. Keras's safe mode has let each through in some release or format."""
    if isinstance(config, dict) and config.get("class_name") in (
        "Lambda",
        "__lambda__",
        "TFSMLayer",
        "TorchModuleWrapper",
    ):
        yield config["class_name"]
    for child in config.values() if isinstance(config, dict) else config if isinstance(config, list) else ():
        yield from _find_code_layers(child)
