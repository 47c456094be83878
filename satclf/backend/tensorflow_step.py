"""The gradient step on TensorFlow, on each replica of a distribution strategy."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.trainers.trainer import model_supports_jit

from satclf.backend import hardware
from satclf.backend.steps import BatchSource, LossFunction, StepOutputs
from satclf.data.pipeline import skip_autograph


class TensorFlowStep:
    """A `GradientStep` that reads a `tf.data` pipeline."""

    max_pending_steps = 0

    def __init__(
        self,
        model: keras.Model,
        optimiser: keras.Optimizer,
        compute_loss: LossFunction,
        source: BatchSource,
        strategy: tf.distribute.Strategy,
        is_distributed: bool,
    ) -> None:
        self._model, self._optimiser, self._compute_loss, self._strategy = model, optimiser, compute_loss, strategy
        self._dataset = strategy.distribute_datasets_from_function(source.create_dataset)
        # As in Keras: XLA cannot cross replicas, and some layers do not support it.
        uses_xla = hardware.uses_xla() and not is_distributed and model_supports_jit(model)
        self._step = tf.function(self._run_on_replicas, autograph=False, jit_compile=uses_xla)

    def iter_batches(self, indices: np.ndarray, orientations: np.ndarray) -> Iterator[tuple[Any, ...]]:
        yield from self._dataset

    def __call__(self, *batch: Any) -> StepOutputs:
        return StepOutputs(*(tensor.numpy() for tensor in self._step(*batch)))

    def _run_on_replicas(self, pixels: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, ...]:
        loss, probabilities = self._strategy.run(self._apply_gradients, (pixels, targets))
        return self._strategy.reduce("sum", loss, axis=None), *(
            self._strategy.gather(rows, 0) for rows in (probabilities, targets)
        )

    @skip_autograph
    def _apply_gradients(self, pixels: tf.Tensor, targets: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        weights = self._model.trainable_variables
        with tf.GradientTape() as tape:
            loss, probabilities = self._compute_loss(pixels, targets)
            loss /= self._strategy.num_replicas_in_sync
        self._optimiser.apply(tape.gradient(loss, [weight.value for weight in weights]), weights)
        return loss, probabilities
