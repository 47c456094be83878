import keras
import numpy as np
import pytest
from helpers import make_noise

from satclf import InputError, layers, models
from satclf.models.mixed_precision import clone_mixed_precision

UNTRAINED_ARCHITECTURES = ["inception", "vgg", "resnet", "ship", "compact"]


@pytest.mark.parametrize("name", UNTRAINED_ARCHITECTURES)
@pytest.mark.parametrize(("shape", "classes"), [((8, 8, 1), 2), ((33, 50, 13), ["x", "y", "z"])])
def test_architecture_accepts_any_input_shape_and_classes(name, shape, classes):
    model = models.build(name, shape, classes)
    probabilities = model(make_noise((2, *shape)).astype("float32")).numpy()
    assert probabilities.shape == (2, len(models.classes_of(model)))
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, rtol=1e-5)


def test_inception_matches_xview_card():
    model = models.inception()
    assert (model.input_shape, model.output_shape) == ((None, 128, 128, 3), (None, 13))
    assert sum(isinstance(layer, layers.InceptionModule) for layer in model.layers) == 7
    assert model.get_layer("dropout").rate == 0.4
    assert model.count_params() == pytest.approx(4_529_325, rel=0.01)


@pytest.mark.parametrize("factory", [models.vgg, models.resnet])
def test_vgg_and_resnet_parameter_counts_are_near_inception(factory):
    assert factory().count_params() == pytest.approx(4_529_325, rel=0.1)


def test_ship_matches_tutorial():
    model = models.ship()
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == 1_105_025
    assert (model.get_layer("logits").units, model.output_shape) == (1, (None, 2))


@pytest.mark.parametrize(
    "options", [{"classes": 1}, {"classes": ["a", "a"]}, {"classes": "ab"}, {"input_shape": (64, 64)}, {"bands": ["a"]}]
)
def test_invalid_arguments_are_rejected(options):
    with pytest.raises(InputError):
        models.compact(**options)


def test_mixed_precision_clone_uses_bfloat16_and_original_stays_float32(fit_result, pattern_splits, monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "bfloat16")
    clone, pixels = clone_mixed_precision(fit_result.model), pattern_splits[2].pixels()[:8].astype("float32")
    assert clone.get_layer("stem").compute_dtype == "bfloat16"
    assert fit_result.model.get_layer("stem").compute_dtype == "float32"
    np.testing.assert_allclose(clone(pixels), fit_result.model(pixels), atol=0.03)
    monkeypatch.setenv("SATCLF_PRECISION", "float32")
    assert clone_mixed_precision(fit_result.model) is fit_result.model


@pytest.mark.parametrize(("units", "activation"), [(3, None), (3, "softmax"), (1, None), (1, "sigmoid")])
def test_wrap_preserves_network_probabilities(units, activation):
    network_layers = [keras.layers.Flatten(), keras.layers.Dense(units), keras.layers.Activation(activation)]
    network = keras.Sequential([keras.Input((2, 2, 1)), *network_layers])
    pixels = make_noise((5, 2, 2, 1)).astype("float32") / 100
    expected = network(pixels)
    if activation is None:
        expected = keras.ops.softmax(expected) if units > 1 else keras.ops.sigmoid(expected)
    wrapped = models.wrap(network, (2, 2, 1), max(units, 2))
    np.testing.assert_allclose(wrapped(pixels)[:, -units:], expected, atol=1e-5)
