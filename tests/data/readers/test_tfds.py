"""These tests use real TFDS builders, which download from a local test server and are prepared on disk."""

import functools
import http.server
import threading

import numpy as np
import pytest
import tensorflow_datasets as tfds
from helpers import make_noise

from satclf import InputError, data
from satclf.data.readers.tfds import find_feature_keys, import_tfds_without_gcs

PIXELS = make_noise((6, 8, 8, 3))
SPECTRA = make_noise((2, 8, 8, 13), "float32")


class TinyPhotos(tfds.core.GeneratorBasedBuilder):
    """Imitates STL-10: PNGs, with an unlabelled split."""

    VERSION = tfds.core.Version("1.0.0")
    source_url = ""

    def _info(self):
        features = {"image": tfds.features.Image(shape=(8, 8, 3)), "label": tfds.features.ClassLabel(names=["z", "a"])}
        feature_spec = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(builder=self, features=feature_spec, homepage=self.source_url)

    def _split_generators(self, manager):
        pixels = np.load(manager.download(self.source_url))
        labels = {"train": [0, 1], "test": [1, 0], "unlabelled": [-1, -1]}
        offsets = {"train": 0, "test": 2, "unlabelled": 4}
        return {split: self._generate_examples(pixels[offsets[split] :], labels[split]) for split in labels}

    def _generate_examples(self, pixels, labels):
        yield from ((index, {"image": pixels[index], "label": label}) for index, label in enumerate(labels))


class TinySpectra(tfds.core.GeneratorBasedBuilder):
    """Imitates eurosat/all: a float tensor under `sentinel2`, and only a training split."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "filename": tfds.features.Text(),
            "label": tfds.features.ClassLabel(names=["x", "y"]),
            "sentinel2": tfds.features.Tensor(shape=(8, 8, 13), dtype=np.float32),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for index in range(2):
            yield index, {"filename": f"{index}.tif", "label": index, "sentinel2": SPECTRA[index]}


class TinyFusion(TinySpectra):
    """Imitates so2sat/all, which has two images, and bigearthnet, which has several labels."""

    def _info(self):
        features = {
            "labels": tfds.features.Sequence(tfds.features.ClassLabel(names=["x", "y", "z"])),
            "sentinel1": tfds.features.Tensor(shape=(8, 8, 2), dtype=np.float32),
            "sentinel2": tfds.features.Tensor(shape=(8, 8, 13), dtype=np.float32),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _generate_examples(self):
        for index, labels in enumerate([[], [2, 0]]):
            yield index, {"labels": labels, "sentinel1": SPECTRA[index, ..., :2], "sentinel2": SPECTRA[index]}


@pytest.fixture
def served_file(tmp_path, monkeypatch):
    np.save(tmp_path / "pixels.npy", PIXELS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(TinyPhotos, "source_url", f"http://127.0.0.1:{server.server_port}/pixels.npy")
        yield tmp_path / "pixels.npy"
        server.shutdown()


def test_downloaded_builder_keeps_splits_and_unlabelled_chips(served_file, tmp_path):
    chips = data.load("tfds:tiny_photos", images=tmp_path / "tfds")
    assert chips.classes == ["z", "a"]
    rows = zip(chips.pixels(), chips.labels, chips.table["split"], strict=True)
    rows_by_pixels = {pixels.tobytes(): (label, split) for pixels, label, split in rows}
    expected = [(0, "train"), (1, "train"), (1, "test"), (0, "test"), (-1, "unlabelled"), (-1, "unlabelled")]
    assert [rows_by_pixels[pixels.tobytes()] for pixels in PIXELS] == expected
    assert [len(split) for split in chips.split(val=0)] == [2, 0, 2]
    served_file.unlink()
    assert len(data.load("tfds:tiny_photos", images=tmp_path / "tfds", splits=["unlabelled"])) == 2


def test_tensor_feature_keeps_all_bands(tmp_path):
    chips = data.load("tfds:tiny_spectra", images=tmp_path)
    np.testing.assert_array_equal(chips.pixels(), SPECTRA[chips.labels], strict=True)


def test_download_error_names_url_and_manual_directory(served_file, tmp_path):
    served_file.unlink()
    with pytest.raises(InputError, match=r"from http://127\.0\.0\.1.*manually into .*manual"):
        data.load("tfds:tiny_photos", images=tmp_path / "tfds")


@pytest.mark.parametrize(("name", "key"), [("eurosat/rgb", "image"), ("eurosat/all", "sentinel2"), ("stl10", "image")])
def test_published_builders_have_expected_feature_keys(tmp_path, name, key):
    with import_tfds_without_gcs():
        builder = tfds.builder(name, data_dir=tmp_path, try_gcs=False)
        assert find_feature_keys(builder, name) == (key, "label")


def test_unknown_data_set_name_is_rejected(tmp_path):
    with pytest.raises(InputError, match="has no 'no_such_chips'"):
        data.load("tfds:no_such_chips", images=tmp_path)


def test_several_labels_are_tags_and_several_images_require_key(tmp_path):
    with pytest.raises(InputError, match=r"sentinel1, sentinel2.*file_column="):
        data.load("tfds:tiny_fusion", images=tmp_path)
    chips = data.load("tfds:tiny_fusion", images=tmp_path, file_column="sentinel2")
    indices = chips.records.tags[:, 0]
    np.testing.assert_array_equal(chips.records.tags, np.array([[0, 0, 0], [1, 0, 1]])[indices])
    np.testing.assert_array_equal(chips.pixels(), SPECTRA[indices])
    assert sorted(chips.records.table["label"]) == ["", "x, z"]
