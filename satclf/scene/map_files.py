"""The files of one map: their validation, and writing them as a set."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from satclf.raster import Window
from satclf.scene.imagery import ImagerySample
from satclf.scene.legend import Legend
from satclf.scene.mapper import Advance, MapRun
from satclf.scene.polygons import write_polygons
from satclf.scene.preview import write_preview
from satclf.scene.rasters import open_rasters
from satclf.scene.reader import Scene
from satclf.scene.sieve import sieve_map
from satclf.utils import InputError, PathLike, check_output, format_csv
from satclf.utils.file_io import check_distinct_outputs, remove_abandoned_outputs, write_files_atomically

MAP_SUFFIXES, SIDECAR_SUFFIXES = [".tif", ".tiff"], [".aux.xml", ".ovr"]
OUTPUT_SUFFIXES = {  # The other outputs are GeoTIFFs.
    "preview": [".png"],
    "geojson": [".geojson", ".json"],
    "polygons": [".gpkg", ".geojson", ".json"],
    "record": [".json"],
}


@dataclass(repr=False)
class Map:
    """What `classify` wrote. It can be used as the map's path.

    Attributes:
        paths: Each file, by its option's name; the map is `"out"`, and the CSV of its areas `"areas"`.
        areas: By class: its `cells` in the map, and its estimated `share` of the valid ground and `km2`, if known.
        review: The fraction of the cells that need review.
    """

    paths: dict[str, Path]
    areas: pd.DataFrame
    review: float

    def __fspath__(self) -> str:
        return os.fspath(self.paths["out"])

    def __repr__(self) -> str:
        paths = ", ".join(map(str, self.paths.values()))
        return f"{format_areas(self.areas)}\n\n{self.review:.1%} of the cells need review. Wrote {paths}"


def write_map(
    run: MapRun,
    outputs: Mapping[str, PathLike | None],
    advance: Advance,
    write_record: Callable[[Map, Mapping[str, Path]], None] | None = None,
) -> Map:
    """Classify the scene and write `outputs`, by option name.

    `write_record` is called with the result and the temporary paths, to write the output `"record"`.
    """
    scene, job, legend = run.scene, run.job, run.mapper.legend
    paths = prepare_map_outputs(outputs, run.input_paths)
    _check_longitudes(paths, scene)
    run.report_drift()
    # The map is renamed last, so it never stands beside an earlier run's other outputs.
    with write_files_atomically(paths | {"names": get_sidecar_path(paths["out"], ".aux.xml")}) as temporary_paths:
        imagery = ImagerySample(scene, scene.reader.spec, _get_extent(run)) if "preview" in paths else None
        job.has_probabilities = "probabilities" in paths
        with open_rasters(temporary_paths, run.shape, run.georeference, legend) as writer:
            areas, review_fraction = run.classify_blocks(writer.write_block, advance, imagery)
            if run.min_cell_count > 1:
                areas["cells"] = sieve_map(writer.flush_map(), legend, run.min_cell_count)
        temporary_paths["areas"].write_text(format_csv(tabulate_areas(areas, legend)), encoding="utf-8")
        for name in paths.keys() & {"polygons", "geojson"}:
            write_polygons(temporary_paths["out"], temporary_paths[name], legend)
        if imagery:
            write_preview(
                temporary_paths["out"], temporary_paths["preview"], scene, job.cell_size, imagery, legend, areas
            )
        temporary_paths["names"].write_text(legend.format_auxiliary_xml(), encoding="utf-8")
        result = Map(paths, areas, review_fraction)
        if write_record:
            write_record(result, temporary_paths)
        get_sidecar_path(paths["out"], ".ovr").unlink(missing_ok=True)  # A GIS would show an earlier map's overviews.
    return result


def prepare_map_outputs(
    outputs: Mapping[str, PathLike | None], inputs: Sequence[PathLike], overwrite: bool = True
) -> dict[str, Path]:
    """Remove what killed runs left, and validate the outputs, by option name, and the map's sidecar files."""
    check_distinct_outputs(*outputs.values())
    for directory in {Path(output).expanduser().parent for output in outputs.values() if output is not None}:
        remove_abandoned_outputs(directory)
    paths = {
        name: check_output(output, OUTPUT_SUFFIXES.get(name, MAP_SUFFIXES), inputs, overwrite)
        for name, output in outputs.items()
        if output is not None
    }
    for suffix in SIDECAR_SUFFIXES:
        check_output(get_sidecar_path(paths["out"], suffix), (), inputs, overwrite)
    return paths | {"areas": check_output(paths["out"].with_suffix(".areas.csv"), (), inputs, overwrite)}


def get_sidecar_path(map_path: Path, suffix: str) -> Path:
    return Path(f"{map_path}{suffix}")


def format_areas(areas: pd.DataFrame) -> str:
    formatters = {"cells": "{:,}".format, "share": "{:.1%}".format, "km2": "{:,.3f}".format}
    return str(areas.dropna(axis=1).rename_axis(None).to_string(formatters=formatters))


def tabulate_areas(areas: pd.DataFrame, legend: Legend) -> pd.DataFrame:
    """Return the rows of a map's CSV."""
    table = areas.round(9).reset_index()
    if legend.task.is_multilabel:
        table.insert(1, "band", range(1, len(table) + 1))
    else:
        table.insert(1, "value", legend.values)
    return table


def _check_longitudes(paths: Mapping[str, Path], scene: Scene) -> None:
    for path in filter(None, map(paths.get, ("polygons", "geojson"))):
        if path.suffix.lower() in OUTPUT_SUFFIXES["geojson"] and not scene.georeference.is_on_earth:
            raise InputError(
                f"{path} needs longitudes, but {scene.finest} has no coordinate system on the Earth. "
                "Give polygons= (--polygons) a .gpkg file."
            )


def _get_extent(run: MapRun) -> Window:
    """Return the window of the scene that is mapped."""
    cells = run.mask.extent if run.mask else Window(0, 0, *run.shape)
    return Window(*(count * step for count, step in zip(cells, run.job.cell_size * 2, strict=True))).clip(
        run.scene.size
    )
