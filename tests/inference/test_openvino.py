"""Large jobs run on OpenVINO, and agree with Keras."""

import os
import sys
from dataclasses import replace

import keras
import numpy as np
import pytest
import rasterio
import tensorflow as tf
from helpers import UTM, make_noise, run_python, write_raster

import satclf
from satclf import data, models
from satclf.backend import hardware
from satclf.inference import get_predictor, openvino_conversion, openvino_runtime
from satclf.inference.keras_forward import build_forward
from satclf.models.builder import get_spec, set_spec
from satclf.scene import pixels as pixel_mapping

pytestmark = pytest.mark.skipif(not hardware.count_openvino_threads(), reason="OpenVINO needs x86-64 and no GPU")

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03}


@pytest.fixture(autouse=True)
def convert_every_job(monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "float32")
    monkeypatch.setattr(openvino_conversion, "MIN_PIXELS_PER_THREAD", 0)
    monkeypatch.setattr(openvino_conversion, "BATCH_PIXELS", 7 * 24 * 24)


@pytest.fixture
def trained_model(fit_result, tmp_path):
    satclf.save(fit_result.model, tmp_path / "a.keras")
    return satclf.load(tmp_path / "a.keras")


def get_forward(model, size=None):
    predictor = get_predictor(model)
    return predictor.plan_execution(size or predictor.spec.input.size, 10**5).forward


def uses_openvino(model, size=None):
    return isinstance(get_forward(model, size), openvino_conversion._OpenVinoForward)


def assert_matches_keras(model, pixels, tolerance=TOLERANCES["float32"]):
    actual = get_predictor(model).predict_chips(data.from_arrays(pixels), embeddings=True)
    probabilities, novelty, embeddings = map(np.asarray, build_forward(model)(pixels.astype("float32")))
    np.testing.assert_allclose(actual.probabilities, probabilities, atol=tolerance)
    np.testing.assert_allclose(actual.novelty, novelty, rtol=10 * tolerance, atol=10 * tolerance)
    np.testing.assert_allclose(actual.embeddings, embeddings, atol=tolerance * abs(embeddings).max())


def build_plain_network(*layers):
    dense = keras.layers.Dense(1, "sigmoid")
    return models.wrap(
        keras.Sequential([keras.layers.Rescaling(1 / 255), *layers, keras.layers.Flatten(), dense]), (8, 8, 3), 2
    )


