"""Tests of whether two chips are copies of one image, and the grey thumbnails that they use."""

from functools import cache

import numpy as np
import scipy.fft

from satclf.data.collection import BATCH_BYTES, ChipCollection
from satclf.data.orientation import apply_orientation
from satclf.raster import is_valid_value

THUMBNAIL_SIZE = 32
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], "float32")  # JPEG preserves luma far better than the mean of RGB.
# These bound the sign agreement of the Laplacian and of the mixed derivative. Signs weight faint texture and strong
# edges equally, so two chips that only have the same layout, or are both uniform water, do not match.
MIN_LAPLACIAN_AGREEMENT, MIN_MIXED_AGREEMENT = 0.55, 0.3
BLOCK_SIZE = 8  # JPEG's.
MAX_BLOCK_MEAN_ERROR = 0.72  # Grey levels: 0.5 from rounding the pixels, and the rest from quantising the mean.
MIN_SLOPE, MIN_SLOPE_FRACTION = 0.15, 0.7  # Of the regression of the original on the copy, in each textured block.
MAX_BLOCK_CORRELATION = 0.5  # JPEG reduces distinct blocks to the same few patterns, so one block must not suffice.
MIN_EVIDENCE = 8  # In standard deviations of the correlation between independent noise.


def verify_pairs(chips: ChipCollection, pairs: np.ndarray, orientations: np.ndarray) -> np.ndarray:
    """Return whether each pair of indices is a duplicate, with its second chip in the given orientation."""
    is_duplicate = np.zeros(len(pairs), bool)
    batch_size = max(1, BATCH_BYTES // (32 * int(np.prod(chips.shape))))
    for orientation in np.unique(orientations).tolist():
        rows = np.flatnonzero(orientations == orientation)
        for batch in np.split(rows, range(batch_size, len(rows), batch_size)):
            first, second = chips.values(pairs[batch, 0]), apply_orientation(chips.values(pairs[batch, 1]), orientation)
            is_match = _match_detail(first, second)
            if chips.dtype == "uint8" and not is_match.all():
                is_match[~is_match] = _match_jpeg(first[~is_match], second[~is_match])
            is_duplicate[batch] = is_match
    return is_duplicate


def compute_thumbnails(pixels: np.ndarray) -> np.ndarray:
    """Return grey images of at most `THUMBNAIL_SIZE` pixels per axis, with 0 for missing values."""
    height, width, band_count = pixels.shape[1:]
    thumbnails = []
    for chunk in np.array_split(pixels, pixels.size // 2**17 + 1):  # The float32 copy then fits the CPU's cache.
        values = chunk.astype("float32").reshape(len(chunk), height, width * band_count)
        if pixels.dtype.kind == "f":
            values[~is_valid_value(values)] = 0
        thumbnails.append(_get_pooling_matrix(height).T @ (values @ _get_pooling_matrix(width, band_count)))
    return np.concatenate(thumbnails)


@cache
def get_dct_matrix(length: int) -> np.ndarray:
    return np.asarray(scipy.fft.dct(np.eye(length, dtype="float32"), axis=0, norm="ortho"))


def _get_band_weights(band_count: int) -> np.ndarray:
    return LUMA_WEIGHTS if band_count == 3 else np.full(band_count, 1 / band_count, "float32")


@cache
def _get_pooling_matrix(length: int, band_count: int = 1) -> np.ndarray:
    """Return the matrix that averages a row of `length` pixels to at most `THUMBNAIL_SIZE` grey values."""
    edges = np.linspace(0, length, min(length, THUMBNAIL_SIZE) + 1)
    coverage = np.diff(np.clip(edges - np.arange(length)[:, None], 0, 1))  # Fractional, so it commutes with flips.
    return np.kron(coverage / edges[1], _get_band_weights(band_count)[:, None]).astype("float32")


def _match_detail(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether the second derivatives of each pair agree in sign, which gain and offset do not change."""
    signs = zip(_compute_derivative_signs(first), _compute_derivative_signs(second), strict=True)
    # Uniform regions score 0, so one mark on a blank background is no match.
    laplacian, mixed = ((left * right).sum(axis=(1, 2)) / max(left[0].size, 1) for left, right in signs)
    # Chance agreement is higher among the fewer signs of a chip that is smaller than a thumbnail.
    margin = np.clip(0.1 * (THUMBNAIL_SIZE / np.prod(first.shape[1:3]) ** 0.5 - 1), 0, 0.2)
    return np.asarray((laplacian > MIN_LAPLACIAN_AGREEMENT + margin) & (mixed > MIN_MIXED_AGREEMENT + margin))


def _compute_derivative_signs(pixels: np.ndarray) -> list[np.ndarray]:
    thumbnails = compute_thumbnails(pixels)
    laplacian = np.diff(thumbnails, 2, axis=1)[:, :, 1:-1] + np.diff(thumbnails, 2, axis=2)[:, 1:-1]
    mixed = np.diff(np.diff(thumbnails, axis=1), axis=2)
    tolerance = 1e-5 * np.abs(thumbnails).max(axis=(1, 2), keepdims=True)
    return [np.sign(derivative) * (np.abs(derivative) > tolerance) for derivative in (laplacian, mixed)]


def _match_jpeg(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return whether one 8-bit chip of each pair is a JPEG of the other, even if most of its detail is lost."""
    height, width, band_count = first.shape[1:]
    row_count, column_count = height // BLOCK_SIZE, width // BLOCK_SIZE
    is_match = np.zeros(len(first), bool)
    if not row_count * column_count:
        return is_match
    lumas = np.rint(np.nan_to_num(np.stack([first, second]), copy=False) @ _get_band_weights(band_count))
    # After a flip, the grid of blocks starts at another corner.
    for top in {0, height % BLOCK_SIZE}:
        for left in {0, width % BLOCK_SIZE}:
            blocks = lumas[..., top : top + row_count * BLOCK_SIZE, left : left + column_count * BLOCK_SIZE]
            blocks = blocks.reshape(2, -1, row_count, BLOCK_SIZE, column_count, BLOCK_SIZE).swapaxes(3, 4)
            is_match |= _match_blocks(blocks.reshape(2, -1, row_count, column_count, BLOCK_SIZE**2))
    return is_match


def _match_blocks(blocks: np.ndarray) -> np.ndarray:
    """Test `blocks` of shape (2, pair_count, row_count, column_count, 64), with each chip as the copy in turn.

    JPEG preserves the mean of each block. It removes detail but adds almost none, so whatever detail the copy has
    must be in the original. Where blocks are left uniform, the steps between them are the remaining evidence.
    """
    means, grid_axes = blocks.mean(axis=-1), (-2, -1)
    detail = blocks - means[..., None]
    energy, covariance = np.vecdot(detail, detail), np.vecdot(*detail)
    is_uniform = energy == 0
    textured_count = (~is_uniform).sum(axis=grid_axes)
    is_explained = (covariance > MIN_SLOPE * energy).sum(axis=grid_axes) >= MIN_SLOPE_FRACTION * textured_count
    correlations = np.minimum(covariance / np.sqrt(np.maximum(energy.prod(axis=0), 1)), MAX_BLOCK_CORRELATION)
    evidence = BLOCK_SIZE * correlations.sum(axis=grid_axes) / np.sqrt(np.maximum(textured_count, 1))
    for axis in grid_axes:
        evidence += (np.abs(np.diff(np.where(is_uniform, means, np.nan), axis=axis)) > 0).sum(axis=grid_axes) / 2
    has_equal_means = np.abs(means[0] - means[1]).max(axis=grid_axes) < MAX_BLOCK_MEAN_ERROR
    return np.asarray(has_equal_means & (is_explained & (evidence >= MIN_EVIDENCE)).any(axis=0))
