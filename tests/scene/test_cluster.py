"""Maps on a Dask cluster equal those of one process, bit for bit."""

import os
import pickle
import signal
import socket
import sys
from pathlib import Path

import dask
import keras
import numpy as np
import pandas as pd
import pytest
import rioxarray
from helpers import UTM, make_noise, write_raster
from scene_helpers import (
    LOOPBACK,
    build_chip_model,
    build_pixel_model,
    make_scene,
    read_raster,
    start_cluster,
    write_triangle_mask,
)

import satclf
from satclf import InputError
from satclf.inference import openvino_conversion
from satclf.inference.shared_model import FixedPlanPredictor, PlanChoice, SharedModel
from satclf.scene import blocks, cluster, pixels
from satclf.scene.rasters import RasterWriter

FILE_NAMES = {"probabilities": "p.tif", "review": "r.tif", "polygons": "m.geojson"}


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with start_cluster(tmp_path_factory.mktemp("worker"), worker_count=1, thread_count=2) as client:
        yield client


@pytest.fixture(autouse=True)
def use_small_blocks(monkeypatch, tmp_path):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * 48**2)
    monkeypatch.setattr(pixels, "TILE_LENGTH", 24)
    monkeypatch.setattr(pixels, "TILES_PER_BLOCK", 2)
    monkeypatch.chdir(tmp_path)
    write_raster(Path("scene.tif"), make_scene(), nodata=0, tiled=True, blockxsize=32, blockysize=32, **UTM)


def write_map(model, scene, directory, file_names=FILE_NAMES, **options):
    outputs = {option: f"{directory}/{name}" for option, name in file_names.items()}
    return satclf.scene.classify(model, scene, f"{directory}/map.tif", verbose=False, **outputs, **options)


def assert_equal_maps(actual, expected):
    assert (expected.areas["cells"] > 0).sum() > 1
    pd.testing.assert_frame_equal(actual.areas, expected.areas, check_exact=True)
    assert actual.review == expected.review
    for name, path in expected.paths.items():
        assert actual.paths[name].read_bytes() == path.read_bytes(), name


def call_before_each_write(monkeypatch, function):
    write_block = RasterWriter.write_block
    monkeypatch.setattr(RasterWriter, "write_block", lambda *arguments: (function(), write_block(*arguments)))


@pytest.mark.parametrize(
    ("build_model", "options"),
    [
        (build_chip_model, {"stride": 3, "min_area": 3000, "file_names": FILE_NAMES | {"preview": "m.png"}}),
        (lambda: build_chip_model(multilabel=True), {"model_resolution": 7, "bands": [2, 0, 1], "scale": 0.5}),
        (build_pixel_model, {"model_resolution": 13}),
        (build_pixel_model, {"stride": 4}),
    ],
)
def test_keras_model_in_memory_gives_equal_files(client, build_model, options):
    model, options = build_model(), options | {"mask": write_triangle_mask("mask.gpkg")}
    expected = write_map(model, "scene.tif", "local", **options)
    assert_equal_maps(write_map(model, "scene.tif", "remote", client=client, **options), expected)


def test_worker_follows_the_runtime_that_the_client_chose(client, monkeypatch):
    pytest.importorskip("openvino")
    model = build_chip_model()
    on_tensorflow = write_map(model, "scene.tif", "tensorflow")
    monkeypatch.setattr(openvino_conversion, "MIN_PIXELS_PER_THREAD", 0)  # The worker would choose TensorFlow.
    expected = write_map(model, "scene.tif", "openvino")
    assert expected.paths["probabilities"].read_bytes() != on_tensorflow.paths["probabilities"].read_bytes()
    assert_equal_maps(write_map(model, "scene.tif", "remote", client=client), expected)


def test_worker_with_another_precision_is_refused(monkeypatch):
    monkeypatch.setenv("SATCLF_PRECISION", "float32")
    predictor = SharedModel(build_chip_model()).predictor
    with pytest.raises(InputError, match=r"in bfloat16, but a worker in float32.*SATCLF_PRECISION"):
        FixedPlanPredictor(predictor, PlanChoice((8, 8), 2**30, is_converted=False, is_reduced=True))


def test_model_is_loaded_once_until_its_weights_change():
    def load_copy():
        return pickle.loads(pickle.dumps(SharedModel(model))).predictor

    model = build_chip_model()
    first_predictor = load_copy()
    assert load_copy() is first_predictor
    model.trainable_weights[-1].assign(np.ones(3))
    np.testing.assert_array_equal(load_copy().model.trainable_weights[-1], np.ones(3))


