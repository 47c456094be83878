"""Shared benchmark helpers. Each benchmark that imports them takes the data directory as its first argument."""

import re
import sys
import time
import warnings
from pathlib import Path

import numpy as np

import satclf

DATA = Path(sys.argv[1])
warnings.simplefilter("ignore")


def load_eurosat(split_prefix="eurosat"):
    """Return EuroSAT's training, validation and test chips."""
    chips = satclf.data.load(DATA / "eurosat_rgb")
    return satclf.data.read_lists(chips, DATA / "eurosat_splits" / split_prefix).split()


def sample_per_class(chips, counts, seed=0):
    """Return a random sample of `counts` chips per class: one count, or one for each class."""
    rng = np.random.default_rng(seed)
    class_indices = [rng.permutation(np.flatnonzero(chips.labels == label)) for label in range(len(chips.classes))]
    counts = np.broadcast_to(counts, len(class_indices))
    return chips[np.concatenate([indices[:count] for indices, count in zip(class_indices, counts, strict=True)])]


def time_call(function, *arguments, **options):
    """Return the result of the call, and its duration in seconds."""
    start_time = time.perf_counter()
    return function(*arguments, **options), time.perf_counter() - start_time


def read_memory_megabytes(field):
    """Return a field of Linux's process status: VmHWM is the peak, and RssAnon excludes mapped files."""
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def run_benchmarks(*benchmarks, **benchmarks_by_name):
    """Run the benchmarks that the command line names after the data directory."""
    sys.stdout.reconfigure(line_buffering=True)
    benchmarks_by_name |= {benchmark.__name__: benchmark for benchmark in benchmarks}
    for name in sys.argv[2:]:
        benchmarks_by_name[name]()
