"""Models on a pretrained backbone, adapted to any bands."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras.layers import AveragePooling2D, LayerNormalization, Resizing

from satclf.backend import Tensor
from satclf.data import Chips
from satclf.layers import Normalise
from satclf.layers.convnext import EPSILON
from satclf.models.backbones import IMAGENET_MEAN, IMAGENET_STD, assign_weights, read_backbone
from satclf.models.builder import InputShape, Pooling, Top, assemble_model, build_model
from satclf.raster import RGB, find_rgb_indices, has_band_names
from satclf.raster.bands import find_band_indices
from satclf.tasks import Classes, Task
from satclf.utils import InputError, PathLike, format_list
from satclf.utils.defaults import RESNET18


def pretrained(
    input_shape: InputShape = (64, 64, 3),
    classes: Classes = 10,
    *,
    bands: Sequence[str] | None = None,
    multilabel: bool = False,
    include_top: bool = True,
    pooling: Pooling = None,
    dropout: float = 0.0,
    backbone: PathLike = RESNET18,
    stages: int = 3,
    freeze: int | bool | None = None,
    zoom: float = 1.0,
    backbone_bands: Sequence[str] | None = None,
    backbone_mean: float | Sequence[float] | None = None,
    backbone_std: float | Sequence[float] | None = None,
) -> keras.Model:
    """Build a pretrained ResNet or ConvNeXt with a new classifier.

    Args:
        bands: Those that are red, green and blue get ImageNet's filters. By default, the training chips' names.
        backbone: A name in `BACKBONES`, downloaded once from huggingface.co, or a `.safetensors` file of one of those
            architectures, with timm's names.
        stages: How many of the four stages to keep. The last is the most specific to the pretraining task.
        freeze: How many stages are frozen, with the stem; `True` for all. Their batch normalisation stays in inference
            mode. By default 1 if the stem has no new bands to learn, and otherwise 0.
        zoom: Enlarge the chips by this factor inside the model. Small ones gain accuracy, at its square in time.
            1/2, 1/3 and so on reduce them. For large chips, `fit` chooses that if it is given the model's name.
        backbone_bands, backbone_mean, backbone_std: For weights that were not trained on ImageNet's RGB: their band
            order, and their scaling `(stored value - mean) / std`, as scalars or per band. The model keeps it.

    >>> pretrained((64, 64, 13), 5, backbone="timm/resnet34.tv_in1k").output_shape  # doctest: +SKIP
    (None, 5)
    """
    if freeze is None:
        freeze = int(input_shape[-1] == len(backbone_bands or RGB) and stages > 1)
    frozen_stages = stages if freeze is True else int(freeze)
    if not 1 <= stages <= 4 or not 0 <= frozen_stages <= stages:
        raise InputError(f"stages must be 1 to 4 and freeze at most stages, but they are {stages} and {freeze}.")
    is_reduction = 0 < zoom < 1 and abs(1 / zoom - round(1 / zoom)) < 0.05
    if not (1 <= zoom <= 8 or is_reduction) or (zoom > 1 and None in input_shape):
        raise InputError(
            f"zoom must be 1/2, 1/3 and so on, or 1 to 8 with a fixed input_shape; got zoom={zoom} and {input_shape}."
        )
    stated = (backbone_bands, backbone_mean, backbone_std)
    if any(value is not None for value in stated) and any(value is None for value in stated):
        raise InputError("Give backbone_bands, backbone_mean and backbone_std together.")
    if backbone_bands and not has_band_names(bands) and input_shape[-1] == len(backbone_bands):
        bands = backbone_bands
    network = BackboneNetwork(backbone, stages, frozen_stages, create_zoom_layers(input_shape, zoom))
    top = Top(Task.create(classes, multilabel), include_top, pooling, dropout, network.pooled_norm)
    model = build_model("pretrained", input_shape, bands, lambda pixels: network(pixels)[-1], top)
    network.load_weights(model, bands, *stated)
    return model


def compute_zoom(input_shape: Sequence[int], length: int) -> float:
    """Return the factor that brings a small chip's shorter side toward `length`. Over 3, it would only blur."""
    return float(np.clip(length / min(input_shape[:2]), 1, 3))


def create_zoom_layers(input_shape: Sequence[Any], zoom: float) -> list[keras.Layer]:
    if zoom < 1:  # Unlike an antialiased resize, pooling exports to every format.
        return [AveragePooling2D(round(1 / zoom), padding="same", name="zoom")]
    return [] if zoom == 1 else [Resizing(*(round(length * zoom) for length in input_shape[:2]), name="zoom")]


def build_on_backbone(
    name: str,
    chips: Chips,
    classes: Classes,
    network: BackboneNetwork,
    top: Callable[[Sequence[Tensor]], tuple[Tensor, Tensor]],
) -> keras.Model:
    """Build a model whose `top` maps the pixels and every block's output to an embedding and logits."""
    model = assemble_model(name, chips.shape, classes, chips.bands, lambda pixels: top(network(pixels)))
    network.load_weights(model, chips.bands, sensor=chips.store.spec.sensor)
    return model


