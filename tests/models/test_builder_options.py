"""The options that builders share with `keras.applications`."""

import keras
import numpy as np
import pytest
from helpers import UTM, make_mosaic, make_noise, write_raster

import satclf
from satclf import InputError, layers, models
from satclf.backend import hardware


@pytest.fixture(params=[name for name in models.ARCHITECTURES if name != "pixel"])
def build(request, random_resnet18):
    options = {"backbone": random_resnet18, "stages": 1} if request.param == "pretrained" else {}
    return lambda *arguments, **more: models.build(request.param, *arguments, **options, **more)


def test_feature_extractor_takes_any_size_and_pools(build):
    pixels = make_noise((2, 40, 56, 4)).astype("float32")
    extractor = build((None, None, 4), 3, include_top=False)
    feature_maps = extractor(pixels).numpy()
    for pooling, expected in (("avg", feature_maps.mean(axis=(1, 2))), ("max", feature_maps.max(axis=(1, 2)))):
        pooled = build((40, 56, 4), 3, include_top=False, pooling=pooling)
        pooled.set_weights(extractor.get_weights())
        np.testing.assert_allclose(pooled(pixels), expected, rtol=1e-3, atol=1e-4)


def test_dropout_rate_is_applied(build):
    assert build((32, 32, 3), 3, dropout=0.35).get_layer("dropout").rate == 0.35
    assert "dropout" not in [layer.name for layer in build((32, 32, 3), 3, dropout=0).layers]


def test_inception_takes_its_filter_table_and_width():
    model = models.inception(filters=[[(2, 4, 6, 2, 4, 8)], [(4, 4, 4, 4, 4, 4)] * 2], width=0.5)
    channels = [
        layer.output.shape[-1] for layer in model.layers if isinstance(layer, layers.Stem | layers.InceptionModule)
    ]
    assert channels == [96, 10, 8, 8]


def test_any_size_model_trains_predicts_maps_and_exports(colour_chips, tmp_path):
    model = models.compact((None, None, 3), 2)
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(colour_chips.pixels()[:4], 2), **UTM)
    with pytest.raises(InputError, match="no chip size"):
        satclf.scene.classify(model, scene, tmp_path / "map.tif")
    satclf.save(satclf.train.fit(model, colour_chips, epochs=2, verbose=False).model, tmp_path / "a.h5")
    larger = colour_chips.pixels()[:4].repeat(2, axis=1)
    for path in (tmp_path / "a.h5", satclf.export(model, tmp_path / "a.onnx")):
        np.testing.assert_allclose(satclf.predict(path, larger).filter(like="p_"), model(larger), atol=1e-4)
        assert satclf.scene.classify(path, scene, tmp_path / "map.tif", verbose=False).areas["cells"].tolist() == [2, 2]
    assert satclf.eval.grad_cam(model, larger).shape == (4, 36, 18)


@pytest.mark.parametrize("options", [{"classifier_activation": "sigmoid"}, {"classes": 1}])
def test_sigmoid_ship_trains_with_binary_crossentropy_and_with_satclf(colour_chips, tmp_path, options):
    model, pixels, labels = models.ship(colour_chips.shape, **options), colour_chips.pixels(), colour_chips.labels
    model.compile("rmsprop", "binary_crossentropy", metrics=["accuracy"])
    assert model.fit(pixels, labels, epochs=5, verbose=0).history["accuracy"][-1] == 1
    satclf.save(satclf.train.fit(model, (pixels, labels), epochs=1, verbose=False).model, tmp_path / "a.keras")
    for path in (tmp_path / "a.keras", satclf.export(model, tmp_path / "a.onnx")):
        np.testing.assert_allclose(satclf.predict(path, pixels).iloc[:, -1:], model(pixels), atol=1e-5)


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
@pytest.mark.parametrize("is_plain", [False, True])
def test_global_mixed_policy_gives_a_float32_model_that_exports(colour_chips, tmp_path, policy, is_plain):
    keras.config.set_dtype_policy(policy)
    try:
        stack = [layers.ResidualBlock(4), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(2)]
        network = keras.Sequential([keras.Input(colour_chips.shape), *stack]) if is_plain else "compact"
        model = satclf.train.fit(network, colour_chips, epochs=2, verbose=False).model
        assert satclf.export(model, tmp_path / "a.onnx").difference < 1e-4
        assert keras.config.dtype_policy().name == policy
    finally:
        keras.config.set_dtype_policy("float32")
    satclf.save(model, tmp_path / "a.keras")
    assert {layer.compute_dtype for layer in satclf.load(tmp_path / "a.keras")._flatten_layers()} == {"float32"}


@pytest.mark.parametrize(("value", "expected"), [("0", False), ("false", False), ("False", False), ("1", True)])
def test_onednn_switch_disables_bfloat16(value, expected, monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", value)
    assert hardware.is_onednn_allowed() == expected


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("compact", {"pooling": "mean"}, "pooling"),
        ("compact", {"dropout": 1}, "dropout"),
        ("compact", {"input_shape": (None, 32, 3)}, "input_shape"),
        ("ship", {"input_shape": (None, None, 3)}, "fixed input_shape"),
        ("ship", {"classifier_activation": "sigmoid"}, "two classes"),
        ("inception", {"filters": [[(1, 2)]]}, "six"),
    ],
)
def test_invalid_option_is_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        models.build(name, **{"input_shape": (32, 32, 3), "classes": 3} | options)
