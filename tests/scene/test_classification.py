import json
import warnings

import keras
import numpy as np
import pandas as pd
import pyogrio.raw
import pytest
import rasterio
import rasterio.warp
import shapely
from helpers import UTM, make_mosaic, make_noise, read_image, write_image, write_raster
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from rasterio.transform import Affine

import satclf
from satclf import InputError, Notice, data, models
from satclf.inference import facts_of
from satclf.inference.conforming import describe_chips
from satclf.raster import Window
from satclf.scene import blocks, grid, imagery
from satclf.scene.reader import Scene, open_scene

TRANSFORMS = [UTM["transform"], Affine(10, 0, 5e5, 0, 10, 5e6), UTM["transform"] @ Affine.rotation(30)]


def classify_scene(*arguments, **options):
    return satclf.scene.classify(*arguments, verbose=False, **options)


def read_raster(path):
    with rasterio.open(path) as raster:
        return raster.read()


def build_band_mean_model(shape, bands=None, classes=None):
    """Return a model that predicts the band with the highest mean, so its outputs can be computed directly."""
    network = keras.Sequential([keras.Input(shape), keras.layers.GlobalAveragePooling2D(), keras.layers.Rescaling(0.1)])
    model = models.wrap(network, shape, classes or shape[-1])
    model.layers[1].bands = bands
    return model


@pytest.fixture(scope="module")
def mean_model():
    return build_band_mean_model((8, 6, 3))


def test_map_matches_predict_and_has_gis_metadata(fit_result, pattern_chips, tmp_path):
    chips = pattern_chips[::10]
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(chips.pixels(), 4), **UTM)
    file_names = {"probabilities": "p.tif", "review": "r.tif", "geojson": "m.geojson", "preview": "m.png"}
    output_paths = {option: tmp_path / name for option, name in file_names.items()}
    result = classify_scene(fit_result.model, scene, tmp_path / "m.tif", **output_paths)
    table = satclf.predict(fit_result.model, chips)
    with rasterio.open(result) as class_map:
        assert np.array(chips.classes)[class_map.read(1).ravel()].tolist() == table["label"].tolist()
        assert (class_map.crs, class_map.transform) == (UTM["crs"], UTM["transform"] @ Affine.scale(24))
        assert (class_map.compression.value, class_map.block_shapes) == ("DEFLATE", [(256, 256)])
        assert class_map.tags(1)["CLASS_2"] == "rings"
        assert len({class_map.colormap(1)[index] for index in range(4)}) == 4
        bounds = rasterio.warp.transform_bounds(class_map.crs, "EPSG:4326", *class_map.bounds)
    assert "<Category>rings<" in (tmp_path / "m.tif.aux.xml").read_text()
    np.testing.assert_allclose(read_raster(tmp_path / "p.tif").reshape(4, -1).T, table.filter(regex="^p_"), atol=1e-5)
    np.testing.assert_array_equal(read_raster(tmp_path / "r.tif").ravel(), table["review"])
    np.testing.assert_array_equal(result.areas["cells"], table["label"].value_counts()[chips.classes])
    np.testing.assert_allclose(result.areas["km2"] / 0.24**2, result.areas["cells"], atol=1)
    assert result.areas["km2"].sum() == pytest.approx(len(chips) * 0.24**2, rel=1e-3)
    features = json.loads((tmp_path / "m.geojson").read_text())["features"]
    corners = np.concatenate([feature["geometry"]["coordinates"][0] for feature in features])
    np.testing.assert_allclose([*corners.min(axis=0), *corners.max(axis=0)], bounds, atol=1e-6)
    assert {feature["properties"]["label"] for feature in features} == set(table["label"])
    assert read_image(tmp_path / "m.png").width > 500


