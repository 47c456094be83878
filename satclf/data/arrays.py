"""Chips from arrays in memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from satclf.data.chips import Chips
from satclf.data.readers.tables import format_cell
from satclf.data.records import Records
from satclf.data.sources import ArraySource
from satclf.raster import ReadOptions
from satclf.utils import InputError, format_list


def from_arrays(
    images: Any,
    labels: Any = None,
    *,
    classes: Sequence[str] | None = None,
    bands: Sequence[str] | None = None,
    groups: Any = None,
    ids: Any = None,
    multilabel: bool | None = None,
    **options: Any,
) -> Chips:
    """Create chips from an array, without copying it.

    Args:
        images: An array of shape (chip_count, height, width, bands), or (chip_count, height, width) for one band.
            A structured array has a field for each band.
        labels: Class names, or integers with -1 for none, or rows of 0 and 1: one-hot, or several tags a chip.
        classes: The names that integer labels index, or the order of named labels.
        bands: The band names.
        groups: A group name per chip. A group's chips are assigned to one split.
        ids: An id per chip; by default, its index.
        multilabel: Whether the labels are tags; by default, if any row has several.
        options: `resolution`, `nodata`, `scale`, `offset` and `sensor`, as for `load`.

    >>> satclf.data.from_arrays(np.zeros((3, 8, 8, 4), "uint16"), ["sea", "land", "sea"]).labels
    array([1, 0, 1])
    """
    records = create_array_records(images)
    records.bands = records.bands if bands is None else bands
    records.classes = None if classes is None else [str(name) for name in classes]
    tags = None
    if np.ndim(labels) == 2 and (multilabel or (multilabel is None and (np.sum(labels, axis=1) > 1.01).any())):
        tags, labels = _parse_tags(labels, records), None
    elif labels is not None:
        labels, records.classes = _parse_labels(labels, records.classes)
    for column, values in (("id", ids), ("label", labels), ("group", groups)):
        if values is not None:
            if len(values) != len(records.table):
                raise InputError(f"There are {len(records.table):,} images, but {len(values):,} {column}s.")
            records.table[column] = pd.Series([format_cell(value) or None for value in values], dtype=object)
    chips = Chips.from_records(records, ReadOptions(**options))
    if tags is not None:
        return chips.with_labels(tags, records.classes or [str(index) for index in range(tags.shape[1])])
    return chips.as_tags() if multilabel else chips


def _parse_tags(labels: Any, records: Records) -> np.ndarray:
    tags = np.asarray(labels)
    expected_shape = len(records.table), len(records.classes or tags[0])
    if tags.shape != expected_shape or not (np.isin(tags, (0, 1)).all(axis=1) | (tags == -1).all(axis=1)).all():
        raise InputError(f"Tags must be 0 and 1, or a row of -1, of shape {expected_shape}; got shape {tags.shape}.")
    return tags.astype("int8")


def create_array_records(images: Any) -> Records:
    try:
        is_masked = any(map(np.ma.isMaskedArray, images if isinstance(images, list | tuple) else [images]))
        arrays = np.ma.asarray(images) if is_masked else np.asarray(images)
    except ValueError as error:
        raise InputError("The images differ in shape. Resize them, or load them from files.") from error
    if bands := arrays.dtype.names:  # Earth Engine's arrays have a field for each band.
        arrays = (np.ma.stack if is_masked else np.stack)([arrays[band] for band in bands], axis=-1)
        arrays = arrays[None] if arrays.ndim == 3 else arrays
    arrays = arrays[..., None] if arrays.ndim == 3 else arrays
    if arrays.ndim != 4 or not arrays.size or arrays.dtype.kind not in "uifb":
        raise InputError(f"images must be numeric, of shape (chips, height, width, bands); got shape {arrays.shape}.")
    if arrays.shape[1] < arrays.shape[2] == arrays.shape[3] >= 16:
        raise InputError(f"images of shape {arrays.shape} have their bands first. Use images.transpose(0, 2, 3, 1).")
    return Records(pd.DataFrame({"id": [str(index) for index in range(len(arrays))]}), ArraySource(arrays), bands=bands)


def _parse_labels(labels: Any, classes: Sequence[str] | None) -> tuple[Any, Sequence[str] | None]:
    """Return the labels as class names, and the ordered classes."""
    values = np.asarray(labels)
    if values.ndim == 2 and values.shape[1] > 1:
        if (values.sum(axis=1) > 1.01).any():
            raise InputError("labels must be one-hot, but some rows mark several classes.")
        values = np.where(values.any(axis=1), values.argmax(axis=1), -1)
    values = values.ravel()
    if values.dtype.kind not in "uifb":
        if classes is not None and (unknown := sorted(set(map(format_cell, values)) - {*classes, ""})):
            raise InputError(f"The label {format_list(unknown)} is not in classes ({format_list(classes, 20)}).")
        return values, classes
    numbers = np.nan_to_num(values.astype(float), nan=-1)
    if (numbers % 1).any() or numbers.min() < -1 or (classes is not None and numbers.max() >= len(classes)):
        upper_bound = "" if classes is None else f" to {len(classes) - 1}"
        raise InputError(f"labels must be integers from -1{upper_bound}; got {numbers.min()} to {numbers.max()}.")
    indices = numbers.astype(int).tolist()
    names = dict(enumerate(classes)) if classes else {index: str(index) for index in sorted(set(indices) - {-1})}
    return [names.get(index) for index in indices], list(names.values())


def are_indexed(classes: Sequence[str] | None, labels: np.ndarray) -> bool:
    """Return whether `labels` are indices into `classes`. Numeric class names, such as 1, 2 and 5, match by name."""
    return classes is not None and labels.dtype.kind in "biuf" and not all(name.isdecimal() for name in classes)
