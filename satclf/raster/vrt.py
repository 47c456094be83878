"""GDAL virtual rasters. GDAL gets a copy with known elements and local sources only, since a VRT can name URLs."""

import os
import posixpath
from contextlib import ExitStack, suppress
from typing import Any
from xml.etree import ElementTree

import numpy as np
import rasterio

from satclf.raster.bands import parse_band_name
from satclf.raster.decoders import detect_driver, get_gdal_path, open_dataset
from satclf.raster.filesystem import File
from satclf.utils import InputError

MAX_NESTING_DEPTH = 3
SOURCE_TAGS = {"SimpleSource", "ComplexSource", "AveragedSource"}
ALLOWED_TAGS = SOURCE_TAGS | {
    "VRTDataset", "SRS", "GeoTransform", "GCPList", "GCP", "Metadata", "MDI", "VRTRasterBand", "MaskBand",
    "Description", "NoDataValue", "HideNoDataValue", "ColorInterp", "ColorTable", "Entry", "CategoryNames", "Category",
    "Offset", "Scale", "UnitType", "SourceFilename", "SourceBand", "SourceProperties", "SrcRect", "DstRect", "NODATA",
    "UseMaskBand", "ScaleOffset", "ScaleRatio", "Exponent", "SrcMin", "SrcMax", "DstMin", "DstMax", "Clip", "LUT",
    "ColorTableComponent",
}  # fmt: skip
IGNORED_TAGS = {"Histograms", "Overview", "OverviewList", "OpenOptions", "GDALRasterAttributeTable"}
ALLOWED_ATTRIBUTES = {
    "rasterXSize", "rasterYSize", "dataAxisToSRSAxisMapping", "dataType", "band", "blockXSize", "blockYSize", "key",
    "resampling", "relativeToVRT", "RasterXSize", "RasterYSize", "DataType", "BlockXSize", "BlockYSize", "xOff", "yOff",
    "xSize", "ySize", "c1", "c2", "c3", "c4", "Projection", "Id", "Pixel", "Line", "X", "Y", "Z",
}  # fmt: skip


def is_vrt(file: File) -> bool:
    return (file.member or file.path).lower().endswith(".vrt")


def open_vrt(file: File, resources: ExitStack) -> Any:
    return open_dataset(_copy_vrt(file, resources, {}), "VRT", resources)


def list_vrt_sources(file: File, depth: int = 0) -> list[File]:
    """Return the files that a VRT reads. It has none if it is invalid, which opening it reports."""
    with suppress(InputError, OSError):
        sources = dict.fromkeys(_resolve_source(file, node) for node in _parse_vrt(file).iter("SourceFilename"))
        nested_vrts = filter(is_vrt, sources if depth < MAX_NESTING_DEPTH else ())
        return [*sources, *(source for vrt in nested_vrts for source in list_vrt_sources(vrt, depth + 1))]
    return []


def _parse_vrt(file: File) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(file.read())
    except ElementTree.ParseError as error:
        raise InputError(f"{file} is not a valid VRT ({error}).") from error
    for node in root.iter():
        if (feature := node.get("subClass", node.tag)) not in {*ALLOWED_TAGS, "VRTSourcedRasterBand"}:
            raise InputError(f"{file} uses {feature}, which is not supported. Convert it with gdal_translate.")
        node[:] = [child for child in node if child.tag not in IGNORED_TAGS and "domain" not in child.attrib]
        node.attrib = {name: value for name, value in node.items() if name in ALLOWED_ATTRIBUTES}
    return root


def _resolve_source(vrt: File, node: ElementTree.Element) -> File:
    name = (node.text or "").strip().replace("\\", "/")
    if node.get("relativeToVRT") != "1" or os.path.isabs(name):
        source = File(os.path.abspath(name))
    elif vrt.member:
        source = File(vrt.path, posixpath.normpath(posixpath.join(posixpath.dirname(vrt.member), name)))
    else:
        source = File(os.path.realpath(os.path.join(os.path.dirname(vrt.path), name)))
    if "<" in str(source) or not source.exists():  # GDAL parses a file name that contains XML.
        raise InputError(f"{vrt} refers to {name}, which is not a local file. A VRT may read local rasters only.")
    return source


def _copy_vrt(file: File, resources: ExitStack, paths: dict[File, str], depth: int = 0) -> File:
    """Return a checked copy in memory. `paths` caches GDAL's path of each source."""
    if depth > MAX_NESTING_DEPTH:
        raise InputError(f"{file} is past the limit of {MAX_NESTING_DEPTH} nested VRTs, or refers to itself.")
    root = _parse_vrt(file)
    _unify_bands(root.findall("VRTRasterBand"))
    for node in root.iter("SourceFilename"):
        if (source := _resolve_source(file, node)) not in paths:
            if not is_vrt(source) and detect_driver(source) not in ("GTiff", "JP2OpenJPEG"):
                raise InputError(f"{file} refers to {source}, which is not a TIFF, JPEG 2000 or .vrt file.")
            copy = _copy_vrt(source, resources, paths, depth + 1) if is_vrt(source) else source
            paths[source] = get_gdal_path(copy, resources)
        node.text, node.attrib = paths[source], {"relativeToVRT": "0"}
    for node in [node for node in root.iter() if node.tag in SOURCE_TAGS]:  # Overviews must not affect the values.
        ElementTree.SubElement(ElementTree.SubElement(node, "OpenOptions"), "OOI", key="OVERVIEW_LEVEL").text = "NONE"
    return File(str(file), content=ElementTree.tostring(root, encoding="utf-8"))


def _unify_bands(bands: list[ElementTree.Element]) -> None:
    """Give the bands of `gdalbuildvrt -separate` one dtype, and the names that their files have."""
    if len(type_names := {band.get("dataType", "Byte") for band in bands}) > 1:
        dtype = np.result_type(*({"Byte": "uint8"}.get(name, name.lower()) for name in type_names if name[:1] != "C"))
        for band in bands:
            band.set("dataType", rasterio.dtypes.typename_fwd[rasterio.dtypes.dtype_rev[dtype.name]])
    names = [parse_band_name(band.findtext("*/SourceFilename", "")) for band in bands]
    if all(names) and len(set(names)) == len(bands) and not any(band.findtext("Description") for band in bands):
        for band, name in zip(bands, names, strict=True):
            ElementTree.SubElement(band, "Description").text = name
