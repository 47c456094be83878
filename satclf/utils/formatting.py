"""Text for messages and comparisons, and the progress bar."""

import unicodedata
from collections.abc import Iterable

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn


def format_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` items.

    >>> format_list("abcd", max_count=2)
    'a, b and 2 more'
    """
    names = [str(item) for item in items]
    omitted_count = len(names) - max_count
    return ", ".join(names[:max_count]) + (f" and {omitted_count:,} more" if omitted_count > 0 else "")


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun.

    >>> format_count(1, "chip"), format_count(1200, "box")
    ('1 chip', '1,200 boxes')
    """
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith(('s', 'x')) else 's'}"


def normalise_name(name: str) -> str:
    """Remove the case and spacing of a class or group name."""
    return "".join(unicodedata.normalize("NFKC", name).casefold().split())


def create_progress_bar(enabled: bool = True) -> Progress:
    """Return a progress bar on standard error."""
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn()
    remaining_time = TimeRemainingColumn(elapsed_when_finished=True)
    return Progress(*columns, remaining_time, console=Console(stderr=True), refresh_per_second=2, disable=not enabled)
