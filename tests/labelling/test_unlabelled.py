import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import satclf
from satclf import InputError, data, fewlabel
from satclf.fewlabel import pools, self_training


def write_table(labelled_rows):
    """Write a row for each valid tile of the scene, with labels in `labelled_rows` of tiles."""
    rows = [
        ("scene.tif", ("red" if left < 80 else "blue") if top // 20 in labelled_rows else None, left, top, 20, 20)
        for top in range(0, 120, 20)
        for left in range(20, 160, 20)
    ]
    columns = ["file", "label", "window_left", "window_top", "window_width", "window_height"]
    pd.DataFrame(rows, columns=columns).to_csv("labels.csv", index=False)
    return data.load("labels.csv")


def test_scene_pool_has_no_labelled_or_nodata_tile(scene_pixels):
    pool = pools.load_pool("scene.tif", write_table([0, 5]).labelled(), 0, {})
    expected = [scene_pixels[y : y + 20, x : x + 20] for y in range(20, 100, 20) for x in range(20, 160, 20)]
    assert sorted(chip.tobytes() for chip in pool.pixels()) == sorted(chip.tobytes() for chip in expected)


def test_pool_is_conformed_to_selected_bands_before_exclusion(scene_pixels):
    write_table([0, 5])
    labelled = data.load("labels.csv", bands=["blue", "red"]).labelled()
    assert len(pools.load_pool("scene.tif", labelled, 0, {})) == 28
    assert len(pools.load_pool(data.from_arrays(labelled.pixels(), bands=labelled.bands), labelled, 0, {})) == 0


def test_train_self_trains_every_fold_on_a_scene(run_cli, scene_pixels, monkeypatch):
    monkeypatch.setattr(self_training, "PROBE_WEIGHTS", (0.5, 0))
    monkeypatch.setattr(self_training, "SELF_TRAINING_SAMPLES", 100)
    write_table([0, 5])
    options = "--unlabelled", "scene.tif", "--folds", 2, "--split-by", "random", "--epochs", 6, "--stages", 1
    assert run_cli("train", "labels.csv", *options)[0] == 0
    assert json.loads(Path("run/metrics.json").read_text())["n"] == 14
    assert "then self-training on 28 unlabelled chips" in Path("run/MODEL_CARD.md").read_text()
    assert "Each fold had only self-training on 14 unlabelled chips" in Path("run/report.html").read_text()
    assert round(satclf.inference.facts_of("run").input.resolution) == 10


@pytest.mark.parametrize(
    ("labelled_rows", "options", "expected_count"), [([0], [], 35), ([0], ["--unlabelled", "none"], 0), ([0, 1], [], 0)]
)
def test_many_unlabelled_rows_are_used_by_default(
    run_cli, scene_pixels, monkeypatch, labelled_rows, options, expected_count
):
    pool_sizes = []

    def record_pool_size(*_, refinement=None, **__):
        pool_sizes.append(len(refinement.pool) if refinement else 0)

    monkeypatch.setattr(pools, "MIN_UNLABELLED_COUNT", 20)
    monkeypatch.setattr(satclf.train, "run", record_pool_size)
    write_table(labelled_rows)
    run_cli("train", "labels.csv", *options)
    assert pool_sizes == [expected_count]


def test_pool_with_other_bands_is_refused_before_training(colour_chips):
    pool = data.from_arrays(np.ones((4, *colour_chips.shape[:2], 5), "uint8"))
    with pytest.raises(InputError, match="bands"):
        fewlabel.run("compact", colour_chips, None, pool)
