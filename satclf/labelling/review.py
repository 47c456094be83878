"""Pages that correct a model's review queue, and the labels that it suspects."""

from pathlib import Path

import numpy as np
import pandas as pd

from satclf import data
from satclf.data.readers.corrections import PREVIOUS_LABEL_HEADER
from satclf.labelling.page import write_page
from satclf.labelling.tables import check_round_outputs, create_round_table
from satclf.utils import InputError, PathLike, check_output, emit_notice, format_csv, write_text

MAX_CHIP_COUNT = 500  # On one page.
MIN_SUSPECT_COUNT = 20  # Shown even if the model agrees with their labels.


def write_review_queue(
    predictions: pd.DataFrame, chips: data.Chips, out: PathLike, *, multilabel: bool = False, overwrite: bool = False
) -> int:
    """Write a table of the chips that need review, and a page to label them on. Return their count.

    Args:
        predictions: The result of `satclf.predict(model, chips)`. The 500 least confident are used, and no blank chip.
        chips: Those that were predicted.
        out: A CSV file, which `satclf.data.load` reads once it has labels. The page has the suffix `.html`.
        multilabel: Whether the model predicts tags.
        overwrite: Replace an existing table and page.

    >>> chips = satclf.data.synthetic(2)
    >>> predictions = satclf.predict(satclf.models.compact(chips.shape, chips.classes), chips)
    >>> write_review_queue(predictions, chips, tmp_path / "review.csv")
    8
    """
    path = check_round_outputs(out, chips.list_input_paths(), overwrite)
    if predictions["id"].tolist() != chips.table["id"].tolist():
        raise InputError("predictions must have a row for each of chips, in order, as satclf.predict returns them.")
    queue = predictions.reset_index(drop=True).query("review and reason != 'blank'")
    queue = _limit_rows(queue.sort_values("confidence", kind="stable"), "least confident")
    if len(queue):
        classes, chips = [str(name)[2:] for name in queue if str(name).startswith("p_")], chips[queue.index]
        tags = [[tag for tag in classes if f", {tag}, " in f", {label}, "] for label in queue["label"]]
        table = create_round_table(chips, path).assign(suggested=queue["label"].to_numpy())
        notes = [f"{row.reason}; {row.confidence:.0%} confident" for row in queue.itertuples()]
        groups = [f"Predicted: {label or 'no tag'}" for label in queue["label"]]
        page_table = table.assign(suggested=pd.Series(tags, dtype=object)) if multilabel else table
        write_page(path.with_suffix(".html"), path.name, chips, page_table, classes, groups, notes, multilabel)
        write_text(path, format_csv(table))
    return len(queue)


def write_suspects_page(suspects: pd.DataFrame, chips: data.Chips, out: PathLike, *, overwrite: bool = False) -> Path:
    """Write a page that corrects the suspected label errors, and return the name of the table that it saves.

    `satclf.data.load([source, table])` applies that table's corrections to the source of `chips`.

    Args:
        suspects: The result of `satclf.eval.label_errors(model, chips)`. The page has those that the model
            disagrees with: at least 20, and at most 500.
        chips: Those that were checked.
        out: The HTML file.
        overwrite: Replace an existing page.

    >>> chips = satclf.data.synthetic(2)
    >>> suspects = satclf.eval.label_errors(satclf.models.compact(chips.shape, chips.classes), chips)
    >>> write_suspects_page(suspects, chips, tmp_path / "suspects.html").name
    'suspects-corrected.csv'
    """
    path = check_output(out, [".html"], chips.list_input_paths(), overwrite)
    if not np.array_equal(chips.table["id"].reindex(suspects.index), suspects["id"]):
        raise InputError("suspects must be the result of satclf.eval.label_errors for these chips.")
    count = max(MIN_SUSPECT_COUNT, int((suspects["suspicion"] > 0).sum()))
    suspects = _limit_rows(suspects[:count], "most suspect")
    table = suspects[["id", "label"]].assign(
        **{PREVIOUS_LABEL_HEADER: suspects["label"]}, suggested=suspects["suggested"]
    )
    is_suspect = suspects["suspicion"] > 0
    groups = np.where(is_suspect, "Predicted: " + suspects["suggested"], "The model agrees, with low confidence")
    table["suggested"] = table["suggested"].where(is_suspect, table["label"])
    notes = [f"was {row.label}; suspicion {row.suspicion:.2f}" for row in suspects.itertuples()]
    classes, name = [*chips.classes, *table["suggested"]], f"{path.stem}-corrected.csv"
    write_page(path, name, chips[suspects.index], table.reset_index(drop=True), classes, list(groups), notes)
    return Path(name)


def _limit_rows(table: pd.DataFrame, description: str) -> pd.DataFrame:
    if len(table) > MAX_CHIP_COUNT:
        emit_notice(f"The page has the {MAX_CHIP_COUNT} {description} of {len(table):,} chips.")
    return table[:MAX_CHIP_COUNT]
