"""The reader of labelled points and polygons over a georeferenced scene."""

import re
from typing import Any

import numpy as np
import pandas as pd
import pyproj
import shapely

from satclf.data.readers import tables, tags
from satclf.data.readers.cells import normalise_header
from satclf.data.readers.chip_placement import DEFAULT_SIZE, find_valid_chips, place_chips
from satclf.data.readers.pixel_placement import place_pixels, surround_pixels
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.vector_formats import Features
from satclf.data.records import Records, normalise_integer, report_skipped
from satclf.data.sources import PixelSource, PointSource
from satclf.raster import Location, Raster, is_valid_value
from satclf.raster.georeferencing import get_transformer
from satclf.spec import PIXEL_CROP_SIZE
from satclf.utils import InputError, format_list

GIS_HEADERS = ("id", "fid", "gid", "objectid", "systemindex", "shapearea", "shapeleng", "shapelength")
LAND_COVER_HEADERS = ("landcover", "landuse", "lulc", "lc", "cover", "crop", "croptype", "classvalue", "classcode")


def read_features(features: Features, name: str, scene: Location, request: LoadRequest) -> Records:
    """List a chip around each point and a grid of chips in each polygon, at the scene's resolution."""
    if not len(features.geometries):
        raise InputError(f"{name} has no features.")
    columns = read_properties(features.properties, name, request)
    shapes, feature_indices = list_points_and_polygons(features.geometries)
    with Raster(scene, request.options) as raster:
        if not raster.georeference.crs:
            raise InputError(
                f"{scene} has no coordinate system, so {name} cannot be projected onto it. Pass a GeoTIFF."
            )
        crs = parse_crs(request.crs or features.crs, name, describe_crs_option(raster))
        shapes = project_shapes(shapes, crs, raster, name)
        if request.per_pixel:
            shape_labels = columns.get("label", columns["group"][:0]).reindex(feature_indices).to_numpy()
            shape_indices, boxes = place_pixels(shapes, shape_labels, raster.size, name)
            is_valid, boxes = find_valid_chips(raster, boxes), surround_pixels(boxes, request.size or PIXEL_CROP_SIZE)
        else:
            shape_indices, boxes = place_chips(shapes, request.size or DEFAULT_SIZE, raster.size, name)
            is_valid = find_valid_chips(raster, boxes)
        extent = shapely.box(0, 0, *raster.size[::-1])
    usable_count, indices = len(np.unique(feature_indices)), feature_indices[shape_indices]
    skip_counts = {
        "outside the raster": usable_count
        - len(np.unique(feature_indices[shapely.intersects(extent, shapes)] if request.per_pixel else indices)),
        "neither a point nor a polygon": len(features.geometries) - usable_count,
    }
    report_skipped(skip_counts, "feature", name)
    report_skipped({"with no valid pixel": int((~is_valid).sum())}, "chip", name)
    if not is_valid.any():
        raise InputError(
            f"No point or polygon of {name} intersects the valid pixels of {scene}. "
            f"Are its coordinates in {crs.name}, with x or longitude first? If not, pass crs= (--crs)."
        )
    indices, boxes = indices[is_valid], boxes[is_valid]
    table = columns.iloc[indices].reset_index(drop=True)
    ids = [f"feature {index}#{x},{y}" for index, (x, y) in zip(indices.tolist(), boxes[:, :2].tolist(), strict=True)]
    records = Records(
        table.assign(id=ids), (PixelSource if request.per_pixel else PointSource)([scene] * len(table), boxes)
    )
    labels = table["label"].fillna("").tolist() if request.labelled else []
    if labels and (request.multilabel or any(re.fullmatch(r'\[".*"\]', label) for label in set(labels))):
        tags_by_label = tags.parse_tags(set(labels), "label", name, request.multilabel)
        return tags.assign_tags(records, [tags_by_label[label] for label in labels])
    return records


def read_properties(properties: pd.DataFrame, name: str, request: LoadRequest) -> pd.DataFrame:
    """Return the `group` of each feature, and its `label` and `split` if it has them."""
    cells = properties.astype(object).rename(columns=str).map(tables.format_cell).astype(object)
    table = pd.DataFrame({"group": [f"feature {index}" for index in range(len(cells))]}, cells.index, dtype=object)
    label_column = request.columns.label
    if group_column := tables.find_column(cells, request.columns.group, ("group",), name):
        table["group"] = cells[group_column].where(cells[group_column] != "", table["group"])
    if (splits := tables.pop_split_column(cells, name)) is not None:
        table["split"] = splits
    if request.labelled:
        if not label_column and not tables.list_label_headers(cells):
            label_column = tables.find_column(cells, None, LAND_COVER_HEADERS, name)
            # An `id` with repeated values can be a class code.
            headers = [
                key
                for key in cells
                if normalise_header(key) not in GIS_HEADERS or (key.lower() == "id" and not cells[key].is_unique)
            ]
            cells = cells[[key for key in headers if key != group_column] or list(cells)]
        labels = cells[tables.find_label_column(cells, label_column, name)]
        table["label"] = labels.map(lambda label: normalise_integer(label) or None)
    return table


