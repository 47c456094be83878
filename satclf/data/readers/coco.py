"""Readers of JSON annotations: COCO, xView's GeoJSON and the xView course's JSON."""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from satclf.data.readers.boxes import (
    Annotation,
    compute_bounds,
    create_box_records,
    parse_box,
    resolve_files,
)
from satclf.data.readers.cells import format_cell
from satclf.data.readers.layouts import reject_known_format
from satclf.data.readers.tables import parse_boolean
from satclf.data.readers.tags import assign_tags
from satclf.data.records import Records, normalise_integer, report_skipped
from satclf.data.sources import ChipSource
from satclf.raster import Directory
from satclf.utils import InputError, format_list, normalise_name

XVIEW_TYPES = {
    11: "Fixed-wing aircraft", 12: "Small aircraft", 13: "Cargo plane", 15: "Helicopter", 17: "Passenger vehicle",
    18: "Small car", 19: "Bus", 20: "Pickup truck", 21: "Utility truck", 23: "Truck", 24: "Cargo truck",
    25: "Truck with box", 26: "Truck tractor", 27: "Trailer", 28: "Truck with flatbed", 29: "Truck with liquid",
    32: "Crane truck", 33: "Railway vehicle", 34: "Passenger car", 35: "Cargo car", 36: "Flat car", 37: "Tank car",
    38: "Locomotive", 40: "Maritime vessel", 41: "Motorboat", 42: "Sailboat", 44: "Tugboat", 45: "Barge",
    47: "Fishing vessel", 49: "Ferry", 50: "Yacht", 51: "Container ship", 52: "Oil tanker", 53: "Engineering vehicle",
    54: "Tower crane", 55: "Container crane", 56: "Reach stacker", 57: "Straddle carrier", 59: "Mobile crane",
    60: "Dump truck", 61: "Haul truck", 62: "Scraper or tractor", 63: "Front loader or bulldozer", 64: "Excavator",
    65: "Cement mixer", 66: "Ground grader", 71: "Hut or tent", 72: "Shed", 73: "Building", 74: "Aircraft hangar",
    76: "Damaged building", 77: "Facility", 79: "Construction site", 83: "Vehicle lot", 84: "Helipad",
    86: "Storage tank", 89: "Shipping container lot", 91: "Shipping container", 93: "Pylon", 94: "Tower",
}  # fmt: skip
XVIEW_DEFAULT_CLASSES = [XVIEW_TYPES[type_id] for type_id in (13, 18, 19, 23, 41, 47, 60, 64, 73, 84, 86, 91, 93)]


def read_json_annotations(content: bytes, name: str, images: Directory, classes: Sequence[str | int] | None) -> Records:
    try:
        document = json.loads(content)
    except UnicodeError as error:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON ({error}).") from error
    try:
        if "annotations" in document and "images" in document:
            return _read_coco(document, name, images)
        if "bounds_imcoords" in (document["features"][0].get("properties") or ()):
            return _read_xview(document, name, images, classes)
        raise KeyError("annotations")
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError) as error:
        reject_known_format(content, name)
        message = f"missing key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{name} is not COCO, xView, ShipsNet or GeoJSON features ({message}).") from error


def _format_id(value: object) -> str:
    return str(value) if isinstance(value, int) else normalise_integer(format_cell(value))


def _read_xview(document: dict[str, Any], name: str, images: Directory, classes: Sequence[str | int] | None) -> Records:
    annotations: list[Annotation] = []
    types = {str(type_id): label for type_id, label in XVIEW_TYPES.items()}
    for properties in (feature["properties"] for feature in document["features"]):
        box = parse_box(properties["bounds_imcoords"])
        annotations.append((format_cell(properties["image_id"]), types.get(_format_id(properties["type_id"])), box))
    labels = {normalise_name(str(key)): label for type_id, label in XVIEW_TYPES.items() for key in (type_id, label)}
    if unknown := [key for key in classes or () if normalise_name(str(key)) not in labels]:
        raise InputError(f"xView has no class {format_list(unknown)}. It has {format_list(XVIEW_TYPES.values(), 60)}.")
    selected_classes = [labels[normalise_name(str(key))] for key in classes or XVIEW_DEFAULT_CLASSES]
    return replace(create_box_records(annotations, name, images, selected_classes), are_classes_selected=True)


