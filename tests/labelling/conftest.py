import numpy as np
import pytest
from helpers import UTM, make_noise, write_raster

import satclf


@pytest.fixture
def scene_pixels(tmp_path, monkeypatch, random_resnet18):
    """Write `scene.tif` to the working directory: 6×8 tiles of 20 pixels, and a remainder.

    The first column of tiles is nodata, columns 1 to 3 are red, and the others are blue.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(satclf.models.backbones, "get_weights_file", lambda _: str(random_resnet18))
    pixels = make_noise((125, 167, 3), "uint16") // 30 + np.uint16(1)
    pixels[:, :80, 0] += 2000
    pixels[:, 80:, 2] += 2000
    pixels[:, :19] = 0
    write_raster(tmp_path / "scene.tif", pixels, ("red", "green", "blue"), nodata=0, **UTM)
    return pixels
