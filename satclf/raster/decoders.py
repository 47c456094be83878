"""One decoder per file format, chosen by content."""

import io
import os
import re
import struct
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import IO, Any

import imagecodecs
import numpy as np
import rasterio
import simplejpeg
from PIL import Image
from rasterio.enums import ColorInterp, MaskFlags

from satclf.raster.bands import GREY, RGB, get_default_band_names
from satclf.raster.filesystem import File
from satclf.raster.pixels import Pixels, Size, Window
from satclf.utils import InputError

MAX_DECODED_PIXELS = 16_384**2  # Of a JPEG or PNG, which cannot be decoded by windows.
MAX_PAGE_COUNT = 512  # Of a TIFF with a band on each page.
# By EXIF orientation: whether to transpose, then the row step and the column step.
EXIF_TRANSFORMS = {
    2: (False, 1, -1), 3: (False, -1, -1), 4: (False, -1, 1),
    5: (True, 1, 1), 6: (True, 1, -1), 7: (True, -1, -1), 8: (True, -1, 1),
}  # fmt: skip
JPEG_SEGMENT_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")
GDAL_SIGNATURES = {
    "GTiff": (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"),
    "JP2OpenJPEG": (b"\0\0\0\x0cjP  ",),
    "PNG": (b"\x89PNG\r\n\x1a\n",),
}

# Chips need no coordinates. A filter per call would not work, since threads share the filters.
warnings.filterwarnings("ignore", category=rasterio.errors.NotGeoreferencedWarning, module="rasterio")


class ArrayDecoder:
    """An image that `decode` returns whole, once. A channel after its bands is alpha; a masked array is masked."""

    dataset: Any = None
    nodata: float | None = None

    def __init__(self, size: Size, bands: tuple[str, ...], dtype: Any, decode: Callable[[], np.ndarray]) -> None:
        self.size, self.bands, self.dtype, self._decode = size, bands, np.dtype(dtype), decode

    @cached_property
    def _array(self) -> np.ndarray:
        return self._decode()

    def read(self, window: Window, indices: Sequence[int]) -> Pixels:
        array = self._array[window.slices]
        values = array if tuple(indices) == tuple(range(array.shape[-1])) else array[..., list(indices)]
        if isinstance(values, np.ma.MaskedArray):
            return Pixels(values.data).restrict(~np.ma.getmaskarray(values))
        return Pixels(values) if array.shape[-1] == len(self.bands) else Pixels(values).restrict(array[..., -1:] > 0)


class GdalDecoder:
    """A TIFF or JPEG 2000 file. It reads windows at full resolution, so overviews never affect the values."""

    def __init__(self, dataset: Any) -> None:
        if "complex" in dataset.dtypes[0]:
            raise ValueError("complex values; take their amplitude first")
        self.dataset, self.size, self.dtype = dataset, dataset.shape, np.dtype(dataset.dtypes[0])
        # Sentinel-2's JPEG 2000 files have 0 outside the swath without declaring it.
        self.nodata = 0 if dataset.nodata is None and dataset.driver == "JP2OpenJPEG" else dataset.nodata
        self._nodata_by_band = None
        if len(set(map(str, dataset.nodatavals))) > 1:  # Only a VRT has a value for each band.
            self.nodata, self._nodata_by_band = None, np.array(dataset.nodatavals, float)
        colours, self._palette = tuple(colour.name for colour in dataset.colorinterp), None
        mask_flags = dataset.mask_flag_enums[0]
        self._has_mask = mask_flags == [MaskFlags.per_dataset]  # GDAL's mask from an alpha tag is not trusted.
        if colours[0] == ColorInterp.palette.name:
            self._palette = np.array([colour[:3] for _, colour in sorted(dataset.colormap(1).items())], "uint8")
            self.bands: tuple[str, ...] = RGB
            self.dtype, self.nodata, self._has_mask = np.dtype("uint8"), None, MaskFlags.all_valid not in mask_flags
        elif dataset.count == 4 and dataset.tags(ns="IMAGE_STRUCTURE").get("SOURCE_COLOR_SPACE") == "CMYK":
            self.bands = RGB  # GDAL converts it to RGBA.
        elif all(dataset.descriptions) and len(set(dataset.descriptions)) == dataset.count:
            self.bands = tuple(dataset.descriptions)
        elif dataset.count == 1 and self.dtype == "uint8":
            self.bands = GREY
        else:  # GDAL tags any four 8-bit bands as RGBA, so colour tags are trusted only on three.
            self.bands = colours if sorted(colours) == sorted(RGB) else get_default_band_names(dataset.count)

    def read(self, window: Window, indices: Sequence[int]) -> Pixels:
        gdal_window = rasterio.windows.Window(window.left, window.top, window.width, window.height)
        if self._palette is None:
            values = self.dataset.read([index + 1 for index in indices], window=gdal_window).transpose(1, 2, 0)
        else:
            values = self._palette[:, list(indices)].take(self.dataset.read(1, window=gdal_window), 0, mode="clip")
        pixels = Pixels(values)
        if self._nodata_by_band is not None:
            pixels = pixels.restrict(values != self._nodata_by_band[list(indices)])
        if self._has_mask:
            pixels = pixels.restrict(self.dataset.read_masks(1, window=gdal_window)[..., None] > 0)
        return pixels


class PagedTiffDecoder(GdalDecoder):
    """A TIFF with a band on each page."""

    def __init__(self, dataset: Any, resources: ExitStack) -> None:
        super().__init__(dataset)
        page_count, (height, width) = len(dataset.subdatasets), dataset.shape
        if page_count > MAX_PAGE_COUNT:
            raise ValueError(f"{page_count:,} pages, past the limit of {MAX_PAGE_COUNT}; save its bands in one page")
        if 2 * width <= min(page_count, height):  # tifffile stores (height, width, bands) so by default.
            raise ValueError(f"{page_count} pages of {width}×{height}, which may be rows; save its bands in one page")
        with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):
            self._pages = [rasterio.open(name, driver="GTiff") for name in dataset.subdatasets]
        for page in self._pages:
            resources.callback(page.close)
        if len(self.bands) > 1 or {(page.shape, page.dtypes) for page in self._pages} != {(self.size, dataset.dtypes)}:
            raise ValueError(f"{page_count} pages that are not one band each, of one size and dtype; save one page")
        self.bands = get_default_band_names(page_count)

    def read(self, window: Window, indices: Sequence[int]) -> Pixels:
        gdal_window = rasterio.windows.Window(window.left, window.top, window.width, window.height)
        return Pixels(np.dstack([self._pages[index].read(1, window=gdal_window) for index in indices]))


