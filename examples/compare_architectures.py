"""The xView card's comparison of Inception, VGG and ResNet, on one split of any chips.

python examples/compare_architectures.py EuroSAT_RGB.zip --recipe adam --epochs 10
"""

import argparse

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.add_argument("--recipe", default="fast")
parser.add_argument("--epochs", type=int)
arguments = parser.parse_args()

train, val, test = satclf.data.load(arguments.data).split(seed=0)
models = {
    name: satclf.train.fit(name, train, val, recipe=arguments.recipe, epochs=arguments.epochs).model
    for name in ("inception", "vgg", "resnet")
}
print(satclf.eval.compare(models, test).round(4).to_string())
