"""How long it takes to list the chips of many polygons.

python benchmarks/listing_polygons.py 10000 100000 1000000

Chips are 16 pixels long. `fields` cover a few chips each, and `small` polygons get one chip at their innermost point.
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyogrio.raw
import rasterio
import shapely
from rasterio.transform import from_origin

import satclf

CRS, TRANSFORM, SCENE_LENGTH = "EPSG:32633", from_origin(400_000, 5_000_000, 10, 10), 10_980
RADII = {"fields": 15, "small": 5}  # In pixels.


def write_polygons(path, polygon_count, radius):
    """Write irregular octagons at random positions in the scene."""
    rng, angles = np.random.default_rng(0), np.arange(8) * np.pi / 4
    centres = rng.uniform(0, SCENE_LENGTH, (2, polygon_count, 1))
    offsets = radius * rng.uniform(0.8, 1.2, (polygon_count, 8)) * np.array([np.cos(angles), np.sin(angles)])[:, None]
    polygons = shapely.polygons(np.stack(TRANSFORM @ tuple(centres + offsets), axis=-1))
    labels = [rng.integers(5, size=polygon_count)]
    pyogrio.raw.write(path, shapely.to_wkb(polygons), labels, ["label"], crs=CRS, geometry_type="Polygon")
    return path


def main(polygon_counts):
    with tempfile.TemporaryDirectory() as directory:
        scene_path, profile = Path(directory, "scene.tif"), {"crs": CRS, "transform": TRANSFORM, "nodata": 0}
        with rasterio.open(scene_path, "w", "GTiff", SCENE_LENGTH, SCENE_LENGTH, 1, dtype="uint8", **profile) as scene:
            scene.write(np.ones((1, SCENE_LENGTH, SCENE_LENGTH), "uint8"))
        for name, radius in RADII.items():
            for polygon_count in polygon_counts:
                path = write_polygons(Path(directory, f"{name}{polygon_count}.gpkg"), polygon_count, radius)
                start, cpu_start = time.perf_counter(), time.process_time()
                chips = satclf.data.load(path, images=scene_path, size=16)
                seconds, cpu = time.perf_counter() - start, time.process_time() - cpu_start
                print(f"{name}: {polygon_count:,} polygons, {len(chips):,} chips, {seconds:.1f} s ({cpu:.1f} s CPU)")


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [10_000, 100_000])
