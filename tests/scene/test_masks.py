"""An area of interest on a map's grid."""

import shutil

import numpy as np
import pyogrio.raw
import pyproj
import pytest
import rasterio
import shapely
from helpers import UTM, write_json, write_raster
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine, from_origin

from satclf import InputError
from satclf.raster import Georeference, Window
from satclf.scene.grid import partition_grid
from satclf.scene.masks import open_mask

SHAPE = (60, 80)
TRANSFORM = from_origin(440_000, 6_700_000, 1500, 1500)


def write_vector(path, geometries, crs, **options):
    pyogrio.raw.write(path, shapely.to_wkb(geometries), [], [], geometry_type="Unknown", crs=crs, **options)
    return path


def read_mask(path, crs=UTM["crs"], transform=TRANSFORM, gcps=()):
    cells = np.zeros(SHAPE, bool)
    with open_mask(path, SHAPE, Georeference(crs and rasterio.CRS.from_string(crs), transform, gcps)) as mask:
        for window in partition_grid(SHAPE, (1, 1), (1, 1), 200, 200):
            cells[window.slices] = mask.read(window)
    rows, columns = np.nonzero(cells)
    assert mask.extent == Window(rows.min(), columns.min(), np.ptp(rows) + 1, np.ptp(columns) + 1)
    return cells


def get_centres(mask_crs, crs=UTM["crs"], transform=TRANSFORM):
    rows, columns = np.indices(SHAPE) + 0.5
    x, y = pyproj.Transformer.from_crs(crs, mask_crs, always_xy=True).transform(*transform @ (columns, rows))
    return (x + 180) % 360 - 180 if mask_crs == "EPSG:4326" else x, y


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson", ".fgb", ".shp", ".zip", ".kml", ".csv"])
def test_every_vector_format_gives_the_cells_with_centres_inside(tmp_path, suffix):
    polygon = shapely.box(14.1, 59.8, 15.7, 60.3).difference(shapely.Point(15, 60).buffer(0.1))
    geometries, path = [polygon, shapely.box(15.5, 59.7, 15.9, 59.9)], tmp_path / f"a{suffix}"
    if suffix == ".csv":
        path.write_text("name,wkt\n" + "".join(f'a,"{geometry.wkt}"\n' for geometry in geometries))
    elif suffix == ".zip":
        (tmp_path / "a").mkdir()
        write_vector(tmp_path / "a/a.shp", geometries, "EPSG:4326")
        shutil.make_archive(tmp_path / "a", "zip", tmp_path / "a")
    else:
        write_vector(path, geometries, "EPSG:4326", driver="KML" if suffix == ".kml" else None)
    expected = shapely.contains_xy(shapely.union_all(geometries), *get_centres("EPSG:4326"))
    np.testing.assert_array_equal(read_mask(path), expected)


@pytest.mark.parametrize(
    ("crs", "transform", "mask_crs", "geometry"),
    [
        (UTM["crs"], TRANSFORM, "EPSG:4326", shapely.box(-180, -90, 180, 60)),
        (UTM["crs"], TRANSFORM @ Affine.rotation(30), UTM["crs"], shapely.Point(470_000, 6_650_000).buffer(30_000)),
        (UTM["crs"], TRANSFORM, "EPSG:3857", shapely.box(-2e7, 0, 1.7e6, 8.4e6)),
        (
            "EPSG:32760",
            from_origin(780_000, 8_150_000, 1000, 1000),
            "EPSG:4326",
            shapely.box(179.8, -17, 180, -16) | shapely.box(-180, -17.1, -179.8, -16),
        ),
        ("EPSG:4326", from_origin(0, 60, 4.5, 2), "EPSG:4326", shapely.box(-50, -20, 30, 40)),
        ("EPSG:4326", from_origin(-180, 60, 4.5, 2), UTM["crs"], shapely.box(0, 1e6, 1e6, 5e6)),
        ("EPSG:4326", from_origin(178, -15, 0.05, 0.05), "EPSG:32760", shapely.box(7e5, 8.1e6, 9e5, 8.2e6)),
        ("EPSG:3031", from_origin(-80_000, 60_000, 2000, 2000), "EPSG:4326", shapely.box(-180, -90, 180, -89.6)),
    ],
)
def test_mask_of_any_crs_and_extent_is_projected(tmp_path, crs, transform, mask_crs, geometry):
    expected = shapely.contains_xy(geometry, *get_centres(mask_crs, crs, transform))
    assert 0 < expected.mean() < 1
    path = write_vector(tmp_path / "a.gpkg", [geometry], mask_crs)
    np.testing.assert_array_equal(read_mask(path, crs, transform), expected)


