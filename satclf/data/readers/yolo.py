"""The reader of YOLO annotations, which are one text file per image."""

import math
import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import yaml

from satclf.data.readers import layouts
from satclf.data.readers.boxes import Annotation, compute_bounds, create_box_records
from satclf.data.records import Records, report_skipped
from satclf.raster.filesystem import Directory, File, parse_split_name, resolve_path, strip_image_suffix
from satclf.utils import InputError, emit_notice, format_list

YAML_SUFFIXES = (".yaml", ".yml")
CLASS_FILE_SUFFIXES = ("classes.txt", ".names", "darknet.labels")
_BOX_LINE = re.compile(rb"\s*\d+( +[01]?\.\d+){4}")

type Config = dict[str, Any]


def read_yolo_directory(directory: Directory) -> Records | None:
    """Return the boxes in `directory`, or None if it has no YOLO labels."""
    if not (label_files := _find_label_files(directory)):
        return None
    configs = {}
    for name in (name for name in directory.names if name.lower().endswith(YAML_SUFFIXES)):
        try:
            configs[name] = _read_config(directory.get_file(name))
        except InputError:
            if posixpath.basename(name).startswith("data"):
                raise
    samples = layouts.read_samples(directory, list(label_files.values()))
    if not configs and not _list_class_files(directory):
        are_siblings = all(name == f"{strip_image_suffix(image)}.txt" for image, name in label_files.items())
        if are_siblings and not any(map(_BOX_LINE.match, samples)):
            return None
    for sample in samples:
        layouts.reject_known_format(sample, str(directory))
    if not configs:
        return _read_boxes(directory, {}, None)
    ranks = {name: (name.count("/"), not posixpath.basename(name).startswith("data")) for name in configs}
    best_rank = min(ranks.values())
    if len(names := [name for name in configs if ranks[name] == best_rank]) > 1:
        raise InputError(f"{directory} has the YOLO data files {format_list(names)}. Pass one of them.")
    return read_yolo_file(directory.get_file(names[0]), None, directory)


def read_yolo_file(file: File, images: Directory | None, ancestor: Directory | None = None) -> Records:
    """Read the data set that the YAML `file` describes. `ancestor` is a directory known to contain it."""
    config = _read_config(file)
    root = images or _find_root(file, config, ancestor)
    if ancestor is not None and os.path.abspath(str(root)) == os.path.abspath(str(ancestor)):
        root = ancestor  # It is already listed.
    elif ancestor is not None and not _find_label_files(root):
        root = ancestor
    return _read_boxes(root, config, file)


