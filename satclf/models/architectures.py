"""The networks that train from scratch. `satclf.models` documents their shared arguments."""

from collections.abc import Sequence
from numbers import Integral
from typing import Literal

import keras
from keras.layers import Add, Conv2D, Dense, Dropout, Flatten, MaxPooling2D

from satclf.backend import Tensor
from satclf.layers import ConvBlock, InceptionModule, ResidualBlock, Stem
from satclf.models.builder import InputShape, Pooling, Top, assemble_model, build_model
from satclf.tasks import Classes, Task
from satclf.utils import InputError

# By stage and module, the channels of: 1×1, reduction, 3×3, reduction, double 3×3, pooling.
INCEPTION_FILTERS = (
    ((64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)),
    ((192, 96, 208, 16, 48, 64), (160, 112, 224, 24, 64, 64), (128, 128, 256, 24, 64, 64)),
    ((256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)),
)
INCEPTION_STEM_FILTERS = (64, 64, 192)
VGG_WIDTHS = ((32,), (64,), (128, 128), (256, 256), (512, 512))
RESNET_WIDTHS = (64, 128, 192, 288)
COMPACT_WIDTHS = (64, 128, 192)


def inception(
    input_shape: InputShape = (128, 128, 3),
    classes: Classes = 13,
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
    include_top: bool = True,
    pooling: Pooling = None,
    dropout: float = 0.4,
    filters: Sequence[Sequence[Sequence[int]]] = INCEPTION_FILTERS,
    width: float = 1.0,
) -> keras.Model:
    """Build the xView card's network, reconstructed: a stem, seven modules, average pooling and dropout.

    Args:
        filters: For each stage, a row per module of `InceptionModule`'s six channel counts. Pooling separates stages.
        width: Multiplies every channel count, the stem's too.

    >>> inception(include_top=False, pooling="avg", width=0.25).output_shape
    (None, 256)
    """
    if not width > 0 or any(len(module) != 6 or min(module) < 1 for stage in filters for module in stage):
        raise InputError(
            f"width must be above 0, and each module of filters six positive counts; got {width}, {filters}."
        )

    def scale_counts(counts: Sequence[int]) -> list[int]:
        return [max(1, round(count * width)) for count in counts]

    def extract_features(x: Tensor) -> Tensor:
        x = Stem(scale_counts(INCEPTION_STEM_FILTERS), name="stem")(x)
        for stage, modules in enumerate(filters, start=1):
            x = MaxPooling2D(3, strides=2, padding="same", name=f"stage{stage}_pool")(x) if stage > 1 else x
            for number, counts in enumerate(modules, start=1):
                x = InceptionModule(*scale_counts(counts), name=f"stage{stage}_module{number}")(x)
        return x

    top = Top(Task.create(classes, multilabel), include_top, pooling, dropout)
    return build_model("inception", input_shape, bands, extract_features, top)


def vgg(
    input_shape: InputShape = (128, 128, 3),
    classes: Classes = 13,
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
    include_top: bool = True,
    pooling: Pooling = None,
    dropout: float = 0.4,
) -> keras.Model:
    """Build a VGG of Inception's size: eight 3×3 convolutions with batch normalisation, in five stages.

    >>> vgg((32, 32, 4), include_top=False).output_shape
    (None, 2, 2, 512)
    """

    def extract_features(x: Tensor) -> Tensor:
        for stage, widths in enumerate(VGG_WIDTHS, start=1):
            x = MaxPooling2D(2, padding="same", name=f"stage{stage}_pool")(x) if stage > 1 else x
            for number, width in enumerate(widths, start=1):
                x = ConvBlock(width, name=f"stage{stage}_conv{number}")(x)
        return x

    top = Top(Task.create(classes, multilabel), include_top, pooling, dropout)
    return build_model("vgg", input_shape, bands, extract_features, top)


