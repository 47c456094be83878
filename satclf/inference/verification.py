"""Checking that a converted model gives the outputs of the Keras model."""

from collections.abc import Sequence

import numpy as np

from satclf.inference.predictor import get_top_two
from satclf.spec import ModelSpec


def create_test_pixels(spec: ModelSpec, shape: Sequence[int]) -> np.ndarray:
    """Return a batch of random chips in the range of the training values. The last has a missing pixel."""
    rng = np.random.default_rng(0)
    mean, std = spec.statistics[:2] if spec.statistics and spec.statistics.std.any() else (128, 50)
    z_scores = rng.normal(0, 0.3, shape) + rng.normal(size=(shape[0], 1, 1, 1))
    pixels = np.asarray(mean + std * z_scores, "float32")
    pixels[-1, 0, 0] = np.nan
    return pixels


def describe_mismatch(actual: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float) -> str | None:
    """Name the output of two forward functions that differs, if any. `tolerance` is absolute, for probabilities."""
    if not (difference := abs(actual[0] - expected[0]).max()) <= tolerance:
        return f"probabilities (by up to {difference:.2g})"
    # Novelty depends on the predicted class, which rounding can change in a near tie.
    is_stable = np.subtract(*get_top_two(expected[0])) > 2 * tolerance
    if not np.allclose(actual[1][is_stable], expected[1][is_stable], rtol=10 * tolerance, atol=10 * tolerance):
        return "novelty scores"
    if len(actual) > 2 and not np.linalg.norm(actual[2] - expected[2]) <= tolerance * np.linalg.norm(expected[2]):
        return "embeddings"
    return None
