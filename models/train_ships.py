"""Train the shipped `ships` model. It has no padding, so `find` can share every convolution between windows.

python models/train_ships.py $SATCLF_DATA/shipsnet RUN
"""

import sys
from pathlib import Path

import keras
import numpy as np
from sklearn.model_selection import GroupShuffleSplit

import satclf
from satclf.backend import Tensor
from satclf.models.builder import assemble_model

# Filters, kernel size and stride. The strides multiply to `find`'s default, so one pass scores all of its windows.
CONVOLUTIONS = ((32, 4, 2), (48, 3, 2), (48, 3, 1), (96, 3, 2), (96, 3, 1), (96, 3, 1))
VALIDATION_FRACTION = 0.2  # Of the scenes that are not test scenes.
RESOLUTION = 3
MAX_SHIFT = 4  # At a stride of 8, the nearest window can be this many pixels off a ship's centre.
SHIFTED_COPY_COUNT, EPOCHS = 5, 4


def apply_network(x: Tensor) -> tuple[Tensor, Tensor]:
    for number, (filters, kernel_size, stride) in enumerate(CONVOLUTIONS, start=1):
        x = keras.layers.Conv2D(filters, kernel_size, stride, use_bias=False, name=f"conv{number}")(x)
        x = keras.layers.BatchNormalization(momentum=0.9, name=f"norm{number}")(x)
        x = keras.layers.ReLU(name=f"relu{number}")(x)
    embedding = keras.layers.GlobalAveragePooling2D(name="embedding")(x)
    return embedding, keras.layers.Dense(2, name="logits")(embedding)


def add_shifted_copies(chips: satclf.data.Chips) -> satclf.data.Chips:
    pixels, rng = chips.pixels(), np.random.default_rng(0)
    padded = np.pad(pixels, [(0, 0), (MAX_SHIFT, MAX_SHIFT), (MAX_SHIFT, MAX_SHIFT), (0, 0)], "reflect")
    windows = np.lib.stride_tricks.sliding_window_view(padded, chips.shape[:2], axis=(1, 2))
    indices = np.tile(np.arange(len(chips)), SHIFTED_COPY_COUNT)
    tops, lefts = rng.integers(2 * MAX_SHIFT + 1, size=(2, len(indices)))
    pixels = np.concatenate([pixels, np.moveaxis(windows[indices, tops, lefts], 1, -1)])
    labels = np.concatenate([chips.labels, chips.labels[indices]])
    return satclf.data.from_arrays(pixels, labels, classes=chips.classes, bands=chips.bands, resolution=RESOLUTION)


def train_model(data_directory: str, output_directory: str) -> None:
    chips = satclf.data.load(data_directory, resolution=RESOLUTION)
    test_scenes = Path(__file__).with_name("ships-test-scenes.txt").read_text().split()
    chips = chips[~chips.table["group"].isin(test_scenes).to_numpy()]
    # `Chips.split` drops chips that share ground, which leaves too few ships to certify their review threshold.
    splitter = GroupShuffleSplit(1, test_size=VALIDATION_FRACTION, random_state=0)
    train, val = (chips[indices] for indices in next(splitter.split(chips.labels, groups=chips.table["group"])))
    keras.utils.set_random_seed(0)
    model = assemble_model("ships", train.shape, train.classes, train.bands, apply_network)
    satclf.train.fit(model, add_shifted_copies(train), val, epochs=EPOCHS, out=output_directory)


if __name__ == "__main__":
    train_model(*sys.argv[1:])
