"""The inputs of the files in tests/released. They use integer arithmetic alone, so they are equal on every machine."""

import numpy as np
from PIL import Image

import satclf

CLASSES = ("field", "forest", "water")
FIT_OPTIONS = {"epochs": 4, "batch_size": 8, "verbose": False}
STUDY_OPTIONS = {"budgets": [2, 4], "draws": 2, "methods": ["majority", "colour"], "verbose": False}


def load_chips(directory):
    """Write 48 PNGs of 20×20 pixels, and load them at 16×16, so that stored digests also cover the resize."""
    for index in range(48):
        label = index % len(CLASSES)
        noise = (np.arange(20 * 20 * 3).reshape(20, 20, 3) + 1200 * index) ** 3 % 100_003 % 120
        path = directory / CLASSES[label] / f"{index:02}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((noise + 90 * (np.arange(3) == label)).astype("uint8")).save(path)
    return satclf.data.load(directory, size=16, resolution=8)


def split_chips(chips):
    """Return the training and validation chips."""
    is_validation = np.arange(len(chips)) % 4 == 0
    return chips[~is_validation], chips[is_validation]
