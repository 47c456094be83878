"""Assigning whole groups to splits or folds, so that each class keeps the requested fractions."""

import numpy as np
import pandas as pd
import scipy.sparse


def count_labels(group_ids: np.ndarray, labels: np.ndarray) -> scipy.sparse.csr_array:
    """Return the chip count by group and class. Tags get a last column for all chips, which balances the sizes."""
    if labels.ndim == 2:
        rows, labels = np.nonzero(np.column_stack([labels, np.ones(len(labels), labels.dtype)]))
        group_ids = group_ids[rows]
    return scipy.sparse.csr_array((np.ones(len(group_ids)), (group_ids, labels)))


def count_by_split(splits: np.ndarray, labels: np.ndarray, split_count: int) -> np.ndarray:
    """Return `count_labels` as an array of shape (column_count, split_count), without the chips of split -1."""
    counts = count_labels(splits + 1, labels)
    counts.resize(split_count + 1, counts.shape[1])
    return np.asarray(counts.toarray()[1:].T)


def assign_stratified_splits(
    group_ids: np.ndarray, labels: np.ndarray, split_fractions: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Assign entire groups to splits, approximating `split_fractions` per class, and return each chip's split index.

    Groups of several chips are assigned greedily, roughly the largest first, to the split with the largest deficit of
    their classes. Single chips then fill the remaining deficits exactly. With tags, every chip is assigned greedily,
    the rarest tags first, which is iterative stratification.
    """
    counts = count_labels(group_ids, labels)
    class_totals, group_sizes = np.maximum(counts.sum(axis=0), 1), np.bincount(group_ids)
    min_greedy_size = 1 if labels.ndim == 2 else 2
    target_counts = np.outer(split_fractions, class_totals)
    assigned_counts = np.zeros_like(target_counts)
    remaining_groups = (counts > 0).sum(axis=0)
    group_splits = np.zeros(len(group_sizes), int)
    bonus_weights = 1e3 * np.roll(np.arange(1, len(split_fractions) + 1), 1)
    priorities = (counts / class_totals).max(axis=1).toarray().ravel() * rng.lognormal(sigma=0.5, size=len(group_sizes))
    for group in (group for group in np.argsort(-priorities) if group_sizes[group] >= min_greedy_size):
        row_slice = slice(*counts.indptr[group : group + 2])
        classes, chip_counts = counts.indices[row_slice], counts.data[row_slice]
        deficits = 1 - (assigned_counts[:, classes] + chip_counts / 2) / np.maximum(target_counts[:, classes], 1e-9)
        is_empty = (assigned_counts[:, classes] == 0) & (split_fractions > 0)[:, None]
        # The last groups of a class go to the splits that have none of it: train first, then test, then val.
        bonuses = (is_empty & (remaining_groups[classes] <= is_empty.sum(axis=0))).sum(axis=1) * bonus_weights
        scores = deficits @ (chip_counts / class_totals[classes]) + bonuses + rng.random(len(split_fractions)) * 1e-9
        group_splits[group] = np.argmax(np.where(split_fractions > 0, scores, -np.inf))
        assigned_counts[group_splits[group], classes] += chip_counts
        remaining_groups[classes] -= 1
    if labels.ndim == 2:
        return np.asarray(group_splits[group_ids])
    singletons = rng.permutation(np.flatnonzero(group_sizes[group_ids] == 1))
    for label, indices in pd.Series(singletons).groupby(labels[singletons]):
        split_counts = _allocate_singletons(len(indices), target_counts[:, label], assigned_counts[:, label])
        group_splits[group_ids[indices]] = np.repeat(np.arange(len(split_fractions)), split_counts)
    return np.asarray(group_splits[group_ids])


def _allocate_singletons(chip_count: int, target_counts: np.ndarray, assigned_counts: np.ndarray) -> np.ndarray:
    """Return each split's count of a class's single chips: one per empty split, and the rest by largest remainder."""
    counts = np.zeros(len(target_counts), int)
    for split in (0, *range(len(counts) - 1, 0, -1)):
        counts[split] = target_counts[split] > 0 and not assigned_counts[split] and counts.sum() < chip_count
    deficits = np.maximum(target_counts - assigned_counts - counts, 0)
    quotas = deficits * (chip_count - counts.sum()) / max(deficits.sum(), 1e-9)
    counts += quotas.astype(int)
    counts[np.argsort(-(quotas % 1), kind="stable")[: chip_count - counts.sum()]] += 1
    return counts