def list_points_and_polygons(geometries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the members of multi-geometries and collections, and the index of each one's feature."""
    indices = np.arange(len(geometries))
    while (shapely.get_type_id(geometries) >= shapely.GeometryType.MULTIPOINT).any():
        geometries, parent_indices = shapely.get_parts(geometries, return_index=True)
        indices = indices[parent_indices]
    is_usable = np.isin(shapely.get_dimensions(geometries), (0, 2)) & ~shapely.is_empty(geometries)
    return shapely.force_2d(geometries[is_usable]), indices[is_usable]


def parse_crs(crs: Any, name: str, remedy: str) -> pyproj.CRS:
    try:
        return pyproj.CRS.from_user_input(crs)  # Unlike GDAL, it does not download a URL.
    except pyproj.exceptions.CRSError as error:
        cause = "no coordinate system" if crs is None else f"the unknown CRS {crs!r}"
        raise InputError(f"{name} declares {cause}. {remedy}") from error


def describe_crs_option(raster: Raster) -> str:
    return f"Pass its CRS as crs= (--crs); the raster's is {raster.georeference.crs}."


def project_shapes(shapes: np.ndarray, crs: pyproj.CRS, raster: Raster, name: str) -> np.ndarray:
    """Return the shapes in (column, row) pixel coordinates, with None for those that cannot be projected."""
    georeference, (height, width) = raster.georeference, raster.size
    coordinates, indices = shapely.get_coordinates(shapes, return_index=True)
    (x, y), is_usable = coordinates.T, np.ones(len(shapes), bool)
    if crs.is_geographic and len(invalid_points := coordinates[(abs(x) > 360) | (abs(y) > 90)]):
        raise InputError(
            f"{name} has the point {format_list(map(tuple, invalid_points[:20].tolist()), 3)}, which is not a "
            f"longitude and a latitude. {describe_crs_option(raster)}"
        )
    if crs.is_geographic and crs.prime_meridian and not crs.prime_meridian.longitude and georeference.is_on_earth:
        # A shape on the far side of the Earth can project across the whole raster.
        longitudes = georeference.to_lonlat(*np.meshgrid(np.linspace(0, height, 5), np.linspace(0, width, 5)))[0]
        if np.isfinite(longitudes).all():
            centre = longitudes[len(longitudes) // 2]
            radius = 1.5 * abs((longitudes - centre + 180) % 360 - 180).max() + 5
            west, east = _get_ranges(_wrap_longitudes(x, indices, centre), indices)
            is_usable = (east >= centre - radius) & (west <= centre + radius)
    if not crs.equals(raster_crs := georeference.crs.to_wkt(), ignore_axis_order=True):
        if not (transformer := get_transformer(crs.to_wkt(), raster_crs)):
            raise InputError(f"{name} is in {crs.name}, which cannot be projected onto {raster}. Pass crs= (--crs).")
        x, y = np.array(transformer.transform(x.tolist(), y.tolist())).reshape(2, -1)
    is_finite = is_valid_value(x) & is_valid_value(y)
    is_usable[indices[~is_finite]] = False
    x, y = np.where(is_finite, [x, y], 0)
    if georeference.crs.is_geographic:
        x = _wrap_longitudes(x, indices, (georeference.transform @ (width / 2, height / 2))[0])
    pixels = georeference.to_pixels(x, y)
    shapes = shapely.set_coordinates(shapes.copy(), pixels)
    shapes[~is_usable] = None
    return shapes


def _wrap_longitudes(longitudes: np.ndarray, shape_indices: np.ndarray, centre: float) -> np.ndarray:
    """Shift longitudes by multiples of 360 to be near `centre`, without tearing a shape apart."""
    wrapped = longitudes - 360 * np.round((longitudes - centre) / 360)
    (west, east), (wrapped_west, wrapped_east) = (
        _get_ranges(values, shape_indices) for values in (longitudes, wrapped)
    )
    crosses_antimeridian = (wrapped_east - wrapped_west < east - west - 1e-9) & (east - west < 360)
    shifts = 360 * np.round(((west + east) / 2 - centre) / 360)
    return np.asarray(np.where(crosses_antimeridian[shape_indices], wrapped, longitudes - shifts[shape_indices]))


def _get_ranges(values: np.ndarray, shape_indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and the maximum of each shape's consecutive values."""
    starts = np.flatnonzero(np.diff(shape_indices, prepend=-1))
    return np.minimum.reduceat(values, starts), np.maximum.reduceat(values, starts)
