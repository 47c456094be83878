"""Synthetic chips, for trying satclf without data or network access."""

from pathlib import Path

import numpy as np

from satclf.data.arrays import from_arrays
from satclf.data.chips import Chips
from satclf.raster import RGB, Pixels
from satclf.raster.writer import write_chip

CLASSES = ("blobs", "checks", "rings", "stripes")
SCENE_CELLS = (16, 22)
# By class, near the map's default colours and within the range of the chips' random ones.
SCENE_COLOURS = np.array([[52, 76, 102], [102, 64, 66], [60, 96, 54], [82, 62, 92]])


def synthetic(chips_per_class: int = 100, side: int = 32, seed: int = 0) -> Chips:
    """Generate `chips_per_class` noisy uint8 patterns of shape (side, side, 3) for each of four classes.

    The colours are random, so only the pattern determines the class. The same `seed` gives the same chips.

    >>> satclf.data.synthetic(5, side=16)
    <20 chips of 16×16×3 uint8, 4 classes>
    """
    rng = np.random.default_rng(seed)
    labels = np.repeat(np.arange(len(CLASSES)), chips_per_class)
    patterns = np.stack([_generate_pattern(CLASSES[label], side, rng) for label in labels])[..., None]
    pixels = _render_patterns(patterns, rng.uniform(40, 110, (2, len(labels), 1, 1, 3)), rng)
    ids = [f"synthetic-{index}" for index in range(len(labels))]
    return from_arrays(pixels, labels, classes=CLASSES, bands=RGB, ids=ids)


def write_scene(stem: Path, size: int = 32) -> str:
    """Write a mosaic of new chips of `size` pixels, whose classes are `create_scene_labels()`, and return its path."""
    rng, labels = np.random.default_rng(1), create_scene_labels()
    patterns = np.stack([_generate_pattern(CLASSES[label], size, rng) for label in labels.flat])[..., None]
    colours = SCENE_COLOURS[labels.reshape(-1, 1, 1)] + rng.uniform(-7, 7, (2, labels.size, 1, 1, 1))
    chips = _render_patterns(patterns, colours, rng).reshape(*labels.shape, size, size, 3)
    return write_chip(stem, Pixels(chips.swapaxes(1, 2).reshape(size * len(labels), -1, 3)), RGB)


def create_scene_labels() -> np.ndarray:
    """Return the class index of each cell of the scene: a winding band of blobs, a disc of checks, and two sides."""
    y, x = np.mgrid[: SCENE_CELLS[0], : SCENE_CELLS[1]]
    offset = x - 0.55 * y - 2.2 * np.sin(y / 2.2) - 6
    is_disc = np.hypot(x - 16.5, y - 4.5) < 4.2
    return np.select([abs(offset) < 2.3, is_disc, offset < 0], [0, 1, 2], 3)


def _render_patterns(patterns: np.ndarray, colours: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return noisy uint8 chips. `colours` has each chip's background, and then what its pattern adds to that."""
    pixels = colours[0] + colours[1] * patterns + rng.normal(0, 14, (*patterns.shape[:3], 3))
    return np.asarray(pixels.clip(0, 255), "uint8")


def _generate_pattern(name: str, size: int, rng: np.random.Generator) -> np.ndarray:
    y, x = np.mgrid[:size, :size] / size - rng.uniform(0.2, 0.8, (2, 1, 1))
    angle, frequency = rng.uniform(0, np.pi), 2 * np.pi * rng.uniform(2.5, 5)
    u, v = frequency * (x * np.cos(angle) + y * np.sin(angle)), frequency * (y * np.cos(angle) - x * np.sin(angle))
    if name == "blobs":
        centres = rng.uniform(-0.4, 0.4, (2, 6, 1, 1))
        return np.asarray((np.hypot(x - centres[0], y - centres[1]) < 0.09).any(axis=0))
    waves = {"checks": np.sin(u) * np.sin(v), "rings": np.sin(np.hypot(u, v)), "stripes": np.sin(u)}
    return np.asarray(waves[name] > 0)
