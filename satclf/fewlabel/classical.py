"""Classical features, as scikit-learn transformers of N×H×W×bands arrays or `Chips`, and classifiers for them."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.cluster import MiniBatchKMeans
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.svm import SVC
from sklearn.utils.validation import check_is_fitted

from satclf.data import Chips, from_arrays
from satclf.raster import is_valid_value
from satclf.utils import InputError, import_extra

PERCENTILES, BIN_COUNT = (10, 50, 90), 16
DETECTORS = ("dense", "sift", "harris")
GRID_SIZE = 14  # The dense keypoint count along the shorter axis.
SIFT_SIGMA = 0.6  # The default blur of 1.6 pixels would erase a small chip's texture.
MAX_VOCABULARY_CHIPS = 1000

CLASSIFIERS: dict[str, Callable[[], Any]] = {
    "svm": lambda: SVC(C=3),
    "logistic": lambda: LogisticRegression(alpha=0.1, max_iter=1000),
    "bayes": GaussianNB,
    "forest": lambda: RandomForestClassifier(300, n_jobs=-1, random_state=0),
    "neighbours": lambda: KNeighborsClassifier(5, weights="distance"),
}


def _convert_to_chips(images: Any) -> Chips:
    return images if isinstance(images, Chips) else from_arrays(images)


def _iter_imputed_batches(chips: Chips) -> Iterator[np.ndarray]:
    """Yield float32 batches in which each missing value is the mean of its chip and band."""
    for batch in chips.batches():
        values = batch.astype("float32")
        if batch.dtype.kind == "f" and not (valid_mask := is_valid_value(values)).all():
            sums = np.where(valid_mask, values, 0).sum(axis=(1, 2), keepdims=True)
            values = np.where(valid_mask, values, sums / np.maximum(valid_mask.sum(axis=(1, 2), keepdims=True), 1))
        yield values


def _compute_value_range(chips: Chips) -> np.ndarray:
    """Return bounds of shape (2, band_count): the full range of uint8, or else the central 99% of the values."""
    if chips.dtype == "uint8":
        return np.tile([[0.0], [256.0]], len(chips.bands))
    sample = np.concatenate(list(_iter_imputed_batches(chips.sample(256))))
    low, high = np.percentile(sample, [0.5, 99.5], axis=(0, 1, 2))
    return np.array([low, np.where(high > low, high, low + 1)])


class ColourStatistics(TransformerMixin, BaseEstimator):
    """Per band: the mean, the standard deviation, the 10th, 50th and 90th percentiles, and a 16-bin histogram.

    >>> ColourStatistics().fit_transform(np.zeros((2, 8, 8, 3), "uint8")).shape
    (2, 63)
    """

    def fit(self, images: Any, labels: Any = None) -> Self:
        self.range_ = _compute_value_range(_convert_to_chips(images))
        return self

    def transform(self, images: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.concatenate(list(map(self._compute_statistics, _iter_imputed_batches(_convert_to_chips(images)))))

    def _compute_statistics(self, batch: np.ndarray) -> np.ndarray:
        values = np.sort(np.moveaxis(batch, -1, 1).reshape(len(batch), batch.shape[-1], -1))
        edges = np.linspace(self.range_[0], self.range_[1], BIN_COUNT + 1, axis=1)[:, 1:-1]
        cumulative_counts = np.array([list(map(np.searchsorted, chip, edges, strict=True)) for chip in values])
        histogram = np.diff(cumulative_counts, prepend=0, append=values.shape[-1]) / values.shape[-1]
        ranks = np.divide(PERCENTILES, 100) * (values.shape[-1] - 1)
        lower, upper = values[..., np.floor(ranks).astype(int)], values[..., np.ceil(ranks).astype(int)]
        moments = np.stack([values.mean(axis=-1), values.std(axis=-1)], axis=-1)
        return np.dstack([moments, lower + (upper - lower) * (ranks % 1), histogram]).reshape(len(batch), -1)


class VisualWords(TransformerMixin, BaseEstimator):
    """A bag of visual words: SIFT descriptors of the greyscale chip, quantised with a k-means vocabulary.

    A row has the square roots of the word frequencies, so Euclidean distances are Hellinger distances. A chip
    with no keypoints gives zeros. `fit` ignores labels, so it accepts unlabelled chips.

    Args:
        words: The vocabulary size.
        detector: `"dense"` for a grid, `"sift"` for SIFT keypoints, or `"harris"` for corners.
        seed: The seed of k-means.
    """

    def __init__(self, words: int = 500, detector: Literal["dense", "sift", "harris"] = "dense", seed: int = 0) -> None:
        self.words = words
        self.detector = detector
        self.seed = seed

    def fit(self, images: Any, labels: Any = None) -> Self:
        if self.detector not in DETECTORS:
            raise InputError(f"detector must be one of {', '.join(DETECTORS)}, but is {self.detector!r}.")
        chips = _convert_to_chips(images)
        self.range_ = _compute_value_range(chips)
        batches = self._iter_descriptor_batches(chips.sample(MAX_VOCABULARY_CHIPS))
        descriptors = np.concatenate([chip_descriptors for batch in batches for chip_descriptors in batch])
        if len(descriptors) < self.words:
            raise InputError(f"words must be at most the descriptor count, {len(descriptors):,}, but is {self.words}.")
        k_means = MiniBatchKMeans(self.words, init="random", batch_size=4096, max_iter=10, random_state=self.seed)
        self.vocabulary_ = k_means.fit(descriptors)
        return self

    def transform(self, images: Any) -> np.ndarray:
        check_is_fitted(self)
        rows = []
        for batch in self._iter_descriptor_batches(_convert_to_chips(images)):
            counts, descriptors = np.zeros((len(batch), self.words), "float32"), np.concatenate(batch)
            if len(descriptors):
                chip_indices = np.repeat(np.arange(len(batch)), list(map(len, batch)))
                np.add.at(counts, (chip_indices, self.vocabulary_.predict(descriptors)), 1)
            rows.append(np.sqrt(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)))
        return np.concatenate(rows)

    def _iter_descriptor_batches(self, chips: Chips) -> Iterator[list[np.ndarray]]:
        low, high = self.range_
        with ThreadPoolExecutor(os.process_cpu_count()) as executor:
            for batch in _iter_imputed_batches(chips):
                grey = (batch @ (256 / (high - low) / len(low)).astype("float32")) - np.mean(256 * low / (high - low))
                yield list(executor.map(self._compute_descriptors, grey.round().clip(0, 255).astype("uint8")))

    def _compute_descriptors(self, grey: np.ndarray) -> np.ndarray:
        cv2 = import_extra("cv2", "sift")
        if self.detector == "sift":
            descriptors = cv2.SIFT_create().detectAndCompute(grey, None)[1]
            return np.zeros((0, 128), "float32") if descriptors is None else np.asarray(descriptors)
        step = max(2.0, min(grey.shape) / (GRID_SIZE + 1))
        if self.detector == "harris":
            points = cv2.goodFeaturesToTrack(grey, GRID_SIZE**2, 0.01, 3, useHarrisDetector=True)
        else:
            points = np.dstack(np.meshgrid(*(np.arange(step, size - step / 2, step) for size in grey.shape[::-1])))
        if points is None or not points.size:
            return np.zeros((0, 128), "float32")
        points = points.reshape(-1, 2)
        keypoints = [cv2.KeyPoint(x, y, step / 2, 0) for x, y in points.tolist()]
        # SIFT normalises faint noise to the norm of strong texture, so each descriptor is scaled by its local contrast.
        gradient = cv2.magnitude(cv2.Sobel(grey, cv2.CV_32F, 1, 0), cv2.Sobel(grey, cv2.CV_32F, 0, 1)) / 4
        contrast = cv2.blur(gradient, (round(2 * step),) * 2)[tuple(points.T[::-1].astype(int))]
        return np.asarray(cv2.SIFT_create(sigma=SIFT_SIGMA).compute(grey, keypoints)[1] * np.log1p(contrast)[:, None])
