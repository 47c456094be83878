"""Ctrl-C and SIGTERM in the `satclf` process.

Python's own handler raises one `KeyboardInterrupt`, wherever the program is. A destructor or a bare `except` can
discard it, and an extension module that is being imported can turn it into an `ImportError` or abort.
"""

import _thread
import os
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

INTERRUPTED_STATUS = 130
RETRY_SECONDS = 0.25
MIN_FORCE_SECONDS = 1  # Programs such as `timeout` deliver one Ctrl-C twice: to the process, and to its group.


class InterruptHandler:
    """Stops a function by `KeyboardInterrupt`, so that it cleans up. A later Ctrl-C exits without waiting for that."""

    def __init__(self) -> None:
        self._first_signal_time: float | None = None
        self._is_finished = False

    def run_function(self, function: Callable[[], int]) -> int:
        """Install the handler for the rest of the process, and return the exit status of `function`."""
        try:
            try:
                sys.unraisablehook = self._report_unraisable
                signal.signal(signal.SIGTERM, self._handle_signal)
                if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:  # A shell's background job ignores Ctrl-C.
                    signal.signal(signal.SIGINT, self._handle_signal)
                status = function()
            finally:
                self._is_finished = True
        except BaseException:  # A library may have wrapped the KeyboardInterrupt in any exception.
            if self._first_signal_time is None:
                raise
        return status if self._first_signal_time is None else INTERRUPTED_STATUS

    def _handle_signal(self, number: int, frame: FrameType | None) -> None:
        if self._first_signal_time is None:
            if self._is_finished:
                os._exit(INTERRUPTED_STATUS)
            self._first_signal_time = time.monotonic()
            _thread.start_new_thread(self._repeat_signal, ())  # Unlike `threading`, it takes no lock.
        elif number == signal.SIGINT and time.monotonic() - self._first_signal_time > MIN_FORCE_SECONDS:
            os._exit(INTERRUPTED_STATUS)
        if self._is_finished or _is_cleaning_up(sys.exception()):
            return
        if (importers := _list_importers(frame)) is None:
            raise KeyboardInterrupt
        # An import by the library finishes first. One by the command line precedes any work that needs cleaning up.
        if not any(name.startswith("satclf.") and not name.startswith("satclf.cli") for name in importers):
            os._exit(INTERRUPTED_STATUS)

    def _repeat_signal(self) -> None:
        """Retry an interrupt that was deferred or discarded."""
        time.sleep(RETRY_SECONDS)
        while not self._is_finished:
            _thread.interrupt_main(signal.SIGTERM)
            time.sleep(RETRY_SECONDS)

    def _report_unraisable(self, details: Any) -> None:
        if self._first_signal_time is None:
            sys.__unraisablehook__(details)


def _is_cleaning_up(error: BaseException | None) -> bool:
    """Return whether `error`, the exception that is being handled, comes from an interrupt."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt | GeneratorExit) or _is_cleaning_up(error.__context__)
    )


def _list_importers(frame: FrameType | None) -> list[str] | None:
    """Return the module name of each caller of the outermost import in progress, or None if there is no import."""
    names: list[str] | None = None
    while frame:
        if frame.f_code.co_filename.startswith("<frozen importlib"):
            names = []
        elif names is not None:
            names.append(frame.f_globals.get("__name__", ""))
        frame = frame.f_back
    return names
