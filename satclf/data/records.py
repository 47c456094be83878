"""What a reader returns: a table of chips, and the source of their pixels."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from satclf.data.sources import ChipSource
from satclf.utils import emit_notice, format_count, format_list, normalise_name

SPLIT_NAMES = ("train", "val", "test")


@dataclass
class Records:
    """A row per chip. `table` has `id`, and may have `label`, `group`, `split`, `longitude`, `latitude` and more."""

    table: pd.DataFrame
    source: ChipSource
    classes: Sequence[str] | None = None  # If the format defines their order.
    are_classes_selected: bool = False  # Whether the reader has applied `classes=` itself.
    bands: Sequence[str] | None = None  # If the format defines them and its images do not.
    label_paths: Sequence[str] = ()
    # With several tags a chip: 0 and 1, of shape (row_count, class_count). An unlabelled row is all -1.
    tags: np.ndarray | None = None
    # For labels on a scene: the call of `load`, to repeat with another `size` or `per_pixel`, and its chip count.
    reload: Any = None  # A `functools.partial`.
    loaded_count: int = 0


def normalise_integer(text: str) -> str:
    """Remove the zero decimals that spreadsheets and pandas add to an integer.

    >>> normalise_integer("1.0"), normalise_integer("1.10"), normalise_integer("007")
    ('1', '1.10', '007')
    """
    if re.fullmatch(r"-?\d(\.\d+)?[eE][+-]\d\d?", text) and float(text).is_integer():  # As numpy.savetxt writes it.
        return str(int(float(text)))
    return match[1] if (match := re.fullmatch(r"(-?\d+)(?:\.0+|,00?)", text)) else text


def unify_spellings(labels: Iterable[str]) -> dict[str, str]:
    """Map labels that differ only by case or spacing to the commonest of them, with a notice."""
    counts = Counter(labels)
    spellings: dict[str, list[str]] = {}
    for label in sorted(counts, key=lambda label: (-counts[label], label)):
        spellings.setdefault(normalise_integer(normalise_name(label)), []).append(label)
    if merged := [" = ".join(map(repr, variants)) for variants in spellings.values() if len(variants) > 1]:
        emit_notice(f"Labels that differ only by case or spacing are one class: {format_list(merged)}.")
    return {
        label: unicodedata.normalize("NFC", variants[0].strip())
        for variants in spellings.values()
        for label in variants
    }


def report_skipped(skip_counts: Mapping[str, int], noun: str, source: object) -> None:
    if causes := [f"{count:,} {cause}" for cause, count in skip_counts.items() if count]:
        emit_notice(f"Skipped {format_count(sum(skip_counts.values()), noun)} of {source}: {'; '.join(causes)}.")
