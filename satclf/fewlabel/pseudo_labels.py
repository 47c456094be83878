"""Pseudo-labels for unlabelled chips: an ensemble's predictions, smoothed over the chips' features."""

import warnings

import keras
import numpy as np
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import kneighbors_graph

from satclf.data import Chips, from_arrays
from satclf.fewlabel.features import FeatureCache, reduce_dimensions
from satclf.fewlabel.probes import build_middle_stage_probe, classify_embeddings, fit_probe
from satclf.inference import get_predictor
from satclf.utils import PathLike

KEEP_FRACTION = 0.92  # Of each class's pseudo-labels. The most confident ones alone would add no information.
WHITENING = 0.5  # Otherwise a few components, such as brightness, would decide which chips are neighbours.
PROBE_COMPONENT_COUNT = 128
NEIGHBOUR_COUNT, NEIGHBOUR_WEIGHT = 10, 0.9  # The parameters of label propagation.
REGRESSION_ALPHA, REGRESSION_WEIGHT = 0.5, 0.75


class PseudoLabeller:
    """Predicts `pool` by successive models, with the help of a frozen probe, whose errors differ from theirs."""

    def __init__(self, train: Chips, pool: Chips, backbone: PathLike) -> None:
        self._labels = train.labels
        self._chips = from_arrays(np.concatenate([train.values(), pool.values()]), bands=train.bands)
        probe = fit_probe(
            build_middle_stage_probe(train, train.classes, backbone), train, None, cache := FeatureCache()
        )
        embeddings = cache.get_embeddings(probe, self._chips)
        self._probe_probabilities = classify_embeddings(probe, embeddings)
        self._probe_points = reduce_dimensions(embeddings, 0, PROBE_COMPONENT_COUNT, WHITENING)

    def predict_pool(self, model: keras.Model, probe_weight: float) -> np.ndarray:
        """Return the probabilities of each chip of the pool, or zeros if it is blank."""
        predictions = get_predictor(model).predict_chips(self._chips, embeddings=True)
        probabilities = (1 - probe_weight) * predictions.probabilities + probe_weight * self._probe_probabilities
        points = np.hstack([reduce_dimensions(predictions.embeddings, 0, whitening=WHITENING), self._probe_points])
        probabilities = smooth_by_regression(points, propagate_labels(points, probabilities, self._labels))
        return np.where(predictions.is_blank[:, None], 0, probabilities)[len(self._labels) :]


def add_pseudo_labels(train: Chips, pool: Chips, probabilities: np.ndarray) -> Chips:
    """Return `train` and nearly all of `pool`, each chip of which has its most probable class."""
    pseudo_labels, confidence = probabilities.argmax(axis=1), probabilities.max(axis=1)
    class_rows = (np.flatnonzero((pseudo_labels == label) & (confidence > 0)) for label in range(len(train.classes)))
    ranked_rows = (rows[np.argsort(-confidence[rows])] for rows in class_rows)
    selected = np.concatenate([rows[: round(KEEP_FRACTION * len(rows))] for rows in ranked_rows])
    repeat_count = max(1, len(selected) // (10 * len(train)))  # Oversample `train` to about 10% of the pseudo-labels.
    values = np.concatenate([*[train.values()] * repeat_count, pool.values(selected)])
    labels = np.concatenate([*[train.labels] * repeat_count, pseudo_labels[selected]])
    return from_arrays(values, labels, classes=train.classes, bands=train.bands)


def propagate_labels(points: np.ndarray, probabilities: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Smooth `probabilities` over the nearest-neighbour graph of `points`, whose first rows are clamped to `labels`."""
    graph = kneighbors_graph(points, min(NEIGHBOUR_COUNT, len(points) - 1))
    graph = graph + graph.T
    graph = scipy.sparse.diags_array(1 / np.asarray(graph.sum(axis=1)).ravel()) @ graph
    initial = probabilities = np.concatenate([np.eye(probabilities.shape[1])[labels], probabilities[len(labels) :]])
    for _ in range(20):
        probabilities = NEIGHBOUR_WEIGHT * (graph @ probabilities) + (1 - NEIGHBOUR_WEIGHT) * initial
        probabilities[: len(labels)] = initial[: len(labels)]
    return probabilities


def smooth_by_regression(points: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Mix in a linear classifier of the most probable classes, which cannot fit their scattered errors."""
    if len(classes := np.unique(labels := probabilities.argmax(axis=1))) < 2:
        return probabilities
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        regression = LogisticRegression(alpha=REGRESSION_ALPHA, class_weight="balanced").fit(points, labels)
    mixture = (1 - REGRESSION_WEIGHT) * probabilities
    mixture[:, classes] += REGRESSION_WEIGHT * regression.predict_proba(points)
    return np.asarray(mixture)
