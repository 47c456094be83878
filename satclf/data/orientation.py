"""Flips and quarter turns, which preserve the label of an overhead image."""

from functools import lru_cache
from typing import Literal

import numpy as np

from satclf.utils import InputError

type Augment = bool | Literal["mirror"]


def count_orientations(shape: tuple[int, ...], augment: Augment = True) -> int:
    """Return how many of the eight orientations apply. A chip that is not square has no quarter turns."""
    if augment not in (True, False, "mirror"):
        raise InputError(f'augment must be True, False or "mirror", but is {augment!r}.')
    return 2 if augment == "mirror" else (8 if shape[0] == shape[1] else 4) if augment else 1


def apply_orientation(chips: np.ndarray, orientation: int) -> np.ndarray:
    """Return an array of shape (chip_count, height, width, bands) in `orientation`."""
    if not orientation:
        return chips
    order = get_pixel_order(chips.shape[1:], orientation)  # A gather is three times as fast as copying a view.
    return chips.reshape(len(chips), len(order)).take(order, axis=1).reshape(chips.shape)


@lru_cache(maxsize=16)
def get_pixel_order(shape: tuple[int, ...], orientation: int) -> np.ndarray:
    """Return flat source indices. The bits of `orientation` flip the columns, flip the rows, and transpose."""
    order = np.arange(np.prod(shape)).reshape(shape)
    order = order[:: -1 if orientation & 2 else 1, :: -1 if orientation & 1 else 1]
    return (order.swapaxes(0, 1) if orientation & 4 else order).ravel()
