"""Several tags a chip: a column of separated tags, or a column of 0 and 1 for each tag."""

import json
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd

from satclf.data.readers.cells import format_cell, normalise_header
from satclf.data.readers.tables import BOOLEANS, is_metadata_column, list_label_headers, reject_cells
from satclf.data.records import Records, normalise_integer, unify_spellings
from satclf.utils import InputError, format_list, normalise_name

PLURAL_HEADERS = ("tags", "labels", "classes", "categories")
NEGATIONS = ("no", "not", "non")  # "no ship" is one name, even beside "ship".
MAX_TAG_COUNT = 1000  # `Records.tags` is dense, so free text would take quadratic memory.
_FLAGS: dict[str, float] = {**BOOLEANS, "-1": -1, "": np.nan, "na": np.nan, "nan": np.nan}
_INVALID_FLAG = 2

type Tags = Sequence[str] | None  # None is an unlabelled chip, and an empty sequence is a chip with no tag.


def assign_tags(records: Records, rows: Sequence[Tags], classes: Sequence[str] | None = None) -> Records:
    """Return `records` with the tags of `rows`. `classes` sets the order of the tags, which is otherwise sorted."""
    spellings = unify_spellings([*(tag for row in rows for tag in row or ()), *(classes or ())])
    names = list(dict.fromkeys(map(spellings.__getitem__, classes))) if classes else sorted(set(spellings.values()))
    if len(names) > MAX_TAG_COUNT:
        raise InputError(f"There are {len(names):,} tags, past the limit of {MAX_TAG_COUNT:,}. Check label_column=.")
    index_by_name = {name: index for index, name in enumerate(names)}
    tags = np.zeros((len(rows), len(names)), "int8")
    for index, row in enumerate(rows):
        if row is None:
            tags[index] = -1
        for tag in row or ():
            tags[index, index_by_name[spellings[tag]]] = 1
    return _replace_tags(records, tags, names)


def select_tags(records: Records, indices: Sequence[int]) -> Records:
    """Return the same chips with only the tags at `indices`."""
    assert records.tags is not None and records.classes is not None
    return _replace_tags(records, records.tags[:, list(indices)], [records.classes[index] for index in indices])


def _replace_tags(records: Records, tags: np.ndarray, classes: list[str]) -> Records:
    names = np.array(classes, object)
    labels = [", ".join(names[row > 0]) if (row >= 0).all() and classes else None for row in tags]
    table = records.table.assign(label=pd.Series(labels, records.table.index, object))
    return replace(records, table=table, tags=tags, classes=classes)


def pop_indicator_columns(
    cells: pd.DataFrame, source: str, multilabel: bool | None
) -> tuple[list[Tags], list[str]] | None:
    """Remove the columns of 0 and 1 from `cells`. Return each row's tags and all the names, or None without them."""
    label_keys = set(map(normalise_header, list_label_headers(cells)))
    if multilabel is False or label_keys.intersection(PLURAL_HEADERS if multilabel else label_keys):
        return None
    flags = pd.DataFrame({header: _parse_flags(cells[header]) for header in cells if (cells[header] != "").any()})
    is_invalid = flags == _INVALID_FLAG
    columns = [str(header) for header in flags if not is_invalid[header].any()]
    if not flags.empty and (is_indicator := flags.isin([0, 1]).mean() >= 0.75).sum() > 1:
        for header in flags.columns[is_indicator]:  # A mistyped cell must not remove its tag.
            reject_cells(cells[header][is_invalid[header]], source, "A tag's column must have only 0 and 1.")
    if len(columns) < (1 if multilabel and not label_keys else 2):
        return None
    values = flags[columns]
    if not multilabel and not all(is_metadata_column(cells[header]) for header in flags if header not in columns):
        raise InputError(
            f"The labels in {source} could be any of {format_list(cells, 20)}. Select one with label_column= "
            "(--label-column), or pass multilabel=True (--multilabel) if each column of 0 and 1 is a tag."
        )
    is_unknown = (values == -1) | values.isna()
    is_unlabelled = is_unknown.all(axis=1)
    # In a table with no 0, an empty cell means that the tag is absent.
    is_partial = (is_unknown if (values == 0).any(axis=None) else values == -1).any(axis=1) & ~is_unlabelled
    if is_partial.any():
        rows = format_list(values.index[is_partial], 20)
        raise InputError(f"{source} has 0 or 1 for only some tags in row {rows}. Fill in every tag, or none.")
    for header in columns:
        del cells[header]
    names, masks = np.array(columns, object), (values == 1).to_numpy()
    return [None if skip else tuple(names[mask]) for skip, mask in zip(is_unlabelled, masks, strict=True)], columns


def _parse_flags(column: pd.Series) -> pd.Series:
    flags = {cell: _FLAGS.get(normalise_integer(cell).casefold(), _INVALID_FLAG) for cell in column.unique()}
    return column.map(flags).astype(float)


