"""Train, evaluate, save and use a land-cover model.

python examples/eurosat.py EuroSAT_RGB.zip
python examples/eurosat.py tfds:eurosat/rgb
"""

import argparse

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("data", help="class directories, their zip, or a tfds: name")
parser.add_argument("--model", default="pretrained")
parser.add_argument("--epochs", type=int)
arguments = parser.parse_args()

chips = satclf.data.load(arguments.data)
train, val, test = chips.split(val=0.2, test=0.2, seed=0)
model = satclf.train.fit(arguments.model, train, val, epochs=arguments.epochs).model

report = satclf.eval.evaluate(model, test)
print(report)
report.save("landcover.html")

satclf.save(model, "landcover.keras")
print(satclf.predict("landcover.keras", test[:5]))
