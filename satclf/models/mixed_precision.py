"""The bfloat16 clone of a float32 model, which does its training and its bulk prediction."""

import keras

from satclf.backend import hardware, operations
from satclf.backend.initialisers import initialise_on_host


def clone_mixed_precision(model: keras.Model, copy_weights: bool = False) -> keras.Model:
    """Return a clone that computes in bfloat16, or `model` where that would not be faster or safe.

    The clone shares the model's variables, so neither is ever stale. With `copy_weights` there is always a clone, with
    variables of its own in the current distribution scope.
    """
    is_supported = hardware.is_tensorflow() or hardware.is_jax()
    is_reduced = is_supported and hardware.uses_bfloat16() and all(map(_is_clonable, model.layers))
    if not is_reduced and not copy_weights:
        return model

    def clone_layer(layer: keras.Layer) -> keras.Layer:
        # The layer of the logits costs little, and its rounding errors would go straight to the output.
        policy = {"dtype": "mixed_bfloat16"} if is_reduced and layer.name != "logits" else {}
        return type(layer).from_config({**layer.get_config(), **policy})

    with initialise_on_host():
        clone = keras.models.clone_model(model, clone_function=clone_layer)
    for source, target in zip(model.weights, clone.weights, strict=True):
        if copy_weights:
            target.assign(source.value)
        else:
            operations.share_variable(source, target)
    return clone


def set_float32_policy(model: keras.Model, recursive: bool) -> None:
    """Undo a global mixed policy, under which the variables are float32 already. Nested models need `recursive`."""
    for layer in model.layers:
        for inner in layer._flatten_layers() if recursive or not isinstance(layer, keras.Model) else ():
            if inner.dtype_policy.name.startswith("mixed_"):
                inner.dtype_policy = "float32"
    model.dtype_policy = "float32"


def _is_clonable(layer: keras.Layer) -> bool:
    """Third-party layers and nested models may not support another precision."""
    return not isinstance(layer, keras.Model) and type(layer).__module__.startswith(("keras.", "satclf."))
