"""`export`: writes a model for another runtime, and verifies that its outputs match the Keras model's."""

import os
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np

from satclf import data
from satclf.backend import hardware
from satclf.deploy.quantization import quantise_model
from satclf.inference import Predictor, facts_of, get_predictor
from satclf.inference.conforming import conform_chips
from satclf.inference.onnx_predictor import OnnxPredictor
from satclf.inference.predictor import Forward
from satclf.inference.verification import create_test_pixels, describe_mismatch
from satclf.tasks import match_labels
from satclf.utils import InputError, PathLike, check_output, format_count, write_atomically

TOLERANCE = 2e-3
MAX_CALIBRATION_CHIPS, MAX_EVALUATION_CHIPS = 256, 2000
MIN_INT8_AGREEMENT = 0.8


@dataclass(repr=False)
class Exported:
    """The result of `export`, which is also a path-like object.

    Attributes:
        difference: The maximum absolute difference from the model's probabilities, before quantisation.
        chips: The number of chips that an int8 file was evaluated on.
        agreement: The fraction of them for which it predicts the same class as the model.
        accuracy_cost: The model's accuracy on them minus the file's, as a fraction, if they have labels.
    """

    path: Path
    difference: float
    chips: int = 0
    agreement: float | None = None
    accuracy_cost: float | None = None

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    def __repr__(self) -> str:
        if self.agreement is None:
            return f"Wrote {self.path}. Its probabilities are within {self.difference:.0e} of the model's."
        summary = f"{self.agreement:.1%} of {format_count(self.chips, 'chip')}"
        if self.accuracy_cost is not None:
            summary += f", and its accuracy changes by {-100 * self.accuracy_cost:+.2f} points"
        return f"Wrote {self.path}. In int8 it matches the model's prediction on {summary}."


def export(
    model: keras.Model | PathLike, path: PathLike, int8: data.Chips | data.Source | None = None, overwrite: bool = False
) -> Exported:
    """Write a model that takes raw `pixels` and returns calibrated `probabilities` and `novelty`.

    Args:
        model: A satclf Keras model, or a path or name for `satclf.load`.
        path: A `.onnx` or `.tflite` file, or a new directory for a SavedModel.
        int8: Representative chips, to quantise an ONNX file. Up to half of them, and at most 256,
            calibrate the activation ranges, and the others measure the agreement and the accuracy cost.
        overwrite: Write a SavedModel into a directory that is not empty. Its other files are preserved.

    >>> export("ships", tmp_path / "ships.onnx").difference < 0.002
    True
    """
    hardware.require_backend("Exporting", "tensorflow")
    from satclf.deploy import formats  # It imports TensorFlow.

    model, output_path = get_predictor(model).model, Path(path).expanduser()
    suffix = output_path.suffix.lower()
    if isinstance(model, Predictor) or suffix not in formats.WRITERS:
        raise InputError(f"model must be Keras, and path .onnx, .tflite or a directory; got {model.name} and {path}.")
    if int8 is not None and suffix != ".onnx":
        raise InputError(f"int8 is for ONNX files, but path is {path}.")
    check_output(path if suffix else output_path / "saved_model.pb")
    if not suffix and not overwrite and output_path.is_dir() and any(output_path.iterdir()):
        raise InputError(f"{path} is not empty. Give a new directory, or pass overwrite=True (--overwrite).")
    chips = None if int8 is None else _sample_int8_chips(model, int8)
    with write_atomically(output_path) as temporary_path, formats.suppress_output():
        exported = Exported(output_path, _verify_outputs(model, formats.WRITERS[suffix](model, temporary_path)))
        if chips:
            calibration_count = min(MAX_CALIBRATION_CHIPS, len(chips) // 2)
            quantised = quantise_model(temporary_path, chips[:calibration_count].detach())
            _evaluate_int8(exported, model, quantised, chips[calibration_count:])
    return exported


def _sample_int8_chips(model: keras.Model, source: data.Chips | data.Source) -> data.Chips:
    chips = conform_chips(data.as_chips(source), facts_of(model))
    if len(chips) < 2:
        raise InputError(f"int8 needs at least 2 chips, and preferably a few hundred, but has {len(chips)}.")
    chips = chips[np.random.default_rng(0).permutation(len(chips))[: MAX_CALIBRATION_CHIPS + MAX_EVALUATION_CHIPS]]
    try:
        return chips.with_classes(facts_of(model).classes)
    except InputError:  # The labels are not the model's classes, so no accuracy is reported.
        return chips.with_labels(np.full(len(chips), -1), ())


def _verify_outputs(model: keras.Model, forward: Forward) -> float:
    """Return the maximum probability difference on random chips, with one nodata pixel and two batch sizes."""
    spec = facts_of(model)
    pixels = create_test_pixels(spec, (5, *(length or 64 for length in spec.shape)))
    expected = get_predictor(model).get_forward()(pixels)
    actual = list(map(np.concatenate, zip(forward(pixels[:1]), forward(pixels[1:]), strict=True)))
    if mismatch := describe_mismatch(actual, expected, TOLERANCE):
        raise InputError(f"The export's outputs differ from the model's in their {mismatch}; it is discarded.")
    return float(abs(actual[0] - expected[0]).max())


def _evaluate_int8(exported: Exported, model: keras.Model, quantised: OnnxPredictor, chips: data.Chips) -> None:
    task = quantised.spec.task
    expected, actual = (
        task.decide(each.predict_chips(chips).probabilities) for each in (get_predictor(model), quantised)
    )
    exported.chips, exported.agreement = len(chips), float(np.mean(match_labels(expected, actual)))
    if exported.agreement < MIN_INT8_AGREEMENT:
        raise InputError(f"Only {exported.agreement:.0%} of the int8 predictions match, so the export is discarded.")
    if chips.has_label.any() and chips.is_multilabel == task.is_multilabel:
        accuracies = [match_labels(each, chips.labels)[chips.has_label].mean() for each in (expected, actual)]
        exported.accuracy_cost = float(np.subtract(*accuracies))
