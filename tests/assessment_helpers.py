"""Class rasters and reference files for the tests of `sample_points` and `assess_map`."""

import numpy as np
import pandas as pd
import pyogrio.raw
import pyproj
import rasterio
import shapely
from helpers import write_raster
from rasterio.transform import from_origin

EQUAL_AREA = {"crs": "EPSG:3035", "transform": from_origin(4_300_000, 3_200_000, 30, 30)}
PIXEL_KM2 = 0.0009


def write_map(path, values, names=None, **options):
    """Write a class raster. `names` maps values to band tags."""
    write_raster(path, np.asarray(values)[..., None], **{**EQUAL_AREA, **options})
    if names:
        with rasterio.open(path, "r+") as dataset:
            dataset.update_tags(1, **{f"CLASS_{value}": name for value, name in names.items()})
    return path


def write_reference(path, pixel_shapes, labels, crs=EQUAL_AREA["crs"], layer=None, column="label"):
    """Write shapes that are given in (column, row) coordinates of `EQUAL_AREA`."""
    transformer = pyproj.Transformer.from_crs(EQUAL_AREA["crs"], crs, always_xy=True)

    def project_coordinates(coordinates):
        x, y = EQUAL_AREA["transform"] @ coordinates.T
        return np.column_stack(transformer.transform(x.tolist(), y.tolist()))

    geometries = shapely.to_wkb(shapely.transform(pixel_shapes, project_coordinates))
    fields = [np.array(labels, object if isinstance(labels[0], str) else None)]
    pyogrio.raw.write(path, geometries, fields, [column], layer=layer, geometry_type="Unknown", crs=crs)
    return path


def create_points(rows, columns):
    return shapely.points(np.add(columns, 0.5), np.add(rows, 0.5))


def read_points(path):
    """Return the fields, with x and y, and the CRS."""
    if path.suffix == ".csv":
        return pd.read_csv(path, keep_default_na=False).rename(columns={"longitude": "x", "latitude": "y"}), "EPSG:4326"
    metadata, _, geometries, fields = pyogrio.raw.read(path)
    x, y = shapely.get_coordinates(shapely.from_wkb(geometries)).T
    return pd.DataFrame(dict(zip(metadata["fields"], fields, strict=True))).assign(x=x, y=y), metadata["crs"]


def locate_points(map_path, x, y, crs="EPSG:4326"):
    """Return the rows and the columns of points."""
    with rasterio.open(map_path) as dataset:
        x, y = pyproj.Transformer.from_crs(crs, dataset.crs.to_wkt(), always_xy=True).transform(list(x), list(y))
        return tuple(map(np.array, rasterio.transform.rowcol(dataset.transform, x, y)))
