import math

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import make_noise, write_raster

import satclf
from satclf import InputError, Notice, data, train
from satclf.inference import facts_of
from satclf.train.continuation import adapt_head, assign_unseen_splits


@pytest.fixture(scope="module")
def model_path(fit_result, tmp_path_factory):
    satclf.save(fit_result.model, path := tmp_path_factory.mktemp("saved") / "model.keras")
    return path


def test_new_head_keeps_the_weights_of_shared_classes(model_path, pattern_splits):
    test, original = pattern_splits[2], satclf.load(model_path)
    chips = test.with_labels(np.arange(len(test)) % 3, ["new", "Stripes", "blobs"])
    with pytest.warns(Notice, match="no longer predicts checks, rings"):
        adapted = adapt_head(satclf.load(model_path), chips)
    old, new = (np.log(model(test.values()[:8], training=True)) for model in (original, adapted))
    np.testing.assert_allclose(new[:, 1] - new[:, 2], old[:, 3] - old[:, 0], atol=1e-3)
    assert facts_of(adapted).digest == facts_of(original).digest


def test_fit_continues_onto_other_classes_and_validates_on_unseen_chips(
    model_path, pattern_chips, pattern_splits, tmp_path
):
    chips = pattern_chips.with_labels((pattern_chips.labels == 3).astype(int), ["other", "lines"])
    result = train.fit(model_path, chips, epochs=3, out=tmp_path, verbose=False)
    assert facts_of(tmp_path).classes == ("other", "lines")
    assert 0 < result.val_chips <= len(pattern_splits[2]) / 2
    new_chips = data.synthetic(20, side=24, seed=5)
    assert ((satclf.predict(tmp_path, new_chips)["label"] == "lines") == (new_chips.labels == 3)).mean() > 0.9


def test_known_chips_shorten_the_run_unless_the_head_is_new(model_path, pattern_splits):
    def count_epochs(chips):
        stop = keras.callbacks.LambdaCallback(on_train_begin=lambda _: setattr(stop.model, "stop_training", True))
        return train.fit(model_path, chips, calibrate=False, callbacks=[stop], verbose=False).plan.epochs

    known, unseen = (chips.drop_split()[::2][:20] for chips in (pattern_splits[0], pattern_splits[2]))
    full_count = math.ceil(140 / 20**0.4)
    assert count_epochs(known[:5] + unseen[:15]) == math.ceil(0.75 * full_count)
    known = known.with_labels(np.arange(20) % 4, known.classes)
    assert count_epochs(known) == math.ceil(0.4 * full_count)
    assert count_epochs(known.with_labels(np.arange(20) % 2, ["even", "odd"])) == full_count


@pytest.mark.parametrize("folds", [None, 2])
def test_run_scores_only_chips_that_the_model_never_saw(model_path, pattern_chips, pattern_splits, folds):
    report = train.run(str(model_path), pattern_chips, None, folds=folds, epochs=1, verbose=False)
    assert set(report.chips.table["id"]) <= set(pattern_splits[2].table["id"])
    assert report.accuracy > 0.7
    assert not report.alerts


def test_held_out_windows_never_overlap_known_ones(tmp_path):
    scene, lefts = write_raster(tmp_path / "a.tif", make_noise((16, 1000, 3))), np.arange(0, 984, 12)
    windows = {"window_left": lefts, "window_top": 0, "window_width": 16, "window_height": 16}
    chips = data.load(pd.DataFrame({"file": str(scene), "label": lefts // 12 % 2, **windows}))
    is_known = np.arange(len(chips)) % 10 == 0
    indices = assign_unseen_splits(chips, is_known, 0.2, 0.2, 0, None).indices
    assert (indices[is_known] == 0).all()
    assert abs(lefts[indices > 0, None] - lefts[indices == 0]).min() >= 16


def test_unusable_starting_points_are_refused(model_path, pattern_splits, tmp_path):
    chips = pattern_splits[0]
    with pytest.raises(InputError, match="none is left for the test"):
        train.run(model_path, chips, None)
    with pytest.raises(InputError, match="takes no zoom"):
        train.fit(model_path, chips, model_options={"zoom": 2})
    with pytest.raises(InputError, match=r"Choose from .* a run directory"):
        train.fit("run7", chips)
    with pytest.raises(FileNotFoundError):
        train.fit(tmp_path / "missing.keras", chips)


def test_shipped_model_continues_from_the_command_line(run_cli, pattern_directory, tmp_path):
    options = ["--classes", "rings,blobs", "--model", "eurosat", "--epochs", 1, "--val", 0.4, "--test", 0.4]
    assert run_cli("train", pattern_directory, *options, "--out", tmp_path)[0] == 0
    assert (facts_of(tmp_path).classes, facts_of(tmp_path).input.resolution) == (("rings", "blobs"), None)
