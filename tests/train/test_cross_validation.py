import json

import numpy as np
import pytest
from helpers import make_noise, write_split_directories
from sklearn.metrics import f1_score

import satclf
from satclf import InputError, data, models
from satclf.inference import facts_of
from satclf.train import cross_validate


def test_folds_score_every_chip_once_and_final_model_is_calibrated_on_them(colour_chips):
    chips = data.from_arrays(colour_chips.pixels(), colour_chips.labels, groups=np.arange(96) // 8)
    report = cross_validate("ship", chips, folds=3, epochs=5, verbose=False)
    assert report.chips.table.groupby("group")["fold"].nunique().eq(1).all()
    assert report.chips.table["fold"].value_counts().tolist() == [32] * 3
    assert report.macro_f1 == f1_score(chips.labels, report.predictions, average="macro") == 1
    assert facts_of(report.model).calibration.chips == 96
    assert satclf.predict(report.model, chips)["review"].mean() < 0.3


def test_folds_of_built_model_do_not_leak_labels():
    chips = data.from_arrays(make_noise((60, 18, 18, 3)), [0, 1] * 30)
    model = models.compact(chips.shape, 2)
    report = cross_validate(model, chips, folds=2, epochs=25, augment=False, verbose=False)
    assert satclf.eval.evaluate(model, chips, include_training=True).accuracy > 0.95  # It memorises the noise.
    assert report.accuracy < 0.7


def test_command_writes_out_of_fold_metrics(run_cli, pattern_directory, tmp_path):
    options = ("--folds", 2, "--model", "ship", "--epochs", 2, "--out", tmp_path / "run")
    assert run_cli("train", pattern_directory, *options)[0] == 0
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert metrics["n"] == 240
    assert metrics["intervals"]["accuracy"]["low"] < metrics["accuracy"] <= metrics["intervals"]["accuracy"]["high"]
    assert "2-fold cross-validation" in (tmp_path / "run/report.html").read_text("utf-8")


def test_invalid_folds_are_refused(colour_chips, tmp_path):
    grouped = data.from_arrays(colour_chips.pixels(), colour_chips.labels, groups=np.arange(96) // 32)
    predefined = data.load(write_split_directories(tmp_path, colour_chips, train=12, test=8))
    for chips, folds, message in (
        (grouped, 1, "from 2"),
        (grouped, 4, "groups for 3 of 4"),
        (predefined, 2, "predefined"),
    ):
        with pytest.raises(InputError, match=message):
            cross_validate("ship", chips, folds)


@pytest.mark.parametrize(("options", "scored_count"), [((), 240), (("--test", 0.25), 60)])
def test_command_cross_validates_few_chips_by_default(
    run_cli, pattern_directory, random_resnet18, tmp_path, options, scored_count
):
    model_options = "--backbone", random_resnet18, "--stages", 1, "--epochs", 1
    run_cli("train", pattern_directory, *model_options, *options, "--out", tmp_path / "run")
    assert json.loads((tmp_path / "run/metrics.json").read_text())["n"] == scored_count
