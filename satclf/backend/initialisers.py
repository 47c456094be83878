"""Initial weights from NumPy on JAX, where Keras's initialisers compile a program for each shape."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import initializers
from keras.src.backend.common.global_state import get_global_attribute
from keras.src.initializers.random_initializers import compute_fans

from satclf.backend import Shape, hardware


def get_initialiser(identifier: Any) -> Any:
    """Return Keras's initialiser, or on JAX an equivalent in NumPy if it is a constant or a scaled uniform one."""
    initialiser = initializers.get(identifier)
    if not hardware.is_jax():
        return initialiser
    if (kind := type(initialiser)) in (initializers.Zeros, initializers.Ones, initializers.Constant):
        value = getattr(initialiser, "value", kind is initializers.Ones)
        return lambda shape, dtype: np.full(shape, value, dtype)
    if kind not in (initializers.HeUniform, initializers.GlorotUniform) or not isinstance(initialiser.seed, int):
        return initialiser

    def draw_weights(shape: Shape, dtype: str) -> np.ndarray:
        fan_in, fan_out = compute_fans(shape)
        limit = math.sqrt(6 / (fan_in if kind is initializers.HeUniform else fan_in + fan_out))
        return np.random.default_rng(initialiser.seed).uniform(-limit, limit, shape).astype(dtype)

    return draw_weights


@contextmanager
def initialise_on_host() -> Iterator[None]:
    """Apply `get_initialiser` to the variables that Keras's own layers create in the block, unless it assigns them.

    The block must not assign any other variable.
    """
    if not hardware.is_jax():
        yield
        return
    with keras.StatelessScope() as scope:  # It defers the initialisation until its exit.
        yield
        for variable in get_global_attribute("uninitialized_variables") or ():
            value = scope.get_current_value(variable)
            variable._initializer = get_initialiser(variable._initializer) if value is None else _create_getter(value)


def _create_getter(value: Any) -> Any:
    return lambda shape, dtype: value
