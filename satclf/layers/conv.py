"""Convolution, batch norm and ReLU as one layer, from which the other blocks are composed."""

from typing import Any

import keras
from keras import ops

from satclf.backend import Shape, Tensor, operations
from satclf.backend.initialisers import get_initialiser

EPSILON = 1e-5  # It equals PyTorch's, so that imported weights give the same outputs.


def compute_strided_shape(shape: Shape, strides: int, channels: int) -> Shape:
    """Return the output shape of a convolution or pooling with "same" padding."""
    batch, *sizes, _ = shape
    return (batch, *(size and -(-size // strides) for size in sizes), channels)


@keras.saving.register_keras_serializable("satclf")
class ConvBlock(keras.layers.Layer):
    """A padded convolution without bias, batch norm, and ReLU.

    Training uses the backend's fused batch norm. At inference, and whenever the layer is frozen,
    the batch norm is folded into the kernel and a bias. Shapes are (batch, height, width, channels).

    Args:
        filters: The output channel count.
        kernel_size: The height and width of the kernel.
        strides: The output has `ceil(height / strides)` rows and `ceil(width / strides)` columns.
        relu: Whether to apply ReLU to the output.
        centred: Pad symmetrically, as PyTorch does, where a stride makes Keras pad asymmetrically.
        momentum: The momentum of the moving statistics. It is lower in the first steps, so short runs are unbiased.

    >>> ConvBlock(8, 3, strides=2)(keras.Input((15, 15, 3))).shape
    (None, 8, 8, 8)
    """

    def __init__(
        self,
        filters: int,
        kernel_size: int = 3,
        strides: int = 1,
        relu: bool = True,
        centred: bool = False,
        momentum: float = 0.9,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.filters = filters
        self.kernel_size = kernel_size
        self.strides = strides
        self.relu = relu
        self.centred = centred
        self.momentum = momentum

    def build(self, input_shape: Shape) -> None:
        def create_weight(name: str, shape: Shape, initializer: str, trainable: bool = True) -> Any:
            aggregation = "none" if trainable else "mean"
            return self.add_weight(
                shape,
                get_initialiser(initializer),
                name=name,
                trainable=trainable,
                autocast=False,
                aggregation=aggregation,
            )

        size, vector_shape = self.kernel_size, (self.filters,)
        self.kernel = create_weight("kernel", (size, size, input_shape[-1], self.filters), "he_uniform")
        self.gamma = create_weight("gamma", vector_shape, "ones")
        self.beta = create_weight("beta", vector_shape, "zeros")
        self.moving_mean = create_weight("moving_mean", vector_shape, "zeros", trainable=False)
        self.moving_variance = create_weight("moving_variance", vector_shape, "ones", trainable=False)
        self.batches_seen = create_weight("batches_seen", (), "zeros", trainable=False)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if training and self.trainable:
            gamma, beta = ops.convert_to_tensor(self.gamma), ops.convert_to_tensor(self.beta)
            outputs = self._convolve(inputs, self.kernel, training=True)
            outputs, mean, variance = operations.apply_batch_norm(outputs, gamma, beta, EPSILON)
            self._update_moving_statistics(ops.stop_gradient(mean), ops.stop_gradient(variance))
        else:
            scale = self.gamma * ops.rsqrt(self.moving_variance + EPSILON)
            bias = ops.cast(self.beta - self.moving_mean * scale, self.compute_dtype)
            outputs = ops.add(self._convolve(inputs, self.kernel * scale, training), bias)
        return ops.relu(outputs) if self.relu else outputs

    def _convolve(self, inputs: Tensor, kernel: Tensor, training: bool) -> Tensor:
        padding = "same"
        if self.centred and self.strides > 1 and self.kernel_size > 1:
            margins = (self.kernel_size // 2,) * 2
            inputs, padding = ops.pad(inputs, [(0, 0), margins, margins, (0, 0)]), "valid"
        return operations.convolve(inputs, ops.cast(kernel, self.compute_dtype), self.strides, padding, training)

    def _update_moving_statistics(self, mean: Tensor, variance: Tensor) -> None:
        update_rate = ops.maximum(1 - self.momentum, 2 / (self.batches_seen + 2))
        self.moving_mean.assign(self.moving_mean + update_rate * (mean - self.moving_mean))
        self.moving_variance.assign(self.moving_variance + update_rate * (variance - self.moving_variance))
        self.batches_seen.assign(self.batches_seen + 1)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return compute_strided_shape(input_shape, self.strides, self.filters)

    def get_config(self) -> dict[str, Any]:
        config_keys = ("filters", "kernel_size", "strides", "relu", "centred", "momentum")
        return {**super().get_config(), **{name: getattr(self, name) for name in config_keys}}
