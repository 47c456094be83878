"""The training and validation data of a run, from any input that `fit` takes."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import keras
import numpy as np

from satclf.data import Chips, splits
from satclf.data.keras_inputs import convert_pair, open_stream
from satclf.data.pixel_cache import get_memory_limit
from satclf.data.predefined_splits import select_training_chips
from satclf.models.builder import classes_of, is_satclf_model
from satclf.train.recipes import Plan
from satclf.train.sampling import Sampler
from satclf.utils import emit_notice, format_count

if TYPE_CHECKING:
    from satclf.data.streams import ChipStream, StreamSurvey

HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT = 0.1, 2000
MAX_WITHHELD_FRACTION = 0.3  # With the boundary chips.
MIN_HOLDOUT_CLASS_COUNT = 5  # A smaller class keeps all its chips for training.
SAMPLE_BYTES, MIN_SAMPLE_CLASS_COUNT = 2**27, 30  # Of a training stream, for its statistics and class centroids.


@dataclass
class TrainingInputs:
    """For a training stream, `train` is a sample. A validation stream is read once, into `val`."""

    train: Chips
    val: Chips | None
    stream: tuple[ChipStream, StreamSurvey] | None = None
    val_description: str | None = None  # It identifies a validation stream, whose order may differ in each pass.

    @property
    def chip_count(self) -> int:
        return int((self.stream[1].labels >= 0).sum()) if self.stream else len(self.train)

    def create_sampler(self, conformed_train: Chips, plan: Plan, seed: int) -> Sampler:
        if not self.stream:
            return Sampler(conformed_train, plan, seed)
        from satclf.train.stream_sampling import StreamSampler  # It imports TensorFlow.

        return StreamSampler(*self.stream, conformed_train, plan, seed)


def resolve_inputs(model: str | keras.Model, train: Any, val: Any, seed: int, hold_out: bool) -> TrainingInputs:
    classes = classes_of(model) if isinstance(model, keras.Model) and is_satclf_model(model) else None
    if isinstance(val, Chips) and all(map(str.isdecimal, classes or ())):
        classes = tuple(val.classes)  # They name integer labels.
    stream, val_description = open_stream(train, classes), None
    survey = stream and stream.survey(SAMPLE_BYTES, MIN_SAMPLE_CLASS_COUNT)
    train = survey.sample if survey else convert_pair(train, classes)
    if isinstance(train, Chips) and all(map(str.isdecimal, classes or ())):
        classes = tuple(train.classes)
    if val_stream := open_stream(val, classes):
        val_survey = val_stream.survey(get_memory_limit() // 2)
        val, val_description = val_survey.sample, f"a stream of {len(val_survey.labels)} chips"
        if survey and (shared_count := int(np.isin(val_survey.fingerprints, survey.fingerprints).sum())):
            emit_notice(
                f"{format_count(shared_count, 'validation chip')} also occur in the training data set. If both come "
                "from .shuffle() with .take() and .skip(), pass reshuffle_each_iteration=False."
            )
    train, val = resolve_training_chips(train, convert_pair(val, classes), seed, hold_out and not stream)
    if stream and hold_out and not val:
        emit_notice("No chips can be held out of a stream, so the model will not be calibrated. Pass val as well.")
    return TrainingInputs(train, val, (stream, survey) if stream and survey else None, val_description)


def resolve_training_chips(
    train: Chips, val: Chips | None, seed: int, hold_out: bool = True
) -> tuple[Chips, Chips | None]:
    """Return the labelled training chips and the validation chips, which are held out of `train` if there are none."""
    train, val = select_training_chips(train, val)
    train = train.labelled()
    train.require_two_classes()
    if val or not hold_out:
        return train, val
    is_rare = train.count_classes() < MIN_HOLDOUT_CLASS_COUNT
    candidates = np.flatnonzero(
        ~(train.labels[:, is_rare].any(axis=1) if train.is_multilabel else is_rare[train.labels])
    )
    fraction, indices = min(HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT / len(train)), np.zeros(len(train), int)
    for method in (None, "random") if len(candidates) else ():  # Groups may be too few to spare one.
        indices[candidates] = splits.partition_chips(
            train[candidates], np.array([1 - fraction, fraction, 0]), seed, method
        ).indices
        if (indices == 1).any() and np.mean(indices != 0) <= MAX_WITHHELD_FRACTION:
            boundary_clause = f", and {(indices < 0).sum():,} that overlap them dropped" if (indices < 0).any() else ""
            held_out_count = format_count(int((indices == 1).sum()), "training chip")
            emit_notice(f"No validation chips were given, so {held_out_count} are held out{boundary_clause}.")
            return train[indices == 0], train[indices == 1]
    emit_notice("No validation chips were given, and none can be spared, so the model will not be calibrated.")
    return train, None
