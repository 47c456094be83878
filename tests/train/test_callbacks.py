"""Keras's callbacks, in both precisions."""

import inspect
from pathlib import Path

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import run_python
from keras import callbacks

import satclf
from satclf.backend import hardware


@pytest.fixture(params=["float32", "bfloat16"])
def fit(request, colour_chips, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", request.param)

    def fit_with_callbacks(*run_callbacks, **options):
        options = {"recipe": "adam", "epochs": 2, "batch_size": 16, "verbose": False, "calibrate": False} | options
        return satclf.train.fit("ship", colour_chips[:32], colour_chips[32:48], callbacks=run_callbacks, **options)

    return fit_with_callbacks


def test_every_keras_callback_has_a_test_here():
    names = {name for name, _ in inspect.getmembers(callbacks, inspect.isclass)} - {"CallbackList", "RemoteMonitor"}
    source = Path(__file__).read_text("utf-8")
    assert [name for name in names if f"callbacks.{name}" not in source] == []


def test_hooks_run_in_the_order_of_keras_fit(fit, colour_chips):
    class Recorder(callbacks.Callback):
        def __init__(self):
            super().__init__()
            self.calls = []

        def __getattribute__(self, name):
            if not name.startswith(("on_train", "on_test", "on_epoch")):
                return super().__getattribute__(name)

            def record_call(*arguments, logs=None):
                logs = next((value for value in (logs, *arguments) if isinstance(value, dict)), {})
                self.calls.append((name, sorted(logs)))

            return record_call

    fit(actual := Recorder())
    model, pixels = satclf.models.ship(colour_chips.shape), colour_chips.pixels()
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    validation = pixels[:16], colour_chips.labels[:16]
    model.fit(pixels[:32], colour_chips.labels[:32], 16, 2, 0, [expected := Recorder()], validation_data=validation)
    assert actual.calls == expected.calls


def test_logging_callbacks_and_added_logs(fit, tmp_path, capsys):
    add_log = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: logs.update(score=np.float32(epoch), note="ok"))
    history, csv_logger = callbacks.History(), callbacks.CSVLogger(tmp_path / "log.csv")
    result = fit(
        callbacks.ProgbarLogger(), callbacks.TerminateOnNaN(), history, csv_logger, add_log, out=tmp_path, verbose=True
    )
    assert result.history[["score", "note"]].to_numpy().tolist() == [[0, "ok"], [1, "ok"]]
    assert history.history["val_loss"] == result.history["val_loss"].tolist()
    np.testing.assert_allclose(pd.read_csv(tmp_path / "log.csv")["loss"], result.history["loss"])
    assert "val_accuracy" in capsys.readouterr().out
    satclf.save(result.model, tmp_path / "a.h5")


def test_tensorboard_writes_training_and_validation_events(fit, tmp_path):
    fit(callbacks.TensorBoard(tmp_path, histogram_freq=1))
    for name in ("train", "validation"):
        assert b"epoch_accuracy" in b"".join(path.read_bytes() for path in tmp_path.glob(f"{name}/events*"))


def test_learning_rate_callbacks_reach_the_optimiser_and_the_history(fit):
    scheduled = fit(callbacks.LearningRateScheduler(lambda epoch: 0.01 / (epoch + 1))).history
    np.testing.assert_allclose(scheduled["learning_rate"], [0.01, 0.005])
    reduced = fit(callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=99), epochs=3).history
    np.testing.assert_allclose(reduced["learning_rate"], [0.001, 0.001, 0.0005])


def test_early_stopping_restores_the_checkpointed_weights(fit, tmp_path):
    stop = callbacks.EarlyStopping(min_delta=99, patience=2, restore_best_weights=True)
    result = fit(stop, callbacks.ModelCheckpoint(tmp_path / "{epoch}.keras"), recipe="fast", epochs=9)
    saved = satclf.load(tmp_path / "1.keras")
    assert (len(result.history), saved.layers[2].compute_dtype) == (3, "float32")
    np.testing.assert_equal(result.model.get_weights(), saved.get_weights())


def test_orbax_checkpoint_holds_the_weights(fit, tmp_path):
    pytest.importorskip("orbax.checkpoint")  # It needs JAX, which is not a development dependency.
    model = fit(callbacks.OrbaxCheckpoint(str(tmp_path), save_on_background=False), recipe="fast").model
    loaded = keras.saving.load_model(str(tmp_path))
    np.testing.assert_array_equal(loaded.get_layer("logits").kernel, model.get_layer("logits").kernel)


def test_backup_and_restore_skips_finished_epochs(fit, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(callbacks.BackupAndRestore(tmp_path), callbacks.LambdaCallback(on_epoch_begin=interrupt), epochs=3)
    history = fit(callbacks.BackupAndRestore(tmp_path), epochs=3).history
    assert history.index.tolist() == [3]
    assert history["loss"][3] == pytest.approx(fit(epochs=3).history["loss"][3], rel=0.1)


def test_swap_ema_weights_validates_the_average(fit):
    plain, swapped = (fit(*extra, recipe="rmsprop", epochs=30).history for extra in ([], [callbacks.SwapEMAWeights()]))
    np.testing.assert_allclose(swapped["loss"][:3], plain["loss"][:3], rtol=0.02)
    assert swapped["val_loss"][2] > 1.02 * plain["val_loss"][2]


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
def test_weight_change_by_a_callback_is_trained_on(fit, hook):
    def zero_logits(index, logs):
        for weight in callback.model.get_layer("logits").weights:
            weight.assign(np.zeros(weight.shape))

    callback = callbacks.LambdaCallback(**{hook: zero_logits})
    np.testing.assert_allclose(fit(callback, batch_size=32).history["loss"], np.log(2), rtol=1e-5)


def test_xla_is_skipped_for_layers_that_do_not_support_it(colour_chips, monkeypatch):
    monkeypatch.setattr(hardware, "uses_xla", lambda: True)
    layers = [keras.layers.RandomRotation(0.1), keras.layers.RandomZoom(0.1), keras.layers.GlobalAveragePooling2D()]
    network = keras.Sequential([keras.Input(colour_chips.shape), *layers, keras.layers.Dense(2)])
    assert np.isfinite(satclf.train.fit(network, colour_chips, epochs=1, verbose=False).history["loss"]).all()


def test_fit_inside_a_strategy_scope_trains_on_callback_changes_without_xla():
    run_python("""
import keras, numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import satclf
satclf.train.trainer.hardware.uses_xla = lambda: True
chips = satclf.data.synthetic(8, side=18)
def zero_logits(epoch, logs):
    for weight in callback.model.get_layer("logits").weights:
        weight.assign(np.zeros(weight.shape, "float32"))
callback = keras.callbacks.LambdaCallback(on_epoch_begin=zero_logits)
with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
    for train in (chips, chips.dataset()):
        model = satclf.models.compact(chips.shape, 4)
        result = satclf.train.fit(model, train, chips, epochs=2, batch_size=32, callbacks=[callback])
        np.testing.assert_allclose(result.history["loss"], np.log(4), rtol=1e-5)
""")
