import itertools

import numpy as np
import pytest
import tensorflow as tf

from satclf.backend import convolutions, operations, winograd


def compute_outputs_and_gradients(function, *tensors, options=()):
    with tf.GradientTape() as tape:
        tape.watch(tensors)
        outputs = function(*tensors, *options)
        loss = tf.reduce_sum(tf.sin(outputs))
    return outputs, *tape.gradient(loss, tensors)


@pytest.mark.parametrize(
    "implementation", [convolutions.convolve_for_training, convolutions.convolve_with_matmul_gradient]
)
@pytest.mark.parametrize("size", [(1, 1), (2, 2), (5, 4), (9, 8), (12, 17)])
def test_outputs_and_gradients_match_tensorflow(implementation, size):
    inputs = tf.random.stateless_normal((3, *size, 5), (0, 0))
    for kernel_size, strides, padding in itertools.product([1, 3, 4, 7], [1, 2], ["same", "valid"]):
        if padding == "same" or kernel_size <= min(size):
            kernel = tf.random.stateless_normal((kernel_size, kernel_size, 5, 4), (0, 1))
            expected = compute_outputs_and_gradients(tf.nn.conv2d, inputs, kernel, options=(strides, padding.upper()))
            actual = compute_outputs_and_gradients(implementation, inputs, kernel, options=(strides, padding))
            for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
                np.testing.assert_allclose(actual_tensor, expected_tensor, atol=2e-3)


@pytest.mark.parametrize("size", [(4, 4), (8, 12), (7, 13)])
def test_winograd_matches_tensorflow_with_a_dynamic_batch_size(size):
    inputs = tf.random.stateless_normal((3, *size, 64), (0, 0))
    kernel = tf.random.stateless_normal((3, 3, 64, 72), (0, 1)) / 24
    assert winograd.is_faster(inputs, kernel)

    @tf.function(input_signature=[tf.TensorSpec((None, *size, 64))], autograph=False)
    def compute_actual(inputs):
        return compute_outputs_and_gradients(
            operations.convolve, inputs, tf.identity(kernel), options=(1, "same", True)
        )

    expected = compute_outputs_and_gradients(tf.nn.conv2d, inputs, kernel, options=(1, "SAME"))
    for actual_tensor, expected_tensor in zip(compute_actual(inputs), expected, strict=True):
        np.testing.assert_allclose(actual_tensor, expected_tensor, atol=1e-4 * np.std(expected_tensor))


def test_sliding_max_matches_tensorflow_with_ties():
    inputs = tf.constant(np.random.default_rng(0).integers(-3, 1, (2, 6, 5, 3)), "float32")
    expected = compute_outputs_and_gradients(tf.nn.max_pool2d, inputs, options=(3, 1, "SAME"))
    actual = compute_outputs_and_gradients(convolutions.apply_sliding_max, inputs)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
