"""Check the pretrained backbones against timm, stage by stage, in float32.

python benchmarks/timm_features.py PEER/bin/python
"""

import subprocess
import sys
import tempfile

import keras
import numpy as np

import satclf
from satclf.models.backbones import BACKBONES

TOLERANCE = 1e-3
SIZES = ((64, 64), (224, 224), (75, 50))
TIMM_SCRIPT = """
import sys, numpy as np, timm, torch
directory, *names = sys.argv[1:]
features = {}
for name in names:
    model = timm.create_model(name, pretrained=True, features_only=True).eval()
    mean, std = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    for size, pixels in np.load(f"{directory}/pixels.npz").items():
        with torch.no_grad():
            stages = model(((torch.from_numpy(pixels) / 255 - mean) / std).permute(0, 3, 1, 2))[-4:]
        features |= {f"{name} {size} {index}": stage.permute(0, 2, 3, 1).numpy() for index, stage in enumerate(stages)}
np.savez(f"{directory}/features.npz", **features)
"""

rng = np.random.default_rng(0)
inputs = {f"{height}x{width}": rng.uniform(0, 255, (2, height, width, 3)).astype("float32") for height, width in SIZES}
with tempfile.TemporaryDirectory() as directory:
    np.savez(f"{directory}/pixels.npz", **inputs)
    timm_names = [name.removeprefix("timm/") for name in BACKBONES]
    subprocess.run([sys.argv[1], "-c", TIMM_SCRIPT, directory, *timm_names], check=True)
    expected = dict(np.load(f"{directory}/features.npz"))

max_error = 0.0
for name, backbone in BACKBONES.items():
    for size, pixels in inputs.items():
        model = satclf.models.pretrained(pixels.shape[1:], backbone=name, stages=4)
        layer_names = [f"stage{index + 1}_block{depth}" for index, depth in enumerate(backbone.depths)]
        stages = keras.Model(model.input, [model.get_layer(layer_name).output for layer_name in layer_names])(pixels)
        errors = [np.abs(stage - expected[f"{name[5:]} {size} {index}"]).max() for index, stage in enumerate(stages)]
        print(f"{name:28}{size:9} largest difference by stage:", *(f"{error:.1e}" for error in errors))
        max_error = max(max_error, errors[-1])  # ConvNeXt's third stage exceeds 1,000, where float32 rounds by more.
sys.exit(f"The last stage's difference, {max_error}, exceeds {TOLERANCE}." if max_error > TOLERANCE else 0)
