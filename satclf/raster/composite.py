"""Decoders of rasters that consist of several files. Each file is read by a `Raster` of its own."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any

import numpy as np

from satclf.raster.bands import BandLayout
from satclf.raster.georeferencing import Georeference
from satclf.raster.locations import BandStack, Location, Mosaic
from satclf.raster.pixels import Pixels, Size, Window
from satclf.raster.units import Units
from satclf.utils import InputError

MAX_OPEN_TILES = 16

type RasterOpener = Callable[[Location], Any]


class MosaicDecoder:
    """Opens tiles as they are read. Pixels that no tile covers are invalid."""

    dataset: Any = None
    block_size: Size | None
    georeference: Georeference

    def __init__(self, mosaic: Mosaic, open_raster: RasterOpener, resources: ExitStack) -> None:
        self._mosaic, self._open_raster = mosaic, open_raster
        self._open_tiles: dict[Location, Any] = {}
        resources.callback(self._close_tiles)
        file, window = mosaic.tiles[0]
        tile = self._open_tile(file)
        self.size, self.dtype, self.nodata = mosaic.size, tile.dtype, next(iter(tile.nodata_values), None)
        self.layout, self.units, self.block_size = tile.layout, tile.units, tile.block_size
        self.bands, self.georeference = tile.layout.names, tile.georeference.shift(-window.top, -window.left)

    def read(self, window: Window, indices: Sequence[int]) -> Pixels:
        shape = window.height, window.width, len(indices)
        values, valid = np.full(shape, self.nodata or 0, self.dtype), np.zeros(shape, bool)
        for file, extent in self._mosaic.tiles:
            source = window.shift(-extent.top, -extent.left).clip(extent[2:])
            if source.height and source.width:
                pixels = self._open_tile(file).read(source, indices)
                slices = source.shift(extent.top - window.top, extent.left - window.left).slices
                values[slices], valid[slices] = pixels.values, True if pixels.valid is None else pixels.valid
        return Pixels(values).restrict(valid)

    def _open_tile(self, file: Location) -> Any:
        if file not in self._open_tiles:
            if len(self._open_tiles) >= MAX_OPEN_TILES:
                self._close_tiles()
            self._open_tiles[file] = self._open_raster(file)
        return self._open_tiles[file]

    def _close_tiles(self) -> None:
        while self._open_tiles:
            self._open_tiles.popitem()[1].close()


class StackDecoder:
    """Resamples each layer once, from its own resolution to the requested size."""

    dataset: Any = None
    block_size: Size | None
    georeference: Georeference

    def __init__(self, stack: BandStack, open_raster: RasterOpener, resources: ExitStack) -> None:
        self.layers = [resources.enter_context(open_raster(layer)) for layer in stack.layers]
        self._bands = [(layer, index) for layer in self.layers for index in range(layer.layout.band_count)]
        if len(self._bands) != len(stack.bands):
            raise InputError(f"The files of {stack} have {len(self._bands)} bands; expected {len(stack.bands)}.")
        grid_layers = [self._bands[index][0] for index in stack.grid_indices] or self.layers
        self._finest = finest = max(grid_layers, key=lambda layer: layer.size)
        self._misaligned_layers = [layer for layer in self.layers if not _has_same_extent(layer, finest)]
        for layer in grid_layers:
            self._check_extent(layer)
        self.size, self.georeference, self.block_size = finest.size, finest.georeference, finest.block_size
        self.bands, self.dtype = stack.bands, np.result_type(*(layer.dtype for layer in self.layers))
        self.layout = BandLayout(stack.bands, next(filter(None, (layer.layout.sensor for layer in self.layers)), None))
        nodata_values = {next(iter(layer.nodata_values), None) for layer in self.layers}
        self.nodata = nodata_values.pop() if len(nodata_values) == 1 else None
        self.units: Units | None = None
        if any(layer.units for layer in grid_layers):
            units = [layer.units.take([index]) if layer.units else Units((1,), (0,)) for layer, index in self._bands]
            self.units = Units(*map(tuple, np.concatenate(units, axis=1).tolist()))

    def read(self, window: Window, indices: Sequence[int], size: Size | None = None) -> Pixels:
        runs = []
        for layer, bands in groupby((self._bands[index] for index in indices), lambda band: band[0]):
            self._check_extent(layer)
            runs.append(layer.read(window, [index for _, index in bands], size or self.size))
        values = np.concatenate([run.values for run in runs], axis=-1, dtype=self.dtype)
        if all(run.valid is None for run in runs):
            return Pixels(values)
        masks = [np.ones(run.values.shape, bool) if run.valid is None else run.valid for run in runs]
        return Pixels(values, np.concatenate(masks, axis=-1))

    def _check_extent(self, layer: Any) -> None:
        if layer in self._misaligned_layers:
            raise InputError(f"{layer} and {self._finest} do not have the same extent in the same coordinate system.")


def _has_same_extent(raster: Any, reference: Any) -> bool:
    """Return whether the corners of two rasters agree within a pixel of `raster`."""
    corners = np.array([[0, 1, 0], [0, 0, 1]])
    expected, reference_corners = (corners * np.array(each.size[::-1])[:, None] for each in (raster, reference))
    actual = ~raster.georeference.transform @ reference.georeference.transform @ tuple(reference_corners)
    return bool(raster.georeference.crs == reference.georeference.crs and abs(actual - expected).max() <= 0.75)
