"""Tests of the JAX backend. `test_jax.py` runs them in another process, since Keras's backend cannot be changed."""

import itertools
import os
import sys
from pathlib import Path

import jax
import keras
import numpy as np
import pytest
import rasterio
import safetensors.numpy
from helpers import UTM, make_mosaic, make_noise, write_raster
from small_models import assert_close_weights, build_small_model, fit_small_model

import satclf
from satclf import InputError, data
from satclf.backend import hardware, jax_step
from satclf.inference import get_predictor
from satclf.train import model_setup, run_directory


@pytest.fixture(scope="module")
def exchange_directory():
    """It holds what `test_jax.py` wrote on TensorFlow, and gets the files that it checks afterwards."""
    return Path(os.environ["EXCHANGE_DIRECTORY"])


@pytest.fixture
def compiled_names():
    """The names of the programs that XLA compiles during the test, apart from JAX's copies to the device."""
    names = []

    def record_name(event, seconds, fun_name="", **_):
        if event.endswith("backend_compile_duration") and fun_name not in ("jit(stage)", "jit(convert_element_type)"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(record_name)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_name)


def get_outputs(model, pixels):
    return get_predictor(model).get_forward()(pixels.astype("float32"))


def assert_same_weights(actual, expected):
    np.testing.assert_equal(actual.model.get_weights(), expected.model.get_weights())


def test_bfloat16_run_compiles_five_programs(colour_chips, compiled_names, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "bfloat16")
    monkeypatch.setattr(satclf.inference.predictor, "BULK_PIXELS", 0)
    monkeypatch.setitem(
        satclf.models.ARCHITECTURES,
        "small",
        lambda input_shape, classes, **_: build_small_model(input_shape, classes, 16),
    )
    train, val, test = colour_chips[:64], colour_chips[64:80], colour_chips[80:]
    model = satclf.train.fit("small", train, val, epochs=12, verbose=False).model
    assert satclf.eval.evaluate(model, test).accuracy == 1
    for count in (1, 7, 200):
        satclf.predict(model, make_noise((count, *train.shape)))
    # The step, the forward pass in each precision, the batch statistics of a short run, and the validation novelty.
    assert compiled_names == ["jit(run_function)"] * 5
    reduced, exact = (get_predictor(model).get_forward(is_bulk)(test.pixels())[0] for is_bulk in (True, False))
    assert 1e-5 < abs(reduced - exact).max() < 0.1
    assert {weight.dtype for weight in model.weights} == {"float32"}


def test_training_matches_tensorflow(colour_chips, exchange_directory):
    """It resumes TensorFlow's checkpoint, and is interrupted in turn for TensorFlow to finish."""
    expected = satclf.load(exchange_directory / "uninterrupted.keras")
    model = fit_small_model(colour_chips, exchange_directory / "from-tensorflow").model
    assert_close_weights(model, expected)
    satclf.save(model, exchange_directory / "jax.keras")
    np.savez(exchange_directory / "jax.npz", *get_outputs(model, colour_chips.pixels()))
    satclf.save(fit_small_model(colour_chips).model, exchange_directory / "uninterrupted-jax.keras")
    with pytest.raises(KeyboardInterrupt):
        fit_small_model(colour_chips, exchange_directory / "from-jax", interrupt_step=6)


@pytest.mark.parametrize("name", ["uninterrupted", "softmax", "sigmoid"])
def test_model_of_tensorflow_gives_same_outputs(colour_chips, exchange_directory, name):
    model, expected = satclf.load(exchange_directory / f"{name}.keras"), np.load(exchange_directory / f"{name}.npz")
    for actual, expected_output in zip(get_outputs(model, colour_chips.pixels()), expected.values(), strict=True):
        np.testing.assert_allclose(actual, expected_output, rtol=2e-3, atol=1e-4)
    if name == "sigmoid":
        np.testing.assert_allclose(model.predict(colour_chips.pixels(), 96, verbose=0), expected["arr_0"], atol=1e-4)
    if name == "uninterrupted":
        saliency = get_predictor(model).compute_saliency(colour_chips[:2], None)
        np.testing.assert_allclose(saliency, np.load(exchange_directory / "saliency.npy"), atol=1e-5)


