"""Export to ONNX, int8 ONNX, LiteRT and SavedModel."""

import json

import numpy as np
import pytest
import rasterio
import tensorflow as tf
from helpers import make_mosaic, write_raster
from tensorflow.lite.tools import flatbuffer_utils

import satclf
from satclf import InputError, models
from satclf.deploy import formats
from satclf.inference import facts_of


def test_onnx_export_supports_predict_review_evaluate_and_classify(fit_result, pattern_chips, tmp_path):
    path = satclf.export(fit_result.model, tmp_path / "a.onnx")
    assert facts_of(satclf.load(path)) == facts_of(fit_result.model)
    expected, actual = (satclf.predict(model, pattern_chips) for model in (fit_result.model, path))
    assert expected[["label", "reason"]].equals(actual[["label", "reason"]])
    np.testing.assert_allclose(expected["confidence"], actual["confidence"], atol=1e-4)
    satclf.eval.evaluate(path, pattern_chips).save(tmp_path / "a.html")
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels(), 10))
    with rasterio.open(satclf.scene.classify(path, scene, tmp_path / "m.tif", verbose=False)) as class_map:
        assert np.array(pattern_chips.classes)[class_map.read(1).ravel()].tolist() == expected["label"].tolist()


def test_int8_export_is_smaller_reports_accuracy_cost_and_preserves_review(fit_result, pattern_chips, tmp_path):
    exported = satclf.export(fit_result.model, tmp_path / "a.onnx", int8=pattern_chips)
    assert exported.path.stat().st_size < 1.5 * fit_result.model.count_params()
    assert (exported.chips, "accuracy changes by" in repr(exported)) == (120, True)
    assert abs(exported.accuracy_cost) <= 1 - exported.agreement + 1e-9 < 0.05
    expected, actual = (satclf.predict(model, pattern_chips) for model in (fit_result.model, exported))
    assert (expected["review"] == actual["review"]).mean() > 0.9


@pytest.mark.filterwarnings("ignore:(?s).*tf.lite.Interpreter is deprecated")
def test_litert_and_saved_model_run_standalone_and_store_class_names(fit_result, pattern_chips, tmp_path):
    pixels = pattern_chips.pixels()[::40].astype("float32")
    litert_path = str(satclf.export(fit_result.model, tmp_path / "a.tflite").path)
    signatures = tf.saved_model.load(str(satclf.export(fit_result.model, tmp_path / "saved").path)).signatures
    for run_signature in (tf.lite.Interpreter(litert_path).get_signature_runner(), signatures["serving_default"]):
        np.testing.assert_allclose(run_signature(pixels=pixels)["probabilities"], fit_result.model(pixels), atol=1e-4)
    graph = flatbuffer_utils.read_model(litert_path)
    entry = next(entry for entry in graph.metadata if entry.name == b"classes")
    for text in (bytes(graph.buffers[entry.buffer].data), signatures["metadata"]()["classes"].numpy()):
        assert json.loads(text) == pattern_chips.classes
    with pytest.raises(InputError, match="new directory"):
        satclf.export(fit_result.model, tmp_path / "saved")


@pytest.mark.parametrize("name", ["a.tflite", "saved"])
def test_predict_runs_litert_and_saved_model_exports(fit_result, pattern_chips, tmp_path, name):
    satclf.export(fit_result.model, tmp_path / name)
    expected, actual = (satclf.predict(model, pattern_chips) for model in (fit_result.model, tmp_path / name))
    assert expected[["label", "reason"]].equals(actual[["label", "reason"]])
    np.testing.assert_allclose(expected["confidence"], actual["confidence"], atol=1e-4)


@pytest.mark.parametrize("architecture", ["inception", "ship", "pretrained"])
def test_every_layer_type_exports_to_onnx(architecture, random_resnet18, tmp_path):
    options = {"backbone": random_resnet18, "stages": 2, "zoom": 1.5} if architecture == "pretrained" else {}
    model = models.build(architecture, (20, 20, 4), 2, **options)
    model.layers[1].nodata = -9999.0
    pixels = np.random.default_rng(0).choice([-9999, 10, 200], (2, 20, 20, 4)).astype("float32")
    onnx_model = satclf.load(satclf.export(model, tmp_path / "a.onnx"))
    np.testing.assert_allclose(onnx_model(pixels)[0], model(pixels), atol=1e-4)


def test_export_with_mismatched_outputs_is_discarded(fit_result, tmp_path, monkeypatch):
    def write_invalid_model(model, path):
        path.write_text("invalid")
        return lambda pixels: (np.full((len(pixels), 4), 0.25), np.zeros(len(pixels)))

    monkeypatch.setitem(formats.WRITERS, ".onnx", write_invalid_model)
    with pytest.raises(InputError, match="outputs differ from the model's"):
        satclf.export(fit_result.model, tmp_path / "a.onnx")
    assert not any(tmp_path.iterdir())
