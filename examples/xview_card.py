"""The xView card's experiment: Inception on 128-pixel crops, with Adam and label smoothing.

python examples/xview_card.py xView_train.geojson --images train_images
python examples/xview_card.py xview_ann_train.json

The card's metrics come from the validation chips that also selected its best epoch. These come from test chips.
"""

import argparse

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("annotations", help="xView's GeoJSON, or the course's JSON")
parser.add_argument("--images", help="by default, the annotation file's directory")
parser.add_argument("--size", type=int, default=128)
parser.add_argument("--epochs", type=int, default=50)
arguments = parser.parse_args()

chips = satclf.data.load(arguments.annotations, images=arguments.images, size=arguments.size)
train, val, test = chips.split(val=0.1, test=0.1)  # The groups are the source images.
model = satclf.models.inception(input_shape=chips.shape, classes=chips.classes)
satclf.train.fit(model, train, val, recipe="adam", epochs=arguments.epochs)

print(satclf.eval.evaluate(model, test))
satclf.save(model, "xview.keras")
