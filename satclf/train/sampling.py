"""Which chips each epoch has, in which order and orientation."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from satclf.data import Chips
from satclf.data.orientation import apply_orientation, count_orientations
from satclf.tasks import Task
from satclf.train.recipes import Plan

if TYPE_CHECKING:
    import tensorflow as tf

ORIENTATION_STEP = 3  # It is coprime with 8, so a chip takes every orientation before it repeats one.


class Sampler:
    """Epochs of full batches, each about as long as the training set. The last batch is filled from the first.

    Each of an epoch's `plan.segment_count` segments is sampled by the latest uncertainties.
    Its state advances only in `observe`, so a checkpoint does not depend on how far the input pipeline has prefetched.
    """

    is_stream = False

    def __init__(self, chips: Chips, plan: Plan, seed: int) -> None:
        self.chips, self.labels, self.plan, self.batch_size = chips, chips.labels, plan, plan.batch_size
        self.step_count = -(-len(chips) // plan.batch_size)
        self._bounds = sorted({*np.linspace(0, self.step_count, plan.segment_count + 1).astype(int).tolist()})
        self.orientation_count = count_orientations(chips.shape, plan.augment)
        self._task = Task.create(chips.classes, chips.is_multilabel)
        self._rng = np.random.default_rng(seed)
        self._orientations = self._rng.integers(self.orientation_count, size=len(chips))
        self._uncertainty = np.ones(len(chips))
        self._batches = np.zeros((0, plan.batch_size), int)

    def list_segment_starts(self, step: int) -> list[int]:
        """Return the step at which each remaining segment of an epoch starts, or at which it continues."""
        return [step, *(bound for bound in self._bounds[:-1] if bound > step)] if step < self.step_count else []

    def begin_segment(self, start_step: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """Return the chip indices and orientations from `start_step` to its segment's end, a row for each step."""
        first_step, end_step = self._bounds[(index := bisect_right(self._bounds, start_step)) - 1], self._bounds[index]
        if start_step == first_step:
            order, weights = self._rng.permutation(len(self.chips)), 1 + self.plan.focus * self._uncertainty
            weights *= (end_step - first_step) / self.step_count / weights.mean()
            # Systematic sampling: a chip of weight 1.3 appears once or twice, never three times or not at all.
            boundaries = np.floor(np.cumsum(weights[order]) + 0.5).astype(int)
            indices = self._rng.permutation(np.repeat(order, np.diff(boundaries, prepend=0)))
            self._batches = np.resize(indices, (end_step - first_step, self.plan.batch_size))
        batches, current = self._batches[start_step - first_step :], self._orientations.copy()
        orientations = [self._advance_orientations(current, batch) for batch in batches]
        self._segment = batches, np.array(orientations, int).reshape(batches.shape)
        return self._segment

    def create_dataset(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        """Return one worker's batches. Each iteration reads the segment that was last begun."""
        from satclf.data.pipeline import create_dataset  # It imports TensorFlow.

        def sample_shard() -> tuple[np.ndarray, np.ndarray]:
            shards = (np.split(array, context.num_input_pipelines, axis=1) for array in self._segment)
            indices, orientations = (shard[context.input_pipeline_id].ravel() for shard in shards)
            return indices, orientations

        batch_size = context.get_per_replica_batch_size(self.plan.batch_size)
        return create_dataset(self.chips, sample_shard, batch_size, self.orientation_count, one_hot=True)

    def compute_digest(self) -> str:
        return self.chips.compute_digest()

    def observe(self, batch: np.ndarray, probabilities: np.ndarray) -> None:
        """Record a finished step. A chip whose label is very improbable may be mislabelled, and is not favoured."""
        self._advance_orientations(self._orientations, batch)
        label_probabilities = self._task.get_label_probabilities(self.chips.labels[batch], probabilities)
        self._uncertainty[batch] = np.interp(label_probabilities, [0.05, 0.2, 0.5, 0.9], [0, 1, 1, 0])

    def iter_recent_batches(self, count: int) -> Iterator[np.ndarray]:
        """Yield the pixels of this segment's first `count` batches."""
        for batch in self._batches[:count]:
            chips = zip(self.chips.values(batch)[:, None], self._orientations[batch].tolist(), strict=True)
            yield np.concatenate([apply_orientation(chip, orientation) for chip, orientation in chips])

    def get_state(self) -> dict[str, np.ndarray]:
        """Return the state under its stored keys."""
        rng_state = np.array(json.dumps(self._rng.bit_generator.state))
        return {"random": rng_state, "turns": self._orientations, "doubt": self._uncertainty, "batches": self._batches}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._rng.bit_generator.state = json.loads(str(state["random"]))
        self._orientations, self._uncertainty, self._batches = state["turns"], state["doubt"], state["batches"]

    def _advance_orientations(self, orientations: np.ndarray, batch: np.ndarray) -> np.ndarray:
        orientations[batch] = (orientations[batch] + ORIENTATION_STEP) % self.orientation_count
        return np.asarray(orientations[batch])
