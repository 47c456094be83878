"""The area of each class on the ground, estimated from a map's cells."""

import numpy as np
import pandas as pd
import scipy.special

from satclf.spec import ModelSpec

MAX_SAMPLE_VALUES, MIN_CLASS_SAMPLE_COUNT = 2**20, 16
# The cells' own shares weigh as this many validation chips, since errors of calibration can mislead the estimate.
COUNT_WEIGHT = 20
MAX_ITERATIONS, TOLERANCE = 500, 1e-7


class AreaEstimator:
    """Accumulates cells in bounded memory: exact totals, and a uniform sample, of each predicted class."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._class_count, self._rng = spec, len(spec.classes), np.random.default_rng(0)
        self._totals, self._scene_totals = np.zeros((3, self._class_count)), np.zeros(3)  # Cells, pixels and km².
        self._class_capacity = max(MIN_CLASS_SAMPLE_COUNT, MAX_SAMPLE_VALUES // self._class_count**2)
        self._chunks: list[tuple[np.ndarray, ...]] = []
        self._added_count = 0

    @property
    def cell_count(self) -> int:
        return int(self._scene_totals[0])

    def add_cells(
        self, labels: np.ndarray, probabilities: np.ndarray, pixel_counts: np.ndarray | None, km2: np.ndarray
    ) -> None:
        """Add cells of `pixel_counts` pixels, or of one each."""
        sizes = None, pixel_counts, km2
        self._scene_totals += [len(labels) if weights is None else weights.sum() for weights in sizes]
        if self._spec.task.is_multilabel:
            self._totals += np.array([labels.sum(axis=0) if weights is None else weights @ labels for weights in sizes])
            return
        self._totals += np.array([np.bincount(labels, weights, self._class_count) for weights in sizes])
        if pixel_counts is None or not (self._spec.calibration and self._spec.calibration.likelihood_offsets):
            return
        self._chunks.append(
            (self._rng.random(len(labels)), labels, probabilities, np.column_stack([pixel_counts, km2]))
        )
        self._added_count += len(labels)
        if self._added_count > self._class_capacity * self._class_count:
            self._chunks, self._added_count = [self._reduce_sample()], 0

    def estimate_areas(self) -> pd.DataFrame:
        """Return `Map.areas`. Without the model's likelihood parameters, the cells' own areas are summed."""
        cell_counts, *size_totals = self._totals
        has_km2 = bool(np.isfinite(size_totals[1]).all())
        sizes, scene_size, calibration = size_totals[has_km2], self._scene_totals[1 + has_km2], self._spec.calibration
        shares = sizes / (scene_size or 1)
        if calibration and calibration.likelihood_offsets and any(len(chunk[0]) for chunk in self._chunks):
            _, labels, probabilities, cell_sizes = self._reduce_sample()
            weights = cell_sizes[:, int(has_km2)]
            weights = weights * shares[labels] / np.bincount(labels, weights)[labels]
            prior_weight = COUNT_WEIGHT / calibration.chips
            log_likelihoods = calibration.likelihood_scale * np.log(np.maximum(probabilities, 1e-38), dtype=float)
            shares = estimate_shares(log_likelihoods + calibration.likelihood_offsets, weights, shares, prior_weight)
        columns = {
            "cells": cell_counts.astype(int),
            "share": shares,
            "km2": shares * scene_size if has_km2 else np.nan,
        }
        return pd.DataFrame(columns, pd.Index(self._spec.classes, name="class"))

    def _reduce_sample(self) -> tuple[np.ndarray, ...]:
        """Return the cells of lowest random key in each predicted class."""
        keys, labels, *others = map(np.concatenate, zip(*self._chunks, strict=True))
        order = np.lexsort((keys, labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        return tuple(array[order[ranks < self._class_capacity]] for array in (keys, labels, *others))


def estimate_shares(
    log_likelihoods: np.ndarray, weights: np.ndarray, prior: np.ndarray, prior_weight: float
) -> np.ndarray:
    """Return the most probable class shares, by expectation maximisation. `weights` and `prior` each sum to 1."""
    likelihoods = scipy.special.softmax(log_likelihoods, axis=1)
    shares = np.full(likelihoods.shape[1], 1 / likelihoods.shape[1])
    for _ in range(MAX_ITERATIONS):
        expected = shares * ((weights / (likelihoods @ shares)) @ likelihoods)
        previous, shares = shares, (expected + prior_weight * prior) / (1 + prior_weight)
        if abs(shares - previous).max() < TOLERANCE:
            break
    return shares
