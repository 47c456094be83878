"""Splitting by spatial blocks, so that no held-out chip overlaps a training chip."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from satclf.data.stratification import assign_stratified_splits, count_by_split, count_labels

# Fewer blocks keep more neighbours together, and more approximate the fractions better. They are tried in this order.
# The last three suit chips so dense that only a few regions can be separated.
BLOCK_COUNTS = (12, 24, 48, 96, 192, 384, 8, 5, 3)
MIN_ATTEMPT_COUNT, MAX_ATTEMPT_COUNT, ATTEMPT_CHIPS = 6, 40, 8000  # Per block count. Small sets vary more.
EMPTY_SPLIT_COST, MAX_DROPPED_FRACTION = 100, 1 / 3
MAX_DEVIATION = 0.06  # Of a class's chips, the mean fraction in another split than requested, that ends the search.
DROPPED_WEIGHT = 0.5  # The cost of dropping a chip, relative to that of moving it to another split.


def assign_spatial_splits(
    centres: np.ndarray,
    group_ids: np.ndarray,
    labels: np.ndarray,
    overlapping_pairs: np.ndarray,
    fractions: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return each chip's split index, or -1 for one that is dropped because it overlaps another split.

    No group is divided. Of several block sizes and assignments, the largest blocks that fit `fractions` are used.
    """
    centres = pd.DataFrame(centres).groupby(group_ids).transform("mean").to_numpy()
    is_located = np.isfinite(centres).all(axis=1)
    best_cost, best_deviation, best_splits = np.inf, np.inf, np.zeros(0, int)
    attempt_count = np.clip(ATTEMPT_CHIPS // len(labels), MIN_ATTEMPT_COUNT, MAX_ATTEMPT_COUNT)
    for capacity in dict.fromkeys(max(2, is_located.sum() / block_count) for block_count in BLOCK_COUNTS):
        block_ids = group_ids.copy()  # A group of unknown position is its own block.
        for block in _bisect_points(centres, np.flatnonzero(is_located), capacity):
            block_ids[block] = group_ids[block[0]]
        block_ids = np.unique(block_ids, return_inverse=True)[1]
        for attempt in range(attempt_count):
            splits = assign_stratified_splits(block_ids, labels, fractions, rng)
            splits = drop_overlapping_chips(splits, overlapping_pairs, keep_later_split=bool(attempt % 2))
            deviation = _measure_deviation(splits, labels, fractions)
            if (cost := deviation + DROPPED_WEIGHT * np.mean(splits < 0)) < best_cost:
                best_cost, best_deviation, best_splits = cost, deviation, splits
        if best_deviation <= MAX_DEVIATION:
            break
    if np.mean(best_splits < 0) > MAX_DROPPED_FRACTION and len(fractions) == 3 and fractions.all():
        # Only the training chips are then kept apart from the others.
        two_fractions = np.array([fractions[0], 1 - fractions[0]])
        splits = assign_spatial_splits(centres, group_ids, labels, overlapping_pairs, two_fractions, rng)
        if (is_held_out := splits == 1).sum() > 1:
            held_out = centres[is_held_out], group_ids[is_held_out], labels[is_held_out], overlapping_pairs[:0]
            splits[is_held_out] += assign_spatial_splits(*held_out, fractions[1:] / two_fractions[1], rng)
            return splits
    return best_splits


def drop_overlapping_chips(
    splits: np.ndarray, overlapping_pairs: np.ndarray, keep_later_split: bool = False
) -> np.ndarray:
    """Return `splits` with -1 for enough chips that no remaining pair is in two splits."""
    pairs = overlapping_pairs[splits[overlapping_pairs[:, 0]] != splits[overlapping_pairs[:, 1]]]
    # Of each pair, the chip with more conflicts is dropped; of equals, that of the earlier split.
    conflict_counts = 0 if keep_later_split else np.bincount(pairs.ravel(), minlength=len(splits))
    priorities = conflict_counts - splits / (splits.max() + 1)
    is_dropped = np.zeros(len(splits), bool)
    is_dropped[pairs[np.arange(len(pairs)), priorities[pairs].argmax(axis=1)]] = True
    for split in np.unique(splits[is_dropped])[::-1]:  # A chip whose conflicts were all dropped too is restored.
        is_blocked = np.zeros(len(splits), bool)
        is_blocked[pairs[~is_dropped[pairs[:, ::-1]]]] = True
        is_dropped &= is_blocked | (splits != split)
    return np.where(is_dropped, -1, splits)


def _measure_deviation(splits: np.ndarray, labels: np.ndarray, fractions: np.ndarray) -> float:
    """Return the mean over classes of the distance from `fractions`, with a penalty for each split that lacks one."""
    counts = count_by_split(splits, labels, len(fractions))
    counts = counts[count_labels(np.zeros_like(splits), labels).indices]
    distances = abs(counts / np.maximum(counts.sum(axis=1, keepdims=True), 1) - fractions).sum(axis=1) / 2
    return float(
        distances.mean() + ((counts == 0) @ fractions).sum() + EMPTY_SPLIT_COST * fractions @ ~counts.any(axis=0)
    )


def _bisect_points(points: np.ndarray, indices: np.ndarray, capacity: float) -> Iterator[np.ndarray]:
    """Bisect recursively along the longer axis, at the widest gap near the median, so neighbours seldom separate."""
    extents = np.ptp(points[indices], axis=0)
    if len(indices) <= capacity or not extents.any():
        yield indices
        return
    values = points[indices, extents.argmax()]
    sorted_values = np.sort(values)
    gaps, quartile_index = np.diff(sorted_values), (len(indices) - 1) // 4
    # On a regular grid all gaps are equal, and the weights select the one nearest to the median.
    weighted_gaps = gaps * (1 - 0.1 * abs(np.linspace(-1, 1, len(gaps))))
    central_gaps = weighted_gaps[quartile_index : len(gaps) - quartile_index]
    is_central = central_gaps.max() > 1e-3 * gaps.max()
    threshold = sorted_values[quartile_index + central_gaps.argmax() if is_central else weighted_gaps.argmax()]
    yield from _bisect_points(points, indices[values <= threshold], capacity)
    yield from _bisect_points(points, indices[values > threshold], capacity)
