"""The lengths of box crops before they are resized to the chip size, from which `find` derives its scales."""

import numpy as np

from satclf.data.collection import ChipCollection, sample_evenly
from satclf.data.sources import BoxSource

QUANTILES = (0.1, 0.9)
MAX_SAMPLE_COUNT = 1024  # Per class.


def measure_crop_lengths(chips: ChipCollection) -> tuple[tuple[str, float, float], ...]:
    """Return each class with the `QUANTILES` of its crops' longer edges, in source pixels. Only boxes have any."""
    source, spec, image_size = chips.store.source, chips.store.spec, chips.store.header.size
    if type(source) is not BoxSource:
        return ()
    entries = []
    for index, name in enumerate(chips.classes):
        if len(rows := chips.rows[chips.labels[:, index] == 1 if chips.is_multilabel else chips.labels == index]):
            rows = rows[np.argsort((source.boxes[rows, 2:] - source.boxes[rows, :2]).max(axis=1))]
            sample = rows[sample_evenly(len(rows), MAX_SAMPLE_COUNT)]
            windows = (source.get_window(row, image_size, spec.size, spec.margin) for row in sample)
            low, high = np.quantile([max(window.height, window.width) for window in windows], QUANTILES).round(1)
            entries.append((name, float(low), float(high)))
    return tuple(entries)
