"""Whether a set of chips has drifted from the training data."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import scipy.special

from satclf.inference.predictor import Predictions
from satclf.spec import ModelSpec
from satclf.utils import InputError, emit_notice, format_list

NOVEL_FRACTION = 0.05  # Of the validation chips, whose novelty is above 1.
MIN_DRIFT_CHIPS = 10
MIN_SHIFT = 0.5  # In standard deviations. With many chips, a harmless shift is significant too.
MAX_NOVEL_FRACTION = 0.15


@dataclass
class Drift:
    """True if the chips have drifted. Each is compared with its predicted class, so a new class mix is no drift.

    Attributes:
        bands: A row per band: the `expected` and `seen` means, the `shift` in deviations, and whether it has `moved`.
        unfamiliar: The fraction of the chips that are out of distribution.
        embedding_moved: Whether that fraction is too high.
        n: The chip count, without blank chips.
    """

    bands: pd.DataFrame
    unfamiliar: float
    embedding_moved: bool
    n: int

    def __bool__(self) -> bool:
        return self.embedding_moved or bool(self.bands["moved"].any())

    def __str__(self) -> str:
        if self.n < MIN_DRIFT_CHIPS:
            return f"Drift cannot be measured on fewer than {MIN_DRIFT_CHIPS} chips."
        if not self:
            return "These chips show no drift from the training data."
        bands = self.bands[self.bands["moved"]].itertuples()
        evidence = [format_list(f"{band.Index} averages {band.seen:.4g}, not {band.expected:.4g}" for band in bands)]
        if self.embedding_moved:
            evidence.append(f"{self.unfamiliar:.0%} are out of distribution, where {NOVEL_FRACTION:.0%} is usual")
        return (
            f"These chips have drifted from the training data: {'; '.join(filter(None, evidence))}. "
            "Check the sensor, season and processing, and evaluate on some labelled ones."
        )


def measure_drift(spec: ModelSpec, predictions: Predictions) -> Drift:
    if (calibration := spec.calibration) is None:
        raise InputError("This model stores no training statistics. Calibrate it with satclf.eval.calibrate.")
    valid = ~predictions.is_blank & np.isfinite(predictions.band_means).all(axis=1)
    count, novel_count = int(valid.sum()), int(predictions.is_out_of_distribution(calibration)[valid].sum())
    class_means = np.array(calibration.levels)[predictions.probabilities[valid].argmax(axis=1)]
    expected, observed = (
        means.sum(axis=0, dtype=float) / max(count, 1) for means in (class_means, predictions.band_means[valid])
    )
    shift = (observed - expected) / np.array(calibration.spread)
    has_drifted = (count >= MIN_DRIFT_CHIPS) & (abs(shift) > MIN_SHIFT + 3 / np.sqrt(max(count, 1)))
    bands = pd.DataFrame(
        {"expected": expected, "seen": observed, "shift": shift, "moved": has_drifted}, list(spec.bands)
    )
    max_fraction = MAX_NOVEL_FRACTION + 3 / (calibration.chips + 3)  # Few validation chips set the limit loosely.
    is_novel = count >= MIN_DRIFT_CHIPS and compute_lower_bound(novel_count, count, 0.99) > max_fraction
    return Drift(bands, novel_count / max(count, 1), bool(is_novel), count)


def report_drift(spec: ModelSpec, predictions: Predictions) -> None:
    if spec.calibration and len(predictions.novelty) >= MIN_DRIFT_CHIPS and (drift := measure_drift(spec, predictions)):
        emit_notice(str(drift))


def compute_lower_bound(successes: np.ndarray | int, trials: np.ndarray | int, confidence: float) -> np.ndarray:
    """Return the one-sided Clopper–Pearson bound on a binomial proportion."""
    return np.where(
        successes, scipy.special.betaincinv(np.maximum(successes, 1), trials - successes + 1, 1 - confidence), 0
    )
