"""Evaluation of a model, or of any classifier's probabilities."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from satclf import data
from satclf.data.fingerprints import compute_fingerprints, decode_digest
from satclf.data.keras_inputs import open_stream
from satclf.data.orientation import count_orientations
from satclf.data.predefined_splits import select_evaluation_chips
from satclf.data.relisting import list_for_model
from satclf.eval.perturbations import apply_perturbations
from satclf.eval.report import Report
from satclf.eval.tag_report import TagReport
from satclf.inference import Model, Predictor, get_predictor
from satclf.inference.conforming import conform_labelled_chips
from satclf.inference.drift import Drift, measure_drift
from satclf.inference.prediction import describe_collapse, load_input, predict_stream
from satclf.spec import ModelSpec
from satclf.tasks import Classes, Task
from satclf.utils import InputError, PathLike, emit_notice, format_list


def evaluate(
    model: Model | PathLike,
    chips: data.Chips | data.Source,
    *,
    all_orientations: bool = False,
    robust: bool = False,
    include_training: bool = False,
) -> Report:
    """Evaluate a model on labelled chips, whose classes are matched to the model's by name.

    Args:
        model: A satclf model, a path or name for `satclf.load`, or any built Keras image classifier.
        chips: Held-out `Chips`, or a source for `satclf.data.load`. Of a predefined split, the test chips are used.
            An `(x, y)` pair, a `tf.data.Dataset` or a `keras.utils.PyDataset` works too, and is streamed.
        all_orientations: Average the predictions over flips and 90° rotations, and state that in the report.
        robust: Add the table of `robustness`.
        include_training: Also score the chips that the model was trained or validated on, which it recognises.

    >>> evaluate("ships", satclf.data.from_arrays(np.zeros((2, 80, 80, 3), "uint8"), ["ship", "ship"])).n
    2
    """
    predictor = get_predictor(model)
    spec, conformed = predictor.spec, None
    if stream := None if robust else open_stream(chips, spec.classes):
        predictions, labels, classes, fingerprints = predict_stream(predictor, stream, all_orientations, labelled=True)
        is_scored, notes, alerts = _select_unseen(np.isin(fingerprints, decode_digest(spec.digest)), include_training)
        predictions, labels = predictions.take(is_scored), labels[is_scored]
    else:
        conformed = load_labelled_chips(chips, spec)
        is_scored, notes, alerts = _select_unseen(find_training_chips(conformed, spec), include_training)
        conformed = conformed[is_scored]
        predictions = predictor.predict_chips(conformed, all_orientations=all_orientations)
        labels, classes = conformed.labels, conformed.classes
    report = score(labels, predictions.probabilities, replace(spec.task, classes=tuple(classes)))
    report.model, report.calibration = predictor.model, spec.calibration
    report.chips, report.answers, report.notes, report.alerts = conformed, predictions, notes, alerts
    if (
        labels.ndim == 1
        and np.bincount(labels).max() < 0.8 * len(labels)
        and (message := describe_collapse(report.predictions, classes))
    ):
        report.alerts.append(message)
        emit_notice(message)
    if spec.calibration and (measured_drift := measure_drift(spec, predictions)):
        report.alerts.append(str(measured_drift))
    if robust and conformed:
        report.robustness = _measure_robustness(predictor, conformed)
    if all_orientations:
        report.notes.append(
            f"Each prediction is the mean over {count_orientations((conformed or spec).shape)} orientations."
        )
    return report


def find_training_chips(conformed: data.Chips, spec: ModelSpec) -> np.ndarray:
    """Return a mask of the chips that are in the model's digest, or in a polygon of which some chip is."""
    if not spec.digest:
        return np.zeros(len(conformed), bool)
    is_known, groups = np.isin(compute_fingerprints(conformed), decode_digest(spec.digest)), conformed.table["group"]
    # Which pixels are sampled from a polygon depends on the rest of its file.
    return is_known | groups.isin(groups[is_known].dropna()).to_numpy() if conformed.is_per_pixel else is_known


