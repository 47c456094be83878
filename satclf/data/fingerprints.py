"""Hashes of chips' pixel values, by which a model recognises the chips that it was trained on."""

import base64
import hashlib

import numpy as np

from satclf.data.collection import ChipCollection

FINGERPRINT_DTYPE = np.dtype("S6")  # With a million stored, one new chip in 280 million matches by chance.


def hash_pixels(pixels: np.ndarray) -> np.ndarray:
    """Return a fingerprint per chip. It depends on the values, and not on their dtype."""
    digests = [hashlib.sha256(np.ascontiguousarray(chip, "<f4").data).digest() for chip in pixels]
    return np.array(digests, FINGERPRINT_DTYPE)


def compute_fingerprints(chips: ChipCollection) -> np.ndarray:
    batches = [hash_pixels(batch) for chunk in chips.iter_chunks() for batch in chunk.batches()]
    return np.concatenate([np.zeros(0, FINGERPRINT_DTYPE), *batches])


def decode_digest(digest: str) -> np.ndarray:
    return np.frombuffer(base64.b64decode(digest), FINGERPRINT_DTYPE)


def extend_digest(digest: str, *fingerprints: np.ndarray) -> str:
    """Return the union as a model stores it: distinct, sorted and in Base64."""
    return base64.b64encode(np.unique(np.concatenate([decode_digest(digest), *fingerprints])).tobytes()).decode()
