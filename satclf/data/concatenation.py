"""Joining the chips of several sources into one data set."""

import copy
import os
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from satclf.data.collection import ChipCollection
from satclf.data.georeferencing import locate_chips, measure_pixel_size
from satclf.data.pixel_store import PixelStore
from satclf.data.records import Records
from satclf.data.sources import ArraySource, ChipSource, WindowSource
from satclf.data.survey import report_resizing, survey_source
from satclf.data.windows import list_locations, list_windows
from satclf.raster import File, Location, ReadOptions, Size, has_band_names
from satclf.utils import InputError, format_list, normalise_name


def concatenate_chips[C: ChipCollection](parts: Sequence[C], names: Sequence[str] = ()) -> C:
    """Return all the chips, in order. If ids collide, each gets its part's name, or its number, as a prefix."""
    if not parts or not all(isinstance(part, ChipCollection) for part in parts):
        raise InputError("Only Chips can be concatenated, and at least one is needed. Make them with satclf.data.load.")
    names = names or [f"part {number}" for number in range(1, len(parts) + 1)]
    parts = _unify_classes(parts)
    first, labels = parts[0], np.concatenate([part.labels for part in parts])
    if all(part.store is first.store and part.conversion == first.conversion for part in parts):
        table, rows = pd.concat([part.table for part in parts], ignore_index=True), [part.rows for part in parts]
        return first.replace(table=table, labels=labels, rows=np.concatenate(rows))
    if len({part.is_per_pixel for part in parts}) > 1:
        raise InputError("Labelled pixels and chips cannot be one data set. For chips of both, pass size= (--size).")
    size = Counter(part.shape[:2] for part in parts for _ in range(max(len(part), 1))).most_common(1)[0][0]
    if any(part.shape[:2] != size for part in parts):
        report_resizing(size)
    are_lazy = all(
        part.store.source.files and part.store.options == first.store.options and not part.conversion for part in parts
    )
    source, options = (_join_files(parts, names), first.store.options) if are_lazy else _join_arrays(parts, names, size)
    margin = next((part.store.spec.margin for part in parts if part.store.spec.margin is not None), None)
    header, spec, _ = survey_source(source, options, size, margin)
    table = _join_tables(parts, names, keep_coordinates=not are_lazy)
    # The files of chips that are copied into memory stay protected from being overwritten.
    paths = [path for part in parts for path in (part.records.label_paths if are_lazy else part.list_input_paths())]
    records = Records(table, source, first.classes, label_paths=paths, tags=labels if first.is_multilabel else None)
    chips = type(first)(records, PixelStore(source, len(table), options, header, spec))
    return chips.replace(labels=labels)


def merge_repeated_chips[C: ChipCollection](parts: Sequence[C], names: Sequence[str]) -> list[C]:
    """Keep one of the chips that have the same raster and window: a labelled one. Differing labels are refused."""
    frames = [
        pd.DataFrame({"part": index, "row": range(len(part)), "id": part.table["id"], "label": part.table["label"]})
        for index, part in enumerate(parts)
    ]
    keys: list[tuple[object, ...]] = []
    for index, part in enumerate(parts):
        locations = [*map(_identify_raster, list_locations(part))] or [f"{index} {row}" for row in range(len(part))]
        keys += zip(locations, map(tuple, list_windows(part).tolist()), strict=True)
    rows = pd.concat(frames, ignore_index=True).assign(key=pd.factorize(pd.Series(keys, dtype=object))[0])
    rows = rows.assign(name=rows["label"].map(normalise_name, na_action="ignore"), is_unlabelled=rows["label"].isna())
    by_key = rows.groupby("key")
    conflicts = rows[(by_key["name"].transform("nunique") > 1) & (by_key["part"].transform("nunique") > 1)]
    if len(conflicts):
        raise InputError(
            f"{format_list(names[index] for index in conflicts['part'].unique())} give different labels to "
            f"{format_list(conflicts.drop_duplicates('key')['id'])}. Keep each of those chips in one source."
        )
    owners = rows.sort_values("is_unlabelled", kind="stable").groupby("key")["part"].first()
    rows = rows[rows["part"] == rows["key"].map(owners)]
    return [part[rows["row"][rows["part"] == index].to_numpy()] for index, part in enumerate(parts)]


