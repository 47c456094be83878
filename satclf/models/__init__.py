"""Architectures. Each builder returns a plain functional `keras.Model` from raw pixels to class probabilities.

The builders take these arguments, as `keras.applications` does; `pixel` takes the first three:
    input_shape: The (height, width, bands) of a chip, or (None, None, bands) for any size.
    classes: Their count or their names.
    bands: The band names.
    multilabel: True for a sigmoid per class, for chips with several tags. `fit` sets it from the chips.
    include_top: False to end at the last feature map, without a classifier.
    pooling: Without the top, "avg" or "max" to pool that map to shape (batch_size, channels).
    dropout: The dropout rate before the last dense layer.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import keras

from satclf.models.architectures import compact, inception, resnet, ship, vgg
from satclf.models.builder import InputShape, classes_of, wrap
from satclf.models.pixel_classifier import pixel
from satclf.models.transfer import pretrained
from satclf.tasks import Classes
from satclf.utils import InputError, format_list

__all__ = ["build", "classes_of", "compact", "inception", "pixel", "pretrained", "resnet", "ship", "vgg", "wrap"]

ARCHITECTURES: dict[str, Callable[..., keras.Model]] = {
    builder.__name__: builder for builder in (pretrained, compact, inception, vgg, resnet, ship, pixel)
}


def build(
    name: str, input_shape: InputShape, classes: Classes, bands: Sequence[str] | None = None, **options: Any
) -> keras.Model:
    """Build the architecture of this name, with its own `options`.

    >>> build("compact", (32, 32, 4), ["land", "sea"], dropout=0.1).output_shape
    (None, 2)
    """
    if name not in ARCHITECTURES:
        raise InputError(f"There is no model {name!r}. Choose from {', '.join(ARCHITECTURES)}.")
    if unknown_options := set(options) - set(inspect.signature(ARCHITECTURES[name]).parameters):
        raise InputError(f"The model {name} has no option {format_list(sorted(unknown_options))}.")
    return ARCHITECTURES[name](input_shape=input_shape, classes=classes, bands=bands, **options)
