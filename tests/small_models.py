"""A tiny model and a short run of it, which tests repeat on each of Keras's backends."""

import itertools

import keras
import numpy as np
import pytest

import satclf
from satclf.models.builder import Top, assemble_model
from satclf.train import model_setup, run_directory


def build_small_model(shape=(18, 18, 3), classes=2, filters=4, dropout=0.0):
    def build_network(x):
        return Top(classes, dropout=dropout).classify(satclf.layers.ConvBlock(filters)(x))

    with model_setup.use_seed(0):
        return assemble_model("small", shape, classes, None, build_network)


def fit_small_model(chips, out=None, interrupt_step=None, dropout=0.0, **options):
    """Train for three epochs of four steps. With `interrupt_step`, every step writes a checkpoint."""
    step_counter = itertools.count(1)

    def raise_interrupt(step, logs):
        if next(step_counter) == interrupt_step:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        if interrupt_step:
            patch.setattr(run_directory, "CHECKPOINT_INTERVAL_SECONDS", 0)
            patch.setattr(run_directory, "MAX_SAVING_FRACTION", float("inf"))
            options["callbacks"] = [keras.callbacks.LambdaCallback(on_train_batch_end=raise_interrupt)]
        options = {"epochs": 3, "batch_size": 16, "learning_rate": 0.02, "verbose": False} | options
        return satclf.train.fit(build_small_model(dropout=dropout), chips[:64], chips[64:], out=out, **options)


def assert_close_weights(actual, expected):
    for actual_weight, weight in zip(actual.weights, expected.weights, strict=True):
        if not weight.path.startswith("head"):
            np.testing.assert_allclose(actual_weight, weight, atol=2e-3, err_msg=weight.path)
