"""An error for the features that need TensorFlow on any Keras backend."""

import importlib

from satclf.utils import InputError


def check_tensorflow_installed(feature: str) -> None:
    try:
        importlib.import_module("tensorflow")
    except ModuleNotFoundError as error:
        raise InputError(f"{feature} needs TensorFlow, which is not installed. Run: pip install tensorflow") from error
