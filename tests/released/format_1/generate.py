"""Writes the files beside it, except `all_layers.*`. It runs on satclf ed27d84, the release of format 1.

PYTHONPATH=tests python tests/released/format_1/generate.py

The architectures are narrowed and cut to one stage, and the backbone is random, so that the files are small.
"""

import dataclasses
import functools
import json
import os
import tempfile
from pathlib import Path

import keras
import numpy as np
import safetensors.numpy
from released_inputs import FIT_OPTIONS, STUDY_OPTIONS, load_chips, split_chips

import satclf
from satclf.fewlabel import probes
from satclf.models import architectures, trunks
from satclf.train import folder

assert __name__ == "__main__", "Importing this script would replace the fixtures."
os.environ["SATCLF_PRECISION"] = "float32"
output_directory, temporary_directory = Path(__file__).parent, Path(tempfile.mkdtemp())
chips = load_chips(temporary_directory / "chips")
train, val = split_chips(chips)

architectures.COMPACT_WIDTHS = (8,)
architectures.INCEPTION_STAGES = (((4, 4, 4, 4, 4, 4),),)
architectures.Stem = functools.partial(architectures.Stem, (8, 8, 8))
trunks.BACKBONES[trunks.RESNET18] = dataclasses.replace(trunks.BACKBONES[trunks.RESNET18], widths=(8,), depths=(1,))
probes.on_trunk = lambda *arguments: trunks.on_trunk(*arguments[:5], 1, 1, *arguments[7:])
rng, weights = np.random.default_rng(0), {}
for conv, norm, shape in (
    ("conv1", "bn1", (64, 3, 7, 7)),
    ("layer1.0.conv1", "layer1.0.bn1", (8, 64, 3, 3)),
    ("layer1.0.conv2", "layer1.0.bn2", (8, 8, 3, 3)),
    ("layer1.0.downsample.0", "layer1.0.downsample.1", (8, 64, 1, 1)),
):
    weights[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
    for name, mean in (("weight", 1), ("bias", 0), ("running_mean", 0), ("running_var", 1)):
        weights[f"{norm}.{name}"] = rng.normal(mean, 0.1, shape[0])
backbone = temporary_directory / "backbone.safetensors"
safetensors.numpy.save_file({name: value.astype("float32") for name, value in weights.items()}, backbone)

pretrained_options = {"backbone": backbone, "stages": 1, "zoom": 2}
models = {
    "compact": satclf.train.fit("compact", train, val, **FIT_OPTIONS).model,
    "inception": satclf.train.fit("inception", train, val, **FIT_OPTIONS).model,
    "pretrained": satclf.train.fit("pretrained", train, val, model_options=pretrained_options, **FIT_OPTIONS).model,
    "probe": satclf.fewlabel.probe(train, val, backbone=backbone),
}
for name, model in models.items():
    for suffix in ("keras", "h5"):
        satclf.save(model, output_directory / f"{name}.{suffix}")
satclf.export(models["compact"], output_directory / "compact.onnx")

# The run is interrupted in the third of four epochs, after 12 of 20 steps.
satclf.save(satclf.models.compact(chips.shape, chips.classes), output_directory / "untrained.keras")
folder.MOST_SECONDS_LOST, folder.SAVING_SHARE = 0, np.inf
step_counter = iter(range(100))


def interrupt(batch, logs):
    if next(step_counter) == 12:
        raise KeyboardInterrupt


fit_untrained = functools.partial(satclf.train.fit, train=train, val=val, **FIT_OPTIONS)
models["resumed"] = fit_untrained(satclf.load(output_directory / "untrained.keras")).model
try:
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=interrupt)]
    fit_untrained(satclf.load(output_directory / "untrained.keras"), out=temporary_directory, callbacks=callbacks)
except KeyboardInterrupt:
    (output_directory / "checkpoint.npz").write_bytes((temporary_directory / "checkpoint.npz").read_bytes())

study = satclf.fewlabel.study(chips, out=temporary_directory / "study", **STUDY_OPTIONS)
for path in (temporary_directory / "study/protocol.json", *temporary_directory.glob("study/points/*")):
    destination = output_directory / path.relative_to(temporary_directory)
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.write_bytes(path.read_bytes())

expected = {name: satclf.predict(model, val).round(6).to_dict("list") for name, model in models.items()}
expected["study"] = study.summary.fillna(0).to_dict("list")
(output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
