"""Calibration, review, drift and label errors, on EuroSAT's standard splits.

python benchmarks/trust.py $SATCLF_DATA full few_labels left_out flipped
"""

import tempfile
from pathlib import Path

import numpy as np
from common import DATA, load_eurosat, run_benchmarks, sample_per_class, time_call
from sklearn.metrics import roc_auc_score

import satclf
from satclf.eval import drift, evaluate

TRAIN, VAL, TEST = load_eurosat()


def measure_shipped():
    """Measure calibration, review and drift for the shipped model, after a round trip through .h5."""
    with tempfile.TemporaryDirectory() as directory:
        satclf.save(satclf.load("eurosat"), Path(directory, "model.h5"))
        model = satclf.load(Path(directory, "model.h5"))
        report = evaluate(model, TEST)
        _, seconds = time_call(report.save, page := Path(directory, "report.html"))
        print(repr(report), *report.trust, f"The page: {page.stat().st_size / 1e6:.2f} MB in {seconds:.1f} s", sep="\n")
    out_of_distribution_chips = {
        "VHR-10 crops": satclf.data.load(DATA / "vhr10/annotations.json"),
        "black": np.zeros((9, 64, 64, 3), "uint8"),
        "white": np.full((9, 64, 64, 3), 255, "uint8"),
        "noise": np.random.default_rng(0).integers(256, size=(200, 64, 64, 3), dtype="uint8"),
    }
    for name, chips in out_of_distribution_chips.items():
        print(f"{name}: {satclf.predict(model, chips)['review'].mean():.1%} marked for review")
    for factor in (1, 1.3, 0.7):
        print(f"brightness × {factor}: {drift(model, (TEST.pixels() * factor).clip(0, 255).astype('uint8'))}")


def measure_few_labels():
    """Measure review for models with 20 training and 50 validation labels per class."""
    for seed in range(3):
        train, val = sample_per_class(TRAIN, 20, seed), sample_per_class(VAL, 50, seed)
        print(evaluate(satclf.fewlabel.fit(train, val, seed=seed, verbose=False), TEST).trust[0])


def measure_novelty():
    """Measure how well novelty detects a held-out class, for the default model with 100 labels per class."""
    test = sample_per_class(TEST, 200)
    for held_out_class in ("Forest", "Highway", "Industrial"):
        classes = [name for name in TRAIN.classes if name != held_out_class]
        train, val = (sample_per_class(chips, 100) for chips in (TRAIN, VAL))
        train, val = (chips[chips.table["label"] != held_out_class].with_classes(classes) for chips in (train, val))
        model = satclf.train.fit("pretrained", train, val, verbose=False).model
        predictions = satclf.inference.get_predictor(model).predict_chips(test)
        is_held_out = test.table["label"] == held_out_class
        novelty_auroc = roc_auc_score(is_held_out, predictions.novelty)
        confidence_auroc = roc_auc_score(is_held_out, -predictions.probabilities.max(axis=1))
        print(f"{held_out_class} AUROC by novelty {novelty_auroc:.3f}, by confidence {confidence_auroc:.3f}")


def measure_label_errors():
    """Measure the recall of `label_errors`, with 5% of the training labels flipped."""
    rng, labels = np.random.default_rng(0), TRAIN.labels.copy()
    flipped_indices = rng.choice(len(labels), len(labels) // 20, replace=False)
    labels[flipped_indices] = (labels[flipped_indices] + rng.integers(1, 10, len(flipped_indices))) % 10
    noisy_chips = TRAIN.with_labels(labels, TRAIN.classes)
    model = satclf.train.fit("compact", noisy_chips, epochs=3, calibrate=False, verbose=False).model
    top_indices = satclf.eval.label_errors(model, noisy_chips).index[: len(flipped_indices)]
    print(f"{np.isin(flipped_indices, top_indices).mean():.1%} of the flipped labels are in the top 5% by suspicion")


run_benchmarks(
    full=measure_shipped, few_labels=measure_few_labels, left_out=measure_novelty, flipped=measure_label_errors
)
