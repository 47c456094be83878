"""What a model predicts: one label a chip, or any number of tags."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import ClassVar, Self

import numpy as np
import scipy.special

from satclf.utils import InputError, format_list, normalise_name

type Classes = int | Sequence[str] | Task


@dataclass(frozen=True)
class Task:
    """Classification with one label per chip: its classes, activation, loss, decision rule and metrics.

    Labels and decisions are class indices, of shape (chip_count,).
    """

    classes: tuple[str, ...]
    thresholds: tuple[float, ...] | None = None
    is_multilabel: ClassVar[bool] = False
    activation: ClassVar[str] = "softmax"  # These two are Keras identifiers.
    loss: ClassVar[str] = "categorical_crossentropy"

    @staticmethod
    def create(classes: Classes, multilabel: bool = False) -> Task:
        """Build a task from class names, or from a count, whose names are then "0", "1" and so on."""
        if isinstance(classes, Task):
            return classes
        names = tuple(map(str, range(classes) if isinstance(classes, int | Integral) else classes))
        if isinstance(classes, str) or len(names) < 2 or len(set(names)) < len(names):
            raise InputError(f"classes must be a count of at least 2, or that many distinct names, but is {classes!r}.")
        return TagTask(names, (0.5,) * len(names)) if multilabel else Task(names)

    @staticmethod
    def restore(classes: Sequence[str], thresholds: Sequence[float] | None) -> Task:
        """Return the task of a saved model, which has thresholds only for tags."""
        return TagTask(tuple(classes), tuple(thresholds)) if thresholds else Task(tuple(classes))

    @property
    def has_default_names(self) -> bool:
        return self.classes == Task.create(len(self.classes)).classes

    def find_class(self, name: str) -> int:
        keys = list(map(normalise_name, self.classes))
        if normalise_name(str(name)) not in keys:
            raise InputError(f"The model has no class {name!r}. It has {format_list(self.classes, 60)}.")
        return keys.index(normalise_name(str(name)))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities.argmax(axis=1))

    def format_labels(self, labels: np.ndarray) -> np.ndarray:
        return np.asarray(np.array(self.classes)[labels])

    def get_label_probabilities(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return, per chip, the probability of its label."""
        return np.asarray(probabilities[np.arange(len(labels)), labels])

    def get_confidence(self, probabilities: np.ndarray) -> np.ndarray:
        """Return, per chip, the probability that the decision is correct."""
        return self.get_label_probabilities(self.decide(probabilities), probabilities)

    def measure_ties(self, probabilities: np.ndarray) -> np.ndarray:
        """Return, per chip, a ratio that nears 1 as its decision nears a change."""
        ordered = np.sort(probabilities, axis=1)
        return np.asarray(ordered[:, -2] / ordered[:, -1])

    def apply_temperature(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        """Return the probabilities with their logits divided by `temperature`."""
        return np.asarray(scipy.special.softmax(compute_logits(probabilities) / temperature, axis=1))

    def compute_loss(self, labels: np.ndarray, probabilities: np.ndarray, smoothing: float) -> float:
        losses = -compute_logits(probabilities)
        return float((1 - smoothing) * losses[np.arange(len(labels)), labels].mean() + smoothing * losses.mean())

    def compute_metrics(self, labels: np.ndarray, probabilities: np.ndarray, smoothing: float = 0) -> dict[str, float]:
        """Return the `loss`, with label smoothing, and the `accuracy`, which for tags is over all the decisions."""
        accuracy = float(np.mean(self.decide(probabilities) == labels))
        return {"loss": self.compute_loss(labels, probabilities, smoothing), "accuracy": accuracy}


@dataclass(frozen=True)
class TagTask(Task):
    """Any number of tags per chip, each with its own sigmoid and one of the decision `thresholds`.

    Labels and decisions are 0 and 1, of shape (chip_count, class_count). A decision is correct if every tag is.
    """

    is_multilabel: ClassVar[bool] = True
    activation: ClassVar[str] = "sigmoid"
    loss: ClassVar[str] = "binary_crossentropy"

    def with_thresholds(self, thresholds: np.ndarray) -> Self:
        return replace(self, thresholds=tuple(thresholds.tolist()))

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(probabilities >= np.array(self.thresholds), "int8")

    def format_labels(self, labels: np.ndarray) -> np.ndarray:
        names = np.array(self.classes, object)
        return np.array([", ".join(names[row > 0]) for row in labels], object)

    def get_label_probabilities(self, labels: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.where(labels, probabilities, 1 - probabilities).prod(axis=1))

    def measure_ties(self, probabilities: np.ndarray) -> np.ndarray:
        return np.asarray(np.exp(-abs(compute_logits(probabilities) - np.log(np.array(self.thresholds))).min(axis=1)))

    def apply_temperature(self, probabilities: np.ndarray, temperature: float) -> np.ndarray:
        logits = scipy.special.logit(probabilities.astype(float).clip(1e-38, 1 - 1e-8))
        return np.asarray(scipy.special.expit(logits / temperature))

    def compute_loss(self, labels: np.ndarray, probabilities: np.ndarray, smoothing: float) -> float:
        targets = labels * (1 - smoothing) + smoothing / 2
        probabilities = probabilities.astype(float).clip(1e-12, 1 - 1e-12)
        return float(-(targets * np.log(probabilities) + (1 - targets) * np.log1p(-probabilities)).mean())


def match_labels(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return, per chip, whether two labels, or two rows of tags, are equal."""
    return np.asarray((first == second).all(axis=tuple(range(1, first.ndim))))


def compute_logits(probabilities: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(np.maximum(probabilities, 1e-38), dtype=float))
