import huggingface_hub
import keras
import numpy as np
import pytest
import safetensors.numpy
from helpers import make_noise
from huggingface_hub.errors import LocalEntryNotFoundError

import satclf
from satclf import InputError, data, models
from satclf.fewlabel import probes
from satclf.models import backbones

# The sum of the pooled features of `RAMP_IMAGE`, and the largest features by index, from timm 1.0 on PyTorch 2.14.
RAMP_IMAGE = (np.arange(64 * 64 * 3).reshape(1, 64, 64, 3) * 37 % 251).astype("float32")
TIMM_FEATURES = {
    backbones.RESNET18: (360.937, {76: 13.636, 46: 8.2436, 307: 7.5198, 393: 6.7532}),
    backbones.RESNET50: (116.499, {1815: 8.4008, 1944: 6.6137, 34: 5.2241, 93: 4.6902}),
    backbones.RESNET34: (564.099, {16: 18.5038, 230: 17.1704, 191: 13.0867, 432: 8.5154}),
    backbones.CONVNEXT_TINY: (16.648, {540: 1.1444, 752: 0.9531, 19: 0.9115, 154: 0.7508}),
}


def compute_embedding(model, pixels):
    return keras.Model(model.input, model.get_layer("embedding").output)(pixels.astype("float32")).numpy()


@pytest.fixture
def build_pretrained(random_resnet18):
    return lambda *arguments, **options: models.pretrained(*arguments, backbone=random_resnet18, stages=2, **options)


@pytest.mark.parametrize("backbone", TIMM_FEATURES)
def test_features_match_timm(backbone):
    try:
        backbones.get_weights_file(backbone)
    except InputError as error:
        if not isinstance(error.__cause__, LocalEntryNotFoundError):  # A wrong name or revision must fail.
            raise
        pytest.skip("the model hub is unreachable")
    features = compute_embedding(models.pretrained(backbone=backbone, stages=4), RAMP_IMAGE)[0]
    expected_sum, expected_by_index = TIMM_FEATURES[backbone]
    np.testing.assert_allclose(features[list(expected_by_index)], list(expected_by_index.values()), atol=1e-3)
    assert features.sum() == pytest.approx(expected_sum, abs=0.01)


def test_rgb_filters_are_assigned_by_band_name(build_pretrained):
    pixels = make_noise((2, 16, 16, 4))
    expected = compute_embedding(build_pretrained((16, 16, 3)), pixels[..., [2, 1, 0]])
    for bands in (["B02", "B03", "B04", "B08"], ["Blue", "Green", "Red", "NIR"]):
        model = build_pretrained((16, 16, 4), bands=bands)
        np.testing.assert_allclose(compute_embedding(model, pixels), expected, atol=1e-4)


def test_unnamed_bands_share_filters_and_preserve_activations(build_pretrained):
    grey = make_noise((2, 16, 16, 1))
    expected = compute_embedding(build_pretrained((16, 16, 1)), grey)
    actual = compute_embedding(build_pretrained((16, 16, 5)), grey.repeat(5, -1))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


def test_fit_assigns_rgb_filters_by_training_band_names(build_pretrained):
    bands = ["B02", "B03", "B04", "B08"]
    chips = data.from_arrays(make_noise((4, 16, 16, 4)), [0, 1] * 2, bands=bands)
    model = satclf.train.fit(build_pretrained(chips.shape, 2, freeze=True), chips, epochs=1, verbose=False).model
    expected = build_pretrained(chips.shape, bands=bands).get_layer("stem").kernel
    np.testing.assert_allclose(model.get_layer("stem").kernel, expected)


@pytest.mark.parametrize(
    ("band_count", "freeze", "trainable_stages"),
    [
        (3, None, ["stage2"]),
        (4, None, ["stem", "stage1", "stage2"]),
        (3, 0, ["stem", "stage1", "stage2"]),
        (4, True, []),
    ],
)
def test_frozen_stages_keep_their_weights_and_statistics(build_pretrained, band_count, freeze, trainable_stages):
    chips = data.from_arrays(make_noise((8, 16, 16, band_count), "uint16"), [0, 1] * 4)
    model = build_pretrained(chips.shape, 2, freeze=freeze)
    initial_weights = {layer.name: layer.get_weights() for layer in model.layers if layer.name.startswith("st")}
    satclf.train.fit(model, chips, epochs=2, verbose=False)
    for name, weights in initial_weights.items():
        changed = {not np.array_equal(*pair) for pair in zip(weights, model.get_layer(name).get_weights(), strict=True)}
        assert changed <= {name.split("_")[0] in trainable_stages}, name


def test_download_error_suggests_offline_model(monkeypatch):
    def raise_connection_error(*_, **__):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_connection_error)
    with pytest.raises(InputError, match="--model compact"):
        models.pretrained()


