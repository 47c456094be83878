"""The stratified estimators of accuracy and area, of Olofsson et al. (2014), extended to clusters of pixels.

The strata are the map's classes. Variances come from deleting one sampling unit at a time. For points that equals the
paper's equations 5 to 7 and 10; for a polygon it deletes all the pixels together.
"""

import numpy as np
import pandas as pd
import scipy.special

type Interval = tuple[float, float]

NORMAL_QUANTILE = 1.96
MIN_UNIT_COUNT = 2  # Of a stratum whose variance can be estimated.


class StratifiedEstimator:
    """Estimates fractions of the map's area.

    A stratum with fewer than `MIN_UNIT_COUNT` units could hold any classes, so intervals include its extremes.

    Args:
        overlaps: A row for each `unit` and `map_class` under it, with its `reference_class`, `weight` and `is_polygon`.
        mapped_fractions: Each stratum's fraction of the map, of shape (class_count,).

    Attributes:
        counts: The number of units, by map class and reference class.
        confusion: The fraction of the area, likewise. The row of a stratum that has area but no unit is NaN.
    """

    def __init__(self, overlaps: pd.DataFrame, mapped_fractions: np.ndarray) -> None:
        self._units, class_count = pd.factorize(overlaps["unit"])[0], len(mapped_fractions)
        self._strata, self._labels = overlaps["map_class"].to_numpy(), overlaps["reference_class"].to_numpy()
        weights, self._mapped_fractions = overlaps["weight"].to_numpy(), mapped_fractions
        self._weights = weights / np.bincount(self._strata, weights)[self._strata]  # They sum to 1 in each stratum.
        self.counts, self.confusion = np.zeros((class_count, class_count), int), np.zeros((class_count, class_count))
        np.add.at(self.counts, (self._strata, self._labels), 1)
        np.add.at(self.confusion, (self._strata, self._labels), self._weights * mapped_fractions[self._strata])
        self._unit_counts = self.counts.sum(axis=1)
        self._is_unsampled = (self._unit_counts == 0) & (mapped_fractions > 0)
        self.confusion[self._is_unsampled] = np.nan
        self._known_fractions = mapped_fractions * (self._unit_counts >= MIN_UNIT_COUNT)
        self._unknown_fractions = mapped_fractions - self._known_fractions
        factors = np.sqrt(1 - 1 / self._unit_counts[self._strata]) * self._weights
        self._deletion_factors = factors / np.maximum(1 - self._weights, np.finfo(float).eps)
        self._quantile = NORMAL_QUANTILE
        if overlaps["is_polygon"].any():  # Polygons are often too few for the normal approximation.
            self._quantile = scipy.special.stdtrit(max(1, self._units.max()), 0.975)

    def estimate_accuracy(self) -> tuple[float, float, float]:
        """Return the overall accuracy of the sampled strata, and the bounds of the whole map's."""
        accuracy = np.nansum(np.diag(self.confusion)) / np.nansum(self.confusion)
        return float(accuracy), *self._bound_fraction(self._strata == self._labels)

    def estimate_area(self, index: int) -> tuple[float, float, float]:
        """Return the class's fraction of the ground, and its bounds. An unsampled stratum keeps its mapped class."""
        fraction = np.nansum(self.confusion[:, index]) + self._mapped_fractions[index] * self._is_unsampled[index]
        return fraction, *self._bound_fraction(self._labels == index)

    def estimate_users_accuracy(self, index: int) -> tuple[float, float, float]:
        if not self._unit_counts[index]:
            return np.nan, np.nan, np.nan
        accuracy, margin = self._estimate_total(self._labels == index, np.arange(len(self.counts)) == index)
        low, high = (0, 1) if self._unknown_fractions[index] else _clip_interval(accuracy, margin, 1)
        return min(accuracy, 1), low, high

    def estimate_producers_accuracy(self, index: int) -> tuple[float, float, float]:
        if self._is_unsampled[index] or not (fraction := np.nansum(self.confusion[:, index])):
            return np.nan, np.nan, np.nan
        accuracy, is_reference = self.confusion[index, index] / fraction, self._labels == index
        known_fraction, _ = self._estimate_total(is_reference, self._known_fractions)
        if self._unknown_fractions[index] or not known_fraction:
            return accuracy, 0, float(self._mapped_fractions[index] > 0)
        known_accuracy = self.confusion[index, index] / known_fraction
        _, margin = self._estimate_total(
            is_reference * ((self._strata == index) - known_accuracy), self._known_fractions
        )
        low, high = _clip_interval(known_accuracy, margin / known_fraction, 1)
        return accuracy, low * known_fraction / (known_fraction + self._unknown_fractions.sum()), high

    def _bound_fraction(self, is_member: np.ndarray) -> Interval:
        low, high = _clip_interval(*self._estimate_total(is_member, self._known_fractions), self._known_fractions.sum())
        return low, float(high + self._unknown_fractions.sum())

    def _estimate_total(self, values: np.ndarray, stratum_weights: np.ndarray) -> tuple[float, float]:
        """Return the weighted sum of the strata's means of `values`, and the half-width of its 95% interval."""
        means = np.bincount(self._strata, self._weights * values, len(stratum_weights))
        deviations = stratum_weights[self._strata] * self._deletion_factors * (values - means[self._strata])
        standard_error = np.linalg.norm(np.bincount(self._units, deviations))
        return float(means @ stratum_weights), float(self._quantile * standard_error)


def _clip_interval(centre: float, margin: float, maximum: float) -> Interval:
    low, high = np.clip([centre - margin, centre + margin], 0, maximum).tolist()
    return low, high
