"""Readers of Ships in Satellite Imagery, as `shipsnet.json` and as a flat directory of PNGs."""

import json
import re

import numpy as np
import pandas as pd

from satclf.data.records import Records, report_skipped
from satclf.data.sources import ArraySource, ChipSource
from satclf.raster import RGB, Directory
from satclf.utils import InputError

CLASSES = ("no-ship", "ship")
CHIP_SIZE = 80
FILE_NAME_PATTERN = re.compile(r"(?:^|/)([01])__([^/]+)__(-?[\d.]+)_(-?[\d.]+)\.png$", re.IGNORECASE)


def is_shipsnet_json(content: bytes) -> bool:
    return b'"scene_ids"' in content and b'"data"' in content


def is_shipsnet_directory(directory: Directory) -> bool:
    """Return whether most image names match. Kaggle's download also contains a few full scenes."""
    match_count = sum("__" in name and bool(FILE_NAME_PATTERN.search(name)) for name in directory.image_names)
    return match_count * 2 > len(directory.image_names)


def read_shipsnet_directory(directory: Directory) -> Records:
    matches = [match for name in directory.image_names if (match := FILE_NAME_PATTERN.search(name))]
    matches.sort(key=lambda match: match[1] == "0")  # Ships come first, as they do in the JSON file.
    report_skipped({"without a ShipsNet file name": len(directory.image_names) - len(matches)}, "image", directory)
    rows = [(match.string, int(match[1]), match[2], float(match[3]), float(match[4])) for match in matches]
    return Records(_create_table(rows), ChipSource([directory.get_file(match.string) for match in matches]), CLASSES)


def read_shipsnet_json(content: bytes, name: str) -> Records:
    try:
        spans, metadata = _partition_document(content)
        arrays = np.empty((len(spans), CHIP_SIZE, CHIP_SIZE, 3), "uint8")
        for chip, span in zip(arrays, spans, strict=True):
            values = np.fromstring(content[span], "int64", sep=",")
            if values.size != chip.size or values.min() < 0 or values.max() > 255:
                raise ValueError(f"a chip must be {chip.size:,} values from 0 to 255")
            chip[:] = values.reshape(3, CHIP_SIZE, CHIP_SIZE).transpose(1, 2, 0)  # The file is band-sequential.
        rows = zip(metadata["labels"], metadata["scene_ids"], metadata["locations"], arrays, strict=True)
        table = _create_table([(f"{label}__{scene}__{x}_{y}", label, scene, x, y) for label, scene, (x, y), _ in rows])
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{name} is not a valid ShipsNet file ({error}).") from error
    return Records(table, ArraySource(arrays), classes=CLASSES, bands=RGB)


def _partition_document(content: bytes) -> tuple[list[slice], dict[str, list]]:
    """Return each chip's byte range, and the other entries. Parsing the pixels as JSON would take gigabytes."""
    data_offset = content.index(b"[", content.index(b'"data"')) + 1
    spans, offset = [], data_offset
    while 0 <= (start := content.find(b"[", offset)) < (end := content.index(b"]", offset)):
        spans.append(slice(start + 1, end))
        offset = end + 1
    return spans, json.loads(content[:data_offset] + content[offset:])


def _create_table(rows: list[tuple[str, int, str, float, float]]) -> pd.DataFrame:
    table = pd.DataFrame(rows, columns=["id", "label", "group", "longitude", "latitude"])
    return table.assign(label=[dict(enumerate(CLASSES))[label] for label in table["label"]])
