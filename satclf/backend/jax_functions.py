"""Functions of Keras variables, compiled by JAX. The variables are arguments, so new values need no compilation."""

import math
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import keras
import numpy as np

from satclf.backend import Tensor, hardware

# Autotuning compiles and times many kernels for each convolution and matrix product, which only a long job repays.
NO_AUTOTUNING_OPTIONS = {"xla_gpu_autotune_level": 0, "xla_gpu_enable_triton_gemm": False}
BATCH_SIZE_RATIO = 16  # Between the batch sizes that are compiled for inputs of variable height and width.


def call_stateless[T](
    function: Callable[[], T], variables: Sequence[keras.Variable], values: Sequence[Tensor]
) -> tuple[T, dict[int, Tensor]]:
    """Call `function` with `values` in place of the variables'. Return its result, and its assignments by index."""
    with keras.StatelessScope(list(zip(variables, values, strict=True)), collect_losses=True) as scope:
        old_values = list(map(scope.get_current_value, variables))
        outputs = function()
        new_values = map(scope.get_current_value, variables)
        return outputs, {index: value for index, value in enumerate(new_values) if value is not old_values[index]}


class CompiledFunction:
    """A function of arrays that reads and assigns `variables`, compiled once for each shape of its arguments.

    A call does not wait for the device.

    Args:
        donated: Further variables, whose buffers a call reuses. An interrupted call can leave them without values.
        is_exact: Forbid the reduced precision in which a GPU multiplies float32 values by default.
        autotune: Compile slowly, for the fastest kernels.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        variables: Sequence[keras.Variable],
        donated: Sequence[keras.Variable] = (),
        *,
        is_exact: bool = True,
        autotune: bool = False,
    ) -> None:
        self._variables, self._donated_count = [*donated, *variables], len(donated)
        self._options = {} if autotune else _get_fast_compilation_options()
        self._executables: dict[tuple[Any, ...], Future[Any]] = {}
        self._lock, all_variables = threading.Lock(), self._variables

        def run_function(donated_values: list[Tensor], values: list[Tensor], *arguments: Tensor) -> Any:
            with jax.default_matmul_precision("highest" if is_exact else None):
                outputs, updates = call_stateless(lambda: function(*arguments), all_variables, donated_values + values)
            return outputs, dict(enumerate(donated_values)) | updates

        self._jitted = jax.jit(run_function, donate_argnums=0)

    def start_compilation(self, *arguments: Any) -> Future[Any]:
        """Compile in another thread, for arrays of the shapes and dtypes of `arguments`."""
        key = tuple((argument.shape, argument.dtype) for argument in arguments)
        with self._lock:
            if key not in self._executables:
                lowered = self._jitted.lower(*self._get_values(), *arguments)
                executor = ThreadPoolExecutor(1)
                self._executables[key] = executor.submit(lowered.compile, self._options or None)
                executor.shutdown(wait=False)
            return self._executables[key]

    def __call__(self, *arguments: Any) -> Any:
        outputs, updates = self.start_compilation(*arguments).result()(*self._get_values(), *arguments)
        for index, value in updates.items():
            self._variables[index]._value = value  # `assign` validates, which takes longer than a step on a GPU.
        return outputs

    def _get_values(self) -> tuple[list[Tensor], list[Tensor]]:
        values = [variable._value for variable in self._variables]
        return values[: self._donated_count], values[self._donated_count :]


class BatchedFunction:
    """A function of a float32 batch of `shape`, which takes any batch size by splitting and padding to a fixed one."""

    def __init__(
        self, function: Callable[[Tensor], Any], shape: Sequence[int | None], variables: Sequence[keras.Variable]
    ) -> None:
        self._function, self._shape = CompiledFunction(function, variables), shape

    def start_compilation(self, shape: Sequence[int]) -> None:
        batch_shape = (self._get_batch_size(shape), *shape[1:])
        self._function.start_compilation(jax.ShapeDtypeStruct(batch_shape, np.dtype("float32")))

    def __call__(self, inputs: np.ndarray) -> Any:
        batch_size = self._get_batch_size(inputs.shape)
        batches = [
            self._run_batch(inputs[start:][:batch_size], batch_size) for start in range(0, len(inputs), batch_size)
        ]

        def join_outputs(*outputs: Tensor) -> np.ndarray:
            return np.concatenate(outputs)[
                : len(inputs) * len(outputs[0]) // batch_size
            ]  # An input may have many rows.

        return jax.tree.map(join_outputs, *jax.device_get(batches))

    def _get_batch_size(self, shape: Sequence[int]) -> int:
        batch_size = self._shape[0] or hardware.get_device_batch_size(shape[1:3])
        if None in self._shape[1:]:  # Such a function also takes tiles, one at a time.
            batch_size = min(batch_size, BATCH_SIZE_RATIO ** math.ceil(math.log(shape[0], BATCH_SIZE_RATIO)))
        return batch_size

    def _run_batch(self, inputs: np.ndarray, batch_size: int) -> Any:
        inputs = inputs.astype(get_transfer_dtype(inputs.dtype), copy=False)
        if len(inputs) < batch_size:
            padded = np.zeros((batch_size, *inputs.shape[1:]), inputs.dtype)
            padded[: len(inputs)] = inputs
            inputs = padded
        # The cast is a separate program, so that the network is compiled for only one dtype.
        return self._function(jax.device_put(inputs).astype("float32"))


def get_transfer_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which to send pixels to the device: their own if it is smaller than float32."""
    return dtype if dtype.itemsize < 4 and dtype.isnative else np.dtype("float32")


def _get_fast_compilation_options() -> dict[str, Any]:
    """An option that the user has set in XLA_FLAGS is not overridden."""
    flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in NO_AUTOTUNING_OPTIONS.items() if name not in flags}
