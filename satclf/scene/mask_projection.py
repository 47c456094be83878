"""Polygons of any extent and coordinate system, projected onto a map's grid."""

from typing import Any

import numpy as np
import pyproj
import shapely

from satclf.raster import Georeference, Size
from satclf.raster.georeferencing import get_transformer
from satclf.utils import InputError

SEGMENT_COUNT = 1024  # Across the polygons' extent, so that an edge follows its curve in the map's projection.
PADDING = 0.1  # Around the map, as a fraction of its size.


def project_polygons(
    polygons: np.ndarray, crs: pyproj.CRS, shape: Size, georeference: Georeference, name: object
) -> np.ndarray:
    """Return valid polygons in (column, row) coordinates. Parts that are far from the map may be left out."""
    map_crs, source_crs = georeference.crs.to_wkt(), crs.to_wkt()
    if crs.is_geographic and (abs(shapely.total_bounds(polygons)) > [361, 91, 361, 91]).any():
        raise InputError(
            f"The coordinates of {name} are not longitudes and latitudes, but it is in {crs.name}. "
            "Assign its coordinate system in a GIS, and save it as a GeoPackage."
        )
    is_same_crs = crs.equals(map_crs, ignore_axis_order=True)
    transformer = (
        pyproj.Transformer.from_pipeline("+proj=noop") if is_same_crs else get_transformer(source_crs, map_crs)
    )
    if not transformer:
        raise InputError(f"{name} is in {crs.name}, which cannot be projected onto the scene. Use the scene's CRS.")
    polygons = _repair_polygons(polygons)
    if bounds := _find_map_bounds(transformer, crs.is_geographic, shape, georeference):
        # A projection is not valid far from its centre, and a map's longitudes may pass ±180°.
        offsets = (-360, 0, 360) if crs.is_geographic else (0,)
        copies = [shapely.transform(polygons, lambda points, x=x: np.add(points, (x, 0))) for x in offsets]
        polygons = _repair_polygons(shapely.intersection(np.concatenate(copies), shapely.box(*bounds)))
    if not len(polygons):
        return polygons
    if not is_same_crs or georeference.gcps:
        west, south, east, north = shapely.total_bounds(polygons)
        polygons = shapely.segmentize(polygons, max(east - west, north - south) / SEGMENT_COUNT)
    source_points, indices = shapely.get_coordinates(polygons, return_index=True)
    x, y = _transform_points(transformer, *source_points.T)
    is_finite = np.isfinite(x) & np.isfinite(y)
    x, y = np.where(is_finite, [x, y], 0)
    if georeference.crs.is_geographic:
        centre = (georeference.transform @ (shape[1] / 2, shape[0] / 2))[0]
        x = _wrap_longitudes(x, source_points[:, 0] if crs.is_geographic else centre)
    polygons = shapely.set_coordinates(polygons, georeference.to_pixels(x, y))
    return _repair_polygons(np.delete(polygons, indices[~is_finite]))


def _find_map_bounds(
    transformer: Any, is_geographic: bool, shape: Size, georeference: Georeference
) -> tuple[float, ...] | None:
    """Return a box around the map in the transformer's source CRS, or None if that CRS cannot represent all of it."""
    rows, columns = (axis.ravel() for axis in np.meshgrid(*(np.linspace(0, length, 33) for length in shape)))
    map_x, map_y = georeference.transform @ (columns, rows)
    x, y = _transform_points(transformer, map_x, map_y, direction="INVERSE")
    if not np.isfinite([x, y]).all() or not np.allclose(
        _transform_points(transformer, x, y)[1], map_y, 1e-4, np.ptp(map_y) / 100
    ):
        return None
    if is_geographic:
        x = _wrap_longitudes(x, map_x if georeference.crs.is_geographic else x[len(x) // 2])
    x_padding, y_padding = PADDING * np.ptp(x), PADDING * np.ptp(y)
    return x.min() - x_padding, y.min() - y_padding, x.max() + x_padding, y.max() + y_padding


def _transform_points(transformer: Any, x: np.ndarray, y: np.ndarray, direction: str = "FORWARD") -> np.ndarray:
    return np.array(transformer.transform(x, y, direction=direction))


def _wrap_longitudes(longitudes: np.ndarray, references: Any) -> np.ndarray:
    return np.asarray(longitudes - 360 * np.round((longitudes - references) / 360))


def _repair_polygons(geometries: np.ndarray) -> np.ndarray:
    """Return the polygons within `geometries`, made valid."""
    parts = shapely.get_parts(
        shapely.get_parts(shapely.make_valid(geometries, method="structure", keep_collapsed=False))
    )
    return np.asarray(parts[(shapely.get_dimensions(parts) == 2) & ~shapely.is_empty(parts)])
