"""The `pixel` model, from labels on a scene to a map on its grid."""

import json
import runpy
import sys
from pathlib import Path

import keras
import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio
import scipy.ndimage
import shapely
from helpers import UTM, make_noise, write_json, write_raster
from numpy.lib.stride_tricks import sliding_window_view

import satclf
from satclf import InputError, data, models
from satclf.data.readers import pixel_placement
from satclf.data.relisting import list_labelled_pixels
from satclf.layers import PixelFeatures
from satclf.scene import pixels as pixel_mapping

CLASSES = ["field", "town", "water"]
# Vertical stripes, 60 pixels wide. A town has a field's colour, and differs only in texture.
TRUTH = np.tile(np.arange(360) // 60 % 3, (150, 1))


def make_scene():
    noise = np.random.default_rng(0).normal(size=(*TRUTH.shape, 4))
    return (np.array([3000, 3000, 900])[TRUTH, None] + noise * np.array([60, 400, 60])[TRUTH, None]).astype("uint16")


def write_labels(path, shapes_and_labels):
    def to_ground(shape):
        return shapely.transform(shape, lambda points: np.column_stack(UTM["transform"] @ tuple(points.T)))

    features = [
        {"type": "Feature", "properties": {"label": label}, "geometry": shapely.geometry.mapping(to_ground(shape))}
        for shape, label in shapes_and_labels
    ]
    crs = {"type": "name", "properties": {"name": UTM["crs"]}}
    return write_json(path, {"type": "FeatureCollection", "crs": crs, "features": features})


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("pixels")
    write_raster(directory / "scene.tif", make_scene(), nodata=0, **UTM)
    boxes = [
        (shapely.box(x, y, x + 20, y + 6), CLASSES[TRUTH[y, x]]) for x in range(20, 360, 60) for y in (10, 70, 130)
    ]
    write_labels(directory / "train.geojson", boxes)
    return directory


@pytest.fixture(scope="module")
def model(directory):
    chips = data.load(directory / "train.geojson", images=directory / "scene.tif")
    return satclf.train.fit("pixel", chips, epochs=2).model


def read_raster(path):
    with rasterio.open(path) as dataset:
        return dataset.read()


def test_features_equal_scipy_filters_and_ignore_orientation():
    image = np.random.default_rng(0).normal(size=(1, 40, 45, 2)).astype("float32")
    features = PixelFeatures()(image).numpy()
    for start, length in ((2, 3), (10, 9), (18, 27)):
        expected = scipy.ndimage.uniform_filter(image, (1, length, length, 1))[:, 14:-14, 14:-14]
        np.testing.assert_allclose(features[..., start : start + 2], expected, atol=1e-5)
    np.testing.assert_allclose(
        PixelFeatures()(image.swapaxes(1, 2)[:, ::-1]), features.swapaxes(1, 2)[:, ::-1], atol=1e-3
    )


@pytest.mark.parametrize("size", [(1, 1), (4, 4), (9, 16), (24, 24), (64, 64)])
def test_model_of_any_size_classifies_the_centre_pixel(size):
    images, labels = make_noise((60, *size, 1)) // 8, np.arange(60) % 2
    images[:, size[0] // 2, size[1] // 2, 0] = 255 * labels
    model = satclf.train.fit("pixel", data.from_arrays(images, labels), epochs=3, calibrate=False).model
    assert (model(images).numpy().argmax(axis=1) == labels).all()


def test_command_trains_on_every_polygon_and_maps_the_scenes_grid(run_cli, directory, tmp_path):
    arguments = (
        directory / "train.geojson",
        "--images",
        directory / "scene.tif",
        "--epochs",
        2,
        "--out",
        tmp_path / "run",
    )
    status, stdout, _ = run_cli("train", *arguments)
    assert (status, "the model is pixel" in stdout, "5-fold" in stdout) == (0, True, True)
    metrics = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (metrics["n"], metrics["accuracy"] > 0.98) == (18 * 120, True)
    assert run_cli("map", tmp_path / "run", directory / "scene.tif", "--out", tmp_path / "map.tif")[0] == 0
    with rasterio.open(tmp_path / "map.tif") as class_map:
        assert (class_map.shape, class_map.transform) == (TRUTH.shape, UTM["transform"])
        assert (class_map.read(1) == TRUTH).mean() > 0.88


def test_size_option_trains_on_chips(run_cli, directory, tmp_path, random_resnet18):
    arguments = (
        directory / "train.geojson",
        "--images",
        directory / "scene.tif",
        "--size",
        16,
        "--out",
        tmp_path / "run",
    )
    run_cli("train", *arguments, "--epochs", 1, "--backbone", random_resnet18, "--stages", 1)
    assert satclf.load(tmp_path / "run").name == "pretrained"


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".onnx"])
def test_dense_map_equals_prediction_of_each_crop(model, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(pixel_mapping, "TILE_LENGTH", 16)
    monkeypatch.setattr(pixel_mapping, "TILES_PER_BLOCK", 2)
    image = make_scene()[:20, 40:131]
    image[:17, :18] = 0
    (satclf.export if suffix == ".onnx" else satclf.save)(model, path := tmp_path / f"model{suffix}")
    outputs = {"probabilities": tmp_path / "p.tif", "review": tmp_path / "r.tif", "verbose": False}
    scene = write_raster(tmp_path / "a.tif", image, nodata=0, **UTM)
    result = satclf.scene.classify(path, scene, tmp_path / "m.tif", **outputs)
    crops = sliding_window_view(np.pad(image, [(17, 17), (17, 17), (0, 0)], "edge"), (35, 35, 4))[:, :, 0]
    table = satclf.predict(model, crops[is_valid := image.any(axis=2)])
    np.testing.assert_allclose(read_raster(tmp_path / "p.tif")[:, is_valid].T, table.filter(regex="^p_"), atol=2e-3)
    assert (read_raster(tmp_path / "r.tif")[0, is_valid] == table["review"]).mean() > 0.995
    assert (read_raster(result)[0, ~is_valid] == 255).all()
    assert result.areas["cells"].sum() == is_valid.sum()
    assert result.areas["km2"].sum() == pytest.approx(is_valid.sum() * 1e-4, rel=1e-2)


def test_stride_and_mask_select_pixels_of_the_dense_map(model, directory, tmp_path):
    mask = write_labels(tmp_path / "mask.geojson", [(shapely.box(10, 20, 200, 50), "")])
    dense, coarse, masked = (
        read_raster(
            satclf.scene.classify(model, directory / "scene.tif", tmp_path / "a.tif", verbose=False, **options)
        )[0]
        for options in ({}, {"stride": 15}, {"mask": mask})
    )
    np.testing.assert_array_equal(coarse, dense[7::15, 7::15])
    np.testing.assert_array_equal(masked[20:50, 10:200], dense[20:50, 10:200])
    assert (masked != 255).sum() == 30 * 190


def test_points_are_centred_and_train_even_when_dense(directory, tmp_path):
    positions = np.random.default_rng(0).random((60, 2)) * [180, 20]
    points = [(shapely.Point(x, y), CLASSES[TRUTH[int(y), int(x)]]) for x, y in positions]
    chips = data.load(write_labels(tmp_path / "a.geojson", points), images=directory / "scene.tif", per_pixel=True)
    np.testing.assert_array_equal(chips.pixels()[:, 17, 17], make_scene()[*positions.astype(int).T[::-1]])
    assert satclf.train.run("pixel", chips, None, epochs=2).n == 60


@pytest.mark.parametrize("is_sparse", [False, True])
def test_large_label_raster_is_sampled_with_its_rare_class(tmp_path, is_sparse):
    labels = np.ones((1000, 1000, 1), "uint8")
    labels[:, 500:], labels[:10, :10] = 2, 5
    labels[10:20], labels[:, 10:20], labels[:, 490:510] = (0 if is_sparse else 1,) * 3
    write_raster(tmp_path / "labels.tif", labels, nodata=0, **UTM)
    chips = data.load(tmp_path / "labels.tif", images=write_raster(tmp_path / "a.tif", labels, **UTM), per_pixel=True)
    assert chips.count_classes()[2] == 100
    assert 0.9 < len(chips) / pixel_placement.MAX_PIXEL_COUNT < 1.05
    np.testing.assert_array_equal(chips.pixels()[:, 17, 17, 0], chips.table["label"].astype(int))


def test_subsets_of_chips_give_disjoint_pixels(directory):
    chips = data.load(directory / "train.geojson", images=directory / "scene.tif", size=5)
    for by in (None, "random"):
        id_sets = [set(list_labelled_pixels(subset).table["id"]) for subset in chips.split(by=by)]
        assert min(map(len, id_sets)) > 100
        assert sum(map(len, id_sets)) == len(set.union(*id_sets))
    relabelled = chips.with_labels(chips.labels[::-1], chips.classes)
    assert list_labelled_pixels(relabelled) is relabelled


def test_model_trains_with_plain_keras(colour_chips):
    model = models.build("pixel", colour_chips.shape, 2)
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert model.fit(colour_chips.pixels(), colour_chips.labels, epochs=10, verbose=0).history["accuracy"][-1] == 1


def test_unsupported_options_are_refused(colour_chips):
    with pytest.raises(InputError, match="own recipe"):
        satclf.train.fit("pixel", colour_chips, recipe="adam")
    with pytest.raises(InputError, match="one label a pixel"):
        satclf.train.fit("pixel", colour_chips.as_tags())


def test_example_goes_from_polygons_to_assessed_areas(directory, tmp_path, monkeypatch):
    arguments = directory / "train.geojson", directory / "scene.tif", "--out", tmp_path, "--epochs", 1
    monkeypatch.setattr(sys, "argv", ["land_cover.py", *map(str, arguments)])
    runpy.run_path(script := str(Path(__file__).parents[2] / "examples/land_cover.py"))
    meta, _, geometries, _ = pyogrio.raw.read(path := tmp_path / "reference.gpkg")
    points = shapely.get_coordinates(shapely.from_wkb(geometries))
    x, _ = ~UTM["transform"] @ pyproj.Transformer.from_crs(meta["crs"], UTM["crs"], always_xy=True).transform(*points.T)
    path.unlink()
    labels = np.array(CLASSES, object)[TRUTH[0, x.astype(int)]]
    pyogrio.raw.write(path, geometries, [labels], ["label"], crs=meta["crs"], geometry_type="Point")
    np.testing.assert_allclose(runpy.run_path(script)["assessment"].areas["km2"], 1.8, rtol=0.1)


def test_predict_classifies_the_pixel_of_each_point(model, directory, tmp_path):
    positions = np.random.default_rng(0).random((30, 2)) * [360, 150]
    labels = write_labels(tmp_path / "a.geojson", [(shapely.Point(*position), "town") for position in positions])
    outputs = {"probabilities": tmp_path / "p.tif", "verbose": False}
    result = satclf.scene.classify(model, directory / "scene.tif", tmp_path / "m.tif", **outputs)
    table = satclf.predict(model, labels, images=directory / "scene.tif").filter(regex="^p_")
    np.testing.assert_allclose(table, read_raster(tmp_path / "p.tif")[:, *positions.astype(int).T[::-1]].T, atol=2e-3)
    np.testing.assert_allclose(result.areas["share"], result.areas["cells"] / TRUTH.size, rtol=1e-3)


def test_evaluate_and_compare_leave_out_whole_training_polygons(model, directory, tmp_path):
    shapes = [
        (shapely.box(20, 10, 45, 18), "field"),
        (shapely.box(140, 40, 150, 45), "water"),
    ]  # The first is enlarged.
    chips = data.load(write_labels(tmp_path / "a.geojson", shapes), images=directory / "scene.tif")
    assert satclf.eval.evaluate(model, chips).n == 50
    with pytest.warns(satclf.Notice, match="200 of the chips"):
        assert satclf.eval.compare(model, model, chips).loc["accuracy", "difference"] == 0


def test_evaluate_lists_chips_at_the_models_size(run_cli, directory, tmp_path):
    source = directory / "train.geojson", "--images", directory / "scene.tif"
    run_cli("train", *source, "--size", 6, "--model", "ship", "--epochs", 1, "--out", tmp_path / "run")
    test_count = json.loads((tmp_path / "run/metrics.json").read_text())["n"]
    for options in ((), ("--split-lists", tmp_path / "run/split")):
        assert f"\n{test_count} chips: " in run_cli("evaluate", tmp_path / "run", *source, *options)[1]


@pytest.mark.parametrize("part_count", [1, 3])
def test_one_feature_of_each_class_trains(directory, tmp_path, part_count):
    shapes = [
        (shapely.MultiPolygon([shapely.box(x, y, x + 10, y + 6) for y in (10, 70, 130)[:part_count]]), name)
        for x, name in zip((20, 80, 140), CLASSES, strict=True)
    ]
    chips = data.load(write_labels(tmp_path / "a.geojson", shapes), images=directory / "scene.tif")
    assert satclf.train.run("pixel", chips, None, epochs=1).n == 180 * part_count


def test_points_and_thin_polygons_keep_their_pixels_beside_a_large_polygon(tmp_path):
    columns, rows = np.meshgrid(np.arange(400, dtype="uint16"), np.arange(300, dtype="uint16"))
    scene = write_raster(tmp_path / "a.tif", np.dstack([columns, rows]), **UTM)
    shapes = shapely.box(0, 0, 240, 240), shapely.Point(300.7, 20.7), shapely.box(350, 0, 351, 200)
    chips = data.load(
        write_labels(tmp_path / "a.geojson", [(shape, "a") for shape in shapes]), images=scene, per_pixel=True
    )
    centres, features = chips.pixels()[:, 17, 17], chips.table["group"].to_numpy()
    assert centres[features == "feature 1"].tolist() == [[300, 20]]
    assert set(centres[features == "feature 2", 0]) == {350}


def test_class_filter_keeps_every_pixel_and_fine_label_raster_loads(directory, tmp_path):
    shapes = [(shapely.box(0, 0, 100, 30), "a"), (shapely.box(0, 50, 10, 60), "b"), (shapely.box(0, 90, 9, 99), "c")]
    chips = data.load(write_labels(tmp_path / "a.geojson", shapes), images=directory / "scene.tif", classes=["a", "b"])
    assert list_labelled_pixels(chips).count_classes().tolist() == [3000, 100]
    labels = write_raster(
        tmp_path / "fine.tif", (np.indices(TRUTH.shape) // 5).sum(axis=0, dtype="uint8")[..., None] % 2 + 1, **UTM
    )
    assert data.load(labels, images=directory / "scene.tif").is_per_pixel
