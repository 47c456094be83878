"""The decoded pixels of a source. Each chip is decoded once, when it is first needed."""

import copy
import math
import os
import threading
import zlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import batched

import numpy as np

from satclf.data.pixel_cache import PixelCache, get_memory_limit
from satclf.data.sources import ArraySource, ChipSource, PointSource
from satclf.data.survey import Header, check_raster_size, have_same_range, report_resizing
from satclf.raster import BandLayout, Location, Pixels, Raster, ReadOptions, Units, is_valid_value
from satclf.raster.pixels import cast_values
from satclf.raster.resampling import resize_pixels
from satclf.spec import ChipSpec
from satclf.utils import InputError

ROW_FIELDS = {
    "is_decoded": "?",
    "has_mask": "?",
    "nodata": "f8",
    "height": "i4",
    "width": "i4",
    "dtype": "U7",
    "checksum": "u4",
}
MAX_CHIP_LENGTH = 1024
FILES_PER_INDEX_WRITE = 2**15  # An interrupted process loses at most this many from the cache.


class UnreadableFiles(InputError):
    """Lists every file that cannot be decoded."""

    def __init__(self, error_messages: Iterable[str]) -> None:
        messages = list(dict.fromkeys(error_messages))
        lines = "\n  ".join(messages[:100]) + ("\n  ... `satclf inspect` lists them all." * (len(messages) > 100))
        remedy = "pass skip_bad=True (--skip-bad)."
        many = f"{len(messages):,} files cannot be used. To skip them, {remedy}\n  {lines}"
        super().__init__(f"{lines} To skip it, {remedy}" if len(messages) == 1 else many)


