"""Epochs over a user's stream, through the same augmentation as chips in memory."""

import numpy as np
import tensorflow as tf

from satclf.data import Chips
from satclf.data.pipeline import finish_batches, skip_autograph
from satclf.data.pixel_cache import get_memory_limit
from satclf.data.streams import ChipStream, StreamSurvey
from satclf.train.recipes import Plan
from satclf.train.sampling import Sampler
from satclf.utils import InputError, normalise_name

SHUFFLE_BUFFER_CHIPS = 1024  # Enough for a stream that is not sorted by class.


class StreamSampler(Sampler):
    """Each epoch reads the stream again, so its own shuffling and augmentation apply.

    A stream has no random access, so uncertain chips are not oversampled, and the last partial batch is dropped.
    `chips` is the survey's sample, conformed to the model.
    """

    is_stream = True

    def __init__(self, stream: ChipStream, survey: StreamSurvey, chips: Chips, plan: Plan, seed: int) -> None:
        super().__init__(chips, plan, seed)
        index_by_name = {normalise_name(name): index for index, name in enumerate(chips.classes)}
        self._label_map = np.array([index_by_name.get(normalise_name(name), -1) for name in survey.sample.classes])
        self.labels = self._label_map[survey.labels[survey.labels >= 0]]
        self._stream, self._epoch_arguments = stream, np.zeros(2, "int64")
        self._has_unlabelled = len(self.labels) < len(survey.labels)
        self.step_count = max(1, len(self.labels) // plan.batch_size)
        expected_change_rate = 1 - np.square(np.bincount(self.labels) / len(self.labels)).sum()
        is_sorted = np.mean(np.diff(self.labels) != 0) < expected_change_rate / 2
        capacity = max(plan.batch_size, get_memory_limit() // (4 * int(np.prod(stream.shape))))
        if is_sorted and len(self.labels) > capacity:
            raise InputError(
                f"The data set is sorted by class, and only {capacity:,} of its {len(self.labels):,} chips fit in a "
                "shuffle buffer. Shuffle its files, or load them with satclf.data.load."
            )
        self._buffer_size = len(self.labels) if is_sorted else min(capacity, SHUFFLE_BUFFER_CHIPS)

    def list_segment_starts(self, step: int) -> list[int]:
        return [step]  # An epoch is one segment.

    def begin_segment(self, start_step: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return a row for each remaining step, with no chip indices."""
        if not start_step:  # These batches of the sample serve for batch statistics, and identify the epoch.
            self._batches = self._rng.integers(len(self.chips), size=(self.step_count, self.plan.batch_size))[:64]
        self._epoch_arguments = np.array([hash(tuple(self._batches[0].tolist())) % 2**31, start_step], "int64")
        return (no_indices := np.zeros((self.step_count - start_step, 0), int)), no_indices

    def create_dataset(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        batch_size, size = context.get_per_replica_batch_size(self.plan.batch_size), self.chips.shape[:2]
        examples = self._stream.examples
        examples = examples.filter(skip_autograph(lambda _, label: label >= 0)) if self._has_unlabelled else examples

        def read_epoch(_: tf.Tensor) -> tf.data.Dataset:
            arguments = tf.ensure_shape(tf.numpy_function(lambda: self._epoch_arguments, [], "int64"), [2])
            shuffled = shuffle_dataset(examples, self._buffer_size, arguments[0] + 1).skip(
                arguments[1] * self.plan.batch_size
            )
            shard = shuffled.shard(context.num_input_pipelines, context.input_pipeline_id)
            seeds = (
                tf.data.Dataset.counter()
                .skip(arguments[1])
                .map(skip_autograph(lambda step: tf.stack([arguments[0], step])))
            )
            return tf.data.Dataset.zip(shard.batch(batch_size, drop_remainder=True), seeds)

        def load_batch(batch: tuple[tf.Tensor, tf.Tensor], seed: tf.Tensor) -> tuple[tf.Tensor, ...]:
            pixels = batch[0] if size == self._stream.shape[:2] else tf.image.resize(batch[0], size, antialias=True)
            if self.chips.shape[2] != self._stream.shape[2]:
                pixels = tf.gather(pixels, self.chips.store.spec.band_indices, axis=-1)
            orientations = tf.random.stateless_uniform([batch_size], seed, 0, self.orientation_count, "int64")
            return pixels, tf.gather(self._label_map, batch[1]), orientations

        batches = tf.data.Dataset.range(1).flat_map(skip_autograph(read_epoch)).map(skip_autograph(load_batch))
        return finish_batches(batches, self.orientation_count, len(self.chips.classes))

    def compute_digest(self) -> str:
        """Describe only what every pass has in common: a stream may shuffle and augment at random."""
        return f"a stream with class counts {np.bincount(self.labels).tolist()} and shape {self._stream.shape}"


def shuffle_dataset(dataset: tf.data.Dataset, buffer_size: int, seed: tf.Tensor) -> tf.data.Dataset:
    """Shuffle by `seed` alone. `Dataset.shuffle` mixes in the global seed, and fails on a tensor if that is 0."""
    specs = tf.nest.flatten(dataset.element_spec)
    variant = tf.raw_ops.ShuffleDataset(
        input_dataset=tf.data.experimental.to_variant(dataset),
        buffer_size=buffer_size,
        seed=seed,
        seed2=seed,
        output_types=[spec.dtype for spec in specs],
        output_shapes=[spec.shape for spec in specs],
    )
    return tf.data.experimental.from_variant(variant, dataset.element_spec)
