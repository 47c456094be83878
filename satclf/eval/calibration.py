"""Fitting a model's temperature, its review thresholds and its novelty score."""

import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.optimize
import scipy.special
from sklearn.preprocessing import normalize
from sklearn.utils.extmath import randomized_svd
from threadpoolctl import threadpool_limits

from satclf.data import Chips
from satclf.data.collection import sample_evenly
from satclf.data.fingerprints import compute_fingerprints, extend_digest
from satclf.data.predefined_splits import select_training_chips
from satclf.eval.prior_correction import PriorCorrection
from satclf.eval.thresholds import BOUND_CONFIDENCE, find_class_thresholds, find_review_threshold, find_tag_thresholds
from satclf.inference import Predictions, Predictor, get_predictor
from satclf.inference.conforming import conform_labelled_chips
from satclf.inference.drift import NOVEL_FRACTION, compute_lower_bound
from satclf.spec import Calibration
from satclf.tasks import TagTask, Task, compute_logits, match_labels
from satclf.utils import InputError
from satclf.utils.defaults import PRECISION

if TYPE_CHECKING:
    import keras

REFERENCE_CHIP_COUNT = 2000


class Reference(NamedTuple):
    """Predictions with embeddings, and labels, for a sample of the training chips; and the class counts of all."""

    predictions: Predictions
    labels: np.ndarray
    class_counts: np.ndarray


def calibrate(model: keras.Model, train: Chips, val: Chips, precision: float = PRECISION) -> Calibration:
    """Fit a model's temperature, review thresholds and class centroids, in place, as `fit` does.

    Args:
        model: A trained satclf Keras model.
        train: Its training chips. Of chips with a predefined split, the training split is used.
        val: Chips that it was not trained on and will not be tested on, or likewise their validation split.
        precision: The target precision of the predictions that need no review.

    >>> train, val, _ = satclf.data.synthetic(10).split()
    >>> calibrate(satclf.models.compact(train.shape, train.classes), train, val, precision=0.9).chips
    8
    """
    check_precision(precision)
    if isinstance(model, str | os.PathLike | Predictor):
        raise InputError(f"Only a Keras model can be calibrated, but got {type(model).__name__}.")
    predictor, (train, val_chips) = get_predictor(model), select_training_chips(train, val)
    if not val_chips:
        raise InputError("There are no validation chips to calibrate on. Hold some out with chips.split().")
    train, val = (conform_labelled_chips(chips, predictor.spec) for chips in (train, val_chips))
    record_chips(model, train, val)
    val_predictions = predictor.predict_chips(val, embeddings=True)
    return calibrate_predictions(model, predict_reference(model, train), val_predictions, val, precision)


def record_chips(model: keras.Model, *subsets: Chips | np.ndarray | None) -> None:
    """Add conformed chips, or their fingerprints, to the model's digest, so that `evaluate` leaves them out."""
    fingerprints = [
        compute_fingerprints(each) if isinstance(each, Chips) else each for each in subsets if each is not None
    ]
    model.layers[-1].digest = extend_digest(model.layers[-1].digest, *fingerprints)


def check_precision(precision: float) -> None:
    if not 0 < precision < 1:
        raise InputError(f"precision must be a fraction between 0 and 1, such as 0.95, but is {precision}.")


