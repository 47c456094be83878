"""The gradient step on JAX: one program that gathers a batch, orients it, and updates the weights."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

from satclf.backend import Tensor
from satclf.backend.jax_functions import CompiledFunction, call_stateless, get_transfer_dtype
from satclf.backend.steps import BatchSource, LossFunction, StepOutputs
from satclf.data.pixel_cache import get_memory_limit

DEVICE_MEMORY_FRACTION = 0.25  # For the chips. Joining their chunks takes as much again.
UPLOAD_BYTES = 2**29
MIN_AUTOTUNING_PIXELS = 2**33  # In a whole run: two million chips of 64×64.


class JaxStep:
    """A `GradientStep` on one device, which holds the chips if they fit. Otherwise each batch comes from the host."""

    max_pending_steps = 16

    def __init__(
        self,
        model: keras.Model,
        optimiser: keras.Optimizer,
        compute_loss: LossFunction,
        source: BatchSource,
        step_count: int,
    ) -> None:
        self._model, self._optimiser, self._compute_loss, self._source = model, optimiser, compute_loss, source
        chips, batch_size = source.chips, source.batch_size
        self._dtype = get_transfer_dtype(np.dtype("float32" if source.is_stream else chips.get_value_dtype()))
        self._orientation_count = 1 if source.is_stream else source.orientation_count  # A stream orients its own.
        chip_bytes = math.prod(chips.shape) * self._dtype.itemsize
        is_resident = not source.is_stream and len(chips) * chip_bytes <= _get_device_capacity()
        # The weights are not donated, since they must survive Ctrl-C and callbacks may keep references to them.
        self._step = CompiledFunction(
            self._train_batch,
            model.variables,
            optimiser.variables,
            is_exact=False,
            autotune=step_count * batch_size * math.prod(chips.shape[:2]) >= MIN_AUTOTUNING_PIXELS,
        )
        self._batch_rows = rows = np.arange(batch_size, dtype="int32")
        pixels = jax.ShapeDtypeStruct((len(chips) if is_resident else batch_size, *chips.shape), self._dtype)
        self._step.start_compilation(pixels, rows, rows, self._get_targets(rows * 0))
        self._device_pixels = self._upload_chips(max(1, UPLOAD_BYTES // chip_bytes)) if is_resident else None

    def iter_batches(self, indices: np.ndarray, orientations: np.ndarray) -> Iterator[tuple[Any, ...]]:
        if self._source.is_stream:
            import tensorflow as tf

            for pixels, targets in self._source.create_dataset(tf.distribute.InputContext()).as_numpy_iterator():
                yield pixels, self._batch_rows, self._batch_rows, targets
            return
        for batch, batch_orientations in zip(indices.astype("int32"), orientations.astype("int32"), strict=True):
            if self._device_pixels is None:
                yield self._read_chips(batch), self._batch_rows, batch_orientations, self._get_targets(batch)
            else:
                yield self._device_pixels, batch, batch_orientations, self._get_targets(batch)

    def __call__(self, *batch: Any) -> StepOutputs:
        loss, probabilities = self._step(*batch)
        loss.copy_to_host_async()
        probabilities.copy_to_host_async()
        return StepOutputs(loss, probabilities, batch[-1])

    def _read_chips(self, indices: np.ndarray | slice) -> np.ndarray:
        return self._source.chips.values(indices).astype(self._dtype, copy=False)

    def _upload_chips(self, chunk_size: int) -> Tensor:
        starts = range(0, len(self._source.chips), chunk_size)
        chunks = [
            jax.device_put(self._read_chips(slice(start, start + chunk_size))).block_until_ready() for start in starts
        ]
        return chunks[0] if len(chunks) == 1 else jnp.concatenate(chunks)

    def _get_targets(self, indices: np.ndarray) -> np.ndarray:
        chips = self._source.chips
        labels = chips.labels[indices]
        return np.asarray(
            labels if chips.is_multilabel else labels[:, None] == np.arange(len(chips.classes)), "float32"
        )

    def _train_batch(self, pixels: Tensor, rows: Tensor, orientations: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        pixels = orient_batch(pixels[rows], orientations, self._orientation_count).astype("float32")
        weights = self._model.trainable_variables
        weight_ids = set(map(id, weights))
        variables = [*weights, *(variable for variable in self._model.variables if id(variable) not in weight_ids)]
        values = [variable.value for variable in variables]

        def compute_loss(weight_values: list[Tensor]) -> tuple[Tensor, Any]:
            (loss, probabilities), updates = call_stateless(
                lambda: self._compute_loss(pixels, targets), variables, weight_values + values[len(weights) :]
            )
            return loss, (probabilities, updates)

        differentiate = jax.value_and_grad(compute_loss, has_aux=True)
        (loss, (probabilities, updates)), gradients = differentiate(values[: len(weights)])
        for index, value in updates.items():
            variables[index].assign(value)
        self._optimiser.apply(gradients, weights)
        return loss, probabilities


def orient_batch(pixels: Tensor, orientations: Tensor, orientation_count: int) -> Tensor:
    """Put each chip in its orientation, whose bits `satclf.data.orientation.get_pixel_order` defines."""
    transforms = {1: lambda x: x[:, :, ::-1], 2: lambda x: x[:, ::-1], 4: lambda x: x.swapaxes(1, 2)}
    for bit, transform in transforms.items():
        if bit < orientation_count:
            pixels = jnp.where((orientations & bit).reshape(-1, 1, 1, 1) > 0, transform(pixels), pixels)
    return pixels


def _get_device_capacity() -> float:
    """Return how many bytes of chips the device may hold. A CPU reports no limit, and has the host's."""
    memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    return float(DEVICE_MEMORY_FRACTION * memory_bytes if memory_bytes else get_memory_limit())
