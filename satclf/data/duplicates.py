"""Exact and near duplicates: a hash or a similar colour finds candidate pairs, and their pixels verify them."""

import hashlib
from typing import NamedTuple

import numpy as np
import scipy.sparse
import scipy.spatial

from satclf.data.collection import ChipCollection
from satclf.data.duplicate_verification import LUMA_WEIGHTS, compute_thumbnails, get_dct_matrix, verify_pairs
from satclf.data.orientation import count_orientations

SPECTRUM_SIZE, HASH_SIZE = 16, 8  # DCT frequencies per axis.
MAX_HAMMING_DISTANCE = 10  # A hash has 64 bits.
SORT_COUNT, NEIGHBOUR_COUNT = 12, 3  # Hashes are sorted by permuted bits, and each is compared with its successors.
# JPEG corrupts the hash of a chip whose detail is below `MAX_SMOOTH_DETAIL` grey levels, but preserves its colour.
MAX_SMOOTH_DETAIL, MAX_KEY_DISTANCE, KEY_NEIGHBOUR_COUNT = 2, 2, 64
# Of the descriptors of a pair that is verified. Below `SMALL_PIXEL_COUNT` it rises towards 1, because a few pixels
# pass verification by chance.
MIN_CORRELATION, SMALL_PIXEL_COUNT = 0.25, 1000

