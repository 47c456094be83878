"""The fully convolutional model of a crop's centre pixel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras
from keras.layers import Conv2D, Cropping2D

from satclf.backend import Tensor
from satclf.layers.pixel import PixelFeatures, PixelRows
from satclf.models.builder import assemble_model, get_spec, set_spec
from satclf.spec import PIXEL_CROP_SIZE
from satclf.tasks import Classes, Task
from satclf.utils import InputError

HEAD_WIDTHS = (16, 32, 32)  # `fit` trains these parts of the hidden layer as separate networks.
CONTEXTS = ((3, 7), (2, 7), (1, 5), (1, 1), (0, 3), (0, 1))  # Scale counts and smoothing; the first that fits is used.


def pixel(
    input_shape: Sequence[Any] = (*PIXEL_CROP_SIZE, 3),
    classes: Classes = 10,
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
) -> keras.Model:
    """Build a classifier of a crop's centre pixel, which `satclf.scene.classify` runs on every pixel of a scene.

    It sees the bands and the textures within 35×35 pixels, or as much as fits in `input_shape`.

    >>> pixel((35, 35, 6), ["forest", "water"]).output_shape
    (None, 2)
    """
    task = Task.create(classes, multilabel)
    if task.is_multilabel or None in input_shape:
        raise InputError(f"pixel needs one label a pixel and a fixed input_shape; got {input_shape}, or several tags.")
    radii = {PixelFeatures.compute_margin(count) + length // 2: (count, length) for count, length in CONTEXTS}
    radius = next(radius for radius in radii if 2 * radius < max(min(input_shape[:2]), 1))
    scale_count, smoothing = radii[radius]

    def apply_network(x: Tensor) -> tuple[Tensor, Tensor]:
        cropping = tuple((length // 2 - radius, (length - 1) // 2 - radius) for length in input_shape[:2])
        x = Cropping2D(cropping, name="crop")(x)
        hidden = Conv2D(sum(HEAD_WIDTHS), 1, activation="relu", name="hidden")(
            PixelFeatures(scale_count, name="features")(x)
        )
        embedding, logits = PixelRows(smoothing, radius, name="rows")(
            [x, Conv2D(len(task.classes), 1, name="logits")(hidden)]
        )
        return embedding, logits

    model = assemble_model("pixel", input_shape, task, bands, apply_network)
    set_spec(model, replace(spec := get_spec(model), input=replace(spec.input, is_per_pixel=True)))
    return model
