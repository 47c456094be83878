import pickle
import shutil

import numpy as np
import pandas as pd
import pytest
import rasterio.shutil
import tifffile
from helpers import UTM, make_noise, write_image, write_raster
from rasterio.transform import Affine

import satclf
from satclf import InputError, Notice, data
from satclf.raster import Raster, ReadOptions, Window, list_files
from satclf.raster.scene_files import resolve_scene

SCENE, BANDS = make_noise((32, 48, 3), "uint16"), ("B02", "B03", "B04")


def open_scene(paths, **options):
    return Raster(resolve_scene(paths, ReadOptions(**options)), ReadOptions(**options))


def write_layer(path, pixels, names=None, step=1, offset=(0, 0), **options):
    transform = UTM["transform"] @ Affine.translation(*offset) @ Affine.scale(step)
    return write_raster(path, np.atleast_3d(pixels), names, crs=UTM["crs"], transform=transform, **options)


def write_vrt(path, bands):
    """`bands` has the XML of each band's dtype, source and further elements."""
    xml = "".join(
        f'<VRTRasterBand dataType="{dtype}" band="{number}">{elements}<SimpleSource><SourceFilename relativeToVRT="1">'
        f"{source}</SourceFilename><SourceBand>1</SourceBand></SimpleSource></VRTRasterBand>"
        for number, (dtype, source, elements) in enumerate(bands, start=1)
    )
    georeference = f"<SRS>{UTM['crs']}</SRS><GeoTransform>{str(UTM['transform'].to_gdal())[1:-1]}</GeoTransform>"
    path.write_text(f'<VRTDataset rasterXSize="48" rasterYSize="32">{georeference}{xml}</VRTDataset>')
    return path


def test_safe_product_gives_each_band_at_its_finest_resolution(tmp_path):
    product = tmp_path / "S2A_MSIL2A_20240101T100000.SAFE"
    granule, jpeg2000 = product / "GRANULE" / "L2A", {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
    layers = [(band, 1, SCENE[..., index]) for index, band in enumerate(BANDS)] + [("TCI", 1, SCENE.astype("uint8"))]
    layers += [(band, 2, np.full((16, 24), 7, "uint16")) for band in ("B02", "B11", "SCL", "AOT")]
    for band, step, pixels in layers:
        path = granule / "IMG_DATA" / f"R{step}0m" / f"T33TWK_20240101T100000_{band}_{step}0m.jp2"
        write_layer(path, pixels, step=step, **jpeg2000)
    write_layer(granule / "QI_DATA" / "MSK_DETFOO_B02.jp2", SCENE[..., 1], **jpeg2000)
    (product / "MTD_MSIL2A.xml").write_text("<a><BOA_ADD_OFFSET>-1000</BOA_ADD_OFFSET></a>")
    for path in (product, shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path, product.name)):
        with open_scene(path) as raster:
            assert raster.layout[:2] == ((*BANDS, "B11"), "sentinel-2")
            assert raster.units.offset == pytest.approx([-0.1] * 4)
            np.testing.assert_array_equal(raster.read().values, np.dstack([SCENE, np.full((32, 48), 7)]))
    with open_scene(product) as raster, pickle.loads(pickle.dumps(raster)) as copy:
        assert copy.georeference.transform == UTM["transform"]
    points = pd.DataFrame({"x": [500_160], "y": [4_999_840], "label": ["a"]})
    chips = data.load(points, images=product, crs=UTM["crs"], size=8, bands=["red", "blue"])
    np.testing.assert_array_equal(chips.pixels()[0], SCENE[12:20, 12:20, [2, 0]])
    coarse_chips = data.load(points, images=product, crs=UTM["crs"], size=8, bands=["B11"])
    assert coarse_chips.store.source.boxes.tolist() == [[4, 4, 12, 12]]


def test_landsat_directory_omits_quality_preview_and_panchromatic_files(tmp_path):
    for index, band in enumerate(("B2", "B3", "QA_PIXEL")):
        write_layer(tmp_path / f"LC08_L1TP_190026_20200101_{band}.TIF", SCENE[..., index])
    write_layer(tmp_path / "LC08_L1TP_190026_20200101_B8.TIF", make_noise((64, 96), "uint16"), step=0.5)
    write_image(tmp_path / "LC08_L1TP_190026_20200101_thumb_large.jpeg")
    with open_scene(tmp_path) as raster, open_scene(tmp_path, bands=["B8"]) as with_pan:
        np.testing.assert_array_equal(raster.read().values, SCENE[..., :2])
        assert with_pan.layout.names == ("B2", "B3", "B8")


