"""The sizes to which `find` resamples a scene, so that objects fill a window as they filled the training chips."""

import math
from collections.abc import Sequence

import numpy as np

from satclf.data.sources import MARGIN
from satclf.raster import Size
from satclf.spec import MAX_ENLARGEMENT, ChipSpec
from satclf.utils import InputError

MAX_SCALE_RATIO = 2**0.5  # Of the longest to the shortest crop that one scale is to detect.


def choose_search_sizes(
    spec: ChipSpec, label: str, object_size: float | Sequence[float] | None, scene_size: Size, file_size: Size
) -> list[Size]:
    """Return a scene size per scale. `scene_size` is at the model's resolution, and `file_size` at the scene's own."""
    chip_length = max(spec.size)
    if object_size is not None:
        margin_factor = 1 + 2 * (MARGIN if spec.margin is None else spec.margin)
        lengths, min_length = np.ravel(object_size), math.ceil(chip_length / margin_factor / MAX_ENLARGEMENT)
        if spec.resolution:
            raise InputError(
                f"object_size is for models trained on boxes, but this model takes {spec.resolution:g} m a pixel. "
                "Give the scene's resolution= (--resolution) instead."
            )
        if not len(lengths) or lengths.dtype.kind not in "iuf" or not all(min_length <= lengths) or np.inf in lengths:
            raise InputError(
                f"object_size must be one or more lengths of at least {min_length} pixels, but is {object_size}."
            )
        sizes = np.outer(chip_length / (lengths * margin_factor), file_size)
    elif label in (ranges := {name: (low, high) for name, low, high in spec.crop_lengths}):
        lengths = np.maximum(divide_length_range(*ranges[label]), chip_length / MAX_ENLARGEMENT)
        sizes = np.outer(chip_length / lengths, scene_size)
    else:
        return [scene_size]
    return sorted({(height, width) for height, width in np.maximum(sizes.round(), 1).astype(int).tolist()})


def divide_length_range(low: float, high: float) -> np.ndarray:
    """Return the geometric centres of the fewest equal intervals, of at most `MAX_SCALE_RATIO`, that cover a range.

    >>> divide_length_range(50, 50), divide_length_range(40, 100).round()
    (array([50.]), array([47., 63., 86.]))
    """
    count = max(1, math.ceil(math.log(high / low, MAX_SCALE_RATIO)))
    return np.asarray(low * (high / low) ** ((np.arange(count) + 0.5) / count))
