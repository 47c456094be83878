"""Models, scenes and Dask clusters for the tests of maps."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

import dask
import distributed
import keras
import numpy as np
import pyogrio.raw
import rasterio
import shapely
from helpers import UTM, make_noise

import satclf
from satclf import models

LOOPBACK = "127.0.0.1"
CONNECT_TIMEOUT = "3s"  # Dask retries a killed worker's address for this long.


def build_chip_model(band_count=3, classes=("field", "open water", "town"), seed=0, **options):
    """Return a small convolutional model with random weights, for 8×8 chips."""
    shape, initializer = (8, 8, band_count), keras.initializers.RandomNormal(stddev=0.05, seed=seed)
    layers = [
        keras.Input(shape),
        keras.layers.Rescaling(1 / 16, -8),
        keras.layers.Conv2D(8, 3, activation="tanh", kernel_initializer=initializer),
        keras.layers.Flatten(),
        keras.layers.Dense(len(classes), kernel_initializer=initializer),
    ]
    return models.wrap(keras.Sequential(layers), shape, list(classes), **options)


def build_pixel_model():
    """Return a `pixel` model that mostly predicts the brightest band, with a random use of every feature."""
    model, rng = models.build("pixel", (9, 9, 3), ["a", "b", "c"]), np.random.default_rng(0)
    for weights in model.trainable_weights:
        identity = np.eye(*weights.shape[2:]) if weights.ndim == 4 else 0
        weights.assign(identity + rng.normal(0, 0.005, weights.shape))
    for weights, value in zip(model.layers[1].weights, (128, 16), strict=False):
        weights.assign(np.full(3, value))
    return model


def make_scene(height=90, width=130, band_count=3, seed=0):
    """Return 8-bit noise with a rectangle of zeros, which the tests declare as nodata."""
    pixels = make_noise((height, width, band_count), seed=seed)
    pixels[20:45, 30:60] = 0
    return pixels


def write_triangle_mask(path):
    """Write a mask that leaves out the bottom right of `make_scene`."""
    polygon = shapely.Polygon([UTM["transform"] @ point for point in [(3, 3), (120, 3), (3, 70)]])
    pyogrio.raw.write(path, shapely.to_wkb([polygon]), [], [], geometry_type="Polygon", crs=UTM["crs"])
    return path


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read()


@contextmanager
def start_cluster(directory, worker_count, thread_count):
    """Yield a client whose workers are separate programs, with another working directory."""
    options = {"dashboard_address": f"{LOOPBACK}:0", "scheduler_kwargs": {"dashboard": False}}
    with ExitStack() as stack:
        stack.enter_context(dask.config.set({"distributed.comm.timeouts.connect": CONNECT_TIMEOUT}))
        cluster = stack.enter_context(distributed.LocalCluster(n_workers=0, host=LOOPBACK, **options))
        client = stack.enter_context(distributed.Client(cluster, set_as_default=False))
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, "--no-nanny"]
        command += ["--nthreads", str(thread_count), "--host", LOOPBACK, "--local-directory", str(directory)]
        command += ["--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        environment = os.environ | {"PYTHONPATH": str(Path(satclf.__file__).parents[1])}
        environment["DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT"] = CONNECT_TIMEOUT
        for _ in range(worker_count):
            process = stack.enter_context(subprocess.Popen(command, cwd=directory, env=environment))
            stack.callback(process.kill)
        client.wait_for_workers(worker_count, timeout=120)
        yield client
