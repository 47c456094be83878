"""A user's `tf.data.Dataset` or `PyDataset`, read as a stream and never held in memory whole."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from satclf.data.arrays import are_indexed, from_arrays
from satclf.data.chips import Chips
from satclf.data.collection import CHUNK_BYTES
from satclf.data.fingerprints import hash_pixels
from satclf.data.pipeline import disable_autotuning, skip_autograph
from satclf.data.pixel_cache import get_memory_limit
from satclf.utils import InputError, format_list

IMAGE_KEYS, LABEL_KEYS = ("image", "images", "pixels", "sentinel2", "x"), ("label", "labels", "y")

CONVERSION_BATCH_SIZE = 32


@dataclass
class StreamSurvey:
    """What one pass over a stream found. `labels` has every chip's, in the order of that pass."""

    sample: Chips
    labels: np.ndarray
    fingerprints: np.ndarray


class ChipStream:
    """`examples` has one (pixels, label) per chip, with the label -1 if there is none.

    The elements of the source, batched or not, are images, (image, label) pairs, or dicts as in TFDS. Labels are
    integers or one-hot. Images of unequal sizes are resized to the first one's.
    """

    def __init__(self, source: tf.data.Dataset | keras.utils.PyDataset, classes: Sequence[str] | None) -> None:
        dataset = source if isinstance(source, tf.data.Dataset) else _convert_py_dataset(source)
        if dataset.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise InputError("The data set repeats for ever. Remove .repeat(): satclf iterates over the epochs itself.")
        is_py_dataset, dataset = dataset is not source, dataset.map(skip_autograph(_select_components))
        if (first := next(dataset.take(1).as_numpy_iterator(), None)) is None:
            raise InputError("The data set is empty.")
        image_shape, static_shape = first[0].shape, dataset.element_spec[0].shape
        is_batched = (
            is_py_dataset
            or len(image_shape) == 4
            or (
                len(image_shape) == 3
                and static_shape.rank
                and static_shape[0] is None
                and static_shape[1:].is_fully_defined()
            )
        )
        chip_shape, label_shape = (array.shape[bool(is_batched) :] for array in (*first, np.zeros(()))[:2])
        if len(chip_shape) not in (2, 3) or len(label_shape) > 1:
            shapes = [array.shape for array in first]
            raise InputError(f"Expected images of shape (height, width, bands) and one label each, but got {shapes}.")
        self.shape = (*chip_shape, 1)[:3]
        self.has_labels, self._one_hot_width = len(first) > 1, label_shape[0] if label_shape > (1,) else 0
        self._classes = getattr(source, "class_names", None)  # `image_dataset_from_directory` sets it.
        if not self._classes and (self._one_hot_width or are_indexed(classes, np.zeros(0))):
            self._classes = classes
        dataset = dataset.map(
            skip_autograph(
                lambda *tensors: tuple(
                    tf.ensure_shape(tensor, [None] * array.ndim) for tensor, array in zip(tensors, first, strict=True)
                )
            )
        )
        if not is_batched:  # Converting each chip alone would take longer than reading it.
            dataset = dataset.batch(CONVERSION_BATCH_SIZE if static_shape.is_fully_defined() else 1)
        self.examples = dataset.map(skip_autograph(self._convert_batch)).unbatch()

    def iter_chunks(self) -> Iterator[Chips]:
        """Yield all the chips, in order, in chunks that fit in memory."""
        start = 0
        for pixels, labels in self._iter_batches():
            yield self._create_chips(pixels, labels, range(start, start := start + len(labels)))

    def survey(self, max_bytes: int, min_class_count: int = 0) -> StreamSurvey:
        """Read every chip once. Keep a uniform sample of about `max_bytes`, and `min_class_count` of each class."""
        capacity, rng = max(64, max_bytes // (4 * int(np.prod(self.shape)))), np.random.default_rng(0)
        all_labels, fingerprints, class_counts = [], [], Counter[int]()
        kept: list[tuple[np.ndarray, ...]] = []
        for pixels, labels in self._iter_batches():
            all_labels.append(labels)
            fingerprints.append(hash_pixels(pixels))
            priorities = rng.random(len(labels))
            for index, label in enumerate(labels.tolist()):
                class_counts[label] += 1
                priorities[index] -= class_counts[label] <= min_class_count
            kept.append((priorities, pixels, labels))
            if sum(len(chunk[0]) for chunk in kept) > 1.5 * capacity:
                kept = [_keep_lowest(kept, capacity)]
        _, pixels, labels = _keep_lowest(kept, capacity)
        labels_seen = np.concatenate(all_labels)
        return StreamSurvey(
            self._create_chips(pixels, labels, range(len(labels)), labels_seen.max()),
            labels_seen,
            np.concatenate(fingerprints),
        )

    def load_all(self) -> Chips:
        """Return every chip, for a call that needs random access."""
        survey = self.survey(get_memory_limit())
        if len(survey.sample) < len(survey.labels):
            raise InputError(
                f"This call holds its input in memory, where {len(survey.sample):,} of these chips fit. Pass fewer."
            )
        return survey.sample

    def _iter_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        batches = self.examples.batch(max(1, CHUNK_BYTES // (16 * int(np.prod(self.shape))))).prefetch(1)
        for pixels, labels in disable_autotuning(batches).as_numpy_iterator():
            if labels.min() < -1:
                raise InputError(
                    "Labels must be whole numbers from -1, or one-hot rows. Give several tags a chip as an (x, y) pair."
                )
            yield pixels, labels

    def _create_chips(self, pixels: np.ndarray, labels: np.ndarray, ids: range, max_label: int = 0) -> Chips:
        class_count = max(self._one_hot_width, max_label + 1, labels.max() + 1)
        return from_arrays(
            pixels, labels, classes=self._classes or [str(index) for index in range(class_count)], ids=ids
        )

    def _convert_batch(self, images: tf.Tensor, labels: Any = None) -> tuple[tf.Tensor, tf.Tensor]:
        images = tf.ensure_shape(images if images.shape.rank == 4 else images[..., None], (None,) * 3 + self.shape[2:])
        images = tf.cond(
            tf.reduce_all(tf.shape(images)[1:] == self.shape),
            lambda: tf.cast(images, "float32"),
            lambda: tf.image.resize(images, self.shape[:2], antialias=True),
        )
        values = tf.fill(tf.shape(images)[:1], -1.0) if labels is None else tf.cast(labels, "float32")
        if self._one_hot_width:  # -2 marks an invalid label.
            is_valid = (abs(tf.reduce_sum(values, 1) - 1) < 0.01) & (tf.reduce_max(values, 1) > 0.5)
            values = tf.where(is_valid, tf.cast(tf.argmax(values, 1), "float32"), -2.0)
        values = tf.reshape(tf.where(values == tf.round(values), values, -2.0), [-1])
        return tf.ensure_shape(images, (None, *self.shape)), tf.cast(values, "int64")


def _keep_lowest(chunks: Sequence[tuple[np.ndarray, ...]], count: int) -> tuple[np.ndarray, ...]:
    """Return the `count` rows of lowest priority, and all of negative priority, in their order."""
    priorities, *arrays = map(np.concatenate, zip(*chunks, strict=True))
    keep_mask = (priorities.argsort().argsort() < count) | (priorities < 0)
    return tuple(array[keep_mask] for array in (priorities, *arrays))


def _select_components(*element: Any) -> tuple[tf.Tensor, ...]:
    """Return the image and any label of a data set element."""
    if len(element) == 1 and isinstance(element[0], dict):
        images, labels = ([element[0][key] for key in keys if key in element[0]] for keys in (IMAGE_KEYS, LABEL_KEYS))
        if len(images) != 1:
            raise InputError(
                f"The data set has the features {format_list(element[0], 20)}. Map it to (image, label) pairs."
            )
        element = (*images, *labels[:1])
    if len(element) > 2 or not all(isinstance(tensor, tf.Tensor) and tensor.dtype != tf.string for tensor in element):
        raise InputError("The data set must yield images or (image, label) pairs of numbers, without sample weights.")
    return element


def _convert_py_dataset(source: keras.utils.PyDataset) -> tf.data.Dataset:
    if source.num_batches is None:
        raise InputError("The PyDataset is infinite. Give it a __len__ or num_batches.")

    def get_batch(index: int) -> Any:
        batch = source[index]
        return (
            keras.tree.map_structure(np.asarray, batch)
            if isinstance(batch, dict)
            else tuple(map(np.asarray, batch if isinstance(batch, tuple | list) else [batch]))
        )

    def iter_batches() -> Iterator[Any]:
        source.on_epoch_begin()
        yield from map(get_batch, range(source.num_batches))
        source.on_epoch_end()

    signature = keras.tree.map_structure(lambda array: tf.TensorSpec([None] * array.ndim, array.dtype), get_batch(0))
    return tf.data.Dataset.from_generator(iter_batches, output_signature=signature)
