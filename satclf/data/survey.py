"""Choosing the size, bands, dtype and units that a source's chips have in common."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from satclf.data.sources import ArraySource, ChipSource
from satclf.raster import GREY, RGB, BandLayout, File, Raster, ReadOptions, Size, Units
from satclf.spec import ChipSpec
from satclf.utils import InputError, emit_notice

SURVEYED_FILE_COUNT = 256


class Header(NamedTuple):
    """The properties of one raster, or the commonest ones of a source."""

    size: Size
    layout: BandLayout
    dtype: np.dtype
    units: Units | None


def survey_source(
    source: ChipSource, options: ReadOptions, size: Size | None, margin: float | None
) -> tuple[Header, ChipSpec, bool]:
    """Return the commonest header, the chips' spec, and whether a notice about resizing may still be needed.

    The sample of files does not depend on the order of the records.
    """
    locations = sorted(
        set(source.files), key=lambda each: ("" if isinstance(each, File) else type(each).__name__, each)
    )
    rasters = [source.arrays[0]] if isinstance(source, ArraySource) else locations
    headers, error_messages = [], []
    for location in rasters[:: -(-len(rasters) // SURVEYED_FILE_COUNT)]:
        try:
            with Raster(location, options) as raster:
                check_raster_size(raster, source)
                raster.layout.select(options.bands, options.band_names, raster)
                headers.append(Header(raster.size, raster.layout, raster.dtype, raster.units))
        except InputError as error:
            error_messages.append(str(error))
    if not headers:
        raise InputError(error_messages[0])
    sizes, layouts = Counter(header.size for header in headers), [header.layout for header in headers]
    has_rgb = any(layout.names == RGB for layout in layouts)
    layout = _find_commonest(
        layout._replace(names=RGB) if has_rgb and layout.names == GREY else layout for layout in layouts
    )
    dtype = _find_commonest(header.dtype for header in headers)
    dtype = np.result_type(*(header.dtype for header in headers if have_same_range(header.dtype, dtype)))
    all_units = [header.units for header in headers if header.layout.names == layout.names]
    units = _find_commonest(filter(None, all_units)) if any(all_units) else None
    if units and any(other and other.scale != units.scale for other in all_units):
        dtype = np.dtype("float32")  # Integers could not hold the converted values.
    header = Header(_choose_size(sizes), layout, dtype, units)
    size = size or source.choose_size(margin)
    if not size and len(sizes) > 1:
        report_resizing(header.size)
    indices, bands = layout.select(options.bands, options.band_names, "The data")
    spec = ChipSpec(size or header.size, tuple(bands), None, layout.names, tuple(indices), margin, sensor=layout.sensor)
    return header, spec, not size and len(sizes) == 1


def have_same_range(first: np.dtype, second: np.dtype) -> bool:
    """8-bit integers, wider integers and floats each have their own range of values."""
    return (first.itemsize == 1, first.kind == "f") == (second.itemsize == 1, second.kind == "f")


def report_resizing(size: Size) -> None:
    emit_notice(f"The chips differ in size. All are resized to {size[1]}×{size[0]}; size= (--size) chooses another.")


def check_raster_size(raster: Raster, source: ChipSource) -> None:
    height, width = raster.size
    if height * width > source.max_pixel_count:
        raise InputError(f"{raster} is {width:,}×{height:,} pixels, past the limit of {source.max_pixel_count:,}.")


def _find_commonest[T](values: Iterable[T]) -> T:
    return Counter(values).most_common(1)[0][0]


def _choose_size(sizes: Counter[Size]) -> Size:
    """Return the commonest size if a third of the rasters have it, and otherwise a square of the median length."""
    commonest_size, count = sizes.most_common(1)[0]
    length = int(np.median([max(size) for size in sizes.elements()]))
    return commonest_size if count * 3 >= sizes.total() else (length, length)