@given(length=st.integers(1, 300), chip_size=st.integers(1, 40), stride=st.integers(1, 40))
def test_windows_contain_their_cells_and_stay_within_scene(length, chip_size, stride):
    stride = min(stride, chip_size)
    window_offsets, cell_offsets = grid.get_cell_offsets(length, chip_size, stride), np.arange(0, length, stride)
    assert (window_offsets <= cell_offsets).all()
    assert (np.minimum(cell_offsets + stride, length) <= window_offsets + chip_size).all()
    for offsets in (window_offsets, grid.get_sliding_offsets(length, chip_size, stride)):
        assert (offsets[0], offsets[-1]) == (0, max(length - chip_size, 0))
        assert (np.diff(offsets) <= chip_size).all()


@settings(max_examples=25)
@given(
    height=st.integers(1, 40),
    width=st.integers(1, 40),
    stride=st.sampled_from([None, 1, 2, 5, 6]),
    transform=st.sampled_from(TRANSFORMS),
    tiled=st.booleans(),
)
def test_map_is_correct_for_any_size_stride_and_transform(
    mean_model, tmp_path_factory, height, width, stride, transform, tiled
):
    directory, pixels = tmp_path_factory.mktemp("scene"), make_noise((height, width, 3), seed=height)
    pixels[: height // 2, : width // 2] = 0
    layout = {"tiled": True, "blockxsize": 16, "blockysize": 16} if tiled else {}
    write_raster(directory / "a.tif", pixels, nodata=0, crs=UTM["crs"], transform=transform, **layout)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blocks, "BLOCK_VALUES", 3 * 200)
        result = classify_scene(
            mean_model, directory / "a.tif", directory / "m.tif", stride=stride, probabilities=directory / "p.tif"
        )
    row_stride, column_stride = (8, 6) if stride is None else (stride, stride)
    padded = np.pad(pixels, [(0, max(8 - height, 0)), (0, max(6 - width, 0)), (0, 0)], "symmetric")
    with rasterio.open(directory / "m.tif") as class_map:
        cells, probabilities = class_map.read(1), read_raster(directory / "p.tif")
        assert cells.shape == (-(-height // row_stride), -(-width // column_stride))
        for row, column in np.ndindex(cells.shape):
            y, x = row * row_stride, column * column_stride
            assert class_map.transform @ (column, row) == pytest.approx(transform @ (x, y))
            centred_offset = [y - (8 - row_stride) // 2, x - (6 - column_stride) // 2]
            top, left = np.clip(centred_offset, 0, np.subtract(padded.shape[:2], (8, 6)))
            odds = np.exp(0.1 * padded[top : top + 8, left : left + 6].mean(axis=(0, 1)))
            if pixels[y : y + row_stride, x : x + column_stride].any():
                np.testing.assert_allclose(probabilities[:, row, column], odds / odds.sum(), atol=1e-4)
                assert cells[row, column] == probabilities[:, row, column].argmax()
            else:
                assert cells[row, column] == class_map.nodata
    assert result.areas["km2"].sum() == pytest.approx(pixels.any(axis=-1).sum() * 1e-4, rel=1e-3)


def test_band_files_of_several_resolutions_match_by_name(tmp_path):
    model, classes = build_band_mean_model((8, 8, 3), ("B04", "B11", "B02")), np.array([[0, 1, 2], [2, 0, 1]])
    files = []
    for name, scale, label, driver in (
        ("B02", 1, 2, "GTiff"),
        ("B01", 4, 9, "GTiff"),
        ("B11", 2, 1, "JP2OpenJPEG"),
        ("B04", 1, 0, "GTiff"),
    ):
        pixels = np.kron(100 + 500 * (classes == label), np.ones((8 // scale,) * 2)).astype("uint16")[..., None]
        path = tmp_path / "scene" / f"T33UUP_20240101_{name}_{10 * scale}m.{'tif' if driver == 'GTiff' else 'jp2'}"
        files.append(
            write_raster(path, pixels, driver=driver, crs=UTM["crs"], transform=UTM["transform"] @ Affine.scale(scale))
        )
    for scene in (files, tmp_path / "scene"):
        np.testing.assert_array_equal(read_raster(classify_scene(model, scene, tmp_path / "m.tif"))[0], classes)
    with pytest.raises(InputError, match="B11"):
        classify_scene(model, files[:2], tmp_path / "m.tif")
    write_raster(
        files[0],
        make_noise((16, 24, 1), "uint16"),
        crs=UTM["crs"],
        transform=UTM["transform"] @ Affine.translation(5, 0),
    )
    with pytest.raises(InputError, match="same extent"):
        classify_scene(model, files, tmp_path / "m.tif")


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        (UTM["crs"], UTM["transform"] @ Affine.scale(0.5)),
        ("EPSG:3857", Affine(10, 0, 0, 0, -10, 8_399_738)),  # At 60° north, a map unit is 0.5 m.
        ("EPSG:4326", Affine(10 / 111_320, 0, 0, 0, -5 / 111_320, 60)),
    ],
)
def test_scene_is_resampled_to_saved_model_resolution(colour_chips, tmp_path, crs, transform):
    for index in range(12):
        write_raster(tmp_path / "chips" / str(index % 2) / f"{index}.tif", colour_chips.pixels()[index], **UTM)
    chips = data.load(tmp_path / "chips")
    assert describe_chips(data.load(tmp_path / "chips", size=9)).resolution == pytest.approx(20, rel=1e-3)
    satclf.train.fit("ship", chips, chips, epochs=8, verbose=False).model.save(tmp_path / "a.h5")
    upsampled = make_mosaic(colour_chips.pixels()[:6], 2).repeat(2, axis=0).repeat(2, axis=1)
    scene = write_raster(tmp_path / "scene.tif", upsampled, crs=crs, transform=transform)
    with (
        pytest.warns(Notice, match="resampled"),
        rasterio.open(classify_scene(tmp_path / "a.h5", scene, tmp_path / "m.tif")) as class_map,
    ):
        assert class_map.read(1).tolist() == [[0, 1, 0], [1, 0, 1]]
        assert class_map.transform @ (3, 2) == pytest.approx(transform @ (108, 72))


def test_geographic_scene_at_training_resolution_is_not_resampled(colour_chips, tmp_path):
    georeferencing = {"crs": "EPSG:4326", "transform": Affine(1e-4, 0, 0, 0, -1e-4, 55)}
    for index in range(2):
        write_raster(tmp_path / "chips" / str(index) / "a.tif", colour_chips.pixels()[index], **georeferencing)
    model = satclf.train.fit("ship", data.load(tmp_path / "chips"), epochs=1, verbose=False).model
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(colour_chips.pixels()[:16], 4), **georeferencing)
    with warnings.catch_warnings(action="error", category=Notice):
        assert read_raster(classify_scene(model, scene, tmp_path / "m.tif")).shape == (1, 4, 4)


def test_undeclared_nodata_comes_from_option_or_jpeg_2000_default(mean_model, tmp_path):
    pixels = make_mosaic(np.stack([make_noise((8, 6, 3)), np.zeros((8, 6, 3), "uint8")]), 1)
    jpeg_2000_path = write_raster(tmp_path / "a.jp2", pixels, driver="JP2OpenJPEG", reversible=True, quality=100)
    for scene, options in ((write_image(tmp_path / "a.png", pixels), {"nodata": 0}), (jpeg_2000_path, {})):
        cells = read_raster(classify_scene(mean_model, scene, tmp_path / "m.tif", **options))
        assert (cells == 255).ravel().tolist() == [False, True]


@pytest.mark.parametrize("resolution", [4, 25])
def test_undeclared_nodata_is_not_blended_into_resampled_scene(mean_model, tmp_path, resolution):
    pixels = np.full((50, 50, 3), 500, "int16")
    pixels[:, :23] = -9999
    path = write_raster(tmp_path / "scene.tif", pixels, **UTM)
    with open_scene(path, facts_of(mean_model), nodata=-9999, model_resolution=resolution) as scene:
        values = scene.read(Window(0, 0, *scene.size))
    assert np.unique(values[~np.isnan(values)]).tolist() == [500]
    assert np.isnan(values).mean() == pytest.approx(0.46, abs=0.06)


def write_partly_masked_image(directory, mask_type):
    """Write a 50×50 image of one colour, whose first 23 columns are masked and have a second colour."""
    indices = np.tile(np.arange(50) >= 23, (50, 1)).astype("uint8")
    palette = np.array([[250, 9, 250], [0, 90, 200]], "uint8")
    if mask_type in ("palette nodata", "palette mask"):
        path = write_raster(directory / "a.tif", indices[..., None], photometric="palette")
        with rasterio.open(path, "r+") as raster:
            raster.write_colormap(1, dict(enumerate(palette.tolist())))
            if mask_type == "palette mask":
                raster.write_mask(indices == 1)
            else:
                raster.nodata = 0
        return path
    if mask_type == "alpha":
        return write_image(directory / "a.png", np.dstack([palette[indices], indices * 128]))
    if mask_type == "transparent colour":
        return write_image(directory / "a.png", palette[indices], transparency=(250, 9, 250))
    image = Image.fromarray(indices)
    image.putpalette(palette.tobytes())
    image.save(directory / "a.png", transparency=0)
    return directory / "a.png"


@pytest.mark.parametrize("resolution", [4, 10, 25])
@pytest.mark.parametrize(
    "mask_type", ["palette nodata", "palette mask", "alpha", "transparent colour", "transparent index"]
)
def test_masked_and_transparent_pixels_are_not_classified(mean_model, tmp_path, mask_type, resolution):
    path = write_partly_masked_image(tmp_path, mask_type)
    options = {"resolution": 10, "model_resolution": resolution}
    with open_scene(path, facts_of(mean_model), **options) as scene:
        values = scene.read(Window(0, 0, *scene.size))
    nodata_mask = np.isnan(values)
    assert (nodata_mask == nodata_mask[:1, :, :1]).all()
    assert nodata_mask.mean() == pytest.approx(0.46, abs=0 if resolution == 10 else 0.06)
    assert abs(values[~nodata_mask[..., 0]] - [0, 90, 200]).max() <= 1
    cells = read_raster(classify_scene(mean_model, path, tmp_path / "m.tif", **options))[0]
    assert (set(cells[:, 0]), set(cells[:, -1])) == ({255}, {2})


def test_scene_beyond_max_enlargement_is_rejected(mean_model, tmp_path):
    path = write_raster(tmp_path / "scene.tif", make_noise((8, 8, 3)), **UTM)
    with pytest.raises(InputError, match=r"scene has 10 m a pixel, and the model takes 0\.5: more than 12 times"):
        classify_scene(mean_model, path, tmp_path / "m.tif", model_resolution=0.5)


def test_png_uses_resolution_option_and_world_file(mean_model, tmp_path):
    image_path = write_image(tmp_path / "a.png", make_noise((32, 24, 3)))
    with warnings.catch_warnings(action="error", category=Notice):
        assert read_raster(classify_scene(mean_model, image_path, tmp_path / "m.tif")).shape == (1, 4, 4)
    result = classify_scene(mean_model, image_path, tmp_path / "m.tif", resolution=5, model_resolution=10)
    assert (read_raster(result).shape, result.areas["km2"].sum()) == ((1, 2, 2), pytest.approx(32 * 24 * 25e-6))
    (tmp_path / "a.pgw").write_text("2\n0\n0\n-2\n101\n199\n")
    with rasterio.open(classify_scene(mean_model, image_path, tmp_path / "m.tif")) as class_map:
        assert class_map.transform @ (0, 0) == (100, 200)


def test_failed_classification_leaves_no_output_files(fit_result, pattern_chips, tmp_path, monkeypatch):
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels()[:4], 2))
    uint16_scene = write_raster(tmp_path / "uint16.tif", make_noise((48, 48, 3), "uint16"))
    output_path = tmp_path / "m.tif"
    for message, source, path, options in (
        ("overwrite", scene, scene, {}),
        ("overwrite", scene, output_path, {"review": output_path}),
        ("no coordinate system", scene, output_path, {"geojson": tmp_path / "m.geojson"}),
        ("stride", scene, output_path, {"stride": 25}),
        ("resolution=", scene, output_path, {"min_area": 100}),
        ("0 or more", scene, output_path, {"min_area": -1}),
        ("past the limit", scene, output_path, {"min_area": 1e12, "resolution": 1}),
        ("no class 'water'", scene, output_path, {"colors": "water=blue"}),
        (r"\.gpkg or \.geojson", scene, output_path, {"polygons": tmp_path / "m.shp"}),
        ("16-bit", uint16_scene, output_path, {}),
    ):
        with pytest.raises(InputError, match=message):
            classify_scene(fit_result.model, source, path, **options)

    def raise_disk_full(*_):
        raise OSError("No space left")

    monkeypatch.setattr(blocks.Block, "predict_windows", raise_disk_full)
    with pytest.raises(OSError, match="No space left"):
        classify_scene(fit_result.model, scene, output_path, review=tmp_path / "r.tif")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["scene.tif", "uint16.tif"]


@pytest.mark.parametrize(
    ("name", "band_count"), [("scene_2.png", 3), ("RGB.byte.tif", 3), ("L7_ETMs.tif", 6), ("s2_roads.tiff", 12)]
)
def test_real_scene_map_keeps_georeferencing_and_nodata(real_data, tmp_path, name, band_count):
    scene = real_data / "scenes" / name
    result = classify_scene(build_band_mean_model((32, 32, band_count)), scene, tmp_path / "m.tif")
    with rasterio.open(result) as class_map, rasterio.open(scene) as source:
        assert (class_map.crs, class_map.transform) == (source.crs, source.transform @ Affine.scale(32))
        assert (class_map.read(1) == class_map.nodata).any() == (name == "RGB.byte.tif")
    with pytest.raises(InputError, match=f"{band_count} bands"):
        classify_scene(build_band_mean_model((32, 32, 4)), scene, tmp_path / "m.tif")


def write_class_scene(path, labels, **options):
    """Write a scene for which the band mean model of 4×4 chips predicts `labels`."""
    pixels = (50 + 100 * np.eye(3, dtype="uint8")[labels]).repeat(4, axis=0).repeat(4, axis=1)
    return write_raster(path, pixels, **(UTM | options))


def write_box_mask(path, window):
    """Write a rectangle, given in pixels of a scene on the grid `UTM`."""
    top, left, height, width = window
    box = shapely.box(*UTM["transform"] @ (left, top), *UTM["transform"] @ (left + width, top + height))
    pyogrio.raw.write(path, shapely.to_wkb([box]), [], [], geometry_type="Polygon", crs=UTM["crs"])
    return path


@pytest.mark.parametrize("easting", [500_000, 200_000])  # The ground area of a pixel is above and below 100 m².
def test_min_area_is_in_square_metres_and_areas_count_the_written_map(tmp_path, easting):
    labels = np.zeros((6, 8), int)
    labels[1, 1:4], labels[4, 1:3] = 1, 2
    scene = write_class_scene(tmp_path / "a.tif", labels, transform=Affine(10, 0, easting, 0, -10, 5e6))
    model = build_band_mean_model((4, 4, 3), classes=["10", "20", "300"])
    result = classify_scene(model, scene, tmp_path / "m.tif", min_area=3 * 1600, polygons=tmp_path / "m.gpkg")
    np.testing.assert_array_equal(read_raster(result)[0], np.where(labels == 1, 20, 10))
    assert sorted(pyogrio.raw.read(tmp_path / "m.gpkg")[3][1]) == [10, 20]
    table = pd.read_csv(result.paths["areas"])
    assert (result.paths["areas"].name, list(table)) == ("m.areas.csv", ["class", "value", "cells", "share", "km2"])
    assert table[["value", "cells"]].to_numpy().tolist() == [[10, 45], [20, 3], [300, 0]]
    np.testing.assert_allclose(table[["cells", "share", "km2"]], result.areas, atol=1e-9)


def test_mask_clips_every_output_and_skips_blocks(tmp_path, monkeypatch):
    labels, windows, read_window = np.random.default_rng(0).integers(3, size=(20, 20)), [], Scene.read
    scene, mask = write_class_scene(tmp_path / "a.tif", labels), write_box_mask(tmp_path / "a.gpkg", (5, 9, 20, 16))
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * 80 * 8)
    monkeypatch.setattr(Scene, "read", lambda self, window: windows.append(window) or read_window(self, window))
    model = build_band_mean_model((4, 4, 3))
    outputs = {"probabilities": tmp_path / "p.tif", "review": tmp_path / "r.tif", "preview": tmp_path / "m.png"}
    result = classify_scene(model, scene, tmp_path / "m.tif", mask=mask, **outputs)
    is_inside = np.zeros(labels.shape, bool)
    is_inside[1:6, 2:6] = True
    np.testing.assert_array_equal(read_raster(result)[0], np.where(is_inside, labels, 255))
    np.testing.assert_array_equal(np.isfinite(read_raster(tmp_path / "p.tif")[0]), is_inside)
    np.testing.assert_array_equal(read_raster(tmp_path / "r.tif")[0] != 255, is_inside)
    assert result.areas["cells"].tolist() == np.bincount(labels[is_inside]).tolist()
    assert result.areas["km2"].sum() == pytest.approx(20 * 0.04**2, rel=1e-3)
    assert [window.top for window in windows if window.width > 4] == [0, 8, 16]  # The others are the drift sample.
    with pytest.raises(InputError, match="overwrite an input"):
        classify_scene(model, scene, tmp_path / "m.tif", mask=mask, polygons=mask)