def test_invalid_backbones_are_rejected(tmp_path):
    (tmp_path / "a.safetensors").write_text("invalid")
    safetensors.numpy.save_file({"conv1.weight": np.zeros((64, 3, 7, 7), "float32")}, tmp_path / "b.safetensors")
    options_by_message = {
        "backbone must be": {"backbone": "timm/vit"},
        "not a complete": {"backbone": tmp_path / "a.safetensors"},
        "does not hold": {"backbone": tmp_path / "b.safetensors"},
        "stages must be": {"stages": 2, "freeze": 3},
    }
    for message, options in options_by_message.items():
        with pytest.raises(InputError, match=message):
            models.pretrained(**options)


def test_sensor_identifies_rgb_filters(build_pretrained, random_resnet18):
    chips = data.from_arrays(make_noise((4, 16, 16, 3)), [0, 1] * 2, bands=["B1", "B2", "B3"], sensor="landsat-7")
    expected = build_pretrained(chips.shape).get_layer("stem").kernel.numpy()[:, :, ::-1]  # B1 is blue.
    model = satclf.train.fit(build_pretrained(chips.shape, 2, bands=chips.bands), chips, epochs=1, verbose=False).model
    for network in (model, probes.build_middle_stage_probe(chips, chips.classes, random_resnet18)):
        np.testing.assert_array_equal(network.get_layer("stem").kernel, expected)


def test_local_file_is_matched_to_its_architecture(random_resnet18, tmp_path):
    weights, path = safetensors.numpy.load_file(random_resnet18), tmp_path / "a.safetensors"

    def add_blocks(depths):
        for key in [key for key in weights if key[6:9] == ".1."]:
            weights.update({f"{key[:7]}{index}{key[8:]}": weights[key] for index in range(depths[int(key[5]) - 1])[2:]})
        safetensors.numpy.save_file(weights, path)

    add_blocks((3, 2, 2, 2))
    with pytest.raises(InputError, match=r"does not hold.*layer1\.2"):
        models.pretrained(backbone=path)
    add_blocks((3, 4, 6, 3))
    assert sum("_block" in layer.name for layer in models.pretrained(backbone=path).layers) == 3 + 4 + 6


def test_13_band_weights_use_the_stated_band_order_and_scaling(random_resnet18, tmp_path):
    weights, path = safetensors.numpy.load_file(random_resnet18), tmp_path / "a.safetensors"
    filters = np.random.default_rng(0).normal(0, 0.05, (64, 13, 7, 7)).astype("float32")
    safetensors.numpy.save_file(weights | {"conv1.weight": filters}, path)
    with pytest.raises(InputError, match="backbone_bands"):
        models.pretrained((16, 16, 13), backbone=path)
    bands = [f"B{number:02}" for number in range(1, 13)] + ["B8A"]
    stated = {"backbone_bands": bands, "backbone_mean": 0, "backbone_std": 10_000}
    chips = data.from_arrays(make_noise((4, 16, 16, 13), "uint16"), [0, 1] * 2, bands=bands[::-1])
    model = models.pretrained(chips.shape, 2, bands=chips.bands, backbone=path, stages=2, **stated)
    satclf.train.fit(model, chips, epochs=1, verbose=False)
    np.testing.assert_array_equal(model.get_layer("stem").kernel, filters[:, ::-1].transpose(2, 3, 1, 0))
    np.testing.assert_allclose(model.get_layer("normalise")(chips.pixels()), chips.pixels() / 10_000, rtol=1e-5)


def make_large_chips(patch_length):
    """The second class is a checkerboard, which a reduction erases if its patches are single pixels."""
    pixels, labels = np.full((24, 224, 224, 3), 100, "uint8") + make_noise((24, 224, 224, 3)) // 64, np.arange(24) % 2
    checkerboard = (np.indices((224, 224)) // patch_length).sum(axis=0) % 2
    pixels[labels == 1] = pixels[labels == 1] - 90 + 180 * checkerboard[..., None].astype("uint8")
    return data.from_arrays(pixels, labels)


@pytest.mark.parametrize(("patch_length", "working_length"), [(16, 112), (1, 224)])
def test_large_chips_are_reduced_unless_detail_matters(random_resnet18, tmp_path, patch_length, working_length):
    options = {"model_options": {"backbone": random_resnet18, "stages": 1}, "calibrate": False, "verbose": False}
    model = satclf.train.fit("pretrained", make_large_chips(patch_length), epochs=1, **options).model
    assert (model.input_shape[1], model.get_layer("stem").input.shape[1]) == (224, working_length)
    assert satclf.export(model, tmp_path / "a.onnx").difference < 1e-3


def test_resumed_run_keeps_its_checkpoints_working_resolution(random_resnet18, tmp_path, monkeypatch):
    def interrupt(epoch, logs):
        if epoch:
            raise KeyboardInterrupt

    chips, callback = make_large_chips(16), keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)
    options = {"model_options": {"backbone": random_resnet18, "stages": 1}, "epochs": 2, "verbose": False}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(satclf.train.fitting, "choose_zoom", lambda *_: 1.0)
        satclf.train.fit("pretrained", chips, out=tmp_path, callbacks=[callback], **options)
    with pytest.warns(satclf.Notice, match="Resuming"):
        model = satclf.train.fit("pretrained", chips, out=tmp_path, **options).model
    assert model.get_layer("stem").input.shape[1] == 224
