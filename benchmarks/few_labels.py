"""The few-label measurements on EuroSAT that `satclf study` does not make.

python benchmarks/few_labels.py $SATCLF_DATA feature_speed words ten_labels unlabelled rounds round_time
"""

import contextlib
import subprocess
import sys
import tempfile

import numpy as np
import pandas as pd
import rasterio
from common import DATA, load_eurosat, run_benchmarks, sample_per_class, time_call
from sklearn.pipeline import make_pipeline

import satclf
from satclf import fewlabel
from satclf.fewlabel import probes
from satclf.fewlabel.features import FeatureCache
from satclf.fewlabel.pools import load_pool
from satclf.fewlabel.self_training import SelfTraining
from satclf.models.backbones import RESNET18

DRAW_COUNT = 5


def measure_feature_speed():
    chips = load_eurosat()[0][:512]
    for build_probe in (probes.build_last_stage_probe, probes.build_middle_stage_probe):
        model = build_probe(chips, chips.classes)
        FeatureCache(rebuild=True).get_embeddings(model, chips[:8])
        _, seconds = time_call(FeatureCache(rebuild=True).get_embeddings, model, chips)
        print(f"{model.name}: {len(chips) / seconds:.0f} img/s")


def evaluate_visual_words():
    train, _, test = satclf.data.load(DATA / "eurosat_rgb").split(val=0, test=0.2)
    pipeline = make_pipeline(fewlabel.VisualWords(500), fewlabel.CLASSIFIERS["svm"]())
    print(f"500 words, SVM, 80/20: {pipeline.fit(train.pixels(), train.labels).score(test.pixels(), test.labels):.2%}")


def train_and_score(labelled, test, seed, unlabelled=None):
    """Return the model that `satclf train` saves for 300 chips or fewer, and its report. Folds only calibrate it."""
    refinement = unlabelled and SelfTraining(load_pool(unlabelled, labelled, seed, {}), RESNET18)
    model = satclf.train.fit(
        "pretrained", labelled, calibrate=False, seed=seed, refinement=refinement, verbose=False
    ).model
    return model, test and satclf.eval.evaluate(model, test)


def print_scores(title, compute_score):
    train, _, test = load_eurosat()
    pool, scores = train[np.sort(np.random.default_rng(0).permutation(len(train))[:10_000])], []
    for draw in range(DRAW_COUNT):
        scores.append(100 * compute_score(pool, test[::2], draw))
        print(f"{title}, draw {draw}: {scores[-1]:.1f}")
    print(f"{title}: {np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}")


def score_ten_labels(pool, test, draw):
    return train_and_score(sample_per_class(pool, 10, draw), test, draw)[1].accuracy


def score_unlabelled(pool, test, draw):
    return train_and_score(sample_per_class(pool, 20, draw), test, draw, pool)[1].macro_f1


def score_rounds(pool, test, draw):
    """Label 100 representative chips, then the 100 that their model suggests, and also learn from the rest."""
    labelled = pool[fewlabel.suggest(None, pool, 100, seed=draw).index]
    model = train_and_score(labelled, None, draw)[0]
    labelled += pool[fewlabel.suggest(model, pool, 100, exclude=labelled, seed=draw).index]
    return train_and_score(labelled, test, draw, pool)[1].macro_f1


def time_round():
    """Time the two commands of the second round, on a mosaic of 10,000 tiles."""
    tiles = load_eurosat()[0].drop_split()
    tiles = tiles[np.random.default_rng(0).permutation(len(tiles))[:10_000]]
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000), "tiled": True}
        with rasterio.open("scene.tif", "w", "GTiff", 6400, 6400, 3, dtype="uint8", **grid) as raster:
            raster.write(tiles.pixels().reshape(100, 100, 64, 64, 3).transpose(4, 0, 2, 1, 3).reshape(3, 6400, 6400))
        for arguments in (
            "suggest scene.tif --size 64 --out round1.csv",
            "train round1.csv --out run1",
            "suggest scene.tif --model run1 --exclude round1.csv --out round2.csv",
            "train round1.csv round2.csv --model run1 --out run2",
        ):
            command = [sys.executable, "-m", "satclf", *arguments.split()]
            print(f"{arguments}: {time_call(subprocess.run, command, check=True, capture_output=True)[1]:.0f} s")
            if arguments.startswith("suggest"):
                table = pd.read_csv(command[-1])
                rows = table["window_top"] // 64 * 100 + table["window_left"] // 64
                table.assign(label=tiles.table["label"].to_numpy()[rows]).to_csv(command[-1], index=False)


run_benchmarks(
    feature_speed=measure_feature_speed,
    words=evaluate_visual_words,
    ten_labels=lambda: print_scores("Accuracy at 10 labels a class", score_ten_labels),
    unlabelled=lambda: print_scores("Macro-F1 at 20 labels a class, with unlabelled chips", score_unlabelled),
    rounds=lambda: print_scores("Macro-F1 with 200 labels in two rounds", score_rounds),
    round_time=time_round,
)
