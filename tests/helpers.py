"""Generators of test data in real file formats, and other shared test utilities."""

import io
import json
import subprocess
import sys

import numpy as np
import rasterio
from PIL import Image
from rasterio.transform import from_origin

UTM = {"crs": "EPSG:32633", "transform": from_origin(500_000, 5_000_000, 10, 10)}


def make_noise(shape=(16, 16, 3), dtype="uint8", seed=0):
    return np.random.default_rng(seed).integers(1, 255 if dtype == "uint8" else 30_000, shape).astype(dtype)


def make_mosaic(chips, rows):
    """Tile `chips` into one image, in row-major order."""
    return np.concatenate([np.concatenate(list(row), axis=1) for row in np.split(chips, rows)])


def read_image(path):
    return Image.open(io.BytesIO(path.read_bytes()))


def write_image(path, pixels=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(make_noise(seed=list(str(path).encode())) if pixels is None else pixels).save(path, **options)
    return path


def write_raster(path, pixels, names=None, driver="GTiff", **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    height, width, band_count = pixels.shape
    with rasterio.open(path, "w", driver, width, height, band_count, dtype=pixels.dtype, **options) as raster:
        raster.write(np.moveaxis(pixels, -1, 0))
        if names:
            raster.descriptions = names
    return path


def write_image_tree(root, *names):
    for name in names:
        write_image(root / name)
    return root


def write_split_directories(root, chips, **counts):
    """Write the first chips as `split/label/index.png`. `counts` maps each split name to its chip count."""
    for index, split in enumerate(np.repeat(list(counts), list(counts.values()))):
        write_image(root / split / str(chips.labels[index]) / f"{index}.png", chips.pixels()[index])
    return root


def write_json(path, document):
    path.write_text(json.dumps(document))
    return path


def make_xview_feature(picture, type_id, bounds):
    return {"type": "Feature", "properties": {"image_id": picture, "type_id": type_id, "bounds_imcoords": bounds}}


def make_course_document(labelled_files, side):
    """Return the xView course's newer layout: dicts keyed by index, and class names in `category_id`."""
    names = sorted(set(labelled_files.values()))
    return {
        "images": {
            str(index): {"image_id": file.rpartition("/")[2], "filename": file}
            for index, file in enumerate(labelled_files)
        },
        "annotations": {
            str(index): {"image_id": file.rpartition("/")[2], "category_id": label, "bbox": [0, 0, side, side]}
            for index, (file, label) in enumerate(labelled_files.items())
        },
        "categories": {str(index): {"id": 13 + index, "name": name} for index, name in enumerate(names)},
    }


def get_labels_by_id(chips):
    names = [chips.classes[label] if label >= 0 else None for label in chips.labels]
    return dict(zip(chips.table["id"], names, strict=True))


def run_python(code, *arguments, **options):
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 0, process.stderr[-3000:]
    return process
