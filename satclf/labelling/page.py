"""The offline page on which chips are labelled. Its script is `templates/labelling.js`."""

import csv
import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from satclf.data import Chips
from satclf.data.readers.tables import BASE_DIRECTORY_HEADER
from satclf.labelling.images import render_chip_images
from satclf.utils import format_csv, normalise_name, write_text
from satclf.utils.html_rendering import render_template


def write_page(
    path: Path,
    download_name: str,
    chips: Chips,
    table: pd.DataFrame,
    classes: Sequence[str],
    groups: Sequence[str],
    notes: Sequence[str],
    multilabel: bool = False,
) -> None:
    """Write a page that shows `chips`, and saves `table` with their labels.

    Args:
        path: The HTML file.
        download_name: The file name of the saved table.
        chips, table: One chip for each row. `label` has the initial labels, and `suggested` any predicted ones.
        classes: The classes that have a key from the start.
        groups: Each chip's heading. Larger groups come first.
        notes: Text to show under each chip's image.
        multilabel: Whether a key toggles a tag. `suggested` then has lists of tags.
    """
    suggestions = table["suggested"].tolist() if "suggested" in table else [[]] * len(table)
    table = table.drop(columns="suggested") if multilabel and "suggested" in table else table
    if "file" in table:  # The paths then resolve from the browser's download directory too.
        table = table.assign(**{BASE_DIRECTORY_HEADER: path.resolve().parent.as_posix()})
    header, *rows = csv.reader(io.StringIO(format_csv(table)))
    images, context_ratio = render_chip_images(chips)
    # Another round that reuses the name gets its own stored labels.
    digest = hashlib.sha256(
        repr([download_name, table.drop(columns=BASE_DIRECTORY_HEADER, errors="ignore").to_csv()]).encode()
    )
    digest.update(np.array([image[::8, ::8] for image in images]).tobytes())
    state = {
        "storageKey": f"satclf-labels-{digest.hexdigest()[:24]}",
        "downloadName": download_name,
        "header": header,
        "rows": rows,
        "classes": list({normalise_name(name): name for name in classes}.values()),
        "isMultilabel": multilabel,
        "labels": [[label] if isinstance(label, str) else [] for label in table["label"]],
        "suggestions": [[each] if isinstance(each, str) else each for each in suggestions],
    }
    items = pd.DataFrame({"id": chips.table["id"], "note": list(notes), "image": pd.Series(images, dtype=object)})
    sections = sorted(items.groupby(np.array(groups, object), sort=False), key=lambda section: -len(section[1]))
    page = render_template(
        "labelling.html",
        state=state,
        sections=[(title, list(section.itertuples())) for title, section in sections],
        context_ratio=context_ratio,
        aspect=chips.shape[1] / chips.shape[0],
    )
    write_text(path, page)