def sample_reference_indices(labels: np.ndarray, count: int = REFERENCE_CHIP_COUNT) -> np.ndarray:
    """Return the indices of enough training chips of each class to describe it."""
    class_indices = pd.Series(labels).groupby(labels).indices.values()
    max_count = max(30, count // len(class_indices))
    return np.concatenate([indices[sample_evenly(len(indices), max_count)] for indices in class_indices])


def predict_reference(
    model: keras.Model, train: Chips, all_labels: np.ndarray | None = None, count: int = REFERENCE_CHIP_COUNT
) -> Reference:
    """Predict about `count` chips. `all_labels` are those of a stream, of which `train` is a sample."""
    predictor = get_predictor(model)
    train = conform_labelled_chips(train, predictor.spec)
    if train.is_multilabel:  # The centroids are then those of each chip's most probable tag.
        predictions = predictor.predict_chips(train[sample_evenly(len(train), count)], embeddings=True)
        return Reference(predictions, predictions.probabilities.argmax(axis=1), train.count_classes())
    sample = train[sample_reference_indices(train.labels, count)]
    class_counts = np.bincount(train.labels if all_labels is None else all_labels, minlength=len(train.classes))
    return Reference(predictor.predict_chips(sample, embeddings=True), sample.labels, class_counts)


def calibrate_predictions(
    model: keras.Model, reference: Reference, predictions: Predictions, val: Chips, precision: float
) -> Calibration:
    """Do `calibrate` from predictions that have embeddings."""
    return calibrate_held_out(model, reference, measure_distances(model, reference, predictions), val, precision)


def measure_distances(model: keras.Model, reference: Reference, predictions: Predictions) -> Predictions:
    """Return the predictions without the model's temperature, and with their unscaled distances as the novelty."""
    head = _fit_novelty(model, reference, 1.0)
    probabilities = head.task.apply_temperature(predictions.probabilities, 1 / float(head.temperature.numpy()))
    distances = np.asarray(head.compute_novelty(predictions.embeddings, probabilities.astype("float32")))
    return replace(predictions, probabilities=probabilities, novelty=distances)


def calibrate_held_out(
    model: keras.Model, reference: Reference, held_out: Predictions, chips: Chips, precision: float
) -> Calibration:
    """Calibrate on the result of `measure_distances`, for this model or for those of its folds."""
    task, labels = model.layers[-1].task, chips.labels
    temperature = fit_temperature(held_out.probabilities, labels)
    probabilities = task.apply_temperature(held_out.probabilities, temperature)
    # The distances are rescaled so that nearly all the held-out chips are within 1.
    limit = np.quantile(held_out.novelty, 1 - NOVEL_FRACTION, method="higher") * (1 + 2 / len(labels)) + 1e-3
    head, train = _fit_novelty(model, reference, limit), reference.predictions
    is_familiar, class_fields = held_out.novelty <= limit, dict[str, Any]()
    if isinstance(task, TagTask):
        task = task.with_thresholds(find_tag_thresholds(probabilities, labels))
    else:
        correction = PriorCorrection.fit(
            probabilities, labels, head.offsets.numpy() / temperature, reference.class_counts
        )
        thresholds = find_class_thresholds(probabilities[is_familiar], labels[is_familiar], correction, precision)
        class_fields = {
            "class_thresholds": thresholds.tolist(),
            "likelihood_scale": correction.scale,
            "likelihood_offsets": (correction.biases - np.log(correction.prior)).tolist(),
        }
    if get_predictor(model).spec.input.is_per_pixel:  # Training polygons are not typical of their classes' ground.
        class_fields["likelihood_offsets"] = None
    probabilities = probabilities[is_familiar]
    is_correct = match_labels(task.decide(probabilities), labels[is_familiar])
    class_means = _compute_class_means(train.band_means, reference.labels, len(head.task.classes))
    within_class_std = pd.DataFrame(train.band_means - class_means[reference.labels]).std().fillna(0).to_numpy()
    calibration = Calibration(
        temperature=temperature,
        precision=precision,
        threshold=find_review_threshold(task.get_confidence(probabilities), is_correct, precision)[0],
        certified=False,
        chips=len(labels),
        levels=class_means.tolist(),
        spread=np.maximum(within_class_std, 0.01 * abs(class_means).mean(axis=0) + 1e-9).tolist(),
        roughest=1.25 * float(max(train.roughness.max(), held_out.roughness.max())),
        **class_fields,
    )
    are_independent = not chips.is_per_pixel or chips.table["group"].is_unique
    outcomes = is_correct[calibration.is_confident(task, probabilities)]
    is_certified = compute_lower_bound(int(outcomes.sum()), len(outcomes), BOUND_CONFIDENCE) >= precision
    head.set_task(task, calibration := replace(calibration, certified=bool(is_certified and are_independent)))
    return calibration


def _fit_novelty(model: keras.Model, reference: Reference, limit: float) -> keras.Layer:
    """Set the head's novelty to the distance from the training chips' centroids divided by `limit`, and return it."""
    head = model.layers[-1]
    centroids, scales, directions = _fit_covariance(
        reference.predictions.embeddings, reference.labels, len(head.task.classes), head.directions.shape[1]
    )
    head.set_novelty_weights(centroids, scales / limit, directions)
    return head


def apply_temperature(probabilities: np.ndarray, temperature: float) -> np.ndarray:
    return Task(()).apply_temperature(probabilities, temperature)


def fit_temperature(probabilities: np.ndarray, labels: np.ndarray) -> float:
    """Return the temperature of minimum log loss. As in Platt's method, smoothed targets keep it above zero."""
    if labels.ndim == 2:  # Each tag of each chip is one binary decision.
        probabilities = np.column_stack([(1 - probabilities).clip(1e-8).ravel(), probabilities.ravel()])
        labels = labels.ravel()
    logits, (chip_count, class_count) = compute_logits(probabilities), probabilities.shape
    smoothing = 1 / (chip_count + 2)
    targets = np.where(np.arange(class_count) == labels[:, None], 1 - smoothing, smoothing / (class_count - 1))

    def compute_loss(log_temperature: float) -> float:
        return float(-(targets * scipy.special.log_softmax(logits / np.exp(log_temperature), axis=1)).sum())

    return float(np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(-3, 3), method="bounded").x))


def _compute_class_means(values: np.ndarray, labels: np.ndarray, class_count: int) -> np.ndarray:
    table = pd.DataFrame(values, dtype=float)
    return np.asarray(table.groupby(labels).mean().reindex(range(class_count)).fillna(table.mean()).fillna(0))


def _fit_covariance(
    embeddings: np.ndarray, labels: np.ndarray, class_count: int, direction_count: int
) -> tuple[np.ndarray, ...]:
    """Return the class centroids of the unit embeddings, and their shared covariance as scales and a few directions."""
    embeddings = normalize(embeddings)
    centroids = _compute_class_means(embeddings, labels, class_count)
    residuals = embeddings - centroids[labels]
    variance = residuals.var(axis=0)
    scales = 1 / np.sqrt(variance + 0.1 * variance.mean() + 1e-8)  # An inactive unit must not get unbounded weight.
    residuals *= scales
    directions = np.zeros((len(scales), direction_count))
    if (rank := min(direction_count, min(residuals.shape) // 4)) and residuals.any():
        with threadpool_limits(1, "blas"):  # The products are small, so more threads only wait for each other.
            _, singular_values, axes = randomized_svd(residuals, rank, random_state=0)
        remainder = (np.square(residuals).sum() - np.square(singular_values).sum()) / (min(residuals.shape) - rank)
        directions[:, :rank] = axes.T * np.sqrt(np.clip(1 - remainder / (np.square(singular_values) + 1e-12), 0, 0.999))
    return centroids, scales * (len(scales) > 1), directions  # A wrapped network's single logit has no direction.
