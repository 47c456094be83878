"""The arguments and options that several commands share. Typer derives each flag from its parameter's name."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from satclf.utils import InputError

# Typer does not resolve `type` aliases.
SourceArgument = Annotated[str, Argument(metavar="DATA", help="A directory, zip, table, annotation file or tfds:NAME.")]
SourcesArgument = Annotated[
    list[str], Argument(metavar="DATA...", help="Directories, zips, tables, annotation files or tfds:NAME, as one set.")
]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model file, a run directory, eurosat or ships.")]
SceneArgument = Annotated[list[Path], Argument(metavar="SCENE...", help="An image, or one file for each band.")]
Backbone = Annotated[str, Option(help="A timm name or a .safetensors file.")]
Robust = Annotated[bool, Option("--robustness", help="Also score chips of altered brightness, contrast and so on.")]
SplitLists = Annotated[str | None, Option(metavar="PREFIX", help="Split by PREFIX-train.txt, -val.txt and -test.txt.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace existing outputs, and restart an unfinished run.")]
AllOrientations = Annotated[bool, Option("--all-orientations", help="Average predictions over flips and turns.")]

# By name: the type and the help of each option that is passed on to the library.
RASTER_OPTIONS = {
    "bands": (str, "The bands to use: names, or indices from 0, as B04,B03,B02."),
    "band_names": (str, "Names for all of the files' bands, separated by commas."),
    "resolution": (float, "Metres per pixel, in place of what the files declare."),
    "nodata": (float, "A value that marks missing pixels, beside the files' own."),
    "scale": (float, "Quantity = stored value × scale + offset."),
    "offset": (float, "See --scale. Both replace what the files declare."),
    "sensor": (str, "sentinel-2, or landsat-4 to landsat-9, so that bands match by wavelength."),
}
SCENE_OPTIONS = RASTER_OPTIONS | {"model_resolution": (float, "The training chips' metres per pixel.")}
LOAD_OPTIONS = RASTER_OPTIONS | {
    "images": (Path, "The images, or the raster, that DATA refers to."),
    "size": (int, "The height and width of every chip, in pixels."),
    "classes": (str, "The classes to keep, separated by commas."),
    "margin": (float, "Context around a box, as a fraction of its longer side."),
    "background": (bool, "With boxes, add the class background, so that find can use the model."),
    "skip_bad": (bool, "Skip missing and unreadable files."),
    "multilabel": (bool, "Whether a chip may have several tags. By default, the labels decide."),
    "file_column": (str, "The table's column of files, or the TFDS image feature."),
    "label_column": (str, "The column, property or TFDS feature of labels."),
    "group_column": (str, "The column whose values a split keeps together."),
    "encoding": (str, "Of a CSV file that is not UTF-8, such as cp1252."),
    "layer": (str, "Of a vector file with several layers."),
    "sheet": (str, "Of a workbook with several tables."),
    "crs": (str, "Of GeoJSON that is not in WGS 84 and does not declare its CRS."),
}


def split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def parse_numbers(text: str, name: str) -> list[float]:
    try:
        return list(map(float, split_commas(text)))
    except ValueError:
        raise InputError(f"--{name.replace('_', '-')} takes numbers separated by commas, but is {text}.") from None


def _add_options(shared_options: dict[str, Any], command: Callable[..., None]) -> Callable[..., None]:
    """Add options to a command, whose last parameter, `**options`, receives those that were given."""
    parameters = list(inspect.signature(command).parameters.values())[:-1]
    for name, (value_type, description) in shared_options.items():
        flag = "--multilabel/--no-multilabel" if name == "multilabel" else f"--{name.replace('_', '-')}"
        option = Option(flag, help=description, rich_help_panel="Reading the data", show_default=False)
        annotation = Annotated[value_type | None, option]  # type: ignore[valid-type]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))

    @functools.wraps(command)
    def run_command(**options: Any) -> None:
        for name in {"bands", "band_names", "classes"} & set(shared_options):
            options[name] = options[name] and split_commas(options[name])
        options["bands"] = options["bands"] and [int(band) if band.isdecimal() else band for band in options["bands"]]
        command(**{name: value for name, value in options.items() if name not in shared_options or value is not None})

    run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run_command


add_load_options = functools.partial(_add_options, LOAD_OPTIONS)
add_scene_options = functools.partial(_add_options, SCENE_OPTIONS)
