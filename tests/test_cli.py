import io
import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pandas as pd
import pytest
import rasterio
from helpers import UTM, make_mosaic, write_image_tree, write_raster

import satclf
from satclf.cli import main
from satclf.data.synthetic import create_scene_labels

EXECUTABLE = Path(sysconfig.get_path("scripts"), "satclf")


@pytest.fixture(scope="module")
def run_directory(pattern_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("run")
    assert main(["train", str(pattern_directory), "--out", str(directory), "--model", "compact", "--epochs", "12"]) == 0
    return directory


def test_installed_demo_logs_one_line_and_writes_model_map_and_report(tmp_path):
    process = subprocess.run([EXECUTABLE, "demo"], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [line[:11] for line in process.stderr.splitlines()] == ["Epoch 10/10"]
    assert json.loads((tmp_path / "satclf-demo/metrics.json").read_text())["accuracy"] > 0.9
    assert satclf.load(tmp_path / "satclf-demo/model.keras").output_shape == (None, 4)
    with rasterio.open(tmp_path / "satclf-demo/map.tif") as class_map:
        assert (class_map.read(1) == create_scene_labels()).mean() > 0.9
    assert "Confusion matrix" in (tmp_path / "satclf-demo/report.html").read_text("utf-8")


def test_evaluate_reproduces_run_metrics_from_split_lists(run_cli, run_directory, pattern_directory, tmp_path):
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert metrics["n"] == 48
    for split_options in (["--split-lists", run_directory / "split"], ["--list", run_directory / "split-test.txt"]):
        options = [*split_options, "--out", tmp_path / "a.json", "--overwrite"]
        status, stdout, _ = run_cli("evaluate", run_directory / "model.keras", pattern_directory, *options)
        assert status == 0
        assert f"accuracy {metrics['accuracy']:.2%}" in stdout
        assert json.loads((tmp_path / "a.json").read_text())["macro_f1"] == metrics["macro_f1"]


def test_evaluate_leaves_out_training_chips(run_cli, run_directory, pattern_directory):
    assert "192 of the 240 chips are training" in run_cli("evaluate", run_directory, pattern_directory)[1]


def test_split_lists_work_with_class_filter(run_cli, run_directory, pattern_directory):
    options = ["--split-lists", run_directory / "split", "--classes", "rings"]
    assert "12 chips: accuracy" in run_cli("evaluate", run_directory, pattern_directory, *options)[1]


def test_predict_prints_or_writes_csv(run_cli, run_directory, pattern_directory, tmp_path):
    status, stdout, _ = run_cli("predict", run_directory, pattern_directory / "rings")
    assert status == 0
    assert (pd.read_csv(io.StringIO(stdout))["label"] == "rings").mean() > 0.7
    assert run_cli("predict", run_directory, pattern_directory / "rings", "--out", tmp_path / "a.csv")[0] == 0
    assert (tmp_path / "a.csv").read_text() == stdout


def test_train_writes_model_card(run_directory):
    card = (run_directory / "MODEL_CARD.md").read_text("utf-8")
    metrics = json.loads((run_directory / "metrics.json").read_text())
    assert f"| accuracy | {metrics['accuracy']:.1%} |" in card
    assert all(text in card for text in ("red, green, blue", "12 epochs", "core", "stripes", "random within"))


def test_evaluate_writes_suspects_in_descending_order(run_cli, run_directory, pattern_directory, tmp_path):
    assert run_cli("evaluate", run_directory, pattern_directory, "--suspects", tmp_path / "a.csv")[0] == 0
    assert pd.read_csv(tmp_path / "a.csv")["suspicion"].is_monotonic_decreasing


def test_map_and_find_process_georeferenced_scene(run_cli, run_directory, pattern_chips, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels()[::20], 3), **UTM)
    status, stdout, stderr = run_cli("map", run_directory, scene, "--out", tmp_path / "map.tif", "--bands", "0,1,2")
    assert (status, "km2" in stdout, "model_resolution=" in stderr) == (0, True, True)
    status, stdout, _ = run_cli("find", run_directory, scene, "--label", "Rings", "--threshold", "0.5", "--exhaustive")
    assert pd.read_csv(io.StringIO(stdout))["longitude"].between(14, 16).any()


def test_version_option_prints_package_version(run_cli):
    assert run_cli("--version") == (0, f"satclf {satclf.__version__}\n", "")


def test_error_names_missing_extra(run_cli, run_directory, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tf2onnx", None)
    status, _, stderr = run_cli("export", run_directory, tmp_path / "a.onnx")
    assert (status, "'onnx' extra" in stderr) == (1, True)
    assert not list(tmp_path.iterdir())


def test_inspect_accepts_load_options(run_cli, pattern_directory, tmp_path):
    status, stdout, stderr = run_cli(
        "inspect", pattern_directory, "--bands", "blue, 0", "--classes", "rings", "--out", tmp_path / "a.html"
    )
    assert status == 0
    assert "60 readable chips" in stdout
    assert "green" not in stdout
    assert stderr.startswith("Note: Skipped 180 chips")
    assert (tmp_path / "a.html").read_text("utf-8").count("<img") == 1


def test_invalid_arguments_give_one_error_line_and_nonzero_status(run_cli, run_directory, pattern_directory, tmp_path):
    (tmp_path / "empty").mkdir()
    table_path = tmp_path / "labels.csv"
    table_path.write_text("file,label\n")
    single_class_directory = write_image_tree(tmp_path / "one", "sea/1.png", "sea/2.png")
    output_option = ["--out", tmp_path / "new"]
    arguments_by_message = {
        "does not exist": ["train", tmp_path / "missing", *output_option],
        "it is empty": ["train", tmp_path / "empty", *output_option],
        "two classes": ["train", single_class_directory, *output_option],
        "no model 'alexnet'": ["train", pattern_directory, "--model", "alexnet", *output_option],
        "nowhere-train.txt": ["train", pattern_directory, "--split-lists", tmp_path / "nowhere", *output_option],
        "already holds": ["train", pattern_directory, "--out", run_directory],
        "--epochs": ["train", pattern_directory, "--epochs", "many"],
        "--colour": ["train", pattern_directory, "--colour"],
        "not a .keras": ["predict", table_path, pattern_directory],
        "must end in .csv": ["predict", run_directory, pattern_directory, "--out", run_directory / "model.keras"],
        "takes 3": ["predict", run_directory, pattern_directory, "--bands", "0,1"],
        "overwrite an input": ["predict", run_directory, table_path, "--out", table_path, "--overwrite"],
        "whole numbers": ["study", pattern_directory, "--budgets", "few", *output_option],
        "too large": ["study", pattern_directory, *output_option],
        "no class 'ship'": ["find", run_directory, pattern_directory / "rings/synthetic-120.png", "--label", "ship"],
        "int8 is for ONNX": ["export", run_directory, tmp_path / "a.tflite", "--int8", pattern_directory],
        "class sea": ["evaluate", run_directory, single_class_directory, "--size", "24"],
    }
    for message, arguments in arguments_by_message.items():
        status, _, stderr = run_cli(*arguments)
        assert status != 0
        assert stderr.startswith("Error: ")
        assert message in stderr
        assert len(stderr.splitlines()) == 1
