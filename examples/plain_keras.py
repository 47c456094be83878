"""satclf's layers in your own model, trained by plain `model.fit` on your own `tf.data` pipeline, then evaluated.

python examples/plain_keras.py EuroSAT_RGB --size 64
"""

import argparse

import keras

import satclf

parser = argparse.ArgumentParser()
parser.add_argument("directory", help="with a subdirectory of images for each class")
parser.add_argument("--size", type=int, default=64)
parser.add_argument("--epochs", type=int, default=10)
arguments = parser.parse_args()

keras.utils.set_random_seed(0)
train, test = keras.utils.image_dataset_from_directory(
    arguments.directory, image_size=(arguments.size,) * 2, validation_split=0.2, subset="both", seed=0
)
class_names = train.class_names
train, test = (dataset.map(lambda pixels, labels: (pixels / 255, labels)) for dataset in (train, test))

model = keras.Sequential(
    [
        keras.Input((arguments.size, arguments.size, 3)),
        keras.layers.RandomFlip(),
        satclf.layers.ConvBlock(32, strides=2),
        satclf.layers.InceptionModule(16, 16, 32, 8, 16, 16),
        satclf.layers.ResidualBlock(96, strides=2),
        keras.layers.GlobalAveragePooling2D(),
        keras.layers.Dense(len(class_names), activation="softmax"),
    ]
)
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(train, epochs=arguments.epochs, shuffle=False, verbose=2)

test.class_names = class_names  # `map` drops them.
print(f"Keras: accuracy {model.evaluate(test, verbose=0)[1]:.2%}")
print(satclf.eval.evaluate(model, test))
