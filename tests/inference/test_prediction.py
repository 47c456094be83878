import gc
import warnings
import weakref

import numpy as np
import pytest
from helpers import UTM, make_noise, write_json, write_raster
from rasterio.transform import Affine

import satclf
from satclf import InputError, Notice, data, models
from satclf.inference import facts_of, predictor
from satclf.inference.conforming import conform_chips, describe_chips


def get_probabilities(table):
    return table.filter(regex="^p_").to_numpy()


def test_predictions_are_in_input_order_and_match_model_outputs(fit_result, pattern_chips, pattern_directory):
    selected = pattern_chips[[200, 3, 100]]
    paths = [str(pattern_directory / row.label / f"{row.id}.png") for row in selected.table.itertuples()]
    table, expected = satclf.predict(fit_result.model, paths), fit_result.model.predict(selected.pixels(), verbose=0)
    probability_columns = ["p_blobs", "p_checks", "p_rings", "p_stripes"]
    assert list(table) == ["id", "label", "confidence", "review", "reason", *probability_columns]
    assert table["id"].tolist() == paths
    assert table["label"].tolist() == [pattern_chips.classes[index] for index in expected.argmax(axis=1)]
    np.testing.assert_allclose(get_probabilities(table), expected, atol=1e-5)
    np.testing.assert_allclose(table["confidence"], expected.max(axis=1), atol=1e-5)
    for source in (paths[0], selected.pixels()[0]):
        np.testing.assert_allclose(get_probabilities(satclf.predict(fit_result.model, source)), expected[:1], atol=1e-5)


def test_bfloat16_prediction_matches_float32_labels_after_weight_updates(
    fit_result, pattern_chips, tmp_path, monkeypatch
):
    monkeypatch.setenv("SATCLF_PRECISION", "bfloat16")
    monkeypatch.setattr(predictor, "BULK_PIXELS", 0)
    satclf.save(fit_result.model, tmp_path / "a.keras")
    model = satclf.load(tmp_path / "a.keras")
    for _ in range(2):
        probabilities = get_probabilities(satclf.predict(model, pattern_chips))
        expected = model(pattern_chips.pixels()).numpy()
        assert 0 < np.abs(probabilities - expected).max() < 0.03
        np.testing.assert_array_equal(probabilities.argmax(axis=1), expected.argmax(axis=1))
        model.get_layer("logits").kernel.assign(np.roll(model.get_layer("logits").kernel.numpy(), 1, axis=1))


def test_array_shape_distinguishes_chip_from_batch_and_bands_are_checked():
    grey_model, rgb_model = models.ship((8, 8, 1)), models.ship((8, 8, 3))
    shapes = (8, 8), (8, 8, 1), (5, 8, 8)
    assert [len(satclf.predict(grey_model, make_noise(shape))) for shape in shapes] == [1, 1, 5]
    assert len(satclf.predict(rgb_model, make_noise((8, 8, 13)), bands=[3, 2, 1])) == 1
    with pytest.raises(InputError, match="3 bands"):
        satclf.predict(grey_model, make_noise((8, 8, 3)))
    with pytest.raises(InputError, match="already loaded"):
        satclf.predict(rgb_model, data.from_arrays(make_noise((1, 8, 8, 3))), bands=[2, 1, 0])


def test_predict_does_not_retain_model_reference():
    model = models.ship((8, 8, 1))
    satclf.predict(model, make_noise((1, 8, 8, 1)))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


def test_all_orientations_averages_eight_predictions(fit_result, pattern_chips):
    pixels = pattern_chips.pixels()[::40]
    orientations = [np.rot90(batch, rotation, (1, 2)) for batch in (pixels, pixels[:, ::-1]) for rotation in range(4)]
    expected = np.mean([fit_result.model(batch.copy()) for batch in orientations], axis=0)
    np.testing.assert_allclose(
        get_probabilities(satclf.predict(fit_result.model, pixels, all_orientations=True)), expected, atol=1e-5
    )


