"""The units of stored values, from GDAL's tags or from Sentinel-2's metadata."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np

from satclf.raster.filesystem import File

# In the order of `band_id` in the product metadata.
SENTINEL2_BANDS = ("B01", "B02", "B03", "B04", "B05", "B06", "B07", "B08", "B8A", "B09", "B10", "B11", "B12")
SENTINEL2_METADATA_NAMES = ("MTD_MSIL2A.xml", "MTD_MSIL1C.xml")
SENTINEL2_DEPTH = 5  # Of a band file in PRODUCT.SAFE/GRANULE/TILE/IMG_DATA/R10m.
OFFSET_KEYS = ("BOA_ADD_OFFSET", "RADIO_ADD_OFFSET")
QUANTIFICATION_KEYS = ("BOA_QUANTIFICATION_VALUE", "QUANTIFICATION_VALUE")


class Units(NamedTuple):
    """Per band, `quantity = stored value * scale + offset`."""

    scale: tuple[float, ...]
    offset: tuple[float, ...]

    @classmethod
    def create(cls, scale: Any, offset: Any, band_count: int) -> Units:
        """Build units from scalars, or from sequences with a value per band."""
        return cls(*(tuple(np.broadcast_to(value, band_count).astype(float).tolist()) for value in (scale, offset)))

    @property
    def is_identity(self) -> bool:
        return all(abs(scale - 1) + abs(offset) < 1e-9 for scale, offset in zip(self.scale, self.offset, strict=True))

    def take(self, indices: Sequence[int]) -> Units:
        return Units(*(tuple(values[index] for index in indices) for values in self))

    def get_conversion(self, target: Units) -> Units:
        """Return the transform from values stored in these units to values stored in `target`."""
        scale, offset = np.divide(self.scale, target.scale), np.subtract(self.offset, target.offset) / target.scale
        return Units.create(scale, offset, len(scale))

    def apply(self, values: np.ndarray) -> np.ndarray:
        """Return float32 `values * scale + offset`, with bands on the last axis."""
        scale, offset = np.array(self, "float32")
        return np.asarray(values.astype("float32") * scale + offset)


def read_units(dataset: Any, file: File) -> Units | None:
    """Return the units that an open GDAL dataset declares, or None if it declares none."""
    if not (units := Units(dataset.scales, dataset.offsets)).is_identity and all(dataset.scales):
        return units
    if dataset.dtypes[0] != "uint16":
        return None
    metadata = dataset.tags() | dataset.tags(1) | (_read_sentinel2_metadata(file) if dataset.count == 1 else {})
    return parse_sentinel2_units(metadata, dataset.count)


def parse_sentinel2_units(metadata: Mapping[str, Any], band_count: int) -> Units | None:
    """Return the units that Sentinel-2's metadata entries declare, or None if there are no such entries."""
    offset, quantification = (
        next(filter(None, map(metadata.get, keys)), 0) for keys in (OFFSET_KEYS, QUANTIFICATION_KEYS)
    )
    if not (offset or quantification):
        return None
    scale = 1 / float(quantification or 10_000)
    return Units.create(scale, float(offset) * scale, band_count)


def _read_sentinel2_metadata(file: File) -> dict[str, str | None]:
    """Return the product metadata that applies to a band file, by element name."""
    path = PurePath(file.member or file.path)
    band_ids = [str(index) for index, band in enumerate(SENTINEL2_BANDS) if re.search(rf"(^|_){band}[_.]", path.name)]
    for directory in path.parents[:SENTINEL2_DEPTH] if band_ids else ():
        for name in SENTINEL2_METADATA_NAMES:
            metadata_path = (directory / name).as_posix()
            if (metadata := File(file.path, metadata_path) if file.member else File(metadata_path)).exists():
                try:
                    elements = ElementTree.fromstring(metadata.read()).iter()
                except ElementTree.ParseError as error:
                    raise ValueError(f"{metadata} is not valid XML: {error}") from None
                return {
                    node.tag.rpartition("}")[2]: node.text
                    for node in elements
                    if node.get("band_id") in (None, *band_ids)
                }
    return {}
