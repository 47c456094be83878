"""Equivalents of TensorFlow's convolution and pooling that train faster on a CPU."""

from typing import Any

import numpy as np
import tensorflow as tf

from satclf.backend import winograd
from satclf.backend.xla import compile_function, shift_axis


def convolve_for_training(inputs: tf.Tensor, kernel: tf.Tensor, strides: int, padding: str) -> tf.Tensor:
    """Select the fastest implementation. TensorFlow's gradients are up to five times slower on small feature maps."""
    kernel_size, output_width = kernel.shape[0], inputs.shape[2] // strides
    keeps_size = kernel_size > 1 and kernel_size % 2 and strides == 1 and padding == "same"
    is_small = output_width <= (9 if inputs.shape[-1] >= 128 else 4)  # Patches of many channels are quick to gather.
    if inputs.dtype == "bfloat16":
        if output_width <= (8 if strides > 1 or kernel_size == 1 else 6):
            return convolve_with_matmul_gradient(inputs, kernel, strides, padding)
    elif keeps_size and winograd.is_faster(inputs, kernel):
        return winograd.convolve(inputs, kernel)
    elif keeps_size:
        return convolve_with_forward_gradients(inputs, kernel, include_kernel=output_width <= 8)
    elif (kernel_size > 1 and is_small) or kernel_size == strides == 1:
        return convolve_by_matmul(inputs, kernel, strides, padding)
    return tf.nn.conv2d(inputs, kernel, strides, padding.upper())


def convolve_with_forward_gradients(inputs: tf.Tensor, kernel: tf.Tensor, include_kernel: bool) -> tf.Tensor:
    """Compute the input gradient, and the kernel's if `include_kernel`, by forward convolutions (odd size, "same")."""

    @tf.custom_gradient
    def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            input_gradient = tf.nn.conv2d(upstream, tf.transpose(tf.reverse(kernel, [0, 1]), [0, 1, 3, 2]), 1, "SAME")
            if not include_kernel:
                gradient = tf.compat.v1.nn.conv2d_backprop_filter(inputs, kernel.shape, upstream, [1] * 4, "SAME")
                return input_gradient, gradient
            # With the batch axis as the channel axis, `upstream` acts as a kernel on `inputs`.
            pads = [(0, 0), *[(kernel.shape[0] // 2,) * 2] * 2, (0, 0)]
            gradient = tf.nn.conv2d(tf.transpose(inputs, [3, 1, 2, 0]), tf.transpose(upstream, [1, 2, 0, 3]), 1, pads)
            return input_gradient, tf.transpose(gradient, [1, 2, 0, 3])

        return tf.nn.conv2d(inputs, kernel, 1, "SAME"), compute_gradients

    return convolve(inputs, kernel)


def convolve_with_matmul_gradient(inputs: tf.Tensor, kernel: tf.Tensor, strides: int, padding: str) -> tf.Tensor:
    """Compute the kernel gradient as a matrix product."""

    @tf.custom_gradient
    def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Any]:
        def compute_gradients(upstream: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            input_gradient = tf.nn.conv2d_transpose(upstream, kernel, tf.shape(inputs), strides, padding.upper())
            patches = _extract_patches(inputs, kernel.shape[0], strides, outputs.shape[1:3])
            kernel_gradient = tf.matmul(patches, tf.reshape(upstream, (-1, kernel.shape[-1])), transpose_a=True)
            return input_gradient, tf.reshape(kernel_gradient, kernel.shape)

        outputs = tf.nn.conv2d(inputs, kernel, strides, padding.upper())
        return outputs, compute_gradients

    return convolve(inputs, kernel)


def convolve_by_matmul(inputs: tf.Tensor, kernel: tf.Tensor, strides: int, padding: str) -> tf.Tensor:
    """Compute the convolution, and therefore both gradients, as a matrix product."""
    kernel_size, _, _, filters = kernel.shape
    height, width = (-(-(size - (kernel_size - 1) * (padding == "valid")) // strides) for size in inputs.shape[1:3])
    patches = _extract_patches(inputs, kernel_size, strides, (height, width))
    return tf.reshape(tf.matmul(patches, tf.reshape(kernel, (-1, filters))), (-1, height, width, filters))


@tf.custom_gradient
def apply_sliding_max(inputs: tf.Tensor) -> tuple[tf.Tensor, Any]:
    """Apply 3×3 max pooling with a stride of 1, whose gradient is three times faster one axis at a time."""
    return tf.nn.max_pool2d(inputs, 3, 1, "SAME"), lambda upstream: _compute_sliding_max_gradient(inputs, upstream)


@compile_function
def _compute_sliding_max_gradient(inputs: tf.Tensor, upstream: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        tape.watch(maxima := inputs)
        for axis in (2, 1):  # In this order, a tie goes to the first pixel by rows, as in TensorFlow.
            before, after = (shift_axis(maxima, axis, offset, -np.inf) for offset in (1, -1))
            maxima = tf.maximum(tf.maximum(before, maxima), after)
    return tape.gradient(maxima, inputs, upstream)


def _extract_patches(inputs: tf.Tensor, kernel_size: int, strides: int, output_size: tuple[int, int]) -> tf.Tensor:
    """Return the im2col matrix, of shape (output_pixel_count, kernel_size**2 * channels)."""
    _, height, width, channels = inputs.shape
    if kernel_size == 1 and strides == 1:
        return tf.reshape(inputs, (-1, channels))
    axis_indices = []
    for input_length, output_length in zip((height, width), output_size, strict=True):
        leading_padding = max((output_length - 1) * strides + kernel_size - input_length, 0) // 2
        axis_indices.append(np.arange(output_length)[:, None] * strides + np.arange(kernel_size) - leading_padding)
    rows, columns = axis_indices[0][:, None, :, None], axis_indices[1][None, :, None, :]
    in_bounds = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = tf.reshape(inputs, (-1, height * width, channels))
    if not in_bounds.all():
        pixels = tf.concat([pixels, tf.zeros_like(pixels[:, :1])], axis=1)
    indices = np.where(in_bounds, rows * width + columns, height * width).ravel()
    return tf.reshape(tf.gather(pixels, indices, axis=1), (-1, kernel_size**2 * channels))
