"""Readers of Pascal VOC and DOTA, which have one file of pixel coordinates per image."""

import math
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from satclf.data.readers import layouts
from satclf.data.readers.boxes import MISSING_BOX, Annotation, compute_bounds, create_box_records, parse_box
from satclf.data.records import Records
from satclf.raster.filesystem import Directory
from satclf.utils import InputError, format_count, format_list

_DOTA_LINE = r"^[ \t]*((?:-?\d[\d.e+-]*[ \t,]+){8})([^\d\s.,-].*?)(?:[ \t,]+\d)?\s*$"
_DOTA_HEADER = re.compile(r"\s*([a-z ]+:.*)?", re.IGNORECASE)


def find_voc_files(directory: Directory) -> list[str]:
    names = layouts.list_annotation_files(directory, ".xml")
    samples = layouts.read_samples(directory, names)
    return names if any(re.search(rb"<annotation[\s>]", sample) for sample in samples) else []


def find_dota_files(directory: Directory) -> list[str]:
    names = layouts.list_annotation_files(directory, ".txt")
    if any("labeltxt" in name.lower() for name in names):
        return names
    samples = layouts.read_samples(directory, names)
    return names if any(re.search(_DOTA_LINE.encode(), sample, re.MULTILINE) for sample in samples) else []


def read_voc(directory: Directory, names: Sequence[str], images: Directory) -> Records:
    """Read the XML files `names`. A file's stem identifies its image, since `filename` is stale after renaming."""
    matches, sizes, errors = layouts.match_images(names, images), {}, []
    annotations: list[Annotation] = []
    for name in names:
        try:
            root = ElementTree.fromstring(content := directory.get_file(name).read().strip())
        except (ElementTree.ParseError, ValueError, LookupError) as error:
            errors.append(f"{name} ({error})")
            continue
        if root.find("object/polygon/pt") is not None:
            layouts.reject_known_format(content, name)
        image = matches.get(name) or root.findtext("filename", "").strip() or name.removesuffix(".xml")
        sizes[image] = root.findtext("size/width"), root.findtext("size/height")
        for element in root.iterfind("object"):
            annotations.append((image, element.findtext("name", "").strip() or None, _parse_voc_box(element)))
    if errors:
        raise InputError(f"{directory} has {format_count(len(errors), 'invalid XML file')}: {format_list(errors, 10)}.")
    records = create_box_records(annotations, f"{directory} (Pascal VOC)", images, get_declared_size=sizes.get)
    return _add_splits_and_paths(records, directory, names, images)


def _parse_voc_box(element: ElementTree.Element) -> Sequence[float]:
    if (box := element.find("bndbox")) is not None:
        return parse_box([box.findtext(tag, "").replace(",", ".") for tag in ("xmin", "ymin", "xmax", "ymax")])
    # roLabelImg's oriented box, whose angle is in radians.
    x, y, width, height = parse_box([element.findtext(f"robndbox/{tag}") for tag in ("cx", "cy", "w", "h")])
    try:
        angle = float(element.findtext("robndbox/angle", "0"))
        cosine, sine = abs(math.cos(angle)), abs(math.sin(angle))
    except ValueError:
        return MISSING_BOX
    x_radius, y_radius = (width * cosine + height * sine) / 2, (width * sine + height * cosine) / 2
    return x - x_radius, y - y_radius, x + x_radius, y + y_radius


def read_dota(directory: Directory, names: Sequence[str], images: Directory) -> Records:
    """Read lines of four corners, a class and an optional difficulty."""
    matches, errors = layouts.match_images(names, images), []
    annotations: list[Annotation] = []
    for name in names:
        for line_number, line in enumerate(directory.get_file(name).read_text().splitlines(), start=1):
            try:
                if match := re.match(_DOTA_LINE, line):
                    box = compute_bounds([float(value) for value in match[1].replace(",", " ").split()])
                    annotations.append((matches.get(name, name), match[2], box))
                elif name in matches and not _DOTA_HEADER.fullmatch(line):
                    raise ValueError
            except ValueError:
                errors.append(f"Line {line_number} of {directory.get_file(name)} ({line[:80]})")
    layouts.reject_lines(errors, "DOTA's `x1 y1 x2 y2 x3 y3 x4 y4 class difficulty`")
    return _add_splits_and_paths(
        create_box_records(annotations, f"{directory} (DOTA)", images), directory, names, images
    )


def _add_splits_and_paths(records: Records, directory: Directory, names: Sequence[str], images: Directory) -> Records:
    lists = layouts.find_split_lists(directory)
    layouts.assign_splits(records, layouts.read_split_lists(lists, images, set(records.table["group"])))
    records.label_paths = layouts.list_paths([*map(directory.get_file, names), *(file for _, file in lists)])
    return records
