import io

import numpy as np
import pytest
import scipy.ndimage
from PIL import Image

from satclf import data
from satclf.data.duplicates import find_duplicate_sets


def make_texture(count, shape, sigmas, seed=0):
    """Return a sum of Gaussian random fields with a standard deviation of 1, of shape (count, *shape, 1)."""
    fields = np.random.default_rng(seed).normal(size=(len(sigmas), count, *shape, 1))
    texture = sum(
        scipy.ndimage.gaussian_filter(field, (0, sigma, sigma, 0), mode="wrap") * sigma
        for field, sigma in zip(fields, sigmas, strict=True)
    )
    return texture / texture.std()


def make_textured_chips(count, shape=(64, 64)):
    return (120 + 30 * make_texture(count, shape, (1, 3, 8)) * [1, 0.9, 0.7]).clip(0, 255).astype("uint8")


def make_water_chips(count, shape=(64, 64), amplitude=1):
    """Return chips of one colour, with smooth variation of `amplitude` grey levels and faint sensor noise."""
    water = [40, 60, 90] + amplitude * make_texture(count, shape, (8,)) + 0.6 * make_texture(count, shape, (0.1,), 1)
    return water.round().astype("uint8")


def compress_chip(chip, quality=75):
    Image.fromarray(chip).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def rescale_chip(chip):
    return np.asarray(Image.fromarray(chip).resize((100, 100)).resize((64, 64)))


def reorient_chip(chip, index):
    """Cycle through the flips and rotations that preserve the shape of `chip`."""
    quarter_turns = index // 2 * (1 if chip.shape[0] == chip.shape[1] else 2)
    return np.rot90(np.fliplr(chip) if index % 2 else chip, quarter_turns)


def find_sets(*arrays):
    return find_duplicate_sets(data.from_arrays(np.concatenate(arrays)))


def assert_only_copies_match(originals, copies, min_recall=1):
    """Assert that `min_recall` of `copies` match the original at their index, and that no two originals match."""
    set_ids = find_sets(originals, copies)
    assert np.mean(set_ids[len(originals) :] == set_ids[: len(copies)]) >= min_recall
    assert len(set(set_ids[: len(originals)])) == len(originals)


@pytest.mark.parametrize(
    "transform", [np.copy, compress_chip, rescale_chip, np.rot90, np.fliplr, lambda chip: chip * 0.8 + 9]
)
def test_duplicate_search_finds_transformed_copies_without_false_positives(transform):
    originals = make_textured_chips(200)
    assert_only_copies_match(originals, np.stack([transform(chip) for chip in originals[:20]]).astype("uint8"))


@pytest.mark.parametrize(("quality", "amplitude"), [(90, 0), (90, 1), (75, 1)])
@pytest.mark.parametrize("shape", [(64, 64), (60, 60), (52, 80)])
@pytest.mark.parametrize("is_compressed_first", [False, True])
def test_reoriented_jpeg_copies_of_smooth_chips_are_found(quality, amplitude, shape, is_compressed_first):
    originals = make_water_chips(24, shape, amplitude)
    if is_compressed_first:
        copies = [reorient_chip(compress_chip(chip, quality), index) for index, chip in enumerate(originals[:16])]
    else:
        copies = [compress_chip(reorient_chip(chip, index), quality) for index, chip in enumerate(originals[:16])]
    # At an amplitude of 0 the only evidence is the noise that JPEG retains, which is sometimes too little.
    assert_only_copies_match(originals, copies, min_recall=1 if amplitude else 0.85)


def test_all_orientations_of_a_chip_and_of_its_jpeg_copy_form_one_set():
    originals = make_water_chips(10)
    sources = [*originals, *map(compress_chip, originals)]
    set_ids = find_sets([reorient_chip(chip, index) for index in range(8) for chip in sources]).reshape(16, 10)
    assert (set_ids == set_ids[0]).all()
    assert len(set(set_ids[0])) == 10


@pytest.mark.parametrize("shape", [(8, 8), (16, 16), (20, 45), (80, 80)])
@pytest.mark.parametrize(
    ("band_count", "dtype", "scale"), [(1, "uint8", 1), (4, "uint8", 1), (13, "uint16", 200), (2, "float32", 1e-4)]
)
def test_reoriented_copies_are_found_for_any_shape_and_dtype(shape, band_count, dtype, scale):
    values = scale * (120 + 20 * make_texture(40, shape, (0.5, 2)) * np.linspace(1, 0.5, band_count))
    originals = values.astype(dtype)
    if dtype == "float32":
        originals[::2, 0, 1], originals[1::4, 2, 3] = np.nan, np.inf
    assert_only_copies_match(originals, [reorient_chip(chip, index) for index, chip in enumerate(originals[:16])])


@pytest.mark.parametrize("shape", [(1, 9), (2, 2), (3, 1)])
def test_exact_copies_of_tiny_chips_are_found(shape):
    originals = np.random.default_rng(0).integers(0, 255, (20, *shape, 3), "uint8")
    assert_only_copies_match(originals, originals[:5])


@pytest.mark.parametrize("value", [0, 50, np.nan])
def test_uniform_chips_are_not_duplicates(value):
    assert len(set(find_sets(np.full((5, 64, 64, 3), value, "float32" if np.isnan(value) else "uint8")))) == 5


@pytest.mark.parametrize("noise_std", [0.6, 1.5, 3])
@pytest.mark.parametrize("square_size", [0, 20, 43])
def test_water_and_equal_layouts_are_not_duplicates(noise_std, square_size):
    pixels = np.random.default_rng(0).normal([40, 60, 90], noise_std, (100, 64, 64, 3)) + np.linspace(0, 3, 64)[:, None]
    pixels[:, 9 : 9 + square_size, 20 : 20 + square_size] += 150
    assert len(set(find_sets(pixels.astype("uint8")))) == 100


@pytest.mark.parametrize("quality", [75, 90])
def test_distinct_smooth_jpeg_chips_are_not_duplicates(quality):
    assert len(set(find_sets([compress_chip(chip, quality) for chip in make_water_chips(200)]))) == 200


def test_duplicate_sets_do_not_depend_on_chip_order():
    # Hashes tie among equal layouts, and there are more of them than either search compares.
    originals = make_water_chips(150, amplitude=0)
    originals[:, 9:29, 20:40] += 150
    pixels = np.concatenate([originals, originals[:50] + 9, [compress_chip(chip, 95) for chip in originals[50:]]])
    expected = find_sets(pixels)
    assert len(set(expected)) < len(pixels)
    for seed in range(3):
        order = np.random.default_rng(seed).permutation(len(pixels))
        set_ids = find_sets(pixels[order])
        assert np.array_equal(set_ids[:, None] == set_ids, expected[order, None] == expected[order])
