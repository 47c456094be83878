"""Temperature scaling, the calibration error, and calibration during training."""

import numpy as np
import pytest
import scipy.special

import satclf
from satclf import Notice, data
from satclf.eval import evaluate, score
from satclf.eval.calibration import fit_temperature
from satclf.inference import facts_of


def test_fit_temperature_recovers_true_temperature():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (20_000, 5))
    labels = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(scipy.special.softmax(logits * 0.4, axis=1), labels) == pytest.approx(0.4, rel=0.03)
    assert score(labels, scipy.special.softmax(logits, axis=1), 5).calibration_error < 0.01


def test_calibration_error_is_weighted_mean_over_bins():
    report = score([1, 1, 1, 0], [0.9, 0.9, 0.7, 0.7], 2)
    assert report.calibration_error == pytest.approx((0.1 + 0.2) / 2)


def test_fit_calibrates_and_report_states_uncertified_target(fit_result, unseen_chips):
    report = evaluate(fit_result.model, unseen_chips)
    assert report.calibration_error < report.uncalibrated.calibration_error
    assert "not certified: of 48 validation chips" in str(report)


def test_fit_without_validation_chips_holds_out_whole_groups_if_possible(colour_chips):
    grouped_chips = data.from_arrays(colour_chips.pixels(), colour_chips.labels, groups=np.arange(96) // 12)
    with pytest.warns(Notice, match="12 training chips are held out"):
        result = satclf.train.fit("ship", grouped_chips, epochs=1, verbose=False)
    assert (result.train_chips, facts_of(result.model).calibration.chips) == (84, 12)
    with pytest.warns(Notice, match="none can be spared"):
        satclf.train.fit(result.model, colour_chips[:6], epochs=1, verbose=False)
    assert set(satclf.predict(result.model, colour_chips)["reason"]) == {"model not calibrated"}
