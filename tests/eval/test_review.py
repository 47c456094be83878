"""The review threshold, and the chips that are marked for review."""

import numpy as np
import pytest
from helpers import make_noise
from scipy.stats import binomtest

import satclf
from satclf.eval import evaluate
from satclf.eval.thresholds import find_review_threshold
from satclf.inference import facts_of


def test_review_threshold_meets_target_precision():
    rng, meets_target = np.random.default_rng(0), []
    for _ in range(100):
        confidence = rng.uniform(0.7, 1, 1000) ** 0.3
        threshold, is_certified = find_review_threshold(confidence, rng.random(1000) < confidence, 0.95)
        if is_certified:
            meets_target.append(confidence[confidence >= threshold].mean() >= 0.95)
    assert len(meets_target) > 70
    assert np.mean(meets_target) >= 0.95


def test_review_threshold_is_uncertified_below_min_sample_count():
    min_count = next(count for count in range(1, 99) if binomtest(count, count, 0.95, "greater").pvalue < 0.01)
    assert find_review_threshold(np.full(min_count, 0.8), np.ones(min_count, bool), 0.95) == (0.8, True)
    assert find_review_threshold(np.full(min_count - 1, 0.8), np.ones(min_count - 1, bool), 0.95) == (0.95, False)


def test_review_threshold_exceeds_one_if_target_is_unreachable():
    assert find_review_threshold(np.full(500, 0.99), np.arange(500) % 2 == 0, 0.95)[0] > 1


def test_report_review_metrics_match_predict(fit_result, unseen_chips):
    report = evaluate(fit_result.model, unseen_chips)
    table = satclf.predict(fit_result.model, unseen_chips).assign(true_label=unseen_chips.table["label"])
    np.testing.assert_allclose(report.automatic["share"], 1 - table.groupby("true_label")["review"].mean())
    automatic_rows = table[~table["review"]]
    assert report.automatic_precision == (automatic_rows["label"] == automatic_rows["true_label"]).mean() > 0.9


@pytest.mark.parametrize("extension", ["keras", "h5"])
def test_saved_model_marks_blank_and_out_of_distribution_chips(fit_result, unseen_chips, tmp_path, extension):
    fit_result.model.save(tmp_path / f"a.{extension}")
    loaded_model = satclf.load(tmp_path / f"a.{extension}")
    assert facts_of(loaded_model) == facts_of(fit_result.model)
    blank_pixels = np.ones((3, 24, 24, 3)) * np.reshape([0, 255, np.nan], (3, 1, 1, 1))
    pixels = np.concatenate([blank_pixels, make_noise((5, 24, 24, 3)), unseen_chips.pixels()])
    table = satclf.predict(loaded_model, pixels)
    assert table.equals(satclf.predict(fit_result.model, pixels))
    assert table["reason"][:8].tolist() == ["blank"] * 3 + ["unlike the training data"] * 5
    assert table["review"][8:].mean() < 0.6
    assert table["review"].equals(table["reason"] != "")
