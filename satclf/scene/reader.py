"""A scene as a model takes it: its bands, at its resolution and in its units, one window at a time."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import rasterio

from satclf.data.collection import sample_evenly
from satclf.inference.input_validation import resolve_units
from satclf.raster import Raster, ReadOptions, Size, Units, Window, has_band_names, list_files
from satclf.raster.data_arrays import convert_data_array, is_xarray
from satclf.raster.geo_array import GeoArray
from satclf.raster.locations import BandStack, Location
from satclf.raster.scene_files import SceneFiles as SceneFiles
from satclf.raster.scene_files import read_layout, resolve_scene, select_grid
from satclf.spec import ChipSpec, ModelSpec
from satclf.utils import InputError, emit_notice, format_list

GDAL_CACHE_BYTES = 2**27  # GDAL's default is a fraction of the machine's memory.
SAMPLE_GRID_LENGTH = 8  # Windows along each axis, from which the units and the drift are judged.


@dataclass(frozen=True)
class SceneReader:
    """How a raster's stored values become a model's input. It holds no file, so it can be sent to a worker."""

    spec: ModelSpec
    options: ReadOptions
    band_indices: list[int]
    size: Size  # At the model's resolution.
    conversion: Units | None = None

    def read(self, raster: Raster, window: Window, size: Size | None = None) -> np.ndarray:
        """Return an array of shape (height, width, bands), with NaN where invalid, padded past the edge."""
        # A per-pixel model was trained on crops whose edge pixels repeat.
        padding: Literal["edge", "symmetric"] = "edge" if self.spec.input.is_per_pixel else "symmetric"
        return self._convert(
            np.ascontiguousarray(raster.read(window, self.band_indices, size or self.size, padding).to_array())
        )

    def list_sample_windows(self) -> list[Window]:
        chip_size = self.spec.input.size
        tops, lefts = (
            step * sample_evenly(max(length // step, 1), SAMPLE_GRID_LENGTH)
            for length, step in zip(self.size, chip_size, strict=True)
        )
        return [Window(top, left, *chip_size) for top in tops.tolist() for left in lefts.tolist()]

    def resolve_units(self, raster: Raster) -> tuple[SceneReader, np.ndarray]:
        """Return a reader that converts to the model's units, and its sample windows."""
        sample = np.stack([self.read(raster, window) for window in self.list_sample_windows()])
        units = raster.units and raster.units.take(self.band_indices)
        reader = replace(self, conversion=resolve_units(self.spec, sample, units, self.options.has_units))
        return reader, reader._convert(sample)

    def _convert(self, values: np.ndarray) -> np.ndarray:
        return self.conversion.apply(values) if self.conversion else values


class Scene:
    """The result of `open_scene`. One thread at a time may read it.

    Attributes:
        size: The height and width at the model's resolution, to which `georeference` and windows refer.
        finest: The raster, on the grid of the finest band that the model takes.
        sample: Windows of the chip size from across the scene, of shape (window_count, height, width, bands).
    """

    sample: np.ndarray

    def __init__(self, paths: list[str], raster: Raster, band_indices: list[int], spec: ModelSpec) -> None:
        self.paths, self.finest, self._options = paths, raster, raster.options
        zoom = _compute_zoom(self.finest.pixel_size, spec.input)
        height, width = np.maximum(np.round(zoom * self.finest.size), 1).astype(int).tolist()
        self.size = height, width
        self.georeference = self.finest.georeference.scale(*np.divide(self.finest.size, self.size))
        block_height, block_width = zoom * (self.finest.block_size or (1, 1))
        self.block_size = math.ceil(block_height), math.ceil(block_width)
        self.reader = SceneReader(spec, raster.options, band_indices, self.size)

    def read(self, window: Window, size: Size | None = None) -> np.ndarray:
        return self.reader.read(self.finest, window, size or self.size)  # `find` searches copies of other sizes.

    def measure_pixel_areas(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the area in square metres of the pixels centred there, or NaN."""
        if self._options.resolution:
            return np.full(len(rows), self._options.resolution**2 * np.prod(self.finest.size) / np.prod(self.size))
        return np.asarray(self.georeference.measure_pixels(rows, columns).prod(axis=0))


def open_raster(location: Location | GeoArray, options: ReadOptions, spec: ModelSpec) -> Raster:
    raster = Raster(location, options)
    raster.set_default_nodata(spec.input.nodata)
    return raster


@contextmanager
def open_scene(
    files: SceneFiles,
    spec: ModelSpec,
    model_resolution: float | None = None,
    is_lazy: bool = False,
    **read_options: Any,
) -> Iterator[Scene]:
    """Open one image, or a list or directory of one-band images, for a model. `classify` documents the options.

    With `is_lazy`, no pixel is read: the scene has no `sample`, and the caller resolves its reader's units.
    """
    if not all(spec.input.size):
        raise InputError(
            "The model has no chip size. Build it with a fixed input_shape, or train it with satclf.train.fit."
        )
    options, resolution = ReadOptions(**read_options), ReadOptions(resolution=model_resolution).resolution
    spec = replace(spec, input=replace(spec.input, resolution=resolution or spec.input.resolution))
    with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES):
        location = convert_data_array(files, options) if is_xarray(files) else resolve_scene(files, options, spec.bands)
        layout = read_layout(location, options)
        indices = spec.input.find_bands(layout, options, location)
        has_names = has_band_names(spec.bands) or has_band_names(layout.names)
        if isinstance(location, BandStack) and options.bands is None and not has_names:
            order = format_list((os.path.basename(str(layer)) for layer in location.layers), 16)
            emit_notice(f"The model's bands have no names, so it takes the files in this order: {order}.")
        paths = location.paths if isinstance(location, GeoArray) else [file.path for file in list_files(location)]
        with open_raster(select_grid(location, indices), options, spec) as raster:
            scene = Scene(paths, raster, indices, spec)
            if not is_lazy:
                scene.reader, scene.sample = scene.reader.resolve_units(raster)
            yield scene


def _compute_zoom(pixel_size: np.ndarray | None, spec: ChipSpec) -> np.ndarray:
    if pixel_size is None and spec.resolution:
        emit_notice(
            f"The scene is read at the model's {spec.resolution:g} m a pixel. If not, give resolution= (--resolution)."
        )
    elif pixel_size is not None and not spec.resolution:
        emit_notice(
            f"The model stores no resolution, so the scene is read at its own {pixel_size.mean():.3g} m a pixel. "
            "If the training chips had another, give model_resolution= (--model-resolution)."
        )
    return spec.compute_zoom(pixel_size, "scene")
