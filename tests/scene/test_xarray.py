"""The map of a `DataArray` equals the map of its file."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray
from helpers import UTM, write_raster
from rasterio.transform import Affine
from scene_helpers import build_chip_model, build_pixel_model, make_scene, write_triangle_mask

import satclf
from satclf import InputError
from satclf.models.builder import get_spec, set_spec
from satclf.raster import Units
from satclf.scene import blocks, pixels

FILE_BANDS = ["nir", "blue", "green", "red"]
DATE = np.datetime64("2026-05-01", "ns")


@pytest.fixture(scope="module")
def model():
    model = build_chip_model()
    model.layers[1].bands = ["red", "green", "blue"]
    return model


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * 48**2)
    monkeypatch.setattr(pixels, "TILE_LENGTH", 32)
    monkeypatch.setattr(pixels, "TILES_PER_BLOCK", 2)


@pytest.fixture
def path(tmp_path):
    return write_raster(tmp_path / "scene.tif", make_scene(band_count=4), FILE_BANDS, nodata=0, **UTM)


def load_array(path, **options):
    with warnings.catch_warnings(action="ignore"), rioxarray.open_rasterio(path, **options) as array:
        return array.load()


def classify(*arguments, **options):
    return satclf.scene.classify(*arguments, verbose=False, **options)


def convert_to_stac_dataset(array):
    """Return odc-stac's form: a variable for each band, with a time dimension and a `nodata` attribute."""
    dataset = array.drop_attrs(deep=False).assign_coords(band=FILE_BANDS).expand_dims(time=[DATE]).to_dataset("band")
    return dataset.assign({name: band.assign_attrs(nodata=0) for name, band in dataset.items()})


def assert_equal_to_file(array, map_path):
    with rasterio.open(map_path) as expected:
        np.testing.assert_array_equal(array.values.reshape(-1, *expected.shape), expected.read(), strict=True)
        assert (array.rio.crs, array.rio.nodata) == (expected.crs, expected.nodata)
        assert array.rio.transform().almost_equals(expected.transform, 1e-7)
        assert len(np.unique(array)) > 2


@pytest.mark.parametrize("chunks", [None, 37])
@pytest.mark.parametrize(
    "convert",
    [
        lambda array: array,
        lambda array: array.transpose("x", "band", "y"),
        lambda array: array.sel(band=[3, 4, 2]),
        lambda array: array.sortby("y").sortby("x", ascending=False),
        lambda array: array.where(array != 0).drop_attrs(deep=False).assign_coords(band=FILE_BANDS),
        convert_to_stac_dataset,
        lambda array: convert_to_stac_dataset(array).to_dataarray().assign_attrs(nodata=0),
    ],
)
def test_each_form_of_a_scene_gives_the_files_map(model, path, tmp_path, convert, chunks):
    scene = convert(load_array(path))
    result = classify(model, scene.chunk(chunks) if chunks else scene)
    assert (result.dims, bool(result.chunks)) == (("y", "x"), bool(chunks))
    assert (result.y[1] > result.y[0]) == (scene.y[1] > scene.y[0])
    assert (result.classes, result.flag_meanings) == (["field", "open water", "town"], "field open_water town")
    assert "time" not in scene.coords or result.time == DATE
    north_up = result.sortby("y", ascending=False).sortby("x")
    assert_equal_to_file(
        north_up.rio.write_transform(north_up.rio.transform(recalc=True)), classify(model, path, tmp_path / "map.tif")
    )


@pytest.mark.parametrize("chunks", [None, 37])
@pytest.mark.parametrize(
    ("build_model", "options"),
    [
        (build_chip_model, {"stride": 3, "min_area": 3000, "model_resolution": 17}),
        (lambda: build_chip_model(classes=["1", "2", "300"]), {"model_resolution": 6}),
        (lambda: build_chip_model(multilabel=True), {"min_area": 20_000}),
        (build_pixel_model, {}),
    ],
)
def test_options_and_kinds_of_model_give_the_files_map(path, tmp_path, build_model, options, chunks):
    model, options = build_model(), options | {"bands": [3, 1, 2], "mask": write_triangle_mask(tmp_path / "mask.gpkg")}
    with rioxarray.open_rasterio(path, chunks=chunks) as array:
        assert_equal_to_file(
            classify(model, array, **options).compute(), classify(model, path, tmp_path / "m.tif", **options)
        )


