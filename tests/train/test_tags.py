"""Several tags a chip, from the table to the map. A tag is present where its quadrant is bright."""

import json

import keras
import numpy as np
import pandas as pd
import pytest
import rasterio
from helpers import UTM, make_mosaic, make_noise, write_image, write_raster
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import satclf
from satclf import InputError, data, models
from satclf.eval import compare, evaluate, score
from satclf.eval.thresholds import find_tag_thresholds
from satclf.inference import facts_of

TAGS = ["cars", "sand", "trees", "water"]
COLOURS = np.array([[1, 0, 0], [1, 1, 0], [0, 1, 0], [0, 0, 1]], "uint8") * 180


def make_tagged_chips(count, seed=0, size=20):
    tags = np.random.default_rng(seed).random((count, 4)) < [0.5, 0.15, 0.4, 0.3]
    patches = (tags[..., None] * COLOURS).reshape(count, 2, 2, 3).repeat(size // 2, 1).repeat(size // 2, 2)
    return data.from_arrays(make_noise((count, size, size, 3), seed=seed) // 4 + patches, tags, classes=TAGS)


@pytest.fixture(scope="module")
def model():
    return satclf.train.fit("compact", make_tagged_chips(240), make_tagged_chips(120, 1), epochs=8, verbose=False).model


@pytest.fixture(scope="module")
def chips():
    return make_tagged_chips(60, seed=2)


def test_metrics_equal_scikit_learn():
    rng = np.random.default_rng(0)
    labels = rng.random((400, 4)) < [0.5, 0.1, 0.3, 0.7]
    probabilities = (0.3 * labels + 0.7 * rng.random(labels.shape)).round(1)  # Rounding makes ties.
    report, predictions = score(labels, probabilities, TAGS), probabilities >= 0.5
    expected = {
        "mean_average_precision": metrics.average_precision_score(labels, probabilities),
        "micro_f1": metrics.f1_score(labels, predictions, average="micro"),
        "macro_f1": metrics.f1_score(labels, predictions, average="macro"),
        "macro_recall": metrics.recall_score(labels, predictions, average="macro"),
        "macro_precision": metrics.precision_score(labels, predictions, average="macro"),
        "accuracy": metrics.accuracy_score(labels, predictions),
    }
    assert report.headline == pytest.approx(expected)
    np.testing.assert_allclose(
        np.diag(report.confusion_normalised), metrics.recall_score(labels, predictions, average=None)
    )
    weights = np.bincount(np.random.default_rng(0).integers(400, size=400), minlength=400)
    first_sample = report.sample_metrics().iloc[0]
    assert first_sample["mean_average_precision"] == pytest.approx(
        metrics.average_precision_score(labels, probabilities, sample_weight=weights)
    )
    assert first_sample["macro_f1"] == pytest.approx(
        metrics.f1_score(labels, predictions, average="macro", sample_weight=weights)
    )
    assert compare(report, score(labels, labels, TAGS)).loc["micro_f1", "low"] > 0


@given(seed=st.integers(0, 99))
def test_split_is_stratified_for_every_tag(seed):
    tags = np.random.default_rng(seed).random((300, 5)) < [0.6, 0.3, 0.1, 0.05, 0.02]
    subsets = data.from_arrays(make_noise((300, 4, 4, 1)), tags).split(seed=seed)
    for subset, fraction in zip(subsets, (0.6, 0.2, 0.2), strict=True):
        assert abs(len(subset) - 300 * fraction) <= 6
        np.testing.assert_allclose(subset.labels.sum(axis=0), fraction * tags.sum(axis=0), atol=3)
        assert (subset.labels.any(axis=0) | (tags.sum(axis=0) < 3)).all()


def test_threshold_maximises_f1_and_is_shrunk_for_rare_tag():
    labels = np.column_stack([np.arange(2000) < 990, np.arange(2000) < 10])
    np.testing.assert_allclose(find_tag_thresholds(0.1 + 0.2 * labels, labels), [0.203, 0.35])


def test_model_predicts_evaluates_and_reports_tags(model, chips, tmp_path):
    report, table = evaluate(model, chips, robust=True), satclf.predict(model, chips)
    assert report.mean_average_precision > 0.99
    assert (table["label"] == chips.table["label"]).mean() == report.accuracy > 0.9
    assert table.filter(like="p_").sum(axis=1).max() > 2
    assert (~table["review"]).mean() == report.automatic_share > 0.5
    for suffix in ("html", "json", "csv", "png", "md"):
        report.save(tmp_path / f"report.{suffix}")
    assert json.loads((tmp_path / "report.json").read_text())["micro_f1"] == report.micro_f1
    assert evaluate(model, chips.with_classes(TAGS[::-1])).headline == report.headline


@pytest.mark.parametrize("name", ["a.h5", "a.keras", "a.onnx"])
def test_saved_model_keeps_its_tags_and_thresholds(model, chips, tmp_path, name):
    (satclf.export if name == "a.onnx" else satclf.save)(model, tmp_path / name)
    assert facts_of(satclf.load(tmp_path / name)).task == facts_of(model).task != satclf.tasks.Task.create(TAGS, True)
    expected, actual = (satclf.predict(each, chips) for each in (model, tmp_path / name))
    pd.testing.assert_frame_equal(expected, actual, atol=1e-4)


def test_map_has_band_for_each_tag(model, chips, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(chips.pixels(), 6), **UTM)
    outputs = {"geojson": tmp_path / "a.geojson", "preview": tmp_path / "a.png"}
    result, expected = (
        satclf.scene.classify(model, scene, tmp_path / "a.tif", verbose=False, **outputs),
        evaluate(model, chips),
    )
    with rasterio.open(result) as dataset:
        assert list(dataset.descriptions) == TAGS
        assert dataset.read_masks().all()
        np.testing.assert_array_equal(dataset.read().reshape(4, -1).T, expected.predictions)
    np.testing.assert_allclose(result.areas["share"], expected.predictions.mean(axis=0), rtol=1e-3)
    assert {
        feature["properties"]["label"] for feature in json.loads(outputs["geojson"].read_text())["features"]
    } == set(TAGS)


@pytest.mark.parametrize("name", [name for name in models.ARCHITECTURES if name != "pixel"])
def test_every_architecture_has_independent_outputs(name, random_resnet18):
    options = {"backbone": random_resnet18, "stages": 1} if name == "pretrained" else {}
    model = models.build(name, (32, 32, 3), 2, multilabel=True, **options)
    model.get_layer("logits").bias.assign([50, 50])
    np.testing.assert_allclose(model(np.zeros((1, 32, 32, 3), "float32")), [[1, 1]], atol=0.01)


def test_built_and_plain_models_adopt_tags(chips):
    network = keras.Sequential([keras.Input(chips.shape), keras.layers.Flatten(), keras.layers.Dense(4, "sigmoid")])
    for model in (models.ship(chips.shape, 4), network):
        options = {"epochs": 12, "augment": False, "normalise": True, "verbose": False}
        result = satclf.train.fit(model, make_tagged_chips(200), **options)
        assert evaluate(result.model, chips).mean_average_precision > 0.98


@pytest.mark.parametrize("options", [[], ["--folds", 2]])
def test_command_trains_on_table_of_tags(run_cli, tmp_path, options):
    chips = make_tagged_chips(150)
    for index, pixels in enumerate(chips.pixels()):
        write_image(tmp_path / f"{index}.png", pixels)
    table = pd.DataFrame(chips.labels, [f"{index}.png" for index in range(150)], TAGS)
    table.to_csv(tmp_path / "tags.csv", index_label="file")
    assert "150 readable chips" in run_cli("inspect", tmp_path / "tags.csv")[1]
    arguments = ("--model", "compact", "--epochs", 10, "--out", tmp_path / "run", *options)
    assert run_cli("train", tmp_path / "tags.csv", *arguments)[0] == 0
    assert json.loads((tmp_path / "run/metrics.json").read_text())["mean_average_precision"] > 0.9


def test_single_label_calls_refuse_tags(model, chips, fit_result):
    for call in (satclf.fewlabel.probe, satclf.fewlabel.study, lambda each: satclf.eval.label_errors(model, each)):
        with pytest.raises(InputError, match="one label a chip"):
            call(chips)
    with pytest.raises(InputError, match="predicts one class"):
        evaluate(fit_result.model, chips)
