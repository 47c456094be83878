"""Resuming after SIGKILL, data sets beyond memory, and two workers. Linux only.

python benchmarks/large_runs.py $SATCLF_DATA kills tenfold bands workers
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
import simplejpeg
from common import DATA, read_memory_megabytes, run_benchmarks, time_call

import satclf
from satclf.train.checkpoints import Checkpoint

CHECKPOINTING_SCRIPT = """
import sys, satclf
from satclf.train import run_directory
run_directory.CHECKPOINT_INTERVAL_SECONDS, run_directory.MAX_SAVING_FRACTION = 0, 1  # Saving takes half of the time.
satclf.train.fit("compact", *satclf.data.synthetic(50, side=16).split()[:2], epochs=25, out=sys.argv[1], verbose=False)
"""
WORKER_SCRIPT = """
import sys, numpy as np, satclf
satclf.train.default_strategy()
data, weights_path = sys.argv[1:]
chips = satclf.data.read_lists(satclf.data.load(f"{data}/eurosat_rgb"), f"{data}/eurosat_splits/eurosat")
train, val, test = chips.split()
model = satclf.train.fit("compact", train[1:], val[::10], epochs=3, verbose=False).model
np.savez(weights_path, *model.get_weights())
print(f"{len(train) - 1} chips, test accuracy {satclf.eval.evaluate(model, test).accuracy:.2%}")
"""


def check_resume_after_kill():
    rng, interrupted_save_count = np.random.default_rng(0), 0
    command = [sys.executable, "-c", CHECKPOINTING_SCRIPT]
    with tempfile.TemporaryDirectory() as directory:
        killed_run, reference_run = Path(directory, "killed"), Path(directory, "reference")
        checkpoint_path = killed_run / "checkpoint.npz"
        for _ in range(20):
            start_time = time.time()
            process = subprocess.Popen([*command, killed_run], stderr=subprocess.DEVNULL)
            while not checkpoint_path.exists() or checkpoint_path.stat().st_mtime < start_time:
                assert process.poll() is None
                time.sleep(0.01)
            time.sleep(rng.uniform(0, 0.4))
            process.kill()
            process.wait()
            interrupted_save_count += any(killed_run.glob(".unfinished-*"))
            Checkpoint(checkpoint_path.read_bytes(), killed_run)
        for run in (killed_run, reference_run):
            subprocess.run([*command, run], check=True, stderr=subprocess.DEVNULL)
        weights = [satclf.load(run).get_weights() for run in (killed_run, reference_run)]
    print(f"20 kills, {interrupted_save_count} during a save. Every checkpoint loaded.")
    print(f"Equal to an uninterrupted run: {all(map(np.array_equal, *weights, strict=True))}")


def measure_training(chips, step_count=100):
    """Describe the images per second after a warm-up, and the anonymous megabytes before and after those steps."""
    samples = []

    def record_sample(step, logs):
        if step in (10, 10 + step_count):
            samples.append((time.perf_counter(), read_memory_megabytes("RssAnon")))
            callback.model.stop_training = len(samples) == 2

    callback = keras.callbacks.LambdaCallback(on_train_batch_end=record_sample)
    satclf.train.fit("compact", chips, epochs=1, batch_size=64, calibrate=False, callbacks=[callback], verbose=False)
    (start_time, start_megabytes), (end_time, end_megabytes) = samples
    return f"{64 * step_count / (end_time - start_time):.0f} img/s, {start_megabytes:.0f} to {end_megabytes:.0f} MB"


def measure_tenfold_chips():
    """Use EuroSAT's chips, each rolled by ten different offsets so that they are not duplicates."""
    chips, model = satclf.data.load(DATA / "eurosat_rgb"), satclf.load("eurosat")
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SATCLF_CACHE"] = f"{directory}/cache"
        for label, name in enumerate(chips.classes):
            Path(directory, "chips", name).mkdir(parents=True)
            for index, pixels in enumerate(chips[chips.labels == label].pixels()):
                for shift in range(10):
                    jpeg = simplejpeg.encode_jpeg(np.roll(pixels, 6 * shift, axis=(0, 1)))
                    Path(directory, "chips", name, f"{index}-{shift}.jpg").write_bytes(jpeg)
        for source in (DATA / "eurosat_rgb", Path(directory, "chips")):
            chips, load_seconds = time_call(satclf.data.load, source)
            seconds = {"list": load_seconds, "predict": time_call(satclf.predict, model, source)[1]}
            seconds |= {"decode": time_call(chips.decode)[1], "split": time_call(chips.split)[1]}
            seconds["audit"] = time_call(satclf.data.audit, chips)[1]
            print(f"{len(chips):,} chips:", *(f"{name} {duration:.1f} s;" for name, duration in seconds.items()))
            print("  training:", measure_training(chips))


def measure_disk_cache():
    """Use 27 links to each of EuroSAT's 13-band chips: 860 MB, under a memory limit of 256 MB."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["SATCLF_CACHE"] = f"{directory}/cache"
        for path in DATA.glob("eurosat_ms/*/*.tif"):
            Path(directory, "chips", path.parent.name).mkdir(parents=True, exist_ok=True)
            for index in range(27):
                Path(directory, "chips", path.parent.name, f"{index}-{path.name}").symlink_to(path.resolve())
        for memory_limit in ("256", "2048"):
            os.environ["SATCLF_MEMORY_MB"] = memory_limit
            print(f"A limit of {memory_limit} MB:", measure_training(satclf.data.load(Path(directory, "chips"))))


def check_two_workers():
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
    environment = os.environ | {"no_proxy": "127.0.0.1", "TF_NUM_INTRAOP_THREADS": "1", "OMP_NUM_THREADS": "1"}
    with tempfile.TemporaryDirectory() as directory:
        processes = []
        for index in range(2):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            command = [sys.executable, "-c", WORKER_SCRIPT, DATA, f"{directory}/{index}"]
            processes.append(subprocess.Popen(command, env=environment | {"TF_CONFIG": config}))
        assert [process.wait() for process in processes] == [0, 0]
        weights = [np.load(f"{directory}/{index}.npz").values() for index in range(2)]
        print(f"The two workers' weights are identical: {all(map(np.array_equal, *weights, strict=True))}")


run_benchmarks(
    kills=check_resume_after_kill, tenfold=measure_tenfold_chips, bands=measure_disk_cache, workers=check_two_workers
)
