"""Records with their pixels: what splitting, georeferencing and conforming operate on."""

import copy
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd

from satclf.data.pixel_store import PixelStore, UnreadableFiles
from satclf.data.records import Records, report_skipped, unify_spellings
from satclf.data.sources import PixelSource
from satclf.raster import Pixels, Units, list_files
from satclf.spec import ChipSpec
from satclf.tasks import TagTask, Task
from satclf.utils import InputError, format_count, format_list, normalise_name

BATCH_BYTES = 2**24  # Of float32 values, in a pass over all the chips.
CHUNK_BYTES = 2**26  # Of a large data set that is read once.


def sample_evenly(count: int, max_count: int) -> np.ndarray:
    """Return at most `max_count` evenly spaced indices below `count`."""
    return np.linspace(0, count - 1, min(count, max(max_count, 1))).round().astype(int)


def _resolve_groups(table: pd.DataFrame) -> Any:
    """Return the table's groups, with Roboflow's augmented copies, NAME.rf.HASH.jpg, grouped by their NAME."""
    names = table["group"] if "group" in table else table["id"]
    if not any(isinstance(name, str) and ".rf." in name for name in names.tolist()):
        return table.get("group", np.nan)
    source_names = names.str.extract(r"([^/\\]+)\.rf\.[0-9a-zA-Z]+", expand=False)
    return source_names.fillna(names) if "group" in table else source_names


