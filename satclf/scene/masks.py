"""An area of interest on a map's grid, from polygons or from a raster."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import rasterio.features
import rasterio.warp
import shapely
from rasterio.transform import Affine

from satclf.data.readers.georeferenced import find_vector_file, read_vector_source
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.tables import ColumnNames
from satclf.data.readers.vector import list_points_and_polygons, parse_crs
from satclf.data.readers.vector_formats import Features
from satclf.raster import Directory, File, Georeference, ReadOptions, Size, Window, resolve_path
from satclf.raster.decoders import detect_driver, open_dataset
from satclf.scene.grid import partition_grid
from satclf.scene.mask_projection import project_polygons
from satclf.utils import InputError, PathLike

SCAN_CELLS = 2**22


@dataclass(frozen=True)
class Mask:
    """The cells of a map whose centres are in an area of interest.

    Attributes:
        read: From a `Window` of the map's grid to a new boolean array of its shape, which is True inside the area.
            One thread at a time may call it.
        extent: The smallest window that contains those cells.
        paths: The files that were read.
    """

    read: Callable[[Window], np.ndarray]
    extent: Window
    paths: list[str]


@contextmanager
def open_mask(path: PathLike, shape: Size, georeference: Georeference) -> Iterator[Mask]:
    """Open the polygons of a vector file, or the valid non-zero pixels of a raster, for a map's grid."""
    if not georeference.crs:
        raise InputError(f"The scene has no coordinate system, so the mask {path} cannot be projected. Pass a GeoTIFF.")
    location = resolve_path(path)
    files: tuple[File, ...]
    with ExitStack() as resources:
        if isinstance(location, File) and (driver := detect_driver(location)):
            dataset = _open_raster(location, driver, georeference, resources)
            read, files = partial(_read_raster, dataset, location, georeference), (location,)
        else:
            features = _read_features(path, location)
            polygons = _get_polygons(features, path)
            crs = parse_crs(features.crs, f"The mask {path}", "Assign one in a GIS, and save it again.")
            polygons = project_polygons(polygons, crs, shape, georeference, path)
            read, files = partial(_rasterise_polygons, shapely.STRtree(polygons)), features.files
        if not (extent := _find_extent(read, shape)):
            raise InputError(
                f"The mask {path} contains the centre of no cell of the map. Check its coordinate system; "
                "if it is smaller than a cell, reduce stride= (--stride)."
            )
        yield Mask(read, extent, [file.path for file in files])


def _read_features(path: PathLike, location: File | Directory) -> Features:
    request = LoadRequest(
        source=path,
        images=[],  # Any value but None makes a table one of geometries, not of image files.
        size=None,
        options=ReadOptions(),
        columns=ColumnNames(),
        labelled=False,
        skip_bad=False,
        encoding="utf-8-sig",
        sheet=None,
        crs=None,
        layer=None,
    )
    try:
        file = find_vector_file(location, request) if isinstance(location, Directory) else location
        features = file and read_vector_source(file, request)
    except InputError as error:  # Its remedy may be an option of `load` that a map does not have.
        remedy = " Save the mask as a GeoPackage with one layer."
        raise InputError(re.sub(r"(?<=\.) [A-Z][^.]*\(--[\w-]+\)\.$", remedy, str(error))) from error
    if not features:
        raise InputError(f"The mask {path} is not a vector file or a GeoTIFF. Save it as a GeoPackage or as GeoJSON.")
    return features


def _get_polygons(features: Features, path: PathLike) -> np.ndarray:
    shapes = list_points_and_polygons(features.geometries)[0]
    polygons = shapes[shapely.get_dimensions(shapes) == 2]
    if not len(polygons):
        raise InputError(f"The mask {path} has no polygons. Buffer its points or lines first.")
    if not np.isfinite(shapely.get_coordinates(polygons)).all():
        raise InputError(f"The mask {path} has a coordinate that is not a finite number. Remove that polygon.")
    return np.asarray(polygons)


def _rasterise_polygons(tree: shapely.STRtree, window: Window) -> np.ndarray:
    top, left, height, width = window
    box = shapely.box(left, top, left + width, top + height)
    shapely.prepare(polygons := tree.geometries[tree.query(box)])
    if shapely.contains(polygons, box).any():
        return np.ones((height, width), bool)
    if not len(polygons := polygons[shapely.intersects(polygons, box)]):
        return np.zeros((height, width), bool)
    # GDAL's time is the product of the vertex count and the row count.
    clipped = shapely.clip_by_rect(polygons, left - 1, top - 1, left + width + 1, top + height + 1)
    cells = rasterio.features.rasterize(
        clipped, (height, width), transform=Affine.translation(left, top), dtype="uint8"
    )
    return np.asarray(cells.view(bool))


def _open_raster(file: File, driver: str, georeference: Georeference, resources: ExitStack) -> Any:
    try:
        dataset = open_dataset(file, driver, resources)
    except rasterio.errors.RasterioError as error:
        raise InputError(f"The mask {file} cannot be read ({error}).") from error
    if dataset.count != 1 or not dataset.crs:
        raise InputError(f"The raster mask {file} must have one band and a coordinate system. Pass such a GeoTIFF.")
    if georeference.gcps:
        raise InputError(f"The scene has control points, so the mask {file} cannot be a raster. Pass polygons.")
    return dataset


def _read_raster(dataset: Any, file: File, georeference: Georeference, window: Window) -> np.ndarray:
    values, transform = np.zeros(window[2:], "float32"), georeference.shift(*window[:2]).transform
    grid = {"dst_transform": transform, "dst_crs": georeference.crs, "dst_nodata": np.nan}
    try:
        rasterio.warp.reproject(rasterio.band(dataset, 1), values, tolerance=0.01, **grid)
    except (rasterio.errors.RasterioError, rasterio._err.CPLE_BaseError) as error:
        raise InputError(f"The mask {file} cannot be read ({error.__cause__ or error}).") from error
    return np.asarray(abs(values) > 0)


def _find_extent(read: Callable[[Window], np.ndarray], shape: Size) -> Window | None:
    has_row, has_column = np.zeros(shape[0], bool), np.zeros(shape[1], bool)
    for window in partition_grid(shape, (1, 1), (1, 1), SCAN_CELLS, SCAN_CELLS):
        cells = read(window)
        has_row[window.slices[0]] |= cells.any(axis=1)
        has_column[window.slices[1]] |= cells.any(axis=0)
    rows, columns = np.flatnonzero(has_row).tolist(), np.flatnonzero(has_column).tolist()
    return Window(rows[0], columns[0], rows[-1] - rows[0] + 1, columns[-1] - columns[0] + 1) if rows else None
