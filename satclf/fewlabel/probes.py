"""Logistic regression on a frozen ImageNet ResNet, as one Keras model."""

from collections.abc import Sequence

import keras
import numpy as np
from keras.layers import CenterCrop, Concatenate, Dense, GlobalAveragePooling2D, Resizing

from satclf.backend import Tensor
from satclf.data import Chips
from satclf.data.orientation import Augment, count_orientations
from satclf.eval.calibration import (
    PRECISION,
    Reference,
    calibrate_predictions,
    check_precision,
    record_chips,
    sample_reference_indices,
)
from satclf.fewlabel.features import FeatureCache
from satclf.fewlabel.linear import fit_logistic_regression
from satclf.inference import Predictions, facts_of
from satclf.inference.conforming import conform_labelled_chips
from satclf.models.backbones import RESNET18
from satclf.models.builder import Top
from satclf.models.transfer import BackboneNetwork, build_on_backbone, compute_zoom, create_zoom_layers
from satclf.tasks import Classes
from satclf.train import model_setup
from satclf.train.inputs import resolve_training_chips
from satclf.utils import PathLike

TARGET_SIZE = 128  # Smaller chips are enlarged toward this size, because ImageNet filters expect larger objects.
MAX_AUGMENTED_CHIPS = 2000  # A small training set is repeated in several orientations, up to this count.


def build_middle_stage_probe(
    chips: Chips, classes: Sequence[str], backbone: PathLike = RESNET18, target_size: int = TARGET_SIZE
) -> keras.Model:
    """Build a probe on the means of the bands and of every block in stages 1 to 3. Stage 4 is specific to ImageNet."""

    def add_head(feature_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        means = [GlobalAveragePooling2D(name=f"pool{index}")(features) for index, features in enumerate(feature_maps)]
        embedding = Concatenate(name="embedding")(means)
        return embedding, Dense(len(classes), name="logits")(embedding)

    input_layers = create_zoom_layers(chips.shape, compute_zoom(chips.shape, target_size))
    return build_on_backbone("probe", chips, classes, BackboneNetwork(backbone, 3, 3, input_layers), add_head)


def build_last_stage_probe(
    chips: Chips, classes: Classes, backbone: PathLike = RESNET18, resize: bool = True
) -> keras.Model:
    """Build the standard probe: torchvision's resize to 256 and crop to 224, and the last stage's pooled features."""
    min_size = min(chips.shape[:2])
    height, width = (int(256 * size / min_size) for size in chips.shape[:2])
    layers = [Resizing(height, width, antialias=min_size > 256, name="zoom"), CenterCrop(224, 224, name="crop")]

    def add_head(feature_maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        return Top(classes).classify(feature_maps[-1])

    return build_on_backbone("imagenet", chips, classes, BackboneNetwork(backbone, 4, 4, layers * resize), add_head)


def probe(
    train: Chips,
    val: Chips | None = None,
    *,
    backbone: PathLike = RESNET18,
    augment: Augment = True,
    precision: float = PRECISION,
    rebuild: bool = False,
    seed: int = 0,
) -> keras.Model:
    """Fit logistic regression on the middle stages of a frozen ImageNet ResNet, and return a calibrated model.

    Args:
        train: The labelled chips.
        val: The chips that select the regularisation and calibrate. By default, 10% of `train` is held out.
        backbone: As for `satclf.models.pretrained`.
        augment: `True` for flips and 90° rotations, `"mirror"` for photographs, `False` for none.
        precision: The target precision of the predictions that are not marked for review.
        rebuild: Recompute the features, and replace those in the cache.
        seed: The seed of the holdout split.

    >>> train, val, _ = satclf.data.synthetic(10).split()
    >>> model = probe(train, val)  # doctest: +SKIP
    """
    check_precision(precision)
    train, val = resolve_training_chips(train, val, seed)
    train.require_single_label("fewlabel.probe")
    model = build_middle_stage_probe(train, train.classes, backbone)
    return fit_probe(model, train, val, FeatureCache(rebuild), augment, precision)


def fit_probe(
    model: keras.Model,
    train: Chips,
    val: Chips | None,
    cache: FeatureCache,
    augment: Augment = False,
    precision: float = PRECISION,
) -> keras.Model:
    """Fit the `logits` layer of a frozen `model` in place, and calibrate the model on `val`."""
    train = model_setup.adopt_input(model, model_setup.adopt_classes(model, train), standardise=False)
    orientation_count = count_orientations(train.shape, augment)
    repeat_count = int(np.clip(MAX_AUGMENTED_CHIPS // len(train), 1, orientation_count))
    orientations = np.linspace(0, orientation_count - 1, repeat_count).round().astype(int).tolist()
    features = np.concatenate([cache.get_embeddings(model, train, orientation) for orientation in orientations])
    val = conform_labelled_chips(val, facts_of(model)) if val else None
    holdout = (cache.get_embeddings(model, val), val.labels) if val else None
    weights = fit_logistic_regression(features, np.tile(train.labels, repeat_count), len(train.classes), holdout)
    model.get_layer("logits").set_weights(weights)
    record_chips(model, train, val)
    if val and holdout:
        indices = sample_reference_indices(train.labels)
        train_predictions = _create_predictions(model, train[indices], features[indices])
        val_predictions = _create_predictions(model, val, holdout[0])
        class_counts = np.bincount(train.labels, minlength=len(train.classes))
        reference = Reference(train_predictions, train.labels[indices], class_counts)
        calibrate_predictions(model, reference, val_predictions, val, precision)
    return model


def classify_embeddings(model: keras.Model, embeddings: np.ndarray) -> np.ndarray:
    """Return the probabilities for `embeddings`, without running the backbone."""
    probabilities = model.get_layer("head")([embeddings, model.get_layer("logits")(embeddings)])
    return np.asarray(keras.ops.convert_to_numpy(probabilities))


def _create_predictions(model: keras.Model, chips: Chips, features: np.ndarray) -> Predictions:
    batches, start = [], 0
    for pixels in chips.batches():
        embeddings = features[start : (start := start + len(pixels))]
        probabilities = classify_embeddings(model, embeddings)
        batches.append(Predictions.from_outputs(pixels, probabilities, np.zeros(len(pixels)), embeddings))
    return Predictions.concatenate(batches)
