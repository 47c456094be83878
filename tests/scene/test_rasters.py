"""The values, names, colours and layout of a map's rasters."""

import itertools
import json
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import rasterio
import rasterio.shutil
from helpers import UTM, run_python
from rasterio.env import get_gdal_config

from satclf import InputError, Notice
from satclf.raster import Georeference, Window
from satclf.scene.colours import assign_colours
from satclf.scene.legend import Legend
from satclf.scene.rasters import open_rasters
from satclf.tasks import Task

GEOREFERENCE = Georeference(rasterio.CRS.from_string(UTM["crs"]), UTM["transform"])
EUROSAT_CLASSES = (
    "AnnualCrop", "Forest", "HerbaceousVegetation", "Highway", "Industrial",
    "Pasture", "PermanentCrop", "Residential", "River", "SeaLake",
)  # fmt: skip
WRITE_WITH_SIZE_LIMIT = """
import pathlib, resource, signal, sys
import numpy as np
from satclf.raster import Georeference, Window
from satclf.scene.legend import Legend
from satclf.scene.rasters import open_rasters
from satclf.tasks import Task
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
labels = np.random.default_rng(0).integers(250, size=(512, 512))
for limit in (100_000, 262_144, 290_000, 1_000_000):  # Within the staging file, at its end, within the copy, beyond it.
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    path = pathlib.Path(sys.argv[1], f"{limit}.tif")
    try:
        with open_rasters({"out": path}, labels.shape, Georeference(), Legend.create(Task.create(250))) as writer:
            writer.write_block(Window(0, 0, *labels.shape), labels >= 0, {"out": labels})
        print("written")
    except OSError:
        print("failed")
"""


