"""Records of bounding boxes, for every annotation format."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from satclf.data.records import Records, report_skipped
from satclf.data.sources import BoxSource
from satclf.raster import Directory, File, Raster
from satclf.utils import InputError, format_list

MISSING_BOX = (math.nan,) * 4

type Annotation = tuple[str, str | None, Sequence[float]]  # The image, the class, and (left, top, right, bottom).
type SizeGetter = Callable[[str], Any]  # From an image's name to the (width, height) that its boxes refer to, or None.


class AnnotatedImages(NamedTuple):
    """Every annotation's box, including those that were skipped, such as crowds and unselected classes."""

    names: np.ndarray  # Per image.
    sizes: np.ndarray  # Per image: the width and height, or NaN if it is unreadable.
    boxes: np.ndarray  # Per annotation: left, top, right and bottom, or NaN.
    indices: np.ndarray  # Per annotation: its index in `names`.
    is_kept: np.ndarray  # Per annotation: whether it has a record.


@dataclass(kw_only=True)
class BoxRecords(Records):
    images: AnnotatedImages


def format_box_id(image: str, box: Sequence[int]) -> str:
    """An id consists of the image and the coordinates, so it does not depend on the order of the annotations."""
    return f"{image}#{box[0]},{box[1]},{box[2]},{box[3]}"


def parse_box(values: Any) -> Sequence[float]:
    """Return four numbers from a list or from separated text, or else `MISSING_BOX`."""
    try:
        left, top, right, bottom = map(float, re.findall(r"[^][,\s]+", values) if isinstance(values, str) else values)
    except TypeError, ValueError:
        return MISSING_BOX
    return left, top, right, bottom


def compute_bounds(coordinates: Sequence[float]) -> Sequence[float]:
    """Return the box around the points `x1, y1, x2, y2, ...`. An odd value at the end is ignored."""
    xs, ys = coordinates[0:-1:2], coordinates[1::2]
    return (min(xs), min(ys), max(xs), max(ys)) if xs else MISSING_BOX


def resolve_files(
    raw_names: Iterable[str], name: str, images: Directory
) -> tuple[dict[str, str | None], dict[str, File]]:
    """Map each of `raw_names` to its name in `images` or to None, and each of those names to its file."""
    resolved_names = {raw_name: images.find_image(raw_name) for raw_name in dict.fromkeys(raw_names)}
    if not any(resolved_names.values()):
        examples = format_list(resolved_names, 3)
        raise InputError(f"{images} has none of the images of {name} ({examples}). Pass images= (--images).")
    return resolved_names, {image: images.get_file(image) for image in resolved_names.values() if image}


def create_box_records(
    annotations: list[Annotation],
    name: str,
    images: Directory,
    selected_classes: list[str] | None = None,
    get_declared_size: SizeGetter = lambda _: None,
    is_crowd: Sequence[bool] | bool = False,
) -> Records:
    if not annotations:
        raise InputError(f"{name} has no boxes.")
    raw_names, labels, boxes = zip(*annotations, strict=True)
    resolved_names, files = resolve_files(raw_names, name, images)
    declared_sizes = {image: get_declared_size(raw_name) for raw_name, image in resolved_names.items()}
    table = pd.DataFrame({"id": list(map(resolved_names.get, raw_names)), "label": labels}, dtype=object)
    skip_masks = {
        "of an unknown class": table["label"].isna().to_numpy(),
        "of an unselected class": ~table["label"].isin(selected_classes or table["label"].unique()).to_numpy(),
        "whose image is missing": table["id"].isna().to_numpy(),
    }
    return clip_boxes(table, np.array(boxes, float), files, name, declared_sizes.get, skip_masks, is_crowd)