@pytest.mark.parametrize("precision", TOLERANCES)
def test_outputs_match_keras_with_missing_values(trained_model, pattern_chips, precision, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", precision)
    set_spec(trained_model, replace(spec := get_spec(trained_model), input=replace(spec.input, nodata=255)))
    pixels = pattern_chips.pixels()[::2].astype("float32")
    pixels[:4, :3, 3] = np.reshape([np.nan, np.inf, -3.4e38, 255], (4, 1, 1))
    assert_matches_keras(trained_model, pixels, TOLERANCES[precision])
    assert uses_openvino(trained_model)
    assert get_predictor(trained_model).predict(pixels.__getitem__, 0).probabilities.shape == (0, 4)


def test_conversion_is_reused_until_a_weight_changes(trained_model, pattern_chips):
    pixels, forward = pattern_chips.pixels()[::24], get_forward(trained_model)
    assert get_forward(trained_model) is forward
    kernel = trained_model.get_layer("logits").kernel
    for update_weights in (
        lambda: trained_model.set_weights([weight * 0.9 for weight in trained_model.get_weights()]),
        lambda: tf.function(lambda: kernel.value.assign_add(tf.roll(kernel.value, 1, 1)), autograph=False)(),
        lambda: trained_model.get_layer("head").temperature.assign(3.0),
    ):
        update_weights()
        assert_matches_keras(trained_model, pixels)
    assert uses_openvino(trained_model)


def test_validation_matches_keras_in_every_epoch(colour_chips, monkeypatch):
    def fit_model():
        return satclf.train.fit("ship", colour_chips[32:], colour_chips[:32], epochs=3, verbose=False)

    result = fit_model()
    assert uses_openvino(result.model)
    monkeypatch.setattr(hardware, "count_openvino_threads", lambda: 0)
    np.testing.assert_allclose(result.history["val_loss"], fit_model().history["val_loss"], atol=1e-4)


@pytest.mark.parametrize("name", ["plain", "any_size", "zoom"])
def test_other_networks_match_keras(name, random_resnet18):
    model = {
        "plain": build_plain_network,
        "any_size": lambda: models.compact((None, None, 3), 3, multilabel=True),
        "zoom": lambda: models.pretrained((8, 8, 3), backbone=random_resnet18, stages=1, zoom=2),
    }[name]()
    for length in (8, 12) if name == "any_size" else (8,):
        assert_matches_keras(model, make_noise((5, length, length, 3)))
        assert uses_openvino(model, (length, length))


def test_pixel_map_matches_keras_on_partial_tiles(tmp_path, monkeypatch):
    def compute_probabilities(name):
        path = tmp_path / f"{name}-probabilities.tif"
        satclf.scene.classify(model, scene, tmp_path / f"{name}.tif", probabilities=path, verbose=False)
        with rasterio.open(path) as raster:
            return raster.read()

    model, scene = models.pixel((15, 15, 3), 3), write_raster(tmp_path / "a.tif", make_noise((70, 75, 3)), **UTM)
    monkeypatch.setattr(pixel_mapping, "TILE_LENGTH", 32)
    actual = compute_probabilities("openvino")
    assert uses_openvino(model, (46, 46)) and not uses_openvino(model)
    monkeypatch.setattr(hardware, "count_openvino_threads", lambda: 0)
    np.testing.assert_allclose(actual, compute_probabilities("keras"), atol=TOLERANCES["float32"])


@pytest.mark.parametrize("cause", ["small_job", "gpu", "missing_package", "unsupported_operation", "mismatch"])
def test_prediction_stays_on_keras_silently(cause, monkeypatch, capfd):
    layers = [keras.layers.Resizing(4, 4, "area")] if cause == "unsupported_operation" else []
    model, run_graph = build_plain_network(*layers), openvino_runtime.CompiledGraph.__call__
    if cause == "small_job":
        monkeypatch.setattr(openvino_conversion, "MIN_PIXELS_PER_THREAD", 10**6)
    elif cause == "gpu":
        monkeypatch.setattr(hardware, "_get_gpu_details", lambda: [{}])
    elif cause == "missing_package":
        monkeypatch.setitem(sys.modules, "openvino", None)
        monkeypatch.setattr(openvino_conversion, "import_openvino", openvino_runtime.import_openvino.__wrapped__)
    elif cause == "mismatch":
        monkeypatch.setattr(
            openvino_runtime.CompiledGraph, "__call__", lambda *args: [output + 0.01 for output in run_graph(*args)]
        )
    capfd.readouterr()
    assert not uses_openvino(model)
    assert capfd.readouterr() == ("", "")
    assert_matches_keras(model, make_noise((3, 8, 8, 3)))


WITHOUT_TELEMETRY = """
import os, sys
import numpy as np, satclf
from satclf.inference import get_predictor

def refuse_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect", "urllib.Request"):
        os._exit(3)

model = satclf.models.ship((8, 8, 3))
environment, home_files = dict(os.environ), os.listdir(os.environ["HOME"])
sys.addaudithook(refuse_network)
get_predictor(model).predict(np.zeros((1, 8, 8, 3)).__getitem__, 1, job_count=10**9)
assert not sys.modules["openvino_telemetry"].Telemetry().consent
assert (dict(os.environ), os.listdir(os.environ["HOME"])) == (environment, home_files)
"""


def test_no_telemetry_is_sent_and_home_and_environment_are_unchanged(tmp_path):
    # OpenVINO disables its own telemetry where CI is set.
    environment = {name: value for name, value in os.environ.items() if name in ("PATH", "PYTHONPATH")}
    run_python(WITHOUT_TELEMETRY, env=environment | {"HOME": str(tmp_path)})
