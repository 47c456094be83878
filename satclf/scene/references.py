"""Reference points and polygons, and the mapped classes under them."""

import os
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
import rasterio.features
import shapely
from rasterio.transform import Affine

from satclf.data.readers import georeferenced, vector
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.tables import ColumnNames
from satclf.data.readers.vector_formats import Features
from satclf.raster import Directory, ReadOptions, Window
from satclf.scene.class_rasters import ClassBlock, ClassRaster
from satclf.utils import InputError, PathLike


class Reference(NamedTuple):
    """The features of a reference source, with the label of each, or None where it is empty."""

    name: str
    features: Features
    labels: np.ndarray

    @property
    def paths(self) -> list[str]:
        return [os.path.abspath(file.path) for file in self.features.files]


def read_reference(
    source: PathLike | pd.DataFrame,
    map_path: PathLike,
    label_column: str | None,
    layer: str | None,
    crs: str | None,
    encoding: str,
) -> Reference:
    columns = ColumnNames(label=label_column)
    request = LoadRequest(
        source,
        map_path,
        None,
        ReadOptions(),
        columns,
        labelled=True,
        skip_bad=False,
        encoding=encoding,
        sheet=None,
        crs=crs,
        layer=layer,
    )
    name = "The table" if isinstance(source, pd.DataFrame) else os.fspath(source)
    location = source if isinstance(source, pd.DataFrame) else request.location
    if isinstance(location, Directory):
        location = georeferenced.find_vector_file(location, request)
    if location is None or (features := georeferenced.read_vector_source(location, request)) is None:
        raise InputError(
            f"{name} has no points or polygons. Pass a vector file, such as .gpkg, .shp or .geojson, "
            "or a table with the columns longitude, latitude and label."
        )
    if not len(features.geometries):
        raise InputError(f"{name} has no features.")
    labels = vector.read_properties(features.properties, name, request)["label"]
    if labels.isna().all():
        raise InputError(f"Every label of {name} is empty. Fill in each point's true class, and save the file.")
    return Reference(name, features._replace(crs=crs or features.crs), labels.to_numpy(object, na_value=None))


def overlay_reference(reference: Reference, raster: ClassRaster) -> tuple[pd.DataFrame, dict[str, int]]:
    """Return a row for each sampling unit and mapped class under it, and the counts of skipped units by cause.

    The columns are `unit`, `label`, `is_polygon`, `map_class` and `weight`. A point's weight is 1, and a polygon's
    is its area in that class, in pixels of the mean size.
    """
    shapes, feature_indices = vector.list_points_and_polygons(reference.features.geometries)
    unusable_count = len(reference.labels) - len(np.unique(feature_indices))
    is_labelled = pd.notna(labels := reference.labels[feature_indices])
    shapes, labels = _project_reference(shapes[is_labelled], reference, raster), labels[is_labelled]
    height, width = raster.raster.size
    is_inside = shapely.intersects(shapes, shapely.box(0, 0, width, height))
    is_polygon = shapely.get_dimensions(shapes) == 2
    shapes[~is_inside] = None
    units, map_classes, weights = _measure_overlaps(shapes, raster)
    skip_counts = {
        "without a label": int((~is_labelled).sum()),
        "outside the map": int((~is_inside).sum()),
        "on nodata": int(is_inside.sum()) - len(np.unique(units)),
        "neither a point nor a polygon": unusable_count,
    }
    columns = {"unit": units, "label": labels[units], "is_polygon": is_polygon[units], "map_class": map_classes}
    return pd.DataFrame({**columns, "weight": weights}), skip_counts


def _project_reference(shapes: np.ndarray, reference: Reference, raster: ClassRaster) -> np.ndarray:
    """Return the shapes in (column, row) pixel coordinates."""
    crs, georeference = reference.features.crs, raster.georeference
    if not len(shapes):
        return shapes
    if crs is None and not raster.has_km2:
        return np.asarray(shapely.transform(shapes, lambda coordinates: georeference.to_pixels(*coordinates.T)))
    if not georeference.crs:
        raise InputError(
            f"{raster} has no coordinate system, so {reference.name} cannot be projected onto it. "
            "Georeference the map, or pass a table with the map's own coordinates in the columns x and y."
        )
    source_crs = vector.parse_crs(crs, reference.name, vector.describe_crs_option(raster.raster))
    return vector.project_shapes(shapes, source_crs, raster.raster, reference.name)


def _measure_overlaps(shapes: np.ndarray, raster: ClassRaster) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the shape index, the class index and the weight of each overlap. Only blocks with shapes are read."""
    tree, weights = shapely.STRtree(shapes), defaultdict[tuple[int, int], float](float)
    mean_pixel_area = raster.areas.sum() / raster.pixel_counts.sum()
    is_polygon, centre_classes = shapely.get_dimensions(shapes) == 2, np.full(len(shapes), -1)
    centres, shape_indices = shapely.get_coordinates(shapely.point_on_surface(shapes), return_index=True)
    centre_pixels = np.full((len(shapes), 2), -1)
    centre_pixels[shape_indices] = np.floor(centres[:, ::-1])
    for window in raster.windows:
        indices = tree.query(
            shapely.box(window.left, window.top, window.left + window.width, window.top + window.height)
        )
        if not len(indices):
            continue
        block, pixels = raster.read_block(window), centre_pixels[indices] - window[:2]
        is_in_block = ((pixels >= 0) & (pixels < window[2:])).all(axis=1)
        centre_classes[indices[is_in_block]] = block.classes[*pixels[is_in_block].T]
        for index in indices[is_polygon[indices]].tolist():
            areas = _measure_polygon(shapes[index], block, window)
            for class_index in np.flatnonzero(areas).tolist():
                weights[index, class_index] += areas[class_index] / mean_pixel_area
    # A polygon that contains no pixel centre counts as a point.
    centre_classes[[index for index, _ in weights]] = -1
    weights.update({(int(index), int(centre_classes[index])): 1 for index in np.flatnonzero(centre_classes >= 0)})
    units, classes = np.array(list(weights), int).reshape(-1, 2).T
    return units, classes, np.array(list(weights.values()), float)


def _measure_polygon(polygon: shapely.Polygon, block: ClassBlock, window: Window) -> np.ndarray:
    """Return the area, by class index, of the block's pixels whose centres are in `polygon`."""
    left, top, right, bottom = np.floor(polygon.bounds).astype(int).tolist()
    box = Window(top - window.top, left - window.left, bottom - top + 1, right - left + 1).clip(block.classes.shape)
    if not box.height or not box.width:
        return np.zeros(0)
    transform = Affine.translation(window.left + box.left, window.top + box.top)
    classes = block.classes[box.slices]
    mask = rasterio.features.geometry_mask([polygon], classes.shape, transform, invert=True) & (classes >= 0)
    return np.bincount(classes[mask], block.areas[box.slices][mask])
