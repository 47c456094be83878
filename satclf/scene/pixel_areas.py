"""The ground area of every pixel of a window, on the WGS 84 ellipsoid."""

import numpy as np

from satclf.raster import Georeference, Size, Window

NODE_SPACING_METRES = 30_000  # Linear interpolation over this distance changes areas by a few parts in 100,000.


class PixelAreas:
    """Measures pixels on a sparse grid of nodes, and interpolates between them.

    Attributes:
        is_known: False if the raster is not located on the Earth. Every pixel then has the area 1.
    """

    def __init__(self, georeference: Georeference, size: Size) -> None:
        self._georeference = georeference
        lengths = georeference.measure_pixels(*np.meshgrid(*(np.linspace(0.5, length - 0.5, 9) for length in size)))
        self.is_known = bool(np.isfinite(lengths).any())
        self._node_step = max(1, NODE_SPACING_METRES / np.nanmax(lengths)) if self.is_known else 1

    def measure_window(self, window: Window, valid: np.ndarray) -> np.ndarray:
        """Return km² in the shape of `valid`. A pixel that is outside the projection's domain has 0."""
        if not self.is_known:
            return np.ones(valid.shape)
        (rows, row_weights), (columns, column_weights) = map(self._create_nodes, window.slices)
        nodes = self._measure_pixels(*np.meshgrid(rows, columns, indexing="ij")).reshape(len(rows), -1)
        areas: np.ndarray = row_weights @ np.nan_to_num(nodes) @ column_weights.T
        if np.isnan(nodes).any():  # The corners of a world map can be off the Earth.
            rows, columns = np.nonzero(valid & (row_weights @ np.isnan(nodes) @ column_weights.T > 0))
            if len(rows):
                areas[rows, columns] = np.nan_to_num(self._measure_pixels(rows + window.top, columns + window.left))
        return areas

    def _create_nodes(self, axis: slice) -> tuple[np.ndarray, np.ndarray]:
        """Return the nodes' pixel indices, and interpolation weights of shape (pixel_count, node_count)."""
        pixels = np.arange(axis.start, axis.stop)
        nodes = np.linspace(pixels[0], pixels[-1], int(np.ceil((len(pixels) - 1) / self._node_step)) + 1)
        spacing = nodes[1] - nodes[0] if len(nodes) > 1 else 1
        return nodes, np.maximum(0, 1 - abs(pixels[:, None] - nodes) / spacing)

    def _measure_pixels(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.asarray(self._georeference.measure_pixels(rows + 0.5, columns + 0.5).prod(axis=0) / 1e6)
