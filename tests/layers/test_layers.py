import keras
import numpy as np
import pytest
import tensorflow as tf

from satclf import layers

FACTORIES_AND_SHAPES = {
    "conv": (lambda **options: layers.ConvBlock(8, **options), (13, 10, 8)),
    "centred conv": (lambda **options: layers.ConvBlock(8, 7, 2, centred=True, **options), (7, 5, 8)),
    "stem": (lambda **options: layers.Stem((4, 4, 6), **options), (2, 2, 6)),
    "inception": (lambda **options: layers.InceptionModule(2, 3, 4, 2, 5, 6, **options), (13, 10, 17)),
    "residual": (lambda **options: layers.ResidualBlock(5, **options), (13, 10, 5)),
    "bottleneck": (lambda **options: layers.BottleneckBlock(8, 2, **options), (7, 5, 8)),
    "normalise": (lambda **options: layers.Normalise(list("abcde"), -1, **options), (13, 10, 5)),
}
INPUTS = np.random.default_rng(0).normal(2, 3, (6, 13, 10, 5)).astype("float32")


@pytest.mark.parametrize("name", FACTORIES_AND_SHAPES)
def test_layer_keeps_outputs_through_files_config_and_mixed_precision(name, tmp_path):
    create_layer, expected_shape = FACTORIES_AND_SHAPES[name]
    model = keras.Sequential([keras.Input(INPUTS.shape[1:]), create_layer()])
    assert model.output_shape[1:] == model(INPUTS, training=True).shape[1:] == expected_shape
    expected = model(INPUTS)
    for suffix in ("keras", "h5"):
        model.save(tmp_path / f"a.{suffix}")
        np.testing.assert_array_equal(keras.saving.load_model(tmp_path / f"a.{suffix}")(INPUTS), expected)
    bfloat16_layer = create_layer(dtype="mixed_bfloat16")
    bfloat16_layer = type(bfloat16_layer).from_config(bfloat16_layer.get_config())
    bfloat16_layer.build(INPUTS.shape)
    bfloat16_layer.set_weights(model.get_weights())
    assert bfloat16_layer(INPUTS).dtype == "bfloat16"
    np.testing.assert_allclose(tf.cast(bfloat16_layer(INPUTS), "float32"), expected, atol=0.15)


@pytest.mark.parametrize("name", FACTORIES_AND_SHAPES)
def test_frozen_layer_stays_in_inference_mode(name):
    layer = FACTORIES_AND_SHAPES[name][0](trainable=False)
    expected, weights = layer(INPUTS), layer.get_weights()
    np.testing.assert_array_equal(layer(INPUTS, training=True), expected)
    np.testing.assert_equal(layer.get_weights(), weights)


@pytest.mark.parametrize("strides", [1, 2])
def test_conv_block_matches_keras_layers(strides):
    block = layers.ConvBlock(8, 3, strides)
    block.build(INPUTS.shape)
    rng = np.random.default_rng(1)
    weights = [block.kernel.numpy(), *rng.uniform(0.5, 1.5, (4, 8))]
    block.set_weights([*weights, np.array(0)])
    conv = keras.layers.Conv2D(8, 3, strides, "same", use_bias=False)
    reference = keras.Sequential([keras.Input(INPUTS.shape[1:]), conv, keras.layers.BatchNormalization(epsilon=1e-5)])
    reference.set_weights(weights)
    for training in (False, True):
        np.testing.assert_allclose(
            block(INPUTS, training=training), tf.nn.relu(reference(INPUTS, training=training)), atol=1e-4
        )


def test_moving_statistics_equal_batch_statistics_after_one_step():
    block = layers.ConvBlock(8)
    np.testing.assert_allclose(block(INPUTS * 100, training=True), block(INPUTS * 100), atol=0.01)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("missing_value", [np.nan, np.inf, -3.4e38, -9999])
def test_normalise_preserves_16_bit_precision_and_fills_missing_values(policy, missing_value):
    layer = layers.Normalise(nodata=-9999 if missing_value == -9999 else None, dtype=policy)
    layer.build((None, 1, 4, 1))
    layer.mean.assign([30_000])
    layer.std.assign([2])
    for last_value, expected in ((missing_value, 0), (30_004, 2)):
        outputs = layer(np.array([29_999, 30_001, 30_002, last_value], "float32").reshape(1, 1, 4, 1))
        assert tf.cast(outputs, "float32").numpy().ravel().tolist() == [-0.5, 0.5, 1, expected]


def test_head_applies_sigmoid_to_single_logit():
    logits = np.array([[-2.0], [0.5]], "float32")
    probability = 1 / (1 + np.exp(-logits))
    expected = np.hstack([1 - probability, probability])
    np.testing.assert_allclose(layers.Head(["a", "b"])([logits, logits]), expected, rtol=1e-6)


def test_layers_train_in_custom_model_with_keras_fit(pattern_splits):
    hidden_layers = [
        layers.Stem((16, 16, 32)),
        layers.InceptionModule(8, 8, 16, 4, 8, 8),
        keras.layers.GlobalAveragePooling2D(),
    ]
    model = keras.Sequential(
        [keras.Input(pattern_splits[0].shape), *hidden_layers, keras.layers.Dense(4, activation="softmax")]
    )
    # The moving statistics lag behind the weights, unless the learning rate decays.
    learning_rate = keras.optimizers.schedules.CosineDecay(0.01, 75)
    model.compile(keras.optimizers.Adam(learning_rate), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(pattern_splits[0].dataset(48, shuffle=True), epochs=25, shuffle=False, verbose=0)
    assert model.evaluate(pattern_splits[0].dataset(), verbose=0)[1] > 0.9
