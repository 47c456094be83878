"""The roles of a table's columns, or of a vector file's properties."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from satclf.data.readers.cells import (  # noqa: F401  This module is the interface to tables.
    FILE_HEADERS,
    LABEL_HEADERS,
    WORKBOOK_SUFFIXES,
    format_cell,
    normalise_header,
    read_cells,
)
from satclf.data.records import normalise_integer
from satclf.raster.filesystem import parse_split_name
from satclf.utils import InputError, format_list

SECONDARY_LABEL_HEADERS = ("tags", "tag", "classes", "categories", "choice")  # Label Studio exports `choice`.
BASE_DIRECTORY_HEADER = "base_directory"
SPLIT_HEADERS = ("split", "subset", "partition")
VALIDATION_HEADERS = ("isvalid", "isval", "isvalidation")
BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y"), 1) | dict.fromkeys(("0", "false", "f", "no", "n"), 0)
_METADATA_HEADER = re.compile(r"(ogc)?fid|objectid|gid|uuid|index|unnamed\d+|notes?|comments?|remarks?|wkt|geometry")
_MEASUREMENT_HEADER = re.compile(r"cloud.*(cover|pct|perc|frac).*|.*(area|length|date|time|year|width|height|score)")
_MIN_IDENTIFIER_COUNT = 6  # Fewer distinct values may be one example of each class.


@dataclass(frozen=True)
class ColumnNames:
    """The user's names of columns or GeoJSON properties, which override automatic detection."""

    file: str | None = None
    label: str | None = None
    group: str | None = None


def find_column(cells: pd.DataFrame, requested: str | None, default_keys: Sequence[str], source: str) -> str | None:
    headers_by_key = {normalise_header(header): str(header) for header in cells}
    keys = default_keys if requested is None else [normalise_header(requested)]
    if requested is not None and keys[0] not in headers_by_key:
        raise InputError(f"{source} has no column {requested!r}. It has {format_list(cells, 20)}.")
    return next((headers_by_key[key] for key in keys if key in headers_by_key), None)


def list_label_headers(cells: pd.DataFrame) -> list[str]:
    """Return the headers that declare a column of labels."""
    primary, secondary = (
        [str(header) for header in cells if normalise_header(header) in keys]
        for keys in (LABEL_HEADERS, SECONDARY_LABEL_HEADERS)
    )
    return primary or secondary


def find_label_column(cells: pd.DataFrame, requested: str | None, source: str) -> str:
    """Return the `requested` column, or else the one with a label header, or else the only one."""
    if requested is not None:
        return find_column(cells, requested, (), source) or requested
    matches = list_label_headers(cells)
    candidates = matches or [str(header) for header in cells]
    if not matches and len(candidates) == 1 and is_metadata_column(cells[candidates[0]]):
        raise InputError(
            f"{source} has no label column: {candidates[0]!r} appears to hold identifiers, measurements or notes. "
            "If it holds the classes, pass it as label_column= (--label-column)."
        )
    # Kaggle tables have the same labels twice: as numbers and as names.
    text_columns = [header for header in candidates if not cells[header].str.fullmatch(r"[\d.]*").all()] or candidates
    are_equivalent = len(matches) > 1 and (cells[matches].nunique() == len(cells[matches].drop_duplicates())).all()
    if len(candidates) == 1 or (are_equivalent and len(text_columns) == 1):
        return text_columns[0]
    if not candidates:
        raise InputError(f"{source} has no label column.")
    names = format_list(candidates, 20)
    raise InputError(f"The labels in {source} could be any of {names}. Select one with label_column= (--label-column).")


def is_metadata_column(column: pd.Series) -> bool:
    """Return whether the header or the values show a column of identifiers, measurements, dates or notes."""
    values, key = column[column != ""], normalise_header(str(column.name))
    # Combinations of tags are mostly distinct, but the tags are not.
    distinct_values = {normalise_integer(part.strip()) for value in values.unique() for part in re.split("[;|]", value)}
    return bool(
        _METADATA_HEADER.fullmatch(key)
        or len(distinct_values) >= max(_MIN_IDENTIFIER_COUNT, 0.75 * len(values))
        or (_MEASUREMENT_HEADER.fullmatch(key) and all(re.match(r"-?[\d.]|NA$", value) for value in distinct_values))
        or any(re.match(r"-?0?[.,]\d+$|-?\d+[.,]\d{3,}$|\d{4}-\d\d-\d\d", value) for value in distinct_values)
    )


def parse_boolean(cell: str) -> int | None:
    return BOOLEANS.get(normalise_integer(cell).casefold())


def parse_numbers(cells: pd.Series) -> pd.Series:
    """Return floats, with NaN for a cell that is not a number. A comma is a decimal separator."""
    text = cells.astype("str").str.replace(",", ".").str.replace("−", "-")
    return pd.to_numeric(text, errors="coerce").astype(float)


def pop_split_column(cells: pd.DataFrame, source: str) -> pd.Series | None:
    """Remove a `split` or `is_valid` column from `cells`, and return it as train, val, test, or None where empty."""

    def parse_validation_flag(cell: str) -> str | None:
        return None if (flag := parse_boolean(cell)) is None else ("train", "val")[flag]

    for keys, parse_cell, expected in (
        (SPLIT_HEADERS, parse_split_name, "train, val or test"),
        (VALIDATION_HEADERS, parse_validation_flag, "true or false"),
    ):
        if header := find_column(cells, None, keys, source):
            splits = pd.Series([parse_cell(cell) for cell in cells[header]], cells.index, object)
            if splits.notna().any():  # A column of fold numbers is not a split.
                reject_cells(cells[header][splits.isna() & (cells[header] != "")], source, f"Use {expected}.")
                del cells[header]
                return splits
    return None


def pop_base_directories(cells: pd.DataFrame, source: str) -> list[str]:
    """Remove the column that the labelling page adds, and return its values: what the paths were relative to."""
    header = find_column(cells, None, [normalise_header(BASE_DIRECTORY_HEADER)], source)
    return list(filter(None, cells.pop(header).unique())) if header else []


def reject_cells(cells: pd.Series, source: str, remedy: str) -> None:
    """Raise one error for all of `cells`, which are the invalid cells of a column, if there are any."""
    if len(cells):
        others = f" Also invalid: row {format_list(cells.index[1:], 20)}." if len(cells) > 1 else ""
        raise InputError(
            f"Row {cells.index[0]} of {source} has the {cells.name} {cells.iloc[0][:80]!r}. {remedy}{others}"
        )