@pytest.mark.parametrize("name_format", ["export-{:010}-{:010}.tif", "tile_{}_{}.tif"])
def test_tiles_are_one_raster_and_gaps_are_invalid(tmp_path, name_format):
    for top, left in ((0, 20), (0, 40), (20, 0), (20, 20), (20, 40)):
        pixels = SCENE[top : top + 20, left : left + 20]
        write_layer(tmp_path / name_format.format(top, left), pixels, BANDS, offset=(left, top))
    expected = SCENE.astype("float32")
    expected[:20, :20] = np.nan
    for paths in (tmp_path, sorted(tmp_path.iterdir(), reverse=True)):
        with open_scene(paths) as raster:
            assert (raster.layout.names, raster.georeference.transform) == (BANDS, UTM["transform"])
            for top, left, height, width in np.random.default_rng(0).integers([0, 0, 1, 1], [12, 20, 21, 29], (30, 4)):
                window = Window(top, left, height, width)
                np.testing.assert_array_equal(raster.read(window).to_array(), expected[window.slices])


def test_overlapping_scenes_with_different_extents_are_refused(tmp_path):
    paths = [write_layer(tmp_path / f"{offset}.tif", SCENE, BANDS, offset=(offset, 0)) for offset in (0, 5)]
    with pytest.raises(InputError, match="same extent"):
        open_scene(paths)


def test_dates_are_stacked_in_chronological_order(tmp_path):
    for name, pixels in (("S2B_20240101", SCENE), ("S2A_20240601", SCENE[::-1])):
        write_layer(tmp_path / "stacks" / f"{name}.tif", pixels, BANDS)
        for index, band in enumerate(BANDS):
            write_layer(tmp_path / "bands" / name / f"{band}.tif", pixels[..., index])
    for paths in (tmp_path / "stacks", tmp_path / "bands", sorted((tmp_path / "bands").iterdir(), reverse=True)):
        with open_scene(paths) as raster:
            assert raster.layout.names == tuple(f"{band}_t{date}" for date in (1, 2) for band in BANDS)
            np.testing.assert_array_equal(raster.read().values, np.dstack([SCENE, SCENE[::-1]]))
    (tmp_path / "bands" / "S2A_20240601" / "B03.tif").unlink()
    with pytest.raises(InputError, match="same band"):
        open_scene(tmp_path / "bands")


def test_one_band_file_beside_a_multiband_scene_is_omitted_with_notice(tmp_path):
    scene = write_layer(tmp_path / "scene.tif", SCENE)
    write_layer(tmp_path / "truth.tif", SCENE[..., 0])
    with pytest.warns(Notice, match=r"truth\.tif"):
        assert resolve_scene(tmp_path, ReadOptions()).path == str(scene)


def test_disk_cache_notices_a_changed_band_file(tmp_path, monkeypatch):
    monkeypatch.setenv("SATCLF_MEMORY_MB", "0")
    points = pd.DataFrame({"x": [500_040], "y": [4_999_960], "label": ["a"]})
    write_layer(tmp_path / "B02.tif", SCENE[..., 0])
    for index in (1, 2):
        write_layer(tmp_path / "B03.tif", SCENE[..., index])
        chips = data.load(points, images=tmp_path, crs=UTM["crs"], size=8)
        np.testing.assert_array_equal(chips.pixels()[0], SCENE[:8, :8, [0, index]])


def test_vrt_bands_keep_their_own_dtype_and_nodata(tmp_path):
    first, second = SCENE[..., 0].copy(), SCENE[..., 1] / np.float32(8)
    first[0], second[1] = 0, -9
    sources = [write_layer(tmp_path / "B04.tif", first), write_layer(tmp_path / "B08.tif", second)]
    inner = write_vrt(tmp_path / "B08.vrt", [("Float32", "B08.tif", "")])
    bands = [
        ("UInt16", "B04.tif", "<NoDataValue>0</NoDataValue>"),
        ("Float32", "B08.vrt", "<NoDataValue>-9</NoDataValue>"),
    ]
    with open_scene(path := write_vrt(tmp_path / "a.vrt", bands)) as raster:
        assert (raster.layout.names, raster.georeference.transform) == (("B04", "B08"), UTM["transform"])
        expected = np.dstack([np.where(first == 0, np.nan, first), np.where(second == -9, np.nan, second)])
        np.testing.assert_array_equal(raster.read().to_array(), expected)
        assert {file.path for file in list_files(raster.source)} == set(map(str, [path, inner, *sources]))