def _read_coco(document: dict[str, Any], name: str, images: Directory) -> Records:
    """Read COCO, or the xView course's variant, which has dicts for lists, `filename`, and class names for ids."""
    sections = (document.get(key) or () for key in ("images", "categories", "annotations"))
    image_entries, categories, entries = (list(part.values() if isinstance(part, dict) else part) for part in sections)
    names = [format_cell(image.get("file_name") or image["filename"]) for image in image_entries]
    image_ids = (_format_id(image.get("id", image.get("image_id"))) for image in image_entries)
    file_names = _index_by_id(zip(image_ids, names, strict=True), "image", name)
    labels = _index_by_id(((_format_id(item["id"]), _format_id(item["name"])) for item in categories), "category", name)
    labels = {label: label for label in labels.values()} | labels
    annotations: list[Annotation] = []
    for entry in entries:
        category_id, image_id = _format_id(entry["category_id"]), _format_id(entry["image_id"])
        label = (labels.get(category_id) if labels else category_id) or None
        annotations.append((file_names.get(image_id, f"image {image_id}"), label, _parse_coco_box(entry)))
    if entries and not any(
        any(entry.get("bbox") or ()) or entry.get("segmentation") or entry.get("keypoints") for entry in entries
    ):
        return _create_image_records(names, annotations, name, images)
    sizes = {key: (image.get("width"), image.get("height")) for key, image in zip(names, image_entries, strict=True)}
    is_crowd = [bool(entry.get("iscrowd") and parse_boolean(format_cell(entry["iscrowd"]))) for entry in entries]
    return create_box_records(annotations, name, images, get_declared_size=sizes.get, is_crowd=is_crowd)


def _index_by_id(pairs: Iterable[tuple[str, str]], noun: str, name: str) -> dict[str, str]:
    distinct_pairs = dict.fromkeys(pairs)
    if repeated_ids := [key for key, count in Counter(key for key, _ in distinct_pairs).items() if count > 1]:
        raise InputError(f"{name} has the repeated {noun} id {format_list(repeated_ids)}. Give each {noun} its own id.")
    return dict(distinct_pairs.keys())


def _parse_coco_box(entry: dict[str, Any]) -> Sequence[float]:
    if not entry.get("bbox") and isinstance(polygons := entry.get("segmentation"), list) and polygons:
        return compute_bounds([float(value) for polygon in polygons for value in polygon])
    left, top, width, height = parse_box(entry.get("bbox"))
    return left, top, left + width, top + height


def _create_image_records(names: list[str], annotations: list[Annotation], name: str, images: Directory) -> Records:
    """Return whole images, for annotations that have no geometry. An image with several labels has tags."""
    resolved_names, files = resolve_files(names, name, images)
    labels: dict[str, dict[str, None]] = {image: {} for image in files}
    skip_counts = Counter[str]()
    for raw_name, label, _ in annotations:
        if label is not None and (image := resolved_names.get(raw_name)):
            labels[image][label] = None
        else:
            skip_counts["of an unknown class" if label is None else "whose image is missing"] += 1
    report_skipped(skip_counts, "annotation", name)
    table = pd.DataFrame(
        {"id": list(labels), "label": [next(iter(row), None) for row in labels.values()]}, dtype=object
    )
    records = Records(table, ChipSource(list(files.values())))
    has_tags = any(len(row) > 1 for row in labels.values())
    return assign_tags(records, [list(row) or None for row in labels.values()]) if has_tags else records
