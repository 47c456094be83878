"""Directories that are not classes: images beside their masks, and a directory of band files for each chip."""

import json
import os
import posixpath
import re
from collections import defaultdict

import pandas as pd

from satclf.data.readers import image_directory, tags
from satclf.data.readers.label_rasters import LabelRasterReader
from satclf.data.readers.request import LoadRequest
from satclf.data.records import Records, report_skipped
from satclf.data.sources import ChipSource
from satclf.raster import Directory, Raster
from satclf.raster.bands import parse_band_name
from satclf.raster.filesystem import parse_split_name
from satclf.raster.locations import BandStack
from satclf.raster.scene_files import MAX_LAYER_COUNT, RESOLUTION_TOKEN
from satclf.utils import InputError, format_count, format_list

MASK_WORDS = r"masks?|labels?|gts?|ground[_ -]?truths?|ann|annotations?|segmentations?|segmentationclass"
IMAGE_WORDS = r"images?|imgs?|jpegimages|sat|rgb|inputs?|chips?|tiles?|src"
MASK_REGEX = re.compile(rf"(?<![a-z])(?:{MASK_WORDS})(?![a-z])")
ROLE_REGEX = re.compile(rf"(?<![a-z])(?:{MASK_WORDS}|{IMAGE_WORDS})(?![a-z])")


def read_masked_images(directory: Directory, request: LoadRequest) -> Records | None:
    """Return the chips of images that each have a mask, or None if `directory` has no masks."""
    images, names = request.images_location, directory.image_names
    if isinstance(images, Directory) and os.path.abspath(str(images)) != os.path.abspath(str(directory)):
        mask_names, image_names = names, images.image_names
    elif MASK_REGEX.search("\n".join(names).lower()):
        images, mask_names = directory, [name for name in names if MASK_REGEX.search(name.lower())]
        image_names = sorted(set(names) - set(mask_names))
    else:
        return None
    masks_by_key = defaultdict(list)
    for name in mask_names:
        masks_by_key[_get_pair_key(name)].append(name)
    pairs = {name: masks_by_key[key] for name in image_names if (key := _get_pair_key(name)) in masks_by_key}
    if not pairs or 2 * len(pairs) < len(masks_by_key):
        if images is directory:
            _check_unpaired_masks(directory, image_names, mask_names)
        return None
    reader, error_messages = LabelRasterReader(request, len(pairs)), []
    for name, (mask_name, *other_masks) in pairs.items():
        split = next(filter(None, map(parse_split_name, name.split("/")[:-1])), None)
        try:
            if other_masks:
                raise InputError(f"{name} has several masks: {format_list([mask_name, *other_masks])}.")
            reader.add(directory.get_file(mask_name), images.get_file(name), group=name, split=split)
        except InputError as error:
            error_messages.append(str(error))
    if error_messages and (not request.skip_bad or len(error_messages) == len(pairs)):
        raise InputError(
            f"{format_count(len(error_messages), 'image')} of {images} cannot be labelled by a mask. "
            "To skip them, pass skip_bad=True (--skip-bad).\n  " + "\n  ".join(error_messages[:20])
        )
    skip_counts = {"without a mask": len(image_names) - len(pairs), "unreadable": len(error_messages)}
    report_skipped(skip_counts, "image", images)
    records = reader.create_records(directory)
    records.table = records.table.dropna(axis=1, how="all")  # There may be no split.
    records.label_paths = [directory.get_file(name).path for name in mask_names]
    return records


def _check_unpaired_masks(directory: Directory, image_names: list[str], mask_names: list[str]) -> None:
    """Refuse directories of images and of masks that correspond, although their files' names do not."""
    mask_parents = {_get_pair_key(f"{parent}/_"): parent for parent in set(map(posixpath.dirname, mask_names))}
    for parent in sorted(set(map(posixpath.dirname, image_names))):
        mask_parent = mask_parents.get(_get_pair_key(f"{parent}/_"), "")
        if ROLE_REGEX.search(parent.lower()) and MASK_REGEX.search(mask_parent.lower()):
            raise InputError(f"{directory} has images in {parent} and masks in {mask_parent}. Give each pair one name.")


def _get_pair_key(name: str) -> tuple[str, ...]:
    """Return what the paths of an image and its mask share: their words, except those for their roles."""
    return tuple(re.findall(r"[^\W_]+", ROLE_REGEX.sub("", posixpath.splitext(name.lower())[0])))


def read_band_directories(directory: Directory, request: LoadRequest) -> Records | None:
    """Return a chip for each directory of band files, as BigEarthNet has them, or None if there are other images."""
    names_by_parent = defaultdict(list)
    for name in directory.image_names:
        names_by_parent[name.rpartition("/")[0] or "."].append(name)
    if not names_by_parent or not _has_band_files(directory, max(names_by_parent.values(), key=len)):
        return None
    stacks = {
        parent: BandStack(f"{directory}/{parent}", tuple(map(directory.get_file, bands)), tuple(bands.values()))
        for parent, names in names_by_parent.items()
        if (bands := _find_band_files(names))
    }
    other_count = len(directory.image_names) - sum(len(stack.layers) for stack in stacks.values())
    report_skipped({"whose name has no band": other_count}, "image", directory)
    records = Records(pd.DataFrame({"id": list(stacks)}), ChipSource(list(stacks.values())))
    return _label_band_directories(records, directory) if request.labelled else records


def _find_band_files(names: list[str]) -> dict[str, str]:
    """Return the band of each TIFF or JPEG 2000 file that has one in its name."""
    names = [name for name in names if name.lower().endswith((".tif", ".tiff", ".jp2"))]
    return {name: band for name in names if (band := parse_band_name(name))}


def _has_band_files(directory: Directory, names: list[str]) -> bool:
    """Return whether most of `names` are one-band files that differ only in their band's name."""
    bands = _find_band_files(names) if len(names) <= MAX_LAYER_COUNT else {}
    if len(set(bands.values())) < max(2, len(bands), len(names) / 2):
        return False
    if len({RESOLUTION_TOKEN.sub("", name).replace(band, "") for name, band in bands.items()}) > (len(bands) + 1) / 2:
        return False
    with Raster(directory.get_file(next(iter(bands)))) as raster:
        return raster.layout.band_count == 1


def _label_band_directories(records: Records, directory: Directory) -> Records:
    """Take the labels from BigEarthNet's metadata files, or else from the names of the parent directories."""
    suffix, ids = "labels_metadata.json", records.table["id"].tolist()
    files = {
        posixpath.dirname(name) or ".": directory.get_file(name) for name in directory.names if name.endswith(suffix)
    }
    if not files:
        parents = [tuple(chip_id.split("/")[:-1]) for chip_id in ids]
        records.table = records.table.assign(**image_directory._infer_labels_and_splits(parents, directory))
        return records
    tags_by_id, invalid_files = {}, []
    for chip_id, file in files.items():
        try:
            tags_by_id[chip_id] = sorted(name.strip() for name in json.loads(file.read_text())["labels"])
        except LookupError, TypeError, AttributeError, ValueError:
            invalid_files.append(file)
    if invalid_files:
        raise InputError(f"{format_list(invalid_files, 20)} must be JSON with a list of names under `labels`.")
    records.label_paths = [file.path for file in files.values()]
    if any(len(names) > 1 for names in tags_by_id.values()):
        return tags.assign_tags(records, list(map(tags_by_id.get, ids)))
    records.table["label"] = [next(iter(tags_by_id.get(chip_id, ())), None) for chip_id in ids]
    return records
