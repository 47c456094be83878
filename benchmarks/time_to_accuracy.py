"""Whole processes, back to back: `satclf train` against a timm ResNet-18, on a data set's predefined lists.

python benchmarks/time_to_accuracy.py $SATCLF_DATA eurosat ucmerced --baseline PEER/bin/python timm_finetune.py

The baseline script takes `DIRECTORY PREFIX --epochs N --seed N [--scratch]`, and prints JSON with its test `accuracy`.
"""

import argparse
import json
import os
import subprocess
import sysconfig
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd

EUROSAT, SPATIAL = (("eurosat_rgb", f"eurosat_splits/{name}") for name in ("eurosat", "eurosat-spatial"))
LONGER_OPTIONS = "--zoom 2 --epochs 4 --all-orientations"


class Comparison(NamedTuple):
    directory: str
    split_prefix: str
    options: str = ""
    baseline_options: str = "--epochs 6"


COMPARISONS = {
    "eurosat": Comparison(*EUROSAT),
    "ucmerced": Comparison("ucmerced/images", "ucmerced/scenes"),
    "spatial": Comparison(*SPATIAL),
    "scratch": Comparison(*EUROSAT, "--model compact --epochs 2", "--scratch --epochs 10"),
    "eurosat_longer": Comparison(*EUROSAT, LONGER_OPTIONS),
    "spatial_longer": Comparison(*SPATIAL, LONGER_OPTIONS),
}


def time_command(*command, **variables):
    start_time = time.perf_counter()
    process = subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True, env=os.environ | variables
    )
    return process.stdout, round(time.perf_counter() - start_time, 1)


def run_baseline(command, data, comparison, seed):
    paths = data / comparison.directory, data / comparison.split_prefix
    output, seconds = time_command(*command, *paths, *comparison.baseline_options.split(), "--seed", seed)
    return json.loads(output)["accuracy"], seconds


def run_satclf(data, comparison, seed):
    """Each run has an empty cache, since the baseline also decodes every file."""
    command = [Path(sysconfig.get_path("scripts"), "satclf"), "train", data / comparison.directory]
    command += ["--split-lists", data / comparison.split_prefix, *comparison.options.split(), "--seed", seed]
    with tempfile.TemporaryDirectory() as directory:
        _, seconds = time_command(*command, "--out", Path(directory, "run"), SATCLF_CACHE=f"{directory}/cache")
        return round(json.loads(Path(directory, "run/metrics.json").read_text())["accuracy"], 4), seconds


def iter_results(arguments):
    for name in arguments.names:
        for seed in arguments.seeds:
            if arguments.baseline:
                yield name, "timm", seed, *run_baseline(arguments.baseline, arguments.data, COMPARISONS[name], seed)
            yield name, "satclf", seed, *run_satclf(arguments.data, COMPARISONS[name], seed)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("data", type=Path)
    parser.add_argument("names", nargs="+", choices=COMPARISONS)
    parser.add_argument("--baseline", nargs=2, metavar=("PYTHON", "SCRIPT"), help="without it, only satclf runs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    rows = []
    for row in iter_results(parser.parse_args()):
        rows.append(row)
        print(*row, sep=",", flush=True)
    table = pd.DataFrame(rows, columns=["comparison", "tool", "seed", "accuracy", "seconds"])
    print(table.groupby(["comparison", "tool"])[["accuracy", "seconds"]].mean().round(4))


if __name__ == "__main__":
    main()
