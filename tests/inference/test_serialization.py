import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
from helpers import make_noise, run_python

import satclf
from satclf import InputError, models
from satclf.inference import facts_of

CLASSES, BANDS = ["sea", "forêt", "=3"], ["B02", "B03", "B04", "B08"]
RELOAD_SCRIPT = """
import sys, keras, numpy as np, satclf
from pathlib import Path
for path in Path(sys.argv[1]).glob("*.model.*"):
    for load in (satclf.load, keras.saving.load_model):
        model = load(path)
        assert satclf.models.classes_of(model) == ("sea", "forêt", "=3"), path
        assert model.layers[1].bands == ("B02", "B03", "B04", "B08")
        saved = np.load(path.with_name(path.name.split(".")[0] + ".npz"))
        np.testing.assert_array_equal(model(saved["pixels"]), saved["probabilities"], str(path))
    print(path.name)
"""


def test_new_process_loads_identical_probabilities_classes_and_bands(tmp_path, random_resnet18):
    pixels = make_noise((4, 20, 20, 4), "float32")
    for name in models.ARCHITECTURES:
        options = {"backbone": random_resnet18, "stages": 2, "freeze": 1} if name == "pretrained" else {}
        model = models.build(name, pixels.shape[1:], CLASSES, BANDS, **options)
        model.layers[1].std.assign([9000, 8000, 7000, 6000])
        model(pixels, training=True)
        np.savez(tmp_path / f"{name}.npz", pixels=pixels, probabilities=model(pixels))
        model.save(tmp_path / f"{name}.model.h5")
        satclf.save(model, tmp_path / f"{name}.model.keras")
    assert len(run_python(RELOAD_SCRIPT, tmp_path).stdout.split()) == 2 * len(models.ARCHITECTURES)


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_loaded_model_keeps_normalisation_in_further_training(fit_result, pattern_splits, tmp_path, suffix):
    satclf.save(fit_result.model, tmp_path / f"a.{suffix}")
    loaded = satclf.load(tmp_path / f"a.{suffix}")
    result = satclf.train.fit(loaded, pattern_splits[1], epochs=1, learning_rate=1e-4, verbose=False)
    assert result.history["accuracy"].iloc[0] > 0.6
    np.testing.assert_array_equal(loaded.layers[1].mean, fit_result.model.layers[1].mean)


def test_trained_model_is_float32_without_optimiser_state(fit_result, tmp_path):
    fit_result.model.save(tmp_path / "a.keras")
    assert (tmp_path / "a.keras").stat().st_size < 4.4 * fit_result.model.count_params()
    assert {layer.compute_dtype for layer in fit_result.model.layers} == {"float32"}


def test_failed_save_preserves_existing_file(fit_result, tmp_path, monkeypatch):
    def raise_disk_full(_, path):
        path.write_bytes(b"partial")
        raise OSError("No space left on device")

    (tmp_path / "a.keras").write_bytes(b"old")
    monkeypatch.setattr(type(fit_result.model), "save", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        satclf.save(fit_result.model, tmp_path / "a.keras")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("a.keras", b"old")]


@pytest.mark.parametrize("suffix", ["keras", "h5"])
def test_load_rejects_embedded_code(tmp_path, suffix):
    keras.Sequential([keras.Input((2,)), keras.layers.Lambda(lambda x: x + 1)]).save(tmp_path / f"a.{suffix}")
    with pytest.raises(InputError, match="would run code"):
        satclf.load(tmp_path / f"a.{suffix}")


@pytest.mark.parametrize("name", ["a.keras", "a.h5", "a.pt"])
def test_load_rejects_corrupt_file(tmp_path, name):
    (tmp_path / name).write_text("invalid")
    with pytest.raises(InputError, match=name):
        satclf.load(tmp_path / name)


def test_load_rejects_newer_format_version(fit_result, tmp_path):
    fit_result.model.save(tmp_path / "a.keras")
    with zipfile.ZipFile(tmp_path / "a.keras") as source, zipfile.ZipFile(tmp_path / "b.keras", "w") as target:
        config = json.loads(source.read("config.json"))
        config["config"]["layers"][-1]["config"]["format_version"] = 99
        for name in source.namelist():
            target.writestr(name, json.dumps(config) if name == "config.json" else source.read(name))
    with pytest.raises(InputError, match=r"format 99.*Upgrade"):
        satclf.load(tmp_path / "b.keras")


def test_damaged_keras_file_is_refused(fit_result, tmp_path):
    satclf.save(fit_result.model, path := tmp_path / "a.keras")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    with pytest.raises(InputError, match="checksum"):
        satclf.load(path)


@pytest.mark.parametrize(("name", "min_accuracy"), [("eurosat", 0.97), ("ships", 0.98)])
def test_bundled_models_reach_min_accuracy_on_their_test_chips(real_data, name, min_accuracy):
    if name == "eurosat":
        chips = satclf.data.load(real_data / "eurosat_rgb").select(real_data / "eurosat_splits/eurosat-test.txt")
    else:
        scenes = (Path(__file__).parents[2] / "models/ships-test-scenes.txt").read_text().split()
        chips = satclf.data.load(real_data / "shipsnet")
        chips = chips[chips.table["group"].isin(scenes).to_numpy()]
    report = satclf.eval.evaluate(model := satclf.load(name), chips[:: len(chips) // 800])
    assert report.accuracy > min_accuracy
    assert facts_of(model).input.resolution
    assert not report.alerts
