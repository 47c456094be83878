"""Registration of satclf's layers and optimisers as soon as Keras is imported.

wrapt has such a hook, but its import takes a tenth of a second, before the command line can handle Ctrl-C.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class KerasFinder:
    """Finds `keras` as the other finders do, and extends its loader."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "keras":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        if not (spec := next(filter(None, specs), None)):
            return None
        loader: Any = spec.loader
        execute_module = loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute_module(module)
            _register_objects()

        loader.exec_module = execute_and_register
        return spec


def register_with_keras() -> None:
    if "keras" in sys.modules:
        _register_objects()
    else:
        sys.meta_path.insert(0, KerasFinder())


def _register_objects() -> None:
    importlib.import_module("satclf.layers")
    importlib.import_module("satclf.backend.optimisers")