def _identify_raster(location: Location) -> object:
    """Return a key that is equal for every path to one raster."""
    if not isinstance(location, File):
        return location
    return os.path.realpath(location.path), location.member, location[2]  # `content` may be a property that reads.


def _unify_classes[C: ChipCollection](parts: Sequence[C]) -> list[C]:
    """Match classes by name, in their first spelling. They are sorted, unless one part has them all."""
    name_by_key = {normalise_name(name): name for part in reversed(parts) for name in part.classes}
    complete_lists = (part.classes for part in parts if len(part.classes) == len(name_by_key))
    classes = [name_by_key[normalise_name(name)] for name in next(complete_lists, sorted(name_by_key.values()))]
    has_tags = any(part.is_multilabel for part in parts)
    parts = [part.as_tags() if has_tags else part for part in parts]
    return [
        part if part.classes == classes else part.with_labels(part.with_classes(classes).labels, classes)
        for part in parts
    ]


def _join_tables(parts: Sequence[ChipCollection], names: Sequence[str], keep_coordinates: bool) -> pd.DataFrame:
    tables = [part.table for part in parts]
    if keep_coordinates or any("longitude" in table for table in tables):
        coordinates = list(map(locate_chips, parts))
        if np.isfinite(np.concatenate(coordinates)).any():
            pairs = zip(tables, coordinates, strict=True)
            tables = [table.assign(longitude=values[:, 0], latitude=values[:, 1]) for table, values in pairs]
    if pd.concat([table["id"].drop_duplicates() for table in tables]).duplicated().any():
        tables = [table.assign(id=f"{name}/" + table["id"]) for table, name in zip(tables, names, strict=True)]
    return pd.concat([table.astype({"group": object}) for table in tables], ignore_index=True)


def _join_files(parts: Sequence[ChipCollection], names: Sequence[str]) -> ChipSource:
    """Return one source that still reads lazily from the files, so that the chips keep their ground."""
    reference = max(parts, key=len).store
    for part, name in zip(parts, names, strict=True):
        reference.spec.find_bands(part.store.header.layout, part.store.options, name, "the other chips have")
    files = [location for part in parts for location in list_locations(part)]
    sources = [part.store.source for part in parts]
    is_uniform = len({(type(part.store.source), part.shape, part.store.spec.margin) for part in parts}) == 1
    if all(type(source) is ChipSource for source in sources):
        return ChipSource(files)
    if is_uniform and not isinstance(sources[0], WindowSource):
        source = copy.copy(sources[0])
        source.files, source.boxes = files, np.concatenate([part.store.source.boxes[part.rows] for part in parts])
        return source
    image_sizes = [part.store.header.size for part in parts if not part.store.source.boxes.size]
    image_sizes += [size for source in sources if isinstance(source, WindowSource) for size in source.image_sizes]
    return WindowSource(files, np.concatenate(list(map(list_windows, parts))), image_sizes)


def _join_arrays(parts: Sequence[ChipCollection], names: Sequence[str], size: Size) -> tuple[ChipSource, ReadOptions]:
    """Copy into memory the chips that are arrays already, or that were loaded with different options."""
    first, arrays = parts[0], []
    bands = next((part.bands for part in parts if has_band_names(part.bands)), first.bands)
    for part, name in zip(parts, names, strict=True):
        for noun, actual, expected in (
            ("shape", part.shape, (*size, first.shape[2])),
            ("bands", part.bands if has_band_names(part.bands) else bands, bands),
            ("dtype", part.dtype, first.dtype),
            ("units", part.store.units, first.store.units),
        ):
            if actual != expected:
                raise InputError(
                    f"The chips of {name} have the {noun} {actual}, but the others have {expected}. "
                    "Load all of them with the same options, such as size=, bands= and scale=."
                )
        values, valid = part.read()
        arrays.append(values if valid is None else np.ma.array(values, mask=~np.broadcast_to(valid, values.shape)))
    joined = (np.ma.concatenate if any(map(np.ma.isMaskedArray, arrays)) else np.concatenate)(arrays)
    pixel_sizes = [measure_pixel_size(part) for part in parts]
    resolutions = {None if each is None else float(f"{np.sqrt(each.prod()):.3g}") for each in pixel_sizes}
    scale, offset = (None if first.conversion else first.store.units) or (None, None)
    resolution = resolutions.pop() if len(resolutions) == 1 else None
    return ArraySource(joined), ReadOptions(None, bands, resolution, None, scale, offset, first.store.spec.sensor)
