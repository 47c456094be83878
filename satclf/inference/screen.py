"""Probabilities of overlapping windows, from one pass of a Keras model's unpadded convolutions over all of them."""

import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import layers
from numpy.lib.stride_tricks import sliding_window_view

from satclf.backend import Tensor, hardware
from satclf.backend.operations import trace_function
from satclf.layers.head import expand_binary_output

SPATIAL_LAYERS = (layers.Conv2D, layers.MaxPooling2D, layers.AveragePooling2D)
POINTWISE_LAYERS = (layers.Activation, layers.BatchNormalization, layers.Dropout, layers.ReLU)
BATCH_VALUES = 2**21  # Of feature patches.
REGION_MULTIPLE = 128
MIN_COVERAGE = 2  # The mean window count per pixel, below which separate windows take less arithmetic.


class Screen:
    """Runs `shared_layers` once over a block, and the other layers on each window's patch of the feature map.

    No shared layer pads, so a patch depends only on its window's pixels, and the probabilities are the model's own
    but for rounding. A padded layer cannot be shared: its zeros are at different pixels for each window.
    """

    def __init__(self, model: keras.Model, shared_layers: Sequence[keras.Layer], chip_shape: Sequence[int]) -> None:
        remaining_model = keras.Model(shared_layers[-1].output, model.outputs[0])
        shape: Any = (None, *chip_shape)
        for layer in shared_layers:
            shape = layer.compute_output_shape(shape)
        self._chip_size, self._patch_shape, self._class_count = chip_shape[:2], shape[1:], max(2, model.output_shape[1])
        self._feature_strides = np.prod([getattr(layer, "strides", (1, 1)) for layer in shared_layers], axis=0)

        def compute_features(x: Tensor) -> Tensor:
            for layer in shared_layers:
                x = layer(x, training=False)
            return x

        self._compute_features = trace_function(compute_features, (1, None, None, chip_shape[2]), model.variables)
        self._classify_patches = trace_function(
            lambda patches: expand_binary_output(remaining_model(patches, training=False)), shape, model.variables
        )

    @classmethod
    def create(cls, model: keras.Model, chip_shape: Sequence[int]) -> Screen | None:
        """Return None unless `model` starts with an unpadded convolution."""
        shared_layers = [model.layers[1]]
        for layer in model.layers[2:]:
            if not _is_translation_equivariant(layer) or layer.input is not shared_layers[-1].output:
                break
            shared_layers.append(layer)
        while any(isinstance(layer, layers.Conv2D) for layer in shared_layers):
            try:
                return cls(model, shared_layers, chip_shape)
            except ValueError:  # A skip connection starts before the last shared layer.
                shared_layers.pop()
        return None

    def predict_grid(self, pixels: np.ndarray, tops: np.ndarray, lefts: np.ndarray) -> np.ndarray:
        """Return probabilities of shape (len(tops), len(lefts), class_count), or NaN where windows barely overlap.

        Windows share a feature map only if their offsets are congruent modulo its stride, so each residue has a pass.
        """
        probabilities = np.full((len(tops), len(lefts), self._class_count), np.nan, "float32")
        (height, width), (row_stride, column_stride) = self._chip_size, self._feature_strides
        for rows, columns in itertools.product(
            _group_residues(tops, row_stride), _group_residues(lefts, column_stride)
        ):
            top, left = tops[rows[0]], lefts[columns[0]]
            region = pixels[top : tops[rows[-1]] + height, left : lefts[columns[-1]] + width]
            if len(rows) * len(columns) * height * width >= MIN_COVERAGE * region.shape[0] * region.shape[1]:
                probabilities[np.ix_(rows, columns)] = self._predict_region(
                    region, (tops[rows] - top) // row_stride, (lefts[columns] - left) // column_stride
                )
        return probabilities

    def _predict_region(self, pixels: np.ndarray, patch_tops: np.ndarray, patch_lefts: np.ndarray) -> np.ndarray:
        if hardware.is_jax():  # Each shape is compiled. No patch reaches the padding.
            pixels = np.pad(pixels, [*((0, -length % REGION_MULTIPLE) for length in pixels.shape[:2]), (0, 0)])
        features = self._compute_features(pixels[None].astype("float32"))[0]
        patches = sliding_window_view(features, self._patch_shape)[:, :, 0]
        corners = np.reshape(np.meshgrid(patch_tops, patch_lefts, indexing="ij"), (2, -1))
        batch_size = max(1, BATCH_VALUES // patches[0, 0].size)
        batches = np.split(corners, range(batch_size, corners.shape[1], batch_size), axis=1)
        probabilities = np.concatenate([self._classify_patches(patches[tuple(batch)]) for batch in batches])
        return probabilities.reshape(len(patch_tops), len(patch_lefts), -1)


def _is_translation_equivariant(layer: keras.Layer) -> bool:
    """Subclasses and custom activations are excluded, since they can read any pixel of the chip."""
    if not getattr(layer, "activation", keras.activations.linear).__module__.startswith("keras."):
        return False
    if type(layer) in SPATIAL_LAYERS:
        return bool(layer.padding == "valid" and layer.data_format == "channels_last")
    return type(layer) in POINTWISE_LAYERS and getattr(layer, "axis", -1) in (-1, 3)


def _group_residues(offsets: np.ndarray, modulus: int) -> list[np.ndarray]:
    """Return the indices of the `offsets` of each residue."""
    return [np.flatnonzero(offsets % modulus == residue) for residue in np.unique(offsets % modulus)]
