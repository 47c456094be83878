import os
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import get_labels_by_id, make_noise, write_image, write_image_tree, write_raster

from satclf import InputError, data

PIXELS = make_noise()


@pytest.mark.parametrize("template", ["set\\{}", "./set/{}", ".\\set\\{}", "/set/{}"])
def test_zip_member_names_are_normalised(tmp_path, template):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(template.format("x.tif"), write_raster(tmp_path / "x.tif", PIXELS).read_bytes())
        archive.writestr(template.format("labels.csv"), "file,label\nx,sea\n")
    for source in ("a.zip", "a.zip/set/labels.csv", "a.zip/set/x.tif"):
        np.testing.assert_array_equal(data.load(tmp_path / source).pixels(), [PIXELS])


@pytest.mark.skipif(sys.platform != "linux", reason="Other file systems require Unicode names.")
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_non_utf8_file_name_is_read(tmp_path, suffix):
    path = tmp_path / os.fsdecode(b"for\xeat/caf\xe9." + suffix.encode())
    write_image(path, PIXELS)
    chips = data.load(tmp_path)
    assert get_labels_by_id(chips) == {f"forêt/café.{suffix}": "forêt"}
    chips.save_list(tmp_path / "list.txt")
    from_table = data.load(pd.DataFrame({"file": ["café"], "label": ["x"]}), images=tmp_path)
    for loaded in (chips.select(tmp_path / "list.txt"), from_table, data.load(path), data.load(path.parent)):
        np.testing.assert_array_equal(loaded.pixels(), [PIXELS])


def test_repeated_file_names_are_matched_by_their_directories(tmp_path):
    names = [f"wrapper/site{site}/{index}.png" for site in (1, 11) for index in range(2)]
    table = pd.DataFrame({"file": ["site11/0", "old/wrapper/site1/1.png", "SITE1\\0.png"], "label": "x"})
    chips = data.load(table, images=write_image_tree(tmp_path, *names))
    assert chips.table["id"].tolist() == [names[2], names[1], names[0]]
    assert chips.select(table["file"][::-1]).table["id"].tolist() == names[:3]
    with pytest.raises(InputError, match="could be"):
        chips.select(["0"])
