"""satclf's exceptions and warnings."""

import importlib
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType


class InputError(ValueError):
    """An input cannot be used. The message names the cause and the remedy."""


class TrainingFailed(RuntimeError):
    """The loss is not finite, a worker was lost, or the model collapsed to one class."""


class Notice(UserWarning):
    """satclf made a choice or skipped some input."""


def emit_notice(message: str) -> None:
    warnings.warn(message, Notice, stacklevel=2)


def check_format(source: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise InputError(f"{source} has format {version}, but this satclf reads up to {max_version}. Upgrade satclf.")


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or raise an error that names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"{module} is missing. Install satclf's '{extra}' extra: pip install '.[{extra}]'") from error


@contextmanager
def suppress_library_logs() -> Iterator[None]:
    """Hide log messages below the error level."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(previous_level)
