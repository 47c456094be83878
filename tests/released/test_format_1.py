"""Files that ed27d84 saved open with the results that it gave."""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from released_inputs import CLASSES, FIT_OPTIONS, STUDY_OPTIONS, load_chips, split_chips

import satclf
from satclf.inference import facts_of

FIXTURES = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
MODEL_FILES = [
    f"{name}.{suffix}" for name in ("compact", "pretrained", "inception", "probe") for suffix in ("keras", "h5")
]


@pytest.fixture(scope="module")
def chips(tmp_path_factory):
    return load_chips(tmp_path_factory.mktemp("chips"))


def assert_predictions_equal(model, chips, name, tolerance=1e-4, ignored_columns=()):
    actual = satclf.predict(model, split_chips(chips)[1])
    tables = (table.drop(columns=list(ignored_columns)) for table in (actual, pd.DataFrame(EXPECTED[name])))
    pd.testing.assert_frame_equal(*tables, check_dtype=False, atol=tolerance)


@pytest.mark.parametrize("file_name", [*MODEL_FILES, "compact.onnx"])
def test_model_gives_released_predictions(chips, file_name):
    model = satclf.load(FIXTURES / file_name)
    assert_predictions_equal(model, chips, Path(file_name).stem)
    spec = facts_of(model)
    assert (spec.classes, spec.bands, spec.input.resolution) == (CLASSES, ("red", "green", "blue"), 10)


@pytest.mark.parametrize("file_name", ["compact.keras", "probe.h5"])
def test_model_opens_in_keras_and_survives_another_save(chips, file_name, tmp_path):
    keras.saving.load_model(FIXTURES / file_name).save(tmp_path / file_name)
    assert_predictions_equal(tmp_path / file_name, chips, Path(file_name).stem)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_model_with_every_layer_gives_released_outputs(suffix):
    model = satclf.load(FIXTURES / f"all_layers.{suffix}")
    expected, spec = json.loads((FIXTURES / "all_layers.json").read_text()), facts_of(model)
    assert (spec.classes, spec.bands) == (("sea", "land", "cloud"), ("B04", "B08"))
    assert (spec.calibration.threshold, spec.input.resolution) == (expected["threshold"], 10)
    ramp = np.arange(2 * 16 * 16 * 2, dtype="float32").reshape(2, 16, 16, 2)
    np.testing.assert_allclose(model(ramp), expected["probabilities"], atol=1e-4)
    np.testing.assert_allclose(
        satclf.inference.get_predictor(model).get_forward()(ramp)[1], expected["novelty"], rtol=1e-3
    )


def test_checkpoint_resumes_to_the_uninterrupted_result(chips, tmp_path, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "float32")
    shutil.copy(FIXTURES / "checkpoint.npz", tmp_path)
    model = satclf.load(FIXTURES / "untrained.keras")
    with pytest.warns(satclf.Notice, match="checkpoint, in epoch 3"):
        satclf.train.fit(model, *split_chips(chips), out=tmp_path, **FIT_OPTIONS)
    # The finished model is calibrated now, so its review thresholds are per class.
    assert_predictions_equal(model, chips, "resumed", tolerance=2e-3, ignored_columns=("review", "reason"))


def test_study_reuses_its_stored_points(chips, tmp_path, monkeypatch):
    for name in STUDY_OPTIONS["methods"]:
        monkeypatch.setitem(satclf.fewlabel.METHODS, name, lambda *_: pytest.fail("A stored point was recomputed."))
    study = satclf.fewlabel.study(chips, out=shutil.copytree(FIXTURES / "study", tmp_path / "study"), **STUDY_OPTIONS)
    pd.testing.assert_frame_equal(study.summary.fillna(0), pd.DataFrame(EXPECTED["study"]), check_dtype=False)
