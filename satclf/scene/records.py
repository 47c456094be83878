"""The record beside each map of a batch, by which a later run knows what the map was made from."""

import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from satclf.raster import Directory, File, ReadOptions, list_files, resolve_path
from satclf.scene.map_files import Map, get_sidecar_path
from satclf.scene.mapper import Mapper
from satclf.utils import InputError, PathLike

CAUSES = {"model": "with another model", "options": "with other options", "scene": "from other or changed files"}


def describe_options(mapper: Mapper, outputs: Mapping[str, PathLike], directory: Path) -> dict[str, Any]:
    """Return all that decides a batch's files, other than the model and the scene."""
    read_options = dict(mapper.read_options)
    options = {"model_resolution": read_options.pop("model_resolution", None)} | asdict(ReadOptions(**read_options))
    return options | {
        "cell_size": mapper.cell_size,
        "min_area": mapper.min_area,
        "mask": None if mapper.mask is None else describe_files([mapper.mask], directory),
        "colors": mapper.legend.colours,
        "outputs": {name: os.fspath(output) for name, output in outputs.items()},
    }


def describe_files(paths: Iterable[PathLike], directory: Path) -> list[Any]:
    """Return each file's path, size and modification time. Paths are relative, so a project directory can move."""
    files: list[File] = []
    for location in map(resolve_path, paths):
        files += map(location.get_file, location.names) if isinstance(location, Directory) else list_files(location)
    return [
        [os.path.relpath(file.path, directory), file.member, (status := os.stat(file.path)).st_size, status.st_mtime_ns]
        for file in files
    ]


class MapRecord:
    """`sources` has an entry for each of `CAUSES`, and `paths` has the map's files by option name."""

    def __init__(self, sources: Mapping[str, Any], paths: Mapping[str, Path]) -> None:
        self._sources = json.loads(json.dumps(sources, default=lambda value: np.asarray(value).tolist()))
        self._paths = dict(paths)

    def write(self, result: Map, temporary_paths: Mapping[str, Path]) -> None:
        digests = {name: _hash_file(path) for name, path in temporary_paths.items() if name != "record"}
        areas = result.areas.astype(object).where(result.areas.notna(), None).reset_index().to_dict("list")
        document = self._sources | {"sha256": digests, "areas": areas, "review": result.review}
        temporary_paths["record"].write_text(json.dumps(document), encoding="utf-8")

    def read_finished_map(self) -> Map | None:
        """Return the map if it is finished, or None if it can be written without replacing any file but its own."""
        map_path = self._paths["out"]
        files = self._paths | {"names": get_sidecar_path(map_path, ".aux.xml")}
        existing_files = {name: path for name, path in files.items() if os.path.lexists(path)}
        if (overviews := get_sidecar_path(map_path, ".ovr")).exists() and len(existing_files) < len(files):
            existing_files["overviews"] = overviews
        if not existing_files:
            return None
        remedy = "Choose another directory, or replace it with overwrite=True (--overwrite)."
        try:
            document = json.loads(self._paths["record"].read_text("utf-8"))
            digests, areas = document["sha256"], pd.DataFrame(document["areas"]).set_index("class")
        except (OSError, ValueError, KeyError, TypeError) as error:
            path = next(iter(existing_files.values()))
            raise InputError(f"{path} already exists, with no record of how it was made. {remedy}") from error
        for key, cause in CAUSES.items():
            if json.dumps(document.get(key)) != json.dumps(self._sources[key]):  # As text, NaN equals itself.
                raise InputError(f"{map_path} was made {cause}. {remedy}")
        is_finished = existing_files.keys() == files.keys()
        # A GIS adds statistics to the sidecar of a finished map, which is no reason to refuse it.
        for name in ["out"] if is_finished else existing_files.keys() - {"record"}:
            if _hash_file(existing_files[name]) != digests.get(name):
                raise InputError(f"{existing_files[name]} has changed since it was written. {remedy}")
        return Map(self._paths, areas.astype({"km2": float}), document["review"]) if is_finished else None


def _hash_file(path: Path) -> str:
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()
