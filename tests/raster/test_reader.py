import struct
import zlib

import numpy as np
import pytest
import rasterio
from helpers import make_noise, read_image, write_image, write_raster
from PIL import Image, ImageOps

from satclf import InputError, Notice, data
from satclf.data.statistics import compute_band_statistics


def read_first_chip(path, **options):
    return data.load(path, **options).pixels()[0]


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "int16", "int32", "float32"])
@pytest.mark.parametrize("band_count", [1, 3, 4, 13])
def test_tiff_preserves_values_and_dtype(tmp_path, dtype, band_count):
    pixels = make_noise((9, 7, band_count), dtype)
    actual = read_first_chip(write_raster(tmp_path / "a.TIF", pixels))
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, pixels)


@pytest.mark.parametrize(
    ("name", "band_count", "options"),
    [("a.png", 3, {"driver": "PNG"}), ("a.png", 1, {"driver": "PNG"}), ("a.tif", 3, {"photometric": "RGB"})],
)
def test_16_bit_images_preserve_dtype(tmp_path, name, band_count, options):
    pixels = make_noise((8, 8, band_count), "uint16")
    np.testing.assert_array_equal(
        read_first_chip(write_raster(tmp_path / name, pixels, **options)), pixels, strict=True
    )


@pytest.mark.parametrize(
    ("mode", "name", "tolerance"), [("P", "a.png", 0), ("P", "a.tif", 0), ("CMYK", "a.jpg", 1), ("CMYK", "a.tif", 1)]
)
def test_palette_and_cmyk_images_are_converted_to_rgb(tmp_path, mode, name, tolerance):
    Image.fromarray(make_noise()).convert(mode).save(tmp_path / name)
    expected = np.asarray(read_image(tmp_path / name).convert("RGB"), int)
    np.testing.assert_allclose(read_first_chip(tmp_path / name), expected, atol=tolerance)


def test_palette_nodata_is_missing_and_black_is_valid(tmp_path):
    path = write_raster(tmp_path / "a.tif", np.array([[[0], [1], [2]]], "uint8"), photometric="palette", nodata=2)
    with rasterio.open(path, "r+") as raster:
        raster.write_colormap(1, {0: (0, 0, 0), 1: (10, 20, 30), 2: (255, 255, 255)})
    np.testing.assert_array_equal(data.load(path).values()[0, 0], [[0, 0, 0], [10, 20, 30], [np.nan] * 3])


def test_mixed_rgb_rgba_and_grey_images_are_converted_to_rgb(tmp_path):
    for mode in ("RGB", "RGBA", "L", "LA", "1"):
        Image.fromarray(make_noise((8, 8, 4))).convert(mode).save(tmp_path / f"{mode}.png")
    write_image(tmp_path / "grey.tif", make_noise((8, 8)))
    chips = data.load(tmp_path)
    assert chips.bands == ["red", "green", "blue"]
    for pixels, name in zip(chips.pixels(), chips.table["id"], strict=True):
        np.testing.assert_array_equal(pixels, read_image(tmp_path / name).convert("RGB"))


def test_near_infrared_band_tagged_as_alpha_is_not_used_as_mask(tmp_path):
    pixels = make_noise((8, 8, 4))
    pixels[:4, :, 3] = 0
    chips = data.load(write_raster(tmp_path / "a.tif", pixels, photometric="RGB", alpha="YES"))
    np.testing.assert_array_equal(chips.values()[0], pixels)


def test_decoder_is_selected_by_content_not_suffix(tmp_path):
    write_image(tmp_path / "a.JPG", make_noise())
    for name in ("b.png", "c.tif"):
        (tmp_path / name).write_bytes((tmp_path / "a.JPG").read_bytes())
    for pixels in data.load(tmp_path).pixels():
        np.testing.assert_array_equal(pixels, read_image(tmp_path / "a.JPG"))


