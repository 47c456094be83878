import random
import warnings

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import make_noise, run_python, write_raster, write_split_directories

import satclf
from satclf import InputError, Notice, data, models
from satclf.eval import evaluate
from satclf.inference import facts_of
from satclf.train import TrainingFailed, model_setup, recipes
from satclf.train.recipes import Workload


def fit_quietly(*arguments, **options):
    return satclf.train.fit(*arguments, verbose=False, **options)


def build_tiny_network(shape, *output_layers):
    conv_layers = [keras.layers.Conv2D(8, 3), keras.layers.BatchNormalization(), keras.layers.ReLU()]
    return keras.Sequential([keras.Input(shape), *conv_layers, keras.layers.GlobalAveragePooling2D(), *output_layers])


def test_fast_recipe_reaches_accuracy_and_records_history(fit_result, pattern_splits):
    assert evaluate(fit_result.model, pattern_splits[2]).accuracy > 0.8
    assert list(fit_result.history) == ["loss", "accuracy", "val_loss", "val_accuracy", "seconds"]
    assert fit_result.history["val_accuracy"].iloc[-1] == evaluate(fit_result.model, pattern_splits[1]).accuracy
    assert fit_result.failure is None


@pytest.mark.parametrize("name", ["inception", "vgg", "resnet", "ship"])
def test_every_architecture_is_accurate_after_three_epochs(name, colour_chips):
    assert evaluate(fit_quietly(name, colour_chips, epochs=3).model, colour_chips).accuracy > 0.95


