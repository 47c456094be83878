"""Fixtures for both the tests and the examples in satclf's docstrings."""

import random

import numpy as np
import pytest
from PIL import Image

import satclf


@pytest.fixture(autouse=True)
def seed_initial_weights():
    """Keras draws the seeds of its initialisers from `random`."""
    random.seed(0)


@pytest.fixture(autouse=True)
def add_doctest_names(request, doctest_namespace):
    if isinstance(request.node, pytest.DoctestItem):
        tmp_path = request.getfixturevalue("tmp_path")
        scene_path = tmp_path / "scene.png"
        Image.fromarray(np.random.default_rng(0).integers(60, 120, (128, 128, 3), "uint8")).save(scene_path)
        doctest_namespace.update(satclf=satclf, np=np, tmp_path=tmp_path, scene_path=scene_path)