def open_decoder(file: File, resources: ExitStack) -> ArrayDecoder | GdalDecoder:
    """Read the header of `file`. Whatever must stay open is added to `resources`."""
    stream = resources.enter_context(file.open())
    header = stream.read(32)
    if header.startswith(b"\xff\xd8"):
        decoder = _open_jpeg(header + stream.read())
    elif header.startswith(GDAL_SIGNATURES["PNG"]):
        decoder = _open_png(header, stream)
    elif driver := _match_signature(header):
        dataset = open_dataset(file, driver, resources)
        return PagedTiffDecoder(dataset, resources) if dataset.subdatasets else GdalDecoder(dataset)
    else:
        raise InputError(f"{file} is {'not a JPEG, PNG or TIFF image' if header else 'empty'}.")
    height, width = decoder.size
    if height * width > MAX_DECODED_PIXELS:
        raise InputError(
            f"{file} is {width:,}×{height:,} pixels, past the limit of {MAX_DECODED_PIXELS:,} for a JPEG or PNG. "
            "Convert it to a tiled GeoTIFF."
        )
    return decoder


def detect_driver(file: File) -> str | None:
    """Return the GDAL driver of a TIFF, JPEG 2000 or PNG file, by its content."""
    with file.open() as stream:
        return _match_signature(stream.read(32))


def _match_signature(header: bytes) -> str | None:
    return next((driver for driver, prefixes in GDAL_SIGNATURES.items() if header.startswith(prefixes)), None)


def get_gdal_path(file: File, resources: ExitStack) -> str:
    if file.content is not None:
        return str(resources.enter_context(rasterio.MemoryFile(file.content)).name)
    path = os.path.abspath(file.path)
    return f"/vsizip/{{{path}}}/{file.member}" if file.member else path


def open_dataset(file: File, driver: str, resources: ExitStack) -> Any:
    """Open `file` with one GDAL driver, since another could follow references to other files or URLs."""
    location = get_gdal_path(file, resources)
    with rasterio.Env(GDAL_DISABLE_READDIR_ON_OPEN="TRUE"):  # GDAL would list the directory for every chip.
        dataset = rasterio.open(location, driver=driver)
    resources.callback(dataset.close)
    return dataset


def _open_jpeg(content: bytes) -> ArrayDecoder:
    height, width, colour_space, _ = simplejpeg.decode_jpeg_header(content, strict=False)
    is_grey = colour_space == "Gray"
    # Viewers and labelling tools apply the EXIF orientation, so boxes refer to the transformed image.
    orientation = Image.open(io.BytesIO(content)).getexif().get(0x0112, 1) if b"Exif\0\0" in content[:128] else 1
    is_transposed, row_step, column_step = EXIF_TRANSFORMS.get(orientation, (False, 1, 1))

    def decode_jpeg() -> np.ndarray:
        # Strict decoding also rejects harmless padding, so truncation is detected by a missing end marker.
        if content.find(b"\xff\xd9", _find_jpeg_scan(content)) < 0:
            raise ValueError("a truncated JPEG")
        pixels: np.ndarray = simplejpeg.decode_jpeg(content, "GRAY" if is_grey else "RGB", strict=False)
        return (pixels.swapaxes(0, 1) if is_transposed else pixels)[::row_step, ::column_step]

    size = (width, height) if is_transposed else (height, width)
    return ArrayDecoder(size, GREY if is_grey else RGB, "uint8", decode_jpeg)


def _find_jpeg_scan(content: bytes) -> int:
    """Return the offset of the first scan. Thumbnails before it and data after the image have markers too."""
    offset = 2
    while (marker := JPEG_SEGMENT_MARKER.search(content, offset)) and marker[0] != b"\xff\xda":
        offset = marker.end() + int.from_bytes(content[marker.end() : marker.end() + 2])
    return offset


def _open_png(header: bytes, stream: IO[bytes]) -> ArrayDecoder:
    width, height, bit_depth, colour_type = struct.unpack_from(">IIBB", header, 16)

    def decode_png() -> np.ndarray:
        try:
            return np.atleast_3d(imagecodecs.png_decode(header + stream.read()))
        except imagecodecs.PngError:
            raise ValueError("a damaged PNG") from None

    bands = RGB if colour_type & 2 else GREY
    return ArrayDecoder((height, width), bands, "uint16" if bit_depth == 16 else "uint8", decode_png)
