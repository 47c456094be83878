"""Dividing a scene into the tiles from which chips are suggested."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import numpy as np

from satclf.data import Chips
from satclf.data.pixel_store import MAX_CHIP_LENGTH
from satclf.data.statistics import is_blank
from satclf.data.windows import create_window_records
from satclf.raster import Directory, Raster, ReadOptions, Size, Window, resolve_path
from satclf.raster.bands import parse_band_name
from satclf.raster.filesystem import is_image_name
from satclf.raster.scene_files import MAX_LAYER_COUNT, RASTER_SUFFIXES, SceneFiles, resolve_scene
from satclf.spec import ChipSpec
from satclf.utils import InputError, emit_notice, format_count

MAX_POOL_PIXELS = 2**26  # 16,384 tiles of 64×64. A larger scene is sampled.
MIN_POOL_LIMIT, MAX_POOL_LIMIT = 1000, 20_000
MAX_SCANNED_RATIO = 20  # Of the pool's limit: how many tiles are tested, if most of a large scene is nodata.
SURVEYED_FILE_COUNT = 8
MIN_VALID_FRACTION = 0.9
MIN_GAPPED_VALID_FRACTION = 0.5  # Where most tiles have gaps, as between Landsat 7's scan lines.


def is_scene(source: object, has_size: bool = True) -> bool:
    """Return whether `source` is one raster, or, given a tile size, a directory of one scene's bands or parts."""
    if not isinstance(source, str | os.PathLike) or str(source).startswith("tfds:"):
        return False
    if not isinstance(location := resolve_path(source), Directory):
        return is_image_name(str(location)) or str(location).lower().endswith((*RASTER_SUFFIXES, ".vrt"))
    if not has_size:
        return False
    names = [name for name in location.names if name.lower().endswith(RASTER_SUFFIXES)]
    if any("IMG_DATA/" in name for name in names):  # A Sentinel-2 product.
        return True
    if len(names) > MAX_LAYER_COUNT or len(set(map(posixpath.dirname, names))) != 1:
        return False
    grids: list[tuple[Size, object]] = []
    for name in names[:: 1 + len(names) // SURVEYED_FILE_COUNT]:
        with suppress(InputError), Raster(location.get_file(name)) as raster:
            if raster.georeference.is_on_earth and max(raster.size) > MAX_CHIP_LENGTH:
                return True
            if raster.georeference.is_on_earth and raster.layout.band_count == 1:
                grids.append((raster.size, raster.georeference.transform))
    if any(grids.count(grid) > max(1, len(grids) / 2) for grid in grids):  # Chips would be on different ground.
        return True
    bands = list(filter(None, map(parse_band_name, names)))
    return len(set(bands)) == len(bands) > max(1, len(names) / 3)


def tile_scene(
    scene: SceneFiles, size: int | ChipSpec, options: ReadOptions, min_count: int = 1, seed: int = 0
) -> Chips:
    """Return the scene's whole tiles that are neither nodata nor blank, or a sample of those of a large scene.

    Args:
        scene: What `satclf.scene.classify` takes.
        size: A tile's height and width in the scene's pixels, or a model's input, whose ground a tile then covers.
        options: How the scene is read.
        min_count: The sample is not limited to fewer tiles than this.
        seed: Selects the sample.
    """
    location = resolve_scene(scene, options)
    with Raster(location, options) as raster:
        height, width = tile_size = _get_tile_size(size, raster)
        row_count, column_count = raster.size[0] // height, raster.size[1] // width
        if not (cell_count := row_count * column_count):
            raise InputError(
                f"{raster} is {raster.size[1]:,}×{raster.size[0]:,} pixels, smaller than one tile of {width}×{height}. "
                "Use a smaller size= (--size)."
            )
        limit = max(min_count, int(np.clip(MAX_POOL_PIXELS // (height * width), MIN_POOL_LIMIT, MAX_POOL_LIMIT)))
        cells = np.random.default_rng(seed).choice(cell_count, min(cell_count, MAX_SCANNED_RATIO * limit), False)
        corners = np.column_stack(np.divmod(cells, column_count)) * tile_size
        tiles = np.array(list(islice(_iter_tiles(raster, corners, tile_size, limit), limit))).reshape(-1, 3)
    is_usable = tiles[:, 2] >= MIN_VALID_FRACTION
    is_usable = is_usable if is_usable.sum() > len(tiles) / 4 else tiles[:, 2] >= MIN_GAPPED_VALID_FRACTION
    if not is_usable.any():
        raise InputError(f"Every tile of {location} is nodata or blank. Check nodata= (--nodata), or reduce the size.")
    if len(tiles) == limit < cell_count or len(cells) < cell_count:
        emit_notice(f"The scene has {cell_count:,} tiles. The pool is a sample of {is_usable.sum():,} that have data.")
    elif skipped_count := cell_count - int(is_usable.sum()):
        emit_notice(f"Skipped {format_count(skipped_count, 'tile')} of {cell_count:,}: nodata or blank.")
    origins = np.unique(tiles[is_usable, :2].astype(int), axis=0)[:, ::-1]
    boxes = np.hstack([origins, origins + tile_size[::-1]])
    return Chips.from_records(create_window_records([location] * len(boxes), boxes), options)


def _get_tile_size(size: int | ChipSpec, raster: Raster) -> Size:
    if isinstance(size, ChipSpec):
        lengths = np.round(size.size / size.compute_zoom(raster.pixel_size, "scene")).astype(int).tolist()
    else:
        lengths = [size, size]
    if not all(isinstance(length, int | np.integer) and 0 < length <= MAX_CHIP_LENGTH for length in lengths):
        raise InputError(f"size= (--size) must be a whole number from 1 to {MAX_CHIP_LENGTH:,}, but is {lengths[0]}.")
    return lengths[0], lengths[1]


def _iter_tiles(raster: Raster, corners: np.ndarray, size: Size, batch_size: int) -> Iterator[np.ndarray]:
    """Yield the top, left and valid fraction of each tile that has data, in the order of `corners`."""
    band_indices = raster.layout.select(raster.options.bands, raster.options.band_names, raster)[0]
    for start in range(0, len(corners), batch_size):
        batch = corners[start : start + batch_size]
        fractions = np.zeros(len(batch))
        for index in np.lexsort(batch.T[::-1]):  # In the file's order, so that each block is decoded once.
            pixels = raster.read(Window(0, 0, *size).shift(*batch[index].tolist()), band_indices)
            if not is_blank(pixels.to_array()[None])[0]:
                fractions[index] = 1 if pixels.valid is None else pixels.valid.any(axis=-1).mean()
        yield from np.column_stack([batch, fractions])[fractions > 0]
