"""`classify_many`: a map for each of many scenes, resumably."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from satclf.inference import Model
from satclf.raster.data_arrays import is_xarray
from satclf.scene.cluster import ClusterError
from satclf.scene.colours import Colours
from satclf.scene.legend import Legend
from satclf.scene.map_files import MAP_SUFFIXES, OUTPUT_SUFFIXES, Map, format_areas, tabulate_areas, write_map
from satclf.scene.mapper import Advance, Mapper
from satclf.scene.reader import SceneFiles
from satclf.scene.records import MapRecord, describe_files, describe_options
from satclf.utils import InputError, PathLike, check_output, create_progress_bar, format_count, format_csv, write_text
from satclf.utils.file_io import remove_abandoned_outputs

if TYPE_CHECKING:
    import distributed

TABLE_NAME, TABLE_HEADER = "areas.csv", b"scene,class,"
FILE_OPTIONS = ("preview", "polygons", "geojson", "review", "probabilities")


@dataclass(repr=False)
class MapBatch:
    """What `classify_many` did. A scene's name is the stem of its map.

    Attributes:
        maps: The `Map` of each scene that has one, by name.
        skipped: The names of those that an earlier run finished.
        errors: The message of each scene that failed, by name.
    """

    directory: Path
    maps: dict[str, Map] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def areas(self) -> pd.DataFrame:
        """Every map's `areas`, indexed by scene and class."""
        if not self.maps:
            return pd.DataFrame(columns=["scene", "class", "cells", "share", "km2"]).set_index(["scene", "class"])
        return pd.concat({name: each.areas for name, each in self.maps.items()}, names=["scene"])

    def __repr__(self) -> str:
        summary = (
            f"Mapped {format_count(len(self.maps) - len(self.skipped), 'scene')}, "
            f"skipped {len(self.skipped):,} finished, and {len(self.errors):,} failed."
        )
        if not self.maps:
            return summary
        totals = self.areas[["cells", "km2"]].groupby("class", sort=False).sum(skipna=False)
        return f"{format_areas(totals)}\n\n{summary} The areas by scene are in {self.directory / TABLE_NAME}"


def classify_many(
    model: Model | PathLike,
    scenes: Iterable[PathLike] | Mapping[str, SceneFiles],
    output_directory: PathLike,
    *,
    stride: int | None = None,
    mask: PathLike | None = None,
    min_area: float | None = None,
    colors: Colours | None = None,
    client: distributed.Client | None = None,
    overwrite: bool = False,
    verbose: bool = True,
    **options: Any,
) -> MapBatch:
    """Write `NAME.tif` for each scene, and `areas.csv` for all. A scene that fails is listed in the result's `errors`.

    Args:
        model: A satclf model, or what `satclf.load` takes.
        scenes: A file or directory for each scene. Or a mapping from names to scenes, which may be lists of files.
        output_directory: A map that is finished there, from the same model, options and files, is skipped.
        overwrite: Map every scene again. Without it, a scene fails if its map was made in any other way.
        options: These and the other arguments are `classify`'s. `preview="preview.png"` writes `NAME.preview.png`,
            and so on for each output.

    >>> classify_many("eurosat", [scene_path], tmp_path / "maps", verbose=False).maps["scene"].paths["out"].name
    'scene.tif'
    """
    directory, scenes_by_name = Path(output_directory).expanduser(), name_scenes(scenes)
    outputs = {name: output for name in FILE_OPTIONS if (output := options.pop(name, None)) is not None}
    paths_by_name = {name: _get_paths(directory, name, outputs) for name in scenes_by_name}
    inputs = [path for files in scenes_by_name.values() for path in files] + ([] if mask is None else [mask])
    _check_outputs(paths_by_name, directory / TABLE_NAME, inputs, overwrite)
    remove_abandoned_outputs(directory)
    mapper, batch = Mapper(model, client, stride, mask, min_area, colors, options), MapBatch(directory)
    sources = {"model": mapper.model.digest, "options": describe_options(mapper, outputs, directory)}

    def map_scene(name: str, advance: Advance) -> Map:
        files, paths = scenes_by_name[name], paths_by_name[name]
        record = MapRecord(sources | {"scene": describe_files(files, directory)}, paths)
        if not overwrite and (finished_map := record.read_finished_map()):
            batch.skipped.append(name)
            return finished_map
        with mapper.open_run(files) as run:
            return write_map(run, {key: paths[key] for key in ("out", *outputs, "record")}, advance, record.write)

    with create_progress_bar(verbose) as bar:
        task_id = bar.add_task(f"Mapping {format_count(len(scenes_by_name), 'scene')}", total=len(scenes_by_name))
        for index, name in enumerate(scenes_by_name):
            try:
                batch.maps[name] = map_scene(name, partial(bar.advance, task_id))
            except ClusterError:
                raise
            except (InputError, OSError) as error:
                batch.errors[name] = str(error)
            bar.update(task_id, completed=index + 1)
    if batch.maps:
        _write_table(batch, mapper.legend)
    return batch


