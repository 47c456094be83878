"""A Keras model's forward pass as functions of tensors, for tracing and conversion."""

from collections.abc import Callable, Sequence

import keras

from satclf.backend import Tensor
from satclf.backend.logits import record_logits
from satclf.layers.head import Head, expand_binary_output
from satclf.models.builder import get_boundary_layers, get_spec

type TensorFunction = Callable[..., Sequence[Tensor]]


def build_forward(model: keras.Model) -> TensorFunction:
    """Return a function from pixels to probabilities, novelty and the embedding, in one pass."""
    head = get_boundary_layers(model)[1]
    two_output_model = keras.Model(model.inputs[0], [model.outputs[0], head.input[0]])
    if get_spec(model).input.is_per_pixel:
        two_output_model.input_spec = None

    def forward(pixels: Tensor) -> Sequence[Tensor]:
        with record_logits(model):
            return _complete_outputs(head, *two_output_model(pixels, training=False))

    return forward


def get_serving_shape(model: keras.Model) -> tuple[int | None, ...]:
    """Return the shape that `build_forward` takes. A per-pixel model takes whole tiles as well as crops."""
    return (None, None, None, model.input_shape[-1]) if get_spec(model).input.is_per_pixel else tuple(model.input_shape)


def build_forward_stages(model: keras.Model) -> tuple[TensorFunction, TensorFunction, TensorFunction]:
    """Return the normalisation, the network and the head. Their composition is `build_forward`."""
    normalise, head = get_boundary_layers(model)
    network = keras.Model(normalise.output, head.input)
    return (
        lambda pixels: [normalise(pixels)],
        lambda normalised: network(normalised, training=False),
        lambda embedding, logits: _complete_outputs(head, head([embedding, logits], training=False), embedding),
    )


def _complete_outputs(head: Head, outputs: Tensor, embedding: Tensor) -> Sequence[Tensor]:
    probabilities = expand_binary_output(outputs)
    return probabilities, head.compute_novelty(embedding, probabilities), keras.ops.cast(embedding, "float32")
