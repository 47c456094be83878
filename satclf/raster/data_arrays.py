"""Reading the conventions of rioxarray and odc-stac: dimensions, coordinates, band names, nodata and units."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
from rasterio.transform import Affine

from satclf.raster.bands import GREY, BandLayout, detect_sensor, get_default_band_names
from satclf.raster.geo_array import GeoArray
from satclf.raster.georeferencing import Georeference
from satclf.raster.reader import ReadOptions
from satclf.raster.units import Units, parse_sentinel2_units
from satclf.utils import InputError, format_list, import_extra

SPATIAL_DIMENSIONS = (("y", "x"), ("latitude", "longitude"), ("lat", "lon"))
GRID_TOLERANCE, SNAP_TOLERANCE = 0.1, 1e-4  # In pixels. Coordinates may be float32.
NODATA_KEYS = ("_FillValue", "nodata", "missing_value", "fill_value")


def is_xarray(value: object) -> bool:
    xarray = sys.modules.get("xarray")  # Without the import, no value can be one.
    return bool(xarray and isinstance(value, xarray.DataArray | xarray.Dataset))


def convert_data_array(scene: Any, options: ReadOptions) -> GeoArray:
    """Return a `DataArray`, or a `Dataset` with a variable for each band, with north at the top. No pixel is read."""
    import_extra("rioxarray", "xarray")
    y, x = _find_spatial_dimensions(scene)
    variables = [each for each in getattr(scene, "data_vars", {}).values() if {y, x} <= set(each.dims)]
    if not (crs := (variables[0] if variables else scene).rio.crs):
        raise InputError("The array has no coordinate system. Set it with array.rio.write_crs(...).")
    transform = _read_transform(variables[0] if variables else scene, y, x)
    array = _stack_variables(scene, variables) if variables else scene
    array, band = _select_band_dimension(array, y, x)
    if array.dtype.kind not in "iuf" or not array.size:
        raise InputError(f"The array must have integer or float pixels; got {array.dtype} of shape {array.shape}.")
    height, width, band_count = (array.sizes[name] for name in (y, x, band))
    is_flipped = (transform.e > 0, transform.a < 0) if not transform.b and not transform.d else (False, False)
    if is_flipped[0]:
        array, transform = array.isel({y: slice(None, None, -1)}), transform @ Affine(1, 0, 0, 0, -1, height)
    if is_flipped[1]:
        array, transform = array.isel({x: slice(None, None, -1)}), transform @ Affine(-1, 0, width, 0, 1, 0)
    sources = variables or [scene] * band_count
    indices = np.zeros(band_count, int) if variables else _find_file_bands(array, band)
    units = _read_units([each.attrs for each in sources], indices)
    # Options describe the values as the user sees them, and otherwise the file's stored values are restored.
    encoded_units = None if units or options.has_units else _read_units([each.encoding for each in sources], indices)
    nodata = [next(iter(_list_nodata_values(each)), np.nan) for each in sources]
    path = sources[0].encoding.get("source")
    return GeoArray(
        variable=array.variable,
        dimensions=(y, x, band),
        size=(height, width),
        dtype=array.dtype,
        layout=BandLayout(_read_band_names(array, band, indices), detect_sensor(str(path))),
        georeference=Georeference(crs, transform),
        nodata_by_band=np.array(nodata, float),
        units=units
        or encoded_units
        or parse_sentinel2_units(scene.attrs if array.dtype == "uint16" else {}, band_count),
        is_decoded=bool(encoded_units),
        is_flipped=is_flipped,
        paths=[str(path)] if path else [],
    )


def _find_spatial_dimensions(scene: Any) -> tuple[str, str]:
    for dimensions in SPATIAL_DIMENSIONS:
        if set(dimensions) <= set(scene.dims):
            return dimensions
    raise InputError(
        f"The array has the dimensions {format_list(scene.dims)}. Rename its spatial ones to y and x, with .rename."
    )


def _stack_variables(dataset: Any, variables: list[Any]) -> Any:
    if len(variables) == 1 and variables[0].squeeze().ndim > 2:
        raise InputError(f"The dataset's one variable has several layers. Pass dataset[{variables[0].name!r}].")
    return dataset[[variable.name for variable in variables]].to_dataarray("variable")


def _select_band_dimension(array: Any, y: str, x: str) -> tuple[Any, str]:
    """Return an array of three dimensions, and the name of the one that is not spatial."""
    others = [name for name in array.dims if name not in (y, x)]
    long_names = [name for name in others if array.sizes[name] > 1]
    dates = [name for name in long_names if name == "time" or array[name].dtype.kind == "M"]
    if dates or len(long_names) > 1:
        name = (dates or long_names)[0]
        raise InputError(
            f"The array has {array.sizes[name]} steps of {name}, but a scene has only bands, y and x. "
            f"Select one with .isel({name}=0), or combine them with .median({name!r})."
        )
    band = next(iter(long_names or [name for name in ("variable", "band") if name in array.coords]), "band")
    array = array.isel({name: 0 for name in others if name != band})
    return array if band in array.dims else array.expand_dims(band), band


def _read_transform(array: Any, y: str, x: str) -> Affine:
    """Return the transform of the coordinates, since slicing leaves the stored one outdated."""
    array = array.rio.set_spatial_dims(x, y, inplace=False)
    transform = array.rio.transform()
    if transform.b or transform.d or not {y, x} <= set(array.coords):
        if transform.is_identity:
            raise InputError(f"The array has no {x} and {y} coordinates. Assign the pixel centres with .assign_coords.")
        return transform
    (left, x_step), (top, y_step) = _fit_axis(array[x], transform.a), _fit_axis(array[y], transform.e)
    return Affine(x_step, 0, left, 0, y_step, top)


def _fit_axis(coordinate: Any, stored_step: float) -> tuple[float, float]:
    """Return the outer edge of the first pixel, and the step. The stored step is exact, so it is preferred."""
    centres, offsets = coordinate.to_numpy().astype(float), np.arange(coordinate.size)
    step = (centres[-1] - centres[0]) / offsets[-1] if len(centres) > 1 else stored_step
    if abs(abs(step / stored_step) - 1) * len(centres) < SNAP_TOLERANCE:
        step = np.copysign(stored_step, step)
    if not abs(centres[0] + offsets * step - centres).max() < GRID_TOLERANCE * abs(step):
        raise InputError(
            f"The array's {coordinate.name} coordinates are not evenly spaced. Resample it with .rio.reproject."
        )
    return float(centres[0] - step / 2), float(step)


def _find_file_bands(array: Any, band: str) -> np.ndarray:
    """Return each band's index into rioxarray's per-band attributes, which selecting bands does not update."""
    is_numbered = band in array.coords and array[band].dtype.kind in "iu" and array[band].min() >= 1
    return array[band].to_numpy() - 1 if is_numbered else np.arange(array.sizes[band])


def _read_band_names(array: Any, band: str, indices: np.ndarray) -> tuple[str, ...]:
    labels, descriptions = array[band].to_numpy().tolist(), np.atleast_1d(array.attrs.get("long_name", [])).tolist()
    is_described = indices.max() < len(descriptions) and (band in array.coords or len(descriptions) == len(labels))
    own_name = [array.name] if len(labels) == 1 else []
    for names in (labels, [descriptions[index] for index in indices] if is_described else [], own_name):
        if all(name and isinstance(name, str) for name in names) and len(set(names)) == len(labels):
            return tuple(names)
    return GREY if len(labels) == 1 and array.dtype == "uint8" else get_default_band_names(len(labels))


def _list_nodata_values(array: Any) -> list[Any]:
    entries = array.encoding | array.attrs
    return [entries[key] for key in NODATA_KEYS if entries.get(key) is not None]


def _read_units(entries_by_band: list[Mapping[str, Any]], indices: np.ndarray) -> Units | None:
    def read_values(key: str, per_band_key: str, default: float) -> list[float]:
        return [
            entries[per_band_key][index] if per_band_key in entries else entries.get(key, default)
            for entries, index in zip(entries_by_band, indices, strict=True)
        ]

    scales, offsets = read_values("scale_factor", "scales", 1), read_values("add_offset", "offsets", 0)
    units = Units.create(scales, offsets, len(indices))
    return None if units.is_identity or not all(units.scale) else units
