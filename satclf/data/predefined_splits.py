"""Honouring the split that came with the data, and reporting its leaks."""

import numpy as np
import pandas as pd

from satclf.data.chips import Chips
from satclf.data.footprints import measure_footprints
from satclf.data.records import SPLIT_NAMES
from satclf.data.splits import find_split_duplicates, get_group_ids, has_predefined_split
from satclf.utils import InputError, emit_notice, format_count


def select_evaluation_chips(chips: Chips) -> Chips:
    """Return the labelled test chips, or else the validation chips. Chips of one split or none are all returned."""
    for name in ("test", "val") if has_predefined_split(chips) else ():
        if selected := _select_split(chips, name):
            emit_notice(f"Scoring the {format_count(len(selected), f'{name} chip')}, of {len(chips):,} in all.")
            return selected
    return chips


def select_training_chips(train: Chips, val: Chips | None) -> tuple[Chips, Chips | None]:
    """Return `train` without its validation and test chips, and the validation chips of `val` or else of `train`."""
    if not isinstance(train, Chips) or not isinstance(val, Chips | None):
        raise InputError(
            "train and val must be Chips, as satclf.data.load returns. fit also takes (x, y) pairs and data sets."
        )
    if val is not None and has_predefined_split(val):
        val = _select_split(val, "val") or (None if val.table["id"].isin(train.table["id"]).any() else val)
    if "split" not in train.table or not (is_held_out := train.table["split"].isin(SPLIT_NAMES[1:])).any():
        return train, val
    if is_held_out.all():
        raise InputError("These are all validation or test chips. To train on them anyway, pass chips.drop_split().")
    emit_notice(
        f"The data has a split, so only its {format_count(int((~is_held_out).sum()), 'training chip')} are used."
    )
    return train[~is_held_out], val or _select_split(train, "val") or None


def count_leaked_chips(set_ids: np.ndarray, split_names: pd.Series) -> int:
    """Count the validation and test chips that share a set, such as a group, with a chip of an earlier split."""
    split_indices = pd.Series(pd.Index(SPLIT_NAMES).get_indexer(split_names))
    is_known = (split_indices >= 0) & (set_ids >= 0)
    return int((split_indices[is_known] > split_indices[is_known].groupby(set_ids[is_known]).transform("min")).sum())


def report_leaks(chips: Chips) -> list[str]:
    """Emit and return messages for the duplicates, groups and overlaps that cross the predefined split."""
    messages = [
        f"{count:,} of the validation and test chips have {relation} across the predefined split."
        for relation, set_ids in (
            ("a duplicate", find_split_duplicates(chips)),
            ("a chip of their group", get_group_ids(chips)),
        )
        if (count := count_leaked_chips(set_ids, chips.table["split"]))
    ]
    split_indices = pd.Index(SPLIT_NAMES).get_indexer(chips.table["split"]).clip(0)
    pairs = measure_footprints(chips).find_overlapping_pairs()
    crossing_chips = np.unique(pairs[(split_indices[pairs] == 0).sum(axis=1) == 1])
    if count := int((split_indices[crossing_chips] > 0).sum()):
        messages.append(f"{count:,} of the validation and test chips overlap a training chip of the predefined split.")
    for message in messages:
        emit_notice(message)
    return messages


def _select_split(chips: Chips, name: str) -> Chips:
    return chips[(chips.table["split"] == name) & chips.has_label]