def test_mask_follows_control_points(tmp_path):
    def locate(row, column):
        return TRANSFORM @ (column + 0.004 * (row - 30) ** 2, row)

    gcps = tuple(
        GroundControlPoint(row, column, *locate(row, column)) for row in range(0, 61, 20) for column in (0, 30, 50, 80)
    )
    box = shapely.box(460_100, 6_620_100, 500_100, 6_690_100)
    cells = read_mask(write_vector(tmp_path / "a.gpkg", [box], UTM["crs"]), gcps=gcps)
    assert (cells != shapely.contains_xy(box, *locate(*np.indices(SHAPE) + 0.5))).sum() <= 2


def test_self_intersecting_polygon_is_repaired(tmp_path):
    bow_tie = shapely.Polygon([(14.2, 59.8), (15.8, 60.3), (15.8, 59.8), (14.2, 60.3)])
    cells = read_mask(write_vector(tmp_path / "a.gpkg", [bow_tie, shapely.Point(15, 60), None], "EPSG:4326"))
    np.testing.assert_array_equal(cells, shapely.contains_xy(shapely.make_valid(bow_tie), *get_centres("EPSG:4326")))


def test_raster_mask_excludes_zero_nodata_and_uncovered_cells(tmp_path):
    values = np.random.default_rng(0).choice(np.array([0, 1, -7, 99], "int16"), (25, 40))
    georeferencing = {"crs": UTM["crs"], "transform": TRANSFORM @ Affine.scale(2)}
    path = write_raster(tmp_path / "a.tif", values[..., None], nodata=99, **georeferencing)
    expected = np.pad(np.isin(values, [1, -7]).repeat(2, 0).repeat(2, 1), [(0, 10), (0, 0)])
    np.testing.assert_array_equal(read_mask(path), expected)


def test_invalid_masks_are_rejected(tmp_path):
    box = shapely.box(14, 59, 16, 61)
    layers_path = write_vector(tmp_path / "layers.gpkg", [box], "EPSG:4326", layer="a")
    write_vector(layers_path, [box], "EPSG:4326", layer="b")
    write_vector(tmp_path / "no_crs.shp", [box], "EPSG:4326").with_suffix(".prj").unlink()
    metres = {"type": "Feature", "geometry": shapely.box(4e5, 6e6, 6e5, 7e6).__geo_interface__}
    (tmp_path / "a.txt").write_text("text")
    for path, message in (
        (write_vector(tmp_path / "far.gpkg", [shapely.box(-170, 0, -160, 70)], "EPSG:4326"), "centre of no cell"),
        (write_vector(tmp_path / "point.gpkg", [box.centroid], "EPSG:4326"), "no polygons"),
        (layers_path, r"layers \[a, b\]. Save the mask as a GeoPackage with one layer"),
        (tmp_path / "no_crs.shp", "no coordinate system"),
        (write_json(tmp_path / "metres.geojson", metres), "not longitudes"),
        (write_raster(tmp_path / "rgb.tif", np.ones((4, 4, 3), "uint8"), **UTM), "one band"),
        (tmp_path / "a.txt", "not a vector file"),
    ):
        with pytest.raises(InputError, match=message):
            read_mask(path)
    with pytest.raises(InputError, match="scene has no coordinate system"):
        read_mask(layers_path, crs=None)