def parse_tags(cells: Collection[str], header: str, source: str, multilabel: bool | None) -> dict[str, Tags]:
    """Map each distinct cell of a label column to its tags. Every cell of a single-label column is one tag."""
    if not multilabel and all(re.fullmatch(r"-?\d*", normalise_integer(cell)) for cell in cells):
        multilabel = False  # The comma of `1,0` is decimal.
    lists = {cell: _parse_list(cell, source) for cell in cells if multilabel is not False}
    plain_cells = [cell for cell in cells if cell and lists.get(cell) is None]
    separator = next((mark for mark in ";|, " if any(mark in cell for cell in plain_cells)), " ")
    rows, is_separated = _split_cells(plain_cells, separator), multilabel
    marked_cells = [cell for cell in plain_cells if separator != " " and separator in cell]
    spaced_cells = [cell for cell in plain_cells if separator not in cell and " " in cell]
    if multilabel is not False and 0 < 2 * len(marked_cells) < len(spaced_cells):
        are_spaces_separators = _infer_separation(_split_cells(spaced_cells, " "), " ", header)
        if are_spaces_separators or (are_spaces_separators is None and not multilabel):
            raise InputError(
                f"{source} has {separator!r} in {format_list(map(repr, marked_cells))}, but spaces may separate "
                f"the tags of {spaced_cells[0]!r}. Use one separator, or pass multilabel= (--multilabel)."
            )
    if multilabel is None and (is_separated := _infer_separation(rows, separator, header)) is None:
        cell = max(rows, key=lambda cell: len(rows[cell]))
        raise InputError(
            f"The {header} {cell!r} in {source} could be one class or several tags. Pass multilabel=True "
            f"(--multilabel) to split such values at {separator!r}, or multilabel=False (--no-multilabel) to keep them."
        )
    tags = {cell: rows[cell] if is_separated else [cell] for cell in plain_cells}
    tags |= {cell: row for cell, row in lists.items() if row is not None}
    return {cell: tuple(map(normalise_integer, tags[cell])) if cell else None for cell in cells}


def _split_cells(cells: Sequence[str], separator: str) -> dict[str, list[str]]:
    return {cell: [tag for part in cell.split(separator.strip() or None) if (tag := part.strip())] for cell in cells}


def _parse_list(cell: str, source: str) -> list[str] | None:
    """Return the items of a JSON, Python or NumPy list or of Label Studio's choices, or None for other text."""
    if not (match := re.fullmatch(r'\[([^\[\]]*)\]|\{"choices": *\[(.*)\]\}|\[(\{.*)\]', cell, re.DOTALL)):
        return None
    if (content := match[match.lastindex or 0]).lstrip().startswith("{"):
        raise InputError(
            f"{source} has labels that are JSON objects, as Label Studio's regions are. Export COCO or YOLO."
        )
    try:
        items = json.loads(f"[{content}]")
    except ValueError:
        quoted_items = [item for _, item in re.findall(r"""(['"])(.*?)\1""", content)]
        items = quoted_items or content.split("," if "," in content else None)
    return list(filter(None, map(format_cell, items)))


def _infer_separation(rows: dict[str, list[str]], separator: str, header: str) -> bool | None:
    """Return whether `separator` separates tags, or None if it could also be part of a name."""
    sequences = {tuple(map(normalise_name, row)) for row in rows.values()}
    combinations = {frozenset(sequence) for sequence in sequences if sequence and sequence[0] not in NEGATIONS}
    if not (compounds := [combination for combination in combinations if len(combination) > 1]):
        return False
    counts = Counter(tag for combination in combinations for tag in combination)
    is_plural, is_shared = normalise_header(header) in PLURAL_HEADERS, max(counts.values()) > 1
    if separator == "," and all(re.fullmatch(r"-?\d+(,\d+)?", cell) for cell in rows):
        return None  # These may be decimal commas.
    if separator in ";|" or (separator == "," and not any(", " in cell for cell in rows)):
        return True if is_plural or is_shared else None if len(combinations) > 1 else False
    # Words that occur only together, as in "bare soil", may be one name.
    pair_counts = Counter(pair for sequence in sequences for pair in pairwise(sequence))
    has_phrase = any(count >= max(counts[first], counts[second]) for (first, second), count in pair_counts.items())
    is_combinatorial = len(combinations) > len(counts) and len(set(map(len, combinations))) > 1
    if separator == ",":
        has_evidence = is_combinatorial or (is_plural and is_shared)
    else:
        has_evidence = is_plural and (is_combinatorial or any("_" in tag for tag in counts))
    if has_evidence and not has_phrase:
        return True
    # "Annual Crop" and "Permanent Crop" share a word, but neither consists of other values' words.
    has_known_part = any(frozenset([tag]) in combinations for compound in compounds for tag in compound)
    has_only_shared_parts = any(all(counts[tag] > 1 for tag in compound) for compound in compounds)
    is_ambiguous = has_known_part or has_only_shared_parts or normalise_header(header) == "tags"
    return None if is_ambiguous or (is_plural and is_shared) else False
