"""Label-preserving perturbations of chips, which measure robustness."""

from collections.abc import Callable, Iterator

import numpy as np
from simplejpeg import decode_jpeg, encode_jpeg

from satclf import data
from satclf.raster import is_valid_value

PERTURBATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda values: values,
    "brightness -20%": lambda values: values * 0.8,
    "brightness +20%": lambda values: values * 1.2,
    "contrast -20%": lambda values: _scale_contrast(values, 0.8),
    "contrast +20%": lambda values: _scale_contrast(values, 1.2),
    "JPEG quality 75": lambda values: np.stack([_apply_jpeg_compression(chip, 75) for chip in values]),
    "rotation": lambda values: np.rot90(values, 1 if values.shape[1] == values.shape[2] else 2, axes=(1, 2)),
}


def apply_perturbations(chips: data.Chips) -> Iterator[tuple[str, data.Chips]]:
    """Yield each name in `PERTURBATIONS` and the perturbed chips, clipped to their dtype. Nodata is preserved."""
    values = chips.values().astype("float32")
    values[~is_valid_value(values)] = np.nan
    for name, perturb in PERTURBATIONS.items():
        pixels = perturb(values)
        if chips.dtype.kind in "ui":
            pixels = np.rint(pixels).clip(np.iinfo(chips.dtype).min, np.iinfo(chips.dtype).max)
            pixels = pixels if np.isnan(pixels).any() else pixels.astype(chips.dtype)
        yield name, data.from_arrays(pixels, bands=chips.bands).with_labels(chips.labels, chips.classes)


def _scale_contrast(values: np.ndarray, factor: float) -> np.ndarray:
    valid_counts = (~np.isnan(values)).sum(axis=(1, 2), keepdims=True)
    mean = np.nansum(values, axis=(1, 2), keepdims=True) / np.maximum(valid_counts, 1)
    return np.asarray(mean + (values - mean) * factor, "float32")


def _apply_jpeg_compression(chip: np.ndarray, quality: int) -> np.ndarray:
    """Encode and decode 8-bit RGB as one image. Other chips are rescaled to 8 bits and encoded band by band."""
    pixels = np.nan_to_num(chip)
    if chip.shape[-1] == 3 and np.array_equal(pixels, pixels.clip(0, 255).round()):
        decoded = decode_jpeg(encode_jpeg(pixels.astype("uint8", order="C"), quality, "RGB", "420"))
    else:
        offset, scale = pixels.min(axis=(0, 1)), np.maximum(np.ptp(pixels, axis=(0, 1)) / 255, 1e-12)
        bands = np.moveaxis(np.rint((pixels - offset) / scale), -1, 0)[..., None].astype("uint8", order="C")
        decoded_bands = [decode_jpeg(encode_jpeg(band, quality, "GRAY", "Gray"), "GRAY") for band in bands]
        decoded = offset + scale * np.concatenate(decoded_bands, axis=-1)
    return np.where(np.isnan(chip), np.nan, decoded).astype("float32")
