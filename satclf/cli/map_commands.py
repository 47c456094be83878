"""The command that maps one scene or many."""

import logging
import os
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

import satclf
from satclf.cli import options
from satclf.cli.application import app
from satclf.cli.options import ModelArgument, Overwrite
from satclf.cli.startup import import_backend


@app.command("map")
@options.add_scene_options
def map_scene(
    model: ModelArgument,
    files: options.SceneArgument,
    out: Annotated[
        str,
        Option(
            metavar="PATH",
            help="The class GeoTIFF; its areas go to NAME.areas.csv. Or a directory: each SCENE is then mapped on its "
            "own, and finished maps are skipped.",
        ),
    ] = "map.tif",
    stride: Annotated[int | None, Option(min=1, help="The cell size in pixels. By default, the chip size.")] = None,
    mask: Annotated[
        Path | None, Option(help="Map only within these polygons, or this raster's non-zero pixels.")
    ] = None,
    min_area: Annotated[float | None, Option(min=0, help="Merge regions below this many square metres.")] = None,
    colors: Annotated[str | None, Option(help="Colours by class, as water=#1f78b4,forest=darkgreen.")] = None,
    probabilities: Annotated[Path | None, Option(help="A GeoTIFF with a band for each class.")] = None,
    review: Annotated[Path | None, Option(help="A GeoTIFF of the cells that need review.")] = None,
    polygons: Annotated[Path | None, Option(help="The classes as polygons: a .gpkg or a .geojson.")] = None,
    geojson: Annotated[Path | None, Option(help="The same as --polygons, for GeoJSON only.")] = None,
    preview: Annotated[Path | None, Option(help="A PNG of the imagery beside the map.")] = None,
    scheduler: Annotated[
        str | None, Option(metavar="ADDRESS", help="Predict on this Dask cluster, as tcp://HOST:8786.")
    ] = None,
    overwrite: Overwrite = False,
    **read_options: Any,
) -> None:
    """Classify a whole scene, or many."""
    outputs: dict[str, Any] = {
        "probabilities": probabilities,
        "review": review,
        "polygons": polygons,
        "geojson": geojson,
        "preview": preview,
    }
    is_batch = _is_directory(out)
    if not is_batch:
        satclf.scene.map_files.prepare_map_outputs({"out": out} | outputs, [*files, mask] if mask else files, overwrite)
    settings: dict[str, Any] = {"stride": stride, "mask": mask, "min_area": min_area, "colors": colors}
    settings |= outputs | read_options
    with nullcontext() if scheduler is None else satclf.scene.cluster.connect_client(scheduler) as client:
        logging.getLogger("distributed.client").setLevel("CRITICAL")  # It logs a traceback for a lost scheduler.
        import_backend(model)
        if not is_batch:
            print(satclf.scene.classify(model, files, out, client=client, **settings))
            return
        batch = satclf.scene.classify_many(model, files, out, client=client, overwrite=overwrite, **settings)
    print(batch)
    for name, message in batch.errors.items():
        print(f"Error: {name}: {message}", file=sys.stderr)
    if batch.errors:
        raise Exit(1)


def _is_directory(out: str) -> bool:
    path = Path(out).expanduser()
    is_geotiff = path.suffix.lower() in satclf.scene.map_files.MAP_SUFFIXES
    return out.endswith(("/", os.sep)) or not path.suffix or (path.is_dir() and not is_geotiff)
