"""A map as polygons: a GeoPackage in its coordinate system, or GeoJSON that follows RFC 7946."""

import itertools
import json
import math
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import rasterio
import rasterio.features
import shapely
import shapely.affinity

from satclf.raster import WGS84, Georeference, Size
from satclf.scene.legend import Legend
from satclf.scene.writers import write_features

BATCH_SIZE = 20_000
MAX_EDGE_METRES = 500  # In UTM below 60°, such an edge is within 1 cm of the straight line in longitude and latitude.
MAX_CELL_SEGMENTS, MIN_GCP_SEGMENTS = 16, 64  # Along a cell's edge, and across a map with control points.


class PolygonBatch(NamedTuple):
    geometries: np.ndarray
    labels: np.ndarray
    values: np.ndarray  # The map's value, or the index of a tag.


def write_polygons(map_path: Path, path: Path, legend: Legend) -> None:
    """Write each 4-connected region of a class or tag, with the properties `label` and `class`."""
    with rasterio.open(map_path, driver="GTiff") as dataset:
        georeference, is_geopackage = Georeference.from_dataset(dataset), path.suffix.lower() == ".gpkg"
        in_lonlat = not is_geopackage or bool(georeference.gcps and georeference.is_on_earth)
        project = _project_to_lonlat if in_lonlat else _project_to_crs
        batches = (
            batch._replace(geometries=shapely.orient_polygons(project(batch.geometries, georeference, dataset.shape)))
            for batch in _iter_batches(dataset, legend)
        )
        if is_geopackage:
            crs = WGS84 if in_lonlat else georeference.crs and georeference.crs.to_wkt()
            _write_geopackage(path, batches, crs or None, "MultiPolygon" if in_lonlat else "Polygon")
        else:
            write_features(path, itertools.chain.from_iterable(map(_iter_geojson_features, batches)))


def _iter_batches(dataset: Any, legend: Legend) -> Iterator[PolygonBatch]:
    """Yield polygons in (column, row) coordinates."""
    is_multilabel, names = legend.task.is_multilabel, np.array(legend.task.classes, object)
    shapes = (
        (shape["coordinates"], band - 1 if is_multilabel else int(value))
        for band in dataset.indexes
        for shape, value in rasterio.features.shapes(rasterio.band(dataset, band), transform=dataset.transform)
        if value != legend.nodata and (value or not is_multilabel)
    )
    for batch in itertools.batched(shapes, BATCH_SIZE, strict=False):
        rings, values = [ring for polygon, _ in batch for ring in polygon], np.array([value for _, value in batch])
        x, y = np.array(list(itertools.chain.from_iterable(rings))).T
        offsets = np.cumsum([0, *map(len, rings)]), np.cumsum([0, *(len(polygon) for polygon, _ in batch)])
        corners = np.column_stack(~dataset.transform @ (x, y)).round()
        geometries = shapely.from_ragged_array(shapely.GeometryType.POLYGON, corners, offsets)
        yield PolygonBatch(geometries, names[values if is_multilabel else legend.find_indices(values)], values)


def _project_to_crs(polygons: np.ndarray, georeference: Georeference, _: Size) -> np.ndarray:
    return np.asarray(shapely.transform(polygons, lambda points: np.column_stack(georeference.transform @ points.T)))


def _project_to_lonlat(polygons: np.ndarray, georeference: Georeference, shape: Size) -> np.ndarray:
    """Return densified polygons with longitudes within ±180°."""
    cell_metres = float(np.nan_to_num(georeference.measure_pixels(*np.divide(shape, 2)).max(), nan=MAX_EDGE_METRES))
    max_length = min(MAX_EDGE_METRES / cell_metres, max(shape) / MIN_GCP_SEGMENTS if georeference.gcps else math.inf)
    polygons = shapely.segmentize(polygons, max(max_length, 1 / MAX_CELL_SEGMENTS))
    points, indices = shapely.get_coordinates(polygons, return_index=True)
    lonlat, digits = georeference.to_lonlat(*points.T[::-1]).T, 7 if cell_metres >= 1 else 9
    is_irregular = ~(abs(lonlat[:, 0]) <= 180)
    is_irregular[1:] |= (abs(np.diff(lonlat[:, 0])) > 180) & (indices[1:] == indices[:-1])
    irregular_indices = np.unique(indices[is_irregular])
    split_polygons = [_split_at_antimeridian(polygons[index], georeference, digits) for index in irregular_indices]
    polygons = shapely.set_coordinates(polygons, np.nan_to_num(lonlat).round(digits))
    polygons[irregular_indices] = split_polygons
    return np.asarray(polygons)


def _split_at_antimeridian(polygon: Any, georeference: Georeference, digits: int) -> Any:
    """Project a polygon from pixel coordinates, as parts that each lie within ±180°."""
    exterior, *holes = (_project_ring(ring, georeference) for ring in shapely.get_rings(polygon))
    difference = shapely.set_precision(
        shapely.difference(exterior, shapely.union_all(holes or [shapely.Polygon()])), 10**-digits
    )
    parts = [part for part in shapely.get_parts(difference) if isinstance(part, shapely.Polygon)]
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)


def _project_ring(ring: Any, georeference: Georeference) -> Any:
    """Return the area within a ring, without its vertices that are off the Earth."""
    points = georeference.to_lonlat(*shapely.get_coordinates(ring).T[::-1]).T
    if len(points := points[np.isfinite(points).all(axis=1)]) < 3:
        return shapely.Polygon()
    points = np.vstack([points, points[:1]])
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    if abs(points[-1, 0] - points[0, 0]) > 180:  # The ring encloses a pole.
        pole = math.copysign(90, points[:, 1].mean())
        points = np.vstack([points, [points[-1, 0], pole], [points[0, 0], pole]])
    area = shapely.make_valid(shapely.Polygon(points), method="structure", keep_collapsed=False)
    first_period, last_period = np.round(np.array([points[:, 0].min(), points[:, 0].max()]) / 360).astype(int)
    parts = [
        shapely.affinity.translate(area, -360 * period).intersection(shapely.box(-180, -90, 180, 90))
        for period in range(first_period, last_period + 1)
    ]
    parts = [part for part in shapely.get_parts(parts) if isinstance(part, shapely.Polygon)]
    # The grid joins the two ends of a ring around a pole, which differ by rounding.
    return shapely.union_all(parts or [shapely.Polygon()], grid_size=1e-10)


def _iter_geojson_features(batch: PolygonBatch) -> Iterator[tuple[dict[str, Any], dict[str, Any]]]:
    for geometry, label, value in zip(shapely.to_geojson(batch.geometries), *batch[1:], strict=True):
        yield json.loads(geometry), {"label": label, "class": int(value)}


def _write_geopackage(path: Path, batches: Iterable[PolygonBatch], crs: str | None, geometry_type: str) -> None:
    import pyogrio.raw  # It loads a GDAL of its own, which other outputs do not need.

    # Version 1.3 opens without a warning in GDAL before 3.7.
    options = {"driver": "GPKG", "layer": "classes", "crs": crs, "dataset_options": {"VERSION": "1.3"}}
    batches = iter(batches)
    first_batch = next(batches, PolygonBatch(np.empty(0, object), np.empty(0, object), np.empty(0, int)))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        for index, batch in enumerate(itertools.chain([first_batch], batches)):
            pyogrio.raw.write(
                path,
                shapely.to_wkb(batch.geometries),
                [batch.labels, batch.values],
                ["label", "class"],
                geometry_type=geometry_type,
                promote_to_multi=geometry_type == "MultiPolygon",
                append=index > 0,
                **options,
            )
