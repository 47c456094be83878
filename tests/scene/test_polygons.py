"""A map as GeoPackage and GeoJSON polygons."""

import json

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio.features
import shapely
from helpers import UTM, write_raster
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine, from_origin

from satclf.scene import polygons
from satclf.scene.legend import Legend
from satclf.tasks import Task

LEGEND = Legend.create(Task(("7", "3")))


def make_class_map():
    """Return nested squares around the centre, with noise at the top and a nodata corner."""
    cells = np.full((40, 40), 7, "uint8")
    cells[10:30, 10:30], cells[15:25, 15:25], cells[-3:, -3:] = 3, 7, 255
    cells[:6] = np.random.default_rng(0).choice([3, 7], (6, 40))
    return cells


@pytest.mark.parametrize(
    ("crs", "transform"),
    [
        ("EPSG:32633", from_origin(440_000, 6_700_000, 3000, 3000)),
        ("EPSG:32633", Affine(3000, 0, 440_000, 0, 3000, 6_700_000)),
        ("EPSG:32633", from_origin(440_000, 6_700_000, 0.05, 0.05)),
        ("EPSG:32760", from_origin(800_000, 8_150_000, 1000, 1000)),  # Across the antimeridian.
        ("EPSG:4326", from_origin(178, -15, 0.1, 0.1)),
        ("EPSG:4326", from_origin(200, 20, 0.1, 0.1)),
        ("EPSG:4326", from_origin(-180, 80, 9, 4)),
        ("EPSG:3031", from_origin(-41_000, 41_000, 2000, 2000)),  # Around the south pole.
        ("EPSG:3413", from_origin(-40_000, 40_000, 2000, 2000)),
    ],
)
def test_geojson_follows_rfc_7946(tmp_path, crs, transform):
    cells = make_class_map()
    map_path = write_raster(tmp_path / "a.tif", cells[..., None], crs=crs, transform=transform, nodata=255)
    polygons.write_polygons(map_path, tmp_path / "a.geojson", LEGEND)
    features = json.loads((tmp_path / "a.geojson").read_text())["features"]
    # Points 2% of a cell from its corners are misclassified if an edge is displaced.
    rows, columns = np.indices(cells.shape).reshape(2, -1, 1) + np.array([[[0.02, 0.98, 0.5]], [[0.98, 0.02, 0.5]]])
    longitudes, latitudes = pyproj.Transformer.from_crs(crs, 4326, always_xy=True).transform(
        *transform @ (columns, rows)
    )
    actual = np.full(rows.shape, 255)
    for feature in features:
        geometry = shapely.geometry.shape(feature["geometry"])
        assert geometry.is_valid
        assert (abs(shapely.get_coordinates(geometry)) <= [180, 90]).all()
        for part in shapely.get_parts(geometry):
            assert part.exterior.is_ccw and not any(ring.is_ccw for ring in part.interiors)
        assert feature["properties"]["label"] == str(feature["properties"]["class"])
        actual[shapely.intersects_xy(geometry, (longitudes + 180) % 360 - 180, latitudes)] = feature["properties"][
            "class"
        ]
    np.testing.assert_array_equal(actual, cells.reshape(-1, 1).repeat(3, axis=1))


def test_long_geojson_edge_is_within_centimetres(tmp_path):
    transform = from_origin(400_000, 6_700_000, 640, 640)
    map_path = write_raster(tmp_path / "a.tif", np.full((172, 172, 1), 7, "uint8"), crs=UTM["crs"], transform=transform)
    polygons.write_polygons(map_path, tmp_path / "a.geojson", LEGEND)
    (ring,) = np.array(json.loads((tmp_path / "a.geojson").read_text())["features"][0]["geometry"]["coordinates"])
    midpoints = pyproj.Transformer.from_crs(4326, UTM["crs"], always_xy=True).transform(*(ring[1:] + ring[:-1]).T / 2)
    outline = shapely.box(*transform @ (0, 0), *transform @ (172, 172)).exterior
    assert shapely.distance(outline, shapely.points(*midpoints)).max() < 0.03


@pytest.mark.parametrize("georeferencing", [UTM, {}])
@pytest.mark.parametrize("is_empty", [False, True])
def test_geopackage_rasterises_to_the_map(tmp_path, monkeypatch, georeferencing, is_empty):
    monkeypatch.setattr(polygons, "BATCH_SIZE", 7)
    cells = np.full((4, 4), 255, "uint8") if is_empty else make_class_map()
    map_path = write_raster(tmp_path / "a.tif", cells[..., None], nodata=255, **georeferencing)
    polygons.write_polygons(map_path, tmp_path / "a.gpkg", LEGEND)
    metadata, _, wkb, (labels, values) = pyogrio.raw.read(tmp_path / "a.gpkg")
    assert (metadata["crs"], list(metadata["fields"])) == (georeferencing.get("crs"), ["label", "class"])
    assert (list(labels), len(wkb) == 0) == (list(map(str, values)), is_empty)
    shapes = zip(shapely.from_wkb(wkb), values, strict=True)
    transform = georeferencing.get("transform", Affine.identity())
    np.testing.assert_array_equal(rasterio.features.rasterize(shapes, cells.shape, 255, transform=transform), cells)


def test_geopackage_of_map_with_control_points_is_in_wgs84(tmp_path):
    def locate(row, column):
        return UTM["transform"] @ (column + 0.01 * (row - 20) ** 2, row)

    cells, steps = make_class_map(), range(0, 41, 10)
    gcps = [GroundControlPoint(row, column, *locate(row, column)) for row in steps for column in steps]
    map_path = write_raster(tmp_path / "a.tif", cells[..., None], nodata=255, crs=UTM["crs"], gcps=gcps)
    polygons.write_polygons(map_path, tmp_path / "a.gpkg", LEGEND)
    metadata, _, wkb, (_, values) = pyogrio.raw.read(tmp_path / "a.gpkg")
    transformer = pyproj.Transformer.from_crs(UTM["crs"], metadata["crs"], always_xy=True)
    centres, actual = transformer.transform(*locate(*np.indices(cells.shape) + 0.5)), np.full(cells.shape, 255)
    for geometry, value in zip(shapely.from_wkb(wkb), values, strict=True):
        actual[shapely.contains_xy(geometry, *centres)] = value
    assert metadata["crs"] == "EPSG:4326"
    np.testing.assert_array_equal(actual, cells)
