"""A list of directories and label files, as one data set."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import pandas as pd

from satclf.data.chips import Chips
from satclf.data.concatenation import concatenate_chips, merge_repeated_chips
from satclf.data.dispatch import JSON_SUFFIXES, is_table
from satclf.data.readers.corrections import PREVIOUS_LABEL_HEADER, apply_corrections
from satclf.data.readers.vector_formats import VECTOR_SUFFIXES
from satclf.data.readers.window_tables import WINDOW_HEADERS, has_column
from satclf.data.readers.yolo import YAML_SUFFIXES
from satclf.data.records import report_skipped
from satclf.raster import resolve_path
from satclf.raster.filesystem import is_image_name
from satclf.utils import InputError, format_list

DATA_SET_SUFFIXES = (*JSON_SUFFIXES, *VECTOR_SUFFIXES, *YAML_SUFFIXES, ".xml", ".zip")


def is_source_list(source: object, encoding: str) -> bool:
    """Return whether `source` is a list that no one reader takes, as they take lists of images or of file tables."""
    if not isinstance(source, list) or not all(isinstance(item, str | os.PathLike | pd.DataFrame) for item in source):
        return False
    return any(not _is_file_table(item, encoding) if is_table(item) else _is_data_set(item) for item in source)


def load_source_list(items: list[Any], load_source: Callable[[Any], Chips], encoding: str) -> Chips:
    """Load and concatenate `items`, and then apply those that are tables of corrections."""
    if images := [item for item in items if not is_table(item) and not _is_data_set(item)]:
        list(map(resolve_path, images))  # A missing path has its own message.
        raise InputError(f"The list has data sets, and also the images {format_list(images)}. Pass their directory.")
    corrections = [item for item in items if _has_column(item, PREVIOUS_LABEL_HEADER, encoding)]
    if not (sources := [item for item in items if not any(item is table for table in corrections)]):
        raise InputError("A table of corrections must follow the sources that it corrects. Add them to the list.")
    names = _name_sources(sources)
    if len(indices := [index for index, item in enumerate(sources) if _is_file_table(item, encoding)]) > 1:
        sources[indices[0]] = [sources[index] for index in indices]  # Their names may give the split.
        for index in reversed(indices[1:]):
            del sources[index], names[index]
    parts = list(map(load_source, sources))
    chips = parts[0]
    if len(parts) > 1:
        chips = concatenate_chips(parts if chips.is_per_pixel else merge_repeated_chips(parts, names), names)
        report_skipped({"repeated": sum(map(len, parts)) - len(chips)}, "chip", format_list(names))
    for item in corrections:
        chips = apply_corrections(chips, _resolve_table(item), encoding)
        chips.records.label_paths = [*chips.records.label_paths, *([] if isinstance(item, pd.DataFrame) else [item])]
    return chips


def _is_data_set(item: Any) -> bool:
    name = os.fspath(item)
    if is_image_name(name):
        return False
    return (
        name.startswith("tfds:")
        or name.lower().endswith(DATA_SET_SUFFIXES)
        or ".zip/" in name
        or (os.path.isdir(os.path.expanduser(name)))
    )


def _is_file_table(item: Any, encoding: str) -> bool:
    headers = WINDOW_HEADERS[0], PREVIOUS_LABEL_HEADER
    return is_table(item) and not any(_has_column(item, header, encoding) for header in headers)


def _has_column(item: Any, header: str, encoding: str) -> bool:
    return is_table(item) and has_column(_resolve_table(item), header, encoding)


def _resolve_table(item: Any) -> Any:
    return item if isinstance(item, pd.DataFrame) else resolve_path(item)


def _name_sources(sources: list[Any]) -> list[str]:
    """Return the paths relative to their common ancestor, which do not depend on the working directory."""
    paths = [
        os.path.abspath(f"table {number}" if isinstance(source, pd.DataFrame) else os.path.expanduser(source))
        for number, source in enumerate(sources, start=1)
    ]
    root = ""
    with suppress(ValueError):  # Windows drives have no common ancestor.
        root = os.path.commonpath(map(os.path.dirname, paths))
    return [path.removeprefix(root).replace(os.sep, "/").lstrip("/") for path in paths]
