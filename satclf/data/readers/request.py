"""The arguments of `load`, as the readers take them."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from satclf.data.readers.tables import ColumnNames
from satclf.raster import Directory, File, ReadOptions, Size, resolve_path


@dataclass(frozen=True)
class LoadRequest:
    """`satclf.data.load` documents the fields."""

    source: Any
    images: Any
    size: Size | None
    options: ReadOptions
    columns: ColumnNames
    labelled: bool
    skip_bad: bool
    encoding: str
    sheet: str | None
    crs: str | None
    layer: str | None
    multilabel: bool | None = None
    per_pixel: bool = False

    @cached_property
    def location(self) -> File | Directory | None:
        """The resolved `source`, or None if it is not a path. Readers share it, so a directory is listed once."""
        is_path = isinstance(self.source, str | os.PathLike) and not str(self.source).startswith("tfds:")
        return resolve_path(self.source) if is_path else None

    @cached_property
    def images_location(self) -> File | Directory | None:
        """The resolved `images`, or None if it is not one path."""
        return resolve_path(self.images) if isinstance(self.images, str | os.PathLike) else None
