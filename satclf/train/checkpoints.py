"""The whole state of a run, as bytes."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np

from satclf.train.trainer import Trainer
from satclf.utils import InputError, check_format

FORMAT_VERSION = 1


@dataclass
class Progress:
    """The position of a run. The field names are stored in checkpoints."""

    history: list[dict[str, Any]] = field(default_factory=list)
    step: int = 0  # Within the epoch that follows those of `history`.
    totals: dict[str, float] = field(default_factory=dict)  # The sums over that epoch's steps.
    best_accuracy: float = -1.0
    best_weights: list[np.ndarray] = field(default_factory=list)


def describe_run(trainer: Trainer, settings: Mapping[str, Any]) -> dict[str, str]:
    """Return all that a run must share with a checkpoint to resume from it."""
    # Format 1 hashed the `repr` of TensorFlow's shapes.
    layout = ", ".join(f"(TensorShape({list(weight.shape)}), {weight.trainable})" for weight in trainer.model.weights)
    entries = {
        **vars(trainer.plan),
        **settings,
        "classes": trainer.sampler.chips.classes,
        "model": hashlib.sha256(f"[{layout}]".encode()).hexdigest(),
    }
    entries |= {"training chips": trainer.sampler.compute_digest()}
    return {name: str(value) for name, value in entries.items() if not callable(value)}


def get_initial_digest(model: keras.Model, is_resuming: bool) -> str:
    """Distinguish trained models of one layout. One that an interrupted run changed in place keeps its digest."""
    if not is_resuming or "_satclf_initial_digest" not in vars(model):  # Keras neither tracks nor saves it.
        statistics = b"".join(weight.numpy().tobytes() for weight in model.weights if weight.name == "moving_mean")
        vars(model)["_satclf_initial_digest"] = hashlib.sha256(statistics).hexdigest()
    return str(vars(model)["_satclf_initial_digest"])


def serialise_state(run: Mapping[str, str], trainer: Trainer, progress: Progress) -> bytes:
    """Return a NumPy archive. `run` is the result of `describe_run`."""
    position = {name: value for name, value in vars(progress).items() if name != "best_weights"}
    header = {"format_version": FORMAT_VERSION, "run": run, "progress": position}
    arrays = {f"variable_{index}": variable.numpy() for index, variable in enumerate(trainer.variables)}
    arrays |= {f"best_{index}": weight for index, weight in enumerate(progress.best_weights)}
    np.savez(
        buffer := io.BytesIO(), allow_pickle=False, header=json.dumps(header), **trainer.sampler.get_state(), **arrays
    )
    return buffer.getvalue()


class Checkpoint:
    """The parsed result of `serialise_state`. `source` names it in errors."""

    def __init__(self, content: bytes, source: object) -> None:
        self._source = source
        try:
            self._arrays = dict(np.load(io.BytesIO(content)))
            self._header = json.loads(str(self._arrays["header"]))
        except (OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile) as error:
            raise InputError(f"{source} is damaged. To restart the run, pass overwrite=True (--overwrite).") from error
        check_format(source, self._header["format_version"], FORMAT_VERSION)
        self.run: dict[str, str] = {"segment_count": "1"} | self._header["run"]  # Release 0.1 did not store it.

    def restore_state(self, run: Mapping[str, str], trainer: Trainer) -> Progress:
        if names := [name for name in run if run[name] != self.run.get(name)]:
            differences = ", ".join(
                name if len(run[name]) > 20 else f"{name} (was {self.run.get(name)})" for name in names
            )
            raise InputError(
                f"{self._source} belongs to another run. These differ: {differences}. "
                "To resume, repeat its data and settings. To restart, pass overwrite=True (--overwrite)."
            )
        for index, variable in enumerate(trainer.variables):
            variable.assign(self._arrays[f"variable_{index}"])
        trainer.sampler.set_state(self._arrays)
        best_weights = [array for name, array in self._arrays.items() if name.startswith("best_")]
        return Progress(**self._header["progress"], best_weights=best_weights)
