"""The names of a class raster's values, and the matching of reference labels to them."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any
from xml.etree import ElementTree

from satclf.data.records import normalise_integer
from satclf.raster import File
from satclf.raster.vrt import is_vrt
from satclf.utils import InputError, format_list, normalise_name

INTEGER = re.compile(r"-?\d+")


def read_class_names(dataset: Any, file: File, pixel_values: Collection[int]) -> dict[int, str]:
    """Return the name of each declared value and of each of `pixel_values`, in the map's order of classes."""
    listed_names = _read_listed_names(dataset)
    declared_names = (
        _read_band_tags(dataset) or _assign_values(listed_names, pixel_values) or _read_category_names(file)
    )
    names = {value: name.strip() for value, name in declared_names.items() if name.strip()}
    names = {value: str(value) for value in pixel_values} | names
    ranks = {name: rank for rank, name in enumerate(listed_names)}
    return dict(sorted(names.items(), key=lambda item: (ranks.get(item[1], len(ranks)), item[0])))


def _read_band_tags(dataset: Any) -> dict[int, str]:
    tags = dataset.tags(1).items()
    return {int(match[1]): name for key, name in tags if (match := re.fullmatch(r"CLASS_(-?\d+)", key, re.IGNORECASE))}


def _read_listed_names(dataset: Any) -> list[str]:
    with suppress(ValueError):
        names = json.loads(dataset.tags().get("classes", ""))
        # In a map of one tag, the list names the band and not the values.
        if isinstance(names, list) and tuple(names) != dataset.descriptions:
            return list(map(str, names))
    return []


def _assign_values(names: Sequence[str], pixel_values: Collection[int]) -> dict[int, str]:
    """Take integer names as the pixel values if they cover those, and any other list as indexed by value."""
    if all(map(INTEGER.fullmatch, names)) and set(pixel_values) <= set(map(int, names)):
        return {int(name): name for name in names}
    return dict(enumerate(names))


def _read_category_names(file: File) -> dict[int, str]:
    sidecar = file._replace(member=f"{file.member}.aux.xml") if file.member else File(f"{file.path}.aux.xml")
    document = file if is_vrt(file) else sidecar
    with suppress(ElementTree.ParseError):
        if document.exists():
            nodes = ElementTree.fromstring(document.read()).iterfind("*[@band='1']/CategoryNames/Category")
            return {value: node.text or "" for value, node in enumerate(nodes)}
    return {}


def match_labels(labels: Iterable[str], names: Mapping[int, str], source: str) -> dict[str, str]:
    """Return the class of each distinct label: by name, or else by value, or else a class that the map lacks."""
    name_by_key = {normalise_name(name): name for name in names.values()}
    name_by_label, by_value_only, conflicting_labels = {}, [], []
    for label in dict.fromkeys(labels):
        key = normalise_integer(normalise_name(label))
        by_name = label if label in names.values() else name_by_key.get(key)
        by_value = names.get(int(key)) if INTEGER.fullmatch(key) else None
        if by_value and not by_name:
            by_value_only.append(label)
        elif by_value and by_value != by_name:
            conflicting_labels.append(label)
        name_by_label[label] = by_name or by_value or label
    if by_value_only and conflicting_labels:
        raise InputError(
            f"The labels of {source} are ambiguous: {by_value_only[0]} is only a pixel value of the map, and "
            f"{conflicting_labels[0]} is both the name of one class and the value of another. "
            f"Use the class names: {format_list(dict.fromkeys(names.values()), 20)}."
        )
    if not set(name_by_label.values()) & set(names.values()):
        raise InputError(
            f"No label of {source} ({format_list(name_by_label, 10)}) is the name or value of a class of the map "
            f"({format_list(dict.fromkeys(names.values()), 20)}). "
            "Use those as labels, or select another column with label_column= (--label-column)."
        )
    # Spellings of a class that the map lacks are one class too.
    return {
        label: name if name in names.values() else name_by_key.setdefault(normalise_name(name), name)
        for label, name in name_by_label.items()
    }
