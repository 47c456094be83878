"""The ship tutorial: its CNN, its recipe and its split.

python examples/ship_tutorial.py shipsnet.json

Its random split puts chips of one scene in both splits. `chips.split()` keeps each scene in one.
"""

import argparse

from sklearn.model_selection import train_test_split

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("data", help="shipsnet.json, the directory of PNGs, or Kaggle's zip")
parser.add_argument("--epochs", type=int)
arguments = parser.parse_args()

chips = satclf.data.load(arguments.data)
train_indices, test_indices = train_test_split(range(len(chips)), test_size=0.25, random_state=42)

model = satclf.models.ship(input_shape=chips.shape, classes=chips.classes)
satclf.train.fit(model, chips[train_indices], recipe="rmsprop", epochs=arguments.epochs, calibrate=False)
print(satclf.eval.evaluate(model, chips[test_indices]))

satclf.save(model, "ships.h5")
