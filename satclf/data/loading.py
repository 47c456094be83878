"""`load`: detect the format of a source, and dispatch it to its reader."""

import functools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from satclf.data.background import add_background
from satclf.data.chips import Chips
from satclf.data.dispatch import read_records
from satclf.data.keras_inputs import convert_pair, open_stream
from satclf.data.readers import tags
from satclf.data.readers.georeferenced import read_georeferenced_labels
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.tables import ColumnNames
from satclf.data.readers.window_tables import read_window_table
from satclf.data.records import Records, report_skipped
from satclf.data.source_lists import is_source_list, load_source_list
from satclf.data.sources import PointSource
from satclf.raster import Bands, ReadOptions, Size
from satclf.raster.filesystem import File
from satclf.utils import InputError, PathLike, emit_notice, format_list, normalise_name

type Source = PathLike | Iterable[PathLike] | pd.DataFrame | np.ndarray


def load(
    source: Source,
    *,
    images: PathLike | Sequence[PathLike] | None = None,
    size: int | Size | None = None,
    bands: Bands | None = None,
    band_names: Sequence[str] | None = None,
    classes: Sequence[str | int] | None = None,
    margin: float | None = None,
    background: bool = False,
    resolution: float | None = None,
    nodata: float | None = None,
    scale: float | Sequence[float] | None = None,
    offset: float | Sequence[float] | None = None,
    sensor: str | None = None,
    skip_bad: bool = False,
    labelled: bool = True,
    multilabel: bool | None = None,
    per_pixel: bool = False,
    file_column: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    encoding: str = "utf-8-sig",
    sheet: str | None = None,
    crs: str | None = None,
    layer: str | None = None,
    splits: Sequence[str] | None = None,
) -> Chips:
    """List the chips of a source. They are decoded on first use, to shape (height, width, bands).

    Args:
        source: A directory or zip of images; an image; a list of images; a label table or a DataFrame;
            ShipsNet; xView, COCO, Pascal VOC, DOTA or YOLO boxes; a vector file; a label raster; or `"tfds:NAME"`.
            A list of directories and label files is one data set.
        images: The directory or zip that a table or an annotation file refers to; by default, its parent.
            For a vector file or a label raster, the scene. For TFDS, the data directory.
        size: The size in pixels, or (height, width), to resize every chip to; by default, the most frequent.
        bands: The bands to keep, by name or by 0-based index.
        band_names: The names of all the files' bands, if the files have none.
        classes: The classes to keep. For xView, names or type ids; by default, the model card's 13.
        margin: The padding around a box, as a fraction of its longer edge; by default, 0.15 or the model's.
        background: With boxes, add the class `background` from between them, so that `scene.find` can use the model.
        resolution: Metres per pixel, if the files do not declare it. A model stores it, and resamples scenes to it.
        nodata: A value that marks missing pixels, in addition to any that the files declare.
        scale, offset: The units, as `quantity = stored value * scale + offset`. They override those of the files.
        sensor: `"sentinel-2"`, or `"landsat-4"` to `"landsat-9"`, so that numbered bands match by wavelength.
        skip_bad: Whether to skip missing and unreadable files, with a count. Every chip is then decoded at once.
        labelled: Whether to read labels from the directory names or the table.
        multilabel: Whether a chip may have several tags; by default, detected from the labels.
        per_pixel: For points, polygons and label rasters, give a chip around each of a sample of the labelled pixels,
            as the `pixel` model needs. `fit` and `evaluate` do that themselves.
        file_column: The table's column of file names, if it is not detected. For TFDS, the image feature.
        label_column: The column, vector property or TFDS feature of labels.
        group_column: The column or property of group names. A group's chips are assigned to one split.
        encoding: The text encoding of a CSV or TSV file.
        sheet: The sheet to read, if a workbook has several tables.
        crs: The coordinate system of a GeoJSON file that is not in WGS 84 and declares none.
        layer: The layer to read, if a vector file has several.
        splits: The TFDS splits to read; by default, all.

    >>> satclf.data.load(scene_path, size=32, bands=["red", "green"]).pixels().shape
    (1, 32, 32, 2)
    """
    arguments = dict(locals())
    chip_size, options = _parse_size(size), ReadOptions(bands, band_names, resolution, nodata, scale, offset, sensor)
    if margin is not None and margin < 0:
        raise InputError(f"margin must be at least 0; got margin={margin}.")
    if isinstance(source, Iterable) and not isinstance(source, str | pd.DataFrame | np.ndarray):
        source = list(source)
    if isinstance(source, list) and is_source_list(source, encoding):
        return _load_sources(source, {name: value for name, value in arguments.items() if name != "source"})
    columns = ColumnNames(file_column, label_column, group_column)
    request = LoadRequest(
        source,
        images,
        chip_size,
        options,
        columns,
        labelled,
        skip_bad,
        encoding,
        sheet,
        crs,
        layer,
        multilabel,
        per_pixel,
    )
    window_records = read_window_table(request)
    records = window_records or read_georeferenced_labels(request) or read_records(request, multilabel, classes, splits)
    if not records.label_paths and isinstance(request.location, File):
        records.label_paths = [os.path.abspath(request.location.path)]
    records = _apply_multilabel(records, multilabel)
    name = source if isinstance(source, str | os.PathLike) else "the source"
    classes = None if records.are_classes_selected else classes
    if background:
        records, classes = add_background(records, classes, chip_size, margin)
    if classes is not None and records.tags is not None:
        records = tags.select_tags(records, _find_class_indices(records.classes or (), classes, name))
    chips = Chips.from_records(records, options, chip_size, margin)
    if classes is not None and records.tags is None:
        chips = _select_classes(chips, classes, name)
    chips = _drop_unreadable_chips(chips) if skip_bad else chips
    is_on_one_scene = type(records.source) is PointSource and len(set(records.source.files)) == 1
    if is_on_one_scene and not window_records and not chips.is_multilabel:
        arguments.update(source=source)
        chips.records.reload, chips.records.loaded_count = functools.partial(load, **arguments), len(chips)
    return chips


