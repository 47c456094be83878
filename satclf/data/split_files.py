"""A split as three text files: PREFIX-train.txt, PREFIX-val.txt and PREFIX-test.txt."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from satclf.data.chips import Chips
from satclf.data.id_matching import find_names
from satclf.data.records import SPLIT_NAMES, report_skipped
from satclf.utils import InputError, PathLike, format_count, format_list, require_path


def save_lists(sides: Sequence[Chips], prefix: PathLike) -> None:
    """Write the ids of the three results of `Chips.split` to `PREFIX-train.txt`, `-val.txt` and `-test.txt`."""
    for name, chips in zip(SPLIT_NAMES, sides, strict=True):
        chips.save_list(f"{os.fspath(prefix)}-{name}.txt")


def read_lists(chips: Chips, prefix: PathLike) -> Chips:
    """Return the chips that the files of `save_lists` name, with a `split` column that `Chips.split` honours.

    Only the training list must exist. A listed chip that is in the source but not in `chips` is ignored.
    """
    paths = {name: os.path.abspath(os.path.expanduser(f"{os.fspath(prefix)}-{name}.txt")) for name in SPLIT_NAMES}
    require_path(paths["train"])
    paths = {name: path for name, path in paths.items() if os.path.exists(path)}
    source_ids = chips.records.table["id"].tolist()
    index_by_row = dict(zip(chips.rows.tolist(), range(len(chips)), strict=True))
    rows = {name: find_names(source_ids, path).tolist() for name, path in paths.items()}
    indices = pd.Series(
        [index_by_row.get(row) for name in rows for row in rows[name]],
        np.repeat(list(rows), [*map(len, rows.values())]),
    ).dropna()
    listed = chips[indices.to_numpy(int)]
    if len(repeated_ids := listed.table["id"][indices.duplicated().to_numpy()]):
        raise InputError(
            f"{format_count(len(repeated_ids), 'chip')} in more than one list of {prefix}: {format_list(repeated_ids)}."
        )
    report_skipped({"in no list": len(chips) - len(listed)}, "chip", f"{len(chips):,}")
    records = replace(chips.records, label_paths=[*chips.records.label_paths, *paths.values()])
    return listed.replace(table=listed.table.assign(split=indices.index.to_numpy(object)), records=records)
