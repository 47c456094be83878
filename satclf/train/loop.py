"""The loop over epochs: steps, validation, checkpoints, callbacks and the progress bar."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from satclf.backend.steps import StepOutputs
from satclf.data import Chips
from satclf.data.collection import sample_evenly
from satclf.inference import Predictions, get_predictor
from satclf.layers import ConvBlock
from satclf.train.callbacks import CallbackRunner
from satclf.train.checkpoints import Progress, serialise_state
from satclf.train.run_directory import RunDirectory
from satclf.train.trainer import Trainer, list_batch_norms
from satclf.utils import TrainingFailed, create_progress_bar

BATCH_NORM_BATCHES = 8
VALIDATION_BATCH_SIZE = 256
SHORT_RUN_STEPS = 100  # A longer run ends at so low a rate that its moving statistics have converged.


@dataclass
class TrainingLoop:
    """Trains `trainer.model` from `progress`, which it keeps up to date.

    Attributes:
        run: The result of `describe_run`, for the checkpoints in `directory`.
        val_predictions: Those of the final model, if the last validation gave them.
    """

    trainer: Trainer
    callbacks: CallbackRunner
    val: Chips | None
    progress: Progress
    directory: RunDirectory
    run: Mapping[str, str]
    val_predictions: Predictions | None = None
    _pending_steps: deque[tuple[np.ndarray, StepOutputs]] = field(default_factory=deque)  # Not yet in `progress`.
    _last_record_time: float = 0.0

    def run_epochs(self, verbose: bool) -> pd.DataFrame:
        """Return the history."""
        model, plan, progress, history = self.trainer.model, self.trainer.plan, self.progress, self.progress.history
        step_count, callbacks, is_last = self.trainer.sampler.step_count, self.callbacks, False
        get_predictor(model).start_compilation(self.trainer.sampler.chips)  # It overlaps that of the step.
        with callbacks.attach_optimiser(), create_progress_bar(verbose and not callbacks.has_progress_bar) as bar:
            callbacks.call_hook("on_train_begin")
            history += [{}] * ((model._initial_epoch or 0) - len(history))  # `BackupAndRestore` sets it.
            completed = len(history) * step_count + progress.step
            task = bar.add_task(
                f"Epoch {len(history) + 1}/{plan.epochs}", total=plan.epochs * step_count, completed=completed
            )
            for epoch in range(len(history), plan.epochs):
                callbacks.call_hook("on_epoch_begin", epoch)
                logs = self._train_epoch(lambda: bar.advance(task))
                start_time, is_last = time.perf_counter(), model.stop_training or epoch + 1 == plan.epochs
                if is_last and not model.stop_training:
                    self._save_checkpoint(is_epoch_end=True)  # Publishing the final weights cannot be repeated.
                self._publish_weights(is_last)
                logs = callbacks.end_epoch(epoch, logs | self._validate(is_last))
                history.append(logs | {"seconds": progress.totals["seconds"] + time.perf_counter() - start_time})
                progress.step, progress.totals = 0, {}
                score = f", validation {logs['val_accuracy']:.1%}" if self.val else ""
                bar.update(task, description=f"Epoch {min(epoch + 2, plan.epochs)}/{plan.epochs}{score}")
                if is_last or model.stop_training:
                    break
                self._save_checkpoint(is_epoch_end=True)
            if not is_last and self.trainer.optimiser.use_ema:  # A callback stopped the run at the end of an epoch.
                self._publish_weights(is_last=True)
            if plan.restore_best and progress.best_weights:
                self.trainer.set_weights(progress.best_weights)
            callbacks.call_hook("on_train_end", callbacks.epoch_logs)
        if plan.restore_best or callbacks:
            self.val_predictions = None  # The weights may have changed since.
        return pd.DataFrame(history, pd.RangeIndex(1, len(history) + 1, name="epoch")).dropna(how="all")

    def restore_best_weights(self) -> None:
        """After an interrupt, give the model the weights with the best validation accuracy, or else the latest."""
        if self.progress.best_weights:
            self.trainer.set_weights(self.progress.best_weights)
        else:
            self.trainer.recompute_batch_norm_statistics(2)

    def _train_epoch(self, advance_bar: Callable[[], None]) -> dict[str, float]:
        """Run the remaining steps of an epoch, and return its mean loss and accuracy."""
        progress, trainer, callbacks = self.progress, self.trainer, self.callbacks
        self._last_record_time = time.perf_counter()

        def get_means() -> dict[str, float]:
            return {name: progress.totals[name] / progress.step for name in ("loss", "accuracy")}

        for indices, tensors in self._iter_batches():
            callbacks.call_hook("on_train_batch_begin", progress.step)
            self._pending_steps.append((indices, trainer.train_step(tensors)))
            self._record_steps(0 if callbacks else trainer.max_pending_steps)
            if callbacks:
                callbacks.call_hook("on_train_batch_end", progress.step - 1, get_means())
            advance_bar()
            if trainer.model.stop_training:
                break
            self._save_checkpoint(is_epoch_end=False)
        self._record_steps()
        return get_means()

    def _iter_batches(self) -> Iterator[tuple[np.ndarray, Any]]:
        for start_step in self.trainer.sampler.list_segment_starts(self.progress.step):
            self._record_steps()  # A segment is sampled by the outputs of all the steps before it.
            yield from self.trainer.iter_batches(start_step)

    def _record_steps(self, max_pending_count: int = 0) -> None:
        """Wait for the oldest pending steps, and add their outputs to the sampler and to `progress`."""
        progress, task = self.progress, self.trainer.task
        while len(self._pending_steps) > max_pending_count:
            indices, outputs = self._pending_steps.popleft()
            loss, probabilities = float(outputs.loss), np.asarray(outputs.probabilities)
            if not math.isfinite(loss):
                raise TrainingFailed(f"Training failed: the loss became {loss}. Try a lower learning rate.")
            self.trainer.sampler.observe(indices, probabilities)
            metrics = task.compute_metrics(task.decide(outputs.targets), probabilities)
            start_time, self._last_record_time = self._last_record_time, time.perf_counter()
            for name, value in (metrics | {"loss": loss, "seconds": self._last_record_time - start_time}).items():
                progress.totals[name] = progress.totals.get(name, 0) + value
            progress.step += 1

    def _save_checkpoint(self, is_epoch_end: bool) -> None:
        def serialise_run() -> bytes:
            self._record_steps()  # The weights already include the pending steps.
            return serialise_state(self.run, self.trainer, self.progress)

        self.directory.save_checkpoint_if_due(serialise_run, is_epoch_end)

    def _publish_weights(self, is_last: bool) -> None:
        model, plan, sampler = self.trainer.model, self.trainer.plan, self.trainer.sampler
        self.trainer.publish_weights(is_last)
        has_constant_rate = plan.restore_best or self.trainer.optimiser.use_ema
        has_slow_momentum = not all(isinstance(layer, ConvBlock) for layer in list_batch_norms(model))
        if has_constant_rate or has_slow_momentum or (is_last and plan.epochs * sampler.step_count < SHORT_RUN_STEPS):
            batch_count = min(BATCH_NORM_BATCHES, math.ceil(sampler.step_count / (1 if is_last else 4)))
            self.trainer.recompute_batch_norm_statistics(batch_count)

    def _validate(self, is_last: bool) -> dict[str, float]:
        if not (val := self.val):
            return {}
        trainer, callbacks, chunks = self.trainer, self.callbacks, []
        if not (is_last or trainer.plan.restore_best or callbacks):  # No score selects an epoch, so a sample is enough.
            val = val[sample_evenly(len(val), max(256, trainer.sampler.step_count * 4))]
        callbacks.call_hook("on_test_begin")
        predictor, batch_size = get_predictor(trainer.model), VALIDATION_BATCH_SIZE if callbacks else len(val)
        for index, start in enumerate(range(0, len(val), batch_size)):
            callbacks.call_hook("on_test_batch_begin", index)
            chunks.append(predictor.predict_chips(val[start : start + batch_size], len(val), embeddings=is_last))
            probabilities = np.concatenate([chunk.probabilities for chunk in chunks])
            metrics = trainer.task.compute_metrics(
                val.labels[: len(probabilities)], probabilities, trainer.plan.label_smoothing
            )
            callbacks.call_hook("on_test_batch_end", index, metrics)
        self.val_predictions = Predictions.concatenate(chunks) if is_last else None
        if metrics["accuracy"] >= self.progress.best_accuracy:  # On a few chips, an early epoch can tie by chance.
            self.progress.best_accuracy, self.progress.best_weights = metrics["accuracy"], trainer.model.get_weights()
        callbacks.call_hook("on_test_end", metrics)
        return {f"val_{name}": value for name, value in metrics.items()}
