"""Bootstrap intervals, and paired comparisons."""

import numpy as np
import pytest
from sklearn import metrics

from satclf import InputError, data
from satclf.eval import bootstrap, compare, score

LABELS = np.random.default_rng(0).integers(3, size=600)
PREDICTIONS = np.where(np.arange(600) < 120, (LABELS + 1) % 3, LABELS)  # The accuracy is 0.8.


def test_bootstrap_metrics_of_single_group_match_scikit_learn():
    sample = bootstrap.sample_metrics(LABELS, [PREDICTIONS], np.zeros(600, int))[0].iloc[0]
    expected_macro_metrics = metrics.precision_recall_fscore_support(LABELS, PREDICTIONS, average="macro")[:3]
    assert sample.tolist() == pytest.approx([0.8, *expected_macro_metrics])


def test_accuracy_interval_matches_normal_approximation():
    report = score(LABELS, np.eye(3)[PREDICTIONS], 3)
    margin = 1.96 * np.sqrt(0.8 * 0.2 / 600)
    assert report.intervals.loc["accuracy"].tolist() == pytest.approx([0.8 - margin, 0.8 + margin], abs=0.006)


def test_groups_widen_interval():
    report = score(LABELS, np.eye(3)[PREDICTIONS], 3)
    report.chips = data.from_arrays(np.zeros((600, 1, 1)), LABELS, groups=np.arange(600) // 30)
    assert report.intervals.loc["accuracy", "low"] < 0.7


def test_interval_without_errors_uses_exact_binomial_bound():
    assert score([0, 1] * 5, [0, 1] * 5, 2).intervals.loc["accuracy", "low"] == pytest.approx(0.6915, abs=1e-3)


def test_paired_comparison_detects_difference_despite_overlapping_intervals():
    labels = np.arange(400) % 2
    first, second = (
        score(labels, np.where(np.arange(400) < error_count, 1 - labels, labels), 2) for error_count in (100, 90)
    )
    row = compare(first, second).loc["accuracy"]
    assert row["difference"] == pytest.approx(0.025)
    assert 0 < row["low"] < 0.025 < row["high"]
    assert second.intervals.loc["accuracy", "low"] < first.accuracy


def test_compare_rejects_reports_of_different_chips():
    labels = np.arange(400) % 2
    with pytest.raises(InputError, match="same chips"):
        compare(score(labels, labels, 2), score(1 - labels, labels, 2))


def test_compare_lists_every_named_report_with_paired_intervals():
    third = np.where(np.arange(600) < 60, PREDICTIONS, LABELS)
    reports = {
        name: score(LABELS, np.eye(3)[each], 3) for name, each in zip("abc", (PREDICTIONS, LABELS, third), strict=True)
    }
    table = compare(**reports)
    assert table["accuracy"].to_dict() == pytest.approx({"a": 0.8, "b": 1, "c": 0.9})
    half_width = 1.96 * np.sqrt(0.1 * 0.9 / 600)  # Only the 60 chips that differ add variance.
    actual = table.loc["c", ["accuracy_low", "accuracy_difference", "accuracy_high"]]
    np.testing.assert_allclose(actual, [0.1 - half_width, 0.1, 0.1 + half_width], atol=0.005)
    assert table.equals(compare(reports))
    assert compare(*reports.values()).index.tolist() == ["model 1", "model 2", "model 3"]
