"""Hardware detection, fused operations and optimisers: all that depends on the processor or on Keras's backend."""

import importlib
from typing import Any

type Tensor = Any  # A tensor of any Keras backend.
type Shape = tuple[Any, ...]

# Importing Keras registers the layers, which use this package's modules, so none of those may be the one to import it.
importlib.import_module("keras")
