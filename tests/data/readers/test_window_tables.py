import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import UTM, make_noise, write_raster
from rasterio.warp import transform

from satclf import InputError, data

PIXELS = make_noise((60, 80, 4), "uint16")
EXPECTED_CHIPS = [PIXELS[:16, :16], PIXELS[20:36, 40:56], PIXELS[40:56, 8:24]]
LONGITUDES, LATITUDES = transform(UTM["crs"], 4326, [500_080, 500_480, 500_160], [4_999_920, 4_999_720, 4_999_520])


@pytest.fixture
def table(tmp_path):
    write_raster(tmp_path / "project/scenes/a.tif", PIXELS, **UTM)
    (tmp_path / "project/labels").mkdir()
    windows = {"window_left": [0, 40, 8], "window_top": [0, 20, 40], "window_width": 16, "window_height": 16}
    columns = {"file": "../scenes/a.tif", "label": ["forest", "dense forest", ""], **windows}
    return pd.DataFrame(columns | {"longitude": LONGITUDES, "latitude": LATITUDES})


@pytest.mark.parametrize("encoding", ["comma", "semicolon", "xlsx"])
def test_table_moves_with_its_scene_and_survives_a_spreadsheet(table, tmp_path, encoding):
    name = "labels/a.xlsx" if encoding == "xlsx" else "labels/a.csv"
    if encoding == "comma":
        table.to_csv(tmp_path / "project" / name, index=False)
    elif encoding == "xlsx":
        table.to_excel(tmp_path / "project" / name, index=False)
    else:
        table = table.astype({"window_top": float}).round(2).assign(file=r"..\scenes\a.tif")
        table.to_csv(tmp_path / "project" / name, sep=";", decimal=",", encoding="utf-8-sig", lineterminator="\r\n")
    chips = data.load(shutil.move(tmp_path / "project", tmp_path / "moved") / name, per_pixel=True)
    np.testing.assert_array_equal(chips.pixels(), EXPECTED_CHIPS)
    np.testing.assert_allclose(chips.coordinates(), np.transpose([LONGITUDES, LATITUDES]))
    assert (chips.classes, chips.labels.tolist(), chips.is_per_pixel) == (["dense forest", "forest"], [1, 0, -1], False)


def test_images_names_a_scene_that_moved(table, tmp_path):
    with pytest.raises(InputError, match=r"a\.tif, which is missing.*--images"):
        data.load(table)
    for images in ("project/scenes", "project/scenes/a.tif"):
        np.testing.assert_array_equal(data.load(table, images=tmp_path / images).pixels(), EXPECTED_CHIPS)


def test_size_resizes_the_same_ground(table, tmp_path):
    pixels = data.load(table, images=tmp_path / "project/scenes", size=32).pixels()
    np.testing.assert_allclose(pixels.mean(axis=(1, 2)), np.mean(EXPECTED_CHIPS, axis=(1, 2)), rtol=1e-3)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"window_left": [0, 400, 8]}, "Row 3 .* is outside"),
        ({"window_width": [16, 16, 0]}, "Row 4 .* whole number"),
        ({"window_top": [0.5, 20, 40]}, "Row 2 .* whole number"),
        ({"latitude": 12}, "are not those of its window"),
    ],
)
def test_invalid_windows_are_refused(table, tmp_path, columns, message):
    with pytest.raises(InputError, match=message):
        data.load(table.assign(**columns), images=tmp_path / "project/scenes")