def test_host_batches_and_resuming_with_pending_steps_change_no_weight(colour_chips, tmp_path, monkeypatch):
    """Without callbacks, the outputs of several steps are unread whenever a checkpoint is due."""
    expected, call_counter, call_step = (
        fit_small_model(colour_chips, dropout=0.3),
        itertools.count(),
        jax_step.JaxStep.__call__,
    )

    def interrupt_step(self, pixels, *arguments):
        assert pixels.shape == (16, 18, 18, 3) and pixels.dtype == "uint8"
        if next(call_counter) == 7:
            raise KeyboardInterrupt
        return call_step(self, pixels, *arguments)

    monkeypatch.setattr(jax_step, "_get_device_capacity", lambda: 0)
    monkeypatch.setattr(jax_step.JaxStep, "__call__", interrupt_step)
    monkeypatch.setattr(run_directory, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(run_directory, "MAX_SAVING_FRACTION", np.inf)
    with pytest.raises(KeyboardInterrupt):
        fit_small_model(colour_chips, tmp_path, dropout=0.3)
    assert_same_weights(actual := fit_small_model(colour_chips, tmp_path, dropout=0.3), expected)
    assert next(call_counter) == 13
    assert actual.history.drop(columns="seconds").equals(expected.history.drop(columns="seconds"))


@pytest.mark.parametrize("recipe", ["adam", "rmsprop"])
def test_callbacks_change_the_weights_and_the_learning_rate(colour_chips, monkeypatch, recipe):
    def zero_logits(epoch, logs):
        for weight in callback.model.get_layer("logits").weights if epoch == 1 else ():
            weight.assign(np.zeros(weight.shape, "float32"))

    monkeypatch.setenv("SATCLF_PRECISION", "bfloat16")
    monkeypatch.setattr(jax_step, "UPLOAD_BYTES", 20_000)
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=zero_logits)
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch == 1 else 0.05)
    losses = fit_small_model(colour_chips, recipe=recipe, callbacks=[callback, scheduler], calibrate=False).history[
        "loss"
    ]
    assert losses[2] == pytest.approx(np.log(2))
    assert losses[3] < 0.65


def test_tags_with_missing_pixels_are_learned(colour_chips):
    pixels, labels = colour_chips.pixels().astype("float32"), colour_chips.labels
    pixels[::3, 0] = np.nan
    chips = data.from_arrays(pixels, np.column_stack([labels, 1 - labels, labels]), multilabel=True)
    model = satclf.train.fit(
        build_small_model(chips.shape, 3), chips[:64], chips[64:80], epochs=25, verbose=False
    ).model
    assert satclf.eval.evaluate(model, chips[80:]).mean_average_precision == 1


def test_non_finite_loss_fails_the_run_and_restores_the_weights(colour_chips):
    weights = (model := build_small_model()).get_weights()
    with pytest.raises(satclf.train.TrainingFailed, match="loss became"):
        satclf.train.fit(model, colour_chips, learning_rate=1e30, epochs=2, verbose=False)
    np.testing.assert_equal(model.get_weights(), weights)


def test_backbone_built_by_name_has_its_weights(colour_chips, random_resnet18):
    options = {"backbone": random_resnet18, "stages": 1}
    model = model_setup.resolve_model("pretrained", colour_chips, False, options)
    expected = safetensors.numpy.load_file(random_resnet18)["conv1.weight"].transpose(2, 3, 1, 0)
    np.testing.assert_array_equal(model.get_layer("stem").kernel, expected)
    assert 0.9 < abs(model.get_layer("logits").kernel.numpy()).max() / np.sqrt(6 / (64 + 2)) <= 1  # Glorot's limit.


def test_gpu_execution_plan_gives_same_predictions(exchange_directory, monkeypatch):
    pixels = make_noise((50, 18, 18, 3))
    expected = satclf.predict(model := satclf.load(exchange_directory / "uninterrupted.keras"), pixels)
    monkeypatch.setattr(hardware, "_get_gpu_details", lambda: [{}])
    monkeypatch.setattr(hardware, "GPU_BATCH_PIXELS", 8 * 18 * 18)
    np.testing.assert_allclose(satclf.predict(model, pixels)["p_1"], expected["p_1"], atol=1e-5)


def test_commands_map_a_scene_by_chip_and_by_pixel(colour_chips, exchange_directory, run_cli, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(colour_chips.pixels()[:6], 2), **UTM)
    expected = colour_chips.labels[:6].reshape(2, 3)
    satclf.save(satclf.train.fit("pixel", colour_chips, epochs=1, verbose=False).model, tmp_path / "pixel.keras")
    for model, step in ((exchange_directory / "uninterrupted.keras", 1), (tmp_path / "pixel.keras", 18)):
        output = tmp_path / f"{step}.tif"
        assert run_cli("map", model, scene, "--out", output)[0] == 0
        with rasterio.open(output) as raster:
            np.testing.assert_array_equal(raster.read(1)[step // 2 :: step, step // 2 :: step], expected)


def test_features_of_tensorflow_name_the_remedy(colour_chips, exchange_directory, tmp_path, monkeypatch):
    (tmp_path / "a.tflite").touch()
    for message, call in (
        ("Set KERAS_BACKEND=tensorflow", lambda: satclf.export("ships", tmp_path / "a.onnx")),
        ("strategy=.*Set KERAS_BACKEND", lambda: satclf.train.fit("ship", colour_chips, strategy=object())),
        ("pip install tensorflow", colour_chips.dataset),
        ("pip install tensorflow", lambda: satclf.load(tmp_path / "a.tflite")),
        ("pip install tensorflow", lambda: satclf.train.fit("ship", keras.utils.PyDataset())),
    ):
        with pytest.raises(InputError, match=message):
            call()
    monkeypatch.setenv("TF_CONFIG", '{"cluster": {"worker": []}}')
    with pytest.raises(InputError, match="TF_CONFIG"):
        satclf.train.fit("ship", colour_chips)
    assert sys.modules["tensorflow"] is None
