"""The 3×3 convolution by Winograd's F(4×4, 3×3) (Lavin and Gray 2016), for training in float32 on a CPU.

A tile of 4×4 outputs takes 36 products per pair of channels, in place of 144, and so do both gradients. XLA fuses the
transforms, which are slower than the products as separate TensorFlow operations.
"""

from typing import Any

import numpy as np
import tensorflow as tf

from satclf.backend.xla import compile_function, shift_axis

OUTPUT_TILE, INPUT_TILE = 4, 6
# With infinity. These have less rounding error than the usual ±2 (Barabasz et al. 2020): 2e-5 of the outputs' scale.
INTERPOLATION_POINTS = (0, 1, -1, 2, -0.5)
MIN_COVERAGE, MIN_PRODUCTS_PER_CHANNEL = 0.6, 32


def _create_vandermonde(coefficient_count: int) -> np.ndarray:
    """Return the matrix that evaluates a polynomial in two variables at the 36 pairs of points."""
    rows = np.vstack([np.vander(INTERPOLATION_POINTS, coefficient_count, True), np.eye(coefficient_count)[-1]])
    return np.kron(rows, rows)


INPUT_TRANSFORM = np.linalg.inv(_create_vandermonde(INPUT_TILE)).T
KERNEL_TRANSFORM, OUTPUT_TRANSFORM = _create_vandermonde(3), _create_vandermonde(OUTPUT_TILE).T


def count_tiles(length: int) -> int:
    return -(-length // OUTPUT_TILE)


def is_faster(inputs: tf.Tensor, kernel: tf.Tensor) -> bool:
    """Return whether the products saved outweigh the transforms, and the padding to whole tiles."""
    (_, height, width, channels), (kernel_size, *_, filters) = inputs.shape, kernel.shape
    coverage = height * width / (count_tiles(height) * count_tiles(width) * OUTPUT_TILE**2)
    products_per_channel = channels * filters / (channels + filters)
    is_supported = kernel_size == 3 and inputs.dtype == "float32"
    return bool(is_supported and coverage >= MIN_COVERAGE and products_per_channel >= MIN_PRODUCTS_PER_CHANNEL)


def convolve(inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Equal `tf.nn.conv2d(inputs, kernel, 1, "SAME")`, for inputs of a static height and width."""

    @tf.custom_gradient
    def convolve_with_gradients(inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Any]:
        outputs, *transformed = _compute_outputs(inputs, kernel)
        return outputs, lambda upstream: _compute_gradients(upstream, *transformed)

    return convolve_with_gradients(inputs, kernel)


@compile_function
def _compute_outputs(inputs: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the outputs, and the transformed tiles and kernel, which the gradients need."""
    size = inputs.shape[1:3]
    tiles = _apply_transform(INPUT_TRANSFORM, _gather_tiles(inputs, margin=1))
    kernel = _apply_transform(KERNEL_TRANSFORM, tf.reshape(kernel, (9, *kernel.shape[2:])))
    return _join_tiles(_apply_transform(OUTPUT_TRANSFORM, tf.matmul(tiles, kernel)), size), tiles, kernel


@compile_function
def _compute_gradients(upstream: tf.Tensor, tiles: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    size = upstream.shape[1:3]
    upstream = _apply_transform(OUTPUT_TRANSFORM.T, _gather_tiles(upstream, margin=0))
    tile_gradient = _apply_transform(INPUT_TRANSFORM.T, tf.matmul(upstream, kernel, transpose_b=True))
    kernel_gradient = _apply_transform(KERNEL_TRANSFORM.T, tf.matmul(tiles, upstream, transpose_a=True))
    return _join_tiles(_fold_margins(tile_gradient, size), size), tf.reshape(kernel_gradient, (3, 3, *kernel.shape[1:]))


def _apply_transform(matrix: np.ndarray, tensor: tf.Tensor) -> tf.Tensor:
    """Multiply along the first of three axes."""
    product = tf.matmul(matrix.astype("float32"), tf.reshape(tensor, (matrix.shape[1], -1)))
    return tf.reshape(product, (len(matrix), -1, tensor.shape[-1]))


def _gather_tiles(images: tf.Tensor, margin: int) -> tf.Tensor:
    """Return shape (pixels of a tile with its margin, tile rows × tile columns × batch, channels), padded with 0."""
    _, height, width, channels = images.shape
    offsets = np.arange(-margin, OUTPUT_TILE + margin)[:, None]
    rows, columns = (offsets + OUTPUT_TILE * np.arange(count_tiles(length)) for length in (height, width))
    rows, columns = rows[:, None, :, None], columns[None, :, None, :]
    in_bounds = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
    pixels = tf.transpose(tf.reshape(images, (-1, height * width, channels)), (1, 0, 2))
    indices = np.where(in_bounds, rows * width + columns, height * width).ravel().astype("int32")
    return tf.reshape(tf.gather(tf.pad(pixels, [(0, 1), (0, 0), (0, 0)]), indices), (len(offsets) ** 2, -1, channels))


def _fold_margins(tiles: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Add each tile's margin to the neighbouring tiles that it overlaps."""
    channels = tiles.shape[-1]
    tiles = tf.reshape(tiles, (INPUT_TILE, INPUT_TILE, *map(count_tiles, size), -1))
    for axis in (0, 1):
        before, first, *middle, last, after = tf.unstack(tiles, axis=axis)
        first, last = first + shift_axis(after, axis + 1, 1), last + shift_axis(before, axis + 1, -1)
        tiles = tf.stack([first, *middle, last], axis)
    return tf.reshape(tiles, (OUTPUT_TILE**2, -1, channels))


def _join_tiles(tiles: tf.Tensor, size: tuple[int, int]) -> tf.Tensor:
    """Invert `_gather_tiles` with no margin."""
    (row_count, column_count), channels = map(count_tiles, size), tiles.shape[-1]
    tiles = tf.reshape(tiles, (OUTPUT_TILE, OUTPUT_TILE, row_count, column_count, -1, channels))
    shape = (-1, row_count * OUTPUT_TILE, column_count * OUTPUT_TILE, channels)
    return tf.reshape(tf.transpose(tiles, (4, 2, 0, 3, 1, 5)), shape)[:, : size[0], : size[1]]
