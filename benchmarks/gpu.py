"""satclf on JAX against a timm ResNet-18 on one GPU, on EuroSAT's standard lists. It prints JSON lines.

python benchmarks/gpu.py $SATCLF_DATA PEER/bin/python timm_finetune.py --seeds 0 1 2

Training is timed as whole processes, with compilation. Prediction is timed after a warm-up, from uint8 chips in host
memory to probabilities in host memory. The baseline script is that of time_to_accuracy.py, in a copy that is moved to
CUDA with bfloat16.
"""

import argparse
import json
import os
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import satclf

CUDA_SUBSTITUTIONS = {
    "view(1, 3, 1, 1)": 'view(1, 3, 1, 1).to("cuda")',
    "from_numpy(pixels)": 'from_numpy(pixels).to("cuda")',
    "tensor(labels)": 'tensor(labels, device="cuda")',
    ".to(memory_format": '.to("cuda", memory_format',
    "torch.cpu._is_avx512_bf16_supported()": "True",
    'autocast("cpu"': 'autocast("cuda", torch.bfloat16',
}
TIMING_CODE = """
import json, statistics, sys, time
import numpy as np
pixels = np.load(sys.argv[1])
def measure_rate(predict):
    rates = []
    for _ in range(6):
        start_time = time.perf_counter()
        predict()
        rates.append(len(pixels) / (time.perf_counter() - start_time))
    return round(statistics.median(rates[1:]))
"""
BASELINE_PREDICTION_CODE = """
import runpy, timm, torch
normalise = runpy.run_path(sys.argv[2])["normalise"]
model = timm.create_model("resnet18", num_classes=10).to("cuda", memory_format=torch.channels_last).eval()
def predict(batch_size):
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        batches = (batch.to("cuda").permute(0, 3, 1, 2) for batch in torch.from_numpy(pixels).split(batch_size))
        return torch.cat([model(normalise(batch)).float().softmax(1) for batch in batches]).cpu()
rates = {size: measure_rate(lambda: predict(size)) for size in (256, 512, 1024, 2048, 4096)}
print(json.dumps({"chips_per_second": max(rates.values()), "batch_size": max(rates, key=rates.get)}))
"""
# `satclf.predict` also checks the input, screens each chip for review, recomputes near ties and builds a table.
SATCLF_PREDICTION_CODE = """
import satclf
from satclf.backend.hardware import describe_hardware
model = satclf.load(sys.argv[2])
forward = satclf.inference.get_predictor(model).get_forward(is_bulk=True)
print(json.dumps({
    "chips_per_second": measure_rate(lambda: satclf.predict(model, pixels)),
    "network_chips_per_second": measure_rate(lambda: forward(pixels)),
    "hardware": describe_hardware(),
}))
"""


def run_command(*command):
    """Return the standard output and the seconds of a process that starts with no compiled programs."""
    environment = os.environ | {"KERAS_BACKEND": "jax", "JAX_ENABLE_COMPILATION_CACHE": "false"}
    start_time = time.perf_counter()
    process = subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, env=environment)
    return process.stdout, round(time.perf_counter() - start_time, 1)


def write_cuda_copy(script, path):
    source = script.read_text("utf-8")
    for old, new in CUDA_SUBSTITUTIONS.items():
        if old not in source:
            raise SystemExit(f"{script} does not contain {old!r}. Update CUDA_SUBSTITUTIONS.")
        source = source.replace(old, new)
    path.write_text(source, "utf-8")
    return path


def print_record(**fields):
    print(json.dumps(fields), flush=True)
    return fields


def compare_training(arguments, script, run_directory):
    chips, prefix = arguments.data / "eurosat_rgb", arguments.data / "eurosat_splits/eurosat"
    satclf_command = [sys.executable, "-m", "satclf", "train", chips, "--split-lists", prefix, "--out", run_directory]
    satclf_command += ["--overwrite", *shlex.split(arguments.satclf_options)]
    baseline_command = [arguments.python, script, chips, prefix, *shlex.split(arguments.baseline_options)]
    speedups = []
    for seed in arguments.seeds:
        output, baseline_seconds = run_command(*baseline_command, "--seed", seed)
        print_record(task="train", tool="timm", seed=seed, seconds=baseline_seconds, **json.loads(output))
        seconds = run_command(*satclf_command, "--seed", seed)[1]
        accuracy = json.loads((run_directory / "metrics.json").read_text("utf-8"))["accuracy"]
        epoch_seconds = np.genfromtxt(run_directory / "history.csv", delimiter=",", names=True, ndmin=1)["seconds"]
        fields = {"seconds": seconds, "accuracy": round(accuracy, 4), "epoch_seconds": epoch_seconds.round(1).tolist()}
        print_record(task="train", tool="satclf", seed=seed, **fields)
        speedups.append(baseline_seconds / seconds)
    print_record(task="train", speedup=round(statistics.median(speedups), 2))


def compare_prediction(arguments, script, model, pixel_path):
    np.save(pixel_path, satclf.data.load(arguments.data / "eurosat_rgb").pixels())
    rates = []
    for tool, python, code, argument in (
        ("timm", arguments.python, BASELINE_PREDICTION_CODE, script),
        ("satclf", sys.executable, SATCLF_PREDICTION_CODE, model),
    ):
        output = run_command(python, "-c", TIMING_CODE + code, pixel_path, argument)[0]
        rates.append(print_record(task="predict", tool=tool, **json.loads(output))["chips_per_second"])
    print_record(task="predict", speedup=round(rates[1] / rates[0], 2))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("python", help="the baseline's interpreter")
    parser.add_argument("script", type=Path, help="the baseline's script")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--satclf-options", default="", help='as in --satclf-options="--model compact --epochs 2"')
    parser.add_argument("--baseline-options", default="", help='as in --baseline-options="--scratch --epochs 10"')
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        script = write_cuda_copy(arguments.script, Path(directory, "baseline.py"))
        run_directory = Path(directory, "run")
        compare_training(arguments, script, run_directory)
        compare_prediction(arguments, script, run_directory, Path(directory, "pixels.npy"))


if __name__ == "__main__":
    main()
