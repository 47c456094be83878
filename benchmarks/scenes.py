"""Whole scenes, with the shipped EuroSAT model, on deflate-compressed mosaics of its test chips.

python benchmarks/scenes.py $SATCLF_DATA equality speed tenfold

Each of the last two needs a separate process, since peak memory is measured per process.
"""

import tempfile
from pathlib import Path

import numpy as np
import rasterio
from common import load_eurosat, read_memory_megabytes, run_benchmarks, time_call
from rasterio.transform import from_origin

import satclf.scene  # Subpackages are imported on first use, which must not count in the peak memory.

MODEL, TEST = satclf.load("eurosat"), load_eurosat()[2]


def write_mosaic(path, height, width):
    georeference = {"crs": "EPSG:32633", "transform": from_origin(400_000, 5_500_000, 10, 10)}
    profile = {"tiled": True, "compress": "deflate", "zlevel": 1, "bigtiff": "yes", "num_threads": 2}
    with (
        rasterio.Env(GDAL_CACHEMAX=2**25),
        rasterio.open(path, "w", "GTiff", width, height, 3, dtype="uint8", **georeference, **profile) as dataset,
    ):
        for (row, column), window in dataset.block_windows():
            indices = ((4 * row + np.arange(4))[:, None] * -(-width // 64) + 4 * column + np.arange(4)) % len(TEST)
            tile = TEST.pixels(indices.ravel()).reshape(4, 4, 64, 64, 3).transpose(4, 0, 2, 1, 3).reshape(3, 256, 256)
            dataset.write(tile[:, : window.height, : window.width], window=window)
    return path


def check_equality():
    with tempfile.TemporaryDirectory() as directory:
        scene = write_mosaic(Path(directory, "scene.tif"), 72 * 64, 75 * 64)
        result = satclf.scene.classify(MODEL, scene, Path(directory, "map.tif"), verbose=False)
        with rasterio.open(result) as class_map:
            is_equal = np.array(TEST.classes)[class_map.read(1).ravel()] == satclf.predict(MODEL, TEST)["label"]
    print(f"{is_equal.sum():,} of {len(is_equal):,} cells equal predict")


def measure_speed(size=10_980):
    with tempfile.TemporaryDirectory() as directory:
        scene = write_mosaic(Path(directory, "scene.tif"), size, size)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        initial_megabytes = read_memory_megabytes("VmRSS")
        result, seconds = time_call(satclf.scene.classify, MODEL, scene, Path(directory, "map.tif"), verbose=False)
        peak_megabytes = read_memory_megabytes("VmHWM") - initial_megabytes
    map_rate, memory_rate = result.areas["cells"].sum() / seconds, len(TEST) / time_call(satclf.predict, MODEL, TEST)[1]
    print(f"{size:,}²: {seconds:.0f} s, {map_rate:.0f} chips/s, {map_rate / memory_rate:.0%} of {memory_rate:.0f}")
    print(f"The peak is {peak_megabytes:.0f} MB above the loaded model")


def measure_tenfold_area():
    measure_speed(round(10_980 * 10**0.5))


run_benchmarks(equality=check_equality, speed=measure_speed, tenfold=measure_tenfold_area)
