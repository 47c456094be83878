"""Tables whose rows are positions on a scene, and not image files."""

import io
import re
import zipfile
from contextlib import suppress

import numpy as np
import pandas as pd
import shapely

from satclf.data.readers import tables
from satclf.data.readers.cells import FILE_HEADERS, WORKBOOK_SUFFIXES, normalise_header
from satclf.data.readers.request import LoadRequest
from satclf.data.readers.vector_formats import Features, check_feature_count
from satclf.raster import WGS84, Directory, File
from satclf.utils import InputError, format_list

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
DEGREE_HEADERS = (
    ("longitude", "lon", "lng", "long", "decimallongitude"),
    ("latitude", "lat", "decimallatitude"),
)
PROJECTED_HEADERS = (("x", "easting", "pointx", "xcoord"), ("y", "northing", "pointy", "ycoord"))
WKT_HEADERS = ("wkt", "geometry", "geom")
HEADER_BYTES, SAMPLE_ROW_COUNT = 2**14, 20


def read_coordinate_table(source: File | pd.DataFrame, request: LoadRequest) -> Features | None:
    """Return None if the table has no coordinates, or lists image files."""
    name = "The table" if isinstance(source, pd.DataFrame) else str(source)
    keys, images = list_header_keys(source, request.encoding), request.images_location
    may_list_files = request.images is None or isinstance(images, Directory)
    file_keys = keys & set(FILE_HEADERS)
    has_file_column = request.columns.file or any(
        re.search("file|fname|path|image|img|picture", key) for key in file_keys
    )
    if may_list_files and (has_file_column or (file_keys and request.images is None)):
        return None
    # crs= states that the projected columns are meant, in a table that has both kinds.
    pairs = [PROJECTED_HEADERS, DEGREE_HEADERS] if request.crs else [DEGREE_HEADERS, PROJECTED_HEADERS]
    headers = next((pair for pair in pairs if all(keys & set(axis) for axis in pair)), (WKT_HEADERS,))
    if not (key := next((key for key in headers[-1] if key in keys), None)):
        return None
    if isinstance(source, pd.DataFrame) and "geometry" in source and shapely.is_geometry(source["geometry"]).any():
        geometries = np.array(source["geometry"], object)  # A GeoDataFrame has a `crs` too.
        properties = pd.DataFrame(source.drop(columns="geometry")).reset_index(drop=True)
        geometries[~shapely.is_geometry(geometries)] = None
        return Features(geometries, properties, getattr(source, "crs", WGS84))
    cells = tables.read_cells(source, name, key, request.encoding, request.sheet)
    id_column = tables.find_column(cells, None, FILE_HEADERS, name)
    if id_column and isinstance(images, Directory) and any(map(images.find_image, cells[id_column][:SAMPLE_ROW_COUNT])):
        return None
    columns = [column for axis in headers if (column := tables.find_column(cells, None, axis, name))]
    if len(columns) < len(headers):
        return None
    check_feature_count(len(cells), name)
    geometries = _parse_geometries(cells[columns], name, request.skip_bad)
    files = (source,) if isinstance(source, File) else ()
    return Features(geometries, cells.drop(columns=columns), None if headers == PROJECTED_HEADERS else WGS84, files)


def list_header_keys(source: File | pd.DataFrame, encoding: str) -> set[str]:
    """Return the normalised cells at the start of a table, so that other tables are not parsed twice."""
    if isinstance(source, pd.DataFrame):
        text = ",".join(map(str, [source.index.name, *source]))
    elif str(source).lower().endswith(WORKBOOK_SUFFIXES):
        text = ""
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(source.read())) as workbook:
            for name in filter(re.compile("xl/(sharedStrings|worksheets/sheet)").match, workbook.namelist()):
                with workbook.open(name) as stream:
                    text += stream.read(HEADER_BYTES).decode(errors="ignore")
    else:
        text = ""
        with source.open() as stream, suppress(LookupError):  # The table reader reports an unknown encoding.
            text = stream.read(HEADER_BYTES).decode(encoding, errors="ignore")
    return set(map(normalise_header, re.split(r"[,;\t|\r\n<>]", text)))


def _parse_geometries(cells: pd.DataFrame, name: str, skip_bad: bool) -> np.ndarray:
    """Parse one column of WKT, or two of coordinates. A row with an empty cell has no geometry."""
    if cells.shape[1] == 1:
        geometries = shapely.from_wkt(cells.iloc[:, 0].to_numpy(object), on_invalid="ignore")
    else:
        coordinates = cells.apply(tables.parse_numbers).to_numpy(float)
        geometries = shapely.points(np.nan_to_num(coordinates))
        geometries[~np.isfinite(coordinates).all(axis=1)] = None
    is_empty = cells.isin(["", "NA", "NaN", "nan", "N/A", "n/a"]).any(axis=1)
    if len(invalid_rows := cells[shapely.is_missing(geometries) & ~is_empty]) and not skip_bad:
        examples = format_list(
            (f"row {row} ({', '.join(values)[:60]})" for row, *values in invalid_rows.itertuples()), 20
        )
        raise InputError(
            f"{name} has an invalid {' or '.join(cells)} in {examples}. "
            "Use decimal numbers, or skip these rows with skip_bad=True (--skip-bad)."
        )
    return np.asarray(geometries)
