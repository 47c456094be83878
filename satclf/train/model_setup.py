"""Bringing a model and its chips into agreement before training."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from satclf import models
from satclf.backend.initialisers import initialise_on_host
from satclf.data import Chips
from satclf.data.statistics import compute_band_statistics
from satclf.inference.conforming import conform_chips, describe_chips
from satclf.models.builder import get_boundary_layers, get_spec, is_satclf_model, set_spec
from satclf.models.mixed_precision import set_float32_policy
from satclf.models.transfer import assign_rgb_filters
from satclf.raster import has_band_names
from satclf.tasks import Task
from satclf.utils import InputError, emit_notice, format_list

BALANCE_STRENGTH = 0.75  # Below 1, because label smoothing and the oversampling of hard chips do a part of it.
MAX_MARGIN_FRACTION = 0.7
STATISTICS_VALUES = 2**24  # Enough for three significant digits.


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Make the initial weights of layers repeatable. Keras draws their seeds from `random`."""
    state = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(state)


@contextmanager
def restore_model(model: keras.Model, *error_types: type[Exception]) -> Iterator[None]:
    """Restore the model's weights and spec if the block raises one of `error_types`; with none given, always."""
    weights = model.get_weights()
    spec = get_spec(model) if is_satclf_model(model) else None
    must_restore = not error_types
    try:
        yield
    except error_types:
        must_restore = True
        raise
    finally:
        if must_restore:
            if spec:
                set_spec(model, spec)
            model.set_weights(weights)


def resolve_model(model: str | keras.Model, chips: Chips, normalise: bool, options: Mapping[str, Any]) -> keras.Model:
    """Return the satclf model for an architecture name or any Keras classifier."""
    if isinstance(model, str):
        with initialise_on_host():
            return models.build(
                model, chips.shape, Task.create(chips.classes, chips.is_multilabel), chips.bands, **options
            )
    if not isinstance(model, keras.Model):
        raise InputError(f"model must be a name or a Keras model, but is a {type(model).__name__}.")
    set_float32_policy(model, recursive=True)
    if is_satclf_model(model):
        return model
    if len(input_shape := getattr(model, "input_shape", (None,) * 4)[1:]) != 3:
        raise InputError(f"The network must take (height, width, bands), but takes {input_shape}.")
    return models.wrap(
        model,
        [length or default for length, default in zip(input_shape, chips.shape, strict=True)],
        chips.classes,
        normalise,
        chips.is_multilabel,
    )


def is_pixel_model(model: object) -> bool:
    if isinstance(model, keras.Model):
        return is_satclf_model(model) and get_spec(model).input.is_per_pixel
    return model == "pixel"


def is_trained(model: keras.Model) -> bool:
    """Return whether training is fine-tuning: of a pretrained backbone, or of a model that was trained before."""
    constant_at_start = ("seen", "moving_mean", "bias", "beta")
    return any(weight.name in constant_at_start and np.ptp(weight.numpy()) > 0 for weight in model.weights)


def adopt_classes(model: keras.Model, train: Chips) -> Chips:
    """Name the model's classes if it has only their count, and drop its calibration. Return `train` in its classes."""
    task = (spec := get_spec(model)).task
    if task.has_default_names and not set(train.classes) <= set(task.classes):
        if len(train.classes) != len(task.classes):
            raise InputError(
                f"The model has {len(task.classes)} classes, but the chips have {len(train.classes)} "
                f"({format_list(train.classes)}). Build it with classes=chips.classes."
            )
        task = Task.create(train.classes, task.is_multilabel)
    task = Task.create(task.classes, task.is_multilabel or train.is_multilabel)
    if task.is_multilabel and get_boundary_layers(model)[1].input[1].shape[-1] == 1:
        raise InputError("The model has one logit, but each tag needs its own. Build it with multilabel=True.")
    train = (train.as_tags() if task.is_multilabel else train).with_classes(task.classes)
    if absent_classes := [task.classes[label] for label in np.flatnonzero(train.count_classes() == 0)]:
        emit_notice(
            f"There are no training chips of {format_list(absent_classes)}, so the model cannot learn that class."
        )
    set_spec(model, replace(spec, task=task, calibration=None))
    return train


def adopt_input(model: keras.Model, chips: Chips, standardise: bool) -> Chips:
    """Record the chips' form and statistics in the model, and return them conformed to it.

    The model keeps whatever the chips do not state. Once trained, it also keeps its units and its scaling.
    """
    old = (spec := get_spec(model)).input
    chips = conform_chips(chips, replace(spec, input=replace(old, resolution=None)))  # Points keep their resolution.
    chips.decode()
    new = replace(describe_chips(chips), is_size_fixed=old.is_size_fixed, is_per_pixel=old.is_per_pixel)
    if not has_band_names(old.bands) and not old.file_bands:
        new = replace(new, bands=chips.store.spec.bands)
    if spec.statistics is None:
        assign_rgb_filters(model, new.bands, new.sensor)
        chips = chips.replace(conversion=None)
        new = replace(new, nodata=chips.nodata)
    else:
        new = replace(new, nodata=old.nodata, units=old.units or (None if chips.conversion else new.units))
    if not new.resolution:
        new = replace(new, resolution=old.resolution, aspect=old.aspect)
    if old.sensor and new.sensor != old.sensor:  # The model's band names still follow its own sensor.
        new = replace(new, sensor=old.sensor, file_bands=() if new.sensor else new.file_bands)
    set_spec(model, replace(spec, input=new))
    statistics = compute_band_statistics(chips.sample(max_values=STATISTICS_VALUES).batches(), len(new.bands))[0]
    get_boundary_layers(model)[0].adapt(statistics, standardise or not (chips.dtype == "uint8" or statistics.is_8_bit))
    return chips.replace(bands=list(new.bands), conformed_to=new)


def balance_classes(model: keras.Model, labels: np.ndarray, enabled: bool) -> None:
    """Remove the training class frequencies from the predictions by logit offsets. Oversampling would overfit."""
    class_count = len(models.classes_of(model))
    # Tags need no offsets, since they have thresholds.
    counts = np.bincount(labels, minlength=class_count) if labels.ndim == 1 else np.ones(class_count)
    offsets = BALANCE_STRENGTH * np.log(counts.max() / np.where(counts > 0, counts, counts.max()))
    # Label smoothing of 0.1 limits the top logit's lead to this margin. A larger offset would win on every chip.
    max_offset = MAX_MARGIN_FRACTION * np.log(1 + 9 * len(counts))
    offsets = enabled * offsets * max_offset / max(offsets.max(), max_offset)
    get_boundary_layers(model)[1].offsets.assign(offsets.astype("float32"))
