"""A pool's embeddings, cached between labelling rounds, so that a new model need predict only a part of the pool."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from sklearn.kernel_ridge import KernelRidge

from satclf.utils import write_atomically
from satclf.utils.cache import open_cache_entry

FORMAT_VERSION = 1
SURVEY_COUNT = 600  # The chips whose predictions the regression is fitted on.
RIDGE_ALPHA, KERNEL_GAMMA = 0.1, 1.0  # For unit vectors.


class PoolFeatures:
    """The reduced embeddings of the chips with these `fingerprints`, from the first network that embedded them all."""

    def __init__(self, fingerprints: np.ndarray) -> None:
        self._chip_count, digest = len(fingerprints), hashlib.sha256(fingerprints.tobytes()).hexdigest()
        self._path = open_cache_entry("pools", FORMAT_VERSION, digest) / "points.npy"

    def read_points(self) -> np.ndarray | None:
        with suppress(OSError, ValueError, EOFError):
            if (
                (points := np.load(self._path)).ndim == 2
                and len(points) == self._chip_count
                and np.isfinite(points).all()
            ):
                return np.asarray(points)
        return None

    def write_points(self, points: np.ndarray) -> None:
        with write_atomically(self._path) as temporary_path:
            np.save(temporary_path, points)


def estimate_probabilities(points: np.ndarray, predict: Callable[[np.ndarray], np.ndarray], seed: int) -> np.ndarray:
    """Estimate a model's probabilities for all `points`, from those that `predict` returns for a sample of indices."""
    indices = np.sort(np.random.default_rng(seed).permutation(len(points))[:SURVEY_COUNT])
    regression = KernelRidge(alpha=RIDGE_ALPHA, kernel="rbf", gamma=KERNEL_GAMMA).fit(points[indices], predict(indices))
    return np.asarray(regression.predict(points).clip(0, 1))
