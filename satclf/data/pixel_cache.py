"""Decoded pixels on disk, for data sets that are too large for memory. They outlast the process."""

import hashlib
import os
import secrets
import shutil
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from satclf.data.sources import ChipSource
from satclf.raster import File, list_files
from satclf.utils import InputError, write_atomically
from satclf.utils.cache import (
    LOCK_FILE,
    MIN_IDLE_SECONDS,
    create_cache_directory,
    list_unused_entries,
    open_cache_entry,
)

FORMAT_VERSION = 4  # Raise it too whenever some file decodes differently.
KEY_BYTES = 16
KEYS_FILE = "keys.npy"
MIN_SHARED_FRACTION = 0.5  # Of an entry's chips, for a data set to extend it. It bounds the space of removed chips.
READ_ERRORS = OSError, ValueError, EOFError, zipfile.BadZipFile


def get_memory_limit() -> int:
    """Return the bytes of decoded pixels that a data set may keep in memory."""
    megabytes = os.environ.get("SATCLF_MEMORY_MB", "1024")
    if not megabytes.isdecimal():
        raise InputError(f"SATCLF_MEMORY_MB must be a whole number, but is {megabytes!r}.")
    return int(megabytes) * 2**20


class PixelCache:
    """Memory-mapped arrays with a slot per chip, and an index of the slots that are up to date.

    Slots are only appended, so data sets that differ by a few files share an entry, even in concurrent processes.

    Attributes:
        slots: The index in the arrays of each row of the source.
    """

    def __init__(self, source: ChipSource, settings: object) -> None:
        keys, self._stamps = _describe_rows(source)
        prefix, root = _compute_key(repr(settings).encode()).hex(), create_cache_directory("pixels", FORMAT_VERSION)
        self._lock = filelock.FileLock(root / LOCK_FILE)
        with self._lock:
            name, stored_keys = _find_entry(root, prefix, keys) or (prefix + secrets.token_hex(KEY_BYTES), keys[:0])
            self._directory = open_cache_entry("pixels", FORMAT_VERSION, name)
            slots_by_key = {key: slot for slot, key in enumerate(stored_keys.tolist())}
            self.slots = np.array([slots_by_key.setdefault(key, len(slots_by_key)) for key in keys.tolist()])
            self._slot_count = len(slots_by_key)
            if self._slot_count > len(stored_keys):
                with write_atomically(self._directory / KEYS_FILE) as temporary_path:
                    np.save(temporary_path, np.array(list(slots_by_key), keys.dtype))
        self._index_path = self._directory / "index.npz"
        self._arrays: list[np.memmap] = []

    def open_array(self, name: str, dtype: Any, slot_shape: tuple[int, ...]) -> np.ndarray:
        path, shape = self._directory / name, (self._slot_count, *slot_shape)
        with self._lock, open(path, "ab") as stream:
            if stream.tell() < (byte_count := int(np.prod(shape)) * np.dtype(dtype).itemsize):
                stream.truncate(byte_count)
        self._arrays.append(np.memmap(path, dtype, "r+", shape=shape))
        return self._arrays[-1]

    def read_index(self, rows: np.ndarray) -> None:
        """Fill in `rows` from the index, where the files have not changed since `write_index`."""
        stamps, slot_rows = self._load_index(rows.dtype)
        is_current = (stamps[self.slots] == self._stamps).all(axis=1)
        rows[is_current] = slot_rows[self.slots[is_current]]

    def write_index(self, rows: np.ndarray) -> None:
        """Add the decoded `rows` to the index."""
        for array in self._arrays:
            array.flush()  # The index must never list a row that is not on the disk.
        if (self._directory / "pixels").exists():  # The cache may have been cleared meanwhile.
            with self._lock, write_atomically(self._index_path) as temporary_path:
                (stamps, slot_rows), is_decoded = self._load_index(rows.dtype), rows["is_decoded"]
                slots = self.slots[is_decoded]
                stamps[slots], slot_rows[slots] = self._stamps[is_decoded], rows[is_decoded]
                np.savez(temporary_path, allow_pickle=False, stamps=stamps, rows=slot_rows)

    def _load_index(self, row_dtype: np.dtype) -> list[np.ndarray]:
        """Return the file stamps and the row of every slot. They are zero for a slot that was never indexed."""
        arrays = [self._stamps[:0], np.zeros(0, row_dtype)]
        with suppress(*READ_ERRORS), np.load(self._index_path) as index:
            arrays = [index["stamps"], index["rows"]]
        missing_count = max(0, self._slot_count - len(arrays[0]))
        return [np.concatenate([array, np.zeros((missing_count, *array.shape[1:]), array.dtype)]) for array in arrays]

    def reserve(self, byte_count: int) -> None:
        """Check the free space, since a full disk under a memory map kills the process without a message."""
        allocated_bytes = 512 * getattr((self._directory / "pixels").stat(), "st_blocks", 0)
        required_bytes = min(byte_count, self._arrays[0].nbytes - allocated_bytes) * 9 / 8  # With the masks.
        unused_entries = list_unused_entries(self._directory, MIN_IDLE_SECONDS)
        while required_bytes > (free_bytes := shutil.disk_usage(self._directory).free) and unused_entries:
            shutil.rmtree(unused_entries.pop(0), ignore_errors=True)
        if required_bytes > free_bytes:
            raise InputError(
                f"The decoded chips need {required_bytes / 1e9:.1f} GB in {self._directory.parent}, which has "
                f"{free_bytes / 1e9:.1f} GB free. Free some space, or set SATCLF_CACHE to another disk."
            )


def _compute_key(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=KEY_BYTES).digest()


def _describe_rows(source: ChipSource) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's key, which identifies its location and box, and the size and timestamps of its files."""
    location_indices = {location: index for index, location in enumerate(dict.fromkeys(source.files))}
    location_keys, stamps = [], np.zeros((len(location_indices), 3), "uint64")
    for location, index in location_indices.items():
        parts = [b"" if isinstance(location, File) else repr(location).encode()]
        for file in list_files(location):
            parts += [os.fsencode(f"{os.path.abspath(file.path)}\0{file.member}"), file.content or b""]
            with suppress(OSError):  # The content is in memory, or decoding will report the error.
                # The change time reveals a new file even where a copying tool restores its size and mtime.
                status = os.stat(file.path)
                stamps[index] += np.array([status.st_size, status.st_mtime_ns, status.st_ctime_ns]).astype("uint64")
        location_keys.append(_compute_key(b"\0".join(parts)))
    row_indices, boxes = [location_indices[location] for location in source.files], source.boxes.astype("float64")
    keys = [_compute_key(location_keys[index] + box.tobytes()) for index, box in zip(row_indices, boxes, strict=True)]
    return np.array(keys, f"S{KEY_BYTES}"), stamps[row_indices]


def _find_entry(root: Path, prefix: str, keys: np.ndarray) -> tuple[str, np.ndarray] | None:
    """Return the name and keys of the entry that has the most of `keys`, among those whose name has `prefix`."""
    best_entry, best_count = None, 0
    for path in sorted(root.glob(f"{prefix}*/{KEYS_FILE}")):
        with suppress(*READ_ERRORS):
            shared_count = int(np.isin(stored_keys := np.load(path), keys).sum())
            if shared_count > best_count and shared_count >= MIN_SHARED_FRACTION * len(stored_keys):
                best_entry, best_count = (path.parent.name, stored_keys), shared_count
    return best_entry
