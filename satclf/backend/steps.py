"""What the training loop needs from a backend's gradient step."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np

from satclf.backend import Tensor
from satclf.data import Chips

type LossFunction = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]  # From pixels and targets to `StepOutputs[:2]`.


class StepOutputs(NamedTuple):
    """The loss and the probabilities are from before the update. Converting one to NumPy waits for the step."""

    loss: Tensor
    probabilities: Tensor
    targets: Tensor


class BatchSource(Protocol):
    """The part of a sampler that a step reads. If it `is_stream`, its batches come only from `create_dataset`."""

    chips: Chips
    batch_size: int
    orientation_count: int
    is_stream: bool

    def create_dataset(self, context: Any) -> Any:
        """Return a `tf.data.Dataset` of the segment's pixels and targets, for a `tf.distribute.InputContext`."""


class GradientStep(Protocol):
    """Updates a model's and an optimiser's variables.

    Attributes:
        max_pending_steps: How many steps to start before reading the outputs of the first, to keep the device busy.
    """

    max_pending_steps: int

    def iter_batches(self, indices: np.ndarray, orientations: np.ndarray) -> Iterator[tuple[Any, ...]]:
        """Yield the arguments of each call, for the segment of an epoch that the sampler has just begun."""

    def __call__(self, *batch: Any) -> StepOutputs: ...
