"""The table of a labelling round: where each chip is, and an empty label."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from satclf.data import Chips
from satclf.data.readers.window_tables import FILE_SEPARATOR, WINDOW_HEADERS
from satclf.data.sources import WindowSource
from satclf.data.windows import list_locations, list_windows
from satclf.raster import File, Location
from satclf.raster.locations import BandStack
from satclf.raster.writer import write_chip
from satclf.utils import PathLike, check_output

SPLIT_COLUMNS = ("group", "longitude", "latitude")  # A later split of the labelled chips needs these.


def check_round_outputs(out: PathLike, inputs: Iterable[PathLike], overwrite: bool) -> Path:
    """Validate the table, its page and its directory of chips, and return the table's path."""
    path = check_output(out, [".csv"], inputs := list(inputs), overwrite)
    for side_path in (*_get_chip_directory(path).glob("*"), path.with_suffix(".html")):
        check_output(side_path, (), inputs, overwrite)
    return path


def create_round_table(chips: Chips, path: Path) -> pd.DataFrame:
    """Return the table to write to `path`. Chips that are not files or tiles are written to a directory beside it."""
    parent, locations = path.resolve().parent, list_locations(chips)
    metadata = chips.table.filter(["id", *SPLIT_COLUMNS]).dropna(axis=1, how="all")
    if isinstance(chips.store.source, WindowSource) and (boxes := list_windows(chips)).any(axis=1).all():
        scene_paths = map(_list_scene_paths, locations)
        references = [FILE_SEPARATOR.join(_format_path(each, parent) for each in paths) for paths in scene_paths]
        windows = pd.DataFrame(np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]]), columns=WINDOW_HEADERS)
        coordinates = chips.replace(table=chips.table[["id"]]).coordinates().round(6)
        metadata = metadata.filter(["group"]).assign(longitude=coordinates[:, 0], latitude=coordinates[:, 1])
        return pd.DataFrame({"file": references, "label": None, **windows, **metadata.dropna(axis=1, how="all")})
    paths = [file.path for file in locations if isinstance(file, File) and not file.member and not file.content]
    if chips.store.source.boxes.size or len(paths) < len(chips):
        chip_directory, paths = _get_chip_directory(parent / path.name), []
        for index in range(len(chips)):
            stem, pixels = chip_directory / str(index + 1), chips.read([index]).apply(lambda array: array[0])
            paths.append(write_chip(stem, pixels, chips.bands, chips.nodata, chips.store.units))
    return pd.DataFrame({"file": [_format_path(file, parent) for file in paths], "label": None, **metadata})


def _list_scene_paths(location: Location) -> list[str]:
    """Return the paths from which `resolve_scene` builds `location`: its file or directory, or else all its files."""
    if isinstance(location, File) or os.path.exists(location.name):
        return [str(location)]
    members = location.layers if isinstance(location, BandStack) else [tile for tile, _ in location.tiles]
    return [path for member in members for path in _list_scene_paths(member)]


def _get_chip_directory(table_path: Path) -> Path:
    return table_path.with_name(f"{table_path.stem}-chips")


def _format_path(path: str, parent: Path) -> str:
    return Path(os.path.relpath(path, parent) if Path(path).drive == parent.drive else path).as_posix()
