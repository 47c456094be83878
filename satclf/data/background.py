"""The class `background` of box data: random boxes whose crops show no annotated object."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import shapely

from satclf.data.readers.boxes import BoxRecords, format_box_id
from satclf.data.records import Records
from satclf.data.sources import MARGIN, BoxSource
from satclf.raster import Size
from satclf.utils import InputError, emit_notice, normalise_name

BACKGROUND = "background"
SAMPLES_PER_BOX = 3
ATTEMPT_COUNT = 16  # Positions per sample. Its size is drawn once, so that rejection does not favour small boxes.
INHERITED_COLUMNS = ["group", "split", "longitude", "latitude"]


def add_background(
    records: Records, classes: Sequence[str | int] | None, chip_size: Size | None, margin: float | None
) -> tuple[Records, Sequence[str | int] | None]:
    """Return `records` and the selected `classes`, each with `background`. Every image gets an equal sample count."""
    if not isinstance(records, BoxRecords) or "label" not in records.table or records.tags is not None:
        raise InputError(
            "background=True (--background) needs bounding boxes with one label each: COCO, xView, Pascal VOC, DOTA, "
            "YOLO or a table of boxes. For other data, omit it and label a class of background chips."
        )
    table, source, images = records.table.reset_index(drop=True), records.source, records.images
    labels = table["label"].map(normalise_name, na_action="ignore")
    if (labels == BACKGROUND).any():
        raise InputError(
            f"The boxes already have the class {BACKGROUND}. Omit background=True (--background), or rename the class."
        )
    names = [name for name in classes or () if normalise_name(str(name)) != BACKGROUND]
    is_selected = labels.isin([normalise_name(str(name)) for name in names]).to_numpy()
    boxes = source.boxes[is_selected] if is_selected.any() else source.boxes
    box_sizes = np.maximum(np.round(boxes[:, 2:] - boxes[:, :2]), 2)
    box_sizes = box_sizes[np.lexsort(box_sizes.T)]  # Sorted, so that the order of the annotations has no effect.
    aspect = np.array(chip_size or (1, 1))[::-1]
    crop_sizes = (
        aspect * (box_sizes / aspect).max(axis=1, keepdims=True) * (1 + 2 * (MARGIN if margin is None else margin))
    )

    first_rows = table.assign(image=images.names[images.indices[images.is_kept]]).sort_values("id")
    first_rows = first_rows.drop_duplicates("image")
    sample_count = -(-SAMPLES_PER_BOX * len(boxes) // len(first_rows))
    annotations_by_image = pd.Series(images.indices).groupby(images.names[images.indices]).indices
    rows, ids, samples = [], [], []
    for row, image in first_rows["image"].items():
        indices, rng = annotations_by_image[image], np.random.default_rng(zlib.crc32(image.encode(errors="replace")))
        choices, image_size = rng.integers(len(boxes), size=sample_count), images.sizes[images.indices[indices[0]]]
        image_samples = _sample_boxes(box_sizes[choices], crop_sizes[choices], image_size, images.boxes[indices], rng)
        rows += [row] * len(image_samples)
        ids += [format_box_id(image, box) for box in image_samples.tolist()]
        samples.append(image_samples)
    if not rows:
        raise InputError(
            "background=True (--background) found no region without a box: the images are too small or fully "
            "annotated. Use whole scenes, not crops of objects, or reduce margin= (--margin)."
        )
    if len(rows) < len(boxes):
        emit_notice(f"The images have space for only {len(rows):,} background chips, against {len(boxes):,} boxes.")
    background = table.loc[rows, table.columns.intersection(INHERITED_COLUMNS)].assign(id=ids, label=BACKGROUND)
    records = replace(
        records,
        table=pd.concat([table, background], ignore_index=True),
        source=BoxSource([*source.files, *(source.files[row] for row in rows)], np.vstack([source.boxes, *samples])),
    )
    return records, None if classes is None else [*names, BACKGROUND]


def _sample_boxes(
    box_sizes: np.ndarray,
    crop_sizes: np.ndarray,
    image_size: np.ndarray,
    obstacles: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return distinct boxes whose crops are inside the image and intersect no obstacle. Sizes are (width, height)."""
    padding = np.ceil((crop_sizes - box_sizes) / 2)[:, None]
    extents = box_sizes[:, None] + 2 * padding
    free_lengths = np.nan_to_num(image_size) - extents  # An unreadable image has no size, and so no sample.
    starts = np.floor(rng.random((len(box_sizes), ATTEMPT_COUNT, 2)) * (free_lengths + 1))
    crops = np.concatenate([starts, starts + extents], axis=-1).reshape(-1, 4)
    is_free = (free_lengths >= 0).all(axis=2).repeat(ATTEMPT_COUNT, axis=1)
    is_free.flat[shapely.STRtree(shapely.box(*obstacles.T)).query(shapely.box(*crops.T))[0]] = False
    corners = (starts + padding)[np.arange(len(starts)), is_free.argmax(axis=1)]
    return np.unique(np.hstack([corners, corners + box_sizes])[is_free.any(axis=1)].astype(int), axis=0)
