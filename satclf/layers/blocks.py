"""The blocks of Inception and ResNet, each composed of `ConvBlock`s."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from satclf.backend import Shape, Tensor, operations
from satclf.layers.conv import ConvBlock, compute_strided_shape


def halve_by_max_pool(inputs: Tensor) -> Tensor:
    return ops.max_pool(inputs, 3, 2, "same", "channels_last")


class _CompositeLayer(keras.layers.Layer):
    """A layer of `ConvBlock`s that inherit its dtype policy and `trainable`. Their attribute names are weight paths."""

    config_keys: tuple[str, ...]

    def build_conv(self, name: str, channels: int, filters: int, size: int, strides: int = 1, **options: Any) -> Any:
        block = ConvBlock(filters, size, strides, name=name, dtype=self.dtype_policy, **options)
        block.build((None, None, None, channels))
        block.trainable = self.trainable
        return block

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **{name: getattr(self, name) for name in self.config_keys}}


@keras.saving.register_keras_serializable("satclf")
class Stem(_CompositeLayer):
    """Inception's stem: 7×7/2, pool, 1×1, 3×3, pool. It divides the height and the width by 8.

    Args:
        filters: The output channel counts of the three convolutions.

    >>> Stem()(keras.Input((128, 128, 3))).shape
    (None, 16, 16, 192)
    """

    config_keys = ("filters",)

    def __init__(self, filters: Sequence[int] = (64, 64, 192), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters = tuple(filters)

    def build(self, input_shape: Shape) -> None:
        filters_7x7, filters_1x1, filters_3x3 = self.filters
        self.wide = self.build_conv("wide", input_shape[-1], filters_7x7, 7, strides=2, relu=False)
        self.reduce = self.build_conv("reduce", filters_7x7, filters_1x1, 1)
        self.out = self.build_conv("out", filters_1x1, filters_3x3, 3, relu=False)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        # ReLU and max pooling commute, and the pooled tensor has a quarter of the elements.
        x = ops.relu(halve_by_max_pool(self.wide(inputs, training=training)))
        x = self.reduce(x, training=training)
        return ops.relu(halve_by_max_pool(self.out(x, training=training)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return compute_strided_shape(input_shape, 8, self.filters[-1])


@keras.saving.register_keras_serializable("satclf")
class InceptionModule(_CompositeLayer):
    """Four branches, concatenated: 1×1; 1×1 then 3×3; 1×1 then two 3×3; max pool then 1×1.

    The arguments are the output channel counts of the convolutions, in that order.

    >>> InceptionModule(64, 96, 128, 16, 32, 32)(keras.Input((16, 16, 192))).shape
    (None, 16, 16, 256)
    """

    config_keys = ("filters_1x1", "reduce_3x3", "filters_3x3", "reduce_double", "filters_double", "filters_pool")

    def __init__(
        self,
        filters_1x1: int = 64,
        reduce_3x3: int = 96,
        filters_3x3: int = 128,
        reduce_double: int = 16,
        filters_double: int = 32,
        filters_pool: int = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters_1x1 = filters_1x1
        self.reduce_3x3 = reduce_3x3
        self.filters_3x3 = filters_3x3
        self.reduce_double = reduce_double
        self.filters_double = filters_double
        self.filters_pool = filters_pool

    def build(self, input_shape: Shape) -> None:
        # The first three branches each start with a 1×1 convolution of the input, so those are fused.
        fused_filters = self.filters_1x1 + self.reduce_3x3 + self.reduce_double
        self.opening = self.build_conv("opening", input_shape[-1], fused_filters, 1)
        self.single = self.build_conv("single", self.reduce_3x3, self.filters_3x3, 3)
        self.double_first = self.build_conv("double_first", self.reduce_double, self.filters_double, 3)
        self.double_second = self.build_conv("double_second", self.filters_double, self.filters_double, 3)
        self.pooled = self.build_conv("pooled", input_shape[-1], self.filters_pool, 1)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        split_indices = [self.filters_1x1, self.filters_1x1 + self.reduce_3x3]
        pointwise, single, double = ops.split(self.opening(inputs, training=training), split_indices, axis=-1)
        single = self.single(single, training=training)
        double = self.double_second(self.double_first(double, training=training), training=training)
        pooled = self.pooled(operations.apply_sliding_max(inputs, training), training=training)
        return ops.concatenate([pointwise, single, double, pooled], axis=-1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.filters_1x1 + self.filters_3x3 + self.filters_double + self.filters_pool)


@keras.saving.register_keras_serializable("satclf")
class ResidualBlock(_CompositeLayer):
    """ResNet's basic block: two 3×3 convolutions added to the input, which is projected if its shape changes.

    `filters` is the output channel count, and `strides` divides the height and the width.

    >>> ResidualBlock(128, strides=2)(keras.Input((16, 16, 64))).shape
    (None, 8, 8, 128)
    """

    config_keys = ("filters", "strides")

    def __init__(self, filters: int, strides: int = 1, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.filters, self.strides = filters, strides

    def get_conv_specs(self) -> list[tuple[int, int, int]]:
        """Return the filters, kernel size and strides of each convolution in the residual branch."""
        return [(self.filters, 3, self.strides), (self.filters, 3, 1)]

    def build(self, input_shape: Shape) -> None:
        channels, conv_specs = input_shape[-1], self.get_conv_specs()
        self.branch, self.shortcut = [], None
        for number, (filters, kernel_size, strides) in enumerate(conv_specs, start=1):
            options = {"relu": number < len(conv_specs), "centred": True}
            self.branch.append(self.build_conv(f"conv{number}", channels, filters, kernel_size, strides, **options))
            channels = filters
        if self.strides > 1 or input_shape[-1] != self.filters:
            self.shortcut = self.build_conv("shortcut", input_shape[-1], self.filters, 1, self.strides, relu=False)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        x = inputs
        for conv in self.branch:
            x = conv(x, training=training)
        return ops.relu(x + (inputs if self.shortcut is None else self.shortcut(inputs, training=training)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return compute_strided_shape(input_shape, self.strides, self.filters)


@keras.saving.register_keras_serializable("satclf")
class BottleneckBlock(ResidualBlock):
    """ResNet-50's block: 1×1 and 3×3 convolutions with `filters // 4` channels, then 1×1 with `filters`."""

    def get_conv_specs(self) -> list[tuple[int, int, int]]:
        return [(self.filters // 4, 1, 1), (self.filters // 4, 3, self.strides), (self.filters, 1, 1)]
