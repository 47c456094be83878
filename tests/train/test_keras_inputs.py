"""`fit`, `evaluate` and `predict` on the inputs that Keras takes."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from helpers import make_noise

import satclf
from satclf import InputError, Notice, data, models
from satclf.eval import evaluate

LABELS = np.arange(96) % 3
PIXELS = make_noise((96, 18, 18, 3)) // 4 + 120 * np.eye(3, dtype="uint8")[LABELS, None, None]


class ArrayBatches(keras.utils.PyDataset):
    def __init__(self, pixels, labels):
        super().__init__()
        self.pixels, self.labels = pixels, labels

    def __len__(self):
        return -(-len(self.pixels) // 20)

    def __getitem__(self, index):
        return self.pixels[20 * index : 20 * index + 20], self.labels[20 * index : 20 * index + 20]


def slice_tensors(*tensors):
    return tf.data.Dataset.from_tensor_slices(tensors if len(tensors) > 1 else tensors[0])


INPUT_FACTORIES = {
    "pair": lambda pixels, labels: (pixels, labels),
    "unbatched": slice_tensors,
    "batched": lambda pixels, labels: slice_tensors(pixels, labels).batch(20),
    "dict": lambda pixels, labels: slice_tensors({"image": pixels, "label": labels, "name": labels.astype(str)}),
    "PyDataset": ArrayBatches,
}


def fit(*arguments, **options):
    return satclf.train.fit(*arguments, verbose=False, **options)


@pytest.mark.parametrize("is_one_hot", [False, True])
@pytest.mark.parametrize("kind", INPUT_FACTORIES)
def test_every_input_trains_evaluates_and_predicts(kind, is_one_hot):
    labels = np.eye(3, dtype="float32")[LABELS] if is_one_hot else LABELS
    train, val, test = (INPUT_FACTORIES[kind](PIXELS[rows], labels[rows]) for rows in np.split(np.arange(96), [48, 66]))
    result = fit("ship", train, val, epochs=5)
    assert (result.train_chips, result.val_chips) == (48, 18)
    report = evaluate(result.model, test)
    assert (report.accuracy, report.labels.tolist()) == (1, LABELS[66:].tolist())
    np.testing.assert_allclose(
        satclf.predict(result.model, test).filter(like="p_"), result.model(PIXELS[66:]), atol=1e-5
    )


def test_directory_dataset_gives_class_names_and_aligned_labels(fit_result, pattern_directory):
    dataset = keras.utils.image_dataset_from_directory(pattern_directory, image_size=(24, 24), verbose=False)
    assert models.classes_of(fit("ship", dataset, epochs=1).model) == ("blobs", "checks", "rings", "stripes")
    assert evaluate(fit_result.model, dataset).confusion.equals(evaluate(fit_result.model, pattern_directory).confusion)


def test_stream_is_read_in_each_epoch_and_not_held_in_memory(monkeypatch):
    monkeypatch.setattr(satclf.train.inputs, "SAMPLE_BYTES", 0)
    pass_lengths = []

    def generate_examples():
        pass_lengths.append(0)
        for index in range(900):
            pass_lengths[-1] += 1
            yield PIXELS[index % 96], LABELS[index % 96]

    signature = tf.TensorSpec((18, 18, 3), "uint8"), tf.TensorSpec((), "int64")
    dataset = tf.data.Dataset.from_generator(generate_examples, output_signature=signature)
    assert len(satclf.train.inputs.resolve_inputs("ship", dataset, None, 0, False).train) < 200
    pass_lengths.clear()
    with pytest.warns(Notice, match="No chips can be held out of a stream"):
        assert fit("ship", dataset, epochs=2).train_chips == 900
    assert pass_lengths.count(900) == 3


def test_stream_sorted_by_class_is_shuffled_or_refused(monkeypatch):
    order = np.repeat(np.argsort(LABELS, kind="stable"), 40)
    dataset = slice_tensors(PIXELS[order], LABELS[order])
    assert evaluate(fit("compact", dataset, epochs=1).model, (PIXELS, LABELS)).accuracy == 1
    monkeypatch.setenv("SATCLF_MEMORY_MB", "1")
    with pytest.raises(InputError, match="sorted by class"):
        fit("ship", dataset)


def test_stream_follows_the_models_size_and_class_order():
    dataset = slice_tensors(PIXELS, LABELS)
    dataset.class_names = ["red", "green", "blue"]
    model = fit(models.ship((24, 24, 3), ["blue", "red", "green"]), dataset, epochs=4).model
    assert satclf.predict(model, PIXELS[:3])["label"].tolist() == ["red", "green", "blue"]


def test_reshuffled_validation_split_is_reported():
    shuffled = slice_tensors(PIXELS, LABELS).shuffle(96, seed=0)
    with pytest.warns(Notice, match="reshuffle_each_iteration=False"):
        fit("ship", shuffled.take(64), shuffled.skip(64), epochs=1)


def test_interrupted_stream_run_resumes(tmp_path, monkeypatch):
    def interrupt(epoch, logs):
        if epoch == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(satclf.train.run_directory, "MAX_SAVING_FRACTION", np.inf)
    dataset, options = slice_tensors(PIXELS, LABELS), {"epochs": 3, "calibrate": False}
    with pytest.raises(KeyboardInterrupt):
        fit(
            "ship",
            dataset,
            out=tmp_path,
            callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)],
            **options,
        )
    with pytest.warns(Notice, match="Resuming"):
        resumed = fit("ship", dataset, out=tmp_path, **options)
    np.testing.assert_equal(resumed.model.get_weights(), fit("ship", dataset, **options).model.get_weights())


@pytest.mark.parametrize(
    ("create_dataset", "message"),
    [
        (lambda: slice_tensors(PIXELS, LABELS).repeat(), "repeats for ever"),
        (lambda: slice_tensors(PIXELS, LABELS).take(0), "empty"),
        (lambda: slice_tensors(PIXELS), "No chip has a label"),
        (lambda: slice_tensors(PIXELS, LABELS, LABELS), "sample weights"),
        (lambda: slice_tensors(PIXELS, LABELS + 0.5), "whole numbers"),
        (lambda: slice_tensors(PIXELS, np.ones((96, 3))), "several tags"),
        (lambda: slice_tensors({"radar": PIXELS, "label": LABELS}), "features .*radar"),
    ],
)
def test_invalid_dataset_is_refused(create_dataset, message):
    with pytest.raises(InputError, match=message):
        fit("ship", create_dataset())


@pytest.mark.parametrize("is_plain", [False, True])
def test_plain_fit_on_scaled_pixels_agrees_with_keras_and_reports_collapse(is_plain):
    layers = [satclf.layers.ConvBlock(8), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(3, "softmax")]
    model = keras.Sequential([keras.Input((18, 18, 3)), *layers]) if is_plain else models.compact((18, 18, 3), 3)
    labels = np.where(np.arange(96) < 12, (LABELS + 1) % 3, LABELS)
    grey = make_noise((96, 18, 18, 3)) // 8 + 60 * LABELS[:, None, None, None]
    dataset = slice_tensors(grey / 255, labels).batch(48)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(dataset, epochs=15, verbose=0, shuffle=False)
    assert evaluate(model, dataset).accuracy == pytest.approx(model.evaluate(dataset, verbose=0)[1])
    with pytest.warns(Notice, match="likely cause is the input scale"):
        report = evaluate(model, data.from_arrays(grey + 20, labels))
    assert "input scale" in str(report)


def test_stream_trains_under_global_seed_zero(colour_chips):
    tf.random.set_seed(0)
    try:
        result = satclf.train.fit("ship", colour_chips.dataset(8), epochs=3, verbose=False)
    finally:
        tf.random.set_seed(None)
    assert result.history["accuracy"].iloc[-1] > 0.9
