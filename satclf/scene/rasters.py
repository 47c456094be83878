"""A map's rasters. Blocks go to uncompressed staging files, which are then copied to cloud-optimised GeoTIFFs."""

import json
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
import rasterio.shutil
from rasterio._err import CPLE_BaseError
from rasterio.enums import ColorInterp

from satclf.raster import Georeference, Size, Window
from satclf.scene.legend import Legend

type WriteBlock = Callable[[Window, np.ndarray, Mapping[str, np.ndarray]], None]

LAYERS = ("out", "review", "probabilities")
TILE_LENGTH = 256
# Uncompressed tiles are rewritten in place, so blocks need not align with them.
STAGING_OPTIONS = {"driver": "GTiff", "tiled": True, "interleave": "band", "bigtiff": "if_safer"}
COG_OPTIONS = {"compress": "deflate", "blocksize": TILE_LENGTH, "bigtiff": "if_safer", "num_threads": "all_cpus"}
# Compressing the temporary overviews would double the time. The limits keep the peak memory independent of the width.
COG_ENVIRONMENT = {"COG_TMP_COMPRESSION": "NONE", "GDAL_CACHEMAX": 2**25, "GDAL_OVR_CHUNK_MAX_SIZE": 2**21}
# On a class map, the default level more than doubles the time to save a sixth of the size. Mode doubles it too.
CLASS_OPTIONS = {"level": 1, "resampling": "nearest"}
PROBABILITY_OPTIONS = {"level": 1, "resampling": "average", "predictor": "floating_point"}


class RasterWriter:
    """The result of `open_rasters`. It writes one block behind its caller."""

    def __init__(self, datasets: Mapping[str, Any], legend: Legend, executor: ThreadPoolExecutor) -> None:
        self._datasets, self._legend, self._executor = datasets, legend, executor
        self._pending_write: Future[None] | None = None

    def write_block(self, window: Window, valid: np.ndarray, layers: Mapping[str, np.ndarray]) -> None:
        """Write a block in the background, so its arrays must not be modified afterwards.

        Args:
            window: Within the map's grid.
            valid: Booleans of the window's shape. Cells that are not valid, or never written, are nodata.
            layers: By name, an array for each open file, with the bands last. It has either the valid cells in
                row-major order, or every cell. `"out"` has class indices, or the integers 0 and 1 for each tag.
        """
        self.flush_map()
        self._pending_write = self._executor.submit(_write_layers, self._datasets, self._legend, window, valid, layers)

    def flush_map(self) -> Any:
        """Wait for the last block, and return the map as a rasterio dataset that can be read and edited."""
        if self._pending_write:
            self._pending_write.result()
        return self._datasets["out"]


@contextmanager
def open_rasters(
    paths: Mapping[str, Path], shape: Size, georeference: Georeference, legend: Legend
) -> Iterator[RasterWriter]:
    """Open the `LAYERS` that are in `paths`. The files exist, with their overviews, once the context exits."""
    staging_paths = {name: paths[name].with_name(f"{paths[name].name}.staging") for name in LAYERS if name in paths}
    try:
        with ExitStack() as stack:
            datasets = {
                name: stack.enter_context(_create_dataset(name, path, shape, georeference, legend))
                for name, path in staging_paths.items()
            }
            yield (writer := RasterWriter(datasets, legend, stack.enter_context(ThreadPoolExecutor(1))))
            writer.flush_map()
        for name, path in staging_paths.items():
            _convert_to_cog(path, paths[name], PROBABILITY_OPTIONS if name == "probabilities" else CLASS_OPTIONS)
    finally:
        for path in staging_paths.values():
            path.unlink(missing_ok=True)


def to_gdal_window(window: Window) -> rasterio.windows.Window:
    return rasterio.windows.Window(window.left, window.top, window.width, window.height)


def _create_dataset(name: str, path: Path, shape: Size, georeference: Georeference, legend: Legend) -> Any:
    classes, is_multilabel = legend.task.classes, legend.task.is_multilabel
    bands, dtype, nodata = {
        "out": (classes if is_multilabel else ("class",), legend.values.dtype, legend.nodata),
        "review": (("review",), "uint8", 255),
        "probabilities": (classes, "float32", np.nan),
    }[name]
    position = {"gcps": georeference.gcps} if georeference.gcps else {"transform": georeference.transform}
    profile = {"height": shape[0], "width": shape[1], "crs": georeference.crs, **position, **STAGING_OPTIONS}
    dataset = rasterio.open(path, "w+", count=len(bands), dtype=dtype, nodata=nodata, **profile)
    dataset.descriptions = bands
    if name != "out":
        return dataset
    dataset.update_tags(classes=json.dumps(classes, ensure_ascii=False))
    if is_multilabel:  # GDAL takes three or four 8-bit bands as colours and alpha.
        dataset.colorinterp = [ColorInterp.gray] + [ColorInterp.undefined] * (len(classes) - 1)
    else:
        dataset.update_tags(1, **{f"CLASS_{value}": name for value, name in zip(legend.values, classes, strict=True)})
    if legend.has_colour_table:
        dataset.write_colormap(1, dict(zip(legend.values.tolist(), legend.colours.tolist(), strict=True)))
    return dataset


def _write_layers(
    datasets: Mapping[str, Any], legend: Legend, window: Window, valid: np.ndarray, layers: Mapping[str, np.ndarray]
) -> None:
    for name, dataset in datasets.items():
        values = legend.encode_labels(layers[name]) if name == "out" else layers[name]
        planes = create_planes(values, valid, dataset.count, dataset.dtypes[0], dataset.nodata)
        dataset.write(planes, window=to_gdal_window(window))


def create_planes(values: np.ndarray, valid: np.ndarray, band_count: int, dtype: Any, nodata: float) -> np.ndarray:
    """Return a layer of `RasterWriter.write_block` as an array of shape (band_count, height, width)."""
    rows, planes = values.reshape(-1, band_count), np.empty((band_count, *valid.shape), dtype)
    if len(rows) == valid.size:
        planes.reshape(band_count, -1)[:] = rows.T
    else:
        for plane, column in zip(planes, rows.T, strict=True):  # Faster than indexing all bands at once.
            plane[valid] = column
    if not valid.all():
        np.copyto(planes, planes.dtype.type(nodata), where=~valid)
    return planes


def _convert_to_cog(staging_path: Path, path: Path, options: Mapping[str, Any]) -> None:
    try:
        _check_tiles(staging_path)
        with rasterio.Env(**COG_ENVIRONMENT), rasterio.open(staging_path, driver="GTiff") as dataset:
            rasterio.shutil.copy(dataset, path, driver="COG", **COG_OPTIONS, **options)
        _check_tiles(path)
    except (CPLE_BaseError, rasterio.errors.RasterioError) as error:
        raise OSError(f"{path.name} could not be written ({error}). Check the free disk space.") from error
    staging_path.unlink()


def _check_tiles(path: Path) -> None:
    """Raise unless every tile is in the file. GDAL writes tiles on closing, and raises nothing if the disk is full."""
    file_size = path.stat().st_size
    with rasterio.open(path, driver="GTiff") as dataset:
        for band in dataset.indexes if dataset.interleaving.name == "band" else [1]:
            for (row, column), _ in dataset.block_windows():
                offset = dataset.get_tag_item(f"BLOCK_OFFSET_{column}_{row}", "TIFF", band)
                if not offset or int(offset) + dataset.block_size(band, row, column) > file_size:
                    raise rasterio.errors.RasterBlockError(f"tile {row}, {column} of band {band} is missing")
