"""Operations whose fastest implementation depends on Keras's backend."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from satclf.backend import Tensor, hardware

if hardware.is_tensorflow():
    import tensorflow as tf

    from satclf.backend import convolutions
elif hardware.is_jax():
    import jax

    from satclf.backend import jax_functions


def trace_function(
    function: Callable[[Tensor], Any], shape: Sequence[int | None], variables: Sequence[keras.Variable]
) -> Callable[[np.ndarray], Any]:
    """Compile `function`, which reads `variables`, for float32 inputs of `shape`, and make it return NumPy arrays."""
    if hardware.is_jax():
        return jax_functions.BatchedFunction(function, shape, variables)
    if not hardware.is_tensorflow():
        return lambda inputs: keras.tree.map_structure(ops.convert_to_numpy, function(inputs))
    # Calling the concrete function avoids the warning about retracing, which counts the traces of all the models.
    trace = functools.cache(
        tf.function(function, [tf.TensorSpec(shape, "float32")], autograph=False).get_concrete_function
    )
    return lambda inputs: keras.tree.map_structure(
        ops.convert_to_numpy, trace()(tf.convert_to_tensor(inputs, "float32"))
    )


def start_compilation(function: Callable[[np.ndarray], Any], shape: Sequence[int]) -> None:
    """On JAX, compile a result of `trace_function` in the background, for a later call with inputs of `shape`."""
    if hardware.is_jax() and isinstance(function, jax_functions.BatchedFunction):
        function.start_compilation(shape)


def fuse_function(function: Callable[..., Any], variables: Sequence[keras.Variable]) -> Callable[..., Any]:
    """Prepare a function of NumPy arrays for a few calls. JAX would otherwise compile each operation separately."""
    return jax_functions.CompiledFunction(function, variables) if hardware.is_jax() else function


def share_variable(source: keras.Variable, target: keras.Variable) -> None:
    """Make an assignment to either variable change both. Keras has no public way to do so."""
    if hardware.is_tensorflow():
        target._value = source.value
    else:  # JAX's arrays are immutable, so an assignment replaces the attribute.
        target.__dict__ = source.__dict__


def compute_nonzero_norm(variable: keras.Variable) -> Tensor:
    """Return the Euclidean norm, or 1 in place of 0. On JAX it uses NumPy, and so compiles nothing."""
    if hardware.is_jax():
        return np.asarray(np.linalg.norm(variable.numpy()) or 1, "float32")
    norm = ops.sqrt(ops.sum(ops.square(variable)))
    return ops.where(norm > 0, norm, 1.0)


def compute_gradient_product(
    function: Callable[[Tensor, Callable[[Tensor], Tensor]], Tensor], inputs: Tensor
) -> Tensor:
    """Return `features * gradient(score, features)`.

    `function(inputs, watch)` returns the score, and computes it from `watch(features)`.
    """
    watched: list[Tensor] = []

    def watch(features: Tensor) -> Tensor:
        watched.append(features)
        return features

    if hardware.is_jax():  # The product is the gradient with respect to a factor of 1 on each feature.
        jax.eval_shape(lambda: function(inputs, watch))
        factors = ops.ones(watched[0].shape, watched[0].dtype)
        return jax.grad(lambda factors: function(inputs, lambda features: features * factors))(factors)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        score = function(inputs, watch)
    return tape.gradient(score, watched[0]) * watched[0]


def apply_batch_norm(inputs: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    """Normalise by the batch statistics, and return the outputs, the mean and the unbiased variance."""
    if hardware.is_tensorflow():
        # Keras uses elementwise operations, which are several times slower than the fused kernel.
        outputs, mean, variance = tf.compat.v1.nn.fused_batch_norm(inputs, gamma, beta, epsilon=epsilon)
        return outputs, mean, variance
    float32_inputs = ops.cast(inputs, "float32")
    # Both moments come from one pass over the inputs.
    mean, mean_square = (ops.mean(values, axis=(0, 1, 2)) for values in (float32_inputs, ops.square(float32_inputs)))
    variance, count = ops.relu(mean_square - ops.square(mean)), ops.cast(ops.size(inputs[..., 0]), "float32")
    outputs = ops.batch_normalization(float32_inputs, mean, variance, -1, beta, gamma, epsilon)
    return ops.cast(outputs, inputs.dtype), mean, variance * count / ops.maximum(count - 1, 1)


def can_fuse_adam(gradient: Tensor) -> bool:
    return hardware.is_tensorflow() and isinstance(gradient, tf.Tensor)  # Sparse gradients are not supported.


def apply_adam(variable: Any, gradient: Tensor, moments: Sequence[Any], step: Tensor, settings: Sequence[Any]) -> None:
    """Update a variable and its two moments in one pass. `settings` is `(learning_rate, beta_1, beta_2, epsilon)`."""
    step, learning_rate, beta_1, beta_2, epsilon, gradient = (
        tf.cast(value, variable.dtype) for value in (step, *settings, gradient)
    )
    tf.raw_ops.ResourceApplyAdam(
        var=variable.handle,
        m=moments[0].value.handle,
        v=moments[1].value.handle,
        beta1_power=beta_1**step,
        beta2_power=beta_2**step,
        lr=learning_rate,
        beta1=beta_1,
        beta2=beta_2,
        epsilon=epsilon,
        grad=gradient,
    )


def convolve(inputs: Tensor, kernel: Tensor, strides: int, padding: str, training: bool) -> Tensor:
    """Apply a 2-D convolution, with the fastest implementation of its gradients."""
    if training and _is_static_cpu_tensor(inputs):
        return convolutions.convolve_for_training(inputs, kernel, strides, padding)
    return ops.conv(inputs, kernel, strides, padding, "channels_last")


def apply_sliding_max(inputs: Tensor, training: bool) -> Tensor:
    """Apply 3×3 max pooling with a stride of 1, and the fastest implementation of its gradient."""
    if training and _is_static_cpu_tensor(inputs) and inputs.dtype == "float32":
        return convolutions.apply_sliding_max(inputs)
    return ops.max_pool(inputs, 3, 1, "same", "channels_last")


def _is_static_cpu_tensor(inputs: Tensor) -> bool:
    """Return whether TensorFlow is tracing for a CPU with a known size. An eager call would not repay a compilation."""
    is_cpu_graph = hardware.is_tensorflow() and tf.inside_function() and not tf.config.get_visible_devices("GPU")
    return is_cpu_graph and None not in inputs.shape[1:]
