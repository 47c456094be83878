"""TensorFlow is imported only when it is used."""

from pathlib import Path

import pytest
from helpers import UTM, make_mosaic, run_python, write_raster

import satclf
from satclf.utils import defaults

WITHOUT_TENSORFLOW = """
import sys, satclf, satclf.cli
assert satclf.cli.main(["--help"]) == 0
assert not {"numpy", "pandas"} & set(sys.modules)
chips, model, scene, output = sys.argv[1:]
satclf.data.load(chips, size=20).split()[0].pixels()
for arguments in (
    ["inspect", chips, "--out", f"{output}.html"],
    ["predict", model, chips],
    ["evaluate", model, chips, "--out", f"{output}-report.html"],
    ["map", model, scene, "--out", f"{output}.tif", "--model-resolution", "20"],
    ["find", model, scene, "--label", "rings"],
):
    assert satclf.cli.main(arguments) == 0, arguments
assert not {"tensorflow", "keras"} & set(sys.modules)
"""


def test_reading_chips_and_running_onnx_do_not_import_backend(fit_result, pattern_chips, pattern_directory, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels()[::15], 4), **UTM)
    model = satclf.export(fit_result.model, tmp_path / "a.onnx").path
    run_python(WITHOUT_TENSORFLOW, pattern_directory, model, scene, tmp_path / "output")


@pytest.mark.parametrize(
    "imports",
    [
        "import satclf, keras",
        "import keras, satclf",
        "import satclf, tensorflow, keras",
        "import satclf.backend.hardware, keras",
        "import satclf.train, keras",
    ],
)
def test_keras_opens_satclf_files_in_any_import_order(imports):
    code = f"""{imports}, sys
assert keras.saving.load_model(sys.argv[1]).output_shape == (None, 3)
assert keras.saving.get_registered_object("satclf>ConvMuon")
"""
    run_python(code, Path(__file__).parent / "released/format_1/all_layers.keras")


def test_help_lists_every_architecture_and_method(run_cli):
    assert all(name in run_cli("train", "--help")[1] for name in satclf.models.ARCHITECTURES)
    assert defaults.METHOD_NAMES.split(", ") == list(satclf.fewlabel.METHODS)
