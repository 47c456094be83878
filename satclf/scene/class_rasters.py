"""A raster of class values from any program, read by blocks."""

import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import rasterio
from rasterio.enums import ColorInterp

from satclf.raster import File, Raster, Window, is_valid_value, list_files, resolve_path
from satclf.raster.decoders import detect_driver, open_dataset
from satclf.raster.vrt import is_vrt, open_vrt
from satclf.scene.class_names import read_class_names
from satclf.scene.pixel_areas import PixelAreas
from satclf.utils import InputError, PathLike

BLOCK_LENGTH, MAX_BLOCK_WIDTH = 1024, 16_384
GDAL_CACHE_BYTES = 2**26  # By default the cache grows to 5% of the memory.
MAX_CLASS_COUNT = 1000


class ClassBlock(NamedTuple):
    """Class indices, with -1 for nodata, and pixel areas. Both have the shape (height, width)."""

    classes: np.ndarray
    areas: np.ndarray


class ClassRaster:
    """An open class raster with its class totals, which take one pass. Values with the same name are one class.

    Attributes:
        names: The class name of each value.
        classes: The distinct names, in the map's order. A declared class may have no pixel.
        windows: The blocks that cover the raster.
        block_areas: Of shape (block_count, class_count), in km² if `has_km2`, and otherwise in pixels.
        pixel_counts: Of shape (class_count,).
    """

    def __init__(self, file: File, raster: Raster, dataset: Any, nodata: float | None) -> None:
        self.raster, self.georeference, self._file, self._dataset = raster, raster.georeference, file, dataset
        self.paths = [os.path.abspath(source.path) for source in list_files(file)]
        self._nodata_values = [value for value in (dataset.nodata, nodata) if value is not None]
        self._pixel_areas = PixelAreas(self.georeference, raster.size)
        self.has_km2, self.windows = self._pixel_areas.is_known, _list_windows(dataset)
        pixel_counts, block_areas = self._count_values()
        names = read_class_names(dataset, file, pixel_counts)
        self.names = {value: name for value, name in names.items() if value not in self._nodata_values}
        self.classes = list(dict.fromkeys(self.names.values()))
        self._index_by_value = {value: self.classes.index(name) for value, name in self.names.items()}
        self.pixel_counts = self._sum_by_class(pixel_counts).astype(int)
        self.block_areas = np.array([self._sum_by_class(areas) for areas in block_areas])
        self.areas: np.ndarray = self.block_areas.sum(axis=0)
        if not self.areas.any():
            raise InputError(f"{file} has no valid pixel. Check its nodata value and its mask.")

    def __str__(self) -> str:
        return str(self._file)

    @property
    def fingerprint(self) -> str:
        """An identifier that survives recompression and the renaming of classes, but not reclassification."""
        counts = sorted(filter(None, self.pixel_counts.tolist()))
        return f"map-{hashlib.sha256(str(counts).encode()).hexdigest()[:8]}"

    def read_block(self, window: Window) -> ClassBlock:
        codes, values, areas = self._read_values(window)
        return ClassBlock(np.array([-1, *map(self._index_by_value.get, values)])[codes], areas)

    def _read_values(self, window: Window) -> tuple[np.ndarray, list[int], np.ndarray]:
        """Return 1-based indices into the distinct values, with 0 for nodata; those values; and the pixel areas."""
        try:
            pixels = self._dataset.read(1, window=rasterio.windows.Window.from_slices(*window.slices), masked=True)
        except rasterio.errors.RasterioError as error:
            raise InputError(f"{self} cannot be read ({error.__cause__ or error}).") from error
        valid = ~np.ma.getmaskarray(pixels)
        for nodata in self._nodata_values:  # GDAL ignores the nodata value of a file that has a mask too.
            valid &= pixels.data != nodata
        if pixels.dtype.kind == "f":
            valid &= is_valid_value(pixels.data)
        valid_codes, values = pd.factorize(pixels.data[valid])
        if len(fractions := values[values % 1 != 0]):
            raise InputError(f"{self} has the value {fractions[0]:g}, but classes are integers. Pass the class map.")
        codes = np.zeros(valid.shape, int)
        codes[valid] = valid_codes + 1
        areas = self._pixel_areas.measure_window(window, valid) if len(values) else np.zeros(valid.shape)
        return codes, list(map(int, values)), areas

    def _count_values(self) -> tuple[Counter[int], list[dict[int, float]]]:
        """Return the pixel count of each value, and its area in each block."""
        pixel_counts, block_areas = Counter[int](), []
        for window in self.windows:
            codes, values, areas = self._read_values(window)
            pixel_counts.update(dict(zip(values, np.bincount(codes.ravel())[1:].tolist(), strict=True)))
            block_areas.append(dict(zip(values, np.bincount(codes.ravel(), areas.ravel())[1:].tolist(), strict=True)))
            if len(pixel_counts) > MAX_CLASS_COUNT:
                raise InputError(f"{self} has more than {MAX_CLASS_COUNT:,} distinct values. Pass the class map.")
        return pixel_counts, block_areas

    def _sum_by_class(self, totals: dict[int, Any]) -> np.ndarray:
        indices = np.array([self._index_by_value[value] for value in totals], int)
        return np.bincount(indices, list(totals.values()), len(self.classes))


@contextmanager
def open_class_raster(path: PathLike, nodata: float | None = None) -> Iterator[ClassRaster]:
    """Open a raster of one band. `nodata` is invalid, beside the file's own nodata value and mask."""
    file = resolve_path(path)
    if not isinstance(file, File) or not (is_vrt(file) or detect_driver(file)):
        raise InputError(f"The map {file} is not a TIFF, JPEG 2000, PNG or .vrt file. Convert it with gdal_translate.")
    with rasterio.Env(GDAL_CACHEMAX=GDAL_CACHE_BYTES), Raster(file) as raster, ExitStack() as resources:
        # `Raster` would return the colours of a colour table, not its indices.
        try:
            dataset = (
                open_vrt(file, resources) if is_vrt(file) else open_dataset(file, detect_driver(file) or "", resources)
            )
        except rasterio.errors.RasterioError as error:
            raise InputError(f"{file} cannot be read ({error}).") from error
        if dataset.subdatasets or dataset.colorinterp[1:] not in ((), (ColorInterp.alpha,)):
            raise InputError(
                f"{file} has {len(dataset.subdatasets) or dataset.count} bands, as an image or a map of tags has, but "
                "a class map has one. To assess one band, extract it with gdal_translate -b."
            )
        yield ClassRaster(file, raster, dataset, nodata)


def _list_windows(dataset: Any) -> list[Window]:
    """Return blocks of about `BLOCK_LENGTH`² pixels, which are wide where the file is stored in strips."""
    width = min(max(dataset.block_shapes[0][1], BLOCK_LENGTH), MAX_BLOCK_WIDTH)
    height = BLOCK_LENGTH**2 // width
    return [
        Window(top, left, height, width).clip(dataset.shape)
        for top in range(0, dataset.height, height)
        for left in range(0, dataset.width, width)
    ]
