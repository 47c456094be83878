"""Vector files as geometries and properties."""

import io
import json
import os
import shutil
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import shapely
import shapely.geometry

from satclf.raster import WGS84, File
from satclf.utils import InputError, format_list, import_extra

# GDAL picks a driver by content, and some drivers open URLs, so the content must match the suffix.
SIGNATURES = {".shp": b"\0\0\x27\x0a", ".gpkg": b"SQLite format 3\0", ".fgb": b"fgb\x03fgb"}
COMPANION_SUFFIXES = {".shp": (".shx", ".dbf", ".prj", ".cpg"), ".gpkg": (".gpkg-wal",)}
GEOJSON_SUFFIXES, PARQUET_SUFFIXES = (".geojson", ".json"), (".parquet", ".geoparquet")
VECTOR_SUFFIXES = (*SIGNATURES, ".kml", ".kmz", ".geojson", *PARQUET_SUFFIXES)
KML_STYLE_FIELDS = [
    "id", "timestamp", "begin", "end", "altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon",
]  # fmt: skip
MAX_FEATURE_COUNT = 2_000_000


class Features(NamedTuple):
    """Shapely geometries, which are None where they are missing or malformed, with a row of properties each."""

    geometries: np.ndarray
    properties: pd.DataFrame
    crs: Any  # What the file declares, or None.
    files: tuple[File, ...] = ()


def get_suffix(file: File) -> str:
    return os.path.splitext(str(file))[1].lower()


def check_feature_count(count: int, source: object) -> None:
    if count > MAX_FEATURE_COUNT:
        raise InputError(f"{source} has {count:,} features, past the limit of {MAX_FEATURE_COUNT:,}.")


def read_geojson(file: File) -> Features | None:
    """Return None for xView and other JSON. GDAL's driver is avoided, since it downloads a `crs` that is a URL."""
    with file.open() as stream:
        header = stream.read(2**16)
    has_geojson_key = any(key in header for key in (b'"features"', b'"Feature', b'"geometry"'))
    if not (has_geojson_key or get_suffix(file) == ".geojson") or b"bounds_imcoords" in header:
        return None
    try:
        document = json.loads(file.read_text())
        if "features" not in document and "geometry" not in document and get_suffix(file) == ".json":
            return None
        features = document["features"] if "features" in document else [{**document, "geometry": document["geometry"]}]
        check_feature_count(len(features), file)
        properties = pd.DataFrame([feature.get("properties") or {} for feature in features], dtype=object)
        with np.errstate(invalid="ignore"):  # A shape with a NaN coordinate is skipped later.
            geometries = np.fromiter((_parse_geometry(feature.get("geometry")) for feature in features), object)
        crs = (document.get("crs") or {}).get("properties") or {"name": WGS84}
        return Features(geometries, properties, crs.get("name") or crs.get("href") or crs.get("code"), (file,))
    except InputError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError, RecursionError) as error:
        message = f"missing key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} is not a GeoJSON Feature or FeatureCollection ({message}).") from error


def _parse_geometry(geometry: Any) -> Any:
    with suppress(LookupError, TypeError, AttributeError, ValueError, shapely.errors.ShapelyError):
        if "coordinates" in geometry:
            geometry = {**geometry, "coordinates": _drop_extra_axes(geometry["coordinates"])}
        return shapely.geometry.shape(geometry)
    return None


def _drop_extra_axes(coordinates: list[Any]) -> list[Any]:
    """Keep x and y. Shapely refuses a measure after the height, and positions of different lengths."""
    return (
        list(map(_drop_extra_axes, coordinates))
        if coordinates and isinstance(coordinates[0], list)
        else coordinates[:2]
    )


def read_geoparquet(file: File) -> Features:
    """Read it with pyarrow, since the GDAL of pyogrio's wheels has no Parquet driver."""
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with file.open() as stream:
            reader = parquet.ParquetFile(stream)
            check_feature_count(reader.metadata.num_rows, file)
            metadata = json.loads((reader.metadata.metadata or {})[b"geo"])
            table = reader.read()
        column = metadata["columns"][metadata["primary_column"]]
        if column["encoding"] != "WKB":
            raise ValueError(f"its geometry encoding is {column['encoding']}; save it with the encoding WKB")
        geometries = shapely.from_wkb(table[metadata["primary_column"]].to_numpy(), on_invalid="fix")
    except (OSError, ValueError, KeyError) as error:
        message = f"missing key {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{file} cannot be read as GeoParquet ({message}).") from error
    names = [name for name in table.column_names if name not in (*metadata["columns"], "bbox", "__index_level_0__")]
    properties = pd.DataFrame(table.select(names).to_pydict(), range(len(table)), dtype=object)
    return Features(geometries, properties, column.get("crs", WGS84), (file,))


