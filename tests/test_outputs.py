"""No command replaces a file without --overwrite, and no call replaces an input."""

import shutil
from pathlib import Path

import keras
import pytest
from helpers import UTM, make_mosaic, write_raster

import satclf
from satclf import InputError, data
from satclf.train import run_directory

USER_CONTENT = b"the user's own file"
TRAIN = "train chips --model ship --epochs 1 --out out"
STUDY = "study chips --methods majority --budgets 1 --draws 1 --out out"
MAP = "map model.keras scene.tif"
COMMANDS_AND_OUTPUTS = [
    ("inspect chips --out a.html", "a.html"),
    (TRAIN, "out/MODEL_CARD.md"),
    (TRAIN, "out/split-test.txt"),
    (TRAIN, "out/history.csv"),
    ("evaluate model.keras chips --out a.json", "a.json"),
    ("evaluate model.keras chips --suspects a.csv", "a.csv"),
    ("evaluate model.keras chips --suspects a.csv", "a.html"),
    ("predict model.keras chips --review a.csv", "a.html"),
    ("suggest scene.tif --model model.keras -n 2", "to-label.html"),
    ("predict model.keras chips --out a.csv", "a.csv"),
    (STUDY, "out/results.csv"),
    (STUDY, "out/test.txt"),
    ("suggest chips --model model.keras -n 2", "to-label.csv"),
    (MAP, "map.tif"),
    (MAP, "map.tif.aux.xml"),
    (MAP, "map.tif.ovr"),
    (MAP, "map.areas.csv"),
    (f"{MAP} --polygons a.gpkg", "a.gpkg"),
    (f"{MAP} --preview a.png", "a.png"),
    (f"{MAP} --geojson a.geojson", "a.geojson"),
    (f"{MAP} --review a.tif", "a.tif"),
    (f"{MAP} --probabilities a.tif", "a.tif"),
    ("find model.keras scene.tif --label rings --out a.csv", "a.csv"),
    ("find model.keras scene.tif --label rings --overlay a.png", "a.png"),
    ("export model.keras a.onnx", "a.onnx"),
    ("export model.keras saved", "saved/saved_model.pb"),
]


@pytest.fixture(autouse=True)
def working_directory(fit_result, pattern_chips, pattern_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(pattern_directory, "chips", ignore=shutil.ignore_patterns("*[1-9].png"))
    satclf.save(fit_result.model, "model.keras")
    write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels()[::60], 2), **UTM)


def write_user_file(path):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_bytes(USER_CONTENT)


def read_all_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize(("command", "output"), COMMANDS_AND_OUTPUTS)
def test_existing_output_needs_overwrite(run_cli, command, output):
    write_user_file(output)
    files_before = read_all_files()
    status, _, stderr = run_cli(*command.split())
    assert (status, "--overwrite" in stderr) == (1, True)
    assert read_all_files() == files_before
    assert run_cli(*command.split(), "--overwrite")[0] == 0
    assert read_all_files().get(Path(output)) != USER_CONTENT


@pytest.mark.parametrize("name", ["MODEL_CARD.md", "scene.png", "map.png", "map.areas.csv"])
def test_demo_refuses_existing_output(run_cli, name):
    write_user_file(f"out/{name}")
    status, stdout, stderr = run_cli("demo", "--out", "out")
    assert (status, stdout, f"out/{name} already exists" in stderr) == (1, "", True)


@pytest.mark.parametrize(
    "command",
    [
        "train chips --out scene.tif/run",
        "predict missing.keras chips --out scene.tif/new/a.csv",
        "map missing.keras scene.tif --preview scene.tif/a.png",
        "study chips --out scene.tif/study",
    ],
)
def test_unwritable_output_is_named_before_the_work(run_cli, command):
    status, _, stderr = run_cli(*command.split())
    assert status == 1
    assert stderr.startswith(f"Error: {command.split()[-1]}")
    assert "cannot be written" in stderr


def test_python_calls_replace_outputs_but_never_inputs():
    images = sorted(Path("chips").rglob("*.png"))
    rows = "".join(f"{path},{path.parent.name}\n" for path in images)
    for name in ("history.csv", "results.csv"):
        Path(name).write_text(f"file,label\n{rows}")
    Path("model.keras").rename("trained.keras")
    chips, files_before = data.load("history.csv"), read_all_files()
    report = satclf.eval.evaluate("trained.keras", chips)
    for write in (
        lambda: report.save("history.csv"),
        lambda: report.save(images[0]),
        lambda: chips.save_list("history.csv"),
        lambda: data.audit(chips).save("history.csv"),
        lambda: satclf.train.fit("ship", chips, out="."),
        lambda: satclf.fewlabel.study("results.csv", out=".", overwrite=True),
        lambda: satclf.fewlabel.suggest("trained.keras", chips, 2, "history.csv", overwrite=True),
    ):
        with pytest.raises(InputError, match="overwrite an input"):
            write()
    assert read_all_files() == files_before
    report.save("results.csv")
    assert Path("results.csv").read_text().startswith("class,precision")


def test_unfinished_run_resumes_and_overwrite_restarts_it(run_cli, monkeypatch):
    def interrupt(batch, logs):
        raise KeyboardInterrupt

    def run_until_interrupt(**options):
        callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=interrupt)]
        with pytest.raises(KeyboardInterrupt):
            satclf.train.run("ship", data.load("chips"), "out", epochs=1, callbacks=callbacks, **options)

    monkeypatch.setattr(run_directory, "CHECKPOINT_INTERVAL_SECONDS", 0)
    run_until_interrupt()
    status, _, stderr = run_cli(*TRAIN.split())
    assert (status, "checkpoint" in stderr) == (0, True)
    finished_model = Path("out/model.keras").read_bytes()
    run_until_interrupt(overwrite=True)
    assert Path("out/model.keras").read_bytes() == finished_model
    status, _, stderr = run_cli(*TRAIN.split(), "--seed", "1", "--overwrite")
    assert (status, "checkpoint" in stderr) == (0, False)
    assert "already holds" in run_cli(*TRAIN.split())[2]
