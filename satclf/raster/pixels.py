"""Windows, and pixel values with their validity."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

type Size = tuple[int, int]  # height, width

MAX_VALID_VALUE = 1e30  # Excludes infinities and -3.4e38, the usual nodata value of float rasters.


class Window(NamedTuple):
    """A rectangle of pixels, which may extend outside its raster."""

    top: int
    left: int
    height: int
    width: int

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.top + self.height), slice(self.left, self.left + self.width)

    def shift(self, row_offset: int, column_offset: int) -> Window:
        return Window(self.top + row_offset, self.left + column_offset, self.height, self.width)

    def clip(self, size: Size) -> Window:
        """Return the intersection with a raster of `size`."""
        rows, columns = (
            range(length)[max(axis.start, 0) : max(axis.stop, 0)]
            for axis, length in zip(self.slices, size, strict=True)
        )
        return Window(rows.start, columns.start, len(rows), len(columns))


class Pixels(NamedTuple):
    """Values of shape (..., height, width, bands), and a validity mask of that shape, or None if all are valid."""

    values: np.ndarray
    valid: np.ndarray | None = None

    def restrict(self, valid: np.ndarray) -> Pixels:
        """Return the same values, invalid also where the broadcast `valid` is False."""
        if valid.all():
            return self
        valid = np.broadcast_to(valid, self.values.shape)
        return Pixels(self.values, valid if self.valid is None else valid & self.valid)

    def apply(self, function: Callable[[np.ndarray], np.ndarray]) -> Pixels:
        """Apply one geometric operation to the values and the mask."""
        return Pixels(function(self.values), None if self.valid is None else function(self.valid))

    def to_array(self) -> np.ndarray:
        """Return the values as a model takes them: float32 with NaN if there is a mask, and otherwise unchanged."""
        if self.valid is None:
            return self.values
        return np.where(self.valid, self.values, np.float32("nan")).astype("float32", copy=False)


def is_valid_value(values: Any) -> Any:
    """Return False for NaN and extreme values. It accepts arrays, and tensors of any Keras backend."""
    return abs(values) < MAX_VALID_VALUE


def mask_nodata(values: np.ndarray, nodata: float | None) -> np.ndarray:
    """Return float32 values with NaN in place of `nodata`, or `values` if `nodata` is None."""
    return values if nodata is None else Pixels(values, values != nodata).to_array()


def cast_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Cast floats to `dtype`, rounding and clipping them for an integer type."""
    if dtype.kind != "f":
        values = (
            np.rint(values) if dtype.kind == "b" else np.rint(values).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
        )
    return values.astype(dtype, copy=False)
