"""Per-class thresholds and area estimates, on simulated outputs whose true classes are known."""

import numpy as np
import pytest
import scipy.special

from satclf.eval.prior_correction import PriorCorrection
from satclf.eval.thresholds import find_class_thresholds, find_review_threshold
from satclf.scene import areas
from satclf.spec import Calibration, ChipSpec, ModelSpec
from satclf.tasks import Task

TRAIN_COUNTS = np.array([900, 900, 70, 70, 70])
OFFSETS = np.log(TRAIN_COUNTS.max() / TRAIN_COUNTS)


def simulate_outputs(counts, seed):
    """Return a balanced classifier's probabilities for unit Gaussians around 3 × each axis, and the labels."""
    labels = np.repeat(range(len(counts)), counts)
    points = 3 * np.eye(len(counts))[labels] + np.random.default_rng(seed).normal(size=(len(labels), len(counts)))
    return scipy.special.softmax(3 * points, axis=1), labels


@pytest.fixture(scope="module")
def correction():
    return PriorCorrection.fit(*simulate_outputs(TRAIN_COUNTS, 0), OFFSETS, TRAIN_COUNTS)


def estimate_areas(probabilities, km2, correction=None):
    calibration = correction and Calibration(
        *(1, 0.95, 0.5, True, 2010, [], [], 1),
        likelihood_scale=correction.scale,
        likelihood_offsets=(correction.biases - np.log(correction.prior)).tolist(),
    )
    estimator = areas.AreaEstimator(ModelSpec(ChipSpec((8, 8), ("a",)), Task.create(5), (), calibration))
    for rows in np.array_split(np.arange(len(km2)), 20):
        estimator.add_cells(probabilities[rows].argmax(axis=1), probabilities[rows], np.ones(len(rows)), km2[rows])
    return estimator.estimate_areas()


def test_correction_recovers_true_posterior(correction):
    probabilities = simulate_outputs(TRAIN_COUNTS, 1)[0]
    expected = probabilities * TRAIN_COUNTS / (probabilities @ TRAIN_COUNTS)[:, None]
    assert abs(correction.apply(probabilities) - expected).mean() < 0.002


def test_class_thresholds_hold_for_rare_classes_where_pooled_threshold_fails(correction):
    val_probabilities, val_labels = simulate_outputs(TRAIN_COUNTS, 0)
    pooled = find_review_threshold(val_probabilities.max(axis=1), val_probabilities.argmax(axis=1) == val_labels, 0.95)
    per_class = find_class_thresholds(val_probabilities, val_labels, correction, 0.95)
    probabilities, labels = simulate_outputs(TRAIN_COUNTS * 20, 1)
    confidence, predictions = probabilities.max(axis=1), probabilities.argmax(axis=1)

    def compute_min_precision(is_accepted):
        return min((labels[is_accepted & (predictions == label)] == label).mean() for label in range(5))

    assert compute_min_precision(confidence >= pooled[0]) < 0.85
    assert compute_min_precision(confidence >= per_class[predictions]) > 0.94
    assert np.mean(confidence >= per_class[predictions]) > 0.8


def test_class_with_confident_errors_always_needs_review():
    probabilities, labels = np.tile([[0.999, 0.001], [0.001, 0.999]], (200, 1)), np.tile([0, 1, 0, 0], 100)
    correction = PriorCorrection(1.0, np.zeros(2), np.full(2, 0.5))
    first, second = find_class_thresholds(probabilities, labels, correction, 0.95)
    assert first <= 0.999 < second


@pytest.mark.parametrize("counts", [TRAIN_COUNTS * 20, [20_000, 2000, 8000, 400, 3000]])
@pytest.mark.parametrize("max_sample_values", [areas.MAX_SAMPLE_VALUES, 2**16])
def test_areas_are_nearer_to_truth_than_cell_counts(correction, counts, max_sample_values, monkeypatch):
    monkeypatch.setattr(areas, "MAX_SAMPLE_VALUES", max_sample_values)
    probabilities, labels = simulate_outputs(counts, 2)
    km2 = 1 + (labels == 1)
    table, counted = estimate_areas(probabilities, km2, correction), estimate_areas(probabilities, km2)
    np.testing.assert_array_equal(table["cells"], np.bincount(probabilities.argmax(axis=1)))
    np.testing.assert_allclose(counted["km2"], np.bincount(probabilities.argmax(axis=1), km2))
    estimated_error, counted_error = (
        abs(each["km2"] / np.bincount(labels, km2) - 1).mean() for each in (table, counted)
    )
    assert estimated_error < 0.05 < counted_error / 2
    assert (table["share"].sum(), table["km2"].sum()) == pytest.approx((1, km2.sum()))