def clip_boxes(
    table: pd.DataFrame,
    boxes: np.ndarray,
    files: Mapping[str, File],
    name: str,
    get_declared_size: SizeGetter,
    skip_masks: Mapping[str, np.ndarray] | None = None,
    is_crowd: Sequence[bool] | bool = False,
) -> Records:
    """Clip each row's box to the image in its `id`, and skip the unusable boxes with a count per cause."""
    image_indices, image_names = pd.factorize(table["id"].fillna(""))
    sizes = [read_width_and_height(files.get(image)) for image in image_names]
    pairs = zip(image_names, sizes, strict=True)
    scales = [_compute_box_scale(get_declared_size(image), size, image, name) for image, size in pairs]
    limits = np.tile(sizes, 2)[image_indices]
    boxes = np.where(np.isfinite(boxes), boxes, np.nan) * np.tile(scales, 2)[image_indices]
    lengths = (boxes[:, 2:] - boxes[:, :2]).max(axis=1)
    is_measured = np.isfinite(limits[:, 0]) & (lengths > 0)
    if (is_subpixel := is_measured & (lengths <= 1)).sum() * 2 > is_measured.sum():
        raise InputError(
            f"{is_subpixel.sum():,} boxes of {name} are at most one pixel long, so their coordinates appear to be "
            "normalised (fractions from 0 to 1) or degrees. Convert them to pixels."
        )
    boxes = np.fmin(np.maximum(boxes, 0), np.where(np.isnan(boxes), np.nan, limits))
    skip_masks = {
        **(skip_masks or {}),
        "with no box, or marked as a crowd": np.isnan(boxes).any(axis=1) | is_crowd,
        "empty, or outside the image": ~(boxes[:, 2:] - boxes[:, :2] > 0).all(axis=1),
        "of at most one pixel": is_subpixel,
    }
    keep_mask, skip_counts = np.ones(len(table), bool), {}
    for cause, skip_mask in skip_masks.items():
        skip_counts[cause] = int((keep_mask & skip_mask).sum())
        keep_mask &= ~skip_mask
    if not keep_mask.any():
        causes = "; ".join(f"{count:,} {cause}" for cause, count in skip_counts.items() if count)
        raise InputError(f"None of the {len(keep_mask):,} boxes of {name} is usable: {causes}.")
    report_skipped(skip_counts, "box", name)
    images = AnnotatedImages(np.asarray(image_names), np.array(sizes), boxes, image_indices, keep_mask)
    table, boxes = table[keep_mask], boxes[keep_mask]
    source = BoxSource([files[image] for image in table["id"].tolist()], boxes)
    table["group"] = table["group"].fillna(table["id"]) if "group" in table else table["id"]
    locations = zip(table["id"].tolist(), boxes.round().astype(int).tolist(), strict=True)
    table["id"] = [format_box_id(image, box) for image, box in locations]
    occurrences = table.groupby("id", sort=False).cumcount()
    table.loc[occurrences > 0, "id"] += "+" + occurrences[occurrences > 0].astype(str)
    return BoxRecords(table, source, images=images)


def _compute_box_scale(declared_size: Any, size: tuple[float, float], image: str, name: str) -> Sequence[float]:
    """Return the x and y factors from the annotations' `declared_size` to the image's actual `size`."""
    width, height, *_ = parse_box([*(declared_size or ()), 0, 0])
    if not (0 < width < math.inf and 0 < height < math.inf) or math.isnan(size[0]):
        return 1, 1
    if (width, height) != (1, 1) and not math.isclose(width / height, size[0] / size[1], rel_tol=0.02):
        raise InputError(
            f"{name} declares {image} as {width:g}×{height:g}, but it is {size[0]}×{size[1]}. "
            "The aspect ratios differ, so its boxes belong to another image."
        )
    return size[0] / width, size[1] / height


def read_width_and_height(file: File | None) -> tuple[float, float]:
    """Return NaN for an unreadable file. Its boxes are kept, so that decoding reports it with the other failures."""
    if file is not None:
        with suppress(InputError), Raster(file) as raster:
            return raster.size[1], raster.size[0]
    return math.nan, math.nan