@pytest.mark.parametrize("is_dense", [False, True])
def test_blocks_become_cloud_optimised_geotiffs(tmp_path, is_dense):
    rng, shape = np.random.default_rng(0), (700, 1100)
    probabilities, valid = rng.random((*shape, 3), "float32"), rng.random(shape) < 0.9
    valid[:300, :400], valid[300:600, 400:800] = True, False
    layers = {"out": probabilities.argmax(2), "review": probabilities.max(2) < 0.5, "probabilities": probabilities}
    paths, cache_size = {name: tmp_path / f"{name}.tif" for name in layers}, get_gdal_config("GDAL_CACHEMAX")
    with open_rasters(paths, shape, GEOREFERENCE, Legend.create(Task(("10", "2", "50")))) as writer:
        for top, left in itertools.product(range(0, 700, 300), range(0, 1100, 400)):
            window = Window(top, left, 300, 400).clip(shape)
            if (block_valid := valid[window.slices]).any():
                selection = ... if is_dense else block_valid
                writer.write_block(
                    window, block_valid, {name: layers[name][window.slices][selection] for name in paths}
                )
    assert (set(tmp_path.iterdir()), get_gdal_config("GDAL_CACHEMAX")) == (set(paths.values()), cache_size)
    for name, expected in (layers | {"out": np.array([10, 2, 50])[layers["out"]]}).items():
        with rasterio.open(paths[name]) as dataset:
            assert (dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"], dataset.overviews(1)) == ("COG", [2, 4, 8])
            np.testing.assert_array_equal(dataset.read_masks(1) > 0, valid)
            np.testing.assert_array_equal(dataset.read()[:, valid].T.squeeze(), expected[valid])
    with rasterio.open(paths["out"], overview_level=1) as overview:
        assert set(np.unique(overview.read())) == {10, 2, 50, 255}


@pytest.mark.skipif(sys.platform == "win32", reason="needs RLIMIT_FSIZE")
def test_incomplete_write_raises(tmp_path):
    assert run_python(WRITE_WITH_SIZE_LIMIT, tmp_path).stdout.split() == ["failed", "failed", "failed", "written"]


@pytest.mark.parametrize(
    ("classes", "values", "dtype", "nodata"),
    [
        (("1", "2", "5"), [1, 2, 5], "uint8", 255),
        (("0", "10", "254"), [0, 10, 254], "uint8", 255),
        (("02", "01"), [2, 1], "uint8", 255),
        (("0", "255"), [0, 255], "uint16", 65_535),
        (("111", "523"), [111, 523], "uint16", 65_535),
        (("1", "-1"), [1, -1], "int16", -32_768),
        (("65535", "7"), [65_535, 7], "int32", -(2**31)),
        (("3301010101", "3301010100"), [3_301_010_101, 3_301_010_100], "uint32", 2**32 - 1),
        (("5", "water"), [0, 1], "uint8", 255),
        (("1.5", "²"), [0, 1], "uint8", 255),
        (tuple(f"c{index}" for index in range(256)), list(range(256)), "uint16", 65_535),
    ],
)
def test_values_and_names_are_what_gdal_reads(tmp_path, classes, values, dtype, nodata):
    legend, path, count = Legend.create(Task(classes)), tmp_path / "a.tif", len(classes)
    with open_rasters({"out": path}, (1, count + 1), GEOREFERENCE, legend) as writer:
        writer.write_block(Window(0, 0, 1, count), np.ones((1, count), bool), {"out": np.arange(count)})
    (tmp_path / "a.tif.aux.xml").write_text(legend.format_auxiliary_xml())
    expected_names = dict(zip(values, classes, strict=True))
    with rasterio.open(path) as dataset:
        assert (dataset.read(1)[0].tolist(), dataset.dtypes[0], dataset.nodata) == ([*values, nodata], dtype, nodata)
        assert legend.find_indices(dataset.read(1)[0]).tolist() == list(range(count + 1))
        assert json.loads(dataset.tags()["classes"]) == list(classes)
        assert dataset.tags(1) == {f"CLASS_{value}": name for value, name in expected_names.items()}
        if has_colour_table := dtype in ("uint8", "uint16"):
            colour_table = dataset.colormap(1)
            assert [list(colour_table[value][:3]) for value in values] == legend.colours.tolist()
    rasterio.shutil.copy(path, tmp_path / "a.vrt", driver="VRT")  # GDAL's own reading of the .aux.xml.
    root = ElementTree.parse(tmp_path / "a.vrt")
    if has_colour_table:
        names = {value: node.text for value, node in enumerate(root.iter("Category")) if node.text}
    else:
        names = {int(float(row[0].text)): row[1].text for row in root.iter("Row")}
    assert names == expected_names


@pytest.mark.parametrize(("classes", "cause"), [(("1", "01"), "not distinct"), (("1", "9" * 30), "32-bit")])
def test_unusable_codes_fall_back_to_indices(classes, cause):
    with pytest.warns(Notice, match=cause):
        assert Legend.create(Task(classes)).values.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("names", "is_expected"),
    [
        (("water", "SeaLake", "River", "Water bodies", "OPEN_WATER"), lambda r, g, b: b > g > r),
        (("forest", "Trees", "mixed-forest", "grassland", "HerbaceousVegetation"), lambda r, g, b: g > max(r, b)),
        (("urban", "Built-up", "Residential", "buildings", "developed"), lambda r, g, b: r > 1.5 * max(g, b)),
        (("AnnualCrop", "crops", "agriculture", "rice", "Non-irrigated arable"), lambda r, g, b: min(r, g) > b + 100),
        (("bare soil", "Barren", "sand"), lambda r, g, b: r > g > b > 100),
        (("Highway", "street", "non-forest", "NoWater"), lambda r, g, b: max(r, g, b) - min(r, g, b) < 15),
    ],
)
def test_default_colours_suit_class_names(names, is_expected):
    for name in names:
        assert is_expected(*assign_colours(Task(("x", name)))[1].tolist()), name


@pytest.mark.parametrize(
    ("classes", "min_distance"),
    [
        (EUROSAT_CLASSES, 35),
        (("water", "lake", "sea", "river", "pond", "a", "b"), 35),
        (("deciduous forest", "evergreen forest", "mixed forest", "vegetation", "grass"), 10),
        ((*(f"crop {index}" for index in range(60)), *map(str, range(200))), 1),
    ],
)
def test_default_colours_are_distinct(classes, min_distance):
    pairs = itertools.combinations(assign_colours(Task(classes)).astype(int), 2)
    assert min(np.linalg.norm(first - second) for first, second in pairs) >= min_distance


def test_colors_option_sets_colours():
    task, expected = Task(("Open water", "trees, tall", "5", "#102030")), [[31, 120, 180], [0, 100, 0], [255, 0, 0]]
    for colors in (
        "open water=#1f78b4, trees, tall = darkgreen,5=red",
        {"Open water": (31, 120, 180), "trees, tall": "DarkGreen", 5: "#f00"},
    ):
        assert assign_colours(task, colors).tolist() == [*expected, [16, 32, 48]]


@pytest.mark.parametrize(
    ("colors", "message"),
    [
        ("blue,green", "pair classes"),
        (["blue", "green"], "pair classes"),
        ("water=bleu", "unknown colour 'bleu'"),
        ({"water": (0.1, 0.2, 0.3)}, "three integers"),
        ("sea=blue", "no class 'sea'. It has water, forest"),
    ],
)
def test_invalid_colors_are_rejected(colors, message):
    with pytest.raises(InputError, match=message):
        assign_colours(Task(("water", "forest")), colors)
