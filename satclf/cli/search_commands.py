"""The command that finds objects in a scene."""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import satclf
from satclf.cli import options
from satclf.cli.application import app, check_optional_output
from satclf.cli.options import ModelArgument, Overwrite
from satclf.cli.startup import import_backend
from satclf.utils import defaults, format_csv


@app.command("find")
@options.add_scene_options
def find_objects(
    model: ModelArgument,
    files: options.SceneArgument,
    label: Annotated[str, Option(help="The class to find.")],
    out: Annotated[Path | None, Option(help="A .geojson or .csv file. By default the table is printed.")] = None,
    overlay: Annotated[Path | None, Option(help="A PNG of the scene with the boxes.")] = None,
    stride: Annotated[int, Option(min=1, help="Pixels between windows.")] = defaults.SEARCH_STRIDE,
    threshold: Annotated[float, Option(help="The minimum score.")] = defaults.SEARCH_THRESHOLD,
    object_size: Annotated[
        str | None, Option(help="For a model trained on boxes: the objects' lengths in pixels, as 40 or 30,45,60.")
    ] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Score each window separately, which is slower.")] = False,
    overwrite: Overwrite = False,
    **read_options: Any,
) -> None:
    """Find the objects of one class in a scene."""
    for output in (out, overlay):
        check_optional_output(output, [], overwrite, files)
    settings: dict[str, Any] = {"stride": stride, "threshold": threshold, "exhaustive": exhaustive, "overlay": overlay}
    settings["object_size"] = None if object_size is None else options.parse_numbers(object_size, "object_size")
    import_backend(model)
    detections = satclf.scene.find(model, files, label, out, **settings, **read_options)
    review_count = int(detections["review"].sum())
    summary = f"Found {len(detections):,}: {len(detections) - review_count:,} accepted, {review_count:,} for review."
    if out:
        print(f"{summary} Wrote {out}")
    else:
        print(format_csv(detections.round(7)), end="")
        print(summary, file=sys.stderr)