def test_unreadable_files_are_all_reported_unless_skip_bad_is_set(tmp_path):
    for name in ("valid.jpg", "truncated.jpg", "truncated.png", "truncated.tif"):
        content = write_image(tmp_path / name, make_noise((64, 64, 3))).read_bytes()
        (tmp_path / name).write_bytes(content[: len(content) // 2] if "truncated" in name else content)
    (tmp_path / "empty.png").touch()
    (tmp_path / "page.jpg").write_text("<html>")
    with pytest.raises(InputError) as error_info:
        data.load(tmp_path).pixels()
    for name in ("truncated.jpg", "truncated.png", "truncated.tif", "empty.png", "page.jpg"):
        assert name in str(error_info.value)
    with pytest.warns(Notice, match="Skipped 5 of 6"):
        assert data.load(tmp_path, skip_bad=True).table["id"].tolist() == ["valid.jpg"]


def test_jpeg_with_padding_and_trailer_is_decoded(tmp_path):
    content = write_image(tmp_path / "a.jpg").read_bytes()
    (tmp_path / "b.jpg").write_bytes(content[:-2] + bytes(20) + content[-2:] + b"trailer")
    np.testing.assert_array_equal(*data.load(tmp_path).pixels())


def test_vrt_with_tif_suffix_is_rejected(tmp_path):
    other_path = write_raster(tmp_path / "other.tiff", make_noise((8, 8, 1)))
    (tmp_path / "a.tif").write_text(
        '<VRTDataset rasterXSize="8" rasterYSize="8"><VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        f"<SourceFilename>{other_path}</SourceFilename></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    with pytest.raises(InputError, match="not a JPEG, PNG or TIFF"):
        read_first_chip(tmp_path / "a.tif")


def test_oversized_png_is_rejected_from_header(tmp_path):
    header = b"IHDR" + struct.pack(">IIBBBBB", 50_000, 50_000, 8, 2, 0, 0, 0)
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\r" + header + struct.pack(">I", zlib.crc32(header)))
    with pytest.raises(InputError, match=r"50,000×50,000 pixels, past the limit"):
        data.load(tmp_path)


def test_large_chips_require_size_option(tmp_path):
    write_image(tmp_path / "a.png", np.zeros((1100, 1100), "uint8"))
    with pytest.raises(InputError, match="size="):
        read_first_chip(tmp_path)
    assert read_first_chip(tmp_path, size=32).shape == (32, 32, 1)


def test_mixed_sizes_are_resized_to_most_frequent_size_with_notice(tmp_path):
    for name, size in (("a", 16), ("b", 16), ("c", 40)):
        write_image(tmp_path / f"{name}.png", make_noise((size, size, 3)))
    with pytest.warns(Notice, match="resized to 16×16"):
        pixels = data.load(tmp_path).pixels()
    np.testing.assert_allclose(pixels[2], np.asarray(read_image(tmp_path / "c.png").resize((16, 16), 2), int), atol=1)


def test_size_mismatch_outside_survey_sample_emits_notice(tmp_path, monkeypatch):
    monkeypatch.setattr(data.survey, "SURVEYED_FILE_COUNT", 1)
    for name, size in (("a", 16), ("b", 20)):
        write_image(tmp_path / f"{name}.png", make_noise((size, size, 3)))
    chips = data.load(tmp_path)
    with pytest.warns(Notice, match="resized to 16×16"):
        chips.pixels()


@pytest.mark.parametrize("other_dtype", ["uint8", "float32"])
def test_mixed_dtypes_are_rejected(tmp_path, other_dtype):
    for name, dtype in (("a", "uint16"), ("b", "uint16"), ("c", other_dtype)):
        write_raster(tmp_path / f"{name}.tif", make_noise(dtype=dtype))
    with pytest.raises(InputError, match=rf"c\.tif holds {other_dtype}"):
        data.load(tmp_path).pixels()


@pytest.mark.parametrize(("dtype", "nodata"), [("float32", np.nan), ("int16", -9999), ("float32", -3.4e38)])
def test_band_statistics_exclude_nodata(tmp_path, dtype, nodata):
    pixels = make_noise((8, 8, 2), dtype)
    pixels[:2] = nodata
    chips = data.load(write_raster(tmp_path / "a.tif", pixels, nodata=nodata))
    statistics, valid_counts = compute_band_statistics(chips.batches(), 2)
    np.testing.assert_allclose(statistics.mean, pixels[2:].mean(axis=(0, 1)), rtol=1e-5)
    np.testing.assert_allclose(statistics.std, pixels[2:].std(axis=(0, 1)), rtol=1e-5)
    assert valid_counts.tolist() == [48, 48]


def test_resizing_does_not_interpolate_nodata(tmp_path):
    pixels = np.full((16, 16, 1), 500, "int16")
    pixels[:5] = -9999
    assert set(read_first_chip(write_raster(tmp_path / "a.tif", pixels, nodata=-9999), size=10).ravel()) == {500, -9999}


def test_bands_are_selected_by_name_or_index(tmp_path):
    pixels = make_noise((8, 8, 4), "uint16")
    path = write_raster(tmp_path / "a.tif", pixels, names=["B02", "B03", "B04", "B08"])
    for bands in (["b4", "B03", 0], ["red", "green", "blue"]):
        chips = data.load(path, bands=bands)
        assert chips.bands == ["B04", "B03", "B02"]
        np.testing.assert_array_equal(chips.pixels()[0], pixels[..., [2, 1, 0]])
    with pytest.raises(InputError, match=r"no band B11\. Its bands are B02, B03, B04, B08"):
        data.load(path, bands=["B11"])


def test_files_with_different_band_orders_are_matched_by_name(tmp_path):
    pixels = make_noise((8, 8, 3), "uint16")
    write_raster(tmp_path / "a.tif", pixels, names=["B08", "B8A", "B09"])
    write_raster(tmp_path / "b.tif", pixels[..., [0, 2, 1]], names=["B8", "B9", "B8A"])
    np.testing.assert_array_equal(*data.load(tmp_path).pixels())


def test_band_count_mismatch_error_names_file(tmp_path):
    for name, band_count in (("a", 13), ("b", 13), ("c", 4)):
        write_raster(tmp_path / f"{name}.tif", make_noise((8, 8, band_count), "uint16"))
    with pytest.raises(InputError, match=r"c\.tif has 4 bands, but the other chips have 13"):
        data.load(tmp_path).pixels()


def test_multispectral_eurosat_equals_rasterio(real_data):
    chips = data.load(real_data / "eurosat_ms")
    assert (len(chips), chips.shape) == (298, (64, 64, 13))
    for pixels, name in zip(chips.pixels(), chips.table["id"], strict=True):
        with rasterio.open(real_data / "eurosat_ms" / name) as raster:
            np.testing.assert_array_equal(pixels, np.moveaxis(raster.read(), 0, -1), strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_jpeg_exif_orientation_is_applied(tmp_path, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(tmp_path / "a.jpg", make_noise((8, 24, 3)), exif=exif)
    np.testing.assert_array_equal(read_first_chip(path), ImageOps.exif_transpose(read_image(path)))


def test_tiff_pages_of_different_sizes_are_rejected(tmp_path):
    extra_pages = [Image.fromarray(make_noise((4, 8)))]
    write_image(tmp_path / "a.tif", make_noise((8, 8)), save_all=True, append_images=extra_pages)
    with pytest.raises(InputError, match="2 pages"):
        read_first_chip(tmp_path / "a.tif")


def test_tiff_overviews_are_ignored(tmp_path):
    with rasterio.open(write_raster(tmp_path / "b.tif", make_noise()), "r+") as raster:
        raster.build_overviews([2])
    np.testing.assert_array_equal(read_first_chip(tmp_path / "b.tif"), make_noise())
