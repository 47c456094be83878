"""A georeferenced array as a raster. Its values may be in memory, in a lazily indexed file or in Dask chunks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from satclf.raster.bands import BandLayout
from satclf.raster.georeferencing import Georeference
from satclf.raster.pixels import Pixels, Size, Window
from satclf.raster.units import Units

INTEGER_TOLERANCE = 0.02  # The float32 rounding of a 16-bit value that was scaled.


@dataclass(frozen=True, eq=False)
class GeoArray:
    """A decoder for `Raster`, and its own address.

    Attributes:
        variable: An `xarray.Variable` with the `dimensions` of the rows, columns and bands, in any order.
        nodata_by_band: NaN for a band that declares none.
        is_decoded: The values were already converted by `units`, which reading undoes.
        is_flipped: Whether the rows, and the columns, were reversed to put north at the top.
        paths: The file that the array was opened from, if it is known.
        subset: The row, column and band indices that `variable` holds, if it does not hold all.
    """

    variable: Any
    dimensions: tuple[str, str, str]
    size: Size
    dtype: np.dtype
    layout: BandLayout
    georeference: Georeference
    nodata_by_band: np.ndarray
    units: Units | None
    is_decoded: bool
    is_flipped: tuple[bool, bool]
    paths: list[str]
    subset: tuple[Sequence[int], Sequence[int], Sequence[int]] | None = None
    dataset: ClassVar[Any] = None
    block_size: ClassVar[Size | None] = None

    def __str__(self) -> str:
        return "The array"

    @property
    def bands(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def nodata(self) -> float | None:
        """The value that all bands share."""
        return float(self.nodata_by_band[0]) if np.ptp(self.nodata_by_band) == 0 else None

    def select_values(self, rows: Any, columns: Any, bands: Sequence[int]) -> Any:
        """Return a NumPy or Dask array of shape (rows, columns, bands)."""
        variable = self.variable.isel(dict(zip(self.dimensions, (rows, columns, list(bands)), strict=True)))
        return variable.data.transpose(variable.get_axis_num(self.dimensions))

    def drop_values(self) -> GeoArray:
        """Return the metadata alone, which is cheap to send to a worker."""
        return replace(self, variable=None)

    def attach_values(
        self, values: np.ndarray, rows: Sequence[int], columns: Sequence[int], bands: Sequence[int]
    ) -> GeoArray:
        """Return an array that can be read only within `values`, the result of `select_values`."""
        return replace(self, variable=values, subset=(rows, columns, bands))

    def read(self, window: Window, indices: Sequence[int]) -> Pixels:
        if self.subset:
            rows, columns, bands = self.subset
            held_window = Window(rows.index(window.top), columns.index(window.left), *window[2:])
            values = self.variable[held_window.slices][..., list(map(bands.index, indices))]
        else:
            values = np.asarray(self.select_values(*window.slices, indices))
        if self.is_decoded and self.units:
            scale, offset = self.units.take(indices)
            values = (values - np.array(offset)) / scale
            values = np.where(np.isclose(values, values.round(), 0, INTEGER_TOLERANCE), values.round(), values)
        pixels, nodata = Pixels(values.astype(self.dtype, copy=False)), self.nodata_by_band[list(indices)]
        # `Raster` applies a value that all bands share.
        return pixels if self.nodata is not None or np.isnan(nodata).all() else pixels.restrict(values != nodata)
