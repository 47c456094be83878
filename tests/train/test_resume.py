import io
import itertools
import json
import os
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest

import satclf
from satclf import InputError, data, models
from satclf.backend import hardware
from satclf.models.builder import Top, assemble_model
from satclf.train import model_setup, run_directory


@pytest.fixture(autouse=True)
def enable_checkpoint_every_step(monkeypatch):
    monkeypatch.setattr(run_directory, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(run_directory, "MAX_SAVING_FRACTION", np.inf)


def build_small_model(seed, dropout=0.3):
    def build_network(x):
        return Top(2, dropout=dropout).classify(satclf.layers.ConvBlock(4)(x))

    with model_setup.use_seed(seed):
        return assemble_model("small", (18, 18, 3), 2, None, build_network)


def fit_model(model, chips, out=None, interrupt_step=None, **options):
    step_counter = itertools.count(1)

    def raise_interrupt(step, logs):
        if next(step_counter) == interrupt_step:
            raise KeyboardInterrupt

    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=raise_interrupt)]
    options = {"epochs": 3, "batch_size": 16, "verbose": False} | options
    return satclf.train.fit(model, chips[:64], chips[64:], out=out, callbacks=callbacks, **options)


@pytest.mark.parametrize(("recipe", "precision"), [("fast", "float32"), ("adam", "bfloat16"), ("rmsprop", "float32")])
def test_resumed_run_equals_uninterrupted_run(colour_chips, tmp_path, monkeypatch, recipe, precision):
    monkeypatch.setenv("SATCLF_PRECISION", precision)
    uninterrupted, model = fit_model(build_small_model(0), colour_chips, recipe=recipe), build_small_model(0)
    for interrupt_step in np.random.default_rng(len(recipe)).integers(3, 7, 2):
        with pytest.raises(KeyboardInterrupt):
            fit_model(model, colour_chips, tmp_path, interrupt_step, recipe=recipe)
    assert models.classes_of(satclf.load(tmp_path)) == ("0", "1")
    resumed = fit_model(build_small_model(1), colour_chips, tmp_path, recipe=recipe, epochs=None)
    np.testing.assert_equal(resumed.model.get_weights(), uninterrupted.model.get_weights())
    assert resumed.history.drop(columns="seconds").equals(uninterrupted.history.drop(columns="seconds"))
    assert sorted(path.name for path in tmp_path.glob("[!.]*")) == ["history.csv", "model.keras"]


def test_checkpoint_rejects_other_runs_and_survives_failed_write(colour_chips, tmp_path, monkeypatch):
    with pytest.raises(KeyboardInterrupt):
        fit_model(build_small_model(0), colour_chips, tmp_path, 3)
    (tmp_path / "notes.txt").write_text("user content")
    checkpoint_bytes = (tmp_path / "checkpoint.npz").read_bytes()
    modified_chips = data.from_arrays(colour_chips.pixels() + 1, colour_chips.labels)
    for message, chips, options in (
        (r"epochs \(was 3\)", colour_chips, {"epochs": 4}),
        ("training chips", modified_chips, {}),
    ):
        with pytest.raises(InputError, match=f"another run.*{message}"):
            fit_model(build_small_model(0), chips, tmp_path, **options)
    with run_directory.RunDirectory(tmp_path).acquire_lock(), pytest.raises(InputError, match="Another run is using"):
        fit_model(build_small_model(0), colour_chips, tmp_path)

    def raise_disk_full(path, content):
        path.write_text("partial")
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(type(tmp_path), "write_bytes", raise_disk_full)
        fit_model(build_small_model(0), colour_chips, tmp_path)
    assert (tmp_path / "checkpoint.npz").read_bytes() == checkpoint_bytes
    assert (tmp_path / "notes.txt").read_text() == "user content"
    np.savez(newer_checkpoint := io.BytesIO(), header=json.dumps({"format_version": 99}))
    for message, content in (("Upgrade", newer_checkpoint.getvalue()), ("damaged", checkpoint_bytes[:-99])):
        (tmp_path / "checkpoint.npz").write_bytes(content)
        with pytest.raises(InputError, match=message):
            fit_model(build_small_model(0), colour_chips, tmp_path)


