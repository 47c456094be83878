"""`classify`: from a scene to a map."""

from functools import partial
from typing import TYPE_CHECKING, Any, overload

from satclf.inference import Model
from satclf.raster.data_arrays import is_xarray
from satclf.scene.colours import Colours
from satclf.scene.map_files import Map, write_map
from satclf.scene.mapper import Mapper
from satclf.scene.reader import SceneFiles
from satclf.utils import InputError, PathLike, create_progress_bar

if TYPE_CHECKING:
    import distributed
    import xarray


@overload
def classify(model: Model | PathLike, scene: Any, out: PathLike, **options: Any) -> Map: ...
@overload
def classify(model: Model | PathLike, scene: Any, out: None = None, **options: Any) -> xarray.DataArray: ...
def classify(
    model: Model | PathLike,
    scene: SceneFiles | xarray.DataArray | xarray.Dataset,
    out: PathLike | None = None,
    *,
    stride: int | None = None,
    mask: PathLike | None = None,
    min_area: float | None = None,
    colors: Colours | None = None,
    probabilities: PathLike | None = None,
    review: PathLike | None = None,
    polygons: PathLike | None = None,
    geojson: PathLike | None = None,
    preview: PathLike | None = None,
    client: distributed.Client | None = None,
    verbose: bool = True,
    **read_options: Any,
) -> Map | xarray.DataArray:
    """Write a cloud-optimised GeoTIFF of classes, or with a band of 0 and 1 for each tag, and a CSV of the areas.

    The map's values are the class names if they are all integers, and otherwise indices into the model's classes.

    Args:
        model: A satclf model, or what `satclf.load` takes.
        scene: An image of any size, or a list or directory of files with one band each. Or an xarray
            `DataArray` with a CRS, or a `Dataset` with a variable for each band.
        out: The map. Beside `map.tif` go `map.tif.aux.xml`, with the class names, and `map.areas.csv`.
            Without it, an xarray scene's map is returned as a `DataArray`, which is lazy if the scene is Dask-backed.
        stride: The cell size in pixels at the model's resolution. By default the chip size; less gives a finer map.
            For the `pixel` model the default is 1.
        mask: A vector file of polygons, or a raster. Cells whose centres are outside them, or on 0, are nodata.
        min_area: In square metres. A smaller region takes the class of its largest neighbour.
        colors: Colours by class, as `{"water": "#1f78b4"}` or `"water=#1f78b4,forest=darkgreen"`.
        probabilities: A GeoTIFF with a band for each class.
        review: A GeoTIFF that is 1 where a cell needs review.
        polygons: The map as polygons: a `.gpkg` in the scene's coordinate system, or a `.geojson` in WGS 84.
        geojson: The same as `polygons`, for GeoJSON only.
        preview: A PNG of the imagery beside the map, with a legend and a scale bar.
        client: Predict on this Dask cluster. Its workers need the scene's files at the same absolute paths.
        verbose: Show a progress bar.
        read_options: `bands`, `band_names`, `resolution`, `nodata`, `scale`, `offset` and `sensor`, as for
            `satclf.data.load`; and `model_resolution`, in place of the metres per pixel that the model stores.

    >>> int(classify("eurosat", scene_path, tmp_path / "map.tif", verbose=False).areas["cells"].sum())
    4
    """
    outputs = {"out": out, "preview": preview, "polygons": polygons, "geojson": geojson}
    outputs |= {"review": review, "probabilities": probabilities}
    if out is None and not is_xarray(scene):
        raise InputError("out is missing. Give the path of the map; only an xarray scene's map is returned in memory.")
    if out is None and (names := [name for name, path in outputs.items() if path is not None]):
        raise InputError(f"{names[0]}= is a file that is written beside the map. Give out= too.")
    mapper = Mapper(model, client, stride, mask, min_area, colors, read_options)
    is_lazy = out is None and bool(getattr(scene, "chunks", None))
    with mapper.open_run(scene, is_lazy) as run, create_progress_bar(verbose and not is_lazy) as bar:
        advance = partial(bar.advance, bar.add_task("Mapping", total=1))
        if out is not None:
            return write_map(run, outputs, advance)
        from satclf.scene.array_maps import create_array_map  # It imports xarray.

        return create_array_map(run, scene, is_lazy, advance)
