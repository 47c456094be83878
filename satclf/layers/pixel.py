"""The layers of the `pixel` model. None is padded or strided, so a scene gives the same result as each of its crops."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from satclf.backend import Shape, Tensor
from satclf.layers.normalisation import Float32Layer

CENTRE_OFFSET = 3.0  # A constant coordinate, so that `Head`'s unit vectors keep the bands' magnitudes.


def _to_planes(images: Tensor) -> Tensor:
    """Return shape (channels, batch_size, height, width), in which elementwise operations are twice as fast."""
    return ops.transpose(images, (3, 0, 1, 2))


def _trim(planes: Tensor, margin: int) -> Tensor:
    return planes[:, :, margin:-margin, margin:-margin] if margin else planes


def _average_box(planes: Tensor, length: int, dilation: int = 1) -> Tensor:
    """Return the unpadded mean of `length` × `length` values that are `dilation` apart."""
    span = (length - 1) * dilation
    first, *others = (slice(start, start - span or None) for start in range(0, span + 1, dilation))
    planes = sum((planes[:, :, window] for window in others), planes[:, :, first])
    return sum((planes[:, :, :, window] for window in others), planes[:, :, :, first]) * (1 / length**2)


def _shrink_shape(shape: Shape, margin: int, channel_count: int) -> Shape:
    return (shape[0], *(length and length - 2 * margin for length in shape[1:3]), channel_count)


@keras.saving.register_keras_serializable("satclf")
class PixelFeatures(Float32Layer):
    """Each pixel's bands, then their means and textures in boxes of 3, 9 and 27 pixels.

    The features do not change under flips and quarter turns.

    Args:
        scale_count: How many of those boxes to use.
    """

    def __init__(self, scale_count: int = 3, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.scale_count, self.margin = scale_count, self.compute_margin(scale_count)

    @staticmethod
    def compute_margin(scale_count: int) -> int:
        return 3**scale_count // 2 + 1 if scale_count else 0

    def call(self, inputs: Tensor) -> Tensor:
        if not self.scale_count:
            return inputs
        band_count, planes = inputs.shape[-1], _to_planes(inputs)
        bands = _trim(planes, 1)
        brightness = ops.mean(planes, axis=0, keepdims=True)
        features = [_trim(planes, self.margin)]
        dx = brightness[:, :, 1:-1, 2:] - brightness[:, :, 1:-1, :-2]
        dy = brightness[:, :, 2:, 1:-1] - brightness[:, :, :-2, 1:-1]
        edge = ops.sqrt(dx * dx + dy * dy + 1e-4)
        # Doubled gradient angles add up along a road, and quadrupled ones around a building.
        cos2, sin2 = (dx * dx - dy * dy) / edge, 2 * dx * dy / edge
        cos4, sin4 = (cos2 * cos2 - sin2 * sin2) / edge, 2 * cos2 * sin2 / edge
        detail, brightness = ops.abs(bands - _average_box(planes, 3)), _trim(brightness, 1)
        means = ops.concatenate([bands, detail, brightness, brightness * brightness, edge, cos2, sin2, cos4, sin4])
        for scale in range(self.scale_count):
            means = _average_box(means, 3, 3**scale)
            box = _trim(means, self.margin - self.compute_margin(scale + 1))
            mean, square, edge, cos2, sin2, cos4, sin4 = ops.split(box[2 * band_count :], 7)
            features += [
                box[:band_count],
                ops.log(box[band_count : 2 * band_count] + 0.01),
                ops.log(edge + 0.02),
                ops.log(ops.relu(square - mean * mean) + 1e-3),
                ops.sqrt(cos2 * cos2 + sin2 * sin2 + 1e-12) / edge,
                ops.sqrt(cos4 * cos4 + sin4 * sin4 + 1e-12) / edge,
            ]
        return ops.transpose(ops.concatenate(features), (1, 2, 3, 0))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        band_count = input_shape[-1]
        return _shrink_shape(input_shape, self.margin, band_count + self.scale_count * (2 * band_count + 4))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "scale_count": self.scale_count}


@keras.saving.register_keras_serializable("satclf")
class PixelRows(Float32Layer):
    """Maps `[bands, logits]` images to an embedding and logits, with a row per pixel. One crop gives one row.

    Args:
        smoothing: The probabilities are averaged over a box of this many pixels, then mixed with the centre's own by
            the weight `centre_weight`.
        margin: How much larger the image of `bands` is than the result, on each side.
    """

    def __init__(self, smoothing: int, margin: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.smoothing, self.margin = smoothing, margin

    def build(self, input_shape: Sequence[Shape]) -> None:
        self.centre_weight = self.add_constant_weight("centre_weight", (), 0)

    def call(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        bands, logits = (_to_planes(ops.cast(image, "float32")) for image in inputs)
        centres, odds = _trim(bands, self.margin), ops.exp(logits - ops.max(logits, axis=0, keepdims=True))
        embedding = ops.concatenate([centres, ops.zeros_like(centres[:1]) + CENTRE_OFFSET])
        probabilities = odds / ops.sum(odds, axis=0, keepdims=True)
        smoothed, own = _average_box(probabilities, self.smoothing), _trim(probabilities, self.smoothing // 2)
        logits = ops.log((1 - self.centre_weight) * smoothed + self.centre_weight * own + 1e-12)
        embedding, logits = (ops.transpose(ops.reshape(each, (each.shape[0], -1))) for each in (embedding, logits))
        return embedding, logits

    def compute_output_spec(self, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        bands, logits = inputs
        return keras.KerasTensor((None, bands.shape[-1] + 1)), keras.KerasTensor((None, logits.shape[-1]))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "smoothing": self.smoothing, "margin": self.margin}
