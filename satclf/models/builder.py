"""What makes a Keras model a satclf model: `Normalise` first and `Head` last, which hold its `ModelSpec`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

import keras
import numpy as np
from keras.layers import Dense, Dropout, GlobalAveragePooling2D, GlobalMaxPooling2D

from satclf.backend import Tensor
from satclf.layers import Head, Logits, Normalise
from satclf.layers.head import ends_in_sigmoid
from satclf.models.mixed_precision import set_float32_policy
from satclf.spec import ModelSpec
from satclf.tasks import Classes, Task
from satclf.utils import InputError, format_list

type InputShape = Sequence[int | None]
type Network = Callable[[Tensor], tuple[Tensor, Tensor]]  # From normalised pixels to an embedding and logits.
type Pooling = Literal["avg", "max"] | None

POOLING_LAYERS = {"avg": GlobalAveragePooling2D, "max": GlobalMaxPooling2D}


@dataclass(frozen=True)
class Top:
    """What follows an architecture's last feature map. `satclf.models` documents the first four fields."""

    classes: Classes
    include_top: bool = True
    pooling: Pooling = None
    dropout: float = 0.0
    pooled_norm: keras.Layer | None = None

    def __post_init__(self) -> None:
        if self.pooling not in (None, *POOLING_LAYERS) or not 0 <= self.dropout < 1:
            raise InputError(
                f'pooling must be None, "avg" or "max" and dropout 0 to 1; got {self.pooling!r}, {self.dropout}.'
            )

    def pool(self, features: Tensor) -> Tensor:
        layer = POOLING_LAYERS["avg" if self.include_top else self.pooling or "avg"](
            name="pool" if self.pooled_norm else "embedding"
        )
        return self.pooled_norm(layer(features)) if self.pooled_norm else layer(features)

    def classify(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Apply global pooling, dropout and a dense layer, and return the embedding and the logits."""
        embedding = self.pool(features)
        x = Dropout(self.dropout, name="dropout")(embedding) if self.dropout else embedding
        return embedding, Dense(len(Task.create(self.classes).classes), name="logits")(x)


def build_model(
    name: str,
    input_shape: InputShape,
    bands: Sequence[str] | None,
    extract_features: Callable[[Tensor], Tensor],
    top: Top,
) -> keras.Model:
    """Build a classifier, or without `include_top` a feature extractor, from raw pixels."""
    if top.include_top:
        return assemble_model(name, input_shape, top.classes, bands, lambda x: top.classify(extract_features(x)))
    return _build_functional(
        name, input_shape, bands, lambda x: top.pool(extract_features(x)) if top.pooling else extract_features(x)
    )


def assemble_model(
    name: str,
    input_shape: InputShape,
    classes: Classes,
    bands: Sequence[str] | None,
    network: Network,
    is_sigmoid: bool = False,
) -> keras.Model:
    """Put `network` between `Normalise` and `Head`. If `is_sigmoid`, only the second class's probability is output."""
    task = Task.create(classes)
    head = Head(task.classes, single_output=is_sigmoid, tag_thresholds=task.thresholds, name="head")
    return _build_functional(name, input_shape, bands, lambda x: head(list(network(x))))


def _build_functional(
    name: str, input_shape: InputShape, bands: Sequence[str] | None, network: Callable[[Tensor], Tensor]
) -> keras.Model:
    lengths = [*input_shape[2:], *(input_shape[:2] if any(input_shape[:2]) else ())]
    if len(input_shape) != 3 or not all(isinstance(length, Integral) and length > 0 for length in lengths):
        raise InputError(f"input_shape must be (height, width, bands) or (None, None, bands), but is {input_shape}.")
    if bands is not None and len(bands) != input_shape[-1]:
        raise InputError(f"input_shape has {input_shape[-1]} bands, but {len(bands)} are named: {format_list(bands)}.")
    pixels = keras.Input(
        tuple(int(length) if length else None for length in input_shape), dtype="float32", name="pixels"
    )
    model = keras.Model(pixels, network(Normalise(bands, name="normalise")(pixels)), name=name)
    set_float32_policy(model, recursive=False)
    return model


def is_satclf_model(model: keras.Model) -> bool:
    layers = model.layers
    return len(layers) > 2 and isinstance(layers[1], Normalise) and isinstance(layers[-1], Head)


def get_boundary_layers(model: keras.Model) -> tuple[Normalise, Head]:
    if not isinstance(model, keras.Model):
        raise InputError(f"Expected a Keras model, but got {type(model).__name__}. Open a file with satclf.load.")
    if not is_satclf_model(model):
        raise InputError(
            f"The model {model.name!r} does not store its classes and bands. "
            "Use the .model that satclf.train.fit returned, or satclf.models.wrap(model, input_shape, classes)."
        )
    _, normalise, *_, head = model.layers
    return normalise, head


def get_spec(model: keras.Model) -> ModelSpec:
    normalise, head = get_boundary_layers(model)
    statistic_rows = tuple(map(tuple, normalise.statistics.numpy().tolist()))
    chip_spec = normalise.get_chip_spec(model.input_shape[1:3])
    return ModelSpec(chip_spec, head.task, statistic_rows, head.calibration, head.digest)


def set_spec(model: keras.Model, spec: ModelSpec) -> None:
    """Replace the model's spec. Its statistics are weights, which `Normalise.adapt` sets."""
    normalise, head = get_boundary_layers(model)
    normalise.set_chip_spec(spec.input)
    head.set_task(spec.task, spec.calibration)
    head.digest = spec.digest


def classes_of(model: keras.Model) -> tuple[str, ...]:
    """Return the class names, in the order of the model's probabilities.

    >>> classes_of(satclf.models.ship())
    ('no-ship', 'ship')
    """
    return get_spec(model).classes


def wrap(
    network: keras.Model, input_shape: InputShape, classes: Classes, normalise: bool = False, multilabel: bool = False
) -> keras.Model:
    """Make any Keras classifier a satclf model. The two share their weights.

    Args:
        network: Returns logits, or ends in a softmax or sigmoid activation.
        input_shape: The (height, width, bands) of a chip.
        classes: Their count or their names.
        normalise: Give it standardised pixels once it is fitted, in place of raw ones.
        multilabel: Treat each output as one tag's.

    >>> wrap(keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(3)]), (8, 8, 4), 3).output_shape
    (None, 3)
    """

    def apply_network(pixels: Tensor) -> tuple[Tensor, Tensor]:
        outputs = network(pixels)
        if not isinstance(outputs, keras.KerasTensor) or len(outputs.shape) != 2:
            raise InputError(f"The network must return one row of class scores per chip, but returns {outputs}.")
        logits = Logits(name="logits")(outputs) if _returns_probabilities(network, input_shape) else outputs
        return logits, logits  # Its own embedding is not accessible.

    model = assemble_model(
        f"{network.name}_classifier", input_shape, Task.create(classes, multilabel), None, apply_network
    )
    if not normalise:
        get_boundary_layers(model)[0].set_scaling(0, 1, is_fixed=True)
    return model


def _returns_probabilities(network: keras.Model, input_shape: InputShape) -> bool:
    """Run the network on test inputs, since a last activation can be written in many ways."""
    inputs = np.random.default_rng(0).normal(size=(8, *(length or 64 for length in input_shape))).astype("float32")
    inputs *= np.geomspace(0.1, 1e4, len(inputs), dtype="float32").reshape(-1, 1, 1, 1)
    outputs = keras.ops.convert_to_numpy(keras.ops.cast(network(inputs, training=False), "float32"))
    if outputs.shape[1] > 1 and np.allclose(outputs.sum(axis=1), 1, atol=0.02):
        return bool((outputs >= 0).all())
    return ends_in_sigmoid(network)
