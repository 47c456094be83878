"""ConvNeXt's block."""

from typing import Any

import keras
from keras import ops

from satclf.backend import Shape, Tensor

EPSILON = 1e-6  # As in timm, so that its weights carry over.


@keras.saving.register_keras_serializable("satclf")
class ConvNeXtBlock(keras.layers.Layer):
    """Adds to its input: a 7×7 depthwise convolution, layer normalisation, a two-layer MLP, and a scale per channel.

    >>> ConvNeXtBlock()(keras.Input((8, 8, 96))).shape
    (None, 8, 8, 96)
    """

    def build(self, input_shape: Shape) -> None:
        width, options = input_shape[-1], {"dtype": self.dtype_policy, "trainable": self.trainable}
        self.scale = self.add_weight((width,), keras.initializers.Constant(1e-6), name="scale")
        # The MLP is 1×1 convolutions, so that Muon sizes its steps by the pretrained kernels.
        self.branch: list[Any] = [
            keras.layers.DepthwiseConv2D(7, padding="same", name="depthwise", **options),
            keras.layers.LayerNormalization(epsilon=EPSILON, name="norm", **options),
            keras.layers.Conv2D(4 * width, 1, activation="gelu", name="expand", **options),
            keras.layers.Conv2D(width, 1, name="project", **options),
        ]
        for layer, channels in zip(self.branch, (width, width, width, 4 * width), strict=True):
            layer.build((*input_shape[:-1], channels))

    def call(self, inputs: Tensor) -> Tensor:
        x = inputs
        for layer in self.branch:
            x = layer(x)
        return inputs + x * ops.cast(self.scale, x.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape
