import os
import shutil

import numpy as np
import pytest
from helpers import make_noise, write_image, write_raster

import satclf
from satclf import InputError, data
from satclf.data import collection, pixel_store


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SATCLF_MEMORY_MB", "0")
    monkeypatch.setenv("SATCLF_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def chip_directory(tmp_path):
    for index in range(6):
        path = tmp_path / "data" / "ab"[index // 3] / f"{index}.tif"
        write_raster(path, make_noise(seed=index), nodata=index + 1)
    return tmp_path / "data"


@pytest.fixture
def decoded_names(monkeypatch):
    names, raster_class = [], pixel_store.Raster

    def open_raster(file, options):
        names.append(os.path.basename(file.path))
        return raster_class(file, options)

    monkeypatch.setattr(pixel_store, "Raster", open_raster)
    return names


def test_cached_files_are_decoded_again_only_when_modified(chip_directory, cache_directory, decoded_names):
    expected = np.stack([make_noise(seed=index) for index in range(6)])
    initial_values = data.load(chip_directory).values()
    np.testing.assert_array_equal(data.load(chip_directory).values(), initial_values)
    np.testing.assert_array_equal(np.isnan(initial_values), expected == np.arange(1, 7).reshape(-1, 1, 1, 1))
    assert len(decoded_names) == 6
    original_stat = (chip_directory / "b/4.tif").stat()
    expected[4] = make_noise(seed=9)
    write_raster(chip_directory / "b/4.tif", expected[4], nodata=5)
    # Preserve the modification time, as `cp -p` does.
    os.utime(chip_directory / "b/4.tif", ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    np.testing.assert_array_equal(data.load(chip_directory).pixels(), expected)
    assert decoded_names[6:] == ["4.tif"]
    np.testing.assert_array_equal(data.load(chip_directory, bands=[2, 0]).pixels(), expected[..., [2, 0]])


def test_adding_or_removing_a_file_keeps_the_other_decoded_chips(chip_directory, cache_directory, decoded_names):
    earlier_chips = data.load(chip_directory)
    expected = earlier_chips.values()
    write_raster(chip_directory / "a/00.tif", new_pixels := make_noise(seed=9))  # It is listed second.
    extended = np.insert(expected, 1, new_pixels, axis=0)
    np.testing.assert_array_equal(data.load(chip_directory).values(), extended)
    (chip_directory / "a/0.tif").unlink()
    np.testing.assert_array_equal(data.load(chip_directory).values(), extended[1:])
    np.testing.assert_array_equal(earlier_chips.values(), expected)
    assert decoded_names[6:] == ["00.tif"]
    assert [path.stat().st_size for path in cache_directory.rglob("pixels")] == [7 * new_pixels.nbytes]


def test_data_sets_that_share_an_entry_keep_their_own_chips(chip_directory, cache_directory, decoded_names):
    paths, expected = sorted(map(str, chip_directory.rglob("*.tif"))), [make_noise(seed=index) for index in range(6)]
    selections = [0, 1, 2, 3], [4, 2, 1, 0], [3, 5, 0, 1]
    data_sets = [data.load([paths[index] for index in selection], labelled=False) for selection in selections]
    for chips in data_sets:
        chips.pixels([0])  # All are open before any is complete.
    for chips, selection in zip(data_sets, selections, strict=True):
        np.testing.assert_array_equal(chips.pixels(), np.take(expected, selection, axis=0))
    decoded_names.clear()
    np.testing.assert_array_equal(data.load(chip_directory).pixels(), expected)
    assert not decoded_names


def test_small_subset_does_not_keep_a_large_entry_in_use(chip_directory, cache_directory):
    data.load(chip_directory).pixels()
    data.load(sorted(map(str, chip_directory.rglob("*.tif")))[:2], labelled=False).pixels()
    assert len(list(cache_directory.rglob("pixels"))) == 2


def test_adding_a_box_decodes_only_its_image(chip_directory, cache_directory, decoded_names, monkeypatch):
    def load_boxes(rows):
        (table := chip_directory / "boxes.csv").write_text("\n".join(["image,xmin,ymin,xmax,ymax,label", *rows]))
        return data.load(table, images=chip_directory, size=8).pixels()

    rows = ["a/0.tif,0,0,8,8,car", "a/0.tif,6,6,14,14,bus", "a/1.tif,0,0,8,8,car"]
    load_boxes(rows)
    actual = load_boxes(["a/1.tif,4,2,12,10,bus", *rows])
    assert decoded_names[2:] == ["1.tif"]
    monkeypatch.delenv("SATCLF_MEMORY_MB")
    np.testing.assert_array_equal(actual, load_boxes(["a/1.tif,4,2,12,10,bus", *rows]))


def test_idle_entries_of_older_formats_are_evicted(chip_directory, cache_directory):
    entries = [cache_directory / f"pixels-{version}" / ("a" * 64) for version in (1, 2, 3, 99)]
    for entry in entries:
        entry.mkdir(parents=True)
        (entry / "pixels").write_bytes(b"values")
        os.utime(entry, (0, 0))
    (user_file := cache_directory / "pixels-2/notes.txt").write_text("notes")
    os.utime(entries[2])  # An older release is using it.
    data.load(chip_directory).pixels()
    assert [entry.exists() for entry in entries] == [False, False, True, True]
    assert user_file.exists() and not entries[0].parent.exists()


@pytest.mark.parametrize("name", ["index.npz", "keys.npy", "pixels"])
def test_corrupt_cache_is_rebuilt(chip_directory, cache_directory, name):
    expected = data.load(chip_directory).pixels()
    next(cache_directory.rglob(name)).write_bytes(b"half")
    np.testing.assert_array_equal(data.load(chip_directory).pixels(), expected)


def test_cache_with_zeroed_bytes_is_rebuilt(chip_directory, cache_directory):
    expected = data.load(chip_directory).pixels()
    with next(cache_directory.rglob("pixels")).open("r+b") as file:
        file.seek(1000)
        file.write(bytes(100))
    np.testing.assert_array_equal(data.load(chip_directory).pixels(), expected)


def test_insufficient_disk_space_error_names_cache_variable(chip_directory, cache_directory, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _, usage=shutil.disk_usage: usage(".")._replace(free=100))
    with pytest.raises(InputError, match="SATCLF_CACHE"):
        data.load(chip_directory).pixels()


def test_prediction_streams_without_cache_and_reports_all_unreadable_files(
    fit_result, pattern_chips, cache_directory, tmp_path, monkeypatch
):
    monkeypatch.setattr(collection, "CHUNK_BYTES", 7 * 24 * 24 * 3)
    for index, pixels in enumerate(pattern_chips.pixels()[::8]):
        write_image(tmp_path / "new" / f"{index:02}.png", pixels)
    expected = fit_result.model(pattern_chips.pixels()[::8]).numpy().max(axis=1)
    np.testing.assert_allclose(satclf.predict(fit_result.model, tmp_path / "new")["confidence"], expected, atol=1e-5)
    assert not cache_directory.exists()
    for name in ("03.png", "27.png"):
        (tmp_path / "new" / name).write_text("no")
    with pytest.raises(InputError, match=r"(?s)03\.png.*27\.png"):
        satclf.predict(fit_result.model, tmp_path / "new")


def test_training_from_disk_equals_training_from_memory(chip_directory, cache_directory, monkeypatch):
    disk_weights = satclf.train.fit("ship", data.load(chip_directory), epochs=2, verbose=False).model.get_weights()
    assert any(cache_directory.rglob("pixels"))
    monkeypatch.delenv("SATCLF_MEMORY_MB")
    memory_weights = satclf.train.fit("ship", data.load(chip_directory), epochs=2, verbose=False).model.get_weights()
    np.testing.assert_equal(memory_weights, disk_weights)
