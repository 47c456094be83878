"""The table of pretrained backbones, and reading their timm weights."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import keras
import numpy as np
import safetensors.numpy
from keras import layers

from satclf.layers import BottleneckBlock, ConvBlock, ResidualBlock
from satclf.layers.convnext import EPSILON, ConvNeXtBlock
from satclf.utils import InputError, PathLike, format_list, require_path
from satclf.utils.defaults import RESNET18

WEIGHTS_FILE = "model.safetensors"
IMAGENET_MEAN, IMAGENET_STD = 255 * np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
IGNORED_KEYS = re.compile(r"(head\.)?fc\..*|.*\.num_batches_tracked")  # The classifier, and counters.
BATCHES_SEEN = 1000  # So that the first new batch does not replace the pretrained batch statistics.


class BackboneLayer(NamedTuple):
    """A layer of a `stage`, which is 0 for the stem, with timm's key for each of its weights in Keras's order."""

    stage: int
    layer: keras.Layer
    keys: tuple[str, ...] = ()


@dataclass(frozen=True)
class Backbone:
    """A network on huggingface.co, at a pinned `revision`.

    Attributes:
        create_layers: Yields the stem, whose first layer is the convolution named "stem", and all four stages.
        widths, depths: The channels and the block count of each stage.
        pooled_norm_keys: The weights of a layer normalisation after the last stage's pooling, if there is one.
    """

    revision: str
    create_layers: Callable[[Backbone], Iterator[BackboneLayer]]
    block: type[keras.Layer]
    widths: tuple[int, ...]
    depths: tuple[int, ...]
    pooled_norm_keys: tuple[str, ...] = ()


def _create_resnet_layers(backbone: Backbone) -> Iterator[BackboneLayer]:
    def list_keys(convolution: str, norm: str) -> list[str]:
        names = ("weight", "bias", "running_mean", "running_var")
        return [f"{convolution}.weight", *(f"{norm}.{name}" for name in names), ""]  # The last is `batches_seen`.

    yield BackboneLayer(0, ConvBlock(64, 7, strides=2, centred=True, name="stem"), tuple(list_keys("conv1", "bn1")))
    yield BackboneLayer(0, layers.ZeroPadding2D(1, name="stem_pad"))
    yield BackboneLayer(0, layers.MaxPooling2D(3, strides=2, name="stem_pool"))
    for stage, (width, depth) in enumerate(zip(backbone.widths, backbone.depths, strict=True), start=1):
        for index in range(depth):
            prefix, strides = f"layer{stage}.{index}", 2 if stage > 1 and index == 0 else 1
            numbers = range(1, 4 if backbone.block is BottleneckBlock else 3)
            keys = [key for number in numbers for key in list_keys(f"{prefix}.conv{number}", f"{prefix}.bn{number}")]
            if index == 0 and (stage > 1 or width != 64):
                keys += list_keys(f"{prefix}.downsample.0", f"{prefix}.downsample.1")
            yield BackboneLayer(
                stage, backbone.block(width, strides, name=f"stage{stage}_block{index + 1}"), tuple(keys)
            )


def _create_convnext_layers(backbone: Backbone) -> Iterator[BackboneLayer]:
    def list_keys(*prefixes: str) -> tuple[str, ...]:
        return tuple(f"{prefix}.{name}" for prefix in prefixes for name in ("weight", "bias"))

    yield BackboneLayer(0, layers.Conv2D(backbone.widths[0], 4, strides=4, name="stem"), list_keys("stem.0"))
    yield BackboneLayer(0, layers.LayerNormalization(epsilon=EPSILON, name="stem_norm"), list_keys("stem.1"))
    for stage, (width, depth) in enumerate(zip(backbone.widths, backbone.depths, strict=True), start=1):
        prefix, name = f"stages.{stage - 1}", f"stage{stage}"
        if stage > 1:
            norm = layers.LayerNormalization(epsilon=EPSILON, name=f"{name}_norm")
            yield BackboneLayer(stage, norm, list_keys(f"{prefix}.downsample.0"))
            yield BackboneLayer(
                stage, layers.Conv2D(width, 2, 2, name=f"{name}_down"), list_keys(f"{prefix}.downsample.1")
            )
        for index in range(depth):
            keys = list_keys(*(f"{prefix}.blocks.{index}.{part}" for part in ("conv_dw", "norm", "mlp.fc1", "mlp.fc2")))
            yield BackboneLayer(
                stage, backbone.block(name=f"{name}_block{index + 1}"), (f"{prefix}.blocks.{index}.gamma", *keys)
            )


RESNET34, RESNET50, CONVNEXT_TINY = "timm/resnet34.tv_in1k", "timm/resnet50.a1_in1k", "timm/convnext_tiny.fb_in1k"
BACKBONES = {
    RESNET18: Backbone(
        "bbd144b3e5565108aad885f145491d11bc6ce807",
        _create_resnet_layers,
        ResidualBlock,
        (64, 128, 256, 512),
        (2, 2, 2, 2),
    ),
    RESNET34: Backbone(
        "1b7b21cca82ff974d341713f777bf740c2db38c4",
        _create_resnet_layers,
        ResidualBlock,
        (64, 128, 256, 512),
        (3, 4, 6, 3),
    ),
    RESNET50: Backbone(
        "767268603ca0cb0bfe326fa87277f19c419566ef",
        _create_resnet_layers,
        BottleneckBlock,
        (256, 512, 1024, 2048),
        (3, 4, 6, 3),
    ),
    CONVNEXT_TINY: Backbone(
        "b43a6303c9fcf176d2d707478a128c2c91e93528",
        _create_convnext_layers,
        ConvNeXtBlock,
        (96, 192, 384, 768),
        (3, 3, 9, 3),
        ("head.norm.weight", "head.norm.bias"),
    ),
}


def get_weights_file(backbone: PathLike) -> str:
    """Return the backbone's local file. The hub is contacted only if the file is not in its cache."""
    if (name := os.fspath(backbone)) not in BACKBONES:
        if not name.endswith(".safetensors"):
            raise InputError(f"backbone must be {', '.join(BACKBONES)} or a .safetensors file, but is {name!r}.")
        return require_path(name)
    import huggingface_hub

    try:
        return str(huggingface_hub.hf_hub_download(name, WEIGHTS_FILE, revision=BACKBONES[name].revision))
    except Exception as error:  # The hub's client raises its own errors, its HTTP library's and the system's.
        raise InputError(
            f"Could not download {name} from huggingface.co ({type(error).__name__}). Download its "
            f"{WEIGHTS_FILE} and pass it as --backbone (backbone=), or use satclf train --model compact."
        ) from error


