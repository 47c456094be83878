"""Recognising the inputs that Keras takes: `(x, y)` pairs, `tf.data` data sets and `PyDataset`s."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from satclf.data.arrays import are_indexed, from_arrays
from satclf.data.tensorflow_check import check_tensorflow_installed

if TYPE_CHECKING:
    from satclf.data.streams import ChipStream


def open_stream(source: Any, classes: Sequence[str] | None = None) -> ChipStream | None:
    """Return a `ChipStream` if `source` is a `tf.data.Dataset` or a `PyDataset`. Its labels may index `classes`."""
    keras, tf = sys.modules.get("keras"), sys.modules.get("tensorflow")  # Neither can exist before these imports.
    if not (keras and isinstance(source, keras.utils.PyDataset)) and not (tf and isinstance(source, tf.data.Dataset)):
        return None
    check_tensorflow_installed("Reading a PyDataset")
    from satclf.data.streams import ChipStream

    return ChipStream(source, classes)


def convert_pair(source: Any, classes: Sequence[str] | None = None) -> Any:
    """Return `Chips` if `source` is a pair of images and labels, and otherwise `source`."""
    is_pair = isinstance(source, tuple) and len(source) == 2 and not isinstance(source[0], str)
    if not is_pair or np.ndim(source[0][:1] if hasattr(source[0], "__getitem__") else 0) < 3 or np.ndim(source[1]) > 2:
        return source
    labels = np.asarray(source[1])
    is_one_hot = labels.ndim == 2 and labels.shape[1] > 1
    return from_arrays(source[0], labels, classes=classes if is_one_hot or are_indexed(classes, labels) else None)