def _select_unseen(is_known: np.ndarray, include_training: bool) -> tuple[np.ndarray, list[str], list[str]]:
    """Return a mask of the chips to score, with the notes and the alerts that explain it."""
    if not is_known.any():
        return ~is_known, [], []
    subject = (
        f"{is_known.sum():,} of the {len(is_known):,} chips are training, validation or boundary chips of this model"
    )
    if include_training or is_known.all():
        message = f"{subject}. They are scored, so these metrics are optimistic."
        if not include_training:
            emit_notice(message)
        return np.ones_like(is_known), [], [message]
    emit_notice(message := f"{subject}, and are left out. include_training=True (--include-training) scores them.")
    return ~is_known, [message], []


def load_labelled_chips(source: data.Chips | data.Source, spec: ModelSpec) -> data.Chips:
    chips = list_for_model(data.as_chips(source, spec.classes), spec.input)
    return conform_labelled_chips(select_evaluation_chips(chips), spec)


def robustness(model: Model | PathLike, chips: data.Chips | data.Source) -> pd.DataFrame:
    """Return `accuracy` and `macro_f1` on `n` sampled chips, per brightness, contrast, JPEG and rotation perturbation.

    >>> robustness("ships", satclf.data.from_arrays(np.zeros((2, 80, 80, 3), "uint8"), ["ship", "ship"])).shape
    (7, 3)
    """
    chips = load_labelled_chips(chips, (predictor := get_predictor(model)).spec)
    return _measure_robustness(predictor, chips[_select_unseen(find_training_chips(chips, predictor.spec), False)[0]])


def _measure_robustness(predictor: Predictor, conformed: data.Chips) -> pd.DataFrame:
    rows = {}
    for name, perturbed in apply_perturbations(conformed.sample()):
        report = score(perturbed.labels, predictor.predict_chips(perturbed).probabilities, predictor.spec.task)
        rows[name] = {"accuracy": report.accuracy, "macro_f1": report.macro_f1, "n": report.n}
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("change")


def drift(model: Model | PathLike, source: data.Chips | data.Source) -> Drift:
    """Test whether the chips of `source` have drifted from the model's training data. They need no labels.

    >>> bool(drift("eurosat", np.random.default_rng(0).integers(256, size=(20, 64, 64, 3), dtype="uint8")))
    True
    """
    predictor = get_predictor(model)
    return measure_drift(predictor.spec, predictor.predict_chips(load_input(source, predictor.spec)))


def score(labels: Any, probabilities: Any, classes: Classes) -> Report:
    """Return the report of any classifier's probabilities.

    Args:
        labels: Class indices or names, of shape (N,); or tags of 0 and 1, of shape (N, class_count), which are
            predicted from a probability of 0.5.
        probabilities: An array of shape (N, class_count). For two classes, (N,) gives the probability of the second.
        classes: The class names, or the class count.

    >>> score([0, 1, 1], [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]], ["sea", "ship"]).macro_recall
    0.75
    """
    labels, scores = np.asarray(labels), np.asarray(probabilities, float)
    names = list((task := Task.create(classes, multilabel=labels.ndim == 2)).classes)
    if len(names) == 2 and scores.shape[1:] in ((), (1,)):
        scores = np.column_stack([1 - scores, scores])
    if (
        not labels.size
        or scores.shape != (*labels.shape[:1], len(names))
        or labels.shape[1:] not in ((), (len(names),))
    ):
        shapes = f"{labels.shape} and {scores.shape}"
        raise InputError(f"labels and probabilities must have shapes (N,) and (N, {len(names)}), N > 0; got {shapes}.")
    if not np.isfinite(scores).all():
        raise InputError("probabilities must be finite, but contains NaN or infinity.")
    if task.is_multilabel:
        if not np.isin(labels, (0, 1)).all():
            raise InputError("labels of shape (N, class_count) must be 0 and 1.")
        return TagReport(labels.astype("int8"), scores, names, tag_thresholds=task.thresholds)
    is_numeric = labels.dtype.kind in "uifb"  # Adding 0 below converts booleans to integers.
    indices = pd.Index(range(len(names)) if is_numeric else names).get_indexer(labels + 0 if is_numeric else labels)
    if len(unknown_labels := pd.unique(labels[indices < 0])):
        raise InputError(f"labels has values outside the {len(names)} classes: {format_list(unknown_labels)}.")
    return Report(indices, scores, names)
