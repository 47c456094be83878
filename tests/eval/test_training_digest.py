"""`evaluate` leaves out the chips that a model was trained or validated on."""

import keras
import pytest

import satclf
from satclf import Notice, data
from satclf.eval import compare, evaluate


@pytest.mark.parametrize("name", ["a.keras", "a.h5", "a.onnx"])
def test_moved_model_scores_only_unseen_chips(fit_result, pattern_directory, pattern_splits, tmp_path, name):
    (satclf.export if name == "a.onnx" else satclf.save)(fit_result.model, tmp_path / name)
    with pytest.warns(Notice, match="192 of the 240 chips"):
        report = evaluate(tmp_path / name, pattern_directory)
    scored_ids = report.chips.table["id"].str.extract(r"/(.*)\.png")[0]
    assert sorted(scored_ids) == sorted(pattern_splits[2].table["id"])
    assert "are left out" in str(report)


def test_option_includes_training_chips(fit_result, pattern_directory, tmp_path, run_cli):
    satclf.save(fit_result.model, tmp_path / "a.keras")
    assert "\n48 chips" in run_cli("evaluate", tmp_path / "a.keras", pattern_directory)[1]
    stdout = run_cli("evaluate", tmp_path / "a.keras", pattern_directory, "--include-training")[1]
    assert "\n240 chips" in stdout
    assert "optimistic" in stdout


def test_report_of_only_known_chips_has_alert(fit_result, pattern_splits):
    with pytest.warns(Notice, match="48 of the 48 chips"):
        assert "optimistic" in evaluate(fit_result.model, pattern_splits[1]).alerts[0]


def test_streams_and_other_dtypes_are_recognised(colour_chips):
    model = satclf.train.fit("ship", colour_chips[:40].dataset(8), colour_chips[40:60], epochs=1, verbose=False).model
    as_float = data.from_arrays(colour_chips.pixels().astype("float32"), colour_chips.labels)
    assert [evaluate(model, each).n for each in (colour_chips, as_float, colour_chips.dataset(8, shuffle=True))] == [
        36
    ] * 3


def test_fine_tuning_extends_digest_and_compare_excludes_union(colour_chips, tmp_path):
    options = {"epochs": 1, "calibrate": False, "verbose": False}
    first, second = (satclf.train.fit("ship", colour_chips[start : start + 20], **options).model for start in (0, 20))
    accuracy = evaluate(second, colour_chips[40:]).accuracy
    assert compare(first, second, colour_chips).loc["accuracy", "second"] == accuracy
    satclf.train.fit(first, colour_chips[60:], **options)
    first.save(tmp_path / "a.keras")
    assert evaluate(keras.saving.load_model(tmp_path / "a.keras"), colour_chips).n == 40


def test_probe_records_its_chips(colour_chips, random_resnet18):
    model = satclf.fewlabel.probe(colour_chips[:20], colour_chips[20:30], backbone=random_resnet18, augment=False)
    assert evaluate(model, colour_chips).n == 66