FREQUENCIES = np.hypot(*np.indices((SPECTRUM_SIZE, SPECTRUM_SIZE), "float32"))
# A flip negates the odd frequencies along its axis. The four flips are in the order of `apply_orientation`.
AXIS_SIGNS = np.array([[1, 1] * (SPECTRUM_SIZE // 2), [1, -1] * (SPECTRUM_SIZE // 2)], "float32")
FLIP_SIGNS = np.kron(AXIS_SIGNS, AXIS_SIGNS)


class Features(NamedTuple):
    """All that stays in memory: about 300 bytes per chip."""

    descriptors: np.ndarray  # The whitened spectrum as int8, or 0 for a uniform chip.
    hashes: np.ndarray  # Two per chip.
    keys: np.ndarray  # The coordinates of a smooth 8-bit chip in the nearest-neighbour search, or NaN.
    checksums: np.ndarray


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return each node's connected component id, from `edges` of shape (edge_count, 2)."""
    graph = scipy.sparse.coo_array((np.ones(len(edges), bool), tuple(edges.T)), shape=(node_count, node_count))
    return np.asarray(scipy.sparse.csgraph.connected_components(graph, directed=False)[1])


def find_duplicate_sets(chips: ChipCollection) -> np.ndarray:
    """Return a set id per chip, equal for exact, recompressed, rescaled, brightened, flipped or rotated copies.

    Chips of a uniform colour are not duplicates of each other. The time is O(N log N).
    """
    if len(chips) < 2:
        return np.arange(len(chips))
    orientation_count = count_orientations(chips.shape)
    batch_features = (_compute_features(batch, orientation_count, chips.dtype == "uint8") for batch in chips.batches())
    descriptors, hashes, keys, checksums = map(np.concatenate, zip(*batch_features, strict=True))
    # The searches resolve ties by this order, which depends on the pixels alone.
    order = np.lexsort([checksums, *hashes.T])
    order = order[descriptors.any(axis=(1, 2))[order]]
    pairs = np.sort(np.concatenate([_find_hash_pairs(hashes[order]), _find_key_pairs(keys[order])]))
    pair_ids = np.unique((pairs @ [len(order), 1])[pairs[:, 0] != pairs[:, 1]])
    pairs = order[np.column_stack(np.divmod(pair_ids, len(order)))]
    correlations, orientations = _correlate_pairs(descriptors, pairs, orientation_count)
    is_candidate = correlations > max(MIN_CORRELATION, 1 - np.prod(chips.shape[:2]) / SMALL_PIXEL_COUNT)
    near_edges = pairs[is_candidate][verify_pairs(chips, pairs[is_candidate], orientations[is_candidate])]
    # Smooth chips have no detail to verify, so exact copies are also matched by digest.
    unique_hashes, counts = np.unique(hashes[order, 0], return_counts=True)
    collisions = order[np.isin(hashes[order, 0], unique_hashes[counts > 1])]
    _, first_indices, inverse = np.unique(compute_digests(chips, collisions), return_index=True, return_inverse=True)
    exact_edges = np.column_stack([collisions, collisions[first_indices][inverse]])
    return label_components(len(chips), np.concatenate([near_edges, exact_edges]))


def compute_digests(chips: ChipCollection, indices: np.ndarray) -> list[str]:
    return [hashlib.sha256(chips.pixels([index]).tobytes()).hexdigest() for index in indices]


def _compute_features(pixels: np.ndarray, orientation_count: int, is_8_bit: bool) -> Features:
    thumbnails = compute_thumbnails(pixels)
    y_basis, x_basis = (get_dct_matrix(length)[:SPECTRUM_SIZE] / length**0.5 for length in thumbnails.shape[1:])
    centred = thumbnails - thumbnails[:, :1, :1]
    spectra = np.zeros((len(pixels), *FREQUENCIES.shape), "float32")
    spectra[:, : len(y_basis), : len(x_basis)] = y_basis @ centred @ np.ascontiguousarray(x_basis.T)
    spectra[np.abs(centred).max(axis=(1, 2)) <= 1e-5 * np.abs(thumbnails[:, 0, 0])] = 0
    whitened = spectra * FREQUENCIES
    peaks = np.abs(whitened).max(axis=(1, 2), keepdims=True)
    descriptors = np.rint(whitened / np.where(peaks > 0, peaks, 1) * 127).astype("int8")
    keys = np.full((len(pixels), 8), np.nan, "float32")
    if is_8_bit:
        is_smooth = np.linalg.norm(spectra * (FREQUENCIES >= 4), axis=(1, 2)) < MAX_SMOOTH_DETAIL
        keys[is_smooth] = _compute_keys(pixels[is_smooth], spectra[is_smooth])
    checksums = thumbnails.view("uint32").sum(axis=(1, 2), dtype="uint32")
    return Features(descriptors, _compute_hashes(descriptors, orientation_count), keys, checksums)


def _compute_keys(pixels: np.ndarray, spectra: np.ndarray) -> np.ndarray:
    """Return the mean luma, its two colour differences and five orientation invariants, scaled by their JPEG errors."""
    colours = pixels.mean(axis=1, dtype="float32").mean(axis=1)[:, np.arange(3) % pixels.shape[3]]
    luma = (colours * LUMA_WEIGHTS).sum(axis=1)
    slopes, curvatures = np.sort(np.abs(spectra[:, [0, 1], [1, 0]])), spectra[:, [0, 2], [2, 0]]
    invariants = [*slopes.T, np.abs(spectra[:, 1, 1]), 0.7 * curvatures.sum(axis=1), 0.7 * np.ptp(curvatures, axis=1)]
    return np.column_stack([luma, 0.4 * (colours[:, ::2] - luma[:, None]), 4 * np.transpose(invariants)])


def _compute_hashes(descriptors: np.ndarray, orientation_count: int) -> np.ndarray:
    """Return the signs of the lowest frequencies, in the two orientations that best match a fixed template.

    Noise can swap the ranks of two orientations, but a copy almost always has one of the two in common.
    """
    template = np.zeros(FREQUENCIES.shape, "float32")
    template[:HASH_SIZE, :HASH_SIZE] = np.random.default_rng(0).integers(-99, 100, (HASH_SIZE, HASH_SIZE))
    scores = _score_orientations(template, descriptors.astype("float32"), orientation_count)
    orientations = np.argsort(-scores, axis=1, kind="stable")[:, :2]
    signs = FLIP_SIGNS.reshape(4, *FREQUENCIES.shape)[orientations % 4, :HASH_SIZE, :HASH_SIZE]
    bits = descriptors[:, None, :HASH_SIZE, :HASH_SIZE] * signs > 0
    bits = np.where(orientations[..., None, None] >= 4, bits.swapaxes(2, 3), bits)
    return np.packbits(bits).view("uint64").reshape(-1, 2)


def _score_orientations(first: np.ndarray, second: np.ndarray, orientation_count: int) -> np.ndarray:
    """Return the dot products of the descriptors `first` with each orientation of `second`."""
    operands = [first, first.swapaxes(-1, -2)][: orientation_count // 4]
    return np.hstack([(operand * second).reshape(len(second), -1) @ FLIP_SIGNS.T for operand in operands])


def _find_hash_pairs(hashes: np.ndarray) -> np.ndarray:
    """Return pairs of row indices whose hashes are within `MAX_HAMMING_DISTANCE`."""
    hashes, rng, pairs = hashes.ravel(), np.random.default_rng(0), []
    bits = np.unpackbits(hashes.view("uint8")).reshape(-1, 64)
    for _ in range(SORT_COUNT):
        prefixes = np.packbits(bits.take(rng.permutation(64)[:32], axis=1)).view("uint32").astype("int64")
        order = np.sort(prefixes << 32 | np.arange(len(hashes))) & 0xFFFFFFFF  # A faster stable argsort.
        sorted_hashes = hashes[order]
        for offset in range(1, NEIGHBOUR_COUNT + 1):
            is_close = np.bitwise_count(sorted_hashes[offset:] ^ sorted_hashes[:-offset]) <= MAX_HAMMING_DISTANCE
            pairs.append(np.column_stack([order[offset:][is_close], order[:-offset][is_close]]) // 2)
    return np.concatenate(pairs)


def _find_key_pairs(keys: np.ndarray) -> np.ndarray:
    """Return pairs of row indices that are nearest neighbours within `MAX_KEY_DISTANCE`."""
    indices = np.flatnonzero(np.isfinite(keys).all(axis=1))
    tree = scipy.spatial.KDTree(keys[indices])
    distances, neighbours = tree.query(tree.data, KEY_NEIGHBOUR_COUNT, distance_upper_bound=MAX_KEY_DISTANCE)
    is_close = np.isfinite(distances)
    return np.asarray(indices[np.column_stack([is_close.nonzero()[0], neighbours[is_close]])])


def _correlate_pairs(descriptors: np.ndarray, pairs: np.ndarray, orientation_count: int) -> tuple[np.ndarray, ...]:
    """Return the highest correlation of each pair, and the orientation of the second chip that gives it."""
    correlations = np.empty((len(pairs), orientation_count), "float32")
    for start in range(0, len(pairs), 256):
        batch = descriptors[pairs[start : start + 256].T].astype("float32")
        norms = np.sqrt(np.einsum("cnyx,cnyx->cn", batch, batch).prod(axis=0))
        correlations[start : start + 256] = _score_orientations(batch[0], batch[1], orientation_count) / norms[:, None]
    return correlations.max(axis=1), correlations.argmax(axis=1)