def name_scenes(scenes: Iterable[PathLike] | Mapping[str, SceneFiles]) -> dict[str, list[PathLike]]:
    """Return each scene's files by name: its stem, with as much of its path as tells it from the others.

    >>> list(name_scenes(["2023/a.tif", "2024/a.tif", "b.tif", "b.png", "c.SAFE"]))
    ['2023_a', '2024_a', 'b_tif', 'b_png', 'c']
    """
    if isinstance(scenes, str | os.PathLike) or not (scenes := scenes if isinstance(scenes, Mapping) else list(scenes)):
        raise InputError(f"scenes must be a non-empty list of paths, or a mapping from names; got {scenes!r}.")
    if isinstance(scenes, Mapping):
        if invalid_names := [name for name in scenes if not name or Path(str(name)).name != name]:
            raise InputError(f"A scene's name must be a file name with no directory; got {invalid_names[0]!r}.")
        return {name: _list_paths(files) for name, files in scenes.items()}
    if not all(isinstance(scene, str | os.PathLike) for scene in scenes):
        raise InputError("Each of scenes must be a path. Pass scenes of several files as {name: files}.")
    scenes_by_path = {Path(os.path.abspath(os.path.expanduser(scene))): scene for scene in scenes}
    groups, names = defaultdict(list), {}
    for path in scenes_by_path:
        groups[path.stem.casefold()].append(path)  # A file system may ignore case.
    for paths in groups.values():
        root = os.path.commonpath([path.parent for path in paths])
        stems = ["_".join((*path.parent.relative_to(root).parts, path.stem)) for path in paths]
        counts = Counter(map(str.casefold, stems))
        for path, stem in zip(paths, stems, strict=True):
            names[path] = stem if counts[stem.casefold()] == 1 else f"{stem}_{path.suffix[1:]}"
    scenes_by_name, used_names = {}, set()
    for path, scene in scenes_by_path.items():
        name = names[path]
        while name.casefold() in used_names:
            name += "_"
        used_names.add(name.casefold())
        scenes_by_name[name] = [scene]
    return scenes_by_name


def _list_paths(files: SceneFiles) -> list[PathLike]:
    if is_xarray(files):
        raise InputError("classify_many takes files. Call classify for each array.")
    return [files] if isinstance(files, str | os.PathLike) else list(files)


def _get_paths(directory: Path, name: str, outputs: Mapping[str, PathLike]) -> dict[str, Path]:
    suffixes = {"out": "tif", **outputs, "record": "record.json", "areas": "areas.csv"}
    for option, output in outputs.items():
        allowed_suffixes = OUTPUT_SUFFIXES.get(option, MAP_SUFFIXES)
        if Path(output).name != os.fspath(output) or Path(output).suffix.lower() not in allowed_suffixes:
            raise InputError(
                f"With many scenes, {option}= (--{option}) is appended to each map's name, so it must be a file name "
                f"such as {option}{allowed_suffixes[0]}; got {output}."
            )
    return {option: directory / f"{name}.{os.fspath(suffix)}" for option, suffix in suffixes.items()}


def _check_outputs(
    paths_by_name: Mapping[str, Mapping[str, Path]], table_path: Path, inputs: list[PathLike], overwrite: bool
) -> None:
    """Check every scene's outputs against all the others' files, which `write_map` does not know."""
    input_paths = {os.path.realpath(os.path.expanduser(path)) for path in inputs}
    counts = Counter(os.path.realpath(path) for paths in paths_by_name.values() for path in paths.values())
    for path, count in counts.items():
        if path in input_paths:
            raise InputError(f"Writing {path} would overwrite an input. Choose another output directory.")
        if count > 1:
            raise InputError(f"Two outputs would be {path}. Rename a scene or an output.")
    is_own_table = table_path.is_file() and table_path.read_bytes().startswith(TABLE_HEADER)
    check_output(table_path, (), inputs, overwrite or is_own_table)


def _write_table(batch: MapBatch, legend: Legend) -> None:
    tables = {name: tabulate_areas(each.areas, legend) for name, each in batch.maps.items()}
    write_text(batch.directory / TABLE_NAME, format_csv(pd.concat(tables, names=["scene"]).reset_index("scene")))