def test_bands_match_by_name(tmp_path):
    pixels = make_noise((8, 8, 4))
    model = models.ship((8, 8, 3), bands=["B04", "B8A", "B02"])
    expected = model(pixels[None][..., [1, 3, 0]])
    named = write_raster(tmp_path / "named.tif", pixels, names=["B2", "B4", "B9", "B8A"])
    np.testing.assert_allclose(get_probabilities(satclf.predict(model, named)), expected, atol=1e-6)
    unnamed = write_raster(tmp_path / "unnamed.tif", pixels)
    np.testing.assert_allclose(get_probabilities(satclf.predict(model, unnamed, bands=[1, 3, 0])), expected, atol=1e-6)
    with pytest.raises(InputError, match=r"unnamed\.tif has 4 bands, but this model takes 3 \(B04, B8A, B02\).*bands="):
        satclf.predict(model, unnamed)
    with pytest.raises(InputError, match="B11"):
        satclf.predict(model, write_raster(tmp_path / "other.tif", pixels[..., :3], names=["B04", "B11", "B02"]))


@pytest.mark.parametrize(
    ("band_count", "options"),
    [
        (13, {"bands": [3, 2, 1]}),
        (4, {"bands": [2, 1, 0, 3]}),
        (3, {"band_names": ["blue", "green", "red"]}),
        (4, {"band_names": ["blue", "green", "red", "nir"], "bands": ["red", "green", "blue", "nir"]}),
    ],
)
def test_predict_reuses_training_band_selection(tmp_path, band_count, options):
    for index in range(2):
        write_raster(tmp_path / "data" / "ab"[index] / "1.tif", make_noise((8, 8, band_count), seed=index))
    chips = data.load(tmp_path / "data", **options)
    satclf.save(satclf.train.fit("ship", chips, epochs=1, verbose=False).model, tmp_path / "a.h5")
    model = satclf.load(tmp_path / "a.h5")
    for source in (tmp_path / "data", chips, chips.pixels(), list(chips.pixels())):
        np.testing.assert_allclose(get_probabilities(satclf.predict(model, source)), model(chips.pixels()), atol=1e-6)


def test_predict_crops_boxes_and_points_with_training_size_and_margin(tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_noise((128, 128, 3)), **UTM)
    boxes = [{"image_id": 0, "category_id": index, "bbox": [40 + 30 * index, 40, 10, 10]} for index in range(2)]
    points = [
        {
            "properties": {"label": index},
            "geometry": {"type": "Point", "coordinates": UTM["transform"] @ (40, 40 + 30 * index)},
        }
        for index in range(2)
    ]
    sources = {
        "boxes.json": ({"images": [{"id": 0, "file_name": "scene.tif"}], "annotations": boxes}, {}),
        "points.geojson": ({"features": points}, {"images": scene, "crs": UTM["crs"]}),
    }
    for name, (document, options) in sources.items():
        chips = data.load(write_json(tmp_path / name, document), size=16, margin=0.5, **options)
        model = satclf.train.fit("ship", chips, epochs=1, verbose=False).model
        probabilities = get_probabilities(satclf.predict(model, tmp_path / name, **options))
        np.testing.assert_allclose(probabilities, model(chips.pixels()), atol=1e-6)


