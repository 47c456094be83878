"""The same ground gives the same map, however it is stored."""

import functools
import shutil

import numpy as np
import pyproj
import pytest
import rasterio
from helpers import UTM, make_mosaic, write_raster
from rasterio.control import GroundControlPoint
from rasterio.enums import Resampling
from rasterio.transform import Affine

import satclf
from satclf import InputError, data
from satclf.inference import facts_of

CHIP_SIZE = 16
# By class: blue, green, red and near-infrared. Brightness alone separates the first two.
CLASS_MEANS = np.array([[300, 600, 400, 2000], [1300, 1600, 1400, 3000], [700, 400, 1500, 600]])
LAYOUT = np.arange(36).reshape(6, 6) * 7 // 5 % 3
OLI_BANDS = ("B2", "B3", "B4", "B5")
SENTINEL2_BANDS = ("B02", "B03", "B04", "B08")


def make_chips(labels, seed=0):
    noise = np.random.default_rng(seed).uniform(0.8, 1.2, (len(labels), CHIP_SIZE, CHIP_SIZE, 4))
    return (noise * CLASS_MEANS[labels, None, None]).astype("uint16")


SCENE = make_mosaic(make_chips(LAYOUT.ravel(), seed=1), 6)


@functools.cache
def train_model(bands=OLI_BANDS, encoding="plain", **options):
    labels = np.arange(60) % 3
    pixels = make_chips(labels)[..., : len(bands)]
    pixels = {"plain": pixels, "offset": pixels + 1000, "float": pixels / 1e4, "8-bit": to_8_bit(pixels)}[encoding]
    chips = data.from_arrays(pixels, labels, bands=bands, resolution=10, **options)
    return satclf.train.fit("ship", chips, chips, epochs=10, verbose=False).model


