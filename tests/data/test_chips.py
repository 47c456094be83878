import numpy as np
import pytest
from helpers import make_noise, write_image_tree

from satclf import InputError, data


def test_subsets_keep_pixels_labels_and_table_aligned():
    pixels = make_noise((6, 4, 4, 2), "uint16")
    chips = data.from_arrays(pixels, [0, 1, 2, 0, 1, -1], classes=["z", "y", "x"], groups=list("aabbcc"))
    for indices in (slice(1, 4), [4, 0], np.arange(6) % 2 == 0, [], [-1]):
        subset = chips[indices]
        np.testing.assert_array_equal(subset.pixels(), pixels[indices], strict=True)
        assert subset.labels.tolist() == chips.labels[indices].tolist()
        assert subset.table["group"].tolist() == np.array(list("aabbcc"))[indices].tolist()
    assert len(chips[2]) == 1


def test_integer_and_one_hot_labels_keep_numeric_class_order():
    chips = data.from_arrays(make_noise((12, 4, 4)), np.arange(12))
    assert chips.labels.tolist() == list(range(12))
    assert data.from_arrays(make_noise((3, 4, 4)), np.eye(3)[[2, 0, 1]]).labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("images", "options", "message"),
    [
        (np.zeros((4, 4)), {}, "shape"),
        (np.zeros((4, 3, 64, 64)), {}, "bands first"),
        (np.zeros((2, 4, 4, 3)), {"labels": [[1, 1], [0, 1]], "multilabel": False}, "several classes"),
        (np.zeros((2, 4, 4, 3)), {"labels": [[1, 2], [0, 1]]}, "0 and 1"),
        ([np.zeros((4, 4, 3)), np.zeros((5, 5, 3))], {}, "differ in shape"),
        (np.zeros((2, 4, 4, 3)), {"labels": [0]}, "2 images, but 1 labels"),
        (np.zeros((2, 4, 4, 3)), {"labels": [0, 2], "classes": ["a", "b"]}, "from -1 to 1"),
        (np.zeros((2, 4, 4, 3)), {"labels": ["a", "c"], "classes": ["a", "b"]}, "label c"),
        (np.zeros((2, 4, 4, 3)), {"bands": ["a"]}, "3 bands"),
    ],
)
def test_from_arrays_rejects_invalid_input(images, options, message):
    with pytest.raises(InputError, match=message):
        data.from_arrays(images, **options)


def test_select_matches_by_stem_in_list_order(tmp_path):
    chips = data.load(write_image_tree(tmp_path / "data", "a/x.1.png", "a/y.png", "b/y.png", "b/z.png"))
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbfz.jpg\r\n\r\n x.1 \r\nb\\y.png\r\n")
    assert chips.select(tmp_path / "list.txt").table["id"].tolist() == ["b/z.png", "a/x.1.png", "b/y.png"]
    with pytest.raises(InputError, match=r"could be a/y\.png, b/y\.png"):
        chips.select(["y"])
    with pytest.raises(InputError, match="missing from the data: w, a/z"):
        chips.select(["w", "a/z.png"])


def test_dataset_yields_raw_pixels_in_order(pattern_chips):
    batches = pattern_chips.dataset(100)
    pixels, labels = map(np.concatenate, zip(*batches.as_numpy_iterator(), strict=True))
    assert len(batches) == 3
    np.testing.assert_array_equal(pixels, pattern_chips.pixels().astype("float32"), strict=True)
    np.testing.assert_array_equal(labels, pattern_chips.labels)


def test_shuffle_differs_per_epoch_is_seeded_and_keeps_labels_aligned():
    chips = data.from_arrays(np.arange(50).reshape(50, 1, 1, 1), np.arange(50))

    def read_two_epochs():
        batches = chips.dataset(50, shuffle=True, seed=3)
        return [next(batches.as_numpy_iterator()) for _ in range(2)]

    (pixels, first_labels), (_, second_labels) = read_two_epochs()
    assert pixels.ravel().tolist() == first_labels.tolist() != second_labels.tolist()
    assert read_two_epochs()[1][1].tolist() == second_labels.tolist()


@pytest.mark.parametrize(
    ("width", "augment", "orientation_count"), [(4, True, 8), (6, True, 4), (4, "mirror", 2), (4, False, 1)]
)
def test_augmentation_uses_only_shape_preserving_flips_and_rotations(width, augment, orientation_count):
    chip = make_noise((4, width, 2))
    rotations = [np.rot90(chip, rotation_count) for rotation_count in (0, 2, 1, 3)]
    orientations = [image for rotation in rotations for image in (rotation, np.fliplr(rotation))]
    pixels, _ = next(data.from_arrays([chip] * 200).dataset(200, augment=augment).as_numpy_iterator())
    expected = {image.tobytes() for image in orientations[:orientation_count]}
    assert {image.astype("uint8").tobytes() for image in pixels} == expected
