"""Every few-label method behind one interface: `METHODS[name](train, val, setting)(chips)`."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
from keras.layers import MaxPooling2D
from scipy.special import softmax

from satclf import models
from satclf.backend import Tensor
from satclf.data import Chips
from satclf.fewlabel import probes, self_training
from satclf.fewlabel.classical import CLASSIFIERS, MAX_VOCABULARY_CHIPS, ColourStatistics, VisualWords
from satclf.fewlabel.features import FeatureCache
from satclf.fewlabel.linear import ABSENT_CLASS_LOGIT, fit_logistic_regression
from satclf.inference import get_predictor
from satclf.layers import ConvBlock
from satclf.models.backbones import RESNET18
from satclf.models.builder import Top, assemble_model
from satclf.train import fit, model_setup
from satclf.utils import PathLike

type Classifier = Callable[[Chips], np.ndarray]  # Returns probabilities of shape (chip_count, class_count).


@dataclass
class Setting:
    """The inputs of a method other than the labelled chips."""

    unlabelled: Chips | None = None
    seed: int = 0
    backbone: PathLike = RESNET18
    cache: FeatureCache = field(default_factory=FeatureCache)
    pool: Chips | None = None  # The chips from which `train` was sampled, with equal class counts.
    words: int = 500
    classifier: str = "svm"  # The key in `CLASSIFIERS` for the visual words.


def fit_majority_class(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """The commonest class"""
    counts = np.bincount((setting.pool or train).labels, minlength=len(train.classes))
    frequencies = counts / counts.sum()
    return lambda chips: np.tile(frequencies, (len(chips), 1))


def fit_colour_statistics(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """Colour statistics, with logistic regression"""
    transform, class_count = ColourStatistics().fit(train).transform, len(train.classes)
    kernel, bias = fit_logistic_regression(transform(train), train.labels, class_count, (transform(val), val.labels))
    return lambda chips: np.asarray(softmax(transform(chips) @ kernel + bias, axis=1))


def fit_visual_words(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """A bag of visual words, from dense SIFT"""
    sources = [chips for chips in (train, setting.unlabelled) if chips]
    sample = np.concatenate([chips.sample(MAX_VOCABULARY_CHIPS // 2).values() for chips in sources])
    transform = VisualWords(setting.words, seed=setting.seed).fit(sample).transform
    classifier = CLASSIFIERS[setting.classifier]().fit(transform(train), train.labels)

    def predict_probabilities(chips: Chips) -> np.ndarray:
        logits = np.full((len(chips), len(train.classes)), ABSENT_CLASS_LOGIT)
        if hasattr(classifier, "predict_proba"):
            logits[:, classifier.classes_] = np.log(classifier.predict_proba(transform(chips)) + 1e-9)
        else:
            margins = classifier.decision_function(transform(chips))
            logits[:, classifier.classes_] = margins if margins.ndim == 2 else np.outer(margins, [-1, 1])
        return np.asarray(softmax(logits, axis=1))

    return predict_probabilities


def fit_imagenet_probe(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """Frozen ResNet-18 at 224 pixels: its last 512 features, with logistic regression"""
    return _fit_frozen_model(probes.build_last_stage_probe(train, train.classes, setting.backbone), train, val, setting)


def fit_native_size_probe(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """The same, at the chips' own size"""
    model = probes.build_last_stage_probe(train, train.classes, setting.backbone, resize=False)
    return _fit_frozen_model(model, train, val, setting)


def fit_small_cnn(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """A small CNN from scratch (32, 64 and 128 channels), with flips and quarter turns"""
    with model_setup.use_seed(setting.seed):
        model = build_small_cnn(train)
    return _fit_with_adam(model, train, val, setting, epoch_scale=200, learning_rate=0.003)


def finetune_last_stage(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """ResNet-18 at the chips' own size, with only its last stage fine-tuned"""
    with model_setup.use_seed(setting.seed):
        model = models.pretrained(train.shape, train.classes, backbone=setting.backbone, stages=4, freeze=3)
    return _fit_with_adam(model, train, val, setting, epoch_scale=80, learning_rate=0.0003)


def fit_middle_stage_probe(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """fewlabel.probe: the frozen middle stages, with logistic regression"""
    model = probes.build_middle_stage_probe(train, train.classes, setting.backbone)
    return _fit_frozen_model(model, train, val, setting, augment=True)


def fit_supervised(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """fewlabel.fit, from the labels alone"""
    model = self_training.fit(train, val, backbone=setting.backbone, seed=setting.seed, verbose=False)
    return _create_classifier(model)


def fit_semi_supervised(train: Chips, val: Chips, setting: Setting) -> Classifier:
    """fewlabel.fit, with the unlabelled chips too"""
    options: dict[str, Any] = {"backbone": setting.backbone, "seed": setting.seed, "verbose": False}
    return _create_classifier(self_training.fit(train, val, setting.unlabelled, **options))


# study.html prints the docstring of each method as its description.
METHODS: dict[str, Callable[[Chips, Chips, Setting], Classifier]] = {
    "majority": fit_majority_class,
    "colour": fit_colour_statistics,
    "words": fit_visual_words,
    "imagenet": fit_imagenet_probe,
    "imagenet-native": fit_native_size_probe,
    "cnn": fit_small_cnn,
    "finetune": finetune_last_stage,
    "probe": fit_middle_stage_probe,
    "fit": fit_supervised,
    "fit-unlabelled": fit_semi_supervised,
}


def build_small_cnn(chips: Chips) -> keras.Model:
    def apply_layers(x: Tensor) -> tuple[Tensor, Tensor]:
        for stage, width in enumerate((32, 64, 128), start=1):
            x = MaxPooling2D(2, padding="same", name=f"stage{stage}_pool")(ConvBlock(width, name=f"stage{stage}")(x))
        return Top(chips.classes).classify(x)

    return assemble_model("cnn", chips.shape, chips.classes, chips.bands, apply_layers)


def _fit_frozen_model(
    model: keras.Model, train: Chips, val: Chips, setting: Setting, augment: bool = False
) -> Classifier:
    if setting.pool:  # With one normalisation, all the draws share the cached features.
        model_setup.adopt_input(model, setting.pool, standardise=False)
    probes.fit_probe(model, train, val, setting.cache, augment)
    return lambda chips: probes.classify_embeddings(model, setting.cache.get_embeddings(model, chips))


def _fit_with_adam(
    model: keras.Model, train: Chips, val: Chips, setting: Setting, epoch_scale: int, learning_rate: float
) -> Classifier:
    """Train with plain Adam, and keep the best validation epoch. A smaller `train` gets more epochs."""
    options: dict[str, Any] = {"epochs": math.ceil(epoch_scale / len(train) ** 0.4), "learning_rate": learning_rate}
    fit(model, train, val, recipe="adam", batch_size=32, seed=setting.seed, calibrate=False, verbose=False, **options)
    return _create_classifier(model)


def _create_classifier(model: keras.Model) -> Classifier:
    return lambda chips: get_predictor(model).predict_chips(chips).probabilities
