"""8-bit RGB thumbnails of chips of any dtype and band count."""

from collections.abc import Callable

import numpy as np

from satclf.data.chips import Chips
from satclf.raster import find_rgb_indices, is_valid_value, resize_image


def create_thumbnail_renderer(chips: Chips, max_size: int) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from chip indices to uint8 images of shape (count, height, width, 3), within `max_size`.

    They are in true colour if the band names allow it. Any dtype but uint8 is stretched between the 2nd and 98th
    percentiles of all the chips, so that brightness is comparable. Missing values are black.
    """
    height, width, band_count = chips.shape
    default_bands = [3, 2, 1] if band_count >= 10 else np.minimum([2, 1, 0], band_count - 1)
    display_bands = find_rgb_indices(chips.bands, band_count, chips.store.spec.sensor) or default_bands
    scale, lower, upper = min(1, max_size / max(height, width)), np.zeros(3), np.full(3, 255.0)
    if chips.dtype != "uint8":
        sample = _mask_invalid_values(chips.sample(128).values()[:, ::2, ::2][..., display_bands]).reshape(-1, 3)
        lower, upper = np.nanpercentile(sample, [2, 98], axis=0) if np.isfinite(sample).any() else np.zeros((2, 3))
    lower, gain = lower.astype("float32"), (255 / np.where(upper > lower, upper - lower, 1)).astype("float32")

    def render_thumbnails(indices: np.ndarray) -> np.ndarray:
        values = (_mask_invalid_values(chips[indices].detach().values()[..., display_bands]) - lower) * gain
        images = np.nan_to_num(values).clip(0, 255).astype("uint8")
        size = max(1, round(height * scale)), max(1, round(width * scale))
        return np.stack([resize_image(image, size) for image in images])

    return render_thumbnails


def _mask_invalid_values(values: np.ndarray) -> np.ndarray:
    floats = values.astype("float32")
    return np.where(is_valid_value(floats), floats, np.nan)


def tile_horizontally(images: np.ndarray, column_count: int) -> np.ndarray:
    """Concatenate `images` into one row on a white background, padded to `column_count` images."""
    row = np.pad(images, [(0, column_count - len(images)), (0, 0), (0, 2), (0, 0)], constant_values=255)
    return np.concatenate(list(row), axis=1)
