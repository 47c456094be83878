import numpy as np
import pytest
import rasterio.warp
from helpers import UTM, make_noise, write_image, write_json, write_raster

from satclf import InputError, Notice, data

SCENE = make_noise((96, 128, 4), "uint16")


def project_pixel(column, row, crs):
    x, y = UTM["transform"] @ (column, row)
    return [axis[0] for axis in rasterio.warp.transform(UTM["crs"], crs, [x], [y])]


def make_ring(left, top, right, bottom, crs="EPSG:4326"):
    corners = [(left, top), (right, top), (right, bottom), (left, bottom), (left, top)]
    return [project_pixel(*corner, crs) for corner in corners]


@pytest.fixture
def load_geojson(tmp_path):
    def write_and_load(geometries, header=None, **options):
        features = [
            {
                "properties": {"fid": 1, "Class": label},
                "geometry": geometry_type and {"type": geometry_type, "coordinates": coordinates},
            }
            for label, geometry_type, coordinates in geometries
        ]
        path = write_json(tmp_path / "labels.geojson", {"features": features, **(header or {})})
        options.setdefault("images", write_raster(tmp_path / "scene.tif", SCENE, **UTM))
        return data.load(path, size=16, **options)

    return write_and_load


@pytest.mark.parametrize(
    ("crs", "name"),
    [
        ("EPSG:4326", None),
        ("EPSG:4326", "urn:ogc:def:crs:OGC:1.3:CRS84"),
        ("EPSG:3857", "urn:ogc:def:crs:EPSG::3857"),
        ("EPSG:3035", "http://www.opengis.net/def/crs/EPSG/0/3035"),
    ],
)
def test_points_and_polygons_are_reprojected(load_geojson, crs, name):
    header = name and {"crs": {"type": "name", "properties": {"name": name}}}
    geometries = [("well", "Point", project_pixel(40, 24, crs)), (3, "Polygon", [make_ring(64, 32, 96, 48, crs)])]
    chips = load_geojson(geometries, header)
    assert chips.table["label"].tolist() == ["well", "3", "3"]
    assert chips.table["group"].tolist() == ["feature 0", "feature 1", "feature 1"]
    np.testing.assert_array_equal(chips.pixels(), [SCENE[16:32, 32:48], SCENE[32:48, 64:80], SCENE[32:48, 80:96]])
    np.testing.assert_allclose(chips.coordinates()[0], project_pixel(40, 24, "EPSG:4326"))


def test_polygon_hole_yields_no_chip_and_small_polygon_yields_one(load_geojson):
    polygon_with_hole = ("a", "Polygon", [make_ring(0, 0, 48, 48), make_ring(16, 16, 32, 32)])
    small_polygon = ("b", "Polygon", [make_ring(70, 70, 74, 74)])
    chips = load_geojson([polygon_with_hole, small_polygon])
    assert chips.labels.tolist() == [0] * 8 + [1]
    np.testing.assert_array_equal(chips.pixels()[-1], SCENE[64:80, 64:80])


def test_unusable_features_are_counted(load_geojson):
    geometries = [("a", "Point", project_pixel(8, 8, "EPSG:4326")), ("a", "Point", [14, 40]), ("a", None, None)]
    with pytest.warns(Notice, match="1 outside the raster; 1 neither a point nor a polygon"):
        assert len(load_geojson(geometries)) == 1


def test_heights_and_measures_are_ignored(load_geojson):
    ring = make_ring(64, 32, 80, 48)
    ring[1] += [120, 7]
    np.testing.assert_array_equal(load_geojson([("a", "Polygon", [ring])]).pixels(), [SCENE[32:48, 64:80]])


def test_projected_coordinates_require_crs_option(load_geojson):
    point = [("a", "Point", project_pixel(40, 24, UTM["crs"]))]
    with pytest.raises(InputError, match="crs="):
        load_geojson(point)
    np.testing.assert_array_equal(load_geojson(point, crs=UTM["crs"]).pixels()[0], SCENE[16:32, 32:48])


def test_georeferenced_raster_is_required(load_geojson, tmp_path):
    point = [("a", "Point", [15, 45])]
    with pytest.raises(InputError, match="images="):
        load_geojson(point, images=None)
    with pytest.raises(InputError, match="no coordinate system"):
        load_geojson(point, images=write_image(tmp_path / "a.png"))


def test_overlapping_point_chips_are_assigned_to_same_split(load_geojson):
    centres = [(10 + 20 * cluster + offset, 40) for cluster in range(6) for offset in range(3)]
    chips = load_geojson([("ab"[x // 60 % 2], "Point", project_pixel(x, y, "EPSG:4326")) for x, y in centres])
    for split in chips.split():
        assert set(np.bincount(split.table["group"].str[8:].astype(int) // 3)) <= {0, 3}
