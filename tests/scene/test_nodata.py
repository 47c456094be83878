"""Scenes and tables with nothing to classify."""

import os

import numpy as np
import pandas as pd
import pytest
import rasterio
from helpers import UTM, make_mosaic, run_python, write_raster

import satclf
from satclf import InputError, data

MAP_AND_FIND = """
import sys, satclf
model, scene, output = sys.argv[1:]
print(satclf.scene.classify(model, scene, output, verbose=False).areas["cells"].sum())
print(len(satclf.scene.find(model, scene, "rings", threshold=0.5, verbose=False)) > 0)
"""


def test_nodata_block_is_skipped_with_onednn(fit_result, pattern_chips, tmp_path):
    pixels = np.zeros((1300, 1300, 3), "uint8")
    pixels[:48, :48] = make_mosaic(pattern_chips.pixels()[::60], 2).clip(1)
    scene = write_raster(tmp_path / "scene.tif", pixels, nodata=0, tiled=True, **UTM)
    satclf.save(fit_result.model, tmp_path / "a.keras")
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"}
    process = run_python(MAP_AND_FIND, tmp_path / "a.keras", scene, tmp_path / "map.tif", env=environment)
    assert process.stdout.split() == ["4", "True"]


@pytest.mark.parametrize(("dtype", "nodata"), [("uint8", 0), ("float32", np.nan), ("float64", np.finfo(float).min)])
def test_all_nodata_scene_gives_empty_outputs(fit_result, tmp_path, dtype, nodata):
    scene = write_raster(tmp_path / "scene.tif", np.full((60, 60, 3), nodata, dtype), nodata=nodata, **UTM)
    outputs = {"preview": tmp_path / "a.png", "geojson": tmp_path / "a.geojson", "probabilities": tmp_path / "p.tif"}
    result = satclf.scene.classify(fit_result.model, scene, tmp_path / "map.tif", verbose=False, **outputs)
    assert result.areas[["cells", "share", "km2"]].to_numpy().tolist() == [[0, 0, 0]] * 4
    with rasterio.open(result) as class_map:
        assert class_map.read(1, masked=True).mask.all()
    detections = satclf.scene.find(fit_result.model, scene, "rings", tmp_path / "a.csv", overlay=tmp_path / "b.png")
    assert len(detections) == len(pd.read_csv(tmp_path / "a.csv")) == 0


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("nodata", [np.finfo(float).min, -9999.9])
def test_float64_nodata_is_masked_in_chips_and_scenes(colour_chips, tmp_path, nodata):
    pixels = colour_chips.pixels()[:16].astype(float)
    pixels[:, :2] = nodata
    for index, chip in enumerate(pixels):
        write_raster(tmp_path / "chips" / str(index % 2) / f"{index}.tif", chip, nodata=nodata)
    chips = data.load(tmp_path / "chips")
    assert np.isnan(chips.values()).mean() == 2 / 18
    satclf.save(satclf.train.fit("ship", chips, chips, epochs=20, verbose=False).model, tmp_path / "a.h5")
    pixels[3] = nodata
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(pixels[:4], 1), nodata=nodata)
    with rasterio.open(satclf.scene.classify(tmp_path / "a.h5", scene, tmp_path / "map.tif")) as class_map:
        assert class_map.read(1).tolist() == [[0, 1, 0, 255]]


def test_empty_inputs_give_an_empty_table_or_a_clear_error(fit_result, pattern_chips):
    predictions = satclf.predict(fit_result.model, pattern_chips[:0])
    assert (len(predictions), list(predictions)[:3]) == (0, ["id", "label", "confidence"])
    with pytest.raises(InputError, match="no chips"):
        satclf.eval.evaluate(fit_result.model, pattern_chips[:0])
    with pytest.raises(InputError, match="no rows"):
        satclf.predict(fit_result.model, pd.DataFrame({"file": []}))
