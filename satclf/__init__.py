"""Classify satellite image crops with Keras.

Subpackages are imported on first use. satclf's layers are registered as soon as Keras is imported, before or after
satclf, so `keras.saving.load_model` opens its models.
"""

import importlib
from typing import TYPE_CHECKING, Any

from satclf._cpu import enable_onednn
from satclf._registration import register_with_keras

if TYPE_CHECKING:
    from satclf import data, eval, fewlabel, inference, labelling, layers, models, scene, train
    from satclf.deploy import export
    from satclf.inference import load, predict, save
    from satclf.utils import InputError, Notice

__version__ = "0.2.0"
_SUBPACKAGES = ["data", "eval", "fewlabel", "inference", "labelling", "layers", "models", "scene", "train"]
_PACKAGE_BY_NAME = {"export": "deploy", "InputError": "utils", "Notice": "utils"}
_PACKAGE_BY_NAME |= dict.fromkeys(["load", "predict", "save"], "inference")
__all__ = [*_SUBPACKAGES, *_PACKAGE_BY_NAME]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'satclf' has no attribute {name!r}")
    module = importlib.import_module(f"satclf.{_PACKAGE_BY_NAME.get(name, name)}")
    return module if name in _SUBPACKAGES else getattr(module, name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


enable_onednn()
register_with_keras()
