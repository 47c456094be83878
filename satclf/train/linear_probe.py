"""Starting a pretrained model's classifier from ridge regression, as in Kumar et al. (2022).

A random classifier spends the first steps of a short run on distorting the pretrained features.
"""

import keras
import numpy as np
from sklearn.linear_model import Ridge

from satclf.backend import operations
from satclf.data import Chips
from satclf.models.builder import get_spec

SAMPLE_COUNT = 1024  # A probe would fit a much smaller set perfectly, and leave little gradient for the features.
PENALTY_PER_FEATURE = 0.3
LOGIT_SCALE = 5  # Ridge regression predicts 0 or 1. This is about the margin that label smoothing allows.
MIN_STD_RATIO = 0.3  # Of the median feature's, so that a nearly constant feature is not amplified.


def needs_linear_probe(model: keras.Model, chips: Chips) -> bool:
    """Return whether `model` is an untrained `pretrained` one, with enough chips. Call it before it adopts them."""
    return model.name == "pretrained" and get_spec(model).statistics is None and len(chips) >= SAMPLE_COUNT


def initialise_classifier(model: keras.Model, chips: Chips, batch_size: int, seed: int) -> None:
    """Fit the `logits` layer on a sample of the conformed `chips`, whose batches are normalised as in training."""
    layer = model.get_layer("logits")
    network = keras.Model(model.inputs[0], layer.input)
    embed = operations.fuse_function(lambda pixels: network(pixels, training=True), model.variables)
    order = np.random.default_rng(seed).permutation(len(chips))[:SAMPLE_COUNT]
    batches = np.resize(order, (-(-len(order) // batch_size), batch_size))
    embeddings = np.concatenate([embed(chips.values(batch).astype("float32")) for batch in batches], dtype=float)
    embeddings, std = embeddings[: len(order)], embeddings.std(axis=0)
    std = np.maximum(std, MIN_STD_RATIO * np.median(std) + 1e-6)
    targets = LOGIT_SCALE * np.eye(len(chips.classes))[chips.labels[order]]
    ridge = Ridge(PENALTY_PER_FEATURE * len(std)).fit(embeddings / std, targets)
    layer.set_weights([(ridge.coef_ / std).T, ridge.intercept_])
