"""Continuing from a saved model: a head for the new classes, and splits that hold out only chips that are new to it."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import keras
import numpy as np

from satclf.data import Chips, splits
from satclf.data.spatial_blocks import drop_overlapping_chips
from satclf.eval.evaluation import find_training_chips
from satclf.inference.conforming import conform_chips
from satclf.inference.serialization import KERAS_SUFFIXES, SHIPPED_MODELS, load
from satclf.layers import Head
from satclf.models import ARCHITECTURES
from satclf.models.builder import get_boundary_layers, get_spec, is_satclf_model, set_spec
from satclf.tasks import Task
from satclf.train.inputs import HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT
from satclf.train.model_setup import is_pixel_model
from satclf.utils import InputError, PathLike, emit_notice, format_count, format_list, normalise_name

MAX_HELD_OUT_FRACTION = 0.5  # Of the unseen chips, so that a round also trains on its new labels.


def is_saved_model(model: object) -> bool:
    """Return whether `model` is a path or a shipped model's name. An architecture's name takes precedence."""
    if not isinstance(model, str) or model in ARCHITECTURES:
        return isinstance(model, os.PathLike)
    is_path = os.path.dirname(model) or model.endswith(KERAS_SUFFIXES) or os.path.exists(os.path.expanduser(model))
    if not is_path and model not in SHIPPED_MODELS:
        raise InputError(
            f"There is no model {model!r}. Choose from {', '.join(ARCHITECTURES)}; or to continue from a model, "
            f"give a run directory, a model file, {' or '.join(SHIPPED_MODELS)}."
        )
    return True


def load_saved_model(path: PathLike, model_options: Mapping[str, Any] | None) -> keras.Model:
    if model_options:
        raise InputError(f"{path} has its architecture already, so it takes no {format_list(model_options)}.")
    if not isinstance(model := load(path), keras.Model):
        raise InputError(f"{path} is an export, which cannot be trained. Give the .keras or .h5 model.")
    if is_pixel_model(model):
        raise InputError(f'{path} is a pixel model, which always trains from scratch. Train "pixel" on all the labels.')
    return model


def adapt_head(model: keras.Model, chips: Chips) -> keras.Model:
    """Return `model`, or if its classes differ from the chips', its network with a new head.

    A class that both have keeps its weights. The digest is kept too, since the network was trained on those chips.
    """
    if not is_satclf_model(model):
        return model
    spec, (embedding, logits) = get_spec(model), get_boundary_layers(model)[1].input
    old_indices = {normalise_name(name): index for index, name in enumerate(spec.classes)}
    indices = np.array([old_indices.get(normalise_name(name), -1) for name in chips.classes])
    is_unnamed = spec.task.has_default_names and spec.statistics is None
    has_same_classes = len(indices) == len(spec.classes) and (is_unnamed or (indices >= 0).all())
    if has_same_classes and (spec.task.is_multilabel or not chips.is_multilabel):
        return model
    old_layer = next((layer for layer in model.layers if layer.name == "logits"), None)
    if not isinstance(old_layer, keras.layers.Dense) or old_layer.output is not logits or not old_layer.use_bias:
        raise InputError(
            f"The model has the classes {format_list(spec.classes)}, and the chips have {format_list(chips.classes)}. "
            "A wrapped network's last layer cannot be replaced. Build it again, with an output for each class."
        )
    task = Task.create(chips.classes, chips.is_multilabel)
    layer = keras.layers.Dense(len(task.classes), name="logits", dtype="float32")
    head = Head(task.classes, tag_thresholds=task.thresholds, name="head", dtype="float32")
    adapted = keras.Model(model.inputs[0], head([embedding, layer(old_layer.input)]), name=model.name)
    weights, is_shared = layer.get_weights(), indices >= 0
    for new_weight, old_weight in zip(weights, old_layer.get_weights(), strict=True):
        if old_weight.shape[-1] == 1:  # The softmax of [0, z] is the sigmoid of z.
            old_weight = np.concatenate([np.zeros_like(old_weight), old_weight], axis=-1)
        new_weight[..., is_shared] = old_weight[..., indices[is_shared]]
    layer.set_weights(weights)
    # With mostly new classes, the old ground resolution says nothing about the new chips.
    chip_spec = spec.input if is_shared.mean() > 0.5 else replace(spec.input, resolution=None, aspect=1.0, margin=None)
    set_spec(adapted, replace(spec, input=chip_spec, task=task, calibration=None))
    removed_classes = [name for index, name in enumerate(spec.classes) if index not in indices]
    removal = f" It no longer predicts {format_list(removed_classes)}." if removed_classes else ""
    emit_notice(f"The model gets a new head, for {format_list(task.classes, 10)}.{removal}")
    return adapted


def find_known_chips(model: object, chips: Chips) -> np.ndarray:
    """Return a mask of the chips that are in the digest of `model`, which may be anything that `fit` takes."""
    if isinstance(model, keras.Model) and is_satclf_model(model) and not is_pixel_model(model):
        spec = get_spec(model)
        if spec.digest:  # The chips are conformed as `adopt_input` conforms them.
            return find_training_chips(
                conform_chips(chips, replace(spec, input=replace(spec.input, resolution=None))), spec
            )
    return np.zeros(len(chips), bool)


def find_unseen_chips(chips: Chips, is_known: np.ndarray | None, assignment: splits.Assignment) -> np.ndarray:
    """Return a mask of the chips that are not known, and share no ground, duplicate or group with a known chip."""
    if is_known is None or not is_known.any():
        return np.ones(len(chips), bool)
    set_ids = splits.get_constraint_groups(chips, assignment.method)
    is_unseen, pairs = ~np.isin(set_ids, set_ids[is_known]), assignment.overlapping_pairs
    is_unseen[pairs[is_known[pairs].any(axis=1)]] = False
    return np.asarray(is_unseen)


def assign_unseen_splits(
    chips: Chips, is_known: np.ndarray, val: float, test: float, seed: int, by: str | None
) -> splits.Assignment:
    """Do `assign_splits`, with the known chips in the training split. The fractions are kept where possible."""
    if not is_known.any() or not (val >= 0 and test >= 0 and val + test < 1):
        return splits.assign_splits(chips, val, test, seed, by)
    if by is None and splits.has_predefined_split(chips):
        assignment = splits.assign_splits(chips, val, test, seed, by)
        assignment = replace(assignment, indices=np.where(is_known & (assignment.indices == 2), 0, assignment.indices))
    else:
        assignment = _partition_unseen_chips(chips, is_known, val, test, seed, by)
    if not (assignment.indices == 2).any():
        raise InputError(
            f"The model knows {is_known.sum():,} of these {len(chips):,} chips, and none is left for the test. "
            "Add new labels, or train a new model, such as pretrained."
        )
    return assignment


def hold_out_unseen_chips(model: keras.Model, train: Any, val: Any, seed: int) -> tuple[Any, Any]:
    """If `fit` has to hold validation chips out of `train`, select some that the model was not trained on."""
    if val is not None or not isinstance(train, Chips) or "split" in train.table:
        return train, val
    if not (is_known := find_known_chips(model, train := train.labelled())).any():
        return train, val
    fraction = min(HOLDOUT_FRACTION, MAX_HOLDOUT_COUNT / len(train))
    indices = _partition_unseen_chips(train, is_known, fraction, 0, seed, None).indices
    if not (count := int((indices == 1).sum())):
        emit_notice("The model was trained on these chips before, so its calibration will be optimistic. Pass val.")
        return train, val
    emit_notice(f"No validation chips were given, so {format_count(count, 'chip')} new to the model are held out.")
    return train[indices == 0], train[indices == 1]


def _partition_unseen_chips(
    chips: Chips, is_known: np.ndarray, val: float, test: float, seed: int, by: str | None
) -> splits.Assignment:
    assignment = splits.partition_chips(chips, np.array([1 - val - test, val, test]), seed, by)
    indices, is_unseen = np.zeros(len(chips), int), find_unseen_chips(chips, is_known, assignment)
    if is_unseen.any():
        scale = min(1 / is_unseen.mean(), max(1, MAX_HELD_OUT_FRACTION / (val + test)))
        fractions = np.array([1 - scale * (val + test), scale * val, scale * test])
        indices[is_unseen] = splits.partition_chips(chips[is_unseen], fractions, seed, by).indices
    is_dropped = indices < 0
    pairs = assignment.overlapping_pairs[~is_dropped[assignment.overlapping_pairs].any(axis=1)]
    return replace(assignment, indices=np.where(is_dropped, -1, drop_overlapping_chips(indices.clip(0), pairs)))
