"""Chips as explicit windows of rasters."""

import os
from collections.abc import Sequence

import numpy as np
import pandas as pd

from satclf.data.collection import ChipCollection
from satclf.data.records import Records
from satclf.data.sources import WindowSource
from satclf.raster import Location, Raster


def create_window_records(scenes: Sequence[Location], boxes: np.ndarray) -> Records:
    """Return a record per box of left, top, right and bottom. Its id is the scene's name and the box."""
    names = {scene: os.path.basename(str(scene)) for scene in dict.fromkeys(scenes)}
    if len(set(names.values())) < len(names):
        names = {scene: str(scene) for scene in names}
    ids = [f"{names[scene]}#{','.join(map(str, box))}" for scene, box in zip(scenes, boxes.tolist(), strict=True)]
    return Records(pd.DataFrame({"id": ids}), WindowSource(scenes, boxes))


def list_windows(chips: ChipCollection) -> np.ndarray:
    """Return the left, top, right and bottom of the pixels that each chip shows, or zeros for a whole raster."""
    source, spec = chips.store.source, chips.store.spec
    if isinstance(source, WindowSource):
        return np.asarray(source.boxes[chips.rows])
    boxes = np.zeros((len(chips.store.row_info), 4), int)
    for location, rows in source.group_rows(chips.rows.tolist()) if source.boxes.size else ():
        with Raster(location) as raster:
            for row in rows:
                if window := source.get_window(row, raster.size, spec.size, spec.margin):
                    boxes[row] = window.left, window.top, window.left + window.width, window.top + window.height
    return boxes[chips.rows]


def list_locations(chips: ChipCollection) -> list[Location]:
    """Return each chip's raster. The list is empty for arrays."""
    files = chips.store.source.files
    return [files[row] for row in chips.rows.tolist()] if files else []
