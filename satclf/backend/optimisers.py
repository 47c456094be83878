"""Adam with a fused step, and Muon for convolution kernels."""

import math
from typing import Any

import keras
from keras import ops

from satclf.backend import Shape, Tensor, hardware, operations
from satclf.backend.initialisers import get_initialiser

# The quintic's coefficients are from Jordan et al. (2024). It maps singular values near 1 in few iterations.
LINEAR, CUBIC, QUINTIC = 3.4445, -4.7750, 2.0315
NEWTON_SCHULZ_STEPS = 3  # More steps would amplify bfloat16's rounding errors.


@keras.saving.register_keras_serializable("satclf")
class FusedAdam(keras.optimizers.Adam):
    """Keras's Adam with a fused update, since its twenty separate operations are slow both to trace and to run."""

    def add_variable(self, shape: Shape, initializer: Any = "zeros", *args: Any, **kwargs: Any) -> Any:
        return super().add_variable(shape, get_initialiser(initializer), *args, **kwargs)

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        if self.amsgrad or not operations.can_fuse_adam(gradient):
            super().update_step(gradient, variable, learning_rate)
            return
        index = self._get_variable_index(variable)
        moments = self._momentums[index], self._velocities[index]
        settings = learning_rate, self.beta_1, self.beta_2, self.epsilon
        operations.apply_adam(variable, gradient, moments, self.iterations + 1, settings)


def orthogonalise(matrix: Tensor, step_count: int, dtype: str = "float32") -> Tensor:
    """Map the singular values of `matrix` near 1, by Newton-Schulz steps whose products run in `dtype`."""
    if matrix.shape[0] < matrix.shape[1]:
        return ops.transpose(orthogonalise(ops.transpose(matrix), step_count, dtype))

    def matmul(left: Tensor, right: Tensor) -> Tensor:
        return ops.cast(ops.matmul(ops.cast(left, dtype), ops.cast(right, dtype)), "float32")

    # Every step multiplies by a polynomial of the small Gram matrix, so `matrix` enters only two products.
    matrix = ops.cast(matrix, dtype)
    gram = matmul(ops.transpose(matrix), matrix)
    # The Gram matrix's norm bounds the largest singular value more tightly than the norm of `matrix` does.
    # The 5% margin covers rounding errors, since the iteration diverges for singular values above 1.
    scale = ops.rsqrt(1.05 * ops.sqrt(ops.sum(ops.square(gram))) + 1e-18)
    gram = gram * ops.square(scale)
    linear_term, product = LINEAR * ops.eye(matrix.shape[1]), None
    for step in range(1, step_count + 1):
        factor = linear_term + CUBIC * gram + QUINTIC * matmul(gram, gram)
        product = factor * scale if product is None else matmul(product, factor)
        if step < step_count:
            gram = matmul(matmul(factor, gram), factor)
    return matmul(matrix, product)


@keras.saving.register_keras_serializable("satclf")
class ConvMuon(FusedAdam):
    """Muon for convolution kernels, and Adam for every other weight.

    Keras's Muon updates 4-D kernels with AdamW, which only its private methods can change.

    Args:
        learning_rate: Adam's learning rate. A schedule also applies to the kernels.
        kernel_ratio: The norm of a kernel's update is `learning_rate * kernel_ratio` times its initial norm,
            so one setting suits any initialisation and any pretrained weights.
        momentum: Nesterov momentum of the kernels' gradients.

    >>> keras.Sequential([satclf.layers.ConvBlock(8)]).compile(satclf.train.ConvMuon(0.003), "mse")
    """

    def __init__(
        self, learning_rate: Any = 0.003, kernel_ratio: float = 14.0, momentum: float = 0.8, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate, **kwargs)
        self.kernel_ratio = kernel_ratio
        self.momentum = momentum
        self._product_dtype = "bfloat16" if hardware.uses_bfloat16() else "float32"

    def build(self, variables: list[Any]) -> None:
        if self.built:
            return
        super().build(variables)
        self._initial_norms = {}
        for index, kernel in enumerate(variables):
            if len(kernel.shape) == 4:
                initial_norm = self.add_variable((), name=f"kernel_size_{index}")
                initial_norm.assign(operations.compute_nonzero_norm(kernel))
                self._initial_norms[index] = initial_norm

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        if index not in self._initial_norms:
            super().update_step(gradient, variable, learning_rate)
            return
        velocity = self.momentum * self._momentums[index] + gradient
        self.assign(self._momentums[index], velocity)
        matrix = ops.reshape(gradient + self.momentum * velocity, (-1, variable.shape[-1]))
        direction = ops.reshape(orthogonalise(matrix, NEWTON_SCHULZ_STEPS, self._product_dtype), variable.shape)
        step_size = learning_rate * self.kernel_ratio * self._initial_norms[index] / math.sqrt(min(matrix.shape))
        self.assign_sub(variable, direction * step_size)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "kernel_ratio": self.kernel_ratio, "momentum": self.momentum}