def to_8_bit(pixels):
    return (pixels // 15).astype("uint8")


@pytest.fixture
def classify(tmp_path):
    def read_map(model, scene, **options):
        with rasterio.open(
            satclf.scene.classify(model, scene, tmp_path / "map.tif", verbose=False, **options)
        ) as dataset:
            return dataset.read(1)

    return read_map


def write_tagged(path, pixels, scale, offset, names=OLI_BANDS):
    with rasterio.open(write_raster(path, pixels, names, **UTM), "r+") as dataset:
        dataset.scales, dataset.offsets = [scale] * dataset.count, [offset] * dataset.count
    return path


def write_band_files(directory, name_format, bands, pixels=SCENE):
    for index, band in enumerate(bands):
        write_raster(directory / name_format.format(band), pixels[..., index : index + 1], **UTM)
    return directory


def test_overviews_do_not_change_the_map(classify, tmp_path):
    fine = SCENE.repeat(4, axis=0).repeat(4, axis=1).astype("float32")
    fine += np.where(np.indices(fine.shape[:2]).sum(axis=0) % 2, -1000, 1000)[..., None]  # It averages to zero.
    path = write_raster(tmp_path / "a.tif", fine, crs=UTM["crs"], transform=UTM["transform"] @ Affine.scale(0.25))
    with rasterio.open(path, "r+") as dataset:
        dataset.build_overviews([2, 4], Resampling.nearest)
    np.testing.assert_array_equal(classify(train_model(), path), LAYOUT)


@pytest.mark.parametrize("bands", [("band_0", "band_1", "band_2", "band_3"), ("band_0", "band_1", "band_2")])
def test_near_infrared_tagged_as_alpha_is_a_band_when_resampled(classify, tmp_path, bands):
    fine = to_8_bit(SCENE).repeat(2, axis=0).repeat(2, axis=1)
    fine[np.kron(LAYOUT == 2, np.ones((32, 32))) > 0, 3] = 0
    position = {"crs": UTM["crs"], "transform": UTM["transform"] @ Affine.scale(0.5)}
    tagged = write_raster(tmp_path / "a.tif", fine, photometric="RGB", alpha="YES", **position)
    options = {} if len(bands) == 4 else {"bands": [0, 1, 2]}
    np.testing.assert_array_equal(classify(train_model(bands, "8-bit"), tagged, **options), LAYOUT)


def test_true_alpha_masks_scenes_and_chips(classify, tmp_path):
    pixels = to_8_bit(SCENE)
    pixels[..., 3] = 255
    pixels[:, :32, 3] = 0
    path = write_raster(tmp_path / "a.tif", pixels, photometric="RGB", alpha="YES", **UTM)
    expected = np.where(np.arange(6) < 2, 255, LAYOUT)
    np.testing.assert_array_equal(classify(train_model(("red", "green", "blue"), "8-bit"), path), expected)
    chips = data.load(path)
    assert chips.bands == ["red", "green", "blue"]
    np.testing.assert_array_equal(chips.values()[0], np.where(pixels[..., 3:], pixels[..., :3], np.nan))


@pytest.mark.parametrize(
    ("model_options", "added", "scale", "offset"),
    [
        ({}, 1000, 1, -1000),
        ({}, 1000, 1e-4, -0.1),
        ({}, 0, 1e-4, 0),
        ({"encoding": "float"}, 1000, 1e-4, -0.1),
        ({"encoding": "offset"}, 1000, 1e-4, -0.1),
        ({"scale": 1e-4}, 1000, 1e-4, -0.1),
        ({"encoding": "offset", "scale": 1e-4, "offset": -0.1}, 0, 1e-4, 0),
        ({"encoding": "offset", "offset": -1000}, 0, 1, 0),
        ({"encoding": "offset", "offset": -1000}, 1000, 1, 0),
    ],
)
def test_scale_and_offset_tags_are_converted_to_the_models_units(
    classify, tmp_path, model_options, added, scale, offset
):
    model = train_model(**model_options)
    np.testing.assert_array_equal(
        classify(model, write_tagged(tmp_path / "a.tif", SCENE + added, scale, offset)), LAYOUT
    )
    chips = [
        write_tagged(tmp_path / f"{index}.tif", chip + added, scale, offset)
        for index, chip in enumerate(make_chips([0, 1, 2]))
    ]
    assert satclf.predict(model, chips)["label"].tolist() == ["0", "1", "2"]


def test_units_survive_saving_and_export(classify, tmp_path):
    model, scene = (
        train_model(encoding="offset", scale=1e-4, offset=-0.1),
        write_tagged(tmp_path / "a.tif", SCENE, 1e-4, 0),
    )
    satclf.save(model, tmp_path / "a.h5")
    for path in (tmp_path / "a.h5", satclf.export(model, tmp_path / "a.onnx")):
        assert facts_of(path).input.units == ((1e-4,) * 4, (-0.1,) * 4)
        np.testing.assert_array_equal(classify(path, scene), LAYOUT)


@pytest.mark.parametrize("is_zipped", [False, True])
def test_sentinel2_offset_is_read_from_the_product_metadata(classify, tmp_path, is_zipped):
    product, band_directory = tmp_path / "download" / "A.SAFE", "GRANULE/TILE/IMG_DATA/R10m"
    write_band_files(product / band_directory, "T33UUP_20240101T100000_{}_10m.tif", SENTINEL2_BANDS, SCENE + 1000)
    offsets = "".join(f'<BOA_ADD_OFFSET band_id="{index}">-1000</BOA_ADD_OFFSET>' for index in range(13))
    (product / "MTD_MSIL2A.xml").write_text(
        f'<n1:Product xmlns:n1="urn:psd"><BOA_QUANTIFICATION_VALUE>10000</BOA_QUANTIFICATION_VALUE>'
        f"{offsets}</n1:Product>"
    )
    root = shutil.make_archive(tmp_path / "a", "zip", product.parent) if is_zipped else product.parent
    np.testing.assert_array_equal(classify(train_model(SENTINEL2_BANDS), f"{root}/A.SAFE/{band_directory}"), LAYOUT)


@pytest.mark.parametrize(
    ("encoding", "added", "message"), [("offset", 0, "lack an offset"), ("plain", 1000, "carry an offset")]
)
def test_undeclared_offset_is_refused_until_it_is_stated(classify, tmp_path, encoding, added, message):
    model, scene = train_model(encoding=encoding), write_raster(tmp_path / "a.tif", SCENE + added, **UTM)
    with pytest.raises(InputError, match=f"{message}.*offset="):
        classify(model, scene)
    np.testing.assert_array_equal(classify(model, scene, offset=-1000 if added else 1000), LAYOUT)


def test_chips_with_different_offsets_load_in_one_unit(tmp_path):
    for index, added in enumerate([0, 0, 1000]):
        write_tagged(tmp_path / f"{index}.tif", SCENE + added, 1e-4, -added / 1e4)
    np.testing.assert_array_equal(data.load(tmp_path).pixels(), [SCENE] * 3)


@pytest.mark.parametrize(
    ("name_format", "options"),
    [
        ("LE07_L2SP_190026_20010101_SR_{}.TIF", {}),
        ("LT51900261990001XXX01_{}.tif", {}),
        ("x_{}.tif", {"sensor": "Landsat 5"}),
    ],
)
def test_landsat_bands_match_by_wavelength(classify, tmp_path, name_format, options):
    scene = write_band_files(
        tmp_path / "scene", name_format, ["B1", "B2", "B3", "B4", "B5"], SCENE[..., [0, 1, 2, 3, 0]]
    )
    np.testing.assert_array_equal(classify(train_model(sensor="landsat-8"), scene, **options), LAYOUT)
    with pytest.raises(InputError, match="sensor="):
        classify(train_model(), scene, **options)
    np.testing.assert_array_equal(classify(train_model(), scene, bands=["B1", "B2", "B3", "B4"], **options), LAYOUT)


def test_sensor_of_training_chips_comes_from_their_product_name(tmp_path):
    for label, chip in enumerate(make_chips([0, 1])):
        write_raster(tmp_path / "chips" / str(label) / "LC08_L2SP_190026.tif", chip, OLI_BANDS)
    model = satclf.train.fit("ship", data.load(tmp_path / "chips"), epochs=1, verbose=False).model
    older = write_raster(tmp_path / "LE07_L2SP_190026.tif", chip, ["B1", "B2", "B3", "B4"])
    np.testing.assert_allclose(satclf.predict(model, older).filter(like="p_"), model(chip[None]), atol=1e-6)


@pytest.mark.parametrize("bands", [("VV", "VH"), ("sigma_b", "sigma_a")])
def test_band_files_match_the_models_own_band_names(classify, tmp_path, bands):
    scene = write_band_files(tmp_path / "scene", "S1A_IW_{}.tif", bands)
    np.testing.assert_array_equal(classify(train_model(bands), scene), LAYOUT)


def test_numbered_bands_of_an_unknown_sensor_are_not_taken_for_sentinel2(classify, tmp_path):
    names = [f"B{number}" for number in range(1, 9)]
    scene = write_raster(tmp_path / "a.tif", to_8_bit(SCENE)[..., [3, 2, 1, 0, 3, 3, 3, 3]], names, **UTM)
    model = train_model(("red", "green", "blue"), "8-bit")
    with pytest.raises(InputError, match="bands="):
        classify(model, scene)
    np.testing.assert_array_equal(classify(model, scene, sensor="sentinel-2"), LAYOUT)


def test_every_kind_of_mask_applies_to_scenes_and_chips(classify, tmp_path):
    pixels, is_valid = SCENE.copy(), np.ones(SCENE.shape[:2], bool)
    pixels[:16], pixels[16:32], is_valid[32:48] = 0, 9999, False
    with rasterio.open(write_raster(tmp_path / "a.tif", pixels, nodata=0, **UTM), "r+") as dataset:
        dataset.write_mask(is_valid)
    expected = np.where(np.arange(6)[:, None] < 3, 255, LAYOUT)
    np.testing.assert_array_equal(classify(train_model(), tmp_path / "a.tif", nodata=9999), expected)
    expected_values = np.where(np.arange(96)[:, None, None] < 48, np.nan, SCENE)
    masked = np.ma.masked_array(pixels, np.isnan(expected_values))
    for chips in (data.load(tmp_path / "a.tif", nodata=9999), data.from_arrays(masked[None]), data.load([masked])):
        np.testing.assert_array_equal(chips.values()[0], expected_values)


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("+proj=sinu +lon_0=0 +R=6371007.181 +units=m", Affine(463.3127, 0, -7.07e6, 0, -463.3127, 4.45e6)),
        ("EPSG:4326", Affine(0.1, 0, 10, 0, -10 / 96, 65)),
    ],
)
def test_class_areas_equal_the_geodesic_areas(tmp_path, crs, transform):
    labels = np.repeat([0, 1, 2], 12)
    chips = data.from_arrays(make_chips(labels), labels)
    model = satclf.train.fit("ship", chips, chips, epochs=10, verbose=False).model
    scene = write_raster(tmp_path / "a.tif", make_mosaic(chips.pixels(), 6), crs=crs, transform=transform)
    areas = satclf.scene.classify(model, scene, tmp_path / "map.tif", verbose=False).areas
    to_lonlat, steps, expected = pyproj.Transformer.from_crs(crs, 4326, always_xy=True), np.linspace(0, 96, 50), []
    for top in (0, 32, 64):
        outline = transform @ (np.r_[steps, steps[::-1]], np.repeat([top + 32, top], 50))
        expected.append(pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*to_lonlat.transform(*outline))[0] / 1e6)
    np.testing.assert_allclose(areas["km2"], expected, rtol=0.002)
    np.testing.assert_allclose(areas["share"], np.divide(expected, sum(expected)), rtol=0.002)


