"""Output files: validation before the work, atomic writes, and CSV cells that are never formulas."""

import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from os.path import expanduser
from pathlib import Path
from typing import TYPE_CHECKING

import filelock

from satclf.utils.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

type PathLike = str | os.PathLike[str]

TEMPORARY_PREFIX = ".unfinished-"
LOCK_NAME, JOURNAL_NAME = ".lock", ".journal"
_FORMULA = re.compile(r"^(?='*\s*[=+\-@]|[\t\r])")
_ESCAPED_FORMULA = re.compile(r"^'(?='*\s*[=+\-@]|[\t\r])")


def require_path(path: PathLike) -> str:
    """Return `path` with `~` expanded, or raise `FileNotFoundError`."""
    if not os.path.exists(expanded_path := expanduser(path)):
        raise FileNotFoundError(f"{expanded_path} does not exist.")
    return expanded_path


def check_output(
    output: PathLike, suffixes: Sequence[str] = (), inputs: Iterable[PathLike] = (), overwrite: bool = True
) -> Path:
    """Return the expanded path of a writable output file that has one of `suffixes` and is none of `inputs`."""
    path = Path(output).expanduser()
    if suffixes and path.suffix.lower() not in suffixes:
        raise InputError(f"The output must end in {' or '.join(suffixes)}, but is {output}.")
    if path.is_dir():
        raise InputError(f"The output {output} is a directory. Give a file name.")
    if path.exists() and any(map(path.samefile, filter(os.path.exists, map(expanduser, inputs)))):
        raise InputError(f"Writing {output} would overwrite an input. Choose another name.")
    if not overwrite and os.path.lexists(path):
        raise InputError(f"{output} already exists. Choose another name, or pass --overwrite to replace it.")
    try:  # os.access would miss a read-only mount.
        tempfile.TemporaryFile(dir=next(filter(os.path.lexists, path.parents))).close()
    except OSError as error:
        raise InputError(f"{output} cannot be written ({error.strerror}).") from error
    return path


def check_distinct_outputs(*outputs: PathLike | None) -> None:
    paths = [os.path.realpath(expanduser(output)) for output in outputs if output]
    if repeated_paths := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"One output would overwrite another: {repeated_paths[0]} is given twice.")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path with the same name, which replaces `path` only if the block succeeds."""
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_directory = Path(tempfile.mkdtemp(prefix=TEMPORARY_PREFIX, dir=target.parent))
    try:
        with filelock.FileLock(temporary_directory / LOCK_NAME):  # It tells a live writer from a killed one.
            yield (temporary_path := temporary_directory / target.name)
            _move_into_place(temporary_path, target)
    finally:
        shutil.rmtree(temporary_directory, ignore_errors=True)


def _move_into_place(temporary_path: Path, target: Path) -> None:
    is_directory = temporary_path.is_dir()
    files = list(filter(Path.is_file, temporary_path.rglob("*"))) if is_directory else [temporary_path]
    for file in files:
        with open(file, "rb+") as stream:
            os.fsync(stream.fileno())
    # An existing directory is merged file by file, so that it keeps its other files.
    for source in files if target.is_dir() and is_directory else [temporary_path]:
        destination = target.parent / source.relative_to(temporary_path.parent)
        destination.parent.mkdir(exist_ok=True)
        os.replace(source, destination)


@contextmanager
def write_files_atomically(paths: Mapping[str, Path]) -> Iterator[dict[str, Path]]:
    """`write_atomically` for a set of files, of which the first is renamed last.

    If the process is killed between the renames, `remove_abandoned_outputs` deletes the files that were renamed.
    """
    with ExitStack() as stack:
        temporary_paths = {name: stack.enter_context(write_atomically(path)) for name, path in paths.items()}
        yield temporary_paths
        journal = {os.path.abspath(paths[name]): _identify_file(path) for name, path in temporary_paths.items()}
        next(iter(temporary_paths.values())).with_name(JOURNAL_NAME).write_text(json.dumps(journal))


def remove_abandoned_outputs(directory: Path) -> None:
    """Delete what killed processes were writing in `directory`. Live writers are not affected."""
    for temporary_directory in directory.glob(f"{TEMPORARY_PREFIX}*/"):
        # The directory may be locked, or belong to another user.
        with suppress(OSError), filelock.FileLock(temporary_directory / LOCK_NAME, blocking=False):
            with suppress(FileNotFoundError, ValueError):  # Without a complete journal, nothing was renamed.
                first_path, *_ = journal = json.loads((temporary_directory / JOURNAL_NAME).read_text())
                for path in journal if (temporary_directory / os.path.basename(first_path)).exists() else ():
                    if os.path.exists(path) and _identify_file(path) == journal[path]:
                        os.unlink(path)
            shutil.rmtree(temporary_directory)


def _identify_file(path: PathLike) -> list[int]:
    """Return a value that a rename keeps, and that an edit or a replacement changes."""
    status = os.stat(path)
    return [status.st_ino, status.st_size, status.st_mtime_ns]


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Exclude other runs from `directory`. The operating system releases the lock however the process ends."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(directory / LOCK_NAME).acquire(blocking=False)
    except filelock.Timeout as error:
        raise InputError(f"Another run is using {directory}. Stop it, or choose another directory.") from error
    with lock:
        yield


def write_text(path: PathLike, text: str) -> None:
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def format_csv(table: pd.DataFrame) -> str:
    """Return CSV text. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        return _FORMULA.sub("'", cell, count=1) if isinstance(cell, str) else cell

    escaped = table.apply(lambda column: column if column.dtype.kind in "biuf" else column.map(escape_formula))
    return str(escaped.rename(columns=escape_formula).to_csv(index=False, lineterminator="\n"))


def unescape_formula(cell: str) -> str:
    """Invert the escaping of `format_csv`."""
    return _ESCAPED_FORMULA.sub("", cell)