def test_normalisation_uses_only_training_chips(fit_result, pattern_splits):
    normalise = fit_result.model.layers[1]
    np.testing.assert_allclose(normalise.mean, pattern_splits[0].pixels().mean(axis=(0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(normalise.std, pattern_splits[0].pixels().std(axis=(0, 1, 2)), rtol=1e-5)


def test_adam_and_rmsprop_recipes_match_published_hyperparameters(colour_chips):
    card, tutorial = recipes.create_plan("adam", Workload(1000)), recipes.create_plan("rmsprop", Workload(1000))
    assert (card.epochs, card.batch_size, card.learning_rate, card.label_smoothing) == (50, 64, 0.001, 0.1)
    assert (tutorial.epochs, tutorial.batch_size, tutorial.label_smoothing, tutorial.augment) == (10, 32, 0, False)
    normalise = fit_quietly("ship", colour_chips, recipe="rmsprop", epochs=1).model.layers[1]
    assert (normalise.mean.numpy().tolist(), normalise.std.numpy().tolist()) == ([0] * 3, [255] * 3)


@pytest.mark.parametrize(("minimum", "maximum", "is_standardised"), [(0, 1.05, True), (-30, 5, True), (0, 255, False)])
def test_only_values_in_8_bit_range_keep_fixed_scale(colour_chips, minimum, maximum, is_standardised):
    pixels = minimum + colour_chips.pixels() / colour_chips.pixels().max() * (maximum - minimum)
    model = models.ship(colour_chips.shape)
    assert not model_setup.is_trained(model)
    model_setup.adopt_input(model, data.from_arrays(pixels), standardise=False)
    expected_std = pixels.std(axis=(0, 1, 2)) if is_standardised else 255
    np.testing.assert_allclose(model.layers[1].std, expected_std, rtol=1e-4)
    assert model_setup.is_trained(model)


def test_fast_recipe_has_at_least_300_steps():
    for chip_count in (50, 300, 5000):
        plan = recipes.create_plan("fast", Workload(chip_count))
        assert plan.epochs * chip_count / plan.batch_size >= 300


def test_adam_recipe_restores_latest_best_epoch(colour_chips):
    gradient_ascent = keras.callbacks.LearningRateScheduler(lambda epoch: 0.001 if epoch < 3 else -0.01)
    weights = []
    recorder = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: weights.append(recorder.model.get_weights()))
    options = {"recipe": "adam", "epochs": 5, "callbacks": [gradient_ascent, recorder], "calibrate": False}
    result = fit_quietly("ship", colour_chips, colour_chips, **options)
    accuracies = result.history["val_accuracy"].to_numpy()
    best_epochs = np.flatnonzero(accuracies == accuracies.max())
    assert len(best_epochs) > 1
    assert best_epochs[-1] < 4
    np.testing.assert_equal(result.model.get_weights(), weights[best_epochs[-1]])


def test_seed_makes_run_deterministic_without_changing_global_state(colour_chips):
    def get_global_state():
        return random.getstate(), np.random.get_state()[1].tolist(), keras.config.dtype_policy().name  # noqa: NPY002

    initial_state = get_global_state()
    weights, same_seed_weights, other_seed_weights = (
        fit_quietly("vgg", colour_chips[:32], epochs=1, seed=seed).model.get_weights() for seed in (1, 1, 2)
    )
    np.testing.assert_equal(weights, same_seed_weights)
    assert not np.array_equal(weights[-3], other_seed_weights[-3])
    assert get_global_state() == initial_state


def test_model_is_trained_in_place_and_adopts_class_and_band_names(pattern_splits):
    model = models.ship(pattern_splits[0].shape, 4)
    initial_kernel = model.get_layer("logits").kernel.numpy()
    assert fit_quietly(model, pattern_splits[0], epochs=1).model is model
    assert not np.array_equal(model.get_layer("logits").kernel, initial_kernel)
    assert list(models.classes_of(model)) == pattern_splits[0].classes
    assert list(model.layers[1].bands) == pattern_splits[0].bands


def test_fit_preserves_model_class_order(colour_chips):
    model = fit_quietly(models.ship(colour_chips.shape, ["1", "0"]), colour_chips, epochs=3).model
    np.testing.assert_array_equal(model(colour_chips.pixels()).numpy().argmax(axis=1), 1 - colour_chips.labels)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_custom_network_gets_raw_pixels_and_correct_batch_norm_statistics(colour_chips, tmp_path, suffix):
    network = build_tiny_network(colour_chips.shape, keras.layers.Dense(2, activation="softmax"))
    model = fit_quietly(network, colour_chips, epochs=8, learning_rate=0.02, calibrate=False).model
    probabilities = network(colour_chips.pixels().astype("float32")).numpy()
    np.testing.assert_array_equal(probabilities.argmax(axis=1), colour_chips.labels)
    satclf.save(model, tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(satclf.load(tmp_path / f"a.{suffix}")(colour_chips.pixels()), probabilities, atol=1e-5)


def test_fit_handles_int16_with_nodata_and_constant_band(tmp_path):
    for index in range(32):
        pixels = make_noise((12, 12, 3), "int16", index) // 1000 + 20_000 + index % 2 * 40
        pixels[..., 1], pixels[:3] = 7, -9999
        write_raster(tmp_path / "ab"[index % 2] / f"{index}.tif", pixels, nodata=-9999)
    chips = data.load(tmp_path)
    model = fit_quietly("ship", chips, epochs=8).model
    assert evaluate(model, chips).accuracy == 1
    np.testing.assert_array_equal(model(chips.pixels()).numpy().argmax(axis=1), chips.labels)
    with warnings.catch_warnings(action="error", category=Notice):  # Arrays do not declare a nodata value.
        from_chips, from_array = (
            satclf.predict(model, source).drop(columns="id") for source in (chips, chips.pixels())
        )
    pd.testing.assert_frame_equal(from_chips, from_array)


def test_callbacks_can_stop_run_and_change_learning_rate(colour_chips):
    scheduler = keras.callbacks.LearningRateScheduler(lambda epoch: 0.0 if epoch else 0.001)
    early_stopping = keras.callbacks.EarlyStopping("val_loss", patience=1)
    result = fit_quietly("ship", colour_chips, colour_chips, recipe="adam", callbacks=[scheduler, early_stopping])
    assert len(result.history) == 2
    assert getattr(result.model, "optimizer", None) is None


def test_callbacks_can_monitor_val_accuracy(colour_chips):
    early_stopping = keras.callbacks.EarlyStopping("val_accuracy", patience=1)
    result = fit_quietly("ship", colour_chips, colour_chips, epochs=20, callbacks=[early_stopping])
    accuracies = result.history["val_accuracy"]
    assert len(accuracies) == accuracies.idxmax() + 1


def test_callbacks_cannot_override_learning_rate_schedule(colour_chips):
    with pytest.raises(InputError, match="own schedule"):
        fit_quietly("ship", colour_chips, callbacks=[keras.callbacks.ReduceLROnPlateau()])


def test_predefined_split_applies_in_fit_calibrate_and_evaluate(colour_chips, tmp_path):
    write_split_directories(tmp_path, colour_chips, train=12, val=4, test=8)
    chips = data.load(tmp_path, skip_bad=True)
    for val in (None, chips):
        result = fit_quietly("ship", chips, val, epochs=1)
        assert (result.train_chips, result.val_chips) == (12, 4)
    assert [evaluate(result.model, source).n for source in (tmp_path, chips, chips.drop_split())] == [8, 8, 8]
    assert evaluate(result.model, chips.drop_split(), include_training=True).n == 24
    calibration = satclf.eval.calibrate(result.model, chips, chips)
    assert calibration.chips == 4
    np.testing.assert_allclose(calibration.levels[0], colour_chips.pixels()[:12:2].mean(axis=(0, 1, 2)), rtol=1e-5)
    train = chips.split(by="random")[0]
    assert fit_quietly("ship", train, epochs=1, calibrate=False).train_chips == len(train)


def test_predefined_split_without_val_never_validates_on_test_chips(colour_chips, tmp_path):
    write_split_directories(tmp_path, colour_chips, train=40, test=8)
    result = fit_quietly("ship", data.load(tmp_path), data.load(tmp_path), epochs=1)
    assert (result.train_chips, result.val_chips) == (36, 4)
    with pytest.raises(InputError, match="no validation chips"):
        satclf.eval.calibrate(result.model, data.load(tmp_path), data.load(tmp_path))


def test_rejected_or_failed_run_leaves_model_unchanged(colour_chips):
    model = fit_quietly("ship", colour_chips, epochs=1).model
    initial_weights, initial_spec = model.get_weights(), facts_of(model)
    with pytest.raises(InputError, match="has only"):
        fit_quietly(model, colour_chips, data.from_arrays(colour_chips.pixels()[:2], ["sea", "land"]))
    with pytest.raises(TrainingFailed):
        fit_quietly(model, colour_chips, recipe="adam", learning_rate=1e30, epochs=2)
    np.testing.assert_equal(model.get_weights(), initial_weights)
    assert facts_of(model) == initial_spec


def test_trained_network_without_batch_norm_is_fine_tuned(colour_chips):
    network = keras.Sequential([keras.Input(colour_chips.shape), keras.layers.Flatten(), keras.layers.Dense(2)])
    learning_rates = [fit_quietly(network, colour_chips, epochs=1).plan.learning_rate for _ in range(2)]
    assert learning_rates == [
        recipes.create_plan("fast", Workload(96, is_pretrained)).learning_rate for is_pretrained in (False, True)
    ]


def test_balance_multiplies_rare_class_odds_by_constant_factor(colour_chips):
    imbalanced_chips = colour_chips[(colour_chips.labels == 0) | (np.arange(96) < 12)]
    balanced, baseline = (
        fit_quietly("ship", imbalanced_chips, epochs=1, balance=balance, calibrate=False).model(colour_chips.pixels())
        for balance in (None, False)
    )
    np.testing.assert_allclose(
        (balanced[:, 1] / balanced[:, 0]) / (baseline[:, 1] / baseline[:, 0]), 8**0.75, rtol=1e-3
    )


def test_collapsed_run_is_reported(colour_chips):
    with pytest.warns(Notice, match="collapsed"):
        result = fit_quietly("ship", data.from_arrays(colour_chips.pixels() * 0, colour_chips.labels), epochs=4)
    assert "for every chip" in result.failure


def test_nan_loss_raises_training_failed(colour_chips):
    network = build_tiny_network(colour_chips.shape, keras.layers.Dense(2), keras.layers.Rescaling(np.nan))
    with pytest.raises(TrainingFailed, match="nan"):
        fit_quietly(network, colour_chips, epochs=1)


def test_output_directory_gets_model_and_is_not_overwritten(colour_chips, tmp_path):
    fit_quietly("ship", colour_chips, epochs=2, out=tmp_path)
    assert models.classes_of(satclf.load(tmp_path)) == ("0", "1")
    assert pd.read_csv(tmp_path / "history.csv")["epoch"].tolist() == [1, 2]
    with pytest.raises(InputError, match="already holds"):
        fit_quietly("ship", colour_chips, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": "alexnet"}, "Choose from"),
        ({"recipe": "sgd"}, "Choose from"),
        ({"epochs": 0}, "above 0"),
        ({"precision": 95}, "between 0 and 1"),
        ({"augment": "all"}, "mirror"),
        ({"model_options": {"freeze": 1}}, "no option freeze"),
        ({"train": data.from_arrays(make_noise((4, 8, 8)), ["a"] * 4)}, "two classes"),
        ({"train": data.from_arrays(make_noise((4, 8, 8)))}, "has a label"),
        ({"train": make_noise((4, 8, 8))}, "must be Chips"),
    ],
)
def test_invalid_arguments_are_rejected_before_training(colour_chips, options, message):
    with pytest.raises(InputError, match=message):
        fit_quietly(**{"model": "ship", "train": colour_chips, **options})


def test_two_mirrored_devices_match_one_device_with_odd_chip_count():
    code = """
import numpy as np, tensorflow as tf
cpu = tf.config.list_physical_devices("CPU")[0]
tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
import satclf
chips, mirrored = satclf.data.synthetic(9, side=18)[:33], tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
options = {"epochs": 2, "calibrate": False, "verbose": False}
runs = [satclf.train.fit("ship", chips, strategy=strategy, **options) for strategy in (None, mirrored)]
np.testing.assert_allclose(*(run.history["loss"] for run in runs), rtol=0.01)
assert np.isfinite(satclf.train.fit("resnet", chips, epochs=2, strategy=mirrored).model(chips.pixels())).all()
"""
    assert "Epoch 2/2" in run_python(code).stderr


def test_fit_reaches_accuracy_on_13_band_eurosat(real_data):
    train, val, test = data.load(real_data / "eurosat_ms").split()
    assert evaluate(fit_quietly("compact", train, val, epochs=12).model, test).accuracy > 0.6


@pytest.mark.parametrize("rare_counts", [[1], [4, 4, 1]])
def test_balance_keeps_accuracy_with_singleton_class(rare_counts):
    class_counts = [1500, *rare_counts]
    labels = np.repeat(range(len(class_counts)), class_counts)
    pixels = make_noise((len(labels), 8, 8, 4)) // 4 + 120 * np.eye(4, dtype="uint8")[labels, None, None]
    chips = data.from_arrays(pixels, labels)
    report = evaluate(fit_quietly("ship", chips, epochs=4, calibrate=False).model, chips)
    assert report.accuracy > 0.99


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_model_saves_during_and_after_training_with_callbacks(colour_chips, tmp_path, suffix):
    callbacks = [keras.callbacks.EarlyStopping(), keras.callbacks.ModelCheckpoint(tmp_path / f"epoch.{suffix}")]
    model = fit_quietly("ship", colour_chips, colour_chips, epochs=1, callbacks=callbacks).model
    satclf.save(model, tmp_path / f"final.{suffix}")
    for name in ("epoch", "final"):
        np.testing.assert_array_equal(
            satclf.load(tmp_path / f"{name}.{suffix}").layers[2].kernel, model.layers[2].kernel
        )


def test_subsets_keep_the_predefined_split_until_drop_split(colour_chips, tmp_path):
    chips = data.load(write_split_directories(tmp_path, colour_chips, train=12, val=4, test=8))
    for subset in (chips.labelled(), chips[:], chips[chips.labels >= 0], chips.select(chips.table["id"][::-1])):
        result = fit_quietly("ship", subset, epochs=1)
        assert (result.train_chips, result.val_chips, evaluate(result.model, subset).n) == (12, 4, 8)
    test = chips.split()[2]
    with pytest.raises(InputError, match="drop_split"):
        fit_quietly("ship", test, epochs=1)
    assert fit_quietly("ship", test.drop_split(), epochs=1, calibrate=False).train_chips == 8
