"""Prediction on each runtime, interleaved: python benchmarks/runtimes.py DATA compact pretrained pixel

The bare runtimes get float32 pixels in memory, and are converted beforehand. satclf's rows time the public call, with
review and drift; its first call includes the conversion. Each ratio is to the faster bare OpenVINO.
"""

import itertools
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"

import numpy as np
import openvino
import tensorflow as tf
from common import DATA, load_eurosat, run_benchmarks
from PIL import Image

import satclf
from satclf.backend import hardware
from satclf.inference import get_predictor
from satclf.inference.keras_forward import build_forward, get_serving_shape
from satclf.scene.pixels import TILE_LENGTH

ROUND_COUNT = 3
BARE_CHIP_COUNT, BARE_TILE_COUNT = 256, 16  # Smaller than satclf's jobs, which must repay a conversion.


def measure_seconds(function):
    """Return the wall time and the CPU time of a call."""
    start_times = np.array([time.perf_counter(), time.process_time()])
    function()
    return np.array([time.perf_counter(), time.process_time()]) - start_times


def create_bare_runners(model, pixels, batch_size, stream_batch_size, precision):
    """Return a function per runtime that computes the outputs for `pixels`."""
    signature = [tf.TensorSpec(get_serving_shape(model), "float32")]
    graph = openvino.convert_model(tf.function(build_forward(model), signature, autograph=False))
    core, config = openvino.Core(), {"INFERENCE_PRECISION_HINT": precision}
    default_model = core.compile_model(graph, "CPU", config)
    graph.reshape([stream_batch_size, *pixels.shape[1:]])
    requests = openvino.AsyncInferQueue(core.compile_model(graph, "CPU", config | {"PERFORMANCE_HINT": "THROUGHPUT"}))
    requests.set_callback(lambda request, _: request.results)
    with tempfile.TemporaryDirectory() as directory:
        onnx_model = satclf.load(satclf.export(model, Path(directory) / "model.onnx"))
    batches, keras_forward = np.split(pixels, len(pixels) // batch_size), get_predictor(model).get_forward(is_bulk=True)

    def run_streams():
        for batch in np.split(pixels, len(pixels) // stream_batch_size):
            requests.start_async(batch, share_inputs=True)
        requests.wait_all()

    def run_keras():
        with ThreadPoolExecutor(os.process_cpu_count() if batch_size == 1 else 1) as executor:
            list(executor.map(keras_forward, batches))

    for forward in (default_model, onnx_model, keras_forward):
        forward(batches[0])
    return {
        "OpenVINO, default": lambda: [default_model(batch, share_inputs=True) for batch in batches],
        "OpenVINO, throughput": run_streams,
        "ONNX Runtime": lambda: list(map(onnx_model, batches)),
        "TensorFlow": run_keras,
    }


def compare_runners(name, unit, count, run_satclf, bare_count, create_runners):
    """Print the rates of `run_satclf` on `count` units, and of the bare runners on `bare_count`."""
    timings, runners = {"satclf, first call": [measure_seconds(run_satclf)]}, {"satclf": run_satclf, **create_runners()}
    for _ in range(ROUND_COUNT):
        for runner_name, runner in runners.items():
            timings.setdefault(runner_name, []).append(measure_seconds(runner))
    rates = {
        runner_name: (count if "satclf" in runner_name else bare_count) / np.median(seconds, axis=0)
        for runner_name, seconds in timings.items()
    }
    reference = np.maximum(rates["OpenVINO, default"], rates["OpenVINO, throughput"])
    print(f"{name}: {count:,} {unit}, {hardware.describe_hardware()}")
    for runner_name, rate in rates.items():
        ratio = rate / reference
        print(f"  {runner_name:22}{rate[0]:11,.0f}/s {ratio[0]:5.2f}×{rate[1]:11,.0f}/CPU-s {ratio[1]:5.2f}×")


def benchmark_chips(name, model, chips_per_core):
    pixels, precision = load_eurosat()[2].pixels(), "bf16" if hardware.uses_bfloat16() else "f32"
    chip_count = chips_per_core * os.process_cpu_count() * (2 if precision == "bf16" else 1)
    pixels = pixels[np.random.default_rng(0).integers(len(pixels), size=chip_count)]
    sample = pixels[:BARE_CHIP_COUNT].astype("float32")
    compare_runners(
        name,
        "chips",
        len(pixels),
        lambda: satclf.predict(model, pixels),
        len(sample),
        lambda: create_bare_runners(model, sample, 128, 8, precision),
    )
    actual = get_predictor(model).predict(sample.__getitem__, len(sample), len(pixels)).probabilities
    print(f"  Maximum difference from Keras: {abs(actual - get_predictor(model).get_forward()(sample)[0]).max():.1e}")


def benchmark_pixel():
    """Map a scene of 5 megapixels. The weights are random, and the bare runtimes neither read nor write."""
    model, scene_path = satclf.models.pixel(classes=5), DATA / "scenes/scene_1.png"
    image = np.asarray(Image.open(scene_path))
    tile = image[: TILE_LENGTH + model.input_shape[1] - 1, : TILE_LENGTH + model.input_shape[2] - 1]
    tiles = np.repeat(tile[None], BARE_TILE_COUNT, axis=0).astype("float32")
    with tempfile.TemporaryDirectory() as directory:
        map_paths = (Path(directory) / f"{index}.tif" for index in itertools.count())
        compare_runners(
            "pixel",
            "pixels",
            image[..., 0].size,
            lambda: satclf.scene.classify(model, scene_path, next(map_paths), verbose=False),
            BARE_TILE_COUNT * TILE_LENGTH**2,
            lambda: create_bare_runners(model, tiles, 1, 1, "f32"),
        )


run_benchmarks(
    compact=lambda: benchmark_chips("compact", satclf.load("eurosat"), 1024),
    pretrained=lambda: benchmark_chips("pretrained", satclf.models.pretrained(), 512),
    pixel=benchmark_pixel,
)
