"""Inception at 128 px, batch 64: satclf against the same graph in stock Keras layers, and in PyTorch.

python benchmarks/inception_speed.py [--torch-python PEER/bin/python]

The implementations are interleaved, so that machine load affects them equally. Each result is the median of the rounds.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers

import satclf
from satclf.backend import hardware
from satclf.models.architectures import INCEPTION_FILTERS

BATCH_SIZE, STEP_COUNT, CLASS_COUNT = 64, 4, 13


def build_stock_inception():
    """Return the compiled Inception graph, built from Keras's own layers."""

    def apply_conv(x, filters, kernel_size, strides=1):
        x = layers.Conv2D(filters, kernel_size, strides, "same", use_bias=False)(x)
        return layers.ReLU()(layers.BatchNormalization()(x))

    def apply_pooling(x, strides):
        return layers.MaxPooling2D(3, strides, "same")(x)

    pixels = keras.Input((128, 128, 3))
    x = apply_pooling(apply_conv(layers.Rescaling(1 / 255)(pixels), 64, 7, 2), 2)
    x = apply_conv(apply_conv(x, 64, 1), 192, 3)
    for modules in INCEPTION_FILTERS:
        x = apply_pooling(x, 2)
        for direct, reduce, single, reduce_double, double, pooled in modules:
            branches = [
                apply_conv(x, direct, 1),
                apply_conv(apply_conv(x, reduce, 1), single, 3),
                apply_conv(apply_conv(apply_conv(x, reduce_double, 1), double, 3), double, 3),
                apply_conv(apply_pooling(x, 1), pooled, 1),
            ]
            x = layers.Concatenate()(branches)
    x = layers.Dropout(0.4)(layers.GlobalAveragePooling2D()(x))
    model = keras.Model(pixels, layers.Dense(CLASS_COUNT, activation="softmax")(x))
    model.compile("adam", keras.losses.CategoricalCrossentropy(label_smoothing=0.1), jit_compile=False)
    return model


def measure_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


class InterleavedTimer(keras.callbacks.Callback):
    """Times the steps of each epoch of `satclf.train.fit`, and runs the baselines between epochs."""

    def __init__(self, baselines):
        self.baselines = baselines
        self.seconds = {name: [] for name in ("satclf", *baselines)}

    def on_epoch_begin(self, epoch, logs=None):
        for name, time_baseline in self.baselines.items():
            self.seconds[name].append(time_baseline())
        self.start_time = time.perf_counter()

    def on_train_batch_end(self, step, logs=None):
        if step == STEP_COUNT - 1:
            self.seconds["satclf"].append(time.perf_counter() - self.start_time)


def print_throughput(title, seconds, image_count):
    # The first round is excluded, since it includes tracing.
    rates = {name: image_count / statistics.median(durations[1:]) for name, durations in seconds.items()}
    print(title)
    for name, rate in rates.items():
        ratio = "" if name == "satclf" else f"   satclf is {rates['satclf'] / rate:.2f}× as fast"
        print(f"  {name:22}{rate:6.0f} img/s{ratio}", flush=True)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--torch-python", help="a Python interpreter that has PyTorch")
    parser.add_argument("--turns", type=int, default=6, dest="round_count", help="the number of timed rounds")
    parser.add_argument("--recipes", nargs="+", default=["adam", "fast"])
    parser.add_argument("--no-predict", action="store_true")
    arguments = parser.parse_args()

    pixels = np.random.default_rng(0).integers(256, size=(2 * STEP_COUNT * BATCH_SIZE, 128, 128, 3), dtype="uint8")
    labels = np.arange(STEP_COUNT * BATCH_SIZE) % CLASS_COUNT
    chips = satclf.data.from_arrays(pixels[: len(labels)], labels)
    stock_model, float_pixels, targets = build_stock_inception(), pixels.astype("float32"), np.eye(CLASS_COUNT)[labels]
    batches = list(zip(np.split(float_pixels[: len(labels)], STEP_COUNT), np.split(targets, STEP_COUNT), strict=True))

    def time_stock_training():
        return measure_seconds(lambda: [stock_model.train_on_batch(*batch) for batch in batches])

    def time_torch_training():
        print(STEP_COUNT, file=torch_process.stdin, flush=True)
        return float(torch_process.stdout.readline())

    baselines = {"stock Keras, float32": time_stock_training}
    if arguments.torch_python:
        command = [
            arguments.torch_python,
            Path(__file__).with_name("torch_inception.py"),
            json.dumps(INCEPTION_FILTERS),
        ]
        torch_process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        baselines["PyTorch, bfloat16"] = time_torch_training

    print(f"{os.process_cpu_count()} cores; satclf uses {'bfloat16' if hardware.uses_bfloat16() else 'float32'}")
    for recipe in arguments.recipes:
        timer = InterleavedTimer(baselines)
        options = {"epochs": arguments.round_count + 1, "batch_size": BATCH_SIZE, "callbacks": [timer]}
        model = satclf.train.fit("inception", chips, recipe=recipe, verbose=False, **options).model
        print_throughput(f"Training, recipe {recipe} (the baselines use Adam)", timer.seconds, len(chips))
    if arguments.no_predict:
        return

    seconds = {"satclf": [], "stock Keras, float32": []}
    for _ in range(arguments.round_count + 1):
        seconds["satclf"].append(measure_seconds(lambda: satclf.predict(model, pixels)))
        stock_seconds = measure_seconds(lambda: stock_model.predict(float_pixels, BATCH_SIZE, verbose=0))
        seconds["stock Keras, float32"].append(stock_seconds)
    print_throughput("Predicting", seconds, len(pixels))


if __name__ == "__main__":
    main()