class ChipCollection:
    """The base of `Chips`, which documents it. Subsets share one `store`, in which `rows` are their chips."""

    def __init__(self, records: Records, store: PixelStore) -> None:
        # Plain lists: a pandas call costs as much as a small model's prediction for one chip.
        table = records.table.reset_index(drop=True)
        raw_labels: list[Any] = table["label"].tolist() if "label" in table else [None] * len(table)
        texts = [label for label in raw_labels if isinstance(label, str)]
        spellings = unify_spellings(texts) if records.tags is None else dict(zip(texts, texts, strict=True))
        names: list[Any] = [spellings.get(label, np.nan) for label in raw_labels]
        self.classes = sorted(set(spellings.values())) if records.classes is None else list(records.classes)
        index_by_name = {name: index for index, name in enumerate(self.classes)}
        self.labels: np.ndarray = np.array([index_by_name.get(name, -1) for name in names], int)
        self.labels = self.labels if records.tags is None else records.tags
        columns = {"id": table["id"], "label": pd.Series(names, dtype=object), "group": _resolve_groups(table)}
        self.table: pd.DataFrame = pd.DataFrame(columns | {name: table[name] for name in table if name not in columns})
        self.bands = list(store.spec.bands)
        self.records, self.store, self.rows = records, store, np.arange(len(table))
        self.conversion: Units | None = None  # From the store's units to a model's.
        self.conformed_to: ChipSpec | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def __repr__(self) -> str:
        classes = format_count(len(self.classes), "tag" if self.is_multilabel else "class")
        return f"<{format_count(len(self), 'chip')} of {'×'.join(map(str, self.shape))} {self.dtype}, {classes}>"

    def __getitem__(self, indices: Any) -> Self:
        """Return a subset, by index, slice, list of indices or mask. Each chip keeps its split."""
        indices = np.atleast_1d(np.arange(len(self))[indices if np.size(indices) else slice(0)])
        table = self.table.iloc[indices].reset_index(drop=True)
        return self.replace(rows=self.rows[indices], labels=self.labels[indices], table=table)

    def replace(self, **attributes: Any) -> Self:
        """Return a shallow copy with these attributes."""
        chips = copy.copy(self)
        vars(chips).update(attributes)
        return chips

    @property
    def is_multilabel(self) -> bool:
        return self.labels.ndim == 2

    @property
    def is_per_pixel(self) -> bool:
        return isinstance(self.store.source, PixelSource)

    @property
    def has_label(self) -> np.ndarray:
        """A mask of the labelled chips. One that is known to have no tag is labelled."""
        return np.asarray(self.labels.min(axis=1, initial=0) >= 0 if self.is_multilabel else self.labels >= 0)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The (height, width, bands) of a chip: a model's `input_shape`."""
        return self.store.shape[1:]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype("float32") if self.conversion else self.store.header.dtype

    @property
    def nodata(self) -> float | None:
        """The value that marks missing pixels, if all the files have the same one."""
        self.decode()
        values = np.unique(self.store.row_info["nodata"][self.rows])
        return float(values[0]) if len(values) == 1 and np.isfinite(values[0]) and not self.conversion else None

    def read(self, indices: Any = slice(None)) -> Pixels:
        """Return the values of the chips at `indices`, with their validity."""
        values, valid = self.store.read(self.rows[indices])
        return Pixels(self.conversion.apply(values) if self.conversion else values, valid)

    def pixels(self, indices: Any = slice(None)) -> np.ndarray:
        """Return an array of shape (chip_count, height, width, bands), in the files' own dtype."""
        return self.read(indices).values

    def values(self, indices: Any = slice(None)) -> np.ndarray:
        """Return `pixels` as a model takes them: float32 with NaN for missing values, if any can be missing."""
        return self.read(indices).to_array()

    def get_value_dtype(self) -> np.dtype:
        """Return a dtype that holds the `values` of all the chips, which must be decoded."""
        return np.dtype("float32" if self.store.row_info["has_mask"][self.rows].any() else self.dtype)

    def batches(self) -> Iterator[np.ndarray]:
        """Yield all the `values`, in order, in batches of at most 16 MB."""
        self.decode()
        batch_size = max(1, BATCH_BYTES // (4 * int(np.prod(self.shape))))
        return (self.values(slice(start, start + batch_size)) for start in range(0, len(self), batch_size))

    def sample(self, max_count: int | None = None, max_values: int = 2**25) -> Self:
        """Return evenly spaced chips in memory: at most `max_count`, with at most `max_values` pixel values."""
        capacity = max(16, max_values // int(np.prod(self.shape)))
        count = min(max_count or capacity, capacity)
        return (self[sample_evenly(len(self), count)] if count < len(self) else self).detach()

    def compute_digest(self) -> str:
        """Return the SHA-256 of the labels and the values, which checkpoints and studies store."""
        digest = hashlib.sha256(self.labels.astype("int64").tobytes())
        for batch in self.batches():
            digest.update(np.ascontiguousarray(batch).data)
        return digest.hexdigest()

    def list_input_paths(self) -> Iterator[str]:
        """Yield the label files and images of the source, which no output may replace."""
        yield from self.records.label_paths
        locations = dict.fromkeys(self.records.source.files)
        yield from dict.fromkeys(file.path for location in locations for file in list_files(location))

    def detach(self) -> Self:
        """Return the same chips. A few chips of a large data set then need no cache on disk."""
        if not self.store.is_large or self.store.is_decoded(self.rows):
            return self
        store, tags = self.store.detach(self.rows), self.labels if self.is_multilabel else None
        records = dataclasses.replace(self.records, table=self.table, source=store.source, tags=tags, reload=None)
        return self.replace(records=records, store=store, rows=np.arange(len(self)))

    def iter_chunks(self) -> Iterator[Self]:
        """Yield decoded chunks, in order, for a job that reads each chip once. A large set streams from its files."""
        chunk_size = max(1, CHUNK_BYTES // self.store.chip_bytes if self.store.is_large else len(self))
        error_messages: list[str] = []
        for start in range(0, max(len(self), 1), chunk_size):
            chunk = (self if chunk_size >= len(self) else self[start : start + chunk_size]).detach()
            error_messages += chunk.store.decode(chunk.rows).values()
            if not error_messages:
                yield chunk
        if error_messages:
            raise UnreadableFiles(error_messages)

    def decode(self) -> None:
        """Decode every chip now. One error lists all the files that fail."""
        if errors_by_row := self.store.decode(self.rows):
            raise UnreadableFiles(errors_by_row.values())

    def partition_readable(self) -> tuple[Self, pd.DataFrame]:
        """Return the chips that can be decoded, and the `id` and `cause` of each that cannot."""
        error_messages = pd.Series(self.rows).map(self.store.decode(self.rows))
        if error_messages.notna().all():
            raise UnreadableFiles(error_messages)
        return self[error_messages.isna()], self.table[["id"]].assign(cause=error_messages).dropna()

    def drop_split(self) -> Self:
        """Return the same chips without the split that came with the data."""
        return self.replace(table=self.table.drop(columns="split", errors="ignore"))

    def with_labels(self, labels: np.ndarray, classes: Sequence[str]) -> Self:
        """Return the same chips with other labels: indices into `classes` or rows of tags, with -1 for none."""
        records = dataclasses.replace(self.records, reload=None)  # The files' labels no longer apply.
        chips = self.replace(classes=list(classes), labels=np.asarray(labels), records=records)
        task = TagTask(tuple(classes)) if chips.is_multilabel else Task((*classes, ""))
        names = pd.Series(task.format_labels(chips.labels), dtype=object).where(chips.has_label, None)
        return chips.replace(table=self.table.assign(label=names))

    def as_tags(self) -> Self:
        """Return the same chips, with each single label as a row of tags."""
        if self.is_multilabel:
            return self
        tags = np.where(self.has_label[:, None], self.labels[:, None] == np.arange(len(self.classes)), -1)
        return self.replace(labels=tags.astype("int8"))

    def count_classes(self) -> np.ndarray:
        """Return the chip count of each class."""
        labels = self.labels[self.has_label]
        return np.asarray(
            labels.sum(axis=0) if self.is_multilabel else np.bincount(labels, minlength=len(self.classes))
        )

    def with_classes(self, classes: Sequence[str]) -> Self:
        """Return the same chips, with labels that index `classes`, matched by name."""
        index_by_name = {normalise_name(name): index for index, name in enumerate(classes)}
        indices = np.array([*(index_by_name.get(normalise_name(name), -1) for name in self.classes), -1])
        if unknown_labels := np.flatnonzero((indices[:-1] < 0) & (self.count_classes() > 0)).tolist():
            names = format_list(self.classes[label] for label in unknown_labels)
            raise InputError(f"These chips have the class {names}, but the model has only {format_list(classes, 20)}.")
        if not self.is_multilabel:
            return self.replace(classes=list(classes), labels=indices[self.labels])
        tags = np.zeros((len(self), len(classes) + 1), "int8")  # The extra column takes those of index -1.
        tags[:, indices[:-1]], tags[~self.has_label] = self.labels, -1
        return self.replace(classes=list(classes), labels=tags[:, :-1])

    def labelled(self) -> Self:
        """Return the chips that have a label. A notice counts the others."""
        if not len(self):
            raise InputError("There are no chips.")
        if not self.has_label.any():
            raise InputError("No chip has a label. Use a directory per class, or a table of files and labels.")
        report_skipped({"without a label": int((~self.has_label).sum())}, "chip", f"{len(self):,}")
        return self[self.has_label]

    def require_two_classes(self) -> None:
        if len(labels := np.flatnonzero(self.count_classes())) < 2:
            names = format_list(self.classes[label] for label in labels) or "without a tag"
            raise InputError(f"Training needs at least two classes, but every chip is {names}.")

    def require_single_label(self, caller: str) -> None:
        if self.is_multilabel:
            raise InputError(
                f"{caller} needs one label a chip, but these have several tags. satclf.train.fit takes tags."
            )
