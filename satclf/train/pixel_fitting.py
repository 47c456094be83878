"""Training the `pixel` model: three small networks on each pixel's fixed features, merged into its two convolutions."""

import time

import keras
import numpy as np
import pandas as pd
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from satclf.backend.operations import trace_function
from satclf.data import Chips
from satclf.models.pixel_classifier import HEAD_WIDTHS
from satclf.train.recipes import Plan

STEPS_PER_EPOCH = 100
# The first network sees only the bands, and the others all the features. Neighbouring pixels are nearly copies, so
# without noise, in standard deviations of each input, a network would memorise its few polygons.
HEAD_NOISE = (0.2, 0.8, 0.15)
CENTRE_WEIGHTS, ACCURACY_TOLERANCE, SMOOTHING_SAMPLE_COUNT = (0.0, 0.2, 0.4, 0.6), 0.03, 2000


def fit_pixel_heads(model: keras.Model, chips: Chips, plan: Plan, seed: int) -> pd.DataFrame:
    """Set the weights of `model` from conformed chips, and return the history, as the mean of the networks'.

    scikit-learn finishes such small networks in less time than Keras takes to trace them.
    """
    start_time, features, rng = time.perf_counter(), _compute_features(model, chips), np.random.default_rng(seed)
    mean, std = features.mean(axis=0), features.std(axis=0) + 1e-3
    weights, history = np.bincount(chips.labels)[chips.labels] ** (-0.5 * plan.balance), []
    snapshots: list[list[np.ndarray]] = []
    options = {"batch_size": plan.batch_size, "learning_rate_init": plan.learning_rate, "shuffle": False}
    heads = [MLPClassifier([width], random_state=int(rng.integers(2**31)), **options) for width in HEAD_WIDTHS]
    for _ in range(plan.epochs):
        indices = rng.choice(len(chips), STEPS_PER_EPOCH * plan.batch_size, p=weights / weights.sum())
        inputs, labels, scores = (features[indices] - mean) / std, chips.labels[indices], []
        is_random = rng.random(len(labels)) < plan.label_smoothing  # In expectation, this is label smoothing.
        targets = np.where(is_random, rng.integers(len(chips.classes), size=len(labels)), labels)
        for head, noise in zip(heads, HEAD_NOISE, strict=True):
            columns = inputs[:, : chips.shape[2]] if head is heads[0] else inputs
            with threadpool_limits(1):  # The products are too small to share.
                noisy_columns = columns + noise * rng.standard_normal(columns.shape, "float32")
                head.partial_fit(noisy_columns, targets, classes=range(len(chips.classes)))
                scores.append((head.loss_, head.score(columns[:2048], labels[:2048])))
        history.append([*np.mean(scores, axis=0), time.perf_counter() - start_time])
        snapshots.append(_merge_heads(heads, mean, std))
        start_time = time.perf_counter()
    # At a constant learning rate the last weights are noisy.
    averages = [np.mean(arrays, axis=0) for arrays in zip(*snapshots[2 * plan.epochs // 3 :], strict=True)]
    model.get_layer("hidden").set_weights(averages[:2])
    model.get_layer("logits").set_weights(averages[2:])
    model.get_layer("rows").centre_weight.assign(_choose_centre_weight(heads[0], model, chips, mean, std))
    return pd.DataFrame(history, pd.RangeIndex(1, plan.epochs + 1, name="epoch"), ["loss", "accuracy", "seconds"])


def _compute_features(model: keras.Model, chips: Chips) -> np.ndarray:
    """Return the centre pixels' features, of shape (chip_count, feature_count)."""
    normalise, crop, features, rows = map(model.get_layer, ("normalise", "crop", "features", "rows"))
    inner = slice(rows.smoothing // 2, -(rows.smoothing // 2) or None)
    forward = trace_function(
        lambda pixels: features(crop(normalise(pixels))[:, inner, inner])[:, 0, 0], model.input_shape, model.variables
    )
    batches = (chips.values(slice(start, start + 128)) for start in range(0, len(chips), 128))
    return np.concatenate([forward(batch.astype("float32")) for batch in batches])


def _choose_centre_weight(
    head: MLPClassifier, model: keras.Model, chips: Chips, mean: np.ndarray, std: np.ndarray
) -> float:
    """Return the strongest smoothing that the labels allow, since it erases classes that are a pixel or two wide.

    The network of the bands alone decides it, as it is too small to memorise the labelled pixels.
    """
    sample, length, band_count = chips.sample(SMOOTHING_SAMPLE_COUNT), model.get_layer("rows").smoothing, chips.shape[2]
    rows, columns = (slice(size // 2 - length // 2, size // 2 + length // 2 + 1) for size in chips.shape[:2])
    bands = keras.ops.convert_to_numpy(
        model.get_layer("normalise")(sample.values()[:, rows, columns].astype("float32"))
    )
    probabilities = head.predict_proba((bands.reshape(-1, band_count) - mean[:band_count]) / std[:band_count])
    probabilities = probabilities.reshape(len(sample), length**2, -1)
    smoothed, own = probabilities.mean(axis=1), probabilities[:, length**2 // 2]
    accuracies = np.array(
        [np.mean(((1 - weight) * smoothed + weight * own).argmax(axis=1) == sample.labels) for weight in CENTRE_WEIGHTS]
    )
    return CENTRE_WEIGHTS[int(np.argmax(accuracies >= accuracies.max() - ACCURACY_TOLERANCE))]


def _merge_heads(heads: list[MLPClassifier], mean: np.ndarray, std: np.ndarray) -> list[np.ndarray]:
    """Return two convolutions' kernels and biases, which standardise the features and average the networks' logits."""
    kernels = [np.pad(head.coefs_[0], [(0, len(mean) - head.n_features_in_), (0, 0)]) for head in heads]
    kernel, bias = np.hstack(kernels) / std[:, None], np.concatenate([head.intercepts_[0] for head in heads])
    output_kernel = np.vstack([head.coefs_[1] for head in heads])
    scale = (np.array([0, 1]) if output_kernel.shape[1] == 1 else 1) / len(heads)  # Two classes have one logit.
    output_bias = np.sum([head.intercepts_[1] for head in heads], axis=0) * scale
    return [kernel[None, None], bias - mean @ kernel, output_kernel[None, None] * scale, output_bias]
