"""Accuracy on real data. Each run prints a line, and each benchmark the means over its seeds.

python benchmarks/accuracy.py $SATCLF_DATA architectures ships ships_apart default_model
python benchmarks/accuracy.py $SATCLF_DATA balance extreme_imbalance small_boxes

Benchmarks that select a default (balance, default_model) evaluate on validation chips, and the others on test chips.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import pandas as pd
from common import DATA, load_eurosat, sample_per_class
from PIL import Image
from sklearn.model_selection import train_test_split

import satclf.train  # Subpackages are imported on first use, which must not be timed.

SEEDS = range(3)
SHIP_MODELS = (("ship", "rmsprop"), ("ship", "fast"), ("compact", "fast"))


class StopAboveAccuracy(keras.callbacks.Callback):
    def __init__(self, accuracy):
        self.accuracy = accuracy

    def on_epoch_end(self, epoch, logs):
        self.model.stop_training = logs["val_accuracy"] > self.accuracy


def fit_and_evaluate(setting, model, train, evaluation_chips, val=None, **options):
    start_time = time.perf_counter()
    result = satclf.train.fit(model, train, val, calibrate=False, verbose=False, **options)
    seconds = time.perf_counter() - start_time
    return evaluate_model(
        f"{model}, {setting}", result.model, evaluation_chips, epochs=len(result.history), seconds=seconds
    )


def evaluate_model(setting, model, chips, **extra_columns):
    report = satclf.eval.evaluate(model, chips)
    row = {"setting": setting, "accuracy": 100 * report.accuracy, "macro_recall": 100 * report.macro_recall}
    row |= extra_columns
    print(*(f"{value:.2f}" if isinstance(value, float) else value for value in row.values()), sep=" | ", flush=True)
    return row


def compare_architectures():
    train, val, test = load_eurosat()
    for model in ("inception", "vgg", "resnet"):
        yield fit_and_evaluate("fast", model, train, test, val, epochs=3)
        callbacks = [StopAboveAccuracy(0.865)]
        yield fit_and_evaluate("adam", model, train, test, val, recipe="adam", epochs=10, callbacks=callbacks)


def measure_ships_random_split():
    chips = satclf.data.load(DATA / "shipsnet")
    train, test = (chips[indices] for indices in train_test_split(range(len(chips)), test_size=0.25, random_state=42))
    for model, recipe in SHIP_MODELS:
        for seed in SEEDS:
            yield fit_and_evaluate(recipe, model, train, test, recipe=recipe, seed=seed)


def measure_ships_disjoint_splits():
    chips = satclf.data.load(DATA / "shipsnet")
    for method in ("group", "space"):
        train, _, test = chips.split(val=0, test=0.25, by=method)
        for model, recipe in SHIP_MODELS:
            yield fit_and_evaluate(f"{recipe}, by {method}", model, train, test, recipe=recipe, epochs=10)


def measure_balance():
    """Classes from 512 chips down to 16: xView's 32 to 1, in another order for each seed."""
    train, val, _ = load_eurosat()
    for seed in SEEDS:
        counts = np.random.default_rng(seed).permutation(np.geomspace(512, 16, 10).round().astype(int))
        subset = sample_per_class(train, counts, seed)
        model = satclf.train.fit("pretrained", subset, seed=seed, calibrate=False, verbose=False).model
        yield evaluate_model("balance=True", model, val)
        model.get_layer("head").offsets.assign(np.zeros(10))  # `balance=False` changes only these offsets.
        yield evaluate_model("balance=False", model, val)


def measure_extreme_imbalance():
    """2,400 chips of one class, 50 of eight others and 1 of the last. The test chips have a quarter of those counts."""
    chips = satclf.data.load(DATA / "eurosat_rgb")
    for seed in SEEDS:
        train, _, test = chips.split(val=0, test=0.2, seed=seed)
        large_classes = np.flatnonzero(np.bincount(train.labels) >= 2400)
        counts = np.roll([2400, *[50] * 8, 1], large_classes[seed])
        model = satclf.train.fit("pretrained", sample_per_class(train, counts, seed), seed=seed, verbose=False).model
        yield evaluate_model("2,400 : 50 : 1", model, sample_per_class(test, np.ceil(counts / 4).astype(int), seed))


def measure_small_boxes():
    """VHR-10, shrunk so that boxes are 10 to 30 pixels wide. One class has 90% of them, and some have one or two."""
    document = json.loads((DATA / "vhr10/annotations.json").read_text())
    boxes = pd.DataFrame(document["annotations"])
    widths = boxes["bbox"].str[2]
    scales = (20 / widths.groupby(boxes["image_id"]).median()).clip(upper=1)
    boxes = boxes[(widths * boxes["image_id"].map(scales)).between(10, 30)]
    with tempfile.TemporaryDirectory() as directory:
        for image in document["images"]:
            size = [round(image[axis] * scales.get(image["id"], 1)) for axis in ("width", "height")]
            resized = Image.open(DATA / "vhr10/images" / image["file_name"]).resize(size)
            resized.save(Path(directory, image["file_name"]))
        for seed in SEEDS:
            rng = np.random.default_rng(seed)
            (majority_id, majority_count), *minorities = boxes["category_id"].value_counts().items()
            fractions = rng.permutation([0.35, 0.25, 0.15, 0.1, 0.05, 0.04, 0.02, 0.02, 0.02])
            counts = dict(zip(dict(minorities), np.ceil(fractions * majority_count / 10).astype(int), strict=True))
            counts[majority_id] = majority_count
            shuffled = boxes.sample(frac=1, random_state=seed)
            selected = shuffled[shuffled.groupby("category_id").cumcount() < shuffled["category_id"].map(counts)]
            path = Path(directory, "annotations.json")
            path.write_text(json.dumps(document | {"annotations": selected.to_dict("records")}))
            chips = satclf.data.load(path)
            report = satclf.train.run("pretrained", chips, f"{directory}/{seed}", seed=seed, verbose=False)
            print(sorted(map(int, counts.values())), end=" ")
            yield evaluate_model("small boxes", report.model, report.chips)


def compare_default_models():
    splits_by_name = {
        "EuroSAT": load_eurosat(),
        "ShipsNet": satclf.data.load(DATA / "shipsnet").split(by="group"),
        "VHR-10": satclf.data.load(DATA / "vhr10/annotations.json").split(),
    }
    for name, (train, val, _) in splits_by_name.items():
        for size, chips in (("20 per class", sample_per_class(train, 20)), ("full", train)):
            if (name, size) != ("EuroSAT", "full"):  # time_to_accuracy.py measures that case.
                for model in ("pretrained", "compact"):
                    yield fit_and_evaluate(f"{name}, {size}", model, chips, val)


BENCHMARKS = {
    "architectures": compare_architectures,
    "ships": measure_ships_random_split,
    "ships_apart": measure_ships_disjoint_splits,
    "balance": measure_balance,
    "extreme_imbalance": measure_extreme_imbalance,
    "small_boxes": measure_small_boxes,
    "default_model": compare_default_models,
}
for name in sys.argv[2:]:
    print(pd.DataFrame(BENCHMARKS[name]()).groupby("setting", sort=False).mean().round(2).to_string(), flush=True)
