"""Thresholds from validation chips: for review, over all classes and for each, and for the decision on each tag."""

import numpy as np
import pandas as pd

from satclf.eval.prior_correction import PriorCorrection
from satclf.inference.drift import compute_lower_bound

BOUND_CONFIDENCE = 0.99  # At each threshold. Many are tried, so the selected one holds about 95% of the time.
MIN_THRESHOLD = 0.5  # A prediction that is more likely incorrect than correct always needs review.
UNREACHABLE_THRESHOLD = 2.0
ROUNDING_MARGIN = 1e-4  # The validation chip that sets a threshold must reach it in every runtime.
POOLED_WEIGHT = 5  # The pooled precision counts as this many chips of each class.
TAG_PRIOR_WEIGHT = 10  # A threshold of 0.5 counts as this many chips of each tag.
CLASS_BOUND_DEVIATIONS = 1.64  # One-sided 95%.


def compute_coverage_curve(confidence: np.ndarray, is_correct: np.ndarray) -> pd.DataFrame:
    """Return, by descending `threshold`, the `count` of predictions that reach it and how many are `correct`."""
    counts = pd.Series(is_correct, dtype=float).groupby(confidence).agg(["size", "sum"])[::-1].cumsum()
    return counts.set_axis(["count", "correct"], axis=1).rename_axis("threshold").reset_index()


def find_review_threshold(confidence: np.ndarray, is_correct: np.ndarray, precision: float) -> tuple[float, bool]:
    """Return the lowest confidence at which these predictions certify `precision`, and whether there is one.

    Without one, a prediction's own confidence must reach `precision`, and those that do so here must attain it.
    """
    curve = compute_coverage_curve(confidence, is_correct)
    is_certified = (
        compute_lower_bound(curve["correct"].to_numpy(), curve["count"].to_numpy(), BOUND_CONFIDENCE) >= precision
    )
    if is_certified.any():
        return max(float(curve["threshold"][is_certified].min()), MIN_THRESHOLD), True
    thresholds = curve["threshold"][curve["correct"] >= precision * curve["count"]]
    lowest = (
        0 if len(thresholds) == len(curve) else float(thresholds.min()) if len(thresholds) else UNREACHABLE_THRESHOLD
    )
    return max(lowest, precision, MIN_THRESHOLD), False


def find_class_thresholds(
    probabilities: np.ndarray, labels: np.ndarray, correction: PriorCorrection, precision: float
) -> np.ndarray:
    """Return a threshold per predicted class.

    It is the lowest confidence at which a lower bound on the class's precision, shrunk toward the pooled one, reaches
    `precision`; or else that at which a single prediction's corrected probability does.
    """
    confidence, predictions = probabilities.max(axis=1), probabilities.argmax(axis=1)
    is_correct = predictions == labels
    is_above_pooled = confidence >= find_review_threshold(confidence, is_correct, precision)[0]
    pooled_precision = is_correct[is_above_pooled].mean() if is_above_pooled.any() else is_correct.mean()
    # The corrected probability has less variance than the outcome, and the outcome has no bias.
    correctness = (is_correct + correction.apply(probabilities)[np.arange(len(labels)), predictions]) / 2
    thresholds = correction.find_confidence(precision)
    for label in np.unique(predictions):
        indices = np.flatnonzero(predictions == label)
        curve = compute_coverage_curve(confidence[indices], correctness[indices])
        counts = curve["count"] + POOLED_WEIGHT
        estimates = (curve["correct"] + POOLED_WEIGHT * pooled_precision) / counts
        bounds = estimates - CLASS_BOUND_DEVIATIONS * np.sqrt((estimates * (1 - estimates)).clip(lower=0) / counts)
        thresholds[label] = np.fmin(thresholds[label], curve["threshold"][bounds >= precision].min())
        is_error = ~is_correct[indices][confidence[indices] >= thresholds[label]]
        if compute_lower_bound(int(is_error.sum()), len(is_error), 0.95) > 1 - precision:
            thresholds[label] = find_review_threshold(confidence[indices], is_correct[indices], precision)[0]
    return np.asarray(np.maximum(thresholds - ROUNDING_MARGIN, MIN_THRESHOLD))


def find_tag_thresholds(probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return, per tag, the decision threshold of highest F1, shrunk toward 0.5 where few chips have the tag."""
    thresholds = []
    for scores, is_present in zip(probabilities.T, labels.T, strict=True):
        curve, support = compute_coverage_curve(scores, is_present), int(is_present.sum())
        best_index = int((curve["correct"] / (curve["count"] + support)).argmax())
        midpoint = curve["threshold"].iloc[best_index : best_index + 2].mean()
        thresholds.append((support * midpoint + TAG_PRIOR_WEIGHT * 0.5) / (support + TAG_PRIOR_WEIGHT))
    return np.array(thresholds)