class PixelStore:
    """Decodes the rows of `source` to `spec`, and keeps their values and validity.

    Attributes:
        units: Those of the stored values. A raster that declares others is converted.
        row_info: Per row: whether it `is_decoded`, whether it `has_mask`, its raster's `nodata` value, and its original
            `height`, `width` and `dtype`, and the `checksum` of a row on disk.
    """

    def __init__(
        self, source: ChipSource, row_count: int, options: ReadOptions, header: Header, spec: ChipSpec
    ) -> None:
        self.source, self.options, self.header, self.spec = source, options, header, spec
        self.units = header.units and header.units.take(spec.band_indices)
        self.shape = (row_count, *spec.size, len(spec.bands))
        self.chip_bytes = int(np.prod(self.shape[1:])) * header.dtype.itemsize
        self.is_large = not isinstance(source, ArraySource) and row_count * self.chip_bytes > get_memory_limit()
        self.expects_one_size = False
        self.row_info = np.zeros(row_count, list(ROW_FIELDS.items()))
        self._errors_by_row: dict[int, str] = {}
        self._band_indices: dict[BandLayout, list[int]] = {}
        self._derived_stores: dict[object, PixelStore] = {}
        self._lock = threading.Lock()
        self._cache: PixelCache | None = None
        self._slots = np.arange(row_count)  # The index of each row in `_arrays`.
        has_same_bands = spec.band_indices == tuple(range(len(spec.file_bands)))
        is_unchanged = has_same_bands and header.size == spec.size and options.nodata is None
        if isinstance(source, ArraySource) and is_unchanged and not np.ma.is_masked(source.arrays):
            self._arrays = np.asarray(source.arrays), np.zeros((0, 0), "uint8")  # The user's array is not copied.
            self.row_info[:] = True, False, np.nan, *spec.size, header.dtype.name, 0

    def derive(self, spec: ChipSpec, zoom: np.ndarray) -> PixelStore:
        """Return a store of the same rows in another form, decoded from the rasters so nothing is resized twice."""
        source = self.source
        if isinstance(source, PointSource):
            source = copy.copy(source)
            source.zoom = zoom
            if source.get_window_size(spec.size).prod() > ChipSource.max_pixel_count:
                raise InputError(f"A chip would span over {ChipSource.max_pixel_count:,} pixels. Use a coarser raster.")
        if self._describe(spec, source) == self._describe(self.spec, self.source):
            return self
        if (key := (spec, *zoom)) not in self._derived_stores:
            self._derived_stores[key] = PixelStore(source, len(self.row_info), self.options, self.header, spec)
        return self._derived_stores[key]

    def detach(self, rows: np.ndarray) -> PixelStore:
        """Return an in-memory store of just these rows."""
        store = PixelStore(self.source.take(rows), len(rows), self.options, self.header, self.spec)
        store.is_large = False
        return store

    def is_decoded(self, rows: np.ndarray) -> bool:
        return bool(self.row_info["is_decoded"][rows].all())

    def read(self, rows: np.ndarray) -> Pixels:
        """Return the chips' pixels. They have a mask if any chip has one, or declares a nodata value."""
        if errors_by_row := self.decode(rows):
            raise UnreadableFiles(errors_by_row.values())
        all_values, invalid_bits = self._arrays
        values = np.asarray(all_values[slots := self._slots[rows]])
        if not (has_mask := self.row_info["has_mask"][rows]).any():
            return Pixels(values)
        invalid = np.unpackbits(invalid_bits[slots] * has_mask[:, None], axis=1, count=values[0].size)
        return Pixels(values, invalid.reshape(values.shape) == 0)

    def decode(self, rows: np.ndarray) -> dict[int, str]:
        """Decode the rows that are not decoded yet, and return the error message of each that cannot be."""
        if self.is_decoded(rows):
            return {}
        is_decoded, core_count = self.row_info["is_decoded"], os.process_cpu_count() or 1
        with self._lock, ThreadPoolExecutor(core_count) as pool:
            self._arrays  # noqa: B018 (It is allocated before the threads share it.)
            pending = [row for row in np.unique(rows[~is_decoded[rows]]).tolist() if row not in self._errors_by_row]
            if self._cache:  # A cached row counts as decoded once its checksum is verified.
                checksums = self.row_info["checksum"]
                is_decoded[
                    [row for row in pending if checksums[row] and checksums[row] == self._compute_checksum(row)]
                ] = True
                pending = [row for row in pending if not is_decoded[row]]
                self._cache.reserve(len(pending) * self.chip_bytes)
            for jobs in batched(self.source.group_rows(pending), FILES_PER_INDEX_WRITE, strict=False):
                shards = batched(jobs, int(np.clip(len(jobs) // (4 * core_count), 1, 256)), strict=False)
                list((pool.map if len(jobs) > 1 else map)(self._decode_shard, shards))
                if self._cache and len(pending) * 100 >= len(self.row_info):  # A few rows do not repay a new index.
                    self._cache.write_index(self.row_info)
            sizes = self.row_info[rows[is_decoded[rows]]][["height", "width"]].tolist() if self.expects_one_size else []
            if set(sizes) - {self.spec.size}:
                self.expects_one_size = False
                report_resizing(self.spec.size)
        return {row: self._errors_by_row[row] for row in rows[~is_decoded[rows]].tolist()}

    @staticmethod
    def _describe(spec: ChipSpec, source: ChipSource) -> tuple[object, ...]:
        """Return the settings that the decoded values depend on."""
        if isinstance(source, PointSource):
            return spec.size, spec.band_indices, source.get_window_size(spec.size).tolist()
        return spec.size, spec.band_indices, spec.margin if source.boxes.size else None

    @cached_property
    def _arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """The values, and a bit for each that is set if it is invalid. Untouched pages take no memory."""
        height, width = self.spec.size
        if max(height, width) > MAX_CHIP_LENGTH:
            raise InputError(
                f"Chips of {width:,}×{height:,} pixels are past the limit of {MAX_CHIP_LENGTH:,} a side. "
                "Shrink them with size= (--size)."
            )
        mask_bytes = -(-int(np.prod(self.shape[1:])) // 8)
        if not self.is_large:
            return np.empty(self.shape, self.header.dtype), np.zeros((len(self.row_info), mask_bytes), "uint8")
        header = self.header._replace(size=self.spec.size)  # Its median size can change when a file is added.
        self._cache = PixelCache(self.source, (self._describe(self.spec, self.source), header, self.options))
        self._slots = self._cache.slots
        arrays = (
            self._cache.open_array("pixels", self.header.dtype, self.shape[1:]),
            self._cache.open_array("masks", "uint8", (mask_bytes,)),
        )
        self._cache.read_index(self.row_info)
        self.row_info["is_decoded"] = False
        return arrays

    @cached_property
    def _rows_by_file(self) -> dict[object, list[int]]:
        return dict(self.source.group_rows(range(len(self.row_info))))

    def _compute_checksum(self, row: int) -> int:
        (values, invalid_bits), slot = self._arrays, self._slots[row]
        return zlib.crc32(invalid_bits[slot] if self.row_info["has_mask"][row] else b"", zlib.crc32(values[slot]))

    def _decode_shard(self, jobs: Iterable[tuple[Location | np.ndarray, list[int]]]) -> None:
        for location, rows in jobs:
            try:
                with Raster(location, self.options) as raster:
                    check_raster_size(raster, self.source)
                    # An image that is decoded whole has all of its crops cut at once.
                    is_shared = self.source.boxes.size and not raster.block_size
                    self._decode_raster(raster, self._rows_by_file[location] if is_shared else rows)
            except InputError as error:
                self._errors_by_row.update(dict.fromkeys(rows, str(error)))

    def _decode_raster(self, raster: Raster, rows: list[int]) -> None:
        spec, (all_values, invalid_bits) = self.spec, self._arrays
        indices = self._find_bands(raster)
        conversion = self._get_conversion(raster, indices)
        nodata = next(filter(is_valid_value, raster.nodata_values), np.nan)
        for row in rows:
            original = raster.read(self.source.get_window(row, raster.size, spec.size, spec.margin), indices)
            values, valid = pixels = resize_pixels(original, spec.size)
            if conversion:
                values = cast_values(conversion.apply(np.nan_to_num(pixels.to_array())), self.header.dtype)
            if valid is not None and (conversion or pixels is not original):
                values = np.where(valid, values, nodata if values.dtype.kind == "f" else np.nan_to_num(nodata))
            all_values[slot := self._slots[row]] = values
            if has_mask := valid is not None or not math.isnan(nodata):
                invalid_bits[slot] = 0 if valid is None else np.packbits(~valid)
            self.row_info[row] = True, has_mask, nodata, *original.values.shape[:2], raster.dtype.name, 0
            if self._cache:
                self.row_info["checksum"][row] = self._compute_checksum(row)

    def _find_bands(self, raster: Raster) -> list[int]:
        if (layout := raster.layout) not in self._band_indices:
            is_usual = layout[:2] == self.header.layout[:2]
            indices = (
                self.spec.band_indices
                if is_usual
                else self.spec.find_bands(layout, self.options, raster, "the other chips have")
            )
            self._band_indices[layout] = list(indices)
        return self._band_indices[layout]

    def _get_conversion(self, raster: Raster, indices: list[int]) -> Units | None:
        """Return the transform to the store's units, if the raster has others."""
        dtype, units, target = self.header.dtype, raster.units and raster.units.take(indices), self.units
        if units and target:
            return None if units == target else units.get_conversion(target)
        if not (have_same_range(raster.dtype, dtype) and np.can_cast(raster.dtype, dtype)):
            raise InputError(f"{raster} holds {raster.dtype}, but the other chips hold {dtype}, of another range.")
        if not (declared := units or target):
            return None
        identity = Units.create(1, 0, len(indices))  # GDAL does not store the default scale and offset.
        if declared.scale != identity.scale:
            raise InputError(f"Only some chips declare a scale, and {raster} differs. State scale= and offset=.")
        return (units or identity).get_conversion(target or identity)
