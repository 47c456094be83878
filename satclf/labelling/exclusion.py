"""Finding the chips of a pool that earlier rounds have covered."""

from collections.abc import Sequence

import numpy as np

from satclf.data import Chips
from satclf.data.fingerprints import compute_fingerprints
from satclf.data.footprints import measure_footprints


def find_excluded_chips(pool: Chips, earlier_rounds: Sequence[Chips]) -> np.ndarray:
    """Return a mask of the pool's chips that have the pixels of an earlier chip, or are windows that overlap one."""
    if not earlier_rounds:
        return np.zeros(len(pool), bool)
    mask = np.isin(compute_fingerprints(pool), np.concatenate(list(map(compute_fingerprints, earlier_rounds))))
    if pool.store.source.boxes.size:
        pairs = measure_footprints(Chips.concatenate([pool, *earlier_rounds])).find_overlapping_pairs()
        mask[pairs.min(axis=1)[(pairs < len(pool)).sum(axis=1) == 1]] = True
    return mask
