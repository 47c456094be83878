"""Train `compact` on EuroSAT's standard lists with each backend, from the same initial weights.

python benchmarks/backends.py $SATCLF_DATA [EPOCHS]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from common import DATA, load_eurosat, time_call

import satclf
from satclf.train.model_setup import use_seed

with tempfile.TemporaryDirectory() as directory:
    train, model_path = load_eurosat()[0], Path(directory, "untrained.keras")
    with use_seed(0):
        satclf.save(satclf.models.compact(train.shape, train.classes), model_path)
    command = [sys.executable, "-m", "satclf", "train", DATA / "eurosat_rgb", "--model", model_path]
    command += ["--split-lists", DATA / "eurosat_splits/eurosat", *(f"--epochs={count}" for count in sys.argv[2:])]
    for backend in ("tensorflow", "jax"):
        run, environment = Path(directory, backend), os.environ | {"KERAS_BACKEND": backend}
        _, seconds = time_call(
            subprocess.run, [*command, "--out", run], env=environment, check=True, capture_output=True
        )
        accuracy = json.loads((run / "metrics.json").read_text())["accuracy"]
        print(f"{backend}: {accuracy:.2%} in {seconds:.0f} s", flush=True)
