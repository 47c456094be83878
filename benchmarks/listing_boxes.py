"""The time to list boxes in each format, and to match file names that repeat across directories.

Usage: python benchmarks/listing_boxes.py [COUNT ...]
"""

import io
import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd
from PIL import Image

import satclf

BOXES = [(left, top, left + 20, top + 20) for left in range(0, 200, 20) for top in range(0, 200, 20)]  # Per image.
FILES_PER_DIRECTORY = 10


def encode_png(size):
    Image.new("RGB", (size, size)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def write_box_sources(root, box_count):
    """Write the same boxes in every format, and return the source of each."""
    voc_box = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
    voc_object = f"<object><name>ship</name>{voc_box}</object>"
    annotation_files = {
        "voc/Annotations/{}.xml": f"<annotation>{''.join(voc_object.format(*box) for box in BOXES)}</annotation>",
        "dota/labelTxt/{}.txt": "".join("{0} {1} {2} {1} {2} {3} {0} {3} ship 0\n".format(*box) for box in BOXES),
        "yolo/labels/{}.txt": "".join(f"0 {(box[0] + 10) / 200} {(box[1] + 10) / 200} 0.1 0.1\n" for box in BOXES),
    }
    image_ids, content = range(box_count // len(BOXES)), encode_png(200)
    for template, text in annotation_files.items():
        (root / template).parent.mkdir(parents=True)
        (images := (root / template).parent.parent / "images").mkdir()
        for image_id in image_ids:
            (root / template.format(image_id)).write_text(text)
            (images / f"{image_id}.png").write_bytes(content)
    rows = [(f"voc/images/{image_id}.png", *box, "ship") for image_id in image_ids for box in BOXES]
    pd.DataFrame(rows, columns=["file", "xmin", "ymin", "xmax", "ymax", "label"]).to_csv(root / "boxes.csv")
    document = {
        "images": [{"id": image_id, "file_name": f"voc/images/{image_id}.png"} for image_id in image_ids],
        "annotations": [
            {"image_id": image_id, "category_id": 1, "bbox": [*box[:2], 20, 20]}
            for image_id in image_ids
            for box in BOXES
        ],
    }
    (root / "coco.json").write_text(json.dumps(document))
    return [root / name for name in ("boxes.csv", "coco.json", "voc", "dota", "yolo")]


def write_repeated_names(root, file_count):
    """Write `wrapper/siteN/M.png`, and return the names without the wrapper and the suffix."""
    names = ["site{}/{}".format(*divmod(index, FILES_PER_DIRECTORY)) for index in range(file_count)]
    content = encode_png(8)
    for name in names:
        (path := root / "wrapper" / f"{name}.png").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    return names


def measure_listing(name, expected_count, list_chips, *arguments, **options):
    start_time = time.perf_counter()
    chips = list_chips(*arguments, **options)
    print(f"{name:24}{expected_count:>10,}{time.perf_counter() - start_time:8.2f} s", flush=True)
    assert len(chips) == expected_count
    return chips


for count in map(int, sys.argv[1:] or (100_000, 1_000_000)):
    with tempfile.TemporaryDirectory() as directory:
        for source in write_box_sources(Path(directory), count):
            measure_listing(source.name, count, satclf.data.load, source)
    with tempfile.TemporaryDirectory() as directory:
        names = write_repeated_names(Path(directory), count // 10)
        table = pd.DataFrame({"file": names, "label": "ship"})
        chips = measure_listing("repeated names, table", len(names), satclf.data.load, table, images=directory)
        measure_listing("repeated names, select", len(names), chips.select, names)
