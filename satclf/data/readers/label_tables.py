"""The reader of tables that label image files, or boxes in them."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np
import pandas as pd

from satclf.data.readers import box_tables, tags
from satclf.data.readers.cells import FILE_HEADERS, normalise_header, read_cells
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.tables import (
    find_column,
    find_label_column,
    parse_numbers,
    pop_base_directories,
    pop_split_column,
    reject_cells,
)
from satclf.data.records import Records, normalise_integer, report_skipped
from satclf.data.sources import ChipSource
from satclf.raster.filesystem import Directory, File, parse_split_name
from satclf.utils import InputError, emit_notice, format_count, format_list, normalise_name

GROUP_HEADERS = ("group", "groupid", "scene", "sceneid")
COORDINATE_HEADERS = {"longitude": ("longitude", "lon", "lng", "long"), "latitude": ("latitude", "lat")}
_GEOMETRY_HEADER = re.compile(
    r"b?box.*|bounds.*|geom.*|.*wkt.*|polygon|points|region.*|[xy](min|max|\d)?|(min|max)[xy]"
)


@dataclass
class _Table:
    name: str
    images: Directory
    rows: pd.DataFrame  # `label` has text, or the tags of the `tag_names` columns.
    label_header: str
    tag_names: list[str]
    boxes: np.ndarray | None


def read_label_tables(
    sources: Sequence[tuple[File | pd.DataFrame, Directory]], request: LoadRequest, multilabel: bool | None
) -> Records:
    """Read tables, each with the directory of its images, as one data set."""
    tables = [_read_table(source, images, request, multilabel) for source, images in sources]
    name = format_list(table.name for table in tables)
    if len({table.boxes is None for table in tables}) > 1:
        raise InputError(f"Only some of {name} have boxes. Load tables of boxes and of whole images separately.")
    rows, files = _concatenate_tables(tables)
    tag_names = sorted({tag for table in tables for tag in table.tag_names})
    if request.labelled:
        cells = dict.fromkeys(cell for cell in rows["label"] if isinstance(cell, str))
        is_single = tables[0].boxes is not None and not multilabel
        tags_by_cell = tags.parse_tags(cells, tables[0].label_header, name, False if is_single else multilabel)
        rows["label"] = [tags_by_cell[cell] if isinstance(cell, str) else cell for cell in rows["label"]]
    if tables[0].boxes is None:
        rows = _merge_repeated_rows(rows, name, multilabel)
    labels = rows["label"].tolist() if request.labelled else []
    if has_tags := request.labelled and (multilabel or any(row is not None and len(row) != 1 for row in labels)):
        _check_tag_columns(tables)
    if request.labelled:
        rows["label"] = pd.Series([row[0] if row else None for row in labels], rows.index, object)
    if tables[0].boxes is None:
        records = Records(rows, ChipSource([files[image] for image in rows["id"]]))
    else:
        boxes = np.concatenate([table.boxes for table in tables if table.boxes is not None])
        records = box_tables.create_records(rows.reset_index(drop=True), boxes, files, name)
        labels = [labels[index] for index in records.table.index] if labels else []
    records.label_paths = [os.path.abspath(source.path) for source, _ in sources if isinstance(source, File)]
    if not has_tags:
        return records
    return tags.assign_tags(records, labels, tag_names if all(table.tag_names for table in tables) else None)


def _read_table(
    source: File | pd.DataFrame, images: Directory, request: LoadRequest, multilabel: bool | None
) -> _Table:
    name, columns = "The table" if isinstance(source, pd.DataFrame) else str(source), request.columns
    cells = read_cells(source, name, columns.file, request.encoding, request.sheet)
    rows = pd.DataFrame({"id": cells.pop(str(find_column(cells, columns.file, FILE_HEADERS, name)))})
    if row_numbers := rows.index[rows["id"] == ""].tolist():
        raise InputError(f"{name} has no file name in row {format_list(row_numbers)}.")
    for directory in pop_base_directories(cells, name) if request.images is None else ():
        # A browser saves the table to its download directory, away from the images.
        paths = [os.path.join(parent, rows["id"].iloc[0]) for parent in (images.path, directory)]
        images = Directory(directory) if os.path.exists(paths[1]) and not os.path.exists(paths[0]) else images
    label_header, tag_names = "", []
    if request.labelled and columns.label is not None:
        rows["label"] = cells.pop(label_header := find_label_column(cells, columns.label, name))
    if header := find_column(cells, columns.group, GROUP_HEADERS, name):
        rows["group"] = cells.pop(header).map(normalise_integer)
    if (splits := pop_split_column(cells, name)) is not None:
        rows["split"] = splits
    for axis, keys in COORDINATE_HEADERS.items():
        if header := find_column(cells, None, keys, name):
            rows[axis] = parse_numbers(text := cells.pop(header).rename(axis))
            is_missing = text.isin(["", "NA", "NaN", "nan", "N/A", "n/a"])
            reject_cells(text[~(rows[axis].abs() <= 360) & ~is_missing], name, "Use decimal degrees.")
    _reject_line_breaks(rows, name)
    image_names = _resolve_image_names(rows["id"], images, name, request.skip_bad)
    boxes = box_tables.pop_boxes(cells, image_names, images, name)
    if request.labelled and columns.label is None:
        if indicators := tags.pop_indicator_columns(cells, name, multilabel):
            rows["label"], tag_names = pd.Series(indicators[0], rows.index, object), indicators[1]
        else:
            rows["label"] = cells.pop(label_header := find_label_column(cells, None, name))
            _reject_line_breaks(rows[["label"]], name)
    rows = rows.join(cells.rename(columns={header: f"{header}_" for header in (*rows, "label", "split")}))
    for header in rows.columns.difference(["label", *COORDINATE_HEADERS]):
        rows[header] = rows[header].astype(object).where(rows[header] != "", None)
    keep_mask = image_names.notna().to_numpy()
    rows = rows.assign(id=image_names)[keep_mask]
    return _Table(name, images, rows, label_header, tag_names, None if boxes is None else boxes[keep_mask])


def _reject_line_breaks(rows: pd.DataFrame, name: str) -> None:
    for column in rows.columns.intersection(["id", "label", "group"]):
        is_multiline = rows[column].str.contains("[\r\n]") & ~rows[column].str.startswith("[")  # NumPy wraps lists.
        reject_cells(rows[column][is_multiline], name, "It has a line break. Is a quotation mark unclosed?")


def _resolve_image_names(raw_names: pd.Series, images: Directory, name: str, skip_bad: bool) -> pd.Series:
    resolved_names = raw_names.map({raw_name: images.find_image(raw_name) for raw_name in raw_names.unique()})
    missing_names = raw_names[resolved_names.isna()]
    if len(missing_names) == len(raw_names) or (len(missing_names) and not skip_bad):
        examples = format_list(
            (f"{raw_name} (row {row})" for row, raw_name in missing_names.drop_duplicates().items()), 20
        )
        raise InputError(
            f"{name} lists {format_count(missing_names.nunique(), 'image')} missing from {images}: {examples}. "
            "Pass their directory as images= (--images), or skip them with skip_bad=True (--skip-bad)."
        )
    report_skipped({"whose image is missing": len(missing_names)}, "row", name)
    return resolved_names


def _concatenate_tables(tables: list[_Table]) -> tuple[pd.DataFrame, dict[str, File]]:
    """Return all the rows, and the file of each id. Ids are relative to the directories' common ancestor."""
    directories = [os.path.abspath(str(table.images)) for table in tables]
    # As in train_labels.csv, or Roboflow's valid/_classes.csv.
    paths = (PurePath(re.sub("(?i)[ _-]?labels[ _-]?", "", table.name)) for table in tables)
    splits = [parse_split_name(path.stem) or parse_split_name(path.parent.name) for path in paths]
    if are_splits := all(splits) and len(set(splits)) > 1 and not any("split" in table.rows for table in tables):
        emit_notice(f"The names of {format_list(table.name for table in tables)} give the split.")
    root, frames, files = "", [], dict[str, File]()
    with suppress(ValueError):  # Windows drives have no common ancestor.
        root = os.path.commonpath(directories)
    for table, directory, split in zip(tables, directories, splits, strict=True):
        prefix = f"{directory.removeprefix(root)}/".replace(os.sep, "/").lstrip("/")
        files |= {prefix + image: table.images.get_file(image) for image in table.rows["id"].unique()}
        rows = table.rows.assign(id=prefix + table.rows["id"], **({"split": split} if are_splits else {}))
        frames.append(rows.set_axis([f"{row} of {table.name}" for row in rows.index]) if len(tables) > 1 else rows)
    return pd.concat(frames), files


