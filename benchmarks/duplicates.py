"""The recall, false positives and time of the duplicate search.

python benchmarks/duplicates.py $SATCLF_DATA eurosat shipsnet ucmerced speed

`tuning` runs on EuroSAT's training and validation lists, on which the thresholds were chosen.
"""

import io

import numpy as np
from common import DATA, run_benchmarks, time_call
from PIL import Image, ImageEnhance

import satclf
from satclf.data.duplicates import find_duplicate_sets
from satclf.data.orientation import apply_orientation


def compress_chip(chip, quality):
    Image.fromarray(chip).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def reorient_chip(chip, rng):
    """Return `chip` in one of its seven other orientations."""
    return apply_orientation(chip[None], int(rng.integers(1, 8)))[0]


def rescale_chip(chip, factor):
    image = Image.fromarray(chip)
    return np.asarray(image.resize([round(length * factor) for length in image.size]).resize(image.size))


TRANSFORMS = {
    "JPEG q90": lambda chip, rng: compress_chip(chip, 90),
    "reoriented, then q90": lambda chip, rng: compress_chip(reorient_chip(chip, rng), 90),
    "q90, then reoriented": lambda chip, rng: reorient_chip(compress_chip(chip, 90), rng),
    "JPEG q75": lambda chip, rng: compress_chip(chip, 75),
    "reoriented, then q75": lambda chip, rng: compress_chip(reorient_chip(chip, rng), 75),
    "q75, then reoriented": lambda chip, rng: reorient_chip(compress_chip(chip, 75), rng),
    "reoriented": reorient_chip,
    "brightened by 20%": lambda chip, rng: np.asarray(ImageEnhance.Brightness(Image.fromarray(chip)).enhance(1.2)),
    "rescaled by 1.5 and back": lambda chip, rng: rescale_chip(chip, 1.5),
    "rescaled by 0.75 and back": lambda chip, rng: rescale_chip(chip, 0.75),
}


def count_joined_chips(set_ids, source_indices):
    """Return how many chips are in a set that has more than one source chip."""
    source_counts = np.bincount(np.unique(np.column_stack([set_ids, source_indices]), axis=0)[:, 0])
    return int((source_counts[set_ids] > 1).sum())


def measure_searches(chips, indices):
    """Add a copy of each chip at `indices` to all of `chips`, for one transform at a time."""
    originals = chips.pixels()
    print(f"{len(indices):,} copies among {len(chips):,} chips. Recall (chips joined to a distinct chip):")
    for name, pixels in {"originals": originals, "all at q75": [compress_chip(chip, 75) for chip in originals]}.items():
        set_ids = find_duplicate_sets(satclf.data.from_arrays(np.asarray(pixels)))
        print(f"  {name}: ({count_joined_chips(set_ids, np.arange(len(chips)))})")
    for name, transform in TRANSFORMS.items():
        rng = np.random.default_rng(0)
        copies = [transform(originals[index], rng) for index in indices]
        set_ids = find_duplicate_sets(satclf.data.from_arrays(np.concatenate([originals, copies])))
        recall = np.mean(set_ids[indices] == set_ids[len(chips) :])
        print(f"  {name}: {recall:.2%} ({count_joined_chips(set_ids, np.r_[: len(chips), indices])})")


def load_eurosat():
    return satclf.data.read_lists(satclf.data.load(DATA / "eurosat_rgb"), DATA / "eurosat_splits/eurosat")


def measure_tuning():
    chips = load_eurosat()
    chips = chips[chips.table["split"] != "test"]
    measure_searches(chips, np.arange(0, len(chips), 7))


def measure_eurosat():
    chips = load_eurosat()
    measure_searches(chips, np.flatnonzero(chips.table["split"] == "test"))


def measure_directory(name):
    chips = satclf.data.load(DATA / name)
    measure_searches(chips, np.arange(len(chips)))


def measure_speed():
    (chips := load_eurosat()).decode()
    seconds = np.median([time_call(find_duplicate_sets, chips)[1] for _ in range(7)])
    print(f"{len(chips):,} chips, median of 7: {seconds:.2f} s")


run_benchmarks(
    tuning=measure_tuning,
    eurosat=measure_eurosat,
    shipsnet=lambda: measure_directory("shipsnet"),
    ucmerced=lambda: measure_directory("ucmerced/images"),
    speed=measure_speed,
)
