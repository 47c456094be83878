"""The JAX backend, in other processes, against the results of TensorFlow in this one."""

import importlib.util
import os
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import run_python
from small_models import assert_close_weights, fit_small_model

import satclf
from satclf.inference import get_predictor

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="JAX is not installed")

WITHOUT_TENSORFLOW = """
import sys, pytest
sys.stdout = sys.stderr  # `run_python` reports it.
sys.modules["tensorflow"] = None
sys.exit(pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", sys.argv[1]]))
"""
WITH_TENSORFLOW = """
import sys, satclf, satclf.cli
chips, output = sys.argv[1:]
sys.argv[1:] = "train", chips, "--model", "ship", "--epochs", "1", "--test", "0.1", "--out", output
assert satclf.cli.run_process() == 0
assert "tensorflow" not in sys.modules
train, val, _ = satclf.data.load(chips).split()
import keras
layers = [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(4)]
network = keras.Sequential([keras.Input(train.shape), *layers])
options = dict(epochs=6, batch_size=8, learning_rate=0.03, normalise=True, calibrate=False, verbose=False)
accuracy = satclf.train.fit(network, train.dataset(shuffle=True), val.dataset(), **options).history["val_accuracy"]
assert accuracy.iloc[-1] > 0.5, accuracy
"""


def run_on_jax(code, *arguments, **variables):
    environment = (
        os.environ | {"KERAS_BACKEND": "jax", "JAX_PLATFORMS": "cpu", "JAX_DISABLE_MOST_OPTIMIZATIONS": "1"} | variables
    )
    run_python(code, *arguments, env=environment)


def save_with_outputs(model, chips, path):
    satclf.save(model, path.with_suffix(".keras"))
    np.savez(path.with_suffix(".npz"), *get_predictor(model).get_forward()(chips.pixels().astype("float32")))


def test_jax_cases_pass_without_tensorflow_and_their_files_open_on_it(colour_chips, tmp_path, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "float32")
    save_with_outputs(model := fit_small_model(colour_chips).model, colour_chips, tmp_path / "uninterrupted")
    np.save(tmp_path / "saliency.npy", get_predictor(model).compute_saliency(colour_chips[:2], None))
    with pytest.raises(KeyboardInterrupt):
        fit_small_model(colour_chips, tmp_path / "from-tensorflow", interrupt_step=2)
    for activation in ("softmax", "sigmoid"):
        layers = [keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, activation)]
        wrapped = satclf.models.wrap(keras.Sequential(layers), (18, 18, 3), 3, True, activation == "sigmoid")
        save_with_outputs(wrapped, colour_chips, tmp_path / activation)

    run_on_jax(WITHOUT_TENSORFLOW, Path(__file__).with_name("jax_cases.py"), EXCHANGE_DIRECTORY=str(tmp_path))

    outputs = get_predictor(tmp_path / "jax.keras").get_forward()(colour_chips.pixels().astype("float32"))
    for actual, expected in zip(outputs, np.load(tmp_path / "jax.npz").values(), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, atol=1e-4)
    with pytest.warns(satclf.Notice, match="Resuming from the checkpoint, in epoch 2"):
        resumed = fit_small_model(colour_chips, tmp_path / "from-jax").model
    assert_close_weights(resumed, satclf.load(tmp_path / "uninterrupted-jax.keras"))


def test_command_does_not_import_backend_and_its_data_sets_still_train(pattern_directory, tmp_path):
    run_on_jax(WITH_TENSORFLOW, pattern_directory, tmp_path)
    assert "on JAX" in (tmp_path / "MODEL_CARD.md").read_text("utf-8")
