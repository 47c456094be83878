"""Choosing how far a pretrained model reduces large chips, since its time grows with their area."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.preprocessing import scale

from satclf import models
from satclf.data import Chips
from satclf.inference import get_predictor
from satclf.train.model_setup import adopt_input

MIN_WORKING_LENGTH = 112
SAMPLE_COUNT, MIN_CLASS_SAMPLE_COUNT = 256, 6
MIN_SKILL = 0.2  # Below it the probes see too little to judge, as when the objects are tiny, and nothing is reduced.
MIN_SKILL_RATIO = 0.85  # Fine-tuning recovers some of what a frozen network loses at a coarser resolution.


def choose_zoom(chips: Chips, model_options: Mapping[str, Any]) -> float:
    """Return the smallest zoom at which a linear probe on the backbone does nearly as well as at any."""
    factors = [min(chips.shape[:2]) // MIN_WORKING_LENGTH]
    if factors[0] < 2:
        return 1.0
    while factors[-1] > 1:
        factors.append(factors[-1] // 2)
    sample = _sample_classes(chips.as_tags())
    skills = np.array([_measure_skill(sample, {**model_options, "zoom": 1 / factor}) for factor in factors])
    if skills.max() < MIN_SKILL:
        return 1.0
    return 1 / factors[int(np.argmax(skills >= MIN_SKILL_RATIO * skills.max()))]


def _sample_classes(chips: Chips) -> Chips:
    """Return about equally many chips of each class, so that a rare class counts as much as a common one."""
    rng, count = np.random.default_rng(0), max(MIN_CLASS_SAMPLE_COUNT, SAMPLE_COUNT // len(chips.classes))
    return chips[np.unique(np.concatenate([rng.permutation(np.flatnonzero(tag))[:count] for tag in chips.labels.T]))]


def _measure_skill(chips: Chips, model_options: Mapping[str, Any]) -> float:
    """Return the fraction of the labels' variance that ridge regression explains, by leaving one chip out."""
    model = models.build("pretrained", chips.shape, chips.classes, chips.bands, **model_options)
    conformed = adopt_input(model, chips, standardise=True)
    embeddings = get_predictor(model).predict_chips(conformed, embeddings=True).embeddings.astype(float)
    ridge = RidgeCV(np.geomspace(1, 1e4, 9)).fit(scale(embeddings), chips.labels.astype(float))
    return float(1 + ridge.best_score_ / chips.labels.var(axis=0).mean())
