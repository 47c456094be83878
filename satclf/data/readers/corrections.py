"""Tables of corrected labels, which the page of suspected label errors saves."""

import numpy as np
import pandas as pd

from satclf.data.chips import Chips
from satclf.data.readers import tables
from satclf.data.records import normalise_integer
from satclf.raster import File
from satclf.utils import InputError, emit_notice, format_count, format_list, normalise_name

PREVIOUS_LABEL_HEADER = "previous_label"  # It marks a table of corrections.


def apply_corrections(chips: Chips, source: File | pd.DataFrame, encoding: str) -> Chips:
    """Return `chips` with the `label` of each row in which it differs from `previous_label`, matched by `id`."""
    name = str(source) if isinstance(source, File) else "The table"
    chips.require_single_label(name)
    cells = tables.read_cells(source, name, "id", encoding, None)
    ids, labels, previous_labels = (
        cells[str(tables.find_column(cells, header, (), name))] for header in ("id", "label", PREVIOUS_LABEL_HEADER)
    )
    is_changed = labels.map(_normalise_label) != previous_labels.map(_normalise_label)
    ids, labels = ids[is_changed], labels[is_changed]
    if len(unknown_ids := ids[~ids.isin(chips.table["id"])]):
        raise InputError(
            f"{name} corrects {format_list(unknown_ids)}, which the other sources lack. "
            "Pass it after the sources that it was made from."
        )
    name_by_key = {_normalise_label(label): label for label in (*labels, *chips.classes)}
    label_by_id = {chip_id: name_by_key[_normalise_label(label)] for chip_id, label in zip(ids, labels, strict=True)}
    classes = list(dict.fromkeys([*chips.classes, *sorted(filter(None, label_by_id.values()))]))
    indices = pd.Index(classes).get_indexer(chips.table["id"].map(label_by_id))
    emit_notice(f"{name} corrects {format_count(len(ids), 'label')}.")
    return chips.with_labels(np.where(chips.table["id"].isin(ids), indices, chips.labels), classes)


def _normalise_label(label: str) -> str:
    return normalise_integer(normalise_name(label))
