"""Drift of the band means and of the embeddings."""

import warnings

import pytest
from helpers import make_noise

import satclf
from satclf import Notice


def test_new_sample_single_class_and_single_chip_are_not_drift(fit_result, unseen_chips):
    with warnings.catch_warnings(action="error", category=Notice):
        for chips in (unseen_chips, unseen_chips[unseen_chips.labels == 0], unseen_chips[:1]):
            satclf.predict(fit_result.model, chips)


def test_brightness_shift_is_reported_as_drift(fit_result, unseen_chips):
    brightened_pixels = (unseen_chips.pixels() * 1.3).clip(0, 255)
    with pytest.warns(Notice, match="drifted.*red averages"):
        satclf.predict(fit_result.model, brightened_pixels)


def test_noise_is_embedding_drift(fit_result):
    assert satclf.eval.drift(fit_result.model, make_noise((40, 24, 24, 3))).embedding_moved
