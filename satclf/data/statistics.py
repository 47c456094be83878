"""Statistics of pixel values of shape (chip_count, height, width, bands), with missing values excluded."""

from collections.abc import Iterable

import numpy as np

from satclf.raster import is_valid_value
from satclf.spec import BandStatistics


def compute_band_means(values: np.ndarray) -> np.ndarray:
    """Return the mean of a grid of each chip's pixels, of shape (chip_count, bands), or NaN if none is valid."""
    step = max(1, min(values.shape[1:3]) // 16)
    grid = np.moveaxis(values[:, ::step, ::step], -1, 1).astype("float32", order="C")
    valid = is_valid_value(grid)
    with np.errstate(invalid="ignore"):
        return np.asarray(np.where(valid, grid, 0).sum(axis=(2, 3)) / valid.sum(axis=(2, 3)), "float32")


def compute_roughness(values: np.ndarray) -> np.ndarray:
    """Return each chip's mean difference between adjacent pixels, over some rows. A missing value counts as 0."""
    with np.errstate(invalid="ignore", over="ignore"):  # Infinite and huge values mark missing pixels.
        steps = abs(np.diff(values[:, :: max(1, values.shape[1] // 8)].astype("float32"), axis=2))
    return np.asarray(np.where(is_valid_value(steps), steps, 0).sum(axis=(1, 2, 3)) / max(np.prod(steps.shape[1:]), 1))


def is_blank(values: np.ndarray) -> np.ndarray:
    """Return which chips have at most one distinct value in every band."""

    def is_constant(chips: np.ndarray) -> np.ndarray:
        return np.asarray(~(np.fmax.reduce(chips, axis=(1, 2)) > np.fmin.reduce(chips, axis=(1, 2))).any(axis=1))

    blank_mask = is_constant(values[:, :1, ::4])  # A few pixels rule out most chips.
    blank_mask[blank_mask] = is_constant(values[blank_mask])
    return blank_mask


def compute_band_statistics(batches: Iterable[np.ndarray], band_count: int) -> tuple[BandStatistics, np.ndarray]:
    """Return the statistics of all the batches, and each band's count of valid values."""
    counts, sums, square_sums = np.zeros((3, band_count))
    minimum, maximum = np.full((2, band_count), np.nan)
    for batch in batches:
        for band in range(band_count):
            values = batch[..., band].astype("float64").ravel()
            values = values[is_valid_value(values)] if batch.dtype.kind == "f" else values
            if len(values):
                counts[band] += len(values)
                sums[band] += values.sum()
                square_sums[band] += np.einsum("i,i", values, values)
                minimum[band], maximum[band] = (
                    np.fmin(minimum[band], values.min()),
                    np.fmax(maximum[band], values.max()),
                )
    mean = sums / np.maximum(counts, 1)
    std = np.sqrt(np.maximum(square_sums / np.maximum(counts, 1) - mean**2, 0)) * (maximum > minimum)
    return BandStatistics(mean, std, minimum, maximum), counts
