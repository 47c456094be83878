"""Where a raster's pixels are on the Earth, and their size on the ground."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pyproj
from rasterio.control import GroundControlPoint
from rasterio.transform import Affine, GCPTransformer, from_gcps

WGS84, GEOCENTRIC = "EPSG:4326", "EPSG:4978"
IDENTITY = Affine.identity()


@dataclass(frozen=True)
class Georeference:
    """A CRS and an affine transform. `gcps` are kept only where no affine transform fits them."""

    crs: Any = None
    transform: Affine = IDENTITY
    gcps: tuple[GroundControlPoint, ...] = ()

    @classmethod
    def from_dataset(cls, dataset: Any) -> Georeference:
        gcps, gcp_crs = dataset.gcps
        if not dataset.transform.is_identity or len(gcps) < 3 or (transform := from_gcps(gcps)).is_degenerate:
            return cls(dataset.crs, dataset.transform)
        pixel_errors = [np.subtract(~transform @ (point.x, point.y), (point.col, point.row)) for point in gcps]
        return cls(gcp_crs, transform, tuple(gcps) if np.abs(pixel_errors).max() > 0.5 else ())

    @property
    def is_on_earth(self) -> bool:
        """False without a CRS, and for a local engineering grid, as drone surveys often have."""
        return bool(self.crs and (self.crs.is_projected or self.crs.is_geographic))

    def scale(self, row_factor: float, column_factor: float) -> Georeference:
        """Return the georeference of pixels that are larger by these factors."""
        gcps = (GroundControlPoint(gcp.row / row_factor, gcp.col / column_factor, gcp.x, gcp.y) for gcp in self.gcps)
        return Georeference(self.crs, self.transform @ Affine.scale(column_factor, row_factor), tuple(gcps))

    def shift(self, row: float, column: float) -> Georeference:
        """Return the affine georeference whose origin is at this pixel."""
        return Georeference(self.crs, self.transform @ Affine.translation(column, row))

    def to_lonlat(self, rows: Any, columns: Any) -> np.ndarray:
        """Return longitudes and latitudes, of shape (2, point_count). They are NaN where they are unknown."""
        rows, columns = np.ravel(rows).astype(float), np.ravel(columns).astype(float)
        if not self.is_on_earth or not (transformer := get_transformer(self.crs.to_wkt(), WGS84)) or not len(rows):
            return np.full((2, len(rows)), np.nan)
        if self.gcps:
            with GCPTransformer(self.gcps) as gcp_transformer:
                x, y = gcp_transformer.xy(rows, columns, offset="ul")
        else:
            x, y = self.transform @ (columns, rows)
        coordinates = np.array(transformer.transform(np.asarray(x).tolist(), np.asarray(y).tolist()))
        return np.where(np.isfinite(coordinates), coordinates, np.nan)

    def to_pixels(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the (column, row), of shape (point_count, 2), of coordinates in this CRS."""
        if not self.gcps:
            return np.column_stack(~self.transform @ (x, y))
        with GCPTransformer(self.gcps) as transformer:
            return np.column_stack(transformer.rowcol(x, y, op=np.positive)[::-1])

    def measure_pixels(self, rows: Any, columns: Any) -> np.ndarray:
        """Return the ground height and width in metres, of shape (2, point_count), of the pixels centred there.

        The height is perpendicular to the width, so their product is the area on a sheared grid too.
        """
        offsets = np.array([[-0.5], [0.5], [0], [0]])
        longitudes, latitudes = self.to_lonlat(np.ravel(rows) + offsets, np.ravel(columns) + offsets[::-1])
        points = get_transformer(WGS84, GEOCENTRIC).transform(longitudes, latitudes, np.zeros(len(latitudes)))
        top, bottom, right, left = np.transpose(points).reshape(4, -1, 3)
        with np.errstate(invalid="ignore"):
            widths = np.linalg.norm(right - left, axis=1)
            sizes = np.array([np.linalg.norm(np.cross(bottom - top, right - left), axis=1) / widths, widths])
        return np.where(np.isfinite(sizes) & (sizes > 0) & (not self.transform.is_identity), sizes, np.nan)


@lru_cache(maxsize=256)
def get_transformer(source_crs: str, target_crs: str) -> Any:
    try:
        return pyproj.Transformer.from_crs(source_crs, target_crs, always_xy=True)
    except pyproj.exceptions.ProjError:  # The CRS belongs to another planet.
        return None
