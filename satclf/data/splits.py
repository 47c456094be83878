"""Stratified splits that keep groups, spatial blocks and duplicates together."""

from dataclasses import dataclass, field
from typing import Literal, get_args

import numpy as np
import pandas as pd

from satclf.data.collection import ChipCollection
from satclf.data.duplicates import find_duplicate_sets, label_components
from satclf.data.footprints import Footprints, measure_footprints
from satclf.data.records import SPLIT_NAMES
from satclf.data.spatial_blocks import assign_spatial_splits, drop_overlapping_chips
from satclf.data.stratification import assign_stratified_splits, count_by_split
from satclf.utils import InputError, emit_notice, format_count, format_list, normalise_name

SplitMethod = Literal["random", "group", "space"]
METHODS: tuple[str, ...] = get_args(SplitMethod)
MAX_GROUP_FRACTION = 0.6  # By default a larger group, such as the only scene, is divided into blocks.
MAX_GROUP_EXTENT = 0.25  # Under by="space", so is one that spans this fraction of the chips' extent.
UNIT_NAMES = {"random": "distinct chips", "group": "groups", "space": "spatial blocks"}


@dataclass(frozen=True)
class Assignment:
    """The split or fold of each chip.

    Attributes:
        indices: Per chip, the index of its split, or -1 if it is dropped for overlapping another.
        method: One of `METHODS`, or "predefined".
        overlapping_pairs: The index pairs of the chips that share ground, unless the method ignores that.
    """

    indices: np.ndarray
    method: str
    overlapping_pairs: np.ndarray = field(default_factory=lambda: np.zeros((0, 2), int))

    def select_subsets[C: ChipCollection](self, chips: C) -> tuple[C, C, C]:
        chips = chips if self.method == "predefined" else chips.drop_split()
        return chips[self.indices == 0], chips[self.indices == 1], chips[self.indices == 2]

    def describe_dropped_chips(self) -> list[str]:
        if not (count := int((self.indices < 0).sum())):
            return []
        advice = " A smaller size= (--size) would keep more." if count > len(self.indices) / 4 else ""
        dropped = f"Dropped {format_count(count, 'boundary chip')} of {len(self.indices):,}"
        return [f"{dropped}, so that no held-out chip overlaps a training chip.{advice}"]


def has_predefined_split(chips: ChipCollection) -> bool:
    has_holdout = "split" in chips.table and chips.table["split"].isin(SPLIT_NAMES[1:]).any()
    return bool(has_holdout and chips.table["split"].nunique(dropna=False) > 1)


def assign_splits(chips: ChipCollection, val: float, test: float, seed: int, by: str | None) -> Assignment:
    """Assign the chips to `SPLIT_NAMES`."""
    if not (val >= 0 and test >= 0 and val + test < 1):
        raise InputError(f"val and test must be non-negative fractions with a sum below 1; got val={val}, test={test}.")
    fractions = np.array([1 - val - test, val, test])
    if by is None and has_predefined_split(chips):
        return _complete_predefined_split(chips, fractions, seed)
    assignment = partition_chips(chips, fractions, seed, by)
    is_missing = (count_by_split(assignment.indices, chips.labels, len(fractions))[:, fractions > 0] == 0).any(axis=1)
    if rare_classes := [chips.classes[label] for label in np.flatnonzero(chips.count_classes()) if is_missing[label]]:
        emit_notice(f"{format_list(rare_classes)}: too few {UNIT_NAMES[assignment.method]} to appear in every split.")
    for message in assignment.describe_dropped_chips():
        emit_notice(message)
    return assignment


