"""The `pixel` model on the land-cover cases, beside scikit-learn's random forests.

python benchmarks/land_cover.py $SATCLF_DATA PEER/bin/python random_forest.py [CASE ...]

Training is a whole `satclf train` process. Mapping is a `classify` call from the model's file to the map's, and the
forest predicts in memory. `--large SIZE` maps a repetition of the last case in a new process, for its peak memory.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import rasterio
from sklearn.metrics import f1_score

import satclf

MAP_SCRIPT = """
import resource, sys, time, satclf
model, start_time = satclf.load(sys.argv[1]), time.perf_counter()
cell_count = satclf.scene.classify(model, *sys.argv[2:], verbose=False).areas["cells"].sum()
speed, peak = cell_count / (time.perf_counter() - start_time) / 1e6, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(f"{cell_count:,} pixels: {speed:.2f} Mpx/s, peak {peak / 1024:.0f} MB")
"""

parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("peer_command", nargs=2)
parser.add_argument("cases", nargs="*", default=["carolina_points", "carolina_polygons", "dubai_1", "dubai_2"])
parser.add_argument("--large", type=int, action="append", default=[])
arguments = parser.parse_intermixed_args()


def measure_case(case, directory):
    peer = json.loads(subprocess.check_output([*arguments.peer_command, case]))
    start_time = time.perf_counter()
    command = ["train", case / "train.gpkg", "--images", case / "scene.tif", "--out", directory, "--overwrite"]
    subprocess.run([sys.executable, "-m", "satclf", *command], check=True, capture_output=True)
    training_seconds, start_time = time.perf_counter() - start_time, time.perf_counter()
    result = satclf.scene.classify(directory, case / "scene.tif", directory / "map.tif", verbose=False)
    mapping_seconds, classes = time.perf_counter() - start_time, (case / "classes.txt").read_text().split()
    with rasterio.open(result) as class_map, rasterio.open(case / "truth.tif") as reference:
        lookup = np.full(256, -1)
        lookup[: len(result.areas)] = [classes.index(name) for name in result.areas.index]
        predictions, truth = lookup[class_map.read(1)], reference.read(1)
    macro_f1 = f1_score(truth[truth != 255], predictions[truth != 255], labels=range(len(classes)), average="macro")
    speed, best = truth.size / mapping_seconds / 1e6, max(peer["macro_f1"].values())
    print(f"{case.name}: macro-F1 {macro_f1:.1%} against {best:.1%}; trained in {training_seconds:.0f} s; ", end="")
    print(f"{speed:.2f} Mpx/s against {peer['megapixels_per_second']}", flush=True)


def write_repetition(source_path, path, length):
    with rasterio.open(source_path) as source:
        pixels, profile = source.read(), source.profile
    profile |= {
        "height": length,
        "width": length,
        "tiled": True,
        "blockxsize": 512,
        "blockysize": 512,
        "bigtiff": "yes",
    }
    with rasterio.open(path, "w", **profile | {"compress": "deflate", "zlevel": 1, "photometric": "rgb"}) as dataset:
        for _, window in dataset.block_windows():
            rows, columns = (
                np.arange(*bounds) % size for bounds, size in zip(window.toranges(), pixels.shape[1:], strict=True)
            )
            dataset.write(pixels[:, rows][:, :, columns], window=window)


satclf.load("ships")  # TensorFlow's import is not part of a mapping time.
with tempfile.TemporaryDirectory() as name:
    for case in (arguments.data / "landcover/cases" / case for case in arguments.cases):
        measure_case(case, directory := Path(name))
    for length in arguments.large:
        write_repetition(case / "scene.tif", directory / "large.tif", length)
        subprocess.run(
            [sys.executable, "-c", MAP_SCRIPT, directory, directory / "large.tif", directory / "map.tif"], check=True
        )
