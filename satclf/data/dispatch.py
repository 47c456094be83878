"""Selecting the reader of a source whose labels are attached to images."""

import os
import posixpath
from collections.abc import Sequence

import numpy as np
import pandas as pd

from satclf.data.arrays import create_array_records
from satclf.data.readers import coco, image_directory, layouts, shipsnet, tfds, voc, yolo
from satclf.data.readers.cells import WORKBOOK_SUFFIXES
from satclf.data.readers.label_tables import read_label_tables
from satclf.data.readers.request import LoadRequest
from satclf.data.records import Records
from satclf.raster.filesystem import Directory, File, is_image_name, resolve_path
from satclf.utils import InputError, format_list

JSON_SUFFIXES = (".json", ".geojson")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)


def read_records(
    request: LoadRequest, multilabel: bool | None, classes: Sequence[str | int] | None, splits: Sequence[str] | None
) -> Records:
    source, location = request.source, request.location
    if isinstance(source, pd.DataFrame):
        return _read_tables([source], request, multilabel)
    if isinstance(source, list | np.ndarray):
        return _read_items(source, request, multilabel)
    if isinstance(source, str) and source.startswith("tfds:"):
        return tfds.read_tfds(source.removeprefix("tfds:"), request.images, splits, request.columns)
    if location is None:
        raise InputError(f"source must be a path, a list of paths, an array or a DataFrame; got source={source!r}.")
    if isinstance(location, Directory):
        names = [name for name in location.names if name.lower().endswith(JSON_SUFFIXES + TABLE_SUFFIXES)]
        if location.image_names or len(names) != 1:
            return _read_directory(location, request)
        location = location.get_file(names[0])  # A download with one data file and no images.
    name, parent = str(location), location.get_parent()
    if is_table(name):
        return _read_tables([location], request, multilabel)
    if name.lower().endswith(JSON_SUFFIXES):
        if shipsnet.is_shipsnet_json(content := location.read()):
            records = shipsnet.read_shipsnet_json(content, name)
        else:
            records = coco.read_json_annotations(content, name, _resolve_images(request) or parent, classes)
        records.label_paths = layouts.list_paths([location])
        return records
    if name.lower().endswith(yolo.YAML_SUFFIXES):
        return yolo.read_yolo_file(location, _resolve_images(request))
    if name.lower().endswith(".xml"):
        layouts.reject_known_format(location.read(), name)
        return voc.read_voc(parent, [os.path.basename(name)], _resolve_images(request) or parent)
    if is_image_name(name):
        return image_directory.read_paths([source])
    raise InputError(
        f"{source} has an unsupported format. Pass a directory, a zip, a JPEG, PNG or TIFF image, a CSV, TSV or "
        "xlsx table, a vector file, a COCO or Pascal VOC file, or a YOLO data.yaml."
    )


def is_table(item: object) -> bool:
    return isinstance(item, pd.DataFrame) or str(item).lower().endswith((*TABLE_SUFFIXES, ".txt"))


def _resolve_images(request: LoadRequest) -> Directory | None:
    if isinstance(images := None if request.images is None else resolve_path(request.images), File):
        raise InputError(f"images must be a directory or a zip of images, but {request.images} is a file.")
    return images


def _read_items(items: list | np.ndarray, request: LoadRequest, multilabel: bool | None) -> Records:
    if not all(isinstance(item, str | os.PathLike | pd.DataFrame) for item in items):
        return create_array_records(items)
    if not any(map(is_table, items)):
        return image_directory.read_paths(items)
    sources = [item if isinstance(item, pd.DataFrame) else resolve_path(item) for item in items]
    if others := [source for source in sources if isinstance(source, Directory) or not is_table(source)]:
        raise InputError(f"A list must have only tables or only images, but it has tables and {format_list(others)}.")
    return _read_tables([source for source in sources if not isinstance(source, Directory)], request, multilabel)


def _read_tables(sources: Sequence[File | pd.DataFrame], request: LoadRequest, multilabel: bool | None) -> Records:
    images = _resolve_images(request)
    parents = [images or (source.get_parent() if isinstance(source, File) else Directory(".")) for source in sources]
    directories = {str(parent): parent for parent in parents}  # Tables in one directory share its listing.
    pairs = [(source, directories[str(parent)]) for source, parent in zip(sources, parents, strict=True)]
    return read_label_tables(pairs, request, multilabel)


def _read_directory(directory: Directory, request: LoadRequest) -> Records:
    if request.labelled:
        if shipsnet.is_shipsnet_directory(directory):
            return shipsnet.read_shipsnet_directory(directory)
        if names := voc.find_dota_files(directory):
            return voc.read_dota(directory, names, _resolve_images(request) or directory)
        if records := yolo.read_yolo_directory(directory):
            return records
        if (names := voc.find_voc_files(directory)) and not _are_stray_files(names, directory):
            return voc.read_voc(directory, names, _resolve_images(request) or directory)
    return image_directory.read_directory(directory, request.labelled)


def _are_stray_files(names: Sequence[str], directory: Directory) -> bool:
    """Return whether `names` annotate only a few of the images in several class directories."""
    parents = set(map(posixpath.dirname, directory.image_names))
    are_siblings = parents.issuperset(map(posixpath.dirname, names))
    return len(parents) > 1 and are_siblings and 2 * len(names) < len(directory.image_names)