def test_finer_points_are_resampled_and_finer_chips_emit_notice(tmp_path):
    pixels = np.random.default_rng(0).normal(size=(8, 8, 3)).repeat(16, axis=0).repeat(16, axis=1).astype("float32")
    fine_georeferencing = {"crs": UTM["crs"], "transform": UTM["transform"] @ Affine.scale(0.5)}
    points = [
        {
            "properties": {"label": index},
            "geometry": {"type": "Point", "coordinates": UTM["transform"] @ (32, 32 * index)},
        }
        for index in (1, 2)
    ]
    path = write_json(tmp_path / "points.geojson", {"features": points})
    coarse_scene = write_raster(tmp_path / "10m.tif", pixels, **UTM)
    coarse_chips = data.load(path, images=coarse_scene, crs=UTM["crs"], size=16)
    fine_scene = write_raster(tmp_path / "5m.tif", pixels.repeat(2, axis=0).repeat(2, axis=1), **fine_georeferencing)
    model = satclf.train.fit("ship", coarse_chips, epochs=1, verbose=False).model
    with pytest.warns(Notice, match="has 5 m a pixel.*resampled"):
        resampled = conform_chips(data.load(path, images=fine_scene, crs=UTM["crs"]), facts_of(model))
    assert resampled.pixels().shape[1:3] == (16, 16)
    assert resampled.store.row_info["height"].tolist() == [32, 32]
    assert describe_chips(resampled).resolution == pytest.approx(10, rel=1e-3)
    np.testing.assert_allclose(resampled.pixels()[:, ::5, ::5], coarse_chips.pixels()[:, ::5, ::5], atol=1e-5)
    with pytest.warns(Notice, match="have 5 m a pixel, but it was trained on 10"):
        satclf.predict(model, write_raster(tmp_path / "chip.tif", pixels[8:24, 8:24], **fine_georeferencing))


def test_chips_of_different_size_are_resized_with_notice(fit_result, pattern_chips):
    upsampled = pattern_chips.pixels()[::6].repeat(2, axis=1).repeat(2, axis=2)
    with pytest.warns(Notice, match="48×48 are resized to the model's 24×24"):
        table = satclf.predict(fit_result.model, upsampled)
    assert (table["label"] == pattern_chips[::6].table["label"]).mean() > 0.7


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda x: x / 255, "0 to 1"),
        (lambda x: x * 257.0, "16-bit"),
        (lambda x: x * 3.0, "16-bit"),
        (lambda x: x + 1000.0, "offset"),
    ],
)
def test_mismatched_value_scale_is_rejected(fit_result, pattern_chips, transform, message):
    with pytest.raises(InputError, match=f"trained on values around .*{message}"):
        satclf.predict(fit_result.model, transform(pattern_chips.pixels()))


def test_dark_bright_and_constant_chips_pass_scale_check(fit_result, pattern_chips):
    pixels = pattern_chips.pixels()[:5]
    for chips in (pixels // 8, 255 - pixels // 8, pixels * 0, pixels.astype("uint16") + 60):
        assert len(satclf.predict(fit_result.model, chips)) == 5


def test_radar_in_decibels_passes_scale_check(colour_chips):
    chips = data.from_arrays(colour_chips.pixels() / 20 - 30, colour_chips.labels)
    assert len(satclf.predict(satclf.train.fit("ship", chips, epochs=1, verbose=False).model, chips)) == 96


@pytest.mark.parametrize("max_value", [30, 3000])
def test_much_darker_class_passes_scale_check(max_value):
    labels = np.arange(40) % 2
    pixels = make_noise((40, 8, 8, 1)) / 255 * np.where(labels, max_value, max_value / 2000)[:, None, None, None]
    model = satclf.train.fit("ship", data.from_arrays(pixels, labels), epochs=1, verbose=False).model
    assert len(satclf.predict(model, pixels[labels == 0])) == 20


def test_error_names_sentinel_2_offset(real_data):
    chips = data.load(real_data / "eurosat_ms")
    for bands in (slice(None), [3, 2, 1]):
        pixels = chips.pixels()[..., bands]
        model = satclf.train.fit(
            "ship", data.from_arrays(pixels[::3], chips.labels[::3]), epochs=1, calibrate=False, verbose=False
        ).model
        with warnings.catch_warnings(action="error", category=Notice):
            for label in range(10):
                satclf.predict(model, pixels[chips.labels == label])
        with pytest.raises(InputError, match="carry an offset"):
            satclf.predict(model, pixels + 1000)
