"""A disk cache of a frozen network's embeddings, with one row per chip."""

import hashlib
import json
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import keras
import numpy as np
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize, scale

from satclf.backend import hardware
from satclf.data import Chips
from satclf.data.orientation import apply_orientation
from satclf.inference import Predictor, get_predictor
from satclf.models.builder import get_boundary_layers
from satclf.utils.cache import open_cache_entry

FORMAT_VERSION = 1
BATCH_SIZE = 256
ROW_QUERY = "SELECT CAST(features AS BLOB), checksum, CAST(seconds AS REAL) FROM chip WHERE pixels = ? AND made >= ?"


@dataclass
class FeatureCache:
    """Embeddings keyed by the SHA-256 of the weights, the transform and the pixels. Each row has a checksum.

    Attributes:
        rebuild: Ignore the rows that were written before this object was created.
        saved_seconds: The total original computation time of the cache hits.
    """

    rebuild: bool = False
    saved_seconds: float = 0.0
    _creation_time: float = field(default_factory=time.time)

    def get_embeddings(self, model: keras.Model, chips: Chips, orientation: int = 0) -> np.ndarray:
        """Return an array of shape (chip_count, feature_count). `chips` must conform to the model's input."""
        path = open_cache_entry("features", FORMAT_VERSION, _compute_model_digest(model)) / "features.sqlite"
        try:
            return np.concatenate(list(self._iter_batches(path, model, chips, orientation)))
        except sqlite3.OperationalError as error:
            raise OSError(f"The feature cache {path} is unusable ({error}). Set SATCLF_CACHE to move it.") from error
        except sqlite3.DatabaseError:  # The file is corrupt.
            path.unlink()
            return np.concatenate(list(self._iter_batches(path, model, chips, orientation)))

    def _iter_batches(self, path: Path, model: keras.Model, chips: Chips, orientation: int) -> Iterator[np.ndarray]:
        predictor = get_predictor(model)
        with closing(sqlite3.connect(path, timeout=60)) as db:
            db.text_factory = bytes
            db.execute("CREATE TABLE IF NOT EXISTS chip (pixels PRIMARY KEY, features, checksum, seconds, made)")
            for chunk in chips.iter_chunks():
                for start in range(0, len(chunk), BATCH_SIZE):
                    pixels = apply_orientation(chunk.values(slice(start, start + BATCH_SIZE)), orientation)
                    yield self._get_batch(db, predictor, pixels, len(chips))

    def _get_batch(self, db: sqlite3.Connection, predictor: Predictor, batch: np.ndarray, job_size: int) -> np.ndarray:
        keys = [_compute_sha256(chip.dtype.str.encode(), chip.tobytes()) for chip in batch]
        blobs = {key: blob for key in keys if (blob := self._read_row(db, key))}
        if len(misses := np.flatnonzero([key not in blobs for key in keys])):
            start_time = time.perf_counter()
            predictions = predictor.predict(batch[misses].__getitem__, len(misses), job_size, embeddings=True)
            seconds = (time.perf_counter() - start_time) / len(misses)
            new_blobs = {keys[index]: row.tobytes() for index, row in zip(misses, predictions.embeddings, strict=True)}
            rows = [(key, blob, _compute_sha256(key, blob), seconds, time.time()) for key, blob in new_blobs.items()]
            with db:
                db.executemany("REPLACE INTO chip VALUES (?, ?, ?, ?, ?)", rows)
            blobs |= new_blobs
        return np.stack([np.frombuffer(blobs[key], "float32") for key in keys])

    def _read_row(self, db: sqlite3.Connection, key: bytes) -> bytes | None:
        row = db.execute(ROW_QUERY, (key, self._creation_time * self.rebuild)).fetchone()
        if not row or not row[0] or row[1] != _compute_sha256(key, row[0]):
            return None
        self.saved_seconds += row[2] or 0
        return bytes(row[0])


def reduce_dimensions(embeddings: np.ndarray, seed: int, max_count: int = 64, whitening: float = 0) -> np.ndarray:
    """Project `embeddings` to unit vectors of principal components, each divided by its std to the `whitening`."""
    pca = PCA(min(max_count, *embeddings.shape), random_state=seed)
    with np.errstate(invalid="ignore", divide="ignore"):  # Identical chips have zero variance.
        components = pca.fit_transform(scale(embeddings.astype(float)))
    return np.asarray(normalize(components / (components.std(axis=0) + 1e-6) ** whitening), "float32")


def _compute_model_digest(model: keras.Model) -> str:
    """Hash the configuration and the weights of every layer from the input to the embedding."""
    input_layer = get_boundary_layers(model)[0]
    hidden_layers = [layer for layer in model.layers[2:] if layer.name not in ("logits", "head")]
    transform = [model.input_shape, input_layer.nodata, hardware.uses_bfloat16()]
    transform += [(type(layer).__name__, layer.get_config()) for layer in hidden_layers]
    weights = [input_layer.mean, input_layer.std, *(weight for layer in hidden_layers for weight in layer.weights)]
    weight_bytes = (weight.numpy().tobytes() for weight in weights)
    return _compute_sha256(json.dumps(transform, default=str).encode(), *weight_bytes).hex()


def _compute_sha256(*blocks: bytes) -> bytes:
    return hashlib.sha256(b"".join(blocks)).digest()
