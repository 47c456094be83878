"""The cells of delimited text, Excel workbooks and DataFrames, as text."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import pandas as pd

from satclf.raster.filesystem import File, is_image_name
from satclf.utils import InputError, format_list, import_extra
from satclf.utils.file_io import unescape_formula

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
MAX_HEADER_SEARCH_ROWS = 50

# These are the normalised headers of each role, in order of precedence.
FILE_HEADERS = (
    *("file", "path", "filepath", "imagepath", "imgpath", "filename", "fname", "imagefile", "imagefilename"),
    *("imagename", "imgname", "image", "img", "picture", "chip", "tile", "imageid", "imgid", "chipid", "tileid"),
    *("id", "name", "imagelabel"),  # The last is the corner cell of a matrix: IMAGE\LABEL.
)
LABEL_HEADERS = ("label", "labels", "labelname", "class", "classname", "category", "categoryname", "target", "classid")

type Row = tuple[int, list[str]]  # The 1-based row number, and the cells.


def format_cell(cell: object) -> str:
    """Return a cell as stripped text. An integral float has no decimal point (`7`, not `7.0`); a list is JSON."""
    if not isinstance(cell, str):
        if isinstance(cell, list | tuple | set | np.ndarray):
            return json.dumps([item if isinstance(item, dict) else format_cell(item) for item in cell], default=str)
        if cell is None or pd.isna(cell) is True:
            return ""
        cell = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    return cell.replace("\0", "").strip()


def normalise_header(header: str) -> str:
    return re.sub(r"[\W_]+", "", header.casefold())


def read_cells(
    source: File | pd.DataFrame, name: str, file_column: str | None, encoding: str, sheet: str | None
) -> pd.DataFrame:
    """Return the rows after the header, as text, indexed by row number."""
    readers: dict[str, Iterator[Sequence[object]]]  # There is one per sheet, or per candidate delimiter.
    unclosed_lines: dict[str, list[int]] = {delimiter: [] for delimiter in ",;\t|"}
    if isinstance(source, pd.DataFrame):
        frame = source.reset_index() if source.index.name and source.index.name not in source else source
        readers = {"": iter([list(frame.columns), *frame.itertuples(index=False)])}
    elif name.lower().endswith(WORKBOOK_SUFFIXES):
        readers = _read_sheets(source, sheet)
    else:
        hint = "Save it as CSV UTF-8, or pass encoding= (--encoding), such as cp1252 or utf-16."
        lines = [*io.StringIO(source.read_text(encoding, hint), newline=""), "\n"]
        readers = {key: _iter_delimited_rows(lines, key, numbers) for key, numbers in unclosed_lines.items()}
    file_keys = FILE_HEADERS if file_column is None else (normalise_header(file_column),)
    previous_limit = csv.field_size_limit(2**31 - 1)  # A WKT cell can exceed the default.
    try:
        tables = {key: table for key in readers if (table := _find_header(_iter_rows(readers[key]), file_keys))}
    finally:
        csv.field_size_limit(previous_limit)
    selected_key = max(tables, key=lambda key: sum(map(bool, tables[key][0])), default=",")
    if line_numbers := unclosed_lines.get(selected_key):
        raise InputError(
            f"{name} has an unclosed quotation mark in line {format_list(line_numbers)}. Close or remove it."
        )
    if not tables:
        raise InputError(
            f"{name} has no header row with a column named {file_column or 'file, filename, path, image or id'}. "
            "Add one, such as `file,label`, or name the column with file_column= (--file-column)."
        )
    if name.lower().endswith(WORKBOOK_SUFFIXES) and len(tables) > 1:
        raise InputError(f"{name} has a table on each of {format_list(tables)}. Select one with sheet= (--sheet).")
    return _create_frame(*tables[selected_key], name)


def _iter_delimited_rows(lines: list[str], delimiter: str, unclosed_lines: list[int]) -> Iterator[list[str]]:
    """Yield the rows, and append to `unclosed_lines` the first line of each that has absorbed later rows."""
    reader, start = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), 0
    for row in reader:
        if reader.line_num > start + 1 and not _is_multiline_row(lines[start : reader.line_num], delimiter, len(row)):
            unclosed_lines.append(start + 1)
        start = reader.line_num
        yield [unescape_formula(cell) if cell.startswith("'") else cell for cell in row]


def _is_multiline_row(lines: list[str], delimiter: str, cell_count: int) -> bool:
    """Return whether `lines` are one correctly quoted row, none of whose later lines is itself an image's row."""
    try:
        unpadded_lines = (re.sub(r'" +', '"', line) for line in lines)
        list(csv.reader(unpadded_lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error:
        return False
    later_rows = (line.strip().split(delimiter) for line in lines[1:])
    return not any(len(cells) >= cell_count and any(map(is_image_name, cells)) for cells in later_rows)


def _read_sheets(file: File, name: str | None) -> dict[str, Iterator[Sequence[object]]]:
    try:
        workbook = import_extra("openpyxl", "excel").load_workbook(io.BytesIO(file.read()), data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{file} is not a valid Excel workbook ({error}).") from error
    if name is not None and name not in workbook.sheetnames:
        raise InputError(f"{file} has no sheet {name!r}. It has {format_list(workbook.sheetnames, 20)}.")
    return {sheet.title: sheet.values for sheet in workbook.worksheets if name in (None, sheet.title)}


def _iter_rows(reader: Iterator[Sequence[object]]) -> Iterator[Row]:
    for row_number, row in enumerate(reader, start=1):
        if any(cells := [format_cell(cell) for cell in row]):
            yield row_number, cells


def _find_header(rows: Iterator[Row], file_keys: Sequence[str]) -> tuple[list[str], list[Row]] | None:
    """Return the header and the rows after it. A title may contain a file key too, so candidates are ranked."""
    leading_rows = list(islice(rows, MAX_HEADER_SEARCH_ROWS))
    keys = [set(map(normalise_header, cells)) - {""} for _, cells in leading_rows]
    if not (candidates := [index for index, row_keys in enumerate(keys) if row_keys & set(file_keys)]):
        return None
    index = max(candidates, key=lambda index: (bool(keys[index] & set(LABEL_HEADERS)), len(keys[index]) > 1, -index))
    return leading_rows[index][1], [*leading_rows[index + 1 :], *rows]


def _create_frame(header: list[str], rows: list[Row], name: str) -> pd.DataFrame:
    columns = {index: cell for index, cell in enumerate(header) if cell}
    if len(set(map(normalise_header, columns.values()))) < len(columns):
        raise InputError(f"{name} has two columns of the same name: {format_list(columns.values(), 20)}. Rename one.")
    body, width = {}, max(columns) + 1
    for row_number, cells in rows:
        if any(cells[width:]):
            raise InputError(f"Row {row_number} of {name} has more cells than the header. Quote labels with commas.")
        if cells != header:  # Concatenated tables repeat the header.
            body[row_number] = [cells[index] if index < len(cells) else "" for index in columns]
    if not body:
        raise InputError(f"{name} has a header but no rows.")
    return pd.DataFrame(list(body.values()), list(body), list(columns.values()), dtype=object)