@pytest.mark.parametrize("curvature", [0, 0.003])
def test_ground_control_points_georeference_the_map(tmp_path, curvature):
    def locate(row, column):
        return UTM["transform"] @ (column + curvature * (row - 48) ** 2, row)

    gcps = [
        GroundControlPoint(row, column, *locate(row, column)) for row in range(0, 97, 32) for column in range(0, 97, 32)
    ]
    scene = write_raster(tmp_path / "a.tif", SCENE, crs=UTM["crs"], gcps=gcps)
    result = satclf.scene.classify(
        train_model(), scene, tmp_path / "map.tif", geojson=tmp_path / "a.geojson", verbose=False
    )
    with rasterio.open(result) as dataset:
        np.testing.assert_array_equal(dataset.read(1), LAYOUT)
        assert (dataset.crs or dataset.gcps[1]) == UTM["crs"]
        position = rasterio.transform.xy(dataset.gcps[0] or dataset.transform, 2, 4, offset="ul")
    assert position == pytest.approx(locate(32, 64), abs=0.1)
    assert result.areas["km2"].sum() == pytest.approx(0.96**2, rel=0.01)


@pytest.mark.parametrize(("stated", "expected"), [(None, 10), (20, 20)])
def test_fine_tuning_keeps_the_resolution_unless_the_chips_state_another(tmp_path, stated, expected):
    satclf.save(train_model(), tmp_path / "a.keras")
    chips = data.from_arrays(make_chips([0, 1, 2]), [0, 1, 2], resolution=stated)
    model = satclf.train.fit(satclf.load(tmp_path / "a.keras"), chips, epochs=1, verbose=False).model
    assert facts_of(model).input.resolution == expected
