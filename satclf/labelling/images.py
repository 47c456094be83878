"""The images on a labelling page: each chip with its surroundings, in one stretch."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from satclf.data import Chips
from satclf.data.pixel_store import PixelStore
from satclf.data.sources import WindowSource
from satclf.data.windows import list_locations, list_windows
from satclf.raster import Raster, Size, find_rgb_indices, is_valid_value, resize_image

CONTEXT_RATIO = 3  # An image spans this many chips along each axis.
MAX_IMAGE_LENGTH = 384
STRETCH_PERCENTILES, GAMMA = (1, 99), 0.7  # Vegetation and water are nearly black in a linear stretch.
MISSING_VALUE_GREY = 60
BATCH_SIZE = 128


def render_chip_images(chips: Chips) -> tuple[list[np.ndarray], int]:
    """Return a uint8 RGB image of each chip, and how many chips it spans: `CONTEXT_RATIO`, or 1 for whole files.

    All but 8-bit RGB is stretched between percentiles of all the chips, so that their brightness is comparable.
    """
    band_count, boxes = len(chips.bands), list_windows(chips)
    default_bands = [3, 2, 1] if band_count >= 10 else np.minimum([2, 1, 0], band_count - 1).tolist()
    bands = find_rgb_indices(chips.bands, band_count, chips.store.spec.sensor) or default_bands
    sample = chips.sample(256).values()[:, ::2, ::2][..., bands].reshape(-1, 3).astype("float32")
    sample = sample[is_valid_value(sample).all(axis=1)]
    lower, upper, gamma = np.zeros(3), np.full(3, 255.0), 1.0
    if len(sample) and (chips.dtype != "uint8" or band_count != 3):
        (lower, upper), gamma = np.percentile(sample, STRETCH_PERCENTILES, axis=0), GAMMA
    ratio = CONTEXT_RATIO if boxes.any(axis=1).all() else 1
    scale = min(1, MAX_IMAGE_LENGTH / ratio / max(chips.shape[:2]))
    height, width = (ratio * max(1, round(scale * length)) for length in chips.shape[:2])
    batches = (chips[start : start + BATCH_SIZE] for start in range(0, len(chips), BATCH_SIZE))
    images = []
    for batch in batches:
        for values in (
            _iter_contexts(batch, bands, (height, width)) if ratio > 1 else batch.detach().values()[..., bands]
        ):
            valid = is_valid_value(values.astype("float32"))
            colours = ((np.where(valid, values, lower) - lower) / np.where(upper > lower, upper - lower, 1)).clip(0, 1)
            image = np.where(valid.any(axis=-1, keepdims=True), (255 * colours**gamma).round(), MISSING_VALUE_GREY)
            images.append(resize_image(image.astype("uint8"), (height, width)))
    return images, ratio


def _iter_contexts(chips: Chips, bands: Sequence[int], size: Size) -> Iterator[np.ndarray]:
    """Yield these bands around each chip, with NaN outside its raster."""
    boxes, locations, store = list_windows(chips), list_locations(chips), chips.store
    padding = (boxes[:, 2:] - boxes[:, :2]) * (CONTEXT_RATIO // 2)
    boxes, (distinct_bands, order) = boxes + np.hstack([-padding, padding]), np.unique(bands, return_inverse=True)
    names, indices = (
        tuple(np.take(each, distinct_bands).tolist()) for each in (store.spec.bands, store.spec.band_indices)
    )
    spec = replace(store.spec, size=size, bands=names, band_indices=indices)
    contexts = PixelStore(WindowSource(locations, boxes), len(boxes), store.options, store.header, spec)
    contexts.is_large, raster_sizes = False, {}
    contexts.decode(np.arange(len(boxes)))  # At once, since a PNG or JPEG scene is decoded whole for every call.
    for location in dict.fromkeys(locations):
        with Raster(location) as raster:
            raster_sizes[location] = raster.size
    for row, (left, top, right, bottom) in enumerate(boxes):
        y, x = (
            np.linspace(*bounds, 2 * length + 1)[1::2]
            for bounds, length in zip([(top, bottom), (left, right)], size, strict=True)
        )
        height, width = raster_sizes[locations[row]]
        is_inside = np.outer((y >= 0) & (y < height), (x >= 0) & (x < width))
        yield np.where(is_inside[..., None], contexts.read(np.array([row])).to_array()[0][..., order], np.nan)
