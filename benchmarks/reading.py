"""The throughput and peak memory of reading data.

python benchmarks/reading.py batches $SATCLF_DATA/eurosat_rgb
python benchmarks/reading.py xview
python benchmarks/reading.py shipsnet $SATCLF_DATA/shipsnet
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import rasterio

import satclf
from satclf.data.readers.coco import XVIEW_TYPES

PEAK_MEMORY_SCRIPT = """
import re, sys, time, satclf.data
get_peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
initial_peak, start_time = get_peak(), time.perf_counter()
chips = satclf.data.load(sys.argv[1])
seconds, megabytes = time.perf_counter() - start_time, get_peak() - initial_peak
print(f"{chips} in {seconds:.1f} s, with a peak of {megabytes:.0f} MB beyond the imports")
assert (chips.pixels() == satclf.data.load(sys.argv[2]).pixels()).all()
"""


def measure_batches(directory):
    """Time files to shuffled batches of 64, as the median of five rounds. The first pass includes the listing."""
    pipelines = {
        "keras": lambda: keras.utils.image_dataset_from_directory(
            directory, image_size=(64, 64), batch_size=64, verbose=0
        ),
        "satclf": lambda: satclf.data.load(directory).dataset(64, shuffle=True),
    }
    rates = {(name, stage): [] for name in pipelines for stage in ("first", "later")}
    for _ in range(5):
        for name, create_dataset in pipelines.items():
            start_time, dataset = time.perf_counter(), create_dataset()
            for stage in ("first", "later"):
                chip_count = sum(len(labels) for _, labels in dataset)
                rates[name, stage].append(chip_count / (time.perf_counter() - start_time))
                start_time = time.perf_counter()
    for stage in ("first", "later"):
        keras_rate, rate = (statistics.median(rates[name, stage]) for name in pipelines)
        print(
            f"{stage} pass: keras {keras_rate:,.0f} img/s, satclf {rate:,.0f} img/s, {rate / keras_rate:.2f}× as fast"
        )


def measure_xview(record_count=600_000, image_count=847):
    """Time the listing of generated records that have all the fields of the real file."""
    rng = np.random.default_rng(0)
    corners = rng.integers(-20, 3000, (record_count, 2))
    boxes = np.hstack([corners, corners + rng.integers(8, 120, (record_count, 2))])
    type_ids = rng.choice([*XVIEW_TYPES, 75, 82, *[18, 73] * 200], record_count)
    features = [
        {
            "type": "Feature",
            "properties": {
                "bounds_imcoords": ",".join(map(str, box)),
                "edited_by": "generated",
                "cat_id": "1040010028371A00",
                "type_id": type_id,
                "ingest_time": "2017/07/24 12:49:09.118+00",
                "index_right": 2356,
                "image_id": f"{index % image_count}.tif",
                "point_geom": "0101000020E6100000616E4E6406A256C03BE6ADA0D6212D40",
                "feature_id": index,
                "grid_file": "Grid2.shp",
            },
            "geometry": {"type": "Polygon", "coordinates": [[[-90.53169885094464, 14.56603647302396]] * 5]},
        }
        for index, (box, type_id) in enumerate(zip(boxes.tolist(), type_ids.tolist(), strict=True))
    ]
    with tempfile.TemporaryDirectory() as directory:
        for index in range(image_count):
            image_path = f"{directory}/{index}.tif"
            rasterio.open(image_path, "w", "GTiff", 3000, 3000, 3, dtype="uint8", sparse_ok=True).close()
        path = Path(directory, "xView_train.geojson")
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        del features
        start_time = time.perf_counter()
        chips = satclf.data.load(path)
        seconds = time.perf_counter() - start_time
        print(f"{record_count:,} records ({path.stat().st_size / 1e6:.0f} MB): {chips} in {seconds:.1f} s")


def measure_shipsnet(directory):
    """Load a shipsnet.json, written from the PNGs, in a separate process. It needs Linux."""
    chips = satclf.data.load(directory)
    planes = ", ".join(json.dumps(chip.transpose(2, 0, 1).ravel().tolist()) for chip in chips.pixels())
    metadata = {
        "labels": chips.labels.tolist(),
        "locations": chips.coordinates().tolist(),
        "scene_ids": chips.table["group"].tolist(),
    }
    with tempfile.TemporaryDirectory() as output_directory:
        path = Path(output_directory, "shipsnet.json")
        path.write_text(f'{{"data": [{planes}], {json.dumps(metadata)[1:]}')
        print(f"{path.stat().st_size / 1e6:.0f} MB of text", flush=True)
        subprocess.run([sys.executable, "-c", PEAK_MEMORY_SCRIPT, path, directory], check=True)


if __name__ == "__main__":
    benchmarks = {"batches": measure_batches, "xview": measure_xview, "shipsnet": measure_shipsnet}
    benchmarks[sys.argv[1]](*sys.argv[2:])
