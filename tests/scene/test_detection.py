import json

import keras
import numpy as np
import pandas as pd
import pytest
import rasterio.warp
from helpers import UTM, make_noise, read_image, write_image, write_json, write_raster
from hypothesis import given
from hypothesis import strategies as st

import satclf
from satclf import InputError, Notice, data
from satclf.scene import blocks
from satclf.scene.detection import suppress_overlaps

TARGET_CENTRES = np.array([[16, 16], [200, 60], [100, 124], [228, 171]])  # Rows are (x, y); the last is in a corner.


def find_objects(*arguments, **options):
    return satclf.scene.find(*arguments, verbose=False, **options)


@pytest.fixture(scope="module")
def target_scene(tmp_path_factory):
    pixels = make_noise((187, 244, 3)) // 4
    for x, y in TARGET_CENTRES:
        pixels[y - 5 : y + 5, x - 5 : x + 5] = 255
    return write_raster(tmp_path_factory.mktemp("scene") / "scene.tif", pixels, **UTM)


@pytest.fixture(scope="module", params=["ship", "compact"])
def detector(request):
    """A model that distinguishes a centred bright square from an off-centre one."""
    rng, pixels, labels = np.random.default_rng(0), make_noise((160, 32, 32, 3)) // 4, np.arange(160) % 2
    for chip, label in zip(pixels[:130], labels, strict=False):
        y, x = 11 + rng.integers(-3, 4, 2) + (1 - label) * rng.permutation([rng.choice([-11, 11]), 0])
        chip[max(y, 0) : y + 10, max(x, 0) : x + 10] = 255
    labels[130:] = 0
    chips = data.from_arrays(pixels, labels, classes=["sea", "boat"])
    return satclf.train.fit(request.param, chips, chips, epochs=8, verbose=False).model


@pytest.mark.parametrize("stride", [3, 4, 8])
def test_default_search_equals_exhaustive_search_and_keras(detector, target_scene, stride, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * 128**2)
    options = {"stride": stride, "threshold": 0.5, "overlap": 0.99}  # Every window above the threshold is returned.
    detections = find_objects(detector, target_scene, "boat", **options)
    pd.testing.assert_frame_equal(detections, find_objects(detector, target_scene, "boat", exhaustive=True, **options))
    pixels = data.load(target_scene).pixels()[0]
    corners = [(y, x) for y in [*range(0, 155, stride), 155] for x in [*range(0, 212, stride), 212]]
    windows = np.stack([pixels[y : y + 32, x : x + 32] for y, x in corners])
    scores = keras.ops.convert_to_numpy(detector(windows))[:, 1]
    expected = {corner: score for corner, score in zip(corners, scores.tolist(), strict=True) if score >= 0.5}
    assert expected
    assert {(row.top, row.left): row.score for row in detections.itertuples()} == pytest.approx(expected, abs=1e-5)


def test_detections_are_located_in_pixels_and_degrees(detector, target_scene, tmp_path):
    detections = find_objects(detector, target_scene, "boat", tmp_path / "a.geojson", stride=4)
    centres = detections.sort_values("y")[["x", "y"]].to_numpy()
    np.testing.assert_allclose(centres, TARGET_CENTRES, atol=5)
    best, pixels = detections.iloc[0], data.load(target_scene).pixels()
    window = pixels[:, int(best["top"]) : int(best["bottom"]), int(best["left"]) : int(best["right"])]
    assert best["score"] == pytest.approx(float(detector(window)[0, 1]), abs=1e-5)
    point = json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"]["coordinates"]
    easting, northing = UTM["transform"] @ (best["x"], best["y"])
    np.testing.assert_allclose(point, np.ravel(rasterio.warp.transform(UTM["crs"], "EPSG:4326", [easting], [northing])))


