"""Listing points, polygons or a label raster again as a model needs them: by pixel, or at its chip size."""

import numpy as np
import pandas as pd
import scipy.spatial

from satclf.data.chips import Chips
from satclf.spec import ChipSpec


def list_for_model(chips: Chips, spec: ChipSpec) -> Chips:
    """Return the labels as the model's training chips were listed, so that those are recognised."""
    return list_labelled_pixels(chips) if spec.is_per_pixel else list_at_size(chips, spec)


def list_at_size(chips: Chips, spec: ChipSpec) -> Chips:
    """Return a whole data set that was loaded with no `size`, cut at the model's; or else the same chips."""
    reload = chips.records.reload
    if (
        not reload
        or reload.keywords["size"]
        or not _is_whole(chips)
        or not all(spec.size)
        or chips.shape[:2] == spec.size
    ):
        return chips
    resized: Chips = reload(size=spec.size)
    return resized if "split" in chips.table else resized.drop_split()


def list_labelled_pixels(chips: Chips) -> Chips:
    """Return a chip around each sampled pixel that these chips label, with its split; or else the same chips."""
    if chips.records.reload is None or not len(chips):
        return chips
    pixels: Chips = chips.records.reload(size=None, per_pixel=True)
    if _is_whole(chips):
        return pixels if "split" in chips.table else pixels.drop_split()
    # A pixel belongs to the nearest chip of its group. Of a divided group, only the pixels inside these chips are kept.
    group_ids = pd.factorize(pd.concat([chips.table["group"], pixels.table["group"]]))[0]
    boxes = np.concatenate([each.store.source.boxes[each.rows] for each in (chips, pixels)])
    half_size = (boxes[0, 2:] - boxes[0, :2]) / 2
    points = np.column_stack([(boxes[:, :2] + boxes[:, 2:]) / 2 / half_size, group_ids * 1e9])
    distances, nearest = scipy.spatial.KDTree(points[: len(chips)]).query(points[len(chips) :], p=np.inf)
    subset_counts, total_counts = (table["group"].value_counts() for table in (chips.table, chips.records.table))
    is_group_whole = pixels.table["group"].map(subset_counts.eq(total_counts)).eq(True).to_numpy()
    pixels = pixels.drop_split()
    if "split" in chips.table:
        pixels = pixels.replace(table=pixels.table.assign(split=chips.table["split"].to_numpy()[nearest]))
    return pixels[is_group_whole | (distances < 1)]


def _is_whole(chips: Chips) -> bool:
    """Return whether these are all the chips that `load` returned, with no split but that of their source."""
    has_other_split = "split" in chips.table and not chips.table["split"].astype(object).equals(
        chips.records.table.reindex(columns=["split"])["split"].iloc[chips.rows].reset_index(drop=True).astype(object)
    )
    return len(chips) == chips.records.loaded_count and not has_other_split
