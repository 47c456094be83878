import sqlite3

import numpy as np
import pandas as pd
import pytest
from helpers import make_noise, write_image, write_split_directories
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import satclf
from satclf import InputError, data, fewlabel, models
from satclf.fewlabel import methods, probes, pseudo_labels, self_training
from satclf.fewlabel.features import FeatureCache
from satclf.fewlabel.linear import fit_logistic_regression


def test_colour_statistics_match_numpy():
    pixels = make_noise((3, 9, 7, 2))
    band = pixels[1, ..., 1]
    expected = [band.mean(), band.std(), *np.percentile(band, [10, 50, 90]), *np.histogram(band, 16, (0, 256))[0] / 63]
    np.testing.assert_allclose(fewlabel.ColourStatistics().fit_transform(pixels)[1, 21:], expected, rtol=1e-5)


@pytest.mark.parametrize("detector", ["dense", "sift", "harris"])
def test_visual_words_classify_patterns_and_accept_blank_chip(detector):
    train, test = data.synthetic(25, side=40), data.synthetic(10, side=40, seed=1)
    pipeline = clone(make_pipeline(fewlabel.VisualWords(20, detector), fewlabel.CLASSIFIERS["svm"]()))
    assert pipeline.fit(train.pixels(), train.labels).score(test.pixels(), test.labels) > 0.5
    frequencies = pipeline[0].transform(np.zeros((1, 40, 40, 3), "uint8")) ** 2
    assert frequencies.sum() == pytest.approx(int(detector == "dense"))


@pytest.mark.parametrize("classifier", fewlabel.CLASSIFIERS)
def test_visual_word_classifier_exceeds_chance_accuracy(pattern_splits, classifier):
    train, val, test = pattern_splits
    classify = methods.fit_visual_words(train, val, fewlabel.Setting(words=20, classifier=classifier))
    assert np.mean(classify(test).argmax(axis=1) == test.labels) > 0.45


@pytest.mark.parametrize("class_indices", [[0, 2], [0, 1, 3]])
def test_logistic_regression_matches_scikit_learn_with_absent_classes(class_indices):
    features, labels = np.random.default_rng(0).normal(3, [1, 2, 3], (60, 3)), np.resize(class_indices, 60)
    kernel, bias = fit_logistic_regression(features, labels, 4, None)
    odds = np.exp(features @ kernel + bias)
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(alpha=10))
    expected = pipeline.fit(features, labels).predict_proba(features)
    np.testing.assert_allclose((odds / odds.sum(axis=1, keepdims=True))[:, class_indices], expected, atol=1e-5)


def test_probe_is_calibrated_and_supports_saving_and_grad_cam(colour_chips, random_resnet18, tmp_path):
    model = fewlabel.probe(colour_chips[:20], colour_chips[20:60], backbone=random_resnet18, augment=False)
    model.save(tmp_path / "a.h5")
    table = satclf.predict(tmp_path / "a.h5", colour_chips[60:])
    assert table["label"].tolist() == colour_chips[60:].table["label"].tolist()
    assert not table["review"].all()
    assert satclf.eval.grad_cam(model, colour_chips[:1]).shape == (1, 18, 18)


def test_probe_of_large_chips_supports_scene_detection(random_resnet18, tmp_path):
    model = probes.build_middle_stage_probe(data.from_arrays(make_noise((1, 128, 128, 3))), ["a", "b"], random_resnet18)
    scene = write_image(tmp_path / "a.png", pixels := make_noise((128, 128, 3)))
    expected = model(pixels[None]).numpy()[0]
    detections = satclf.scene.find(model, scene, "ab"[expected.argmax()], threshold=0.5, verbose=False)
    np.testing.assert_allclose(detections["score"], [expected.max()], atol=0.01)


def test_last_stage_probe_applies_torchvision_transform(colour_chips, random_resnet18):
    model = probes.build_last_stage_probe(colour_chips, 2, random_resnet18)
    shapes = [model.get_layer(name).output.shape[1:] for name in ("zoom", "crop", "embedding")]
    assert shapes == [(256, 256, 3), (224, 224, 3), (512,)]
    np.testing.assert_allclose(model.layers[1].mean.numpy() / 255, [0.485, 0.456, 0.406], rtol=1e-6)


def test_feature_cache_ignores_stale_and_corrupt_rows(colour_chips, random_resnet18, tmp_path, monkeypatch):
    monkeypatch.setenv("SATCLF_CACHE", str(tmp_path))
    model = models.pretrained(colour_chips.shape, 2, backbone=random_resnet18, stages=1)

    def query_cache(chips=colour_chips[:4], rebuild=False):
        cache = FeatureCache(rebuild)
        return cache.get_embeddings(model, chips), cache.saved_seconds > 0

    expected, is_hit = query_cache()
    assert not is_hit
    np.testing.assert_equal(query_cache(), (expected, True))
    np.testing.assert_equal(query_cache(rebuild=True), (expected, False))
    assert not query_cache(data.from_arrays(colour_chips.pixels()[:4] + 1))[1]
    (path,) = tmp_path.rglob("*.sqlite")
    with sqlite3.connect(path) as connection:
        connection.execute("UPDATE chip SET features = zeroblob(256)")
    connection.close()
    np.testing.assert_equal(query_cache(), (expected, False))
    path.write_text("corrupt" * 99)
    np.testing.assert_equal(query_cache(), (expected, False))
    for weight in (model.layers[1].mean, model.get_layer("stem").beta):
        weight.assign(weight + 1)
        assert not query_cache()[1]


