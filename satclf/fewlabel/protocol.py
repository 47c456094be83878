"""A study's fixed test set, validation set and training pool, and its draws of labelled chips."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from satclf.data import Chips
from satclf.data.duplicates import find_duplicate_sets
from satclf.data.splits import get_constraint_groups
from satclf.data.stratification import assign_stratified_splits
from satclf.utils import InputError, emit_notice, format_list

TEST_FRACTION, VAL_PER_CLASS, MIN_VAL_PER_CLASS = 0.2, 50, 2


@dataclass
class Protocol:
    """Three splits with no near duplicates across them. `removed_count` chips were excluded to ensure that."""

    test: Chips
    val: Chips
    pool: Chips
    split_method: str
    removed_count: int
    seed: int

    def draw_chips(self, budget: int, draw: int) -> tuple[Chips, Chips]:
        """Return `budget` labelled chips per class, and the remaining pool unlabelled. A draw's budgets are nested."""
        sampled_mask = _sample_class_ranks(self.pool.labels, np.random.default_rng([self.seed, draw])) < budget
        remaining = self.pool[~sampled_mask]
        return self.pool[sampled_mask], remaining.with_labels(np.full(len(remaining), -1), remaining.classes)


def create_protocol(chips: Chips, max_budget: int, seed: int) -> Protocol:
    chips.require_single_label("A study")
    chips = chips.labelled().drop_split()
    chips.require_two_classes()
    chips = chips.with_classes([chips.classes[label] for label in np.unique(chips.labels)])
    chips = chips[np.argsort(chips.table["id"].to_numpy(str), kind="stable")]
    split_method, rng = "group" if chips.table["group"].notna().any() else "random", np.random.default_rng(seed)
    labels, group_ids = chips.labels, get_constraint_groups(chips, split_method, join_duplicates=False)
    is_test = assign_stratified_splits(group_ids, labels, np.array([1 - TEST_FRACTION, 0, TEST_FRACTION]), rng) == 2
    if not is_test.any():
        raise InputError("The test set is empty, because the chips have too few groups.")
    _check_budget(chips, ~is_test, max_budget)  # Fail before the slow duplicate search.
    duplicate_ids = find_duplicate_sets(chips)
    is_available = ~np.isin(duplicate_ids, duplicate_ids[is_test])
    val_counts = np.minimum(_check_budget(chips, is_available, max_budget), VAL_PER_CLASS)
    is_candidate = is_available & (np.bincount(duplicate_ids)[duplicate_ids] == 1)
    if split_method == "group":  # Whole groups are held out, so no validation chip shares a training chip's group.
        val_fraction = min(0.25, float(val_counts.sum() / is_available.sum()))
        available_ids, fractions = group_ids[is_available], np.array([1 - val_fraction, val_fraction, 0])
        is_held_out = assign_stratified_splits(available_ids, labels[is_available], fractions, rng) == 1
        is_candidate &= np.isin(group_ids, available_ids[is_held_out])
    is_val = np.zeros(len(chips), bool)
    is_val[is_candidate] = _sample_class_ranks(labels[is_candidate], rng) < val_counts[labels[is_candidate]]
    is_pool = is_available & ~np.isin(group_ids, group_ids[is_val])
    _check_budget(chips, is_pool, max_budget, reserve=0)
    if not is_val.any():
        raise InputError("The validation set is empty: there are too few groups, or too few chips without duplicates.")
    if (min_count := np.bincount(labels[is_val], minlength=len(val_counts)).min()) < VAL_PER_CLASS:
        emit_notice(f"Some classes have only {min_count} validation chips, not {VAL_PER_CLASS}.")
    removed_count = int((~is_test & ~is_available).sum())
    return Protocol(chips[is_test], chips[is_val], chips[is_pool], split_method, removed_count, seed)


def _sample_class_ranks(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return each chip's zero-based rank in a random permutation of its class."""
    return np.asarray(pd.Series(rng.random(len(labels))).groupby(labels).rank(method="first") - 1)


def _check_budget(chips: Chips, mask: np.ndarray, budget: int, reserve: int = MIN_VAL_PER_CLASS) -> np.ndarray:
    """Require `budget + reserve` chips per class in `mask`, and return each class's count in excess of `budget`."""
    counts = np.bincount(chips.labels[mask], minlength=len(chips.classes))
    if small_classes := [f"{chips.classes[i]} has {counts[i]}" for i in np.flatnonzero(counts < budget + reserve)]:
        raise InputError(
            f"A budget of {budget} labels per class is too large: outside the test set, {format_list(small_classes)}. "
            f"Choose budgets (--budgets) up to {max(counts.min() - reserve, 0)}, or exclude the small classes."
        )
    return np.asarray(counts - budget)
