"""Boxes as the columns of a table."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from satclf.data.readers.boxes import clip_boxes, read_width_and_height
from satclf.data.readers.cells import normalise_header
from satclf.data.readers.tables import parse_numbers, reject_cells
from satclf.data.records import Records
from satclf.raster.filesystem import Directory, File
from satclf.utils import emit_notice, format_list

# By layout, in order of precedence: the normalised headers, without a `bbox` prefix.
BOX_HEADERS = {
    "corners": (
        "x1 y1 x2 y2 x3 y3 x4 y4", "x0 y0 x1 y1 x2 y2 x3 y3", "xmin ymin xmax ymax", "minx miny maxx maxy",
        "x0 y0 x1 y1", "x1 y1 x2 y2", "left top right bottom", "xtl ytl xbr ybr", "colmin rowmin colmax rowmax",
    ),
    "centre": ("xcenter ycenter w h", "centerx centery w h", "cx cy w h", "xc yc w h"),
    "origin": ("x y w h", "xmin ymin w h", "left top w h", "x1 y1 w h", "x0 y0 w h"),
}  # fmt: skip
SIZE_HEADERS = ("imagew imageh", "imgw imgh", "w h")
SAMPLE_ROW_COUNT = 32


def pop_boxes(cells: pd.DataFrame, image_names: pd.Series, images: Directory, source: str) -> np.ndarray | None:
    """Remove the columns of boxes from `cells`.

    Returns:
        An array of shape (row_count, 6): left, top, right, bottom, and the image's declared width and height, with
        NaN where unknown. None if the table has no boxes.
    """
    # `bbox_width` takes precedence over `width`, which is then the image's.
    headers = {_normalise_box_header(header): header for header in sorted(map(str, cells), key=len)}
    matches = ((layout, keys.split()) for layout, spellings in BOX_HEADERS.items() for keys in spellings)
    layout, keys = next((match for match in matches if set(match[1]) <= set(headers)), ("", []))
    if not keys:
        return None
    box_headers = [headers.pop(key) for key in keys]
    values = np.column_stack([parse_numbers(cells[header]) for header in box_headers])
    if len(keys) == 8:
        values = np.hstack([values.reshape(-1, 4, 2).min(axis=1), values.reshape(-1, 4, 2).max(axis=1)])
    elif layout != "corners":
        origins = values[:, :2] - (values[:, 2:] / 2 if layout == "centre" else 0)
        values = np.hstack([origins, origins + values[:, 2:]])
    if not image_names.dropna().duplicated().any() and _are_extents(values, image_names, images):
        emit_notice(f"{format_list(box_headers, 8)} in {source} are not pixels of the images, which are read whole.")
        return None
    invalid_mask = ~np.isfinite(values).all(axis=1) & ~cells[box_headers].isin(["", "NA", "NaN", "nan"]).all(axis=1)
    invalid_boxes = pd.Series([", ".join(row) for row in cells[box_headers][invalid_mask].to_numpy()], name="box")
    reject_cells(invalid_boxes.set_axis(cells.index[invalid_mask]), source, "Use numbers of pixels.")
    size_keys = next((keys.split() for keys in SIZE_HEADERS if set(keys.split()) <= set(headers)), [])
    sizes = np.full((len(cells), 2), np.nan)
    if size_keys:
        sizes = np.column_stack([parse_numbers(cells[headers[key]]) for key in size_keys])
        box_sizes = values[:, 2:] - values[:, :2]
        if not (np.abs(sizes - box_sizes) > 1.5).any():  # These are the sizes of the boxes.
            sizes[:] = np.nan
    for header in (*box_headers, *(headers[key] for key in size_keys)):
        del cells[header]
    return np.hstack([values, sizes])


def create_records(rows: pd.DataFrame, boxes: np.ndarray, files: Mapping[str, File], source: str) -> Records:
    """Return a record for each usable box of `pop_boxes`. The index of `rows` is kept."""
    declared_sizes = dict(zip(rows["id"], np.nan_to_num(boxes[:, 4:]).tolist(), strict=True))
    return clip_boxes(rows, boxes[:, :4], files, source, declared_sizes.get)


def _normalise_box_header(header: str) -> str:
    key = re.sub(r"^(bounding|bnd|b)?box|px$", "", normalise_header(header))
    return key.replace("width", "w").replace("height", "h").replace("centre", "center")


def _are_extents(boxes: np.ndarray, image_names: pd.Series, images: Directory) -> bool:
    """Return whether most boxes locate their image on the ground or in a scene, and not an object in the image."""
    indices = np.flatnonzero(image_names.notna().to_numpy() & np.isfinite(boxes).all(axis=1))
    indices = indices[:: max(1, len(indices) // SAMPLE_ROW_COUNT)]
    if not len(indices) or ((sample := boxes[indices]).min() >= -0.5 and sample.max() <= 1.5):
        return False
    sizes = np.array([read_width_and_height(images.get_file(image)) for image in image_names.iloc[indices]])
    is_outside = ((sample[:, :2] >= sizes) | (sample[:, 2:] <= 0)).any(axis=1)
    return bool((is_outside | (np.abs(sample[:, 2:] - sample[:, :2]) < 1).all(axis=1)).mean() >= 0.5)
