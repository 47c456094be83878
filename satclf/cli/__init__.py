"""The command line: arguments in, a call to the library, results out."""

import functools
import os
import signal
import sys
import warnings

import typer

from satclf.cli import assessment_commands, commands, labelling_commands, map_commands, search_commands
from satclf.cli.application import app
from satclf.utils import InputError, Notice, TrainingFailed


def run_process() -> int:
    """The entry point of the `satclf` command. It alone changes process-wide settings."""
    os.environ["KERAS_BACKEND"] = "jax" if os.environ.get("KERAS_BACKEND") == "jax" else "tensorflow"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A scheduler's stop request is handled as Ctrl-C is.
    return main()


def main(arguments: list[str] | None = None) -> int:
    """Run a command, and return its exit status. Invalid input gets a message, not a traceback."""
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("always", Notice)
        print_once = functools.cache(functools.partial(print, file=sys.stderr))  # Each split may repeat a notice.
        warnings.showwarning = lambda message, *_, **__: print_once(f"Note: {message}")
        try:
            return int(app(arguments, prog_name="satclf", standalone_mode=False) or 0)
        except typer.TyperException as error:
            message, status = error.format_message(), 2
        except (InputError, TrainingFailed, OSError) as error:
            message, status = str(error), 1
    if message:
        print(f"Error: {message}", file=sys.stderr)
    return status
