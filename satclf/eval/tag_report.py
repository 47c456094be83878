"""`TagReport`: the metrics of chips that have several tags."""

import itertools
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse
import sklearn.metrics

from satclf.eval import bootstrap
from satclf.eval.report import Report

METRIC_NAMES = ("mean_average_precision", "micro_f1", *bootstrap.METRIC_NAMES[::-1])
BOOTSTRAP_VALUES, MIN_SAMPLE_COUNT = 2 * 10**8, 200  # A large set gets fewer samples, down to the minimum.
SAMPLES_PER_BATCH = 100


class TagReport(Report):
    """A `Report` whose `labels` and `predictions` are 0 and 1, of shape (chip_count, class_count).

    `accuracy` is the fraction of the chips with every tag correct. Macro metrics are means over the tags that occur
    among the labels or the predictions, and the mean average precision is over those among the labels.
    """

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """`precision`, `recall`, `f1`, `support` and `average_precision`, by tag."""
        precision, recall, f1, support = sklearn.metrics.precision_recall_fscore_support(
            self.labels, self.predictions, average=None, zero_division=0
        )
        columns = {"precision": precision, "recall": recall, "f1": f1, "support": support.astype(int)}
        columns["average_precision"] = self._compute_average_precisions(np.ones((self.n, 1)))[0]
        return pd.DataFrame(columns, pd.Index(self.classes, name="class"))

    @property
    def mean_average_precision(self) -> float:
        return float(self.per_class["average_precision"].sum() / max(self.labels.any(axis=0).sum(), 1))

    @property
    def micro_f1(self) -> float:
        return float(sklearn.metrics.f1_score(self.labels, self.predictions, average="micro", zero_division=0))

    def _compute_macro_average(self, metric_name: str) -> float:
        return float(self.per_class[metric_name].sum() / max((self.labels | self.predictions).any(axis=0).sum(), 1))

    @property
    def headline(self) -> dict[str, float]:
        return {name: getattr(self, name) for name in METRIC_NAMES}

    @cached_property
    def confusion(self) -> pd.DataFrame:
        """The count of chips that have each true tag, by row, and each predicted tag, by column."""
        counts = (self.labels.T.astype(float) @ self.predictions).astype(int)
        return pd.DataFrame(counts, pd.Index(self.classes, name="true"), pd.Index(self.classes, name="predicted"))

    @property
    def confusion_normalised(self) -> pd.DataFrame:
        """`confusion`, divided by each true tag's support, so that the diagonal is the recall."""
        return self.confusion.div(self.labels.sum(axis=0).clip(1), axis=0)

    @cached_property
    def intervals(self) -> pd.DataFrame:
        return bootstrap.compute_intervals(bootstrap.remove_macro_bias(self.sample_metrics(), self.headline))

    @cached_property
    def automatic(self) -> pd.DataFrame:
        labels, predictions = self.labels[~self.review], self.predictions[~self.review]
        share = pd.Series(labels.sum(axis=0)) / self.labels.sum(axis=0)
        precision = pd.Series((labels & predictions).sum(axis=0)) / predictions.sum(axis=0)
        return pd.DataFrame({"share": share, "precision": precision}).set_axis(self.per_class.index)

    def sample_metrics(self) -> pd.DataFrame:
        """Return the headline metrics of bootstrap samples. Reports of the same chips draw the same samples."""
        rng, group_ids = np.random.default_rng(0), np.arange(self.n) if self.groups is None else self.groups
        group_count = group_ids.max() + 1
        sample_count = np.clip(BOOTSTRAP_VALUES // self.labels.size, MIN_SAMPLE_COUNT, bootstrap.SAMPLE_COUNT)
        tables = []
        for samples in itertools.batched(range(sample_count), SAMPLES_PER_BATCH, strict=False):
            counts = [np.bincount(rng.integers(group_count, size=group_count), minlength=group_count) for _ in samples]
            tables.append(self._compute_weighted_metrics(np.stack(counts, 1, dtype="float32")[group_ids]))
        return pd.concat(tables, ignore_index=True)

    def _compute_weighted_metrics(self, weights: np.ndarray) -> pd.DataFrame:
        """Return a row of `METRIC_NAMES` for each column of `weights`, of shape (chip_count, sample_count)."""
        correct, support, predicted = (
            (outcomes.T @ weights).T.astype(float)
            for outcomes in (self.labels & self.predictions, self.labels, self.predictions)
        )
        return bootstrap.compute_macro_metrics(correct, support, predicted).assign(
            mean_average_precision=self._compute_average_precisions(weights).sum(axis=1)
            / (support > 0).sum(axis=1).clip(1),
            micro_f1=2 * correct.sum(axis=1) / (support + predicted).sum(axis=1).clip(1),
            accuracy=self.is_correct @ weights / weights.sum(axis=0, dtype=float),
        )[list(METRIC_NAMES)]

    def _compute_average_precisions(self, weights: np.ndarray) -> np.ndarray:
        """Return an array of shape (sample_count, class_count), for `weights` of shape (chip_count, sample_count)."""
        columns = []
        for chip_bins, positive_bins in self._threshold_bins:
            hits = positive_bins @ weights
            precisions = hits.cumsum(axis=0) / (chip_bins @ weights).cumsum(axis=0).clip(1)
            columns.append((hits * precisions).sum(axis=0, dtype=float) / hits.sum(axis=0).clip(1))
        return np.transpose(columns)

    @cached_property
    def _threshold_bins(self) -> list[tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]]:
        return list(map(_bin_by_threshold, self.labels.T, self.probabilities.T, strict=True))

    def _format_matrix(self) -> list[str]:
        return []


def _bin_by_threshold(labels: np.ndarray, scores: np.ndarray) -> tuple[scipy.sparse.csr_array, scipy.sparse.csr_array]:
    """Return indicator matrices of shape (threshold_count, chip_count): of all chips, and of those with the tag.

    The thresholds are the distinct scores of the chips with the tag, in descending order, since only those add to the
    average precision. A chip is in the row of the highest threshold that it reaches, if any.
    """
    negated_thresholds = np.unique(-scores[labels > 0])
    rows, shape = np.searchsorted(negated_thresholds, -scores), (len(negated_thresholds), len(scores))
    chip_bins, positive_bins = (
        scipy.sparse.csr_array((np.ones(len(indices), "float32"), (rows[indices], indices)), shape)
        for indices in map(np.flatnonzero, (rows < shape[0], labels))
    )
    return chip_bins, positive_bins
