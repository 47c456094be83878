"""A run's output directory: its lock, its checkpoint, and the model that marks it as finished."""

import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

import keras
import pandas as pd

from satclf.data import Chips
from satclf.inference.serialization import MODEL_FILE, UNFINISHED_MODEL_FILE, save
from satclf.utils import InputError, PathLike, check_output, emit_notice, format_csv, write_atomically, write_text
from satclf.utils.file_io import TEMPORARY_PREFIX, lock_directory

CHECKPOINT_FILE, HISTORY_FILE = "checkpoint.npz", "history.csv"
CLAIMS_FILE = ".unfinished"  # Lists the files that an unfinished run has written, and may write again.
FIT_FILES = (MODEL_FILE, UNFINISHED_MODEL_FILE, HISTORY_FILE)
REPORT_FILES = ("metrics.json", "report.html", "MODEL_CARD.md")
SPLIT_FILES = ("split-train.txt", "split-val.txt", "split-test.txt")
RUN_FILES = (*FIT_FILES, *REPORT_FILES, *SPLIT_FILES)
CHECKPOINT_INTERVAL_SECONDS = 60
MAX_SAVING_FRACTION = 0.03  # Of the run time, so short epochs do not each get a checkpoint.


class RunDirectory:
    """Without a path, as on any worker but the chief, it writes nothing."""

    def __init__(self, path: PathLike | None, overwrite: bool = False) -> None:
        self.path, self.overwrite = None if path is None else Path(path).expanduser(), overwrite
        self.unfinished_model: keras.Model | None = None  # Saved if the run ends without `finish_run`.
        self._last_save_time, self._save_seconds = time.monotonic(), 0.0

    def has_file(self, name: str) -> bool:
        return bool(self.path and (self.path / name).exists())

    def check_outputs(self, names: Iterable[str], chips: Chips | None = None, replace_files: bool = True) -> None:
        """Validate the named outputs. Only `overwrite` replaces a finished model, and nothing replaces an input."""
        claimed_names = self._read_claims()
        if self.has_file(MODEL_FILE) and not self.overwrite and MODEL_FILE not in claimed_names:
            raise InputError(
                f"{self.path} already holds a trained model. To replace it, pass overwrite=True (--overwrite)."
            )
        for path in [self.path / name for name in names] if self.path else ():
            inputs = chips.list_input_paths() if isinstance(chips, Chips) else ()
            check_output(path, (), inputs, replace_files or self.overwrite or path.name in claimed_names)

    def claim_files(self, *names: str) -> None:
        """Record that this run writes these files, so that it may replace them when it resumes."""
        if self.path:
            write_text(self.path / CLAIMS_FILE, "\n".join({*names, *self._read_claims()}))

    @contextmanager
    def acquire_lock(self, names: Sequence[str] = FIT_FILES, chips: Chips | None = None) -> Iterator[Self]:
        self.check_outputs(names, chips)
        with lock_directory(self.path) if self.path else nullcontext():
            self.check_outputs(())  # Another run may have finished meanwhile.
            for temporary_directory in self.path.glob(f"{TEMPORARY_PREFIX}*") if self.path else ():
                shutil.rmtree(temporary_directory, ignore_errors=True)
            try:
                yield self
            except BaseException:
                if self.path and self.unfinished_model:
                    self.claim_files(UNFINISHED_MODEL_FILE)
                    save(self.unfinished_model, path := self.path / UNFINISHED_MODEL_FILE)
                    emit_notice(f"The best model so far is {path}. Repeat the call, without overwrite, to resume.")
                raise

    def read_checkpoint(self) -> bytes:
        """Return the checkpoint to resume from, or no bytes."""
        is_resumable = self.has_file(CHECKPOINT_FILE) and not self.overwrite
        return (self.path / CHECKPOINT_FILE).read_bytes() if self.path and is_resumable else b""

    def start_run(self) -> None:
        """Under `overwrite`, delete the earlier checkpoint. An earlier model stays until the new one replaces it."""
        if self.path and self.overwrite:
            (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
            self.claim_files(*filter(self.has_file, RUN_FILES))

    def save_checkpoint_if_due(self, serialise_state: Callable[[], bytes], is_epoch_end: bool) -> None:
        start_time = time.monotonic()
        interval = max(self._save_seconds / MAX_SAVING_FRACTION, 0 if is_epoch_end else CHECKPOINT_INTERVAL_SECONDS)
        if self.path and start_time - self._last_save_time >= interval:
            with write_atomically(self.path / CHECKPOINT_FILE) as temporary_path:
                temporary_path.write_bytes(serialise_state())
            self._last_save_time = time.monotonic()
            self._save_seconds = self._last_save_time - start_time

    def finish_run(self, model: keras.Model, history: pd.DataFrame) -> None:
        if self.path:
            self.claim_files(HISTORY_FILE)
            write_text(self.path / HISTORY_FILE, format_csv(history.reset_index()))
            save(model, self.path / MODEL_FILE)
            for name in (CLAIMS_FILE, CHECKPOINT_FILE, UNFINISHED_MODEL_FILE):
                (self.path / name).unlink(missing_ok=True)

    def _read_claims(self) -> list[str]:
        if self.path and self.has_file(CLAIMS_FILE):
            return (self.path / CLAIMS_FILE).read_text("utf-8").split()
        return [UNFINISHED_MODEL_FILE, *SPLIT_FILES] if self.has_file(CHECKPOINT_FILE) else []
