"""A model in training: its optimiser, its loss, and the backend's gradient step."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import keras
import numpy as np

from satclf.backend import Tensor, hardware, operations
from satclf.backend.logits import record_logits
from satclf.backend.steps import GradientStep, StepOutputs
from satclf.layers import ConvBlock
from satclf.layers.head import expand_binary_logit, expand_binary_output
from satclf.models.builder import get_boundary_layers, get_spec
from satclf.models.mixed_precision import clone_mixed_precision
from satclf.train.distributed import Strategy, is_distributed, wrap_worker_errors
from satclf.train.sampling import Sampler


class Trainer:
    """Trains `working_model`, which is a clone of `model` under bfloat16 or distribution, and otherwise `model`."""

    def __init__(self, model: keras.Model, sampler: Sampler, seed: int, strategy: Strategy) -> None:
        self.model, self.sampler, self.plan = model, sampler, sampler.plan
        self.task, has_copy = get_spec(model).task, is_distributed(strategy)
        with strategy.scope() if strategy else nullcontext():
            self.working_model = working_model = clone_mixed_precision(model, copy_weights=has_copy)
            self.optimiser = self.plan.optimiser(self.plan.learning_rate, self.plan.epochs * sampler.step_count)
            self.optimiser.build(working_model.trainable_variables)
            logits = get_boundary_layers(working_model)[1].input[1]
            self._two_output_model = keras.Model(working_model.inputs[0], [working_model.outputs[0], logits])
        dropout_states = [state for state in self.working_model.variables if "seed_generator" in state.path]
        for index, state in enumerate(dropout_states):
            state.assign(np.array([np.random.default_rng([seed, index]).integers(2**31), 0], state.dtype))
        self._copied_weights = list(zip(working_model.weights, model.weights, strict=True)) if has_copy else []
        self._update_batch_norms = operations.fuse_function(self._run_with_momentum, model.variables)
        self._step = self._create_step(strategy)
        self.max_pending_steps = self._step.max_pending_steps

    def _create_step(self, strategy: Strategy) -> GradientStep:
        arguments = self.working_model, self.optimiser, self._compute_loss, self.sampler
        if hardware.is_jax():
            from satclf.backend.jax_step import JaxStep

            return JaxStep(*arguments, self.plan.epochs * self.sampler.step_count)
        from satclf.backend.tensorflow_step import TensorFlowStep

        return TensorFlowStep(*arguments, strategy, is_distributed(strategy))

    @property
    def variables(self) -> list[keras.Variable]:
        """All that a step changes: the weights, dropout's seeds, and the optimiser's moments and iteration count."""
        return [*self.working_model.variables, *self.optimiser.variables]

    def iter_batches(self, start_step: int) -> Iterator[tuple[np.ndarray, Any]]:
        """Yield the chip indices and the tensors of each remaining batch of a segment."""
        with wrap_worker_errors():
            indices, orientations = self.sampler.begin_segment(start_step)
            yield from zip(indices, self._step.iter_batches(indices, orientations), strict=False)

    @wrap_worker_errors()
    def train_step(self, tensors: tuple[Any, ...]) -> StepOutputs:
        return self._step(*tensors)

    def publish_weights(self, is_final: bool = False) -> None:
        """Bring `model` up to date. The final weights are the optimiser's moving average, if it keeps one."""
        if is_final:
            self.optimiser.finalize_variable_values(self.working_model.trainable_variables)
        for source, target in self._copied_weights:
            target.assign(source.value)

    def set_weights(self, weights: list[np.ndarray]) -> None:
        with self.expose_weights():
            self.model.set_weights(weights)

    @contextmanager
    def expose_weights(self) -> Iterator[None]:
        """Let the block read and change the weights through `model`, which under distribution has its own copy."""
        self.publish_weights()
        old_values = [weight.numpy() for _, weight in self._copied_weights]
        yield
        for (working_weight, weight), old_value in zip(self._copied_weights, old_values, strict=True):
            if not np.array_equal(weight.numpy(), old_value):
                working_weight.assign(weight.numpy())
        self.publish_weights()

    def recompute_batch_norm_statistics(self, batch_count: int) -> None:
        """Set the moving statistics to their mean over recent batches, since they lag behind weights that change."""
        with self.expose_weights():
            batches = self.sampler.iter_recent_batches(batch_count) if list_batch_norms(self.model) else ()
            for index, pixels in enumerate(batches):
                self._update_batch_norms(pixels.astype("float32"), np.float64(index / (index + 1)))

    def _run_with_momentum(self, pixels: Tensor, momentum: Tensor) -> None:
        old_momenta = [(layer, layer.momentum) for layer in list_batch_norms(self.model)]
        try:
            for layer, _ in old_momenta:
                layer.momentum = float(momentum) if isinstance(momentum, float) else momentum
            self.model(pixels, training=True)
        finally:
            for layer, old_momentum in old_momenta:
                layer.momentum = old_momentum

    def _compute_loss(self, pixels: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss and the probabilities. The loss takes logits, since a saturated output has no gradient."""
        with record_logits(self.working_model):
            outputs, logits = self._two_output_model(pixels, training=True)
        losses = keras.losses.get(self.task.loss)(
            targets, expand_binary_logit(logits), from_logits=True, label_smoothing=self.plan.label_smoothing
        )
        return keras.ops.mean(losses) + sum(self._two_output_model.losses), expand_binary_output(outputs)


def list_batch_norms(model: keras.Model) -> list[keras.Layer]:
    """Return every trainable layer with batch normalisation. Keras has no public way to walk nested layers."""
    layer_types = (ConvBlock, keras.layers.BatchNormalization)
    return [layer for layer in model._flatten_layers() if isinstance(layer, layer_types) and layer.trainable]
