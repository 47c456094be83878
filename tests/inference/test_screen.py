import keras
import numpy as np
import pytest
from helpers import make_noise
from keras import layers

import satclf
from satclf import models
from satclf.inference import get_predictor
from satclf.models.builder import assemble_model


def build_classifier(extract_features):
    def apply_network(x):
        embedding = layers.Flatten()(extract_features(x))
        return embedding, layers.Dense(3)(embedding)

    return assemble_model("network", (21, 26, 3), 3, None, apply_network)


def apply_skip_connection(x):
    x = layers.Conv2D(4, 3, 2)(x)
    return layers.Add()([x, layers.Conv2D(4, 1)(layers.ReLU()(layers.Conv2D(4, 1)(x)))])


def subtract_chip_mean(x):
    return x - keras.ops.mean(x, axis=(1, 2), keepdims=True)


BUILDERS = {
    "ship": lambda: models.ship((33, 30, 3)),
    "sigmoid": lambda: models.ship((32, 32, 3), classifier_activation="sigmoid"),
    "shipped": lambda: satclf.load("ships"),
    "unequal strides": lambda: build_classifier(lambda x: layers.AveragePooling2D(2)(layers.Conv2D(4, 3, (1, 3))(x))),
    "dilation": lambda: build_classifier(layers.Conv2D(4, 3, dilation_rate=2)),
    "later padding": lambda: build_classifier(lambda x: layers.Conv2D(4, 3, padding="same")(layers.Conv2D(4, 3)(x))),
    "skip connection": lambda: build_classifier(apply_skip_connection),
    "custom activation": lambda: build_classifier(
        lambda x: layers.Activation(subtract_chip_mean)(layers.Conv2D(4, 3)(x))
    ),
}


@pytest.mark.parametrize("name", BUILDERS)
def test_screen_equals_model_on_each_window(name):
    model = BUILDERS[name]()
    height, width, _ = model.input_shape[1:]
    pixels, screen = make_noise((height + 40, width + 48, 3)).astype("float32"), get_predictor(model).get_screen()
    pixels[20:24, 20:30] = np.nan
    for stride in (3, 8):
        tops, lefts = np.r_[0:39:stride, 39], np.r_[0:47:stride, 47]
        windows = np.stack([pixels[top : top + height, left : left + width] for top in tops for left in lefts])
        expected = keras.ops.convert_to_numpy(model(windows))[:, -1]
        actual = screen.predict_grid(pixels, tops, lefts)[..., -1].ravel()
        is_shared = ~np.isnan(actual)
        assert is_shared.mean() > 0.5
        np.testing.assert_allclose(actual[is_shared], expected[is_shared], rtol=1e-3, atol=1e-7)


@pytest.mark.parametrize("build", [models.compact, lambda: models.ship((16, 16, 3))])
def test_padded_model_has_no_screen(build):
    assert get_predictor(build()).get_screen() is None


def test_screen_skips_windows_that_do_not_overlap():
    screen, offsets = get_predictor(models.ship((32, 32, 3))).get_screen(), np.array([0, 32])
    assert np.isnan(screen.predict_grid(make_noise((64, 64, 3)), offsets, offsets)).all()