def _check_tag_columns(tables: list[_Table]) -> None:
    """A tag that has no column in a table is unknown for its chips, not absent."""
    name_sets = [set(map(normalise_name, table.tag_names)) for table in tables if table.tag_names]
    if name_sets and (names := set.union(*name_sets) - set.intersection(*name_sets)):
        raise InputError(
            f"Only some of the tables have a column for {format_list(sorted(names))}. Add it to the others."
        )


def _merge_repeated_rows(rows: pd.DataFrame, name: str, multilabel: bool | None) -> pd.DataFrame:
    """Keep one row per image, with the first value of each column that is not empty."""
    repeated_rows = rows[rows["id"].duplicated(keep=False)]
    if repeated_rows.empty:
        return rows
    has_tag_rows = multilabel and "label" in rows  # A row for each tag of an image.
    for column in rows.columns:
        is_geometry = bool(_GEOMETRY_HEADER.fullmatch(normalise_header(column)))
        if not is_geometry and (column not in ("label", "group", "split") or (column == "label" and has_tag_rows)):
            continue
        keys = repeated_rows[column].map(_create_comparison_key, na_action="ignore")
        counts = keys.groupby(repeated_rows["id"].to_numpy()).nunique()
        if len(images := counts.index[counts > 1]):
            message = f"{name} assigns {format_list(images)} more than one {column}, in rows "
            message += f"{format_list(repeated_rows.index[repeated_rows['id'].isin(images)], 20)}."
            if is_geometry:
                message += " To read boxes, give them as the columns xmin, ymin, xmax and ymax, in pixels."
            raise InputError(
                message + (" If they are tags, pass multilabel=True (--multilabel)." * (column == "label"))
            )
    merged_rows = rows.groupby("id", sort=False).first().reset_index()
    if has_tag_rows:
        tags_by_id: dict[str, list[str]] = {}
        for image, row in rows[["id", "label"]].dropna().itertuples(index=False):
            tags_by_id.setdefault(image, []).extend(row)
        merged_rows["label"] = pd.Series([tags_by_id.get(image) for image in merged_rows["id"]], dtype=object)
    else:
        report_skipped({"repeated": len(rows) - len(merged_rows)}, "row", name)
    return merged_rows


def _create_comparison_key(value: str | tuple[str, ...]) -> frozenset[str]:
    return frozenset(map(normalise_name, [value] if isinstance(value, str) else value))
