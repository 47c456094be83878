"""A model's first layer, which holds all that it knows about its input."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from satclf.backend import Shape, Tensor, hardware
from satclf.backend.initialisers import get_initialiser
from satclf.raster import Size, get_default_band_names, is_valid_value
from satclf.spec import BandStatistics, ChipSpec


class Float32Layer(keras.layers.Layer):
    """Receives float32 inputs under any policy, since bfloat16 cannot distinguish 16-bit pixel values."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**{**kwargs, "autocast": False})

    def add_constant_weight(self, name: str, shape: Shape, value: float) -> Any:
        """Add a weight that is measured from data, not trained."""
        initialiser = get_initialiser(keras.initializers.Constant(value))
        return self.add_weight(shape, initialiser, name=name, trainable=False, autocast=False)


@keras.saving.register_keras_serializable("satclf")
class Normalise(Float32Layer):
    """Maps raw pixel values to `(value - mean) / std` per band, and missing values to 0.

    It divides by 255 until `adapt` is called, as `satclf.train.fit` does. The argument names are stored in models.

    Args:
        bands: The band names, in input order.
        nodata: A value that means "missing", as NaN always does.
        reading: The rest of the `ChipSpec`, as JSON.
        adapted: Keep the scaling even in the first `adapt`.
    """

    def __init__(
        self,
        bands: Sequence[str] | None = None,
        nodata: float | None = None,
        reading: str | None = None,
        adapted: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.bands = None if bands is None else tuple(bands)
        self.nodata, self.chip_spec_json, self.is_scaling_fixed = nodata, reading, adapted

    def build(self, input_shape: Shape) -> None:
        self.mean = self.add_constant_weight("mean", input_shape[-1:], 0)
        self.std = self.add_constant_weight("deviation", input_shape[-1:], 255)
        self.statistics = self.add_constant_weight("seen", (len(BandStatistics._fields), input_shape[-1]), 0)

    def get_chip_spec(self, size: Size) -> ChipSpec:
        bands = self.bands or get_default_band_names(self.mean.shape[0])
        return ChipSpec.from_json(size, bands, self.nodata, self.chip_spec_json)

    def set_chip_spec(self, spec: ChipSpec) -> None:
        self.bands, self.nodata, self.chip_spec_json = spec.bands, spec.nodata, spec.to_json()

    def set_scaling(self, mean: Any, std: Any, is_fixed: bool = False) -> None:
        self.is_scaling_fixed = is_fixed
        for weight, values in ((self.mean, mean), (self.std, std)):
            weight.assign(np.broadcast_to(values, weight.shape).astype("float32"))

    def adapt(self, statistics: BandStatistics, standardise: bool) -> None:
        """Record the training statistics. If `standardise`, the first call also scales by them."""
        is_first_call = not self.is_scaling_fixed and not self.statistics.numpy().any()
        self.statistics.assign(np.nan_to_num(statistics).astype("float32"))
        if is_first_call and standardise:
            # A constant band stays near zero, even if it varies a little in new chips.
            magnitude = np.abs(statistics.mean)
            self.set_scaling(
                statistics.mean, np.where(statistics.std > 1e-6 * magnitude, statistics.std, np.maximum(magnitude, 1))
            )

    def call(self, inputs: Tensor) -> Tensor:
        pixels = ops.cast(inputs, "float32")
        if self.compute_dtype == "float32" or self.nodata is not None or not hardware.is_tensorflow():
            return self._scale_and_fill(pixels)
        # Beside a bfloat16 network, filling is slow enough that a test for missing values pays. XLA fuses it.
        all_valid = is_valid_value(ops.sum(pixels))
        return ops.cond(all_valid, lambda: self._scale(pixels), lambda: self._scale_and_fill(pixels))

    def _scale_and_fill(self, pixels: Tensor) -> Tensor:
        valid = is_valid_value(pixels)
        if self.nodata is not None:
            valid = ops.logical_and(valid, ops.not_equal(pixels, self.nodata))
        scaled = self._scale(pixels)
        return ops.where(valid, scaled, ops.zeros_like(scaled))

    def _scale(self, pixels: Tensor) -> Tensor:
        _, height, width, band_count = pixels.shape
        if height is None or width is None:
            return ops.cast((pixels - self.mean) / self.std, self.compute_dtype)
        rows = ops.reshape(pixels, (-1, width * band_count))  # Broadcasting over a few bands is four times slower.
        rows = (rows - ops.tile(self.mean, [width])) * ops.tile(1 / self.std, [width])
        return ops.reshape(ops.cast(rows, self.compute_dtype), (-1, height, width, band_count))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def get_config(self) -> dict[str, Any]:
        config = {"bands": self.bands and list(self.bands), "nodata": self.nodata, "reading": self.chip_spec_json}
        return {**super().get_config(), **config, "adapted": self.is_scaling_fixed}