def test_killed_worker_loses_nothing_and_onnx_needs_no_tensorflow(tmp_path, monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_VALUES", 3 * 20**2)
    model, images = build_chip_model(), make_noise((200, 8, 8, 3))
    chips = satclf.data.from_arrays(images, satclf.predict(model, images)["label"].tolist())
    satclf.eval.calibrate(model, chips[:100], chips[100:])
    model, scene = satclf.export(model, "model.onnx").path, "scene.tif"
    expected = write_map(model, scene, "local", stride=4)
    with start_cluster(tmp_path, worker_count=2, thread_count=1) as client:
        process_ids, task_counts = client.run(os.getpid), []

        def kill_worker_and_count_tasks():
            holders = client.who_has()
            task_counts.append(sum(key[0].startswith("classify") for key in client.cluster.scheduler.tasks.copy()))
            if len(task_counts) == 3:
                address = next(workers[0] for key, workers in holders.items() if str(key).startswith("SharedModel"))
                os.kill(process_ids[address], signal.SIGKILL)

        call_before_each_write(monkeypatch, kill_worker_and_count_tasks)
        assert_equal_maps(write_map(model, scene, "remote", stride=4, client=client), expected)
        (modules,) = client.run(eval, "set(__import__('sys').modules)").values()  # One worker is left.
    assert "onnxruntime" in modules
    assert not {"tensorflow", "keras"} & modules
    assert len(task_counts) > 24
    assert max(task_counts) <= 12


@pytest.mark.parametrize("chunks", [None, 50])
def test_data_array_is_mapped_on_the_cluster(client, chunks):
    model = build_chip_model()
    expected = write_map(model, "scene.tif", "local")
    with rioxarray.open_rasterio("scene.tif") as array:
        array = array.load().chunk(chunks) if chunks else array.load()
    assert_equal_maps(write_map(model, array, "remote", client=client), expected)
    result = satclf.scene.classify(model, array, client=client, verbose=False)
    np.testing.assert_array_equal(result.compute(scheduler=client), read_raster(expected)[0])


def test_command_maps_many_scenes_on_the_cluster(client, run_cli):
    satclf.save(build_chip_model(), "model.keras")
    scenes = [write_raster(Path(f"in/{seed}.tif"), make_scene(seed=seed), **UTM) for seed in range(2)]
    assert run_cli("map", "model.keras", *scenes, "--out", "local")[0] == 0
    scheduler = client.cluster.scheduler
    task_count = scheduler.n_tasks
    assert run_cli("map", "model.keras", *scenes, "--out", "remote", "--scheduler", scheduler.address)[0] == 0
    assert scheduler.n_tasks > task_count
    for path in Path("local").iterdir():
        assert Path("remote", path.name).read_bytes() == path.read_bytes()


def test_scene_that_a_worker_cannot_open_is_named(client, monkeypatch):
    create_remote_job = cluster.create_remote_job

    def create_job_and_remove_scene(*arguments):
        remote_job = create_remote_job(*arguments)
        os.remove("scene.tif")
        return remote_job

    monkeypatch.setattr(cluster, "create_remote_job", create_job_and_remove_scene)
    with pytest.raises(InputError, match=r"A worker on .* cannot open .*scene\.tif .*shared file system"):
        write_map(build_chip_model(), "scene.tif", "remote", client=client)
    assert not os.listdir("remote")


def test_model_that_a_worker_cannot_load_is_named(client):
    network = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Lambda(lambda pixels: pixels[:, 0, 0])])
    with pytest.raises(InputError, match=r"A worker cannot load the model \(model.keras holds a Lambda"):
        write_map(network, "scene.tif", "remote", client=client)


def test_lost_scheduler_stops_a_batch(client):
    closed_client = type(client)(client.scheduler.address, set_as_default=False)
    closed_client.close()
    with pytest.raises(ConnectionError, match="connection to the Dask scheduler is lost"):
        satclf.scene.classify_many(build_chip_model(), ["scene.tif"], "maps", client=closed_client)


def test_unreachable_scheduler_is_named(run_cli):
    with socket.socket() as unused, dask.config.set({"distributed.comm.timeouts.connect": "0.2s"}):
        unused.bind((LOOPBACK, 0))  # It does not listen.
        address = f"tcp://{LOOPBACK}:{unused.getsockname()[1]}"
        status, _, stderr = run_cli("map", "eurosat", "scene.tif", "--scheduler", address)
    assert (status, f"No Dask scheduler answers at {address}" in stderr) == (1, True)


def test_missing_extra_and_invalid_client_are_named(run_cli, monkeypatch):
    with pytest.raises(InputError, match=r"client must be a distributed\.Client"):
        write_map(build_chip_model(), "scene.tif", "remote", client="an address")
    monkeypatch.setitem(sys.modules, "distributed", None)
    status, _, stderr = run_cli("map", "eurosat", "scene.tif", "--scheduler", "an address")
    assert (status, "'dask' extra" in stderr) == (1, True)
