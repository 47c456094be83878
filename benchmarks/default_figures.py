"""Whether the default split, areas and review thresholds give true figures.

python benchmarks/default_figures.py $SATCLF_DATA rare_classes tiled_scene
"""

import itertools
import tempfile
from pathlib import Path

import numpy as np
import rasterio
from common import DATA, run_benchmarks
from rasterio.transform import Affine

import satclf

TRAIN_COUNTS, VAL_COUNTS = (900, 900, 70, 70, 70), (300, 300, 23, 23, 23)
MOSAIC_COUNTS = {"training shares": (1200, 1200, 93, 93, 94), "other shares": (150, 1000, 450, 50, 230)}
GEOREFERENCE = {"crs": "EPSG:32633", "transform": Affine(10, 0, 5e5, 0, -10, 5e6)}


def write_geotiff(path, pixels, **georeference):
    path.parent.mkdir(exist_ok=True)
    with rasterio.open(path, "w", "GTiff", *pixels.shape[1::-1], 3, dtype="uint8", **georeference) as dataset:
        dataset.write(pixels.transpose(2, 0, 1))
    return path


def create_mosaic(pixels, column_count):
    return np.concatenate([np.concatenate(row, axis=1) for row in pixels.reshape(-1, column_count, *pixels.shape[1:])])


def load_untuned_chips():
    """Return EuroSAT without its validation list, on which the area and threshold rules were chosen."""
    chips = satclf.data.load(DATA / "eurosat_rgb")
    chips = satclf.data.read_lists(chips, DATA / "eurosat_splits/eurosat")
    return chips[chips.table["split"] != "val"].drop_split()


def measure_rare_classes():
    chips = load_untuned_chips()
    for name, seed in itertools.product(("pretrained", "compact"), range(3)):
        rng = np.random.default_rng(seed)
        common = rng.choice(np.flatnonzero(np.bincount(chips.labels) > 2300), 2, replace=False)
        labels = [*common, *rng.choice(np.setdiff1d(range(10), common), 3, replace=False)]
        pools = [rng.permutation(np.flatnonzero(chips.labels == label)) for label in labels]
        classes = np.array(chips.classes)[labels]

        def select_chips(starts, counts, pools=pools, classes=classes):
            # The last chips are reused where a pool is a few short.
            ranges = (np.resize(pool[start:], count) for pool, start, count in zip(pools, starts, counts, strict=True))
            return chips[np.concatenate(list(ranges))].with_classes(classes.tolist())

        train, val = select_chips([0] * 5, TRAIN_COUNTS), select_chips(TRAIN_COUNTS, VAL_COUNTS)
        model = satclf.train.fit(name, train, val, seed=seed, verbose=False).model
        print(f"{name}, seed {seed}: {', '.join(classes)}")
        for description, counts in MOSAIC_COUNTS.items():
            test = select_chips(np.add(TRAIN_COUNTS, VAL_COUNTS), counts)
            with tempfile.TemporaryDirectory() as directory:
                scene = write_geotiff(Path(directory, "scene.tif"), create_mosaic(test.pixels(), 40), **GEOREFERENCE)
                areas = satclf.scene.classify(model, scene, Path(directory, "map.tif"), verbose=False).areas
            estimated, counted = (
                abs(values / counts - 1)[2:].mean() for values in (areas["share"] * sum(counts), areas["cells"])
            )
            print(f"  {description}: rare-class area error {estimated:.1%}, by cell counting {counted:.1%}")
            report = satclf.eval.evaluate(model, test)
            is_counted = np.bincount(report.predictions[~report.review], minlength=5) >= 20
            precision = report.automatic["precision"][is_counted].min()
            print(
                f"    lowest precision {precision:.3f} of {is_counted.sum()}; {report.automatic_share:.1%} unreviewed"
            )


def measure_tiled_scene():
    chips = load_untuned_chips()
    chips = chips[np.random.default_rng(0).permutation(len(chips))[:400]]
    scene, offsets = create_mosaic(chips.pixels(), 20), list(itertools.product(range(0, 1217, 32), repeat=2))
    with tempfile.TemporaryDirectory() as directory:
        for top, left in offsets:
            path = Path(directory, chips.table["label"][top // 64 * 20 + left // 64], f"{top}_{left}.tif")
            transform = GEOREFERENCE["transform"] @ Affine.translation(left, top)
            write_geotiff(path, scene[top : top + 64, left : left + 64], **GEOREFERENCE | {"transform": transform})
        tiles = satclf.data.load(directory)
        for by, seed in itertools.product((None, "random"), range(3)):
            train, val, test = (
                each.table["id"].str.extract(r"(\d+)_(\d+)").to_numpy(int) for each in tiles.split(seed=seed, by=by)
            )
            overlap_count = (abs(test[:, None] - train) < 64).all(axis=2).any(axis=1).sum()
            print(
                f"by={by}, seed {seed}: {len(train)}, {len(val)}, {len(test)} of {len(tiles)}; {overlap_count} overlap"
            )


run_benchmarks(rare_classes=measure_rare_classes, tiled_scene=measure_tiled_scene)
