import numpy as np
import pytest
import rasterio
import rasterio.warp
from helpers import UTM, make_noise, write_image, write_json, write_raster
from rasterio.transform import Affine

from satclf import InputError, Notice, data

LAYOUT = np.array([[1, 2, 2, 5], [5, 1, 2, 1], [2, 5, 1, 1]], "uint8")
CLASS_MAP = np.kron(LAYOUT, np.ones((16, 16), "uint8"))
SCENE = make_noise((48, 64, 3)) % 10 + 10 * CLASS_MAP[..., None]


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene.tif", SCENE, **UTM)


def assert_labels_match_pixels(chips):
    assert (chips.pixels() // 10 == chips.table["label"].to_numpy(int)[:, None, None, None]).all()


@pytest.mark.parametrize("grid", ["same", "coarse", "geographic"])
def test_label_raster_is_read_on_any_grid(tmp_path, scene, grid):
    labels, profile = CLASS_MAP, UTM
    if grid == "coarse":
        labels, profile = LAYOUT.astype("float32"), UTM | {"transform": UTM["transform"] @ Affine.scale(16)}
    if grid == "geographic":
        source = {"src_crs": UTM["crs"], "src_transform": UTM["transform"]}
        labels, transform = rasterio.warp.reproject(CLASS_MAP, dst_crs="EPSG:4326", dst_resolution=4e-5, **source)
        labels, profile = labels[0], {"crs": "EPSG:4326", "transform": transform, "nodata": 0}
    chips = data.load(write_raster(tmp_path / "labels.tif", labels[..., None], **profile), images=scene, size=16)
    assert chips.table["label"].tolist() == list(map(str, LAYOUT.ravel()))
    assert_labels_match_pixels(chips)


def test_palette_and_category_names_give_the_classes(tmp_path, scene):
    with rasterio.open(path := write_raster(tmp_path / "labels.tif", CLASS_MAP[..., None], **UTM), "r+") as dataset:
        dataset.write_colormap(1, {1: (9, 9, 9), 2: (9, 9, 9), 5: (0, 0, 200)})
    names = "<CategoryNames><Category/><Category>crop</Category><Category>water</Category></CategoryNames>"
    (tmp_path / "labels.tif.aux.xml").write_text(
        f'<PAMDataset><PAMRasterBand band="1">{names}</PAMRasterBand></PAMDataset>'
    )
    assert data.load(path, images=scene, size=16).classes == ["5", "crop", "water"]


def test_sparse_regions_are_groups_and_undeclared_zero_is_reported(tmp_path, scene):
    labels = np.zeros((48, 64, 1), "uint8")
    labels[4:12, 18:42], labels[23:25, 7:9] = 2, 5
    chips = data.load(write_raster(tmp_path / "a.tif", labels, nodata=0, **UTM), images=scene, size=8)
    assert chips.table.groupby("group")["label"].agg(list).tolist() == [["2"] * 3, ["5"]]
    assert_labels_match_pixels(chips)
    with pytest.warns(Notice, match="0 is a class"):
        chips = data.load(write_raster(tmp_path / "b.tif", labels, **UTM), images=scene, size=8)
    assert chips.table["label"].value_counts().to_dict() == {"0": 48 - 6, "2": 3, "5": 1}


def test_mixed_cells_are_counted(tmp_path, scene):
    path = write_raster(tmp_path / "labels.tif", CLASS_MAP[..., None], **UTM)
    with pytest.warns(Notice) as notices:
        assert data.load(path, images=scene, size=(16, 32)).table["label"].tolist() == ["1"]
    assert "5 of mixed classes" in str(notices[0].message)
    assert "class 2, 5" in str(notices[1].message)


@pytest.mark.parametrize(
    ("labels", "profile", "message"),
    [
        (make_noise((48, 64, 1), "uint16"), UTM, "at most 255 integer values"),
        (CLASS_MAP[..., None] / 4, UTM, "at most 255 integer values"),
        (SCENE[..., :2], UTM, "several bands"),
        (CLASS_MAP[..., None], UTM | {"crs": "EPSG:32632"}, "no labelled pixel"),
        (LAYOUT[..., None], {}, "same size"),
    ],
)
def test_unusable_label_raster_is_refused(tmp_path, scene, labels, profile, message):
    with pytest.raises(InputError, match=message):
        data.load(write_raster(tmp_path / "labels.tif", labels, **profile), images=scene, size=16)


@pytest.mark.parametrize(
    ("image_format", "mask_format"),
    [
        ("{}/images/a.tif", "{}/labels/a.png"),
        ("img_dir/{}/a.png", "ann_dir/{}/a.png"),
        ("{}/1_sat.png", "{}/1_mask.png"),
    ],
)
def test_images_are_labelled_by_their_masks(tmp_path, image_format, mask_format):
    for split, step in (("train", 1), ("val", -1)):
        write_image(tmp_path / image_format.format(split), SCENE[::step])
        write_image(tmp_path / mask_format.format(split), CLASS_MAP[::step])
    chips = data.load(tmp_path, size=16)
    assert (chips.classes, chips.table["split"].tolist()) == (["1", "2", "5"], ["train"] * 12 + ["val"] * 12)
    assert chips.table["group"].nunique() == 2
    assert not len(chips.store.source.find_overlapping_pairs(chips.rows, (16, 16)))
    assert_labels_match_pixels(chips)


def test_colour_masks_in_another_directory_are_paired_by_name(tmp_path):
    write_image(tmp_path / "x" / "a.png", SCENE)
    write_image(tmp_path / "y" / "a.png", (CLASS_MAP[..., None] * [16, 0, 1]).astype("uint8"))
    assert data.load(tmp_path / "y", images=tmp_path / "x", size=16).classes == ["#100001", "#200002", "#500005"]


def test_unpaired_and_unusable_masks_are_refused(tmp_path):
    write_image(tmp_path / "images" / "a.png", SCENE)
    write_image(tmp_path / "masks" / "b.png", CLASS_MAP)
    with pytest.raises(InputError, match="Give each pair one name"):
        data.load(tmp_path)
    write_image(tmp_path / "images" / "b.png", SCENE[:20])
    write_image(tmp_path / "masks" / "a.jpg", CLASS_MAP)
    with pytest.raises(InputError, match=r"(?s)2 images.*JPEG compression.*same size"):
        data.load(tmp_path)


def test_class_named_mask_stays_a_class(tmp_path):
    for name in ("mask/1.png", "face/1.png"):
        write_image(tmp_path / "images" / name)
    assert data.load(tmp_path).classes == ["face", "mask"]


def write_band_directory(directory):
    for band, step in (("B02", 1), ("B03", 1), ("B11", 2)):
        pixels = np.full((12 // step, 12 // step, 1), int(band[1:]), "uint16")
        transform = UTM["transform"] @ Affine.scale(step)
        write_raster(directory / f"{directory.name}_{band}.tif", pixels, crs=UTM["crs"], transform=transform)
    return directory


def test_band_directories_are_chips_with_bigearthnet_tags(tmp_path):
    for index, names in enumerate((["Pastures"], ["Sea and ocean", "Pastures"])):
        directory = write_band_directory(tmp_path / f"S2A_MSIL2A_20170613T101031_0_{index}")
        write_json(directory / f"{directory.name}_labels_metadata.json", {"labels": names})
    chips = data.load(tmp_path)
    assert (chips.bands, chips.classes) == (["B02", "B03", "B11"], ["Pastures", "Sea and ocean"])
    assert chips.records.tags.tolist() == [[1, 0], [1, 1]]
    np.testing.assert_array_equal(chips.pixels(), np.broadcast_to([2, 3, 11], (2, 12, 12, 3)))
    assert set(chips.list_input_paths()) == set(map(str, tmp_path.glob("*/*")))


def test_band_directories_take_classes_from_their_parents(tmp_path):
    for name in ("crop/a", "crop/b", "water/a"):
        write_band_directory(tmp_path / name)
    assert data.load(tmp_path).table["label"].tolist() == ["crop", "crop", "water"]


def test_structured_arrays_have_a_band_for_each_field():
    pixels = make_noise((2, 8, 8, 2), "uint16")
    arrays = np.zeros((2, 8, 8), [("B4", "<u2"), ("B8", "<u2")])
    arrays["B4"], arrays["B8"] = pixels[..., 0], pixels[..., 1]
    for chips in (data.from_arrays(arrays, ["a", "b"]), data.load(list(arrays)), data.load(arrays[0])):
        assert chips.bands == ["B4", "B8"]
        np.testing.assert_array_equal(chips.pixels(), pixels[: len(chips)])
