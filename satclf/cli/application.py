"""The application that the command modules add to."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

import satclf
from satclf.utils import PathLike, check_output

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"satclf {satclf.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, Option("--version", help="Show the version and exit.", callback=_print_version)] = False,
) -> None:
    """Classify satellite image crops."""


def check_optional_output(output: Path | None, suffixes: Any, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    if output:
        check_output(output, suffixes, inputs, overwrite)