def test_calibration_failure_keeps_weights_and_resume_requires_same_initial_model(colour_chips, tmp_path, monkeypatch):
    model, other_model = (fit_model(build_small_model(seed), colour_chips, epochs=1).model for seed in range(2))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(satclf.train.fitting, "calibrate_predictions", lambda *_: 1 / 0)
        fit_model(model, colour_chips, tmp_path)
    np.testing.assert_equal(satclf.load(tmp_path).get_weights(), model.get_weights())
    with pytest.raises(InputError, match="starting model"):
        fit_model(other_model, colour_chips, tmp_path)
    assert len(fit_model(model, colour_chips, tmp_path).history) == 3


def test_training_step_gives_same_loss_with_xla(colour_chips, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "float32")
    expected_loss = fit_model(build_small_model(0, 0), colour_chips, epochs=1).history["loss"]
    monkeypatch.setattr(hardware, "uses_xla", lambda: True)
    xla_loss = fit_model(build_small_model(0, 0), colour_chips, epochs=1).history["loss"]
    np.testing.assert_allclose(xla_loss, expected_loss, rtol=1e-3)


WORKER_SCRIPT = """
import os, sys, threading, keras, numpy as np, satclf, tensorflow as tf
from satclf.train import run_directory
strategy, (output_directory, kill_step) = satclf.train.default_strategy(), sys.argv[1:]
run_directory.CHECKPOINT_INTERVAL_SECONDS, run_directory.MAX_SAVING_FRACTION = 0, np.inf
chips, read_sizes = satclf.data.synthetic(9, side=18)[:33], []
get_values = satclf.data.Chips.values
def record_read(self, indices=slice(None)):
    if threading.current_thread() is not threading.main_thread():  # Only the input pipeline uses other threads.
        read_sizes.append(len(indices))
    return get_values(self, indices)
satclf.data.Chips.values = record_read
def kill_worker(step, logs):
    if step == int(kill_step):
        os.kill(os.getpid(), 9)
callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=kill_worker)]
options = dict(recipe="adam", epochs=1, batch_size=8, calibrate=False, verbose=False)
weights = satclf.train.fit("ship", chips, out=output_directory, callbacks=callbacks, **options).model.get_weights()
assert read_sizes and set(read_sizes) == {4}, read_sizes
single_device = tf.distribute.get_strategy()
expected = satclf.train.fit("ship", chips, strategy=single_device, **options).model.get_weights()
np.testing.assert_allclose(*(np.concatenate([*map(np.ravel, arrays)]) for arrays in (weights, expected)), atol=2e-4)
np.savez(output_directory + ".npz", *weights)
"""


def test_two_workers_match_one_and_resume_after_worker_is_killed(tmp_path):
    def run_workers(kill_steps):
        """Return each worker's stderr. A worker kills itself after its step in `kill_steps`, unless that is -1."""
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}" for server in (first, second)]}
        for index, kill_step in enumerate(kill_steps):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
            environment = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
            environment |= {"TF_CONFIG": config, "SATCLF_PRECISION": "float32"}
            command = [sys.executable, "-c", WORKER_SCRIPT, tmp_path / str(index), str(kill_step)]
            workers.append(subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True))
        return [worker.communicate(timeout=200)[1] for worker in workers[-2:]]

    workers = []
    try:
        assert "A worker disconnected" in run_workers((-1, 2))[0]
        stderr_outputs = run_workers((-1, -1))
    finally:
        for worker in workers:
            worker.kill()
    assert [worker.returncode for worker in workers[2:]] == [0, 0], stderr_outputs[0][-2000:]
    assert all("Resuming from the checkpoint" in stderr for stderr in stderr_outputs)
    np.testing.assert_equal(*(dict(np.load(tmp_path / f"{index}.npz")) for index in range(2)))
    assert (tmp_path / "0/model.keras").exists()
    assert not (tmp_path / "1").exists()


def test_evaluator_does_not_claim_run_directory(colour_chips, tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        cluster = {"worker": [f"127.0.0.1:{server.getsockname()[1]}"]}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": "evaluator", "index": 0}}))
        with pytest.warns(satclf.Notice, match="evaluator"):
            satclf.train.fit("ship", colour_chips, out=tmp_path / "run", epochs=1, verbose=False)
    assert not (tmp_path / "run").exists()