def _read_config(file: File) -> Config:
    try:
        # BaseLoader constructs only strings, so the class `no` does not become False.
        config = yaml.load(file.read_text(), yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{file} is not valid YAML ({' '.join(str(error).split())}).") from error
    if not isinstance(config, dict) or not {"names", "nc"} & set(config) or "backbone" in config:
        raise InputError(f"{file} is not a YOLO data file with `names` or `nc`.")
    names = config.get("names") or {}
    config["names"] = {str(index): name for index, name in enumerate(names)} if isinstance(names, list) else names
    if not isinstance(config["names"], dict) or not all(isinstance(name, str) for name in config["names"].values()):
        raise InputError(f"`names` in {file} must be a list of class names.")
    return config


def _list_entries(config: Config) -> list[tuple[str, str]]:
    """Return each split with each of its directories and list files."""
    return [
        (split, posixpath.normpath(entry.replace("\\", "/")))
        for key, value in config.items()
        if (split := parse_split_name(key))
        for entry in (value if isinstance(value, list) else [value])
        if isinstance(entry, str) and entry not in ("", "null", "~")
    ]


def _find_root(file: File, config: Config, ancestor: Directory | None) -> Directory:
    """Return the directory of `path:`, which is often from another machine, or else the parent of `file`."""
    parent, path = file.get_parent(), str(config.get("path") or ".").replace("\\", "/").rstrip("/")
    root, basename = parent, posixpath.basename(path)
    boundary = os.path.join(os.path.abspath(str(ancestor)), "") if ancestor else ""
    for candidate in (path, f"datasets/{path}", basename, f"datasets/{basename}"):
        candidate = os.path.abspath(os.path.join(str(parent), os.path.expanduser(candidate)))
        with suppress(FileNotFoundError):
            if f"{candidate}{os.sep}".startswith(boundary) and isinstance(
                location := resolve_path(candidate), Directory
            ):
                root = location
                break
    # Entries may lead out of the root, as `../images/train` does from a directory of configuration files.
    paths = [os.path.abspath(os.path.join(str(root), entry)) for _, entry in _list_entries(config)]
    is_outside = not all(path.startswith(os.path.abspath(str(root))) for path in paths)
    if is_outside and ancestor is None and all(map(os.path.exists, paths)):
        return Directory(
            os.path.commonpath(
                [re.sub(r"[/\\](images([/\\](?!.*images).*)?|[^/\\]+\.txt)$", "", path) for path in paths]
            )
        )
    return root


def _resolve_entries(root: Directory, config: Config, file: File | None) -> tuple[dict[str, list[str]], list[File]]:
    """Return the images of each split, and the list files. An entry's leading directories may be stale."""
    entries, names = _list_entries(config), set(root.names)
    members: dict[str, list[str]] = {}
    lists = [] if entries else layouts.find_split_lists(root)
    for split, entry in entries:
        parts = entry.split("/")
        # A tail keeps the split's directory, without which it could be another split's.
        last_start = next((index for index, part in enumerate(parts) if parse_split_name(part)), len(parts) - 1)
        for tail in ("/".join(parts[start:]) for start in range(last_start + 1)):
            if tail in names:
                lists.append((split, root.get_file(tail)))
                break
            if images := [name for name in root.image_names if tail == "." or name.startswith(f"{tail}/")]:
                members.setdefault(split, []).extend(images)
                break
        else:
            emit_notice(f"{file} has `{split}: {entry}`, which is not in {root}.")
    for split, images in layouts.read_split_lists(lists, root).items():
        members.setdefault(split, []).extend(images)
    if entries and not any(members.values()) and config.get("path") and len(_list_label_roots(root)) > 1:
        raise InputError(f"{file} has `path: {config['path']}`, which does not exist. Pass it as images= (--images).")
    return members, [list_file for _, list_file in lists]


def _list_label_roots(directory: Directory) -> set[str]:
    """Return the parents of the `labels` directories, except those that are splits."""
    parents = {f"/{name}".rpartition("/labels/")[0] for name in _find_label_files(directory).values()}
    return {"/".join(part for part in parent.split("/") if not parse_split_name(part)) for parent in parents}


def _find_label_files(directory: Directory) -> dict[str, str]:
    """Map each image to its label file: one in a `labels` directory that mirrors `images`, or a sibling."""
    text_files = {name for name in directory.names if name.endswith(".txt")}
    label_files = {}
    for image in directory.image_names if text_files else ():
        sibling_name = f"{strip_image_suffix(image)}.txt"
        mirrored_name = "/labels/".join(f"/{sibling_name}".rsplit("/images/", 1))[1:]
        if mirrored_name in text_files or sibling_name in text_files:
            label_files[image] = mirrored_name if mirrored_name in text_files else sibling_name
    return label_files


def _list_class_files(directory: Directory) -> list[str]:
    return [name for name in directory.names if name.endswith(CLASS_FILE_SUFFIXES)]


def _read_boxes(root: Directory, config: Config, file: File | None) -> Records:
    """Read lines of a class and then a box, a box with keypoints, or a polygon, as fractions of the image size."""
    if not (label_files := _find_label_files(root)):
        raise InputError(
            f"{root} has no YOLO labels: expected images/NAME.jpg with labels/NAME.txt. "
            "Pass the parent of those directories as images= (--images)."
        )
    class_files, class_names = _list_class_files(root), config.get("names")
    members, read_files = _resolve_entries(root, config, file)
    text_files = {name for name in root.names if "/labels/" in f"/{name}" and name.endswith(".txt")}
    skip_counts = {"whose image is missing": len(text_files - {*label_files.values(), *class_files})}
    if _list_entries(config) and (listed_images := {image for images in members.values() for image in images}):
        skip_counts["in no split"] = len(label_files.keys() - listed_images)
        label_files = {image: name for image, name in label_files.items() if image in listed_images}
    report_skipped(skip_counts, "label file", root)
    if not class_names and class_files:
        read_files.append(class_file := root.get_file(min(class_files, key=len)))
        class_names = {
            str(index): name.strip() for index, name in enumerate(class_file.read_text().strip().splitlines())
        }
    rows, errors = [], []
    for image, name in label_files.items():
        for line_number, line in enumerate(root.get_file(name).read_text().splitlines(), start=1):
            with suppress(ValueError):
                if not (values := [float(field.replace(",", ".")) for field in line.split()]):
                    continue
                if len(values) > 4 and values[0].is_integer() and max(values[1:]) <= 2 and math.isfinite(sum(values)):
                    rows.append((image, str(int(values[0])), values[1:]))
                    continue
            errors.append(f"Line {line_number} of {root.get_file(name)} ({line[:80]})")
    layouts.reject_lines(errors, "YOLO's `class x y width height`, from 0 to 1")
    has_keypoints = "kpt_shape" in config or _detect_keypoints([values for *_, values in rows], root)
    annotations: list[Annotation] = [
        (image, class_names.get(class_id) if class_names else class_id, _parse_box(values, has_keypoints))
        for image, class_id, values in rows
    ]
    records = create_box_records(annotations, str(root), root, get_declared_size=lambda _: (1, 1))
    layouts.assign_splits(records, members)
    records.label_paths = layouts.list_paths(
        [*filter(None, [file]), *read_files, *map(root.get_file, label_files.values())]
    )
    return records


def _detect_keypoints(rows: list[list[float]], root: Directory) -> bool:
    """Return whether lines of one length have visibility flags. Without flags, keypoints resemble a polygon."""
    if len(lengths := set(map(len, rows))) != 1 or (length := next(iter(lengths))) < 6:
        return False
    values = np.array(rows)
    if length % 3 == 1 and np.isin(values[:, 6::3], (0, 1, 2)).all() and (length % 2 or values.max() == 2):
        return True
    if length % 2 == 0:
        # The second point of a polygon is near its first, but a box's (width, height) is unrelated to its centre.
        points = values.reshape(len(rows), -1, 2)
        is_inside = (np.abs(points - points[:, :1]) <= points[:, 1:2] / 2 + 0.01).all(axis=2)
        is_hidden = (points == 0).all(axis=2)
        if (is_inside | is_hidden)[:, 2:].all() and is_inside[:, 1].mean() < 0.5:
            raise InputError(
                f"The lines in {root} could be polygons, or boxes with keypoints. For keypoints, add `kpt_shape` to "
                "the YAML data file. For polygons, export them as COCO."
            )
    return False


def _parse_box(values: list[float], has_keypoints: bool) -> Sequence[float]:
    if len(values) > 5 and not has_keypoints:  # A fifth value is a detector's confidence.
        return compute_bounds(values)
    x, y, width, height = values[:4]
    return x - width / 2, y - height / 2, x + width / 2, y + height / 2
