"""The on-disk cache of data that satclf can recompute."""

import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

import platformdirs

MAX_IDLE_SECONDS = 30 * 24 * 3600  # An entry expires this long after its last use.
MIN_IDLE_SECONDS = 3600  # An entry that was opened more recently may be in use, and is never evicted.
LOCK_FILE = "lock"


def create_cache_directory(kind: str, version: int) -> Path:
    """Return the directory of one format's entries. Versions are separate, so no release reads another's entries."""
    root = Path(os.environ.get("SATCLF_CACHE") or platformdirs.user_cache_dir("satclf")).expanduser()
    (directory := root / f"{kind}-{version}").mkdir(parents=True, exist_ok=True)
    return directory


def open_cache_entry(kind: str, version: int, digest: str) -> Path:
    """Return the entry's directory. Evict the expired entries of this `kind`, and those of its older formats."""
    entry = create_cache_directory(kind, version) / digest
    entry.mkdir(mode=0o700, exist_ok=True)
    os.utime(entry)
    for expired_entry in list_unused_entries(entry, MAX_IDLE_SECONDS):
        shutil.rmtree(expired_entry, ignore_errors=True)
    for older_version in range(1, version):
        _evict_format(entry.parent.with_name(f"{kind}-{older_version}"))
    return entry


def list_unused_entries(entry: Path, idle_seconds: float) -> list[Path]:
    """Return the siblings of `entry` that were last opened over `idle_seconds` ago, least recently used first."""
    return [path for path in _list_idle_entries(entry.parent, idle_seconds) if path != entry]


def _list_idle_entries(directory: Path, idle_seconds: float) -> list[Path]:
    ages = {}
    for path in directory.glob("*"):
        if re.fullmatch("[0-9a-f]{16,}", path.name):  # SATCLF_CACHE may name a directory with the user's own files.
            with suppress(OSError):  # Another process may be deleting it.
                ages[path] = time.time() - path.stat().st_mtime
    return sorted((path for path in ages if ages[path] > idle_seconds), key=lambda path: -ages[path])


def _evict_format(directory: Path) -> None:
    """Delete the idle entries, and `directory` itself if nothing else is in it."""
    for entry in _list_idle_entries(directory, MIN_IDLE_SECONDS):
        shutil.rmtree(entry, ignore_errors=True)
    with suppress(OSError):
        if set(os.listdir(directory)) <= {LOCK_FILE}:
            shutil.rmtree(directory)
