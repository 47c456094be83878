import json
import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import make_noise, write_image
from sklearn.model_selection import train_test_split

from satclf import InputError, data

PIXELS = make_noise((3, 80, 80, 3))
DOCUMENT = {
    "data": PIXELS.transpose(0, 3, 1, 2).reshape(3, -1).tolist(),
    "labels": [1, 1, 0],
    "locations": [[-122.5, 37.75], [-118.25, 33.5], [-122.125, 37.5]],
    "scene_ids": ["20170505_181258_0e2f", "20170610_1_0f52", "20170505_181258_0e2f"],
}


@pytest.mark.parametrize("json_options", [{}, {"indent": 1}, {"separators": (",", ":")}])
@pytest.mark.parametrize("key_step", [1, -1])
def test_json_and_png_directory_load_equal_chips(tmp_path, json_options, key_step):
    (tmp_path / "shipsnet.json").write_text(json.dumps(dict(list(DOCUMENT.items())[::key_step]), **json_options))
    for pixels, (_, label, (x, y), scene) in zip(PIXELS, zip(*DOCUMENT.values(), strict=True), strict=True):
        write_image(tmp_path / "shipsnet" / "shipsnet" / f"{label}__{scene}__{x}_{y}.png", pixels)
    write_image(tmp_path / "scenes" / "sfbay_1.png")
    from_json, from_pngs = data.load(tmp_path / "shipsnet.json"), data.load(tmp_path)
    for chips in (from_json, from_pngs):
        assert (chips.classes, chips.labels.tolist()) == (["no-ship", "ship"], [1, 1, 0])
        np.testing.assert_array_equal(chips.pixels(), PIXELS)
    pd.testing.assert_frame_equal(from_json.table.drop(columns="id"), from_pngs.table.drop(columns="id"))
    assert from_pngs.table["group"].tolist() == DOCUMENT["scene_ids"]
    assert len(from_pngs.select(from_json.table["id"])) == 3


def test_zip_containing_only_json_is_loaded(tmp_path):
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "shipsnet.json").write_text(json.dumps(DOCUMENT))
    archive = shutil.make_archive(tmp_path / "a", "zip", tmp_path / "set")
    np.testing.assert_array_equal(data.load(archive).pixels(), PIXELS)


@pytest.mark.parametrize("overrides", [{"labels": [1, 0]}, {"labels": [1, 2, 0]}, {"data": [[1, 2]] * 3}])
def test_corrupt_json_is_rejected(tmp_path, overrides):
    (tmp_path / "shipsnet.json").write_text(json.dumps({**DOCUMENT, **overrides}))
    with pytest.raises(InputError, match="not a valid ShipsNet file"):
        data.load(tmp_path / "shipsnet.json")


def test_chip_order_reproduces_tutorial_split(real_data):
    chips = data.load(real_data / "shipsnet")
    _, test = train_test_split(np.arange(len(chips)), test_size=0.25, random_state=42)
    assert np.bincount(chips[test].labels).tolist() == [733, 267]
    assert chips.table["group"].nunique() == 434
