"""Which files form a scene, and as which tiles, dates and bands."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from itertools import compress, groupby
from statistics import mode
from typing import NamedTuple

import numpy as np

from satclf.raster.bands import (
    BandLayout,
    detect_sensor,
    get_default_band_names,
    has_band_names,
    normalise_band_name,
    parse_band_name,
)
from satclf.raster.filesystem import IMAGE_SUFFIXES, Directory, File, resolve_path
from satclf.raster.geo_array import GeoArray
from satclf.raster.georeferencing import Georeference
from satclf.raster.locations import BandStack, Location, Mosaic
from satclf.raster.pixels import Size, Window
from satclf.raster.reader import Raster, ReadOptions
from satclf.utils import InputError, PathLike, emit_notice, format_list

type SceneFiles = PathLike | Iterable[PathLike]

RASTER_SUFFIXES = (*IMAGE_SUFFIXES, ".gtif", ".gtiff", ".geotiff")
MAX_FILE_COUNT, MAX_LAYER_COUNT = 4096, 256
TILE_SUFFIX = re.compile(r"-?\d{10}-\d{10}(?=\.\w+$)")  # Earth Engine appends each tile's row and column offsets.
RESOLUTION_TOKEN = re.compile(r"\bR\d0m/|_\d0m(?=\.\w+$)")  # Sentinel-2 has a band at up to three resolutions.
DATE_TOKEN = re.compile(r"(?<!\d)((?:19|20)\d\d)[-_]?(0\d|1[0-2])[-_]?([0-3]\d)(?!\d)")


class Layer(NamedTuple):
    """The header of a file or a mosaic. `value_format` holds its dtype and units."""

    location: File | Mosaic
    size: Size
    georeference: Georeference
    layout: BandLayout
    value_format: object


def resolve_scene(
    paths: SceneFiles, options: ReadOptions, model_bands: Sequence[str] = (), excluded_files: Collection[File] = ()
) -> Location:
    """Return the location of one image, or of a list or directory of tiles, dates and bands.

    Args:
        paths: Every file of a list is used. A directory's files that are not bands of the scene are left out.
        options: Its `bands` are recognised in file names, in addition to the standard band names.
        model_bands: These are recognised too.
        excluded_files: Files of a directory to leave out, such as the label raster.
    """
    requested_bands = [
        re.sub(r"_t\d+$", "", band) for band in (*model_bands, *(options.bands or ())) if isinstance(band, str)
    ]
    items = list(paths) if isinstance(paths, Iterable) and not isinstance(paths, str) else [paths]
    if not items or not all(isinstance(item, str | os.PathLike) for item in items):
        raise InputError(f"A scene must be a path or a non-empty list of paths; got {type(paths).__name__}.")
    locations = list(map(resolve_path, items))
    if len(locations) == 1 and isinstance(locations[0], File):
        return locations[0]._replace(path=os.path.abspath(locations[0].path))
    name = str(locations[0]) if len(locations) == 1 else f"The scene of {format_list(locations, 2)}"
    expected_file_count = len(options.band_names or (() if has_band_names(model_bands) else model_bands))
    layers: list[Layer] = []
    for _, run in groupby(locations, lambda location: isinstance(location, File) or location):
        first, *others = run
        if isinstance(first, File):
            files = [file for file in (first, *others) if isinstance(file, File)]
            layers += _read_layers([file._replace(path=os.path.abspath(file.path)) for file in files], name)
        else:
            candidates = _read_layers([file for file in _list_rasters(first) if file not in excluded_files], first)
            layers += (
                candidates
                if len(candidates) == expected_file_count
                else _select_layers(candidates, requested_bands, first)
            )
    if len(layers) == 1:
        return layers[0].location
    if len(layers) > MAX_LAYER_COUNT:
        raise InputError(f"{name} has {len(layers):,} files of bands, past the limit of {MAX_LAYER_COUNT} for a scene.")
    return BandStack(name, tuple(layer.location for layer in layers), _name_bands(layers, requested_bands))


def select_grid[T: Location | GeoArray](location: T, band_indices: Sequence[int]) -> T | BandStack:
    """Return the same raster on the grid of the finest of these bands. Other bands may then have another extent."""
    return replace(location, grid_indices=tuple(band_indices)) if isinstance(location, BandStack) else location


def read_layout(location: Location | GeoArray, options: ReadOptions) -> BandLayout:
    """Return the bands of `location`, whether or not all of them have the same extent."""
    with Raster(select_grid(location, [0]), options) as raster:
        return raster.layout


def _list_rasters(directory: Directory) -> list[File]:
    """Return the rasters by date and then by name. A Sentinel-2 product has masks and previews outside IMG_DATA."""
    names = [name for name in directory.names if name.lower().endswith(RASTER_SUFFIXES)]
    names = [name for name in names if "IMG_DATA/" in name] or names
    dates = {name: DATE_TOKEN.findall(name) for name in names}
    return [*map(directory.get_file, sorted(names, key=lambda name: (dates[name], RESOLUTION_TOKEN.sub("", name))))]


def _read_layers(files: list[File], source: object) -> list[Layer]:
    """Read the headers, and join the tiles of each mosaic."""
    if not 0 < len(files) <= MAX_FILE_COUNT:
        raise InputError(f"A scene has 1 to {MAX_FILE_COUNT:,} raster files, but {source} has {len(files):,}.")
    tiles_by_name: dict[str, list[Layer]] = defaultdict(list)
    for file in files:
        with Raster(file) as raster:
            layer = Layer(file, raster.size, raster.georeference, raster.layout, (raster.dtype, raster.units))
            tiles_by_name[TILE_SUFFIX.sub("", str(file))].append(layer)
    layers = []
    for name, tiles in tiles_by_name.items():
        if not (mosaic := _join_tiles(tiles, name)):
            names = format_list(tile.location for tile in tiles)
            raise InputError(f"The tiles {names} overlap, or differ in their bands, dtype, units or pixel grid.")
        layers.append(mosaic)
    is_one_band_name = len({parse_band_name(name) for name in tiles_by_name}) == 1
    mosaic = _join_tiles(layers, str(source)) if is_one_band_name and len(layers) == len(files) else None
    return [mosaic] if mosaic else layers


def _join_tiles(tiles: list[Layer], name: str) -> Layer | None:
    """Return the mosaic of `tiles`, or None unless they are disjoint windows of one grid with the same bands."""
    if len(tiles) == 1:
        return tiles[0]
    first, corners = tiles[0], []
    for tile in tiles:
        height, width = tile.size
        transform = ~first.georeference.transform @ tile.georeference.transform
        offset = np.round(transform @ (0, 0))
        error = abs(
            np.subtract([transform @ (0, 0), transform @ (width, height)], [offset, np.add(offset, (width, height))])
        )
        is_alike = (tile.layout.names, tile.value_format) == (first.layout.names, first.value_format)
        if not is_alike or tile.georeference.crs != first.georeference.crs or error.max() > 0.01:
            return None
        corners.append((offset[::-1], offset[::-1] + tile.size))
    origin = np.min(corners, axis=(0, 1))
    starts, stops = (corners - origin).astype(int).swapaxes(0, 1)
    if ((starts[:, None] < stops) & (stops[:, None] > starts)).all(axis=-1).sum() > len(tiles):
        return None
    height, width = stops.max(axis=0).tolist()
    windows = [Window(top, left, *tile.size) for (top, left), tile in zip(starts.tolist(), tiles, strict=True)]
    files = [tile.location for tile in tiles if isinstance(tile.location, File)]
    mosaic = Mosaic(name, (height, width), tuple(zip(files, windows, strict=True)))
    return first._replace(location=mosaic, size=mosaic.size, georeference=first.georeference.shift(*origin))


def _select_layers(layers: list[Layer], requested_bands: list[str], source: object) -> list[Layer]:
    """Return the named band files, or else the multiband files, or else a series of numbered files."""
    named_layers = [(layer, name) for layer in layers if (name := _find_band_name(layer, requested_bands))]
    if len(named_layers) > 1:
        is_pan_requested = "b8" in map(normalise_band_name, requested_bands)
        finest_layers: dict[str, Layer] = {}
        for layer, name in named_layers:
            is_pan = (layer.layout.sensor or "").startswith("landsat") and normalise_band_name(name) == "b8"
            key = RESOLUTION_TOKEN.sub("", str(layer.location))
            if not is_pan or is_pan_requested:
                finest_layers[key] = max(finest_layers.get(key, layer), layer, key=lambda layer: layer.size)
        selected = list(finest_layers.values())
    else:
        selected = [layer for layer in layers if layer.georeference.crs] or layers  # Previews have no CRS.
        patterns = [re.sub(r"\d+", "0", str(layer.location)) for layer in selected]
        series = list(compress(selected, map(mode(patterns).__eq__, patterns)))
        multiband_layers = [layer for layer in selected if layer.layout.band_count > 1]
        selected = multiband_layers or (series if 2 * len(series) > len(selected) else selected)
    # A product's own auxiliary files are expected, so only the user's are reported.
    names = (os.path.basename(str(layer.location)) for layer in layers if layer not in selected)
    if omitted := [name for name in names if not detect_sensor(name)]:
        emit_notice(f"{format_list(omitted)} in {source} are not read as bands. To select the files, pass a list.")
    return selected


def _find_band_name(layer: Layer, requested_bands: list[str]) -> str | None:
    """Return the name of a one-band file: the last band name in its file name, or else its description."""
    if layer.layout.band_count > 1:
        return None
    description = layer.layout.names[0] if has_band_names(layer.layout.names) else None
    return parse_band_name(str(layer.location), requested_bands) or description


def _name_bands(layers: list[Layer], requested_bands: list[str]) -> tuple[str, ...]:
    """Return a name for each band. The bands of several dates are numbered, as in `B04_t1` and `B04_t2`."""
    names: list[str | None] = []
    for layer in layers:
        band_count = layer.layout.band_count
        names += layer.layout.names[:band_count] if band_count > 1 else [_find_band_name(layer, requested_bands)]
    default_names = get_default_band_names(len(names))
    if not all(has_band_names(layer.layout.names) for layer in layers if layer.layout.band_count > 1):
        return default_names
    bands = [name or default_name for name, default_name in zip(names, default_names, strict=True)]
    counts, date_numbers = Counter(map(normalise_band_name, bands)), Counter[str]()
    stems = {os.path.splitext(str(layer.location))[0] for layer in layers}
    repeat_counts = set(counts.values()) - ({1} if len(bands) > len(layers) else set())
    if max(counts.values()) > 1 and (len(repeat_counts) > 1 or len(stems) < len(layers)):
        raise InputError(f"Some of the scene's files are the same band: {format_list(bands, 30)}. Give one for each.")
    for index, band in enumerate(bands):
        if counts[key := normalise_band_name(band)] > 1:
            date_numbers[key] += 1
            bands[index] = f"{band}_t{date_numbers[key]}"
    return tuple(bands)
