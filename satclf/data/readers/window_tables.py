"""Tables whose rows are windows of a scene, as `satclf suggest` writes them."""

import os
from contextlib import suppress

import numpy as np
import pandas as pd

from satclf.data.readers import tables, tags
from satclf.data.readers.coordinate_tables import TABLE_SUFFIXES, list_header_keys
from satclf.data.readers.label_tables import GROUP_HEADERS
from satclf.data.readers.request import LoadRequest
from satclf.data.records import Records, normalise_integer
from satclf.data.windows import create_window_records
from satclf.raster import Directory, File, Location, Raster, resolve_path
from satclf.raster.scene_files import resolve_scene
from satclf.utils import InputError, emit_notice, format_list

WINDOW_HEADERS = ("window_left", "window_top", "window_width", "window_height")
FILE_SEPARATOR = "|"  # Between the files of a scene that has several.
MIN_TOLERANCE_DEGREES = 0.01  # A spreadsheet may round coordinates to two decimals.


def has_column(source: File | pd.DataFrame, header: str, encoding: str) -> bool:
    """Return whether `source` is a table with this column. Only its start is read."""
    is_table = isinstance(source, pd.DataFrame) or str(source).lower().endswith(TABLE_SUFFIXES)
    return is_table and tables.normalise_header(header) in list_header_keys(source, encoding)


def read_window_table(request: LoadRequest) -> Records | None:
    """Return the records of `request.source`, or None if it is not a table of windows."""
    source = request.source if isinstance(request.source, pd.DataFrame) else request.location
    if not isinstance(source, File | pd.DataFrame) or not has_column(source, WINDOW_HEADERS[0], request.encoding):
        return None
    name, columns = str(source) if isinstance(source, File) else "The table", request.columns
    cells = tables.read_cells(source, name, columns.file, request.encoding, request.sheet)
    references = cells.pop(str(tables.find_column(cells, columns.file, tables.FILE_HEADERS, name)))
    tables.reject_cells(references[references == ""], name, "Give the scene's path.")
    directories = [str(source.get_parent()) if isinstance(source, File) else "."]
    directories += tables.pop_base_directories(cells, name)
    scene_by_reference = {
        reference: _find_scene(reference, directories, request, name, references.nunique())
        for reference in references.unique()
    }
    boxes, scenes = _pop_boxes(cells, name), [scene_by_reference[reference] for reference in references]
    coordinates = [tables.find_column(cells, None, [axis], name) for axis in ("longitude", "latitude")]
    for reference, scene in scene_by_reference.items():
        mask = (references == reference).to_numpy()
        _check_windows(scene, boxes[mask], cells.loc[mask, coordinates if all(coordinates) else []], name)
    records = create_window_records(scenes, boxes)
    cells, table = cells.drop(columns=list(filter(None, coordinates))), records.table
    if header := tables.find_column(cells, columns.group, GROUP_HEADERS, name):
        table["group"] = pd.Series([normalise_integer(cell) or None for cell in cells.pop(header)], dtype=object)
    if (splits := tables.pop_split_column(cells, name)) is not None:
        table["split"] = splits.reset_index(drop=True)
    if len(sizes := set(map(tuple, boxes[:, 2:] - boxes[:, :2]))) > 1 and request.size is None:
        emit_notice(f"The windows of {name} have {len(sizes)} sizes, and are resized to the most frequent.")
    if request.labelled:
        records = _assign_labels(records, cells.pop(tables.find_label_column(cells, columns.label, name)), request)
    for header in cells.columns.difference(["id", "label", "group", "split"], sort=False):
        records.table[header] = pd.Series([cell or None for cell in cells[header]], dtype=object)
    return records


def _assign_labels(records: Records, cells: pd.Series, request: LoadRequest) -> Records:
    # Names are typed freely on the page, so "forest" and "dense forest" are two classes.
    may_have_tags = cells.str.contains(r'[;|]|^\["').any()
    multilabel = False if request.multilabel is None and not may_have_tags else request.multilabel
    tags_by_cell = tags.parse_tags(cells.unique().tolist(), str(cells.name), "the table of windows", multilabel)
    rows = [tags_by_cell[cell] for cell in cells]
    if multilabel or any(row is not None and len(row) != 1 for row in rows):
        return tags.assign_tags(records, rows)
    records.table["label"] = pd.Series([row[0] if row else None for row in rows], dtype=object)
    return records


def _find_scene(reference: str, directories: list[str], request: LoadRequest, name: str, scene_count: int) -> Location:
    """Search `images` if it is given, and otherwise `directories`: by the relative path, and then by the file name."""
    paths = reference.replace("\\", "/").split(FILE_SEPARATOR)
    if request.images is not None:
        directories = [str(request.images_location)] if isinstance(request.images_location, Directory) else []
    for directory in directories:
        for candidates in (paths, list(map(os.path.basename, paths))):
            candidates = [os.path.normpath(os.path.join(os.path.realpath(directory), path)) for path in candidates]
            with suppress(FileNotFoundError):
                list(map(resolve_path, candidates))
                return resolve_scene(candidates, request.options)
    if request.images is not None and scene_count == 1:
        return resolve_scene(request.images, request.options)
    raise InputError(
        f"{name} has windows of {format_list(paths)}, which is missing. "
        "Put the scene beside the table, or pass it or its directory as images= (--images)."
    )


def _pop_boxes(cells: pd.DataFrame, name: str) -> np.ndarray:
    columns = []
    for header, minimum in zip(WINDOW_HEADERS, (-(2**31), -(2**31), 1, 1), strict=True):
        text = cells.pop(str(tables.find_column(cells, header, (), name)))
        numbers = tables.parse_numbers(text)
        is_valid = numbers.between(minimum, 2**31) & (numbers == numbers.round())
        tables.reject_cells(text[~is_valid], name, "Use a whole number of pixels, and a size above 0.")
        columns.append(numbers.to_numpy(int))
    left, top, width, height = columns
    return np.column_stack([left, top, left + width, top + height])


def _check_windows(scene: Location, boxes: np.ndarray, coordinates: pd.DataFrame, name: str) -> None:
    """Refuse a scene other than the one that was labelled, whose windows would show other ground."""
    with Raster(scene) as raster:
        (height, width), georeference = raster.size, raster.georeference
    x, y = (boxes[:, :2] + boxes[:, 2:]).T / 2
    remedy = "Pass the scene that was labelled as images= (--images)"
    if len(rows := coordinates.index[(x < 0) | (y < 0) | (x > width) | (y > height)]):
        raise InputError(f"Row {format_list(rows)} of {name} is outside {scene} ({width:,}×{height:,}). {remedy}.")
    if coordinates.shape[1] and georeference.is_on_earth:
        centres, corners = georeference.to_lonlat(y, x).T, georeference.to_lonlat(boxes[:, 1], boxes[:, 0]).T
        errors = abs((coordinates.apply(tables.parse_numbers).to_numpy(float) - centres + 180) % 360 - 180)
        if len(
            rows := coordinates.index[(errors > np.maximum(abs(corners - centres), MIN_TOLERANCE_DEGREES)).any(axis=1)]
        ):
            raise InputError(
                f"The longitude and latitude in row {format_list(rows)} of {name} are not those of its window of "
                f"{scene}. {remedy}, or delete those two columns."
            )