@pytest.mark.parametrize("network", ["cnn", "last stage", "three stages"])
def test_network_overfits_one_batch(network, random_resnet18):
    batch = data.from_arrays(make_noise((8, 16, 16, 3)), np.arange(8) % 4)
    options = {"backbone": random_resnet18} | ({"stages": 4, "freeze": 3} if network == "last stage" else {})
    model = methods.build_small_cnn(batch) if network == "cnn" else models.pretrained(batch.shape, 4, **options)
    history = satclf.train.fit(model, batch, recipe="adam", epochs=15, augment=False, verbose=False).history
    assert history["accuracy"].iloc[-1] == 1


def test_label_propagation_corrects_misclassified_point():
    points = np.random.default_rng(0).normal(size=(60, 5)) + 8 * (np.arange(60) % 2)[:, None]
    probabilities = np.eye(2)[np.arange(60) % 2]
    probabilities[10] = [0.2, 0.8]
    propagated = pseudo_labels.propagate_labels(points, probabilities, np.arange(4) % 2)
    assert propagated.argmax(axis=1).tolist() == [0, 1] * 30


def test_regression_corrects_a_scattered_error_and_keeps_a_rare_class():
    labels = np.repeat([0, 1, 3], [200, 200, 4])
    points = np.eye(4)[labels] + np.random.default_rng(0).normal(0, 0.1, (len(labels), 4))
    probabilities = np.eye(4)[labels]
    probabilities[0] = [0, 1, 0, 0]
    smoothed = pseudo_labels.smooth_by_regression(points, probabilities)
    np.testing.assert_array_equal(smoothed.argmax(axis=1), labels)
    np.testing.assert_allclose(smoothed.sum(axis=1), 1)


def test_fit_learns_from_unlabelled_chips_and_ignores_their_labels(colour_chips, random_resnet18, monkeypatch):
    monkeypatch.setattr(self_training, "SELF_TRAINING_SAMPLES", 500)
    monkeypatch.setattr(self_training, "PROBE_WEIGHTS", (0.5,))
    train, val, pool = colour_chips[:8], colour_chips[8:28], colour_chips[28:]
    mislabelled, labelled, supervised = (
        fewlabel.fit(train, val, unlabelled, backbone=random_resnet18, zoom=1, epochs=4, verbose=False)
        for unlabelled in (pool.with_labels(1 - pool.labels, pool.classes), pool, None)
    )
    assert satclf.eval.evaluate(mislabelled, pool).accuracy == 1
    np.testing.assert_equal(mislabelled.get_weights(), labelled.get_weights())
    assert not np.allclose(labelled.get_layer("logits").kernel, supervised.get_layer("logits").kernel)


def test_fit_excludes_labelled_and_held_out_chips_from_pool(colour_chips, random_resnet18, tmp_path, monkeypatch):
    pools = []
    monkeypatch.setattr(self_training.SelfTraining, "__call__", lambda self, *_: pools.append(self.pool))
    chips = data.load(write_split_directories(tmp_path, colour_chips, train=12, val=4, test=8))
    train, val, _ = chips.split()
    fewlabel.fit(train[::3], val, chips, backbone=random_resnet18, zoom=1, epochs=1, verbose=False)
    assert set(pools[0].table["id"]) == set(train.table["id"]) - set(train[::3].table["id"])


def test_suggest_without_model_selects_diverse_non_blank_chips(colour_chips, random_resnet18, tmp_path):
    red_pixels, blue_pixels = colour_chips.pixels()[::2], colour_chips.pixels()[1:7:2]
    pixels = np.concatenate([red_pixels, blue_pixels, np.zeros((5, 18, 18, 3), "uint8")])
    pool = data.from_arrays(pixels, groups=np.arange(56) // 4)
    suggestions = fewlabel.suggest(None, pool, 4, tmp_path / "next.csv", backbone=random_resnet18)
    assert suggestions.index.is_unique
    for seed in range(5):  # Four random chips include one of the three blue ones 22% of the time.
        assert 48 <= fewlabel.suggest(None, pool, 4, backbone=random_resnet18, seed=seed).index.max() < 51
    reloaded = data.load((tmp_path / "next.csv").rename(tmp_path / "done.csv"))
    np.testing.assert_array_equal(reloaded.pixels(), pixels[suggestions.index])
    assert reloaded.table["group"].astype(int).tolist() == list(suggestions.index // 4)
    with pytest.raises(InputError, match=r"next-chips.* already exists"):
        fewlabel.suggest(None, pool, 4, tmp_path / "next.csv")


def test_suggest_selects_uncertain_chips_and_writes_loadable_table(fit_result, pattern_directory, tmp_path):
    suggestions = fewlabel.suggest(fit_result.model, pattern_directory, 6, tmp_path / "next.csv")
    confidence = satclf.predict(fit_result.model, pattern_directory)["confidence"]
    assert confidence[suggestions.index].max() < confidence.median()
    table = pd.read_csv(tmp_path / "next.csv")
    table.assign(label=["sea", "land"] * 3).to_csv(tmp_path / "next.csv", index=False)
    chips = data.load(tmp_path / "next.csv")
    assert chips.labels.tolist() == [1, 0] * 3
    np.testing.assert_array_equal(chips.pixels(), data.load(pattern_directory).pixels(suggestions.index))
    with pytest.raises(InputError, match="already exists"):
        fewlabel.suggest(fit_result.model, pattern_directory, 6, tmp_path / "next.csv")
