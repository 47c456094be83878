"""The addresses of rasters that consist of several files."""

from dataclasses import dataclass

from satclf.raster.filesystem import File
from satclf.raster.pixels import Size, Window
from satclf.raster.vrt import is_vrt, list_vrt_sources

type Location = File | Mosaic | BandStack


@dataclass(frozen=True, order=True)
class Mosaic:
    """Tiles with the same bands, each at its `Window` of one grid."""

    name: str
    size: Size
    tiles: tuple[tuple[File, Window], ...]

    def __hash__(self) -> int:
        return hash(self.name)  # It is hashed once per chip, which must not cost a pass over the tiles.

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, order=True)
class BandStack:
    """Layers with one extent, whose bands are concatenated.

    Attributes:
        grid_indices: The bands of which the finest defines the pixel grid; by default, all.
    """

    name: str
    layers: tuple[File | Mosaic, ...]
    bands: tuple[str, ...]
    grid_indices: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)

    def __str__(self) -> str:
        return self.name


def list_files(location: Location) -> list[File]:
    """Return every file that the pixels of `location` depend on."""
    if isinstance(location, File):
        return [location, *list_vrt_sources(location)] if is_vrt(location) else [location]
    members = location.layers if isinstance(location, BandStack) else [tile for tile, _ in location.tiles]
    return [file for member in members for file in list_files(member)]
