"""`predict`: a table of predictions for new chips."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from satclf import data
from satclf.data.fingerprints import compute_fingerprints
from satclf.data.keras_inputs import open_stream
from satclf.data.relisting import list_at_size
from satclf.inference.conforming import conform_chips, conform_labelled_chips
from satclf.inference.drift import MIN_DRIFT_CHIPS, report_drift
from satclf.inference.predictor import Model, Predictions, Predictor
from satclf.inference.serialization import get_predictor
from satclf.spec import ModelSpec
from satclf.utils import InputError, PathLike, emit_notice

if TYPE_CHECKING:
    from satclf.data.streams import ChipStream

COLLAPSE_FRACTION = 0.95


def predict(
    model: Model | PathLike, source: data.Source | data.Chips, *, all_orientations: bool = False, **load_options: Any
) -> pd.DataFrame:
    """Return a row per chip, in input order: `id`, `label`, `confidence`, `review`, `reason` and each `p_<class>`.

    Args:
        model: A satclf model, or what `satclf.load` takes.
        source: `Chips`; an array of shape (height, width, bands), or of many such; what `satclf.data.load` takes;
            or an `(x, y)` pair, a `tf.data.Dataset` or a `keras.utils.PyDataset`, which is streamed.
        all_orientations: Average over flips and quarter turns: a little more accurate, for eight times the work.
        load_options: Those of `satclf.data.load`, such as `images=`, `bands=` and `skip_bad=`.

    >>> predict("eurosat", np.zeros((64, 64, 3), "uint8"))["reason"].tolist()
    ['blank']
    """
    predictor = get_predictor(model)
    spec, stream = predictor.spec, None if load_options else open_stream(source)
    if stream:
        predictions = predict_stream(predictor, stream, all_orientations)[0]
        ids = pd.Series(range(len(predictions.novelty))).astype(str)
    else:
        chips = load_input(source, spec, **load_options)
        predictions, ids = predictor.predict_chips(chips, all_orientations=all_orientations), chips.table["id"]
    report_drift(spec, predictions)
    if not spec.statistics and (
        message := describe_collapse(spec.task.decide(predictions.probabilities), spec.classes)
    ):
        emit_notice(message)  # The scale of the training values is unknown, so nothing else has checked it.
    probabilities, reasons = predictions.probabilities, predictions.get_review_reasons(spec.task, spec.calibration)
    columns = {"id": ids, "label": spec.task.format_labels(spec.task.decide(probabilities))}
    columns |= {"confidence": spec.task.get_confidence(probabilities), "review": reasons != "", "reason": reasons}
    return pd.DataFrame(
        columns | {f"p_{name}": column for name, column in zip(spec.classes, probabilities.T, strict=True)}
    )


def predict_stream(
    predictor: Predictor, stream: ChipStream, all_orientations: bool, labelled: bool = False
) -> tuple[Predictions, np.ndarray, list[str], np.ndarray]:
    """Return the predictions, labels, classes and fingerprints of one pass, so they align however it shuffles."""
    conform, classes = conform_labelled_chips if labelled else conform_chips, []
    chunks: list[Predictions] = []
    labels, fingerprints = [], []
    for chunk in stream.iter_chunks():
        if not labelled or not stream.has_labels or chunk.has_label.any():
            chunk = conform(chunk, predictor.spec, validate=not chunks)
            chip_count = sum(len(each.novelty) for each in chunks) + len(chunk)  # A lower bound on the size of the job.
            chunks.append(predictor.predict_chips(chunk, chip_count, all_orientations=all_orientations))
            labels.append(chunk.labels)
            fingerprints.append(compute_fingerprints(chunk if labelled else chunk[:0]))
            classes = chunk.classes
    if not chunks:
        raise InputError("No chip of the data set has a label.")
    return Predictions.concatenate(chunks), np.concatenate(labels), classes, np.concatenate(fingerprints)


def describe_collapse(predicted_labels: np.ndarray, classes: Sequence[str]) -> str | None:
    """Return a message if nearly all of many predictions are one class."""
    if predicted_labels.ndim > 1:
        return None
    counts = np.bincount(predicted_labels, minlength=1)
    if len(predicted_labels) < MIN_DRIFT_CHIPS or counts.max() < COLLAPSE_FRACTION * len(predicted_labels):
        return None
    return (
        f"The model predicts {classes[int(counts.argmax())]} for {counts.max():,} of {len(predicted_labels):,} chips. "
        "The likely cause is the input scale: give it the values that it was trained on, such as pixels divided by 255."
    )


def load_input(source: data.Source | data.Chips, spec: ModelSpec, **load_options: Any) -> data.Chips:
    """Return the chips of any source, conformed to the model."""
    if isinstance(source, np.ndarray) and source.ndim in (2, 3):
        # For a one-band model, three axes are (chip_count, height, width) unless the shape rules that out.
        is_stack = source.ndim == 3 and len(spec.bands) == 1 and "bands" not in load_options and source.shape[-1] > 1
        if not is_stack or source.shape[:2] == spec.input.size != source.shape[1:]:
            source = source[None]
    chips = data.as_chips(source, labelled=False, **load_options)
    # Crops that are placed at another size are centred a pixel off.
    return conform_chips(list_at_size(chips, spec.input) if spec.input.is_per_pixel else chips, spec)