def resnet(
    input_shape: InputShape = (128, 128, 3),
    classes: Classes = 13,
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
    include_top: bool = True,
    pooling: Pooling = None,
    dropout: float = 0.2,
) -> keras.Model:
    """Build a ResNet of Inception's size: a 7×7 stem, then four stages of two basic blocks.

    >>> resnet((None, None, 13), ["land", "sea"]).output_shape
    (None, 2)
    """

    def extract_features(x: Tensor) -> Tensor:
        x = MaxPooling2D(3, strides=2, padding="same", name="stem_pool")(ConvBlock(64, 7, strides=2, name="stem")(x))
        for stage, width in enumerate(RESNET_WIDTHS, start=1):
            for number, strides in enumerate((1 if stage == 1 else 2, 1), start=1):
                x = (block := ResidualBlock(width, strides, name=f"stage{stage}_block{number}"))(x)
                block.branch[-1].gamma.assign([0.2] * width)  # Small residuals at first prevent a collapse.
        return x

    top = Top(Task.create(classes, multilabel), include_top, pooling, dropout)
    return build_model("resnet", input_shape, bands, extract_features, top)


def ship(
    input_shape: InputShape = (80, 80, 3),
    classes: Classes = ("no-ship", "ship"),
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
    include_top: bool = True,
    pooling: Pooling = None,
    dropout: float = 0.0,
    classifier_activation: Literal["softmax", "sigmoid"] = "softmax",
) -> keras.Model:
    """Build the ship tutorial's CNN: three convolutions and two dense layers. Two classes share one logit.

    Args:
        classifier_activation: `"sigmoid"`, or `classes=1`, outputs only the second of two classes' probabilities, as
            `binary_crossentropy` with labels of 0 and 1 needs.

    >>> ship().output_shape, ship(classifier_activation="sigmoid").output_shape
    ((None, 2), (None, 1))
    """
    has_one_output = isinstance(classes, Integral) and classes == 1
    task = Task.create(2 if has_one_output else classes, multilabel)
    is_sigmoid = (classifier_activation == "sigmoid" or has_one_output) and not task.is_multilabel
    logit_count = 1 if len(task.classes) == 2 and not task.is_multilabel else len(task.classes)
    if classifier_activation not in ("softmax", "sigmoid") or (is_sigmoid and logit_count > 1):
        raise InputError(
            f'classifier_activation must be "softmax", or "sigmoid" for two classes; got {classifier_activation!r}.'
        )
    if include_top and None in input_shape:
        raise InputError(f"ship flattens its features, so it needs a fixed input_shape, but got {input_shape}.")

    def extract_features(x: Tensor) -> Tensor:
        padding = "valid" if all(length is None or length >= 18 for length in input_shape[:2]) else "same"
        for stage, width in enumerate((32, 64, 64), start=1):  # Without padding, nothing is left of a smaller chip.
            x = MaxPooling2D(2, padding=padding, name=f"stage{stage}_pool")(x) if stage > 1 else x
            x = Conv2D(width, 3, padding=padding, activation="relu", name=f"stage{stage}_conv")(x)
        return x

    def apply_network(x: Tensor) -> tuple[Tensor, Tensor]:
        embedding = Dense(64, activation="relu", name="embedding")(Flatten(name="flatten")(extract_features(x)))
        x = Dropout(dropout, name="dropout")(embedding) if dropout else embedding
        return embedding, Dense(logit_count, name="logits")(x)

    top = Top(task, include_top, pooling, dropout)
    if not include_top:
        return build_model("ship", input_shape, bands, extract_features, top)
    return assemble_model("ship", input_shape, task, bands, apply_network, is_sigmoid=is_sigmoid)


def compact(
    input_shape: InputShape = (64, 64, 3),
    classes: Classes = 10,
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
    include_top: bool = True,
    pooling: Pooling = None,
    dropout: float = 0.0,
) -> keras.Model:
    """Build satclf's fast network: a 4×4 stem of stride 2, then three stages of a strided and a residual convolution.

    >>> compact(include_top=False, pooling="max").output_shape
    (None, 192)
    """

    def extract_features(x: Tensor) -> Tensor:
        x = ConvBlock(32, 4, strides=2, name="stem")(x)
        for stage, width in enumerate(COMPACT_WIDTHS, start=1):
            x = ConvBlock(width, strides=2, name=f"stage{stage}_down")(x)
            x = Add(name=f"stage{stage}_add")([x, ConvBlock(width, name=f"stage{stage}_conv")(x)])
        return x

    top = Top(Task.create(classes, multilabel), include_top, pooling, dropout)
    return build_model("compact", input_shape, bands, extract_features, top)
