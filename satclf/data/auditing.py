"""`audit`: the class counts, band statistics, unreadable files and duplicates of a data set."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from satclf.data.chips import Chips
from satclf.data.collection import sample_evenly
from satclf.data.duplicates import compute_digests, find_duplicate_sets
from satclf.data.loading import Source, as_chips
from satclf.data.predefined_splits import count_leaked_chips
from satclf.data.statistics import compute_band_statistics
from satclf.data.thumbnails import create_thumbnail_renderer, tile_horizontally
from satclf.utils import PathLike, check_output, format_count, html_rendering, write_text
from satclf.utils.class_summaries import MAX_CLASS_COUNT, SUMMARY_ROW_COUNT

THUMBNAILS_PER_CLASS = 16


@dataclass
class Audit:
    """The result of `audit`. Print it, or `save` it as an HTML page.

    Attributes:
        counts: The readable chip count per class.
        sizes: The chip count per size, as width×height, before resizing.
        dtypes: The chip count per dtype.
        bands: Each band's `mean`, standard `deviation`, `minimum`, `maximum` and `missing` fraction.
        unreadable: The `id` and `cause` of each chip that cannot be decoded.
        duplicates: The `set`, `id` and `label` of each chip that has a duplicate, and whether one is `exact`.
        crossing: The count of validation and test chips with a duplicate across the predefined split, if any.
        sheet: Per class, a uint8 image of shape (height, width, 3) with up to 16 thumbnails.
    """

    counts: pd.Series
    sizes: pd.Series
    dtypes: pd.Series
    bands: pd.DataFrame
    unreadable: pd.DataFrame
    duplicates: pd.DataFrame
    crossing: int | None
    sheet: dict[str, np.ndarray]
    input_paths: list[str] = field(default_factory=list, repr=False)

    @property
    def conflicts(self) -> pd.DataFrame:
        """The rows of `duplicates` whose set has more than one label."""
        return self.duplicates[self.duplicates.groupby("set")["label"].transform("nunique") > 1]

    def summary(self) -> list[str]:
        def format_counts(counts: pd.Series) -> str:
            text = ", ".join(f"{name} ({count:,})" for name, count in counts.head(5).items())
            return text + (f" and {len(counts) - 5:,} more" if len(counts) > 5 else "")

        exact_count, set_count = int(self.duplicates["exact"].sum()), self.duplicates["set"].nunique()
        lines = [
            f"{format_count(int(self.sizes.sum()), 'readable chip')}; {len(self.unreadable):,} unreadable.",
            f"Sizes: {format_counts(self.sizes)}. Data types: {format_counts(self.dtypes)}.",
            f"Duplicates: {exact_count:,} exact and {len(self.duplicates) - exact_count:,} near, in "
            f"{format_count(set_count, 'set')}; {len(self.conflicts):,} with conflicting labels.",
        ]
        if self.crossing is not None:
            lines.append(f"Validation and test chips with a duplicate across the predefined split: {self.crossing:,}.")
        return lines

    def __str__(self) -> str:
        counts = self.counts.to_string(header=False)
        if len(self.counts) > MAX_CLASS_COUNT:
            extremes = self.counts.sort_values(ascending=False, kind="stable")
            counts = f"The largest and the smallest of {len(self.counts):,} classes:\n"
            counts += extremes.to_string(header=False, max_rows=SUMMARY_ROW_COUNT)
        sections = ["\n".join(self.summary()), counts, self.bands.round(3).to_string()]
        if len(self.unreadable):
            sections.append("\n".join(["Unreadable:", *self.unreadable["cause"].unique()]))
        if len(self.conflicts):
            sections.append(f"Conflicting labels:\n{self.conflicts.to_string(index=False, max_rows=40)}")
        return "\n\n".join(sections)

    def save(self, path: PathLike) -> None:
        """Write one self-contained HTML page to `path`."""
        output_path = check_output(path, inputs=self.input_paths)
        write_text(output_path, html_rendering.render_template("audit.html", audit=self))


def audit(source: Chips | Source, **options: Any) -> Audit:
    """Decode every chip of `source`, and summarise the data set. `options` are passed to `load`.

    >>> satclf.data.audit(satclf.data.synthetic(5)).counts.to_dict()
    {'blobs': 5, 'checks': 5, 'rings': 5, 'stripes': 5}
    """
    chips, unreadable = as_chips(source, **options).partition_readable()
    row_info, set_ids = pd.DataFrame(chips.store.row_info[chips.rows]), find_duplicate_sets(chips)
    indices_by_class = {
        name: np.flatnonzero(chips.labels[:, label] > 0 if chips.is_multilabel else chips.labels == label)
        for label, name in enumerate(chips.classes)
    }
    if not chips.has_label.all():
        indices_by_class["(no label)"] = np.flatnonzero(~chips.has_label)
    statistics, valid_counts = compute_band_statistics(chips.batches(), len(chips.bands))
    band_values = (*statistics, 1 - valid_counts / (len(chips) * chips.shape[0] * chips.shape[1]))
    columns = dict(zip(("mean", "deviation", "minimum", "maximum", "missing"), band_values, strict=True))
    return Audit(
        counts=pd.Series({name: len(indices) for name, indices in indices_by_class.items()}, name="chips"),
        sizes=(row_info["width"].astype(str) + "×" + row_info["height"].astype(str)).value_counts(),
        dtypes=row_info["dtype"].value_counts(),
        bands=pd.DataFrame(columns, pd.Index(chips.bands, name="band")),
        unreadable=unreadable,
        duplicates=_tabulate_duplicates(chips, set_ids),
        crossing=count_leaked_chips(set_ids, chips.table["split"]) if "split" in chips.table else None,
        sheet=_render_class_thumbnails(chips, indices_by_class),
        input_paths=list(chips.list_input_paths()),
    )


def _render_class_thumbnails(chips: Chips, indices_by_class: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    render, count = create_thumbnail_renderer(chips, 64), THUMBNAILS_PER_CLASS
    samples = {name: rows[sample_evenly(len(rows), count)] for name, rows in indices_by_class.items() if len(rows)}
    return {name: tile_horizontally(render(indices), count) for name, indices in samples.items()}


def _tabulate_duplicates(chips: Chips, set_ids: np.ndarray) -> pd.DataFrame:
    indices = np.flatnonzero(np.bincount(set_ids)[set_ids] > 1)
    table = chips.table.loc[indices, ["id", "label"]]
    table.insert(0, "set", pd.factorize(set_ids[indices])[0] + 1)
    table["exact"] = pd.Series(compute_digests(chips, indices), indices, dtype=object).duplicated(keep=False)
    return table.sort_values(["set", "id"]).reset_index(drop=True)