@pytest.mark.parametrize("scales", [(1e-4,) * 3, (1e-4, 2e-4, 4e-4)])
@pytest.mark.parametrize("options", [{}, {"masked": True}, {"mask_and_scale": True}])
def test_stored_and_decoded_values_are_converted_to_the_models_units(tmp_path, scales, options):
    model, values = build_chip_model(), make_scene()
    set_spec(model, replace(spec := get_spec(model), input=replace(spec.input, units=Units.create(4e-4, 0, 3))))
    stored = np.where(values > 0, values * (4e-4 / np.array(scales)).round() + 1000, 0).astype("uint16")
    with rasterio.open(path := write_raster(tmp_path / "scaled.tif", stored, nodata=0, **UTM), "r+") as dataset:
        dataset.scales, dataset.offsets = scales, [-1000 * scale for scale in scales]
    plain_path = write_raster(tmp_path / "plain.tif", values, nodata=0, **UTM)
    assert_equal_to_file(classify(model, load_array(path, **options)), classify(model, plain_path, tmp_path / "m.tif"))


@pytest.mark.parametrize(
    "transform", [Affine(1e-4 / 3, 0, 15.1, 0, -1e-4 / 3, 45.7), Affine.rotation(30) @ Affine.scale(1e-4)]
)
def test_geographic_and_rotated_grids_are_kept(tmp_path, transform):
    model, path = (
        build_pixel_model(),
        write_raster(tmp_path / "a.tif", make_scene(), crs="EPSG:4326", transform=transform),
    )
    array = load_array(path).rename(y="latitude", x="longitude")
    result = classify(model, array)
    assert_equal_to_file(result, classify(model, path, tmp_path / "map.tif"))
    xarray.align(result, array, join="exact")


def test_strided_slice_is_located_by_its_coordinates(model, path, tmp_path):
    transform = UTM["transform"] @ Affine.translation(4.5, 9.5) @ Affine.scale(2)
    values = make_scene(band_count=4)[10::2, 5::2]
    sliced_path = write_raster(tmp_path / "b.tif", values, FILE_BANDS, nodata=0, crs=UTM["crs"], transform=transform)
    assert_equal_to_file(
        classify(model, load_array(path)[:, 10::2, 5::2]), classify(model, sliced_path, tmp_path / "m.tif")
    )


def test_dask_scene_is_read_only_on_compute_and_only_where_needed(model, tmp_path, monkeypatch):
    monkeypatch.setattr(satclf.scene.reader, "SAMPLE_GRID_LENGTH", 2)
    array, chunk_shapes = load_array(write_raster(tmp_path / "a.tif", make_scene(320, 320), **UTM)).chunk(32), []
    array.data = array.data.map_blocks(lambda chunk: chunk_shapes.append(chunk.shape) or chunk, meta=array.data._meta)
    result = classify(model, array)
    assert not chunk_shapes
    result[:2, :2].compute()
    assert 0 < len(chunk_shapes) <= 8
    chunk_shapes.clear()
    result.compute()
    assert len(chunk_shapes) <= 104  # Each chunk once, and the sample's four again.


def test_out_writes_the_usual_files(model, path, tmp_path):
    actual, expected = (
        classify(model, scene, tmp_path / f"{name}.tif")
        for name, scene in (("a", load_array(path).chunk(50)), ("b", path))
    )
    assert [file.read_bytes() for file in actual.paths.values()] == [
        file.read_bytes() for file in expected.paths.values()
    ]


@pytest.mark.parametrize(
    ("convert", "options", "message"),
    [
        (lambda array: array.drop_vars("spatial_ref"), {}, "no coordinate system"),
        (lambda array: array.expand_dims(time=2), {}, r"2 steps of time.*\.isel\(time=0\)"),
        (lambda array: array[0].expand_dims(time=3), {}, "3 steps of time"),
        (lambda array: array.rename(x="column"), {}, "Rename its spatial ones"),
        (lambda array: array.isel(x=[0, 1, 2, 9]), {}, "not evenly spaced"),
        (lambda array: array[:2], {}, "The array has 2 bands"),
        (lambda array: array, {"review": "review.tif"}, "Give out= too"),
        (lambda array: array.encoding["source"], {}, "out is missing"),
    ],
)
def test_unusable_array_is_refused(model, path, convert, options, message):
    with pytest.raises(InputError, match=message):
        classify(model, convert(load_array(path)), **options)