class BackboneNetwork:
    """A backbone's first `stage_count` stages after `input_layers`. Call it in a model, then `load_weights`."""

    def __init__(
        self, backbone: PathLike, stage_count: int, frozen_stages: int, input_layers: Sequence[keras.Layer]
    ) -> None:
        self._entry, self._layers, self._weights = read_backbone(backbone, stage_count)
        self._input_layers, self.pooled_norm = input_layers, None
        for stage, layer, _ in self._layers:
            layer.trainable = max(stage, 1) > frozen_stages
        if stage_count == 4 and self._entry.pooled_norm_keys:
            self.pooled_norm = LayerNormalization(epsilon=EPSILON, name="embedding", trainable=frozen_stages < 4)

    def __call__(self, pixels: Tensor) -> list[Tensor]:
        """Return the pixels, and the output of each block."""
        x, feature_maps = pixels, [pixels]
        for layer in (*self._input_layers, *(entry.layer for entry in self._layers)):
            x = layer(x)
            if isinstance(layer, self._entry.block):
                feature_maps.append(x)
        return feature_maps

    def load_weights(
        self,
        model: keras.Model,
        bands: Sequence[str] | None,
        stated_bands: Sequence[str] | None = None,
        mean: Any = None,
        std: Any = None,
        sensor: str | None = None,
    ) -> None:
        """Assign the weights, with the stem's filters moved to the model's `bands`, and set the input scaling."""
        stem_key, band_count, normalise = self._layers[0].keys[0], model.input_shape[-1], model.get_layer("normalise")
        filters = self._weights[stem_key]
        if filters.ndim != 4 or filters.shape[1] != len(stated_bands or RGB):
            raise InputError(
                f"The backbone's first convolution has shape {filters.shape}, which is not for "
                f"{len(stated_bands or RGB)} bands. State its band order and scaling with backbone_bands=, "
                "backbone_mean= and backbone_std=."
            )
        indices = (
            _find_stated_bands(bands, stated_bands) if stated_bands else find_rgb_indices(bands, band_count, sensor)
        )
        weights = self._weights | {stem_key: _expand_kernel(filters, band_count, indices)}
        for _, layer, keys in self._layers:
            assign_weights(layer, keys, weights)
        if self.pooled_norm and self.pooled_norm.built:
            assign_weights(self.pooled_norm, self._entry.pooled_norm_keys, weights)
        _set_scaling(
            normalise, indices, *((mean, std) if stated_bands else (IMAGENET_MEAN, IMAGENET_STD)), bool(stated_bands)
        )
        if not stated_bands:  # Keras neither tracks nor saves this attribute.
            vars(model)["_satclf_rgb_filters"] = filters, indices


def assign_rgb_filters(model: keras.Model, bands: Sequence[str], sensor: str | None) -> None:
    """Move the RGB filters of an untrained backbone, now that the band names and the sensor are known."""
    if "_satclf_rgb_filters" in vars(model):
        (filters, initial_indices), kernel = vars(model)["_satclf_rgb_filters"], model.get_layer("stem").kernel
        old, new = (
            _expand_kernel(filters, len(bands), indices).transpose(2, 3, 1, 0)
            for indices in (initial_indices, find_rgb_indices(bands, len(bands), sensor))
        )
        if np.array_equal(kernel, old):
            kernel.assign(new)


def _find_stated_bands(bands: Sequence[str] | None, stated_bands: Sequence[str]) -> list[int]:
    """Return the model's index of each of the backbone's bands, or -1 for one that the model lacks."""
    indices = find_band_indices(bands or (), None, stated_bands, None)
    if not bands or sorted(index for index in indices if index >= 0) != list(range(len(bands))):
        raise InputError(f"bands must be among backbone_bands ({format_list(stated_bands, 16)}), but are {bands}.")
    return indices


def _expand_kernel(filters: np.ndarray, band_count: int, indices: Sequence[int] | None) -> np.ndarray:
    """Move each input channel of `filters` to its band. With no `indices`, the bands share their sum."""
    if indices is None:
        return np.repeat(filters.sum(axis=1, keepdims=True) / band_count, band_count, axis=1)
    kernel = np.zeros((len(filters), band_count + 1, *filters.shape[2:]), filters.dtype)  # Other bands start at zero.
    kernel[:, indices] = filters
    return kernel[:, :-1]  # The extra channel took those of index -1.


def _set_scaling(normalise: Normalise, indices: Sequence[int] | None, mean: Any, std: Any, is_fixed: bool) -> None:
    if (indices and not {np.size(mean), np.size(std)} <= {1, len(indices)}) or not np.all(np.greater(std, 0)):
        raise InputError("backbone_mean and backbone_std must each be one number or one per band, with std above 0.")
    scaling = np.array([[np.mean(mean)], [np.mean(std)]]).repeat(normalise.mean.shape[0] + 1, axis=1)
    if indices:
        scaling[0, indices], scaling[1, indices] = mean, std
    normalise.set_scaling(scaling[0, :-1], scaling[1, :-1], is_fixed)
