"""Three labelling rounds on a mosaic of chips, whose known classes stand in for the person who labels.

python examples/labelling_rounds.py EuroSAT_RGB.zip
"""

import argparse
import math
from pathlib import Path

import numpy as np
import pandas as pd
import rasterio

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("data", help="class directories of square chips, their zip, or a tfds: name")
parser.add_argument("--out", type=Path, default=Path("rounds"), help="a new directory")
parser.add_argument("--tiles", type=int, default=10_000, help="the most tiles in the mosaic")
parser.add_argument("--number", type=int, default=100, help="labels per round")
parser.add_argument("--epochs", type=int)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()

# The test chips are not in the mosaic, so they score every round alike.
chips = satclf.data.load(arguments.data).drop_split()
chips = chips[np.random.default_rng(arguments.seed).permutation(len(chips))]
test_count, (size, _, band_count) = min(2000, len(chips) // 5), chips.shape
row_count = math.isqrt(min(arguments.tiles, len(chips) - test_count))
test, tiles = chips[:test_count], chips[test_count : test_count + row_count**2]
truth = tiles.table["label"].to_numpy().reshape(row_count, row_count)

arguments.out.mkdir()
scene, length = arguments.out / "mosaic.tif", row_count * size
grid = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 5_000_000), "tiled": True}
with rasterio.open(scene, "w", "GTiff", length, length, band_count, dtype=chips.dtype, **grid) as raster:
    pixels = tiles.pixels().reshape(row_count, row_count, size, size, band_count)
    raster.write(pixels.transpose(4, 0, 2, 1, 3).reshape(band_count, length, length))
    raster.descriptions = chips.bands

model, tables = None, []
for number in (1, 2, 3):
    table_path, run = arguments.out / f"round{number}.csv", arguments.out / f"run{number}"
    satclf.fewlabel.suggest(model, scene, arguments.number, table_path, size=size, exclude=tables, seed=arguments.seed)

    # A person would do this on round1.html, and press Save.
    table = pd.read_csv(table_path)
    table["label"] = truth[table["window_top"] // size, table["window_left"] // size]
    table.to_csv(table_path, index=False)

    tables.append(table_path)
    labelled = satclf.data.load(tables)
    satclf.train.run(model or "pretrained", labelled, run, epochs=arguments.epochs, seed=arguments.seed, verbose=False)
    model = run

    is_correct = satclf.predict(model, test)["label"] == test.table["label"]
    print(f"Round {number}: {len(labelled)} labels, accuracy {is_correct.mean():.1%} on {len(test):,} other chips")
