"""Writing one chip so that `Raster` reads it back unchanged."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import rasterio
from PIL import Image

from satclf.raster.bands import RGB
from satclf.raster.pixels import Pixels
from satclf.raster.units import Units
from satclf.utils import write_atomically


def write_chip(
    stem: Path, pixels: Pixels, bands: Sequence[str], nodata: float | None = None, units: Units | None = None
) -> str:
    """Write a PNG, or a TIFF where a PNG would lose information, and return its path."""
    values, valid = pixels
    is_png = tuple(bands) == RGB and values.dtype == "uint8" and nodata is None and valid is None and not units
    path, (height, width, band_count) = stem.with_suffix(".png" if is_png else ".tif"), values.shape
    with write_atomically(path) as temporary_path:
        if is_png:
            Image.fromarray(values).save(temporary_path)
            return str(path)
        with rasterio.open(
            temporary_path, "w", "GTiff", width, height, band_count, dtype=values.dtype, nodata=nodata
        ) as dataset:
            dataset.write(np.moveaxis(values, -1, 0))
            dataset.descriptions = tuple(bands)
            if valid is not None:
                dataset.write_mask(valid.any(axis=-1))
            if units:
                dataset.scales, dataset.offsets = units
    return str(path)
