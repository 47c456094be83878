"""The commands that assess a map."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import satclf
from satclf.cli.application import app
from satclf.cli.options import Overwrite
from satclf.utils import Notice, check_output, format_count

MapArgument = Annotated[Path, Argument(metavar="MAP", help="A class raster, from satclf or any other program.")]
Nodata = Annotated[float | None, Option(help="A value of the map that is not a class, beside its own nodata value.")]


@app.command("sample")
def sample_map(
    map_path: MapArgument,
    point_count: Annotated[int, Option("--number", "-n", min=1, help="The number of points.")] = 500,
    out: Annotated[Path, Option(help="A .gpkg, .geojson or .csv file.")] = Path("reference.gpkg"),
    min_per_class: Annotated[
        int | None, Option(min=1, help="Points in a rare class. By default 50, or half of an equal allocation if less.")
    ] = None,
    seed: Annotated[int, Option(min=0, help="The same seed gives the same points.")] = 0,
    nodata: Nodata = None,
    overwrite: Overwrite = False,
) -> None:
    """Draw reference points to label, stratified by the map's classes."""
    check_output(out, (), [map_path], overwrite)
    points = satclf.scene.sample_points(
        map_path, point_count, out, min_per_class=min_per_class, seed=seed, nodata=nodata
    )
    print(points["map_class"].value_counts(sort=False).rename_axis(None).to_frame("points").to_string())
    print(f"\nWrote {format_count(len(points), 'point')} to {out}. Fill in each label, then run satclf assess.")


@app.command("assess")
def assess_map(
    map_path: MapArgument,
    reference: Annotated[Path, Argument(metavar="REFERENCE", help="Labelled points or polygons.")],
    out: Annotated[list[Path] | None, Option(help="An .html, .csv or .json file. It can be repeated.")] = None,
    label_column: Annotated[str | None, Option(help="The field with each class's name or value.")] = None,
    layer: Annotated[str | None, Option(help="Of a vector file with several layers.")] = None,
    crs: Annotated[str | None, Option(help="Of a reference that does not declare its CRS.")] = None,
    encoding: Annotated[str, Option(help="Of a CSV file that is not UTF-8, such as cp1252.")] = "utf-8-sig",
    nodata: Nodata = None,
    overwrite: Overwrite = False,
) -> None:
    """Estimate a map's accuracy and its classes' areas, with 95% intervals."""
    for output in out or ():
        check_output(output, satclf.scene.assessment_report.ASSESSMENT_SUFFIXES, [map_path, reference], overwrite)
    with warnings.catch_warnings(action="ignore", category=Notice):  # They are printed below the tables.
        assessment = satclf.scene.assess_map(
            map_path, reference, label_column=label_column, layer=layer, crs=crs, encoding=encoding, nodata=nodata
        )
    print(assessment)
    for output in out or ():
        assessment.save(output)
        print(f"Wrote {output}")