def partition_chips(
    chips: ChipCollection, fractions: np.ndarray, seed: int, by: str | None, drop_overlaps: bool = True
) -> Assignment:
    """Assign the chips to any number of parts. The result does not depend on their order."""
    if by not in (None, *METHODS):
        raise InputError(f"by must be one of {', '.join(METHODS)}; got by={by!r}.")
    order, rng = np.argsort(chips.table["id"].to_numpy(str), kind="stable"), np.random.default_rng(seed)
    chips, inverse = chips[order], np.argsort(order)
    if by == "random":
        return Assignment(
            assign_stratified_splits(get_constraint_groups(chips, by), chips.labels, fractions, rng)[inverse], by
        )
    group_ids, footprints = get_group_ids(chips), measure_footprints(chips)
    if by == "group" and (group_ids < 0).all():
        raise InputError("These chips have no groups. Add a group column to a label table.")
    pairs, is_divisible = footprints.find_overlapping_pairs(), _find_divisible_groups(group_ids, footprints, by)
    if chips.is_per_pixel and by is None:  # A class with one polygon can only be scored on other parts of it.
        is_divisible = is_divisible | (pd.Series(group_ids).groupby(chips.labels).transform("nunique").to_numpy() == 1)
    dropped_pairs = pairs if drop_overlaps else pairs[:0]
    # The positions of crops in different plain images are not comparable, so they matter only inside a divided group.
    is_mapped = footprints.is_on_earth.any() or (
        not chips.store.source.boxes.size and np.isfinite(footprints.corners).any()
    )
    if by == "space" or (by is None and (is_mapped or is_divisible.any())):
        method, constraints = "space", [find_split_duplicates(chips), np.where(is_divisible, -1, group_ids)]
        component_ids = _join_sets(constraints, pairs[:0])
        indices = assign_spatial_splits(footprints.centres, component_ids, chips.labels, dropped_pairs, fractions, rng)
    else:
        method = "group" if (group_ids >= 0).any() else "random"
        indices = assign_stratified_splits(get_constraint_groups(chips, method), chips.labels, fractions, rng)
        indices = drop_overlapping_chips(indices, dropped_pairs)
    return Assignment(indices[inverse], method, order[pairs])


def _find_divisible_groups(group_ids: np.ndarray, footprints: Footprints, by: str | None) -> np.ndarray:
    """Return a mask of the located chips that have no group, or one that is too large to keep in one split."""
    centres = pd.DataFrame(footprints.centres)
    is_located, groups = centres.notna().all(axis=1).to_numpy(), centres.groupby(group_ids)
    if by == "space" and not is_located.all():
        raise InputError(
            f"A split by space needs coordinates, but {(~is_located).sum():,} of {len(centres):,} chips have none. "
            "Use GeoTIFFs, or a label table with longitude and latitude columns."
        )
    is_large = (groups[0].transform("size") > MAX_GROUP_FRACTION * len(centres)) | (groups.ngroups < len(SPLIT_NAMES))
    if by == "space":
        extents = (groups.transform("max") - groups.transform("min")).max(axis=1)
        is_large |= extents > MAX_GROUP_EXTENT * (centres.max() - centres.min()).max()
    return np.asarray(is_located & (is_large | (group_ids < 0)))


def _complete_predefined_split(chips: ChipCollection, fractions: np.ndarray, seed: int) -> Assignment:
    """Keep the predefined splits, and take any that is missing from the training chips."""
    splits = pd.Index(SPLIT_NAMES).get_indexer(chips.table["split"])
    if unassigned_count := (splits < 0).sum():
        emit_notice(f"{unassigned_count:,} of the chips have no predefined split, and are used for training.")
    splits = np.maximum(splits, 0)
    val, test = (0.0 if (splits == split).any() else float(fractions[split]) for split in (1, 2))
    if (val or test) and (splits == 0).any():
        splits[splits == 0] = assign_splits(chips[splits == 0], val, test, seed, None).indices
    return Assignment(np.asarray(splits), "predefined")


def get_group_ids(chips: ChipCollection) -> np.ndarray:
    """Return each chip's group id, or -1 for none. The case and spacing of group names are ignored."""
    return np.asarray(pd.factorize(chips.table["group"].map(normalise_name, na_action="ignore"))[0])


def get_constraint_groups(chips: ChipCollection, by: str, join_duplicates: bool = True) -> np.ndarray:
    """Return an id per chip, equal for chips that a "random" or "group" split must keep together."""
    constraints = [find_split_duplicates(chips) if join_duplicates else np.arange(len(chips))]
    constraints += [get_group_ids(chips)] if by == "group" else []
    return _join_sets(constraints, chips.store.source.find_overlapping_pairs(chips.rows, chips.shape[:2]))


def find_split_duplicates(chips: ChipCollection) -> np.ndarray:
    return np.arange(len(chips)) if chips.is_per_pixel else find_duplicate_sets(chips)


def _join_sets(constraints: list[np.ndarray], pairs: np.ndarray) -> np.ndarray:
    """Return the connected components of `pairs`, and of the sets in each array of ids, where -1 is in no set."""
    edges = [pairs]
    for set_ids in constraints:
        indices = np.flatnonzero(set_ids >= 0)
        _, first_indices, inverse = np.unique(set_ids[indices], return_index=True, return_inverse=True)
        edges.append(np.column_stack([indices, indices[first_indices][inverse]]))
    return label_components(len(constraints[0]), np.concatenate(edges))
