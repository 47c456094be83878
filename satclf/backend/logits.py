"""The input of the softmax or sigmoid that produced a tensor, since a saturated probability cannot be inverted."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import keras

from satclf.backend import Tensor, hardware

_recorded_pairs: ContextVar[list[tuple[Tensor, Tensor]]] = ContextVar("recorded_pairs")


def get_logits(probabilities: Tensor) -> Tensor | None:
    """Keras attaches them to a TensorFlow tensor. A JAX tracer takes no attributes, and needs `record_logits`."""
    matches = (logits for outputs, logits in _recorded_pairs.get(()) if outputs is probabilities)
    return next(matches, getattr(probabilities, "_keras_logits", None))


@contextmanager
def record_logits(model: keras.Model) -> Iterator[None]:
    """Make `get_logits` work for the layers of `model` within the block, which traces it."""
    pairs: list[tuple[Tensor, Tensor]] = []

    def call_and_record(function: Callable[..., Tensor], logits: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        pairs.append((function(logits, *args, **kwargs), logits))
        return pairs[-1][0]

    layers = () if hardware.is_tensorflow() else model._flatten_layers()
    originals = [(layer, name, getattr(layer, name)) for layer in layers if (name := _get_activation_attribute(layer))]
    token = _recorded_pairs.set(pairs)
    for layer, name, function in originals:
        vars(layer)[name] = functools.partial(call_and_record, function)
    try:
        yield
    finally:
        _recorded_pairs.reset(token)
        for layer, name, function in originals:
            vars(layer)[name] = function


def _get_activation_attribute(layer: keras.Layer) -> str | None:
    if isinstance(layer, keras.layers.Softmax):
        return "call"
    is_invertible = vars(layer).get("activation") in (keras.activations.softmax, keras.activations.sigmoid)
    return "activation" if is_invertible else None
