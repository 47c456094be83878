"""A bag of SIFT words on STL-10: five classifiers, by vocabulary size and by training chips per class.

python examples/stl10_words.py
python examples/stl10_words.py chips --words 50 200 --chips 20 80
"""

import argparse
import itertools

import pandas as pd

import satclf
from satclf.fewlabel import CLASSIFIERS, VisualWords

parser = argparse.ArgumentParser()
parser.add_argument("data", nargs="?", default="tfds:stl10")
parser.add_argument("--words", nargs="+", type=int, default=[50, 200, 500])
parser.add_argument("--chips", nargs="+", type=int, default=[50, 200, 500])
parser.add_argument("--detector", default="sift", choices=["sift", "dense", "harris"])
arguments = parser.parse_args()

train, _, test = satclf.data.load(arguments.data, splits=["train", "test"]).split(val=0)
rows = []
for word_count in arguments.words:
    vocabulary = VisualWords(word_count, arguments.detector).fit(train)
    train_features, test_features = vocabulary.transform(train), vocabulary.transform(test)
    for chips_per_class, name in itertools.product(arguments.chips, CLASSIFIERS):
        indices = train.table.sample(frac=1, random_state=0).groupby("label").head(chips_per_class).index
        classifier = CLASSIFIERS[name]().fit(train_features[indices], train.labels[indices])
        accuracy = classifier.score(test_features, test.labels)
        rows.append({"words": word_count, "chips": chips_per_class, "classifier": name, "accuracy": accuracy})
print(pd.DataFrame(rows).pivot(index=["words", "chips"], columns="classifier", values="accuracy").round(3))