def test_command_passes_gis_options_and_preview_shows_imagery_beside_map(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    labels = np.tile(np.arange(12) // 4, (12, 1))
    labels[5, 1] = 1
    write_class_scene(tmp_path / "a.tif", labels)
    write_box_mask("a.gpkg", (0, 0, 48, 32))
    satclf.save(build_band_mean_model((4, 4, 3), classes=["$a$", "_b", "=c"]), "a.keras")
    options = "--mask a.gpkg --min-area 2000 --colors $a$=#ff00ff,_b=cyan --polygons m.geojson --preview m.png"
    assert run_cli("map", "a.keras", "a.tif", *options.split())[0] == 0
    table = pd.read_csv("map.areas.csv")
    assert (table["class"].tolist(), table["cells"].tolist()) == (["$a$", "_b", "'=c"], [48, 48, 0])
    assert len(json.loads((tmp_path / "m.geojson").read_text())["features"]) == 2
    image = np.asarray(read_image(tmp_path / "m.png").convert("RGB"))
    colours = [(150, 50, 50), (50, 150, 50), (255, 0, 255), (0, 255, 255)]
    columns = [np.nonzero((image == colour).all(axis=2))[1] for colour in colours]
    assert min(map(len, columns)) > image[..., 0].size / 10
    assert (np.diff([np.median(indices) for indices in columns]) > 0).all()
    assert not (image == (50, 50, 150)).all(axis=2).any()


def test_imagery_sample_is_reduced_stretched_and_transparent_where_invalid(tmp_path, monkeypatch):
    monkeypatch.setattr(imagery, "MAX_LENGTH", 100)
    pixels = (np.linspace(1000, 4000, 300)[None, :, None] * np.ones((90, 1, 4))).astype("uint16")
    pixels[..., 0], pixels[:30] = pixels[:, ::-1, 0], 0
    bands = ("blue", "green", "red", "nir")
    spec = facts_of(build_band_mean_model((4, 4, 4), bands))
    with open_scene(write_raster(tmp_path / "a.tif", pixels, bands, nodata=0), spec) as scene:
        sample, window = imagery.ImagerySample(scene, spec, Window(0, 0, 90, 300)), Window(20, 100, 50, 250)
        sample.add_pixels(window, scene.read(window))
        image = sample.render_image()
    ramp = np.linspace(0, 1, 100)
    assert (image.shape, image[:10, :, 3].max()) == ((30, 100, 4), 0)
    expected = np.tile(np.c_[ramp, ramp, 1 - ramp, np.ones(100)], (20, 1, 1))
    np.testing.assert_allclose(image[10:] ** (1 / imagery.GAMMA), expected, atol=0.03)
