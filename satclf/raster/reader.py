"""`Raster`: the one reader of chips and scenes."""

import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, Self

import numpy as np
import rasterio
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags

from satclf.raster.bands import BandLayout, Bands, detect_sensor, get_default_band_names, parse_sensor
from satclf.raster.composite import MosaicDecoder, StackDecoder
from satclf.raster.decoders import ArrayDecoder, GdalDecoder, open_dataset, open_decoder
from satclf.raster.filesystem import ARCHIVE_ERRORS, File
from satclf.raster.geo_array import GeoArray
from satclf.raster.georeferencing import Georeference
from satclf.raster.locations import BandStack, Location, Mosaic
from satclf.raster.pixels import Pixels, Size, Window, is_valid_value
from satclf.raster.resampling import resample_window
from satclf.raster.units import Units, read_units
from satclf.raster.vrt import is_vrt, open_vrt
from satclf.utils import InputError

ALPHA_SAMPLE_PIXELS, ALPHA_SAMPLE_ROWS = 2**20, 32  # A larger raster is sampled by rows.


@dataclass(frozen=True)
class ReadOptions:
    """What the user states about the files, as `satclf.data.load` documents it."""

    bands: Bands | None = None
    band_names: Sequence[str] | None = None
    resolution: float | None = None
    nodata: float | None = None
    scale: float | Sequence[float] | None = None
    offset: float | Sequence[float] | None = None
    sensor: str | None = None

    def __post_init__(self) -> None:
        if self.resolution is not None and not 0 < self.resolution < np.inf:
            raise InputError(f"A resolution must be metres per pixel above 0, but is {self.resolution}.")
        if self.scale is not None and not (np.isfinite(self.scale) & np.not_equal(self.scale, 0)).all():
            raise InputError(f"scale must be finite and not 0, but is {self.scale}.")
        if self.offset is not None and not np.isfinite(self.offset).all():
            raise InputError(f"offset must be finite, but is {self.offset}.")

    @property
    def has_units(self) -> bool:
        return self.scale is not None or self.offset is not None


