"""`Predictor`: batched prediction by a model of any runtime, which training, evaluation and scenes share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from satclf.data import Chips
from satclf.data.orientation import apply_orientation, count_orientations
from satclf.data.statistics import compute_band_means, compute_roughness, is_blank
from satclf.raster import Size, is_valid_value, mask_nodata
from satclf.spec import Calibration, ModelSpec
from satclf.tasks import Task
from satclf.utils import InputError

if TYPE_CHECKING:
    import keras

type Model = keras.Model | Predictor
type Forward = Callable[[np.ndarray], Sequence[Any]]  # Returns `OUTPUT_NAMES`, and from Keras also the embedding.

INPUT_NAME, OUTPUT_NAMES = "pixels", ("probabilities", "novelty")
BATCH_PIXELS = 128 * 64 * 64
BULK_PIXELS = 512 * 64 * 64  # Below it, building the bfloat16 model costs more than it saves.
# A runner-up this close to the top class could overtake it through rounding, so it is recomputed in float32.
NEAR_TIE_RATIO, MAX_NEAR_TIE_FRACTION = 0.85, 1 / 16


@dataclass(frozen=True)
class ExecutionPlan:
    """The forward function for a job, and how to call it.

    Attributes:
        is_reduced: Whether it computes in reduced precision.
        thread_count: How many concurrent calls it takes to use every core.
        batch_multiple: It pads a batch to a multiple of this size.
    """

    forward: Forward
    is_reduced: bool = False
    thread_count: int = 1
    batch_multiple: int = 1

    def map_batches[T](self, function: Callable[[np.ndarray], T], indices: np.ndarray, max_size: int) -> list[T]:
        """Apply `function` to batches of `indices`, and return the results in order."""
        if self.thread_count > 1:  # Several batches per thread balance the load.
            max_size = min(max_size, len(indices) // (4 * self.thread_count))
        batch_size = max(1, max_size // self.batch_multiple) * self.batch_multiple
        batches = np.split(indices, range(batch_size, len(indices), batch_size))
        if self.thread_count == 1:
            return list(map(function, batches))
        with ThreadPoolExecutor(self.thread_count) as executor:
            return list(executor.map(function, batches))


@dataclass
class Predictions:
    """The outputs of a model and the pixel statistics that review needs, with a row per chip."""

    probabilities: np.ndarray
    novelty: np.ndarray
    embeddings: np.ndarray  # It has no columns unless they were requested.
    band_means: np.ndarray
    roughness: np.ndarray
    is_blank: np.ndarray

    @classmethod
    def from_outputs(cls, pixels: np.ndarray, *outputs: np.ndarray) -> Predictions:
        probabilities, novelty, embeddings = outputs
        return cls(
            probabilities, novelty, embeddings, compute_band_means(pixels), compute_roughness(pixels), is_blank(pixels)
        )

    @classmethod
    def from_centres(cls, centres: np.ndarray, *outputs: np.ndarray) -> Predictions:
        """Describe only the pixels that were classified, of shape (pixel_count, bands)."""
        probabilities, novelty, embeddings = outputs
        is_missing, roughness = ~is_valid_value(centres).any(axis=1), np.zeros(len(centres), "float32")
        return cls(probabilities, novelty, embeddings, centres.astype("float32"), roughness, is_missing)

    @classmethod
    def concatenate(cls, chunks: Sequence[Predictions]) -> Predictions:
        return cls(*map(np.concatenate, zip(*(vars(chunk).values() for chunk in chunks), strict=True)))

    def take(self, indices: np.ndarray) -> Predictions:
        return Predictions(*(array[indices] for array in vars(self).values()))

    def is_out_of_distribution(self, calibration: Calibration) -> np.ndarray:
        """Test the pixels as well as the embedding, since a network can map pure noise to any class."""
        return np.asarray((self.novelty > 1) | (self.roughness > calibration.roughest))

    def get_review_reasons(self, task: Task, calibration: Calibration | None) -> np.ndarray:
        """Return why each prediction needs review, or "" where it does not."""
        reasons = np.full(len(self.is_blank), "" if calibration else "model not calibrated", object)
        if calibration:
            reasons[~calibration.is_confident(task, self.probabilities)] = "low confidence"
            reasons[self.is_out_of_distribution(calibration)] = "unlike the training data"
            reasons[self.is_blank] = "blank"
        return reasons


class Predictor(ABC):
    """A model with its weights and spec of one moment. `get_predictor` returns one."""

    name: str
    spec: ModelSpec
    model: Model  # What `satclf.load` returns for it.

    @abstractmethod
    def get_forward(self, is_bulk: bool = False) -> Forward:
        """Return the forward function. For bulk work it may be a faster one, in reduced precision."""

    def plan_execution(self, size: Size, job_pixel_count: int) -> ExecutionPlan:
        """Choose the fastest way to run inputs of `size`, for the current weights.

        A per-pixel model's forward function also takes smaller tiles.
        """
        forward = self.get_forward(job_pixel_count >= BULK_PIXELS)
        return ExecutionPlan(forward, is_reduced=forward is not self.get_forward())

    def get_batch_size(self, size: Size) -> int:
        return max(1, BATCH_PIXELS // (size[0] * size[1]))

    def cast_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return `pixels` in a dtype that the forward functions take."""
        return pixels.astype("float32", copy=False)

    def start_compilation(self, chips: Chips) -> None:  # noqa: B027
        """Begin any compilation that predicting `chips` will need, in the background."""

    def get_screen(self) -> Any:
        """Return a `Screen` that shares convolutions between overlapping windows, or None if the model cannot."""
        return None

    def supports_saliency(self) -> bool:
        return False

    def compute_saliency(self, chips: Chips, class_index: int | None) -> np.ndarray:
        """Return coarse Grad-CAM maps, of shape (chip_count, rows, columns, 1), if it `supports_saliency`."""
        raise NotImplementedError

    def predict_chips(
        self, chips: Chips, job_count: int = 0, *, all_orientations: bool = False, embeddings: bool = False
    ) -> Predictions:
        """Predict chips that `conform_chips` returned, streaming them if they are many."""
        options = job_count or len(chips), all_orientations, embeddings, chips.shape[:2]
        return Predictions.concatenate(
            [self.predict(chunk.values, len(chunk), *options) for chunk in chips.iter_chunks()]
        )

    def predict(
        self,
        read: Callable[[np.ndarray], np.ndarray],
        count: int,
        job_count: int = 0,
        all_orientations: bool = False,
        embeddings: bool = False,
        size: Size | None = None,
    ) -> Predictions:
        """Predict `count` chips of `size`, of about `job_count` in the job.

        `read` maps their indices to pixels, and must be thread-safe.
        """
        height, width = size or self.spec.input.size
        batch_size = self.get_batch_size((height, width))
        orientation_count = count_orientations((height, width), all_orientations)

        def predict_batch(forward: Forward, pixels: np.ndarray) -> Predictions:
            # oneDNN aborts on an empty batch, so the output shapes then come from one blank chip.
            batch = pixels if len(pixels) else np.zeros((1, *pixels.shape[1:]), "float32")
            outputs = [forward(self.cast_pixels(apply_orientation(batch, index))) for index in range(orientation_count)]
            means = [np.mean(output, axis=0)[: len(pixels)] for output in zip(*outputs, strict=True)]
            features = means[2] if embeddings else np.zeros((len(pixels), 0))
            if self.spec.input.is_per_pixel:
                centres = mask_nodata(pixels[:, height // 2, width // 2], self.spec.input.nodata)
                return Predictions.from_centres(centres, *means[:2], features)
            return Predictions.from_outputs(mask_nodata(pixels, self.spec.input.nodata), *means[:2], features)

        def predict_indices(plan: ExecutionPlan, indices: np.ndarray) -> Predictions:
            batches = plan.map_batches(lambda batch: predict_batch(plan.forward, read(batch)), indices, batch_size)
            return Predictions.concatenate(batches)

        plan = self.plan_execution((height, width), job_count * height * width * orientation_count)
        predictions = predict_indices(plan, np.arange(count))
        if plan.is_reduced:
            tie_ratios = self.spec.task.measure_ties(predictions.probabilities)
            closest = np.argsort(-tie_ratios)[: int(np.ceil(count * MAX_NEAR_TIE_FRACTION))]
            if len(near_ties := closest[tie_ratios[closest] > NEAR_TIE_RATIO]):
                exact = predict_indices(ExecutionPlan(self.get_forward()), near_ties)
                predictions.probabilities[near_ties] = exact.probabilities
                predictions.novelty[near_ties] = exact.novelty
        return predictions


class ExportPredictor(Predictor):
    """A file that `satclf.export` wrote. Calling it on float32 pixels returns the probabilities and the novelty."""

    def __init__(self, path: str) -> None:
        try:
            metadata = self.open_file(path)
        except InputError:
            raise
        except Exception as error:  # The runtimes' errors share no narrower class.
            raise InputError(f"{path} cannot be opened as a model: {error}") from error
        if "format_version" not in metadata:
            raise InputError(f"{path} does not store its classes and bands. Write it with satclf export.")
        self.name, self.spec, self.model = os.path.basename(path), ModelSpec.from_metadata(metadata), self
        self.path = os.path.abspath(path)

    @abstractmethod
    def open_file(self, path: str) -> dict[str, str]:
        """Load the model, and return its metadata."""

    @abstractmethod
    def __call__(self, pixels: np.ndarray) -> Sequence[np.ndarray]: ...

    def get_forward(self, is_bulk: bool = False) -> Forward:
        return self


def get_top_two(probabilities: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each chip's highest and second highest probability."""
    ordered = np.sort(probabilities, axis=1)
    return ordered[:, -1], ordered[:, -2]
