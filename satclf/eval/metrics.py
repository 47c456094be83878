"""The metrics of a set of predictions."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import sklearn.metrics

from satclf.data import Chips
from satclf.data.splits import get_group_ids
from satclf.eval import bootstrap
from satclf.inference import Model, Predictions
from satclf.spec import Calibration
from satclf.tasks import Task, match_labels
from satclf.utils import InputError, format_list
from satclf.utils.class_summaries import MAX_CLASS_COUNT, SUMMARY_ROW_COUNT, list_top_confusions

CONFIDENCE_BIN_COUNT = 15
MAX_PRINTED_MATRIX_SIZE = 30  # A larger matrix wraps in a terminal.


@dataclass(repr=False, eq=False)
class Metrics:
    """The base class of `Report`, which documents its attributes."""

    labels: np.ndarray
    probabilities: np.ndarray
    classes: list[str]
    history: pd.DataFrame | None = None
    notes: list[str] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)
    robustness: pd.DataFrame | None = None
    training: dict[str, str] = field(default_factory=dict)
    model: Model | None = None
    chips: Chips | None = None
    answers: Predictions | None = None
    calibration: Calibration | None = None
    tag_thresholds: tuple[float, ...] | None = None

    @cached_property
    def task(self) -> Task:
        return Task.restore(self.classes, self.tag_thresholds)

    @property
    def n(self) -> int:
        return len(self.labels)

    @cached_property
    def predictions(self) -> np.ndarray:
        return self.task.decide(self.probabilities)

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """Chip counts, with the true class by row and the predicted class by column."""
        counts = sklearn.metrics.confusion_matrix(self.labels, self.predictions, labels=range(len(self.classes)))
        return pd.DataFrame(counts, pd.Index(self.classes, name="true"), pd.Index(self.classes, name="predicted"))

    @property
    def confusion_normalised(self) -> pd.DataFrame:
        """`confusion`, with each row divided by its sum."""
        return self.confusion.div(self.confusion.sum(axis=1).clip(lower=1), axis=0)

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """`precision`, `recall`, `f1` and `support`, by class name."""
        precision, recall, f1, support = sklearn.metrics.precision_recall_fscore_support(
            self.labels, self.predictions, labels=range(len(self.classes)), average=None, zero_division=0
        )
        columns = {"precision": precision, "recall": recall, "f1": f1, "support": support.astype(int)}
        return pd.DataFrame(columns, pd.Index(self.classes, name="class"))

    @cached_property
    def listed_classes(self) -> pd.DataFrame:
        """The rows of `per_class` that a summary shows: all of them, or of many classes, those of lowest F1."""
        if len(self.classes) <= MAX_CLASS_COUNT:
            return self.per_class
        return self.per_class[self.per_class["support"] > 0].nsmallest(SUMMARY_ROW_COUNT, "f1")

    @property
    def accuracy(self) -> float:
        return float(self.is_correct.mean())

    @property
    def macro_precision(self) -> float:
        return self._compute_macro_average("precision")

    @property
    def macro_recall(self) -> float:
        return self._compute_macro_average("recall")

    @property
    def macro_f1(self) -> float:
        return self._compute_macro_average("f1")

    def _compute_macro_average(self, metric_name: str) -> float:
        return float(self.per_class[metric_name].iloc[np.union1d(self.labels, self.predictions)].mean())

    @property
    def headline(self) -> dict[str, float]:
        """The summary metrics by name: accuracy, and macro precision, recall and F1."""
        return {name: getattr(self, name) for name in bootstrap.METRIC_NAMES}

    @cached_property
    def groups(self) -> np.ndarray | None:
        """Each chip's group index, or None if there are under two groups. An ungrouped chip gets a unique index."""
        if not self.chips or (group_ids := get_group_ids(self.chips)).max() < 1:
            return None
        return np.asarray(pd.factorize(np.where(group_ids >= 0, group_ids, -1 - np.arange(self.n)))[0])

    @cached_property
    def intervals(self) -> pd.DataFrame:
        """The `low` and `high` bounds of each summary metric's 95% bootstrap interval, resampling any `groups`."""
        samples = bootstrap.sample_metrics(self.labels, [self.predictions], self.groups)[0]
        bounds = bootstrap.compute_intervals(bootstrap.remove_macro_bias(samples, self.headline))
        # With no errors every sample scores 1, so `low` is capped at the exact binomial bound for zero errors.
        return bounds.assign(low=bounds["low"].clip(upper=0.025 ** (1 / self.n)))

    @property
    def is_correct(self) -> np.ndarray:
        return match_labels(self.predictions, self.labels)

    @property
    def confidence(self) -> np.ndarray:
        return self.task.get_confidence(self.probabilities)

    @property
    def reliability(self) -> pd.DataFrame:
        """The mean `confidence`, the `accuracy` and the count of `chips`, in 15 equal-width confidence bins."""
        bin_indices = np.ceil(self.confidence * CONFIDENCE_BIN_COUNT)
        bins = pd.DataFrame({"confidence": self.confidence, "accuracy": self.is_correct}).groupby(bin_indices)
        return bins.mean().assign(chips=bins.size()).reset_index(drop=True)

    @property
    def calibration_error(self) -> float:
        """The expected calibration error (ECE): the mean absolute difference between confidence and accuracy."""
        bins = self.reliability
        return float(np.average(abs(bins["confidence"] - bins["accuracy"]), weights=bins["chips"]))

    @cached_property
    def uncalibrated(self) -> Self | None:
        """The same predictions without temperature scaling, or None if the model is not calibrated."""
        if self.calibration is None:
            return None
        probabilities = self.task.apply_temperature(self.probabilities, 1 / self.calibration.temperature)
        thresholds = self.tag_thresholds and tuple(
            self.task.apply_temperature(np.array(self.tag_thresholds), 1 / self.calibration.temperature)
        )
        return type(self)(self.labels, probabilities, self.classes, tag_thresholds=thresholds)

    @cached_property
    def review(self) -> np.ndarray:
        """A mask of the chips that need review. Without a calibration, all of them do."""
        if not self.answers:
            return np.ones(self.n, bool)
        return np.asarray(self.answers.get_review_reasons(self.task, self.calibration) != "")

    @property
    def automatic_share(self) -> float:
        return float(np.mean(~self.review))

    @property
    def automatic_precision(self) -> float:
        return float(pd.Series(self.is_correct[~self.review], dtype=float).mean())

    @cached_property
    def automatic(self) -> pd.DataFrame:
        """By class: the fraction of its chips that need no review (`share`), and its `precision` without review."""
        is_automatic = pd.Series(~self.review)
        precision = pd.Series(self.is_correct)[is_automatic].groupby(self.predictions[is_automatic]).mean()
        table = pd.DataFrame({"share": is_automatic.groupby(self.labels).mean(), "precision": precision})
        return table.reindex(range(len(self.classes))).set_axis(self.per_class.index)

    def slices(self, by: str = "brightness") -> pd.DataFrame:
        """Return `accuracy` and `n` by brightness or a column of `chips.table`. Over 12 numbers become quintiles."""
        if not self.chips or not self.answers:
            raise InputError("Slices require report.chips. Create the report with satclf.eval.evaluate.")
        table = pd.DataFrame({"brightness": self.answers.band_means.mean(axis=1, dtype=float), **self.chips.table})
        if by not in table:
            raise InputError(f"by must be one of the columns {format_list(table, 30)}, but is {by!r}.")
        keys, numbers = table[by], pd.to_numeric(table[by], errors="coerce")
        if by not in ("id", "label", "group") and numbers.count() == keys.count() and numbers.nunique() > 12:
            quintiles = numbers.groupby(pd.qcut(numbers, 5, labels=False, duplicates="drop"))
            bounds = zip(quintiles.transform("min"), quintiles.transform("max"), strict=True)
            keys = pd.Series([f"{low:.5g} to {high:.5g}" for low, high in bounds]).where(numbers.notna())
            order = numbers.argsort(kind="stable")
        else:
            order = keys.astype(str).argsort(kind="stable")
        sorted_keys = keys.astype(object).fillna("(none)").rename(by).iloc[order]
        return pd.Series(self.is_correct).iloc[order].groupby(sorted_keys, sort=False).agg(accuracy="mean", n="size")

    @property
    def trust(self) -> list[str]:
        """Sentences that summarise the review threshold and the calibration error."""
        if not self.calibration or not self.uncalibrated:
            return ["The model is not calibrated, so every prediction needs review."] if self.answers else []
        target, val_count = f"{self.calibration.precision:.1%}".replace(".0", ""), f"{self.calibration.chips:,}"
        precision_clause = f", and {self.automatic_precision:.1%} of those are correct" if self.automatic_share else ""
        status = f"certified on {val_count} validation chips"
        if not self.calibration.certified:
            status = f"not certified: of {val_count} validation chips, too few are correct with high confidence"
        return [
            f"{self.automatic_share:.1%} of the chips need no review{precision_clause}. "
            f"The target precision of {target} is {status}.",
            f"The expected calibration error is {self.calibration_error:.3f}; "
            f"before calibration it was {self.uncalibrated.calibration_error:.3f}.",
        ]

    def __repr__(self) -> str:
        metrics = ", ".join(f"{name.replace('_', ' ')} {value:.2%}" for name, value in self.headline.items())
        return f"{self.n:,} chips: {metrics.replace('f1', 'F1')}"

    def __str__(self) -> str:
        per_class = self.listed_classes.rename_axis(None).to_string(float_format="{:.1%}".format)
        if len(self.listed_classes) < len(self.classes):
            counts = f"{len(self.listed_classes)} of the {len(self.classes):,}"
            per_class = f"Lowest F1, {counts} classes. A .html, .json or .csv report has them all.\n{per_class}"
        summary = "\n".join([*self.notes, *self.trust, *self.alerts, repr(self)])
        return "\n\n".join([per_class, *self._format_matrix(), summary])

    def _format_matrix(self) -> list[str]:
        if len(self.classes) > MAX_PRINTED_MATRIX_SIZE:
            table = list_top_confusions(self.confusion).iloc[:, :3].set_axis(["true", "predicted", "chips"], axis=1)
            return [f"The most frequent confusions:\n{table.to_string(index=False)}"] if len(table) else []
        confusion = self.confusion.set_axis(range(len(self.classes)), axis=1).rename_axis(index=None)
        confusion.index = [f"{index} {name}" for index, name in enumerate(self.classes)]
        return [f"True class by row, predicted class by column:\n{confusion.to_string()}"]
