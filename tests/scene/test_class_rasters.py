import numpy as np
import pyproj
import pytest
import rasterio
import rasterio.shutil
from assessment_helpers import EQUAL_AREA, PIXEL_KM2, write_map
from helpers import make_noise, write_raster
from rasterio.transform import from_origin

from satclf import InputError
from satclf.scene.class_names import match_labels
from satclf.scene.class_rasters import open_class_raster

VALUES = np.array([[1, 1, 1], [2, 2, 0]], "uint8")
EARTH_KM2 = 510_065_622


def count_pixels(path, nodata=None):
    with open_class_raster(path, nodata) as raster:
        return list(zip(raster.classes, raster.pixel_counts.tolist(), strict=True))


@pytest.mark.parametrize(
    ("dataset_tags", "band_tags", "expected"),
    [
        ({}, {}, [("0", 1), ("1", 3), ("2", 2)]),
        ({"classes": "free text"}, {1: "a", 7: "absent"}, [("0", 1), ("a", 3), ("2", 2), ("absent", 0)]),
        ({}, {0: "a", 1: "b", 2: "a"}, [("a", 3), ("b", 3)]),
        ({"classes": '["c", "b", "a"]'}, {}, [("c", 1), ("b", 3), ("a", 2)]),
        ({"classes": '["1", "2", "5"]'}, {}, [("1", 1), ("2", 3), ("5", 2)]),
        ({"classes": '["0", "1", "10", "2"]'}, {}, [("0", 1), ("1", 3), ("10", 0), ("2", 2)]),
    ],
)
def test_class_names_come_from_tags_or_values(tmp_path, dataset_tags, band_tags, expected):
    with rasterio.open(path := write_map(tmp_path / "map.tif", VALUES, band_tags), "r+") as dataset:
        dataset.update_tags(**dataset_tags)
        dataset.write_colormap(1, {0: (9, 9, 9), 1: (0, 99, 0), 2: (0, 0, 99)})
    assert count_pixels(path) == expected


def test_category_names_of_auxiliary_file_and_vrt(tmp_path):
    path = write_map(tmp_path / "map.tif", VALUES, nodata=0)
    categories = "".join(f"<Category>{name}</Category>" for name in ("No data", "forest", "", "", "snow"))
    (tmp_path / "map.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1"><CategoryNames>{categories}</CategoryNames></PAMRasterBand></PAMDataset>'
    )
    rasterio.shutil.copy(path, tmp_path / "map.vrt", driver="VRT")
    assert count_pixels(path) == count_pixels(tmp_path / "map.vrt") == [("forest", 3), ("2", 2), ("snow", 0)]


def test_every_form_of_nodata_is_excluded(tmp_path):
    expected = [("1", 3), ("2", 2)]
    assert count_pixels(write_map(tmp_path / "plain.tif", VALUES), nodata=0) == expected
    assert count_pixels(write_map(tmp_path / "float.tif", np.where(VALUES, VALUES, np.nan))) == expected
    pixels = np.dstack([VALUES, VALUES.clip(0, 1) * 255])
    assert count_pixels(write_raster(tmp_path / "alpha.tif", pixels, alpha="yes", **EQUAL_AREA)) == expected
    with rasterio.open(path := write_map(tmp_path / "mask.tif", VALUES, nodata=2), "r+") as dataset:
        dataset.write_mask(VALUES > 0)
    assert count_pixels(path) == [("1", 3)]


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:4326", from_origin(10, 70, 0.01, 0.01)),
        ("EPSG:4326", from_origin(179, -20, 0.1, 0.1)),
        ("EPSG:3857", from_origin(0, 10_000_000, 5000, 5000)),
        ("EPSG:32633", from_origin(200_000, 5_000_000, 10, 10)),
        ("EPSG:2264", from_origin(2_000_000, 700_000, 100, 100) @ rasterio.Affine.rotation(30)),
    ],
)
def test_areas_equal_geodesic_polygon_areas(tmp_path, crs, transform):
    values = np.repeat(np.arange(2, dtype="uint8"), 100 * 120).reshape(200, 120)
    expected, steps = [], np.linspace(0, 1, 500)
    for top in (0, 100):
        columns = 120 * np.concatenate([steps, steps * 0 + 1, 1 - steps, steps * 0])
        rows = top + 100 * np.concatenate([steps * 0, steps, steps * 0 + 1, 1 - steps])
        ring = pyproj.Transformer.from_crs(crs, "EPSG:4326", always_xy=True).transform(*transform @ (columns, rows))
        expected.append(abs(pyproj.Geod(ellps="WGS84").polygon_area_perimeter(*ring)[0]) / 1e6)
    with open_class_raster(write_map(tmp_path / "map.tif", values, crs=crs, transform=transform)) as raster:
        assert raster.areas == pytest.approx(expected, rel=5e-5)


@pytest.mark.parametrize(
    ("crs", "transform", "tolerance"),
    [("EPSG:4326", from_origin(-180, 90, 0.5, 0.5), 1e-5), ("ESRI:54009", from_origin(-1.8e7, 9e6, 5e4, 5e4), 0.01)],
)
def test_world_map_has_the_area_of_the_earth(tmp_path, crs, transform, tolerance):
    path = write_map(tmp_path / "map.tif", np.ones((360, 720), "uint8"), crs=crs, transform=transform)
    with open_class_raster(path) as raster:
        assert raster.areas == pytest.approx([EARTH_KM2], rel=tolerance)


def test_negative_and_large_values(tmp_path):
    with open_class_raster(write_map(tmp_path / "map.tif", np.array([[2**30, -3]], "int32"))) as raster:
        assert (raster.classes, raster.areas) == (["-3", str(2**30)], pytest.approx([PIXEL_KM2] * 2))


@pytest.mark.parametrize(
    ("pixels", "message"),
    [
        (make_noise() % 2, "3 bands, as an image or a map of tags"),
        (np.full((2, 2, 1), 0.5), "classes are integers"),
        (make_noise((64, 64, 1), "uint16"), "more than 1,000 distinct values"),
        (np.full((2, 2, 1), np.nan), "no valid pixel"),
    ],
)
def test_other_rasters_are_refused(tmp_path, pixels, message):
    with pytest.raises(InputError, match=message):
        count_pixels(write_raster(tmp_path / "map.tif", pixels, **EQUAL_AREA))


def test_damaged_files_are_refused(tmp_path):
    path = write_map(tmp_path / "map.tif", np.ones((300, 300), "uint8"))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"map\.tif cannot be read"):
        count_pixels(path)
    path.write_text("text")
    with pytest.raises(InputError, match="not a TIFF"):
        count_pixels(path)


def test_labels_match_names_before_values():
    matches = match_labels([" Open  Water", "2", "02", "Snow", "snow"], {1: "open water", 2: "forest"}, "a.csv")
    assert list(matches.values()) == ["open water", "forest", "forest", "Snow", "Snow"]
    names = {0: "1", 1: "2", 2: "5"}
    assert match_labels(["1", "2", "5"], names, "a.csv") == {"1": "1", "2": "2", "5": "5"}
    with pytest.raises(InputError, match="ambiguous"):
        match_labels(["0", "1", "2"], names, "a.csv")
    with pytest.raises(InputError, match=r"No label of a\.csv \(forest\)"):
        match_labels(["forest"], names, "a.csv")