def read_backbone(backbone: PathLike, stage_count: int) -> tuple[Backbone, list[BackboneLayer], dict[str, np.ndarray]]:
    """Return the table entry that has exactly the file's keys, its layers up to `stage_count`, and the weights."""
    try:
        weights = safetensors.numpy.load_file(path := get_weights_file(backbone))
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a complete safetensors file ({error}).") from error
    file_keys = {key for key in weights if not IGNORED_KEYS.fullmatch(key)}
    differences: list[set[str]] = []
    for entry in BACKBONES.values():
        all_layers = list(entry.create_layers(entry))
        expected_keys = {key for layer in all_layers for key in layer.keys if key} | set(entry.pooled_norm_keys)
        used_layers = [layer for layer in all_layers if layer.stage <= stage_count]
        # Unused stages may be absent.
        differences.append(
            (file_keys - expected_keys) | ({key for layer in used_layers for key in layer.keys if key} - file_keys)
        )
        if not differences[-1]:
            return entry, used_layers, weights
    nearest = min(differences, key=len)
    raise InputError(
        f"{path} does not hold any of {', '.join(BACKBONES)} under timm's names. "
        f"The nearest differs in {format_list(sorted(nearest), 3)}."
    )


def assign_weights(layer: keras.Layer, keys: tuple[str, ...], weights: dict[str, np.ndarray]) -> None:
    """Set a built layer's weights from PyTorch's layouts."""
    for variable, key in zip(layer.weights, keys, strict=True):
        value = weights[key] if key else np.array(BATCHES_SEEN)
        if value.ndim > 1:  # (out, in, height, width) for a convolution, and (out, in) for a dense layer.
            value = value.reshape(*value.shape, 1, 1) if value.ndim == 2 else value
            value = value.transpose(2, 3, 0, 1) if ".conv_dw." in key else value.transpose(2, 3, 1, 0)
        if value.shape != tuple(variable.shape):
            raise InputError(f"The backbone's {key} has shape {weights[key].shape}, which its architecture does not.")
        variable.assign(value.astype("float32"))
