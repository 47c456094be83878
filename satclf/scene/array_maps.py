"""The map of an xarray scene, as a `DataArray`."""

import re
from typing import Any

import numpy as np
import rasterio
import xarray

from satclf.raster import Window
from satclf.raster.geo_array import GeoArray
from satclf.scene.job import Patch
from satclf.scene.mapper import Advance, MapRun
from satclf.scene.planes import create_empty_planes, draw_patch, sieve_planes

TAG_DIMENSION = "tag"


def create_array_map(run: MapRun, scene: Any, is_lazy: bool, advance: Advance) -> xarray.DataArray:
    """Return the map of `scene`, in its orientation, with its CRS and the class names."""
    legend, source, cluster = run.mapper.legend, run.scene.finest.source, run.mapper.cluster
    assert isinstance(source, GeoArray)
    if is_lazy:
        from satclf.scene.lazy_maps import create_lazy_planes  # It imports Dask.

        planes = create_lazy_planes(run, source)
        planes = cluster.client.persist(planes) if cluster else planes
    else:
        run.report_drift()
        cells = Window(0, 0, *run.shape)
        planes = create_empty_planes(legend, cells)
        run.classify_blocks(lambda *patch: draw_patch(planes, cells, legend, Patch(*patch)), advance)
        planes = sieve_planes(planes, legend, run.min_cell_count) if run.min_cell_count > 1 else planes
    return _label_planes(planes, run, scene, source)


def _label_planes(planes: Any, run: MapRun, scene: Any, source: GeoArray) -> xarray.DataArray:
    legend, transform, (y, x, band) = run.mapper.legend, run.georeference.transform, source.dimensions
    classes = list(legend.task.classes)
    attributes = {"classes": classes, "colors": [f"#{bytes(colour.tolist()).hex()}" for colour in legend.colours]}
    array = xarray.DataArray(planes, dims=(TAG_DIMENSION, y, x), name="class", attrs=attributes)
    if legend.task.is_multilabel:
        array = array.assign_coords({TAG_DIMENSION: classes})
    else:  # These attributes are the CF convention for a legend.
        meanings = " ".join(re.sub(r"\s+", "_", name) for name in classes)
        array = array.isel({TAG_DIMENSION: 0}).assign_attrs(flag_values=legend.values, flag_meanings=meanings)
    if source.is_flipped[0]:
        array, transform = array[..., ::-1, :], transform @ rasterio.Affine(1, 0, 0, 0, -1, run.shape[0])
    if source.is_flipped[1]:
        array, transform = array[..., ::-1], transform @ rasterio.Affine(-1, 0, run.shape[1], 0, 1, 0)
    if not transform.b and not transform.d:
        for name, length, edge, step in zip(
            (y, x), run.shape, (transform.f, transform.c), (transform.e, transform.a), strict=True
        ):
            # xarray aligns by exact equality, so a map on the scene's grid takes its coordinates.
            is_same_grid = run.shape == source.size and run.job.cell_size == (1, 1) and name in scene.coords
            array.coords[name] = scene[name].variable if is_same_grid else edge + (np.arange(length) + 0.5) * step
    for name, coordinate in scene.coords.items():  # Such as the date, by which maps are then concatenated.
        is_spatial = name in (y, x, band) or {"crs_wkt", "spatial_ref"} & set(coordinate.attrs)
        if coordinate.size == 1 and not is_spatial and band not in coordinate.dims:
            array.coords[name] = coordinate.variable.squeeze()
    array = array.assign_attrs(_FillValue=legend.nodata, nodata=legend.nodata)
    array.rio.set_spatial_dims(x, y).rio.write_crs(run.georeference.crs, inplace=True)
    array.rio.write_transform(transform, inplace=True)
    return array