def test_review_equals_predict_in_every_output(detector, target_scene, tmp_path, run_cli):
    pixels = data.load(target_scene).pixels()[0].copy()
    pixels[108:140, 84:116] |= make_noise((32, 32, 3), seed=1) // 2  # One target's surroundings are unlike any chip's.
    scene = write_raster(tmp_path / "scene.tif", pixels, **UTM)
    options = {"stride": 4, "threshold": 0.5}
    detections = find_objects(detector, scene, "boat", tmp_path / "a.geojson", overlay=tmp_path / "a.png", **options)
    edges = detections[["top", "bottom", "left", "right"]].to_numpy(int)
    expected = satclf.predict(
        detector, np.stack([pixels[top:bottom, left:right] for top, bottom, left, right in edges])
    )
    assert set(expected["review"]) == {False, True}
    pd.testing.assert_frame_equal(detections[["review", "reason"]], expected[["review", "reason"]])
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    for feature, row in zip(features, detections.itertuples(), strict=True):
        assert feature["properties"]["review"] is row.review
        assert feature["properties"]["reason"] == row.reason
        colour = read_image(tmp_path / "a.png").getpixel((int(row.left), int(row.y)))
        assert colour == ((255, 77, 255) if row.review else (255, 212, 0))
    satclf.save(detector, tmp_path / "a.keras")
    arguments = "find", tmp_path / "a.keras", scene, "--label", "boat", "--stride", 4, "--threshold", 0.5
    summary = f"Found {len(expected)}: {sum(~expected['review'])} accepted, {sum(expected['review'])} for review."
    assert run_cli(*arguments, "--out", tmp_path / "a.csv")[1].startswith(summary)
    assert pd.read_csv(tmp_path / "a.csv")["review"].tolist() == expected["review"].tolist()
    _, stdout, stderr = run_cli(*arguments)
    assert (stdout, summary in stderr) == ((tmp_path / "a.csv").read_text(), True)