@pytest.mark.parametrize(
    ("source", "elements", "message"),
    [
        ("file:///missing.tif", "", "not a local file"),
        ("/vsimem/a.tif", "", "not a local file"),
        ("renamed.tif", "", "not a TIFF"),
        ("a.vrt", "", "refers to itself"),
        ("band.tif", "<PixelFunctionType>inv</PixelFunctionType>", "PixelFunctionType"),
    ],
)
def test_vrt_reads_only_local_rasters(tmp_path, source, elements, message):
    write_layer(tmp_path / "band.tif", SCENE[..., 0])
    write_vrt(tmp_path / "renamed.tif", [("UInt16", "band.tif", "")])
    with pytest.raises(InputError, match=message):
        open_scene(write_vrt(tmp_path / "a.vrt", [("UInt16", source, elements)]))


def test_tiff_pages_are_bands_unless_they_may_be_rows(tmp_path):
    pixels = make_noise((32, 32, 6), "uint16")
    tifffile.imwrite(tmp_path / "pages.tif", pixels.transpose(2, 0, 1), photometric="minisblack")
    for path in (tmp_path / "pages.tif", shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path, "pages.tif")):
        np.testing.assert_array_equal(data.load(path, bands=[5, 1]).pixels()[0], pixels[..., [5, 1]])
    tifffile.imwrite(tmp_path / "rows.tif", pixels, photometric="minisblack")
    with pytest.raises(InputError, match="may be rows"):
        data.load(tmp_path / "rows.tif")


def test_vrt_written_by_gdal_equals_its_source(tmp_path):
    source = write_layer(tmp_path / "a.tif", SCENE, BANDS, nodata=int(SCENE[0, 0, 0]))
    with rasterio.open(source, "r+") as dataset:
        dataset.scales, dataset.offsets = [1e-4] * 3, [-0.1] * 3
        dataset.write_mask(SCENE[..., 1] > 9000)
        dataset.stats()
    rasterio.shutil.copy(source, tmp_path / "a.vrt", driver="VRT")
    archive = shutil.make_archive(str(tmp_path.with_name("vrt")), "zip", tmp_path)
    for path in (tmp_path / "a.vrt", f"{archive}/a.vrt"):
        with open_scene(source) as expected, open_scene(path) as raster:
            for attribute in ("layout", "units", "georeference"):
                assert getattr(raster, attribute) == getattr(expected, attribute)
            np.testing.assert_array_equal(raster.read().to_array(), expected.read().to_array())


@pytest.mark.filterwarnings("ignore::satclf.Notice")
def test_model_trained_on_tiled_dates_maps_them(tmp_path):
    layout = np.array([[1, 2, 2, 1], [2, 1, 1, 2]], "uint8").repeat(2, axis=0).repeat(2, axis=1)
    class_map = np.kron(layout, np.ones((16, 16), "uint8"))
    for date, weight in (("20240101", 0), ("20240601", 9000)):  # Only the second date separates the classes.
        pixels = make_noise((64, 128, 3), "uint16") // 30 + np.uint16(weight) * class_map[..., None]
        for left in (0, 64):
            path = tmp_path / "export" / f"s2_{date}-0000000000-{left:010}.tif"
            write_layer(path, pixels[:, left : left + 64], BANDS, offset=(left, 0))
    chips = data.load(write_layer(tmp_path / "labels.tif", class_map), images=tmp_path / "export", size=16)
    model = satclf.train.fit("ship", chips, chips, epochs=10, verbose=False).model
    with rasterio.open(
        satclf.scene.classify(model, tmp_path / "export", tmp_path / "map.tif", verbose=False)
    ) as result:
        values = result.read(1)
    np.testing.assert_array_equal(values - values.min(), layout - 1)
