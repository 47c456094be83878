"""What a map's values mean: the value, name and colour of each class."""

import re
from dataclasses import dataclass
from xml.etree import ElementTree

import numpy as np

from satclf.scene.colours import Colours, assign_colours
from satclf.tasks import Task
from satclf.utils import emit_notice

# The first type whose range, without its nodata value, contains every code is used.
NODATA_BY_DTYPE = {"uint8": 255, "uint16": 65_535, "int16": -32_768, "int32": -(2**31), "uint32": 2**32 - 1}
# GDAL's field types (0 integer, 1 real, 2 string) and usages.
ATTRIBUTE_FIELDS = {"Value": (0, 5), "Class": (2, 2), "Red": (0, 6), "Green": (0, 7), "Blue": (0, 8)}


@dataclass(frozen=True, eq=False)
class Legend:
    """The encoding of a task's classes in a raster.

    Attributes:
        values: The raster value of each class, in the map's dtype. For tags, those of absent and present: 0 and 1.
        colours: RGB, of shape (class_count, 3).
    """

    task: Task
    values: np.ndarray
    colours: np.ndarray

    @classmethod
    def create(cls, task: Task, colors: Colours | None = None) -> Legend:
        """Use the class names as values if they are all integers, and otherwise the class indices.

        >>> Legend.create(Task(("1", "5", "255"))).values
        array([  1,   5, 255], dtype=uint16)
        """
        codes = [0, 1] if task.is_multilabel else _parse_codes(task.classes) or list(range(len(task.classes)))
        return cls(task, np.array(codes, _find_dtype(codes)), assign_colours(task, colors))

    @property
    def nodata(self) -> int:
        return NODATA_BY_DTYPE[self.values.dtype.name]

    @property
    def has_colour_table(self) -> bool:
        """A TIFF's colour table and GDAL's category names are indexed by unsigned values of at most 16 bits."""
        return self.values.dtype in ("uint8", "uint16") and not self.task.is_multilabel

    @property
    def band_count(self) -> int:
        return len(self.task.classes) if self.task.is_multilabel else 1

    def encode_labels(self, labels: np.ndarray) -> np.ndarray:
        """Return the raster value of each class index, or of each tag's 0 or 1."""
        return self.values.take(labels, mode="clip")

    def find_indices(self, cells: np.ndarray) -> np.ndarray:
        """Return the index into `values` of each raster value, and `len(values)` for nodata."""
        values = np.append(self.values, self.nodata).astype(self.values.dtype)
        if values.dtype.kind == "u" and values.itemsize <= 2:
            lookup = np.zeros(self.nodata + 1, "uint16")
            lookup[values] = np.arange(len(values))
            return np.asarray(lookup[cells])
        order = np.argsort(values)
        return np.asarray(order[np.searchsorted(values[order], cells)])

    def format_auxiliary_xml(self) -> str:
        """Return GDAL's `.aux.xml` file, from which a GIS takes the class names."""
        root, classes = ElementTree.Element("PAMDataset"), self.task.classes
        if self.task.is_multilabel:
            for number, name in enumerate(classes, start=1):
                _add_categories(ElementTree.SubElement(root, "PAMRasterBand", band=str(number)), [f"no {name}", name])
        else:
            band = ElementTree.SubElement(root, "PAMRasterBand", band="1")
            if self.has_colour_table:
                names = dict(zip(self.values.tolist(), classes, strict=True))
                _add_categories(band, [names.get(value, "") for value in range(max(names) + 1)])
            else:
                self._add_attribute_table(band)
        return ElementTree.tostring(root, encoding="unicode")

    def _add_attribute_table(self, band: ElementTree.Element) -> None:
        table = ElementTree.SubElement(band, "GDALRasterAttributeTable", tableType="thematic")
        for index, (name, (field_type, usage)) in enumerate(ATTRIBUTE_FIELDS.items()):
            field = ElementTree.SubElement(table, "FieldDefn", index=str(index))
            is_real = name == "Value" and self.values.dtype == "uint32"  # GDAL's integer fields are signed 32-bit.
            for tag, text in (("Name", name), ("Type", 1 if is_real else field_type), ("Usage", usage)):
                ElementTree.SubElement(field, tag).text = str(text)
        for index, cells in enumerate(zip(self.values, self.task.classes, *self.colours.T, strict=True)):
            row = ElementTree.SubElement(table, "Row", index=str(index))
            for cell in cells:
                ElementTree.SubElement(row, "F").text = str(cell)


def _add_categories(band: ElementTree.Element, names: list[str]) -> None:
    categories = ElementTree.SubElement(band, "CategoryNames")
    for name in names:
        ElementTree.SubElement(categories, "Category").text = name


def _parse_codes(classes: tuple[str, ...]) -> list[int] | None:
    if not all(re.fullmatch(r"-?[0-9]+", name) for name in classes):
        return None
    codes = list(map(int, classes))
    if len(set(codes)) == len(codes) and _find_dtype(codes):
        return codes
    cause = "are not distinct as integers" if len(set(codes)) < len(codes) else "do not fit a 32-bit raster"
    emit_notice(f"The class codes {cause}, so the map's values are the class indices. Its legend has the codes.")
    return None


def _find_dtype(codes: list[int]) -> str | None:
    for dtype, nodata in NODATA_BY_DTYPE.items():
        if np.iinfo(dtype).min <= min(codes) and max(codes) <= np.iinfo(dtype).max and nodata not in codes:
            return dtype
    return None
