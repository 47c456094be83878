"""Many scenes in one call, resuming, and the files of a killed run."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import UTM, write_raster
from scene_helpers import build_chip_model, make_scene, read_raster, write_triangle_mask

import satclf
from satclf import InputError
from satclf.utils import write_atomically

SCENES = ["2023/a.tif", "2024/a.tif", "2024/b.tif"]
MAP_FILES = {"map.tif", "map.tif.aux.xml", "map.areas.csv"}
# It runs the command, and is killed in the given call of a function.
KILLED_COMMAND = """
import itertools, os, pkgutil, signal, sys, satclf.cli
owner_name, name, fatal_index, *arguments = sys.argv[1:]
owner, indices = pkgutil.resolve_name(owner_name), itertools.count()
function = getattr(owner, name)
def call_or_die(*arguments):
    if next(indices) == int(fatal_index):
        os.kill(os.getpid(), signal.SIGKILL)
    return function(*arguments)
setattr(owner, name, call_or_die)
satclf.cli.main(arguments)
"""


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return satclf.export(build_chip_model(), tmp_path_factory.mktemp("model") / "model.onnx").path


@pytest.fixture(autouse=True)
def write_scenes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, path in enumerate(SCENES):
        write_raster(Path(path), make_scene(seed=seed), nodata=0, **UTM)


def classify_many(model, scenes=SCENES, directory="maps", **options):
    return satclf.scene.classify_many(model, scenes, directory, verbose=False, **options)


def get_modification_times():
    return {path.name: path.stat().st_mtime_ns for path in Path("maps").iterdir() if path.name != "areas.csv"}


def test_command_maps_each_scene_reports_bad_ones_and_skips_finished_ones(run_cli, model_path):
    Path("2024/damaged.tif").write_bytes(Path(SCENES[0]).read_bytes()[:5000])
    command = ["map", model_path, "2024/damaged.tif", "missing.tif", *SCENES, "--out", "maps", "--review", "review.tif"]
    status, stdout, stderr = run_cli(*command)
    assert (status, "Mapped 3 scenes, skipped 0 finished, and 2 failed" in stdout) == (1, True)
    assert ("Error: damaged: " in stderr, "Error: missing: " in stderr, stderr.count("Mapping")) == (True, True, 1)
    table, cell_counts = pd.read_csv("maps/areas.csv", index_col="scene"), 0
    for name, scene in zip(["2023_a", "2024_a", "b"], SCENES, strict=True):
        expected = satclf.scene.classify(model_path, scene, "single.tif", verbose=False)
        np.testing.assert_array_equal(read_raster(f"maps/{name}.tif"), read_raster(expected))
        pd.testing.assert_frame_equal(table.loc[name].reset_index(drop=True), pd.read_csv("single.areas.csv"))
        assert Path(f"maps/{name}.review.tif").exists()
        cell_counts += expected.areas["cells"]
    assert f" {cell_counts['town']} " in next(line for line in stdout.splitlines() if line.startswith("town"))

    times, table_text = get_modification_times(), Path("maps/areas.csv").read_text()
    assert "Mapped 0 scenes, skipped 3 finished" in run_cli(*command)[1]
    assert (get_modification_times(), Path("maps/areas.csv").read_text()) == (times, table_text)
    write_raster(Path("2024/damaged.tif"), make_scene(), **UTM)
    os.remove("maps/b.tif")
    status, stdout, _ = run_cli(*(argument for argument in command if argument != "missing.tif"))
    assert (status, "Mapped 2 scenes, skipped 2 finished" in stdout, Path("maps/b.tif").exists()) == (0, True, True)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"model": build_chip_model(seed=1)}, "with another model"),
        (lambda: {"stride": 4}, "with other options"),
        (lambda: {"nodata": 7}, "with other options"),
        (lambda: {"mask": write_triangle_mask("mask.gpkg")}, "with other options"),
        (lambda: write_raster(Path(SCENES[0]), make_scene(seed=9), **UTM) and {}, "from other or changed files"),
        (lambda: {"scenes": SCENES[1:2]}, "from other or changed files"),
        (lambda: write_raster(Path("maps/a.tif"), make_scene()) and {}, "changed since it was written"),
        (lambda: os.remove("maps/a.record.json") or {}, "no record"),
    ],
)
def test_map_of_other_inputs_is_neither_kept_silently_nor_replaced(model_path, change, cause):
    arguments = {"model": model_path, "scenes": SCENES[:1]}
    classify_many(**arguments)
    arguments |= change()
    times, batch = get_modification_times(), classify_many(**arguments)
    assert (cause in batch.errors["a"], batch.maps, get_modification_times()) == (True, {}, times)
    assert not classify_many(**arguments, overwrite=True).errors
    assert classify_many(**arguments).skipped == ["a"]


def test_saved_copy_of_a_model_is_the_same_model_and_skipped_areas_are_equal():
    satclf.save(model := build_chip_model(), "model.keras")
    scenes = {"north": [write_raster(Path(f"{band}.tif"), make_scene(band_count=1, seed=band)) for band in range(3)]}
    first, second = (classify_many(each, scenes, nodata=np.nan) for each in (model, "model.keras"))
    assert (first.errors, second.errors, first.skipped, second.skipped) == ({}, {}, [], ["north"])
    pd.testing.assert_frame_equal(second.areas, first.areas, check_exact=True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"directory": "2024", "overwrite": True}, "would overwrite an input"),
        ({"scenes": SCENES[0]}, "non-empty list"),
        ({"scenes": {"../a": SCENES[0]}}, "no directory"),
        ({"preview": "previews/a.png"}, "such as preview.png"),
        ({"review": "x.tif", "probabilities": "x.tif"}, "Two outputs"),
        ({"directory": "own"}, "areas.csv already exists"),
    ],
)
def test_invalid_batch_is_refused_before_any_map(model_path, arguments, message):
    Path("own").mkdir()
    Path("own/areas.csv").write_text("the user's table")
    with pytest.raises(InputError, match=message):
        classify_many(model_path, **arguments)
    assert not list(Path().rglob("*.json"))


@pytest.mark.parametrize(
    "fatal_call", [("satclf.scene.rasters:RasterWriter", "write_block", "0"), ("os", "replace", "2")]
)
def test_next_run_removes_what_a_killed_run_left(run_cli, model_path, fatal_call):
    command = ["map", str(model_path), SCENES[0], "--out", "out/map.tif"]
    environment = os.environ | {"PYTHONPATH": str(Path(satclf.__file__).parents[1])}
    process = subprocess.run([sys.executable, "-c", KILLED_COMMAND, *fatal_call, *command], env=environment)
    assert process.returncode == -signal.SIGKILL
    assert set(os.listdir("out")) - MAP_FILES
    assert run_cli(*command)[0] == 0
    assert set(os.listdir("out")) == MAP_FILES


def test_files_of_a_live_writer_are_not_removed(model_path):
    with write_atomically("maps/other.txt") as temporary_path:
        temporary_path.write_text("unfinished")
        classify_many(model_path)
    assert Path("maps/other.txt").read_text() == "unfinished"
