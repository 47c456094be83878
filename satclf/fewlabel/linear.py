"""Logistic regression, with its regularisation strength selected on the validation chips."""

import warnings

import numpy as np
import scipy.special
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from satclf.eval.calibration import apply_temperature, fit_temperature

ALPHAS = (1000.0, 100.0, 10.0, 1.0, 0.1)
DEFAULT_ALPHA = 10.0
ABSENT_CLASS_LOGIT = -30.0  # For a class that has no training chips.


def fit_logistic_regression(
    features: np.ndarray, labels: np.ndarray, class_count: int, val: tuple[np.ndarray, np.ndarray] | None
) -> list[np.ndarray]:
    """Return a dense layer's kernel and bias, fitted on standardised `features` with balanced class weights."""
    mean, std = features.mean(axis=0), features.std(axis=0)
    std = np.maximum(std, 0.05 * np.median(std) + 1e-6)  # A nearly constant feature must not be amplified.
    standardised = (features - mean) / std
    regression = LogisticRegression(class_weight="balanced", warm_start=True, max_iter=200)
    best_weights, min_loss = [], np.inf
    for alpha in ALPHAS if val else [DEFAULT_ALPHA]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            regression.set_params(alpha=alpha).fit(standardised, labels)
        kernel, bias = np.zeros((features.shape[1], class_count)), np.full(class_count, ABSENT_CLASS_LOGIT)
        class_indices = regression.classes_[-len(regression.coef_) :]  # Of two classes, only the second has weights.
        bias[regression.classes_] = 0
        kernel[:, class_indices] = regression.coef_.T / std[:, None]
        bias[class_indices] = regression.intercept_ - mean @ kernel[:, class_indices]
        loss = _compute_calibrated_loss(val[0] @ kernel + bias, val[1]) if val else 0
        if loss >= min_loss:
            break
        best_weights, min_loss = [kernel, bias], loss
    return best_weights


def _compute_calibrated_loss(logits: np.ndarray, labels: np.ndarray) -> float:
    """Return the cross-entropy after temperature scaling, which has less variance than accuracy on few chips."""
    probabilities = scipy.special.softmax(logits, axis=1)
    probabilities = apply_temperature(probabilities, fit_temperature(probabilities, labels))
    return float(-np.log(probabilities[np.arange(len(labels)), labels] + 1e-6).mean())