class Raster:
    """An open image file, set of files, or array of shape (height, width, bands). One thread at a time may read it.

    Any fault of a file raises an `InputError` that names it. It pickles as its source and options.
    """

    def __init__(self, source: Location | GeoArray | np.ndarray, options: ReadOptions | None = None) -> None:
        self.source, self.options, self._resources = source, options or ReadOptions(), ExitStack()
        self._decoder: ArrayDecoder | GdalDecoder | GeoArray | MosaicDecoder | StackDecoder
        if isinstance(source, GeoArray):
            self._decoder = source
        elif isinstance(source, np.ndarray):
            bands = get_default_band_names(source.shape[-1])
            self._decoder = ArrayDecoder(source.shape[:2], bands, source.dtype, lambda: source)
        else:
            with self._wrap_decode_errors(), ExitStack() as resources:
                if isinstance(source, Mosaic):
                    self._decoder = MosaicDecoder(source, Raster, resources)
                elif isinstance(source, BandStack):
                    open_layer = partial(Raster, options=ReadOptions(nodata=self.options.nodata))
                    self._decoder = StackDecoder(source, open_layer, resources)
                elif is_vrt(source):
                    self._decoder = GdalDecoder(open_vrt(source, resources))
                else:
                    self._decoder = open_decoder(source, resources)
                self._resources = resources.pop_all()
        self.size: Size = self._decoder.size
        self.dtype, self._dataset = self._decoder.dtype, self._decoder.dataset
        # These decoders state their own layout, units and georeference.
        self._composite = self._decoder if isinstance(self._decoder, GeoArray | MosaicDecoder | StackDecoder) else None
        self.nodata_values = [value for value in (self._decoder.nodata, self.options.nodata) if value is not None]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Raster, (self.source, self.options)

    def __str__(self) -> str:
        return "The array" if isinstance(self.source, np.ndarray) else str(self.source)

    def close(self) -> None:
        self._resources.close()

    def set_default_nodata(self, nodata: float | None) -> None:
        """Treat `nodata` as invalid in each file for which neither it nor the options declare a value."""
        for raster in self._decoder.layers if isinstance(self._decoder, StackDecoder) else [self]:
            raster.nodata_values = raster.nodata_values or ([] if nodata is None else [nodata])

    @property
    def block_size(self) -> Size | None:
        """The size of the blocks that are decoded independently, or None if the image is decoded whole."""
        if self._composite:
            return self._composite.block_size
        return None if self._dataset is None else self._dataset.block_shapes[0]

    @property
    def may_have_invalid_pixels(self) -> bool:
        """False if the header shows that every pixel is valid."""
        if not isinstance(self._decoder, GdalDecoder) or self.dtype.kind == "f" or self.nodata_values:
            return True
        return any(flags != [MaskFlags.all_valid] for flags in self._dataset.mask_flag_enums) or self.layout.has_alpha

    @cached_property
    def layout(self) -> BandLayout:
        sensor = parse_sensor(self.options.sensor) if self.options.sensor else None
        if self._composite:
            return self._composite.layout._replace(sensor=sensor or self._composite.layout.sensor)
        if self._dataset is None:
            return BandLayout(self._decoder.bands, sensor)
        with self._wrap_decode_errors():
            return BandLayout(self._decoder.bands, sensor or detect_sensor(str(self)), self._detect_alpha())

    @cached_property
    def units(self) -> Units | None:
        """The units of every band, from the options or else the file. None if neither states them."""
        units = self._composite.units if self._composite else None
        if self._dataset and isinstance(self.source, File):
            with self._wrap_decode_errors():
                units = read_units(self._dataset, self.source)
            if units and len(units.scale) == 1:  # The first page of a TIFF declares them for all.
                units = units.take([0] * len(self._decoder.bands))
        stated, band_count = (self.options.scale, self.options.offset), len(self._decoder.bands)
        if not self.options.has_units:
            return units
        scale, offset = (
            default if value is None else value for value, default in zip(stated, units or (1, 0), strict=True)
        )
        if not {np.asarray(scale).size, np.asarray(offset).size} <= {1, band_count}:
            raise InputError(
                f"scale and offset must be one number, or one for each of the {band_count} bands of {self}."
            )
        return Units.create(scale, offset, band_count)

    @cached_property
    def georeference(self) -> Georeference:
        if self._composite:
            return self._composite.georeference
        if self._dataset is not None:
            return Georeference.from_dataset(self._dataset)
        if isinstance(self.source, File) and self.source.has_sidecar():
            for driver in ("PNG", "JPEG"):
                with suppress(rasterio.RasterioIOError), ExitStack() as resources:
                    if (dataset := open_dataset(self.source, driver, resources)).shape == self.size:
                        return Georeference.from_dataset(dataset)
        return Georeference()

    @property
    def pixel_size(self) -> np.ndarray | None:
        """The ground height and width in metres of the central pixel, or None if they are unknown."""
        if self.options.resolution:
            return np.full(2, self.options.resolution)
        if not self.georeference.is_on_earth:
            return None
        pixel_size = self.georeference.measure_pixels(*np.divide(self.size, 2))[:, 0]
        return pixel_size if np.isfinite(pixel_size).all() else None

    def read(
        self,
        window: Window | None = None,
        indices: Sequence[int] | None = None,
        size: Size | None = None,
        padding: Literal["edge", "symmetric"] = "edge",
    ) -> Pixels:
        """Return stored values and their validity.

        Args:
            window: By default, the whole raster.
            indices: The bands to read, by default all but alpha. Alpha masks the others unless it is among them.
            size: Read as if the raster were resampled to this size, to which `window` then refers.
            padding: How `np.pad` fills the part of `window` that is outside the raster.
        """
        size, indices = size or self.size, indices or range(self.layout.band_count)
        inside = window.clip(size) if window else Window(0, 0, *size)
        with self._wrap_decode_errors():
            if isinstance(self._decoder, StackDecoder):
                pixels = self._decoder.read(inside, indices, size)
            elif size == self.size:
                pixels = self._read_native(inside, indices)
            else:
                pixels = resample_window(lambda source: self._read_native(source, indices), self.size, size, inside)
        if window in (None, inside):
            return pixels
        widths = [
            (inner.start - outer.start, outer.stop - inner.stop)
            for inner, outer in zip(inside.slices, window.slices, strict=True)
        ]
        return pixels.apply(lambda array: np.pad(array, [*widths, (0, 0)], padding))

    def _read_native(self, window: Window, indices: Sequence[int]) -> Pixels:
        pixels = self._decoder.read(window, indices)
        if self.dtype.kind == "f":
            pixels = pixels.restrict(is_valid_value(pixels.values))
        for nodata in filter(is_valid_value, self.nodata_values):
            pixels = pixels.restrict(pixels.values != nodata)
        if self.layout.has_alpha and (alpha_index := len(self.layout.names) - 1) not in indices:
            pixels = pixels.restrict(self._decoder.read(window, [alpha_index]).values > 0)
        return pixels

    def _detect_alpha(self) -> bool:
        """Decide by the values, since GDAL tags the fourth of any four 8-bit bands as alpha, near-infrared too."""
        dataset, (height, width) = self._dataset, self.size
        if dataset.colorinterp[-1] != ColorInterp.alpha or dataset.count != len(self._decoder.bands):
            return False
        description = (dataset.descriptions[-1] or "").casefold()
        if description == "alpha" or re.fullmatch(r"nir.*|near.*|b\d+a?", description):
            return description == "alpha"
        step = height if height * width <= ALPHA_SAMPLE_PIXELS else 1
        tops = range(0, height, max(step, height // ALPHA_SAMPLE_ROWS))
        sample = np.concatenate(
            [self._decoder.read(Window(top, 0, step, width), [0, dataset.count - 1])[0] for top in tops]
        )
        if not (nonzero := sample[..., 1][sample[..., 1] > 0]).size:  # Wholly transparent, or water in near-infrared.
            return bool(np.ptp(sample[..., 0]) == 0)
        return bool(np.mean((nonzero == 255) | (nonzero == 65_535)) > 0.5)

    @contextmanager
    def _wrap_decode_errors(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except (OSError, ValueError, struct.error, Image.DecompressionBombError, *ARCHIVE_ERRORS) as error:
            raise InputError(f"{self} cannot be read ({error.__cause__ or error}).") from error
