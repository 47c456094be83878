"""Labels that are located on a scene or a mask, and chips that consist of several files."""

import os
from dataclasses import replace

import pandas as pd

from satclf.data.readers import vector_formats
from satclf.data.readers.chip_directories import read_band_directories, read_masked_images
from satclf.data.readers.coordinate_tables import TABLE_SUFFIXES, read_coordinate_table
from satclf.data.readers.label_rasters import LabelRasterReader
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.vector import read_features
from satclf.data.readers.vector_formats import VECTOR_SUFFIXES, Features, get_suffix
from satclf.data.records import Records
from satclf.raster import Directory, File, Location, list_files
from satclf.raster.scene_files import RASTER_SUFFIXES, read_layout, resolve_scene, select_grid
from satclf.utils import InputError, emit_notice, format_list


def read_georeferenced_labels(request: LoadRequest) -> Records | None:
    """Return the records of `request.source`, or None if it has another format."""
    source = request.source if isinstance(request.source, pd.DataFrame) else request.location
    if isinstance(source, Directory):
        if not (file := find_vector_file(source, request)):
            records = read_masked_images(source, request) if request.labelled else None
            return records or read_band_directories(source, request)
        source = file
    if source is None:
        return None
    if isinstance(source, File) and request.images is not None and get_suffix(source) in (*RASTER_SUFFIXES, ".vrt"):
        source = source._replace(path=os.path.abspath(source.path))
        reader = LabelRasterReader(request)
        reader.add(source, _resolve_images(request, source))
        if not reader.chip_count and not request.size and not request.per_pixel:
            emit_notice(f"No class of {source} covers most of a chip, so each chip is labelled by its centre pixel.")
            return read_georeferenced_labels(replace(request, per_pixel=True))
        records, files = reader.create_records(source), list_files(source)
    elif features := read_vector_source(source, request):
        name = str(source) if isinstance(source, File) else "The table"
        if request.images is None:
            raise InputError(f"{name} contains points or polygons. Pass their scene as images= (--images).")
        records, files = read_features(features, name, _resolve_images(request), request), list(features.files)
    else:
        return None
    records.label_paths = [os.path.abspath(file.path) for file in files]
    return records


def find_vector_file(directory: Directory, request: LoadRequest) -> File | None:
    """Return the vector file of a directory or archive that is not one of chips, such as a zipped Shapefile."""
    if directory.image_names and request.images is None:
        return None
    names = [name for name in directory.names if name.lower().endswith(VECTOR_SUFFIXES)]
    names = [name for name in names if os.path.splitext(os.path.basename(name))[0] == request.layer] or names
    if len(names) > 1 and request.images is not None:
        raise InputError(f"{directory} has {format_list(names, 20)}. Select one by its path, or with layer= (--layer).")
    return directory.get_file(names[0]) if len(names) == 1 else None


def read_vector_source(source: File | pd.DataFrame, request: LoadRequest) -> Features | None:
    if isinstance(source, pd.DataFrame) or (suffix := get_suffix(source)) in TABLE_SUFFIXES:
        return read_coordinate_table(source, request)
    if suffix in vector_formats.GEOJSON_SUFFIXES:
        return vector_formats.read_geojson(source)
    if suffix in vector_formats.PARQUET_SUFFIXES:
        return vector_formats.read_geoparquet(source)
    return vector_formats.read_with_gdal(source, request.layer, request.encoding) if suffix in VECTOR_SUFFIXES else None


def _resolve_images(request: LoadRequest, *excluded_files: File) -> Location:
    """Return the scene, on the grid of the finest selected band."""
    options = request.options
    scene = resolve_scene(request.images, options, excluded_files=excluded_files)
    return select_grid(scene, read_layout(scene, options).select(options.bands, options.band_names, scene)[0])
