"""Cross-validation: a score from every labelled chip, and then a model that is trained on all of them."""

import warnings
from contextlib import nullcontext
from dataclasses import replace

import keras
import numpy as np

from satclf.data import Chips, splits
from satclf.eval import Report, calibration, score
from satclf.inference import Predictions, get_predictor
from satclf.inference.conforming import conform_labelled_chips
from satclf.models.builder import get_spec
from satclf.train.continuation import find_unseen_chips
from satclf.train.fitting import FitConfig, Result, train_model
from satclf.train.model_setup import is_pixel_model, restore_model
from satclf.train.run_directory import RunDirectory
from satclf.utils import InputError, Notice, emit_notice, format_list

MAX_FOLD_COUNT, DEFAULT_FOLD_COUNT, DEFAULT_PIXEL_FOLD_COUNT = 100, 3, 5
NO_FOLD = MAX_FOLD_COUNT
MIN_TRAINING_FRACTION = 0.2  # What a fold must keep for training, without the chips that overlap it.


def assign_folds(
    chips: Chips, folds: int | None, seed: int, by: str | None, is_known: np.ndarray | None = None
) -> splits.Assignment:
    """Assign the chips to `folds` folds; or by default to three, five for pixels, or as many as their groups fill.

    The chips of `is_known`, which the starting model was trained on, get the index `NO_FOLD` and are never held out.
    """
    fold_count = (DEFAULT_PIXEL_FOLD_COUNT if chips.is_per_pixel else DEFAULT_FOLD_COUNT) if folds is None else folds
    if fold_count not in range(2, MAX_FOLD_COUNT + 1):
        raise InputError(f"folds must be a whole number from 2 to {MAX_FOLD_COUNT}, but is {fold_count}.")
    if by is None and "split" in chips.table and chips.table["split"].isin(splits.SPLIT_NAMES[1:]).any():
        raise InputError(
            "These chips have a predefined split, and folds would train on its test chips. "
            "To ignore that split, pass by= (--split-by) or chips.drop_split()."
        )
    fractions = np.full(fold_count, 1 / fold_count)
    assignment = unseen_assignment = splits.partition_chips(chips, fractions, seed, by, drop_overlaps=False)
    indices, is_unseen = np.full(len(chips), NO_FOLD), find_unseen_chips(chips, is_known, assignment)
    if not is_unseen.any():
        raise InputError("The model knows all these chips, so no fold can score it. Add labels, or train a new model.")
    if not is_unseen.all():
        unseen_assignment = splits.partition_chips(chips[is_unseen], fractions, seed, by, drop_overlaps=False)
    filled_folds, indices[is_unseen] = np.unique(unseen_assignment.indices, return_inverse=True)
    if len(filled_folds) < (folds or 2):
        unit_name = splits.UNIT_NAMES[assignment.method]
        raise InputError(
            f"There are only enough {unit_name} for {len(filled_folds)} of {fold_count} folds. "
            "Add labels elsewhere, or use fewer folds."
        )
    return replace(assignment, indices=indices)


def find_training_mask(folds: splits.Assignment, fold: int) -> np.ndarray:
    """Return a mask of the chips that are not in `fold`, and overlap none that is."""
    is_held_out, pairs = folds.indices == fold, folds.overlapping_pairs
    mask = ~is_held_out
    mask[pairs[is_held_out[pairs].any(axis=1)]] = False
    return np.asarray(mask)


def train_with_folds(
    model: str | keras.Model,
    chips: Chips,
    folds: splits.Assignment,
    config: FitConfig,
    directory: RunDirectory,
    all_orientations: bool,
) -> tuple[Result, Report]:
    """Return the model of all the chips, calibrated on the out-of-fold predictions, and the report of those."""
    scored_folds = folds.indices[is_scored := folds.indices != NO_FOLD]
    chips, fold_config, fold_count = chips.drop_split(), replace(config, calibrate=False), scored_folds.max() + 1
    masks = [find_training_mask(folds, fold) for fold in range(fold_count)]
    chunks, alerts = [], []
    if config.refinement:  # The folds together refine for as long as the final model does.
        fold_config = replace(fold_config, refinement=config.refinement.shorten(1 / fold_count))
    if not isinstance(model, str) and not getattr(model, "built", False):
        raise InputError("folds needs a name or a built Keras model, to restore its weights. Give it a keras.Input.")
    is_too_dense = np.mean(masks) < MIN_TRAINING_FRACTION or any(
        len(np.unique(chips.labels[mask])) < 2 for mask in masks
    )
    if is_pixel_model(model) and is_too_dense:
        masks = [folds.indices != fold for fold in range(fold_count)]
        alerts.append(
            "The labels are so close together that the folds share context pixels. The metrics are optimistic."
        )
    is_present = np.array([chips[mask].count_classes() > 0 for mask in masks])
    if (is_present.sum(axis=1) < 2).any():
        raise InputError(
            f"With folds={fold_count}, a fold's training chips have under two classes. Add labels or folds."
        )
    if rare_labels := np.flatnonzero(~is_present.all(axis=0) & (chips.count_classes() > 0)).tolist():
        names = format_list(chips.classes[label] for label in rare_labels)
        emit_notice(f"{names}: too few {splits.UNIT_NAMES[folds.method]} to be trained on in every fold.")
    for fold, mask in enumerate(masks):
        restoration = nullcontext() if isinstance(model, str) else restore_model(model)  # Each fold starts equal.
        with restoration, warnings.catch_warnings(action="ignore", category=Notice):
            result = train_model(model, chips[mask], None, fold_config, RunDirectory(None, False))
            held_out = conform_labelled_chips(chips[folds.indices == fold], get_spec(result.model))
            predictions = get_predictor(result.model).predict_chips(
                held_out, all_orientations=all_orientations, embeddings=True
            )
            reference = calibration.predict_reference(result.model, chips[mask])
            chunks.append(calibration.measure_distances(result.model, reference, predictions))
            alerts += [f"Fold {fold + 1}: {result.failure}"] if result.failure else []
    out_of_fold = Predictions.concatenate(chunks).take(np.argsort(np.argsort(scored_folds, kind="stable")))
    result = train_model(model, chips, None, replace(config, calibrate=False), directory)
    train = conform_labelled_chips(chips, get_spec(result.model))
    conformed, probabilities = train[is_scored], out_of_fold.probabilities
    if config.calibrate:
        reference = calibration.predict_reference(result.model, train)
        fitted = calibration.calibrate_held_out(result.model, reference, out_of_fold, conformed, config.precision)
        probabilities = get_spec(result.model).task.apply_temperature(probabilities, fitted.temperature)
    report = score(conformed.labels, probabilities, get_spec(result.model).task)
    report.model, report.alerts = result.model, alerts
    report.chips = conformed.replace(table=conformed.table.assign(fold=scored_folds + 1))
    report.notes.append(
        f"These are the out-of-fold predictions of {fold_count}-fold cross-validation, with a mean of "
        f"{np.mean([mask.sum() for mask in masks]):,.0f} training chips a fold. "
        f"The model ({result.model.name}) was then trained on all {len(chips):,}."
    )
    if fold_config.refinement:
        report.notes.append(f"Each fold had only {fold_config.refinement}, so the metrics are pessimistic.")
    return result, report
