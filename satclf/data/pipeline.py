"""The one `tf.data` input pipeline: sampled indices, gather, augmentation, prefetch."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from satclf.data.collection import ChipCollection
from satclf.data.orientation import get_pixel_order

PREFETCH_BATCHES = 2

skip_autograph = tf.autograph.experimental.do_not_convert  # Converting a function takes longer than a short epoch.


def create_dataset(
    chips: ChipCollection,
    sample_epoch: Callable[[], tuple[np.ndarray, np.ndarray]],
    batch_size: int,
    orientation_count: int,
    one_hot: bool,
    epoch_length: int | None = None,
) -> tf.data.Dataset:
    """Return batches of float32 pixels and labels.

    Args:
        chips: The chips to read.
        sample_epoch: Returns an epoch's chip indices and their orientations. Each iteration calls it once.
        batch_size: The chips in a batch.
        orientation_count: The orientations are below it.
        one_hot: Give one-hot labels in place of indices.
        epoch_length: The index count of every epoch, if it is constant.
    """
    chips.decode()
    dtype = chips.get_value_dtype()
    label_dtype, label_shape = "float32" if chips.is_multilabel else "int64", (None, *chips.labels.shape[1:])

    def split_epoch(_: tf.Tensor) -> tf.data.Dataset:
        columns = tf.numpy_function(sample_epoch, [], ["int64", "int64"])
        return tf.data.Dataset.from_tensor_slices(tuple(tf.ensure_shape(column, [None]) for column in columns))

    def gather_batch(indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return chips.values(indices).astype(dtype, copy=False), chips.labels[indices].astype(label_dtype)

    def load_batch(indices: tf.Tensor, orientations: tf.Tensor) -> tuple[tf.Tensor, ...]:
        pixels, labels = tf.numpy_function(gather_batch, [indices], [dtype, label_dtype])
        return tf.ensure_shape(pixels, (None, *chips.shape)), tf.ensure_shape(labels, label_shape), orientations

    dataset = tf.data.Dataset.range(1).flat_map(skip_autograph(split_epoch)).batch(batch_size)
    if epoch_length is not None:
        dataset = dataset.apply(tf.data.experimental.assert_cardinality(-(-epoch_length // batch_size)))
    one_hot_width = len(chips.classes) if one_hot and not chips.is_multilabel else 0
    return finish_batches(dataset.map(skip_autograph(load_batch)), orientation_count, one_hot_width)


def finish_batches(batches: tf.data.Dataset, orientation_count: int, one_hot_width: int) -> tf.data.Dataset:
    """Map (pixels, labels, orientations) to augmented float32 pixels and labels, one-hot if there is a width."""

    def finish_batch(pixels: tf.Tensor, labels: tf.Tensor, orientations: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.cast(augment_batch(pixels, orientations, orientation_count), "float32")
        return pixels, tf.one_hot(labels, one_hot_width) if one_hot_width else labels

    return disable_autotuning(batches.map(skip_autograph(finish_batch)).prefetch(PREFETCH_BATCHES))


def disable_autotuning(dataset: tf.data.Dataset) -> tf.data.Dataset:
    """Closing an iterator waits for the autotuner's sleeping thread, which can take seconds in each epoch."""
    options = tf.data.Options()
    options.autotune.enabled = False
    return dataset.with_options(options)


def augment_batch(pixels: tf.Tensor, orientations: tf.Tensor, orientation_count: int) -> tf.Tensor:
    """Put each chip in its orientation, with one gather."""
    if orientation_count == 1:
        return pixels
    _, height, width, band_count = pixels.shape
    orders = np.array([get_pixel_order((height, width), index) for index in range(orientation_count)], "int32")
    pixels = tf.gather(
        tf.reshape(pixels, (-1, height * width, band_count)), tf.gather(orders, orientations), batch_dims=1
    )
    return tf.reshape(pixels, (-1, height, width, band_count))
