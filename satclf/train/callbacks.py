"""Keras's callback protocol, around satclf's own training loop."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras.callbacks import Callback, CallbackList, LambdaCallback

from satclf.train.trainer import Trainer


class CallbackRunner:
    """Calls hooks with the user's model up to date, and trains on with any change that they make to its weights."""

    def __init__(self, callbacks: Sequence[Callback], trainer: Trainer, verbose: bool) -> None:
        self._callbacks, self._trainer = keras.tree.flatten(callbacks), trainer
        self.epoch_logs: dict[str, Any] = {}
        self.has_progress_bar = any(isinstance(callback, keras.callbacks.ProgbarLogger) for callback in self._callbacks)
        # It runs last, so it records what the other callbacks add to the logs.
        recorder = LambdaCallback(on_epoch_end=lambda _, logs: self.epoch_logs.update(logs))
        parameters = {"verbose": int(verbose), "epochs": trainer.plan.epochs, "steps": trainer.sampler.step_count}
        self._list = CallbackList([*self._callbacks, recorder], model=trainer.model, **parameters)
        for callback in self._callbacks:
            # Keras would infer the direction from the model's compiled metrics, and it has none.
            if getattr(callback, "mode", None) == "auto" and str(getattr(callback, "monitor", "")).endswith("accuracy"):
                callback.mode = "max"

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def call_hook(self, name: str, *arguments: Any) -> None:
        if self:
            with self._trainer.expose_weights():
                getattr(self._list, name)(*arguments)

    def end_epoch(self, epoch: int, logs: dict[str, float]) -> dict[str, Any]:
        """Return `logs` with what the callbacks added, as values that JSON can store."""
        self.epoch_logs = dict(logs)
        self.call_hook("on_epoch_end", epoch, logs)
        arrays = {name: np.asarray(value) for name, value in self.epoch_logs.items()}
        return {name: str(array) if array.dtype == object else array.tolist() for name, array in arrays.items()}

    @contextmanager
    def attach_optimiser(self) -> Iterator[None]:
        """Lend the optimiser to the model, for callbacks that read, set or save it."""
        model = self._trainer.model
        attributes, model.stop_training = dict(vars(model)), False
        if self:
            model.optimizer = self._trainer.optimiser
        try:
            yield
        finally:
            model._initial_epoch = None
            if self and "optimizer" in attributes:
                model.optimizer = attributes["optimizer"]
            elif self:
                del model.optimizer  # The .h5 writer fails on `optimizer = None`.
