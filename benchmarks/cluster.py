"""Maps on a local Dask cluster, with an ONNX export of the shipped EuroSAT model.

python benchmarks/cluster.py $SATCLF_DATA scaling overhead
"""

import tempfile
from functools import partial
from pathlib import Path

import distributed
import numpy as np
import rasterio
from common import load_eurosat, run_benchmarks, time_call
from rasterio.transform import from_origin

import satclf

REPEAT_COUNT = 2
CHIPS_PER_AXIS = 96  # 36 blocks of 256 chips.


def write_scene(path, pixels, **options):
    georeference = {"crs": "EPSG:32633", "transform": from_origin(400_000, 5_500_000, 10, 10)}
    band_count, height, width = pixels.shape
    profile = {"dtype": "uint8", "tiled": True, "compress": "deflate", "zlevel": 1, **georeference, **options}
    with rasterio.open(path, "w", "GTiff", width, height, band_count, **profile) as dataset:
        dataset.write(pixels)
    return path


def create_mosaic():
    chips = load_eurosat()[2]
    pixels = chips.pixels(np.arange(CHIPS_PER_AXIS**2) % len(chips)).reshape(CHIPS_PER_AXIS, CHIPS_PER_AXIS, 64, 64, 3)
    return pixels.transpose(4, 0, 2, 1, 3).reshape(3, CHIPS_PER_AXIS * 64, -1)


def create_noise(height, width):
    return np.random.default_rng(0).integers(60, 120, (3, height, width), "uint8")


def start_client(worker_count):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    return distributed.Client(n_workers=worker_count, threads_per_worker=1, **options)


def time_map(model, scene, client):
    """Return the map's bytes and the mean duration, after a small map for which the workers load the model."""
    output = scene.with_name("map.tif")
    classify = partial(satclf.scene.classify, model, out=output, client=client, verbose=False)
    classify(write_scene(scene.with_name("warm-up.tif"), create_noise(256, 8192)))
    durations = [time_call(classify, scene)[1] for _ in range(REPEAT_COUNT)]
    return output.read_bytes(), np.mean(durations)


def measure_scaling():
    with tempfile.TemporaryDirectory() as directory:
        model = satclf.export("eurosat", Path(directory, "model.onnx")).path
        scene, durations = write_scene(Path(directory, "scene.tif"), create_mosaic()), []
        expected, seconds = time_map(model, scene, None)
        print(f"One process, on every core: {CHIPS_PER_AXIS**2 / seconds:,.0f} chips/s")
        for worker_count in (1, 2):
            with start_client(worker_count) as client:
                actual, seconds = time_map(model, scene, client)
            durations.append(seconds)
            print(f"{worker_count} × 1 thread: {CHIPS_PER_AXIS**2 / seconds:,.0f} chips/s; equal: {actual == expected}")
    print(f"Two workers are {durations[0] / durations[1]:.2f}× as fast as one")


def measure_overhead(block_count=200):
    """Time blocks of one chip each, so that the difference from one process is all scheduling and transfer."""
    satclf.scene.cells.MAX_BLOCK_CELLS = 1
    with tempfile.TemporaryDirectory() as directory, start_client(1) as client:
        model = satclf.export("eurosat", Path(directory, "model.onnx")).path
        pixels = create_noise(64, 64 * block_count)
        scene = write_scene(Path(directory, "scene.tif"), pixels, blockxsize=64, blockysize=64)
        local, remote = (1000 * time_map(model, scene, each)[1] / block_count for each in (None, client))
    print(f"A block takes {local:.1f} ms in one process and {remote:.1f} ms on a worker: {remote - local:.1f} ms more")


if __name__ == "__main__":  # The workers import this file.
    run_benchmarks(scaling=measure_scaling, overhead=measure_overhead)
