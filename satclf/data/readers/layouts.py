"""What the formats with one annotation file per image share, and refusals of the formats that are not read."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import PurePosixPath

from satclf.data.records import SPLIT_NAMES, Records
from satclf.raster.filesystem import Directory, File, parse_split_name
from satclf.utils import InputError, emit_notice, format_count, format_list

IMAGE_DIRECTORY = re.compile(r"(jpeg|png|all)?[ _-]?(images?|imgs?)", re.IGNORECASE)
_ANNOTATION_DIRECTORY = re.compile(r"labels?|labeltxt.*|annotations?|annfiles|anns?|xmls?", re.IGNORECASE)
_ANNOTATION_SUFFIXES = (".txt", ".xml", ".json", ".jsonl", ".geojson", ".csv", ".tsv", ".xlsx", ".mat", ".shp", ".gpkg")
_DOCUMENT_NAME = re.compile(r"readme|licen[cs]e|citation|copying", re.IGNORECASE)
UNREAD_FORMATS = {
    "LabelMe": rb'"shapes"\s*:|<annotation>.*<pt>',
    "Label Studio JSON": rb'"annotation_id"\s*:|"from_name"\s*:',
    "VGG Image Annotator": rb'"shape_attributes"\s*:|"_via_',
    "Create ML": rb'"annotations"\s*:\s*\[\s*\{\s*"label"',
    "Supervisely": rb'"classTitle"\s*:',
    "CVAT XML": rb"<annotations>",
    "HRSC2016": rb"<HRSC_Image>",
    "KITTI": rb"\A[A-Za-z]\S*( -?[\d.]+){14}",
    "NWPU VHR-10 text": rb"\A\( *\d+, *\d+\),\(",
    "VisDrone": rb"\A(\d+,){7}\d",
}
SAMPLE_FILE_COUNT, SAMPLE_BYTE_COUNT = 8, 2**13


def read_samples(directory: Directory, names: Sequence[str]) -> list[bytes]:
    """Return the first bytes of a few evenly spaced files, which identify their format."""
    samples = []
    for name in names[:: max(1, len(names) // SAMPLE_FILE_COUNT)]:
        with directory.get_file(name).open() as stream:
            samples.append(stream.read(SAMPLE_BYTE_COUNT).removeprefix(b"\xef\xbb\xbf"))
    return samples


def list_annotation_files(directory: Directory, suffixes: str | tuple[str, ...] = _ANNOTATION_SUFFIXES) -> list[str]:
    names = (name for name in directory.names if name.lower().endswith(suffixes))
    return [name for name in names if not _DOCUMENT_NAME.match(name.rpartition("/")[2])]


def reject_known_format(content: bytes, name: str) -> None:
    for format_name, pattern in UNREAD_FORMATS.items():
        if re.search(pattern, content[:SAMPLE_BYTE_COUNT], re.DOTALL):
            raise InputError(
                f"{name} has {format_name} annotations, which satclf does not read. "
                "Export them as COCO, Pascal VOC, YOLO or a table."
            )


def match_images(annotation_names: Iterable[str], images: Directory) -> dict[str, str]:
    """Map annotation files to the images that have their stem, in a parallel directory or else anywhere."""

    def create_key(name: str) -> tuple[str, ...]:
        *parents, stem = os.path.splitext(name)[0].casefold().split("/")
        return *(
            part
            for part in parents
            if not IMAGE_DIRECTORY.fullmatch(part) and not _ANNOTATION_DIRECTORY.fullmatch(part)
        ), stem

    images_by_key, images_by_stem = defaultdict(list), defaultdict(list)
    for image in images.image_names:
        images_by_key[key := create_key(image)].append(image)
        images_by_stem[key[-1]].append(image)
    keys = {name: create_key(name) for name in annotation_names}
    stem_counts, matches = Counter(key[-1] for key in keys.values()), {}
    for name, key in keys.items():
        candidates = images_by_key.get(key) or (images_by_stem[key[-1]] if stem_counts[key[-1]] == 1 else [])
        if len(candidates) > 1:  # VOC has masks with the stems of its images.
            candidates = [
                image for image in candidates if any(map(IMAGE_DIRECTORY.fullmatch, image.split("/")))
            ] or candidates
        if len(candidates) > 1:
            raise InputError(f"{name} could annotate any of {format_list(candidates)}. Pass one directory as images=.")
        if candidates:
            matches[name] = candidates[0]
    return matches


def read_split_lists(
    lists: Iterable[tuple[str, File]], images: Directory, annotated_images: Iterable[str] = ()
) -> dict[str, list[str]]:
    """Return the images that the text files of each split name. A stem prefers `annotated_images` to their masks."""
    members: dict[str, list[str]] = defaultdict(list)
    images_by_stem: dict[str, list[str | None]] = defaultdict(list)
    for image in annotated_images:
        images_by_stem[PurePosixPath(image).stem].append(image)
    for split, file in lists:
        lines = filter(None, map(str.strip, file.read_text().splitlines()))
        names = [name for line in lines for name in images_by_stem.get(line) or [images.find_image(line)]]
        if None in names:
            emit_notice(f"{file} lists {format_count(names.count(None), 'image')} missing from {images}.")
        members[split] += filter(None, names)
    return members


def find_split_lists(directory: Directory) -> list[tuple[str, File]]:
    """Return the lists named after a split, in the root of `directory` or in VOC's `ImageSets`."""
    pattern = re.compile(r"(.*/)?imagesets/(main/)?[^/]+\.txt|[^/]+\.txt", re.IGNORECASE)
    splits = {name: parse_split_name(PurePosixPath(name).stem) for name in directory.names if pattern.fullmatch(name)}
    return [(split, directory.get_file(name)) for name, split in splits.items() if split]


def assign_splits(records: Records, members: Mapping[str, Sequence[str]]) -> None:
    """Set the `split` of each box from its image's list, or without lists from its image's directory."""
    splits = {image: split for split in SPLIT_NAMES for image in members.get(split, ())}
    if repeated_count := sum(len(set(images)) for images in members.values()) - len(splits):
        if "train" not in splits.values():  # The training images also serve as a placeholder for another split.
            splits |= dict.fromkeys(members.get("train", ()), "train")
        emit_notice(f"Several splits list the same images ({repeated_count:,}). Each is kept in one split.")
    if not splits:
        for image in records.table["group"].unique():
            if split := next(filter(None, map(parse_split_name, image.split("/")[:-1])), ""):
                splits[image] = split
    if splits:
        records.table["split"] = records.table["group"].map(splits)


def reject_lines(errors: Sequence[str], expected: str) -> None:
    if errors:
        raise InputError(f"{format_count(len(errors), 'line')} must be {expected}: {format_list(errors, 10)}.")


def list_paths(files: Iterable[File]) -> list[str]:
    return list(dict.fromkeys(os.path.abspath(file.path) for file in files))