def read_with_gdal(file: File, layer: str | None, encoding: str) -> Features:
    """Read a Shapefile, GeoPackage, FlatGeobuf or KML file, from a copy, since it may be in an archive."""
    import pyogrio.raw  # It loads a GDAL of its own, which other sources do not need.

    is_kml = get_suffix(file) in (".kml", ".kmz")
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # GDAL warns of unclosed rings and M coordinates, which do no harm.
        path = Path(directory, "labels.kml" if is_kml else f"labels{get_suffix(file)}")
        files = _copy_kml(file, path) if is_kml else _copy_files(file, path)
        try:
            names = [name for name, geometry_type in pyogrio.list_layers(path) if geometry_type]
            if get_suffix(file) == ".shp" or not names:
                layer = None  # The copy's only layer has the copy's name.
            if not names or layer not in (None, *names) or (layer is None and len(names) > 1 and not is_kml):
                raise InputError(f"{file} has the layers [{format_list(names, 20)}]. Select one with layer= (--layer).")
            geometries, frames = [], []
            for name in [layer] if layer else names:
                check_feature_count(pyogrio.read_info(path, name)["features"], file)
                user_encoding = None if encoding == "utf-8-sig" else encoding
                metadata, _, wkb, fields = pyogrio.raw.read(path, name, user_encoding, force_2d=True)
                geometries.append(shapely.from_wkb(wkb, on_invalid="fix"))
                columns = {key: values.tolist() for key, values in zip(metadata["fields"], fields, strict=True)}
                frames.append(pd.DataFrame(columns, range(len(wkb)), dtype=object))
        except InputError:
            raise
        except UnboundLocalError as error:  # pyogrio fails so on a CRS that is not UTF-8.
            raise InputError(f"The coordinate system of {file} is not UTF-8 text. Save its .prj as UTF-8.") from error
        except (pyogrio.errors.DataSourceError, pyogrio.errors.DataLayerError, ValueError, LookupError) as error:
            hint = " Pass its text encoding as encoding= (--encoding)." * isinstance(error, UnicodeError)
            raise InputError(f"{file} cannot be read ({str(error).replace(str(path), str(file))}).{hint}") from error
    properties = pd.concat(frames, ignore_index=True)
    if is_kml:  # Each folder is a layer, and every placemark has the same standard fields.
        properties = (
            properties.drop(columns=KML_STYLE_FIELDS, errors="ignore").replace("", None).dropna(axis=1, how="all")
        )
        if len(frames) > 1 and "folder" not in properties:
            properties["folder"] = np.repeat(names, list(map(len, frames)))
    crs = metadata["crs"]
    return Features(np.concatenate(geometries), properties, None if "Undefined" in (crs or "")[:40] else crs, files)


def _copy_files(file: File, path: Path) -> tuple[File, ...]:
    """Copy `file` to `path`, with the files that belong to it, and return the originals."""
    with file.open() as stream:
        if not stream.read(16).startswith(SIGNATURES[path.suffix]):
            raise InputError(f"{file} does not have the content of a {path.suffix} file.")
    files, stem = {path.suffix: file}, os.path.splitext(file.member or file.path)[0]
    for suffix in COMPANION_SUFFIXES.get(path.suffix, ()):
        names = (stem + suffix, stem + suffix.upper())
        candidates = (file._replace(member=name) if file.member else File(name) for name in names)
        if companion := next(filter(File.exists, candidates), None):
            files[suffix] = companion
    if path.suffix == ".shp" and (missing_suffixes := sorted({".shx", ".dbf"} - set(files))):
        raise InputError(f"{file} lacks its {format_list(missing_suffixes)} file. Keep a Shapefile's files together.")
    for suffix, original in files.items():
        with original.open() as stream, open(path.with_suffix(suffix), "wb") as output_stream:
            shutil.copyfileobj(stream, output_stream)
    return tuple(files.values())


def _copy_kml(file: File, path: Path) -> tuple[File, ...]:
    """Write the document without comments and namespaces, by which GDAL could take it for another format."""
    try:
        content = file.read()
        if get_suffix(file) == ".kmz":
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                content = archive.read(next((name for name in archive.namelist() if name.endswith(".kml")), "doc.kml"))
        root = ElementTree.fromstring(content)
    except (ElementTree.ParseError, zipfile.BadZipFile, KeyError) as error:
        raise InputError(f"{file} is not valid KML ({error}).") from error
    for node in root.iter():
        node.tag = node.tag.rpartition("}")[2]
        node.attrib = {key: value for key, value in node.items() if key in ("id", "name", "type") or value[:1] == "#"}
    if root.tag != "kml":
        raise InputError(f"{file} is not KML: its root element is {root.tag}.")
    root.attrib = {"xmlns": "http://www.opengis.net/kml/2.2"}
    path.write_bytes(ElementTree.tostring(root, encoding="utf-8"))
    return (file,)