def test_scene_without_objects_gives_no_detections(detector, tmp_path):
    scene = write_raster(tmp_path / "sea.tif", make_noise((20, 90, 3)) // 4, **UTM)
    detections = find_objects(detector, scene, "boat", tmp_path / "a.geojson", overlay=tmp_path / "a.png")
    assert list(detections)[:3] == ["x", "y", "score"]
    assert json.loads((tmp_path / "a.geojson").read_text())["features"] == []


def draw_squares(size, squares, seed):
    """Return noise with a square for each (left, top, length, band)."""
    pixels = make_noise((*size, 3), seed=seed) // 4
    for left, top, length, band in squares:
        pixels[top : top + length, left : left + length, band] = 255
    return pixels


@pytest.fixture(scope="module")
def box_annotations(tmp_path_factory):
    """COCO boxes of red squares of 40 to 76 pixels, and of green squares of 12."""
    directory, images, annotations = tmp_path_factory.mktemp("boxes"), [], []
    for index in range(37):
        squares = [(20, 20 + index, 40 + index, 0), (200, 30 + 2 * index, 12, 1)]
        write_image(directory / f"{index}.png", draw_squares((280, 280), squares, index))
        images.append({"id": index, "file_name": f"{index}.png"})
        annotations += [
            {"image_id": index, "category_id": ("tank", "car")[band], "bbox": [left, top, length, length]}
            for left, top, length, band in squares
        ]
    return write_json(directory / "boxes.json", {"images": images, "annotations": annotations})


@pytest.fixture(scope="module")
def box_detector(box_annotations, tmp_path_factory):
    chips, directory = data.load(box_annotations, size=24, background=True), tmp_path_factory.mktemp("run")
    satclf.train.fit("ship", chips, chips, epochs=10, out=directory, verbose=False)
    return satclf.load(directory)


def test_box_model_searches_each_class_at_its_training_scales(box_detector, tmp_path):
    squares = [(30, 30, 46, 0), (160, 100, 70, 0), (40, 170, 12, 1)]
    scene = write_image(tmp_path / "scene.png", draw_squares((220, 270), squares, 99))
    tanks, cars = (find_objects(box_detector, scene, label, stride=2).sort_values("x") for label in ("tank", "car"))
    is_inside = (abs(tanks[["x", "y"]].to_numpy()[:, None] - [[53, 53], [195, 135]]) < [[23], [35]]).all(axis=2)
    assert is_inside.any(axis=0).all()
    assert is_inside.any(axis=1).all()
    np.testing.assert_allclose(cars[["x", "y"]], [[46, 176]], atol=4)
    np.testing.assert_allclose(cars["right"] - cars["left"], 12 * 1.3, atol=1)
    assert (tanks["right"] - tanks["left"]).between(40 * 1.3, 76 * 1.3).all()


def test_object_size_and_model_resolution_set_the_scale(box_detector, tmp_path, run_cli):
    scene = write_raster(tmp_path / "scene.tif", draw_squares((150, 200), [(100, 40, 48, 1)], 99), **UTM)
    with pytest.warns(Notice):
        by_size = find_objects(box_detector, scene, "car", stride=2, object_size=48)
    with pytest.warns(Notice):
        by_resolution = find_objects(box_detector, scene, "car", stride=2, model_resolution=40)
    satclf.save(box_detector, tmp_path / "a.keras")
    options = "--label", "car", "--stride", 2, "--object-size", "48,49", "--out", tmp_path / "a.csv"
    assert run_cli("find", tmp_path / "a.keras", scene, *options)[0] == 0
    for detections in (by_size, by_resolution, pd.read_csv(tmp_path / "a.csv")):
        # The small model may also score a window at the square's edge, depending on the processor's rounding.
        is_centred = (abs(detections[["x", "y"]] - [124, 64]) <= 12).all(axis=1)
        assert np.flatnonzero(is_centred).tolist() == [0]
        np.testing.assert_allclose(detections["right"] - detections["left"], 48 * 1.3, atol=3)
        easting, northing = UTM["transform"] @ tuple(detections.loc[0, ["x", "y"]])
        expected = rasterio.warp.transform(UTM["crs"], "EPSG:4326", [easting], [northing])
        np.testing.assert_allclose(detections.loc[0, ["longitude", "latitude"]].astype(float), np.ravel(expected))


@pytest.mark.parametrize("object_size", [0, 1, np.nan, np.inf, [], [40, -1], "large"])
def test_invalid_object_size_is_refused(box_detector, tmp_path, object_size):
    with pytest.raises(InputError, match="object_size must be one or more lengths of at least 2 pixels"):
        find_objects(box_detector, write_image(tmp_path / "scene.png"), "car", object_size=object_size)


def test_object_size_is_refused_for_model_with_resolution(tmp_path):
    with pytest.raises(InputError, match="Give the scene's resolution="):
        find_objects("ships", write_image(tmp_path / "scene.png"), "ship", object_size=40, resolution=3)


def test_box_model_without_background_emits_notice(box_annotations, tmp_path):
    chips = data.load(box_annotations, size=24)
    model = satclf.train.fit("ship", chips, chips, epochs=1, verbose=False).model
    with pytest.warns(Notice, match="background=True"):
        find_objects(model, write_image(tmp_path / "scene.png"), "car")


@given(
    boxes=st.lists(st.tuples(*[st.integers(0, 30)] * 2, *[st.integers(1, 20)] * 2), max_size=25),
    overlap=st.floats(0, 0.9),
)
def test_window_is_suppressed_only_by_overlap_with_higher_scoring_detection(boxes, overlap):
    pixels = [{(top + y, left + x) for y in range(height) for x in range(width)} for top, left, height, width in boxes]
    edges = np.reshape([(top, left, top + height, left + width) for top, left, height, width in boxes], (-1, 4))
    scores = np.random.default_rng(0).random(len(boxes))
    kept_indices = suppress_overlaps(edges, scores, overlap)
    for index, box in enumerate(pixels):
        others = [pixels[other] for other in kept_indices if scores[other] > scores[index]]
        assert (index in kept_indices) != any(len(box & other) / len(box | other) > overlap + 1e-9 for other in others)