def as_chips(source: Source | Chips, model_classes: Sequence[str] | None = None, **options: Any) -> Chips:
    """Return `Chips` for any source. The integer labels of a Keras input may index `model_classes`."""
    stream = open_stream(source, model_classes)
    source = stream.load_all() if stream else convert_pair(source, model_classes)
    if not isinstance(source, Chips):
        return load(source, **options)
    if option_names := sorted(set(options) - {"labelled"}):
        raise InputError(f"These chips are already loaded. Pass {format_list(option_names)} to satclf.data.load.")
    return source


def _load_sources(sources: list[Any], arguments: dict[str, Any]) -> Chips:
    if len(sources) == 1:
        return load(sources[0], **arguments)
    classes, parts = arguments["classes"], list[Chips]()
    part_arguments: dict[str, Any] = arguments | {"classes": None}  # One source may lack a selected class.

    def load_part(source: Source) -> Chips:
        parts.append(load(source, **part_arguments))
        return parts[-1]

    chips = load_source_list(sources, load_part, arguments["encoding"])
    if classes is not None and chips.is_multilabel:
        indices = _find_class_indices(chips.classes, classes, "The list")
        chips = chips.with_labels(chips.labels[:, indices], [chips.classes[index] for index in indices])
    elif classes is not None:
        chips = _select_classes(chips, classes, "The list")
    if len(parts) == len(sources) and all(part.records.reload for part in parts):
        chips.records.reload, chips.records.loaded_count = functools.partial(load, sources, **arguments), len(chips)
    return chips


def _parse_size(size: int | Size | None) -> Size | None:
    if size is None:
        return None
    dimensions = np.full(2, size) if np.ndim(size) == 0 else np.asarray(size)
    if dimensions.shape != (2,) or dimensions.dtype.kind not in "iu" or dimensions.min() < 1:
        raise InputError(f"size must be a positive integer, or (height, width); got size={size}.")
    return int(dimensions[0]), int(dimensions[1])


def _apply_multilabel(records: Records, multilabel: bool | None) -> Records:
    """Convert between one label and tags, where `multilabel` contradicts the format."""
    if multilabel is False and records.tags is not None:
        return replace(records, table=records.table.replace({"label": {"": None}}), tags=None, classes=None)
    if multilabel and records.tags is None and "label" in records.table:
        rows = [[label] if isinstance(label, str) else None for label in records.table["label"]]
        return tags.assign_tags(records, rows, records.classes)
    return records


def _find_class_indices(names: Sequence[str], classes: Sequence[str | int], source: object) -> list[int]:
    index_by_key = {normalise_name(name): index for index, name in enumerate(names)}
    if unknown := [name for name in classes if normalise_name(str(name)) not in index_by_key]:
        raise InputError(f"{source} has no chips of {format_list(unknown)}. It has {format_list(names, 60)}.")
    return [index_by_key[normalise_name(str(name))] for name in classes]


def _select_classes(chips: Chips, classes: Sequence[str | int], source: object) -> Chips:
    selected_classes = [chips.classes[index] for index in _find_class_indices(chips.classes, classes, source)]
    keep_mask = chips.table["label"].isin(selected_classes).to_numpy() | (chips.labels < 0)
    report_skipped({"of an unselected class": int((~keep_mask).sum())}, "chip", source)
    return chips[keep_mask].with_classes(selected_classes)


def _drop_unreadable_chips(chips: Chips) -> Chips:
    readable_chips, failures = chips.partition_readable()
    if len(failures):
        emit_notice(f"Skipped {len(failures):,} of {len(chips):,} chips. {format_list(failures['cause'].unique(), 3)}")
    return readable_chips
