import re
import runpy
import sys
from pathlib import Path

import pytest
from helpers import make_course_document, make_noise, make_xview_feature, write_image, write_json, write_raster

import satclf

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "examples"


@pytest.fixture
def run_example(tmp_path, monkeypatch, capsys):
    def run_script(name, *arguments, epoch_options=("--epochs", "1")):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments), *epoch_options])
        runpy.run_path(str(EXAMPLES_DIRECTORY / name))
        return capsys.readouterr().out

    return run_script


def parse_accuracies(stdout):
    return [float(text) / 100 for text in re.findall(r"accuracy ([\d.]+)%", stdout)]


@pytest.fixture
def colour_directory(colour_chips, tmp_path):
    for index, (pixels, label) in enumerate(zip(colour_chips.pixels(), colour_chips.labels, strict=True)):
        write_image(tmp_path / "colours" / ("red", "blue")[label] / f"{index}.png", pixels)
    return tmp_path / "colours"


def test_eurosat_example_learns(run_example, pattern_directory):
    stdout = run_example("eurosat.py", pattern_directory, "--model", "compact", epoch_options=("--epochs", "12"))
    assert parse_accuracies(stdout)[0] > 0.8


def test_plain_keras_example_agrees_with_keras(run_example, colour_directory):
    stdout = run_example("plain_keras.py", colour_directory, "--size", 18, epoch_options=("--epochs", "5"))
    keras_accuracy, satclf_accuracy = parse_accuracies(stdout)[:2]
    assert satclf_accuracy == pytest.approx(keras_accuracy, abs=1e-3)
    assert satclf_accuracy > 0.9


def test_compare_architectures_example_scores_each_architecture(run_example, colour_directory):
    stdout = run_example("compare_architectures.py", colour_directory, epoch_options=("--epochs", "2"))
    accuracies = {row.split()[0]: float(row.split()[1]) for row in stdout.splitlines()[2:]}
    assert list(accuracies) == ["inception", "vgg", "resnet"]
    assert min(accuracies.values()) > 0.8


def test_stl10_words_example_scores_each_classifier(run_example, pattern_directory):
    options = ["--words", 8, "--chips", 5, 30, "--detector", "dense"]
    stdout = run_example("stl10_words.py", pattern_directory, *options, epoch_options=())
    assert stdout.split()[:6] == ["classifier", "bayes", "forest", "logistic", "neighbours", "svm"]
    assert float(stdout.split()[-1]) > 0.4


def test_ship_tutorial_example_trains_and_saves_model(run_example, tmp_path):
    for index in range(40):
        pixels = make_noise((80, 80, 3), seed=index) // 4 + index % 2 * 150
        write_image(tmp_path / "ships" / f"{index % 2}__scene{index // 2}__-122.{index}_37.5.png", pixels)
    assert (
        parse_accuracies(run_example("ship_tutorial.py", tmp_path / "ships", epoch_options=("--epochs", "15")))[0] > 0.8
    )
    assert satclf.models.classes_of(satclf.load("ships.h5")) == ("no-ship", "ship")


@pytest.mark.parametrize("layout", ["geojson", "course"])
def test_xview_card_example_trains_on_either_layout(run_example, tmp_path, layout):
    label_by_file = {f"images/{index}.tif": ("Bus", "Truck")[index % 2] for index in range(30)}
    for index, name in enumerate(label_by_file):
        write_raster(tmp_path / name, make_noise((40, 40, 3), seed=index) // 4 + index % 2 * 150)
    features = [make_xview_feature(f"{index}.tif", (19, 23)[index % 2], "5,5,30,20") for index in range(30)]
    document = {"features": features} if layout == "geojson" else make_course_document(label_by_file, 40)
    labels = write_json(tmp_path / "boxes.json", document)
    assert (
        parse_accuracies(run_example("xview_card.py", labels, "--size", 32, epoch_options=("--epochs", "8")))[0] > 0.8
    )
    assert satclf.models.classes_of(satclf.load("xview.keras")) == ("Bus", "Truck")


def test_labelling_rounds_example_learns_from_all_rounds(run_example, colour_directory, random_resnet18, monkeypatch):
    monkeypatch.setattr(satclf.models.backbones, "get_weights_file", lambda _: str(random_resnet18))
    stdout = run_example("labelling_rounds.py", colour_directory, "--number", 16, epoch_options=("--epochs", "6"))
    assert re.findall(r"(\d+) labels", stdout) == ["16", "32", "48"]
    assert parse_accuracies(stdout)[-1] > 0.9
