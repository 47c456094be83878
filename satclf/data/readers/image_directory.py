"""Readers of images whose directory names are their classes and splits."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import pandas as pd

from satclf.data.readers import layouts
from satclf.data.records import Records, report_skipped
from satclf.data.sources import ChipSource
from satclf.raster.filesystem import Directory, File, create_file, decode_name, parse_split_name, resolve_path
from satclf.utils import InputError, PathLike, emit_notice, format_list

type PathComponents = tuple[str, ...]


def read_directory(directory: Directory, labelled: bool = True) -> Records:
    """List the images in `directory`, recursively. Directory names are ignored unless `labelled` is true."""
    images = directory.image_names
    suffixes = Counter(os.path.splitext(name)[1].lower() or "suffixless" for name in {*directory.names} - {*images})
    if not images:
        contents = f"only {format_list(sorted(suffixes))} files" if suffixes else "it is empty"
        raise InputError(f"{directory} contains no JPEG, PNG or TIFF images ({contents}).")
    report_skipped({f"{suffix}, not a supported image": count for suffix, count in suffixes.items()}, "file", directory)
    table = pd.DataFrame({"id": images})
    if labelled:
        parents = [tuple(name.split("/")[:-1]) for name in images]
        if directory.is_archive and len(set(parents)) == 1 and len(parents[0]) == 1:
            parents = [()] * len(parents)  # An archive's only directory is its root, not a class.
        table = table.assign(**_infer_labels_and_splits(parents, directory))
        _check_layout(directory, set(table["label"].dropna()))
        table["label"] = table["label"].where(~table["label"].isin(_list_generic_names(table["label"].dropna())), None)
    return Records(table, ChipSource([directory.get_file(name) for name in images]))


def read_paths(paths: Iterable[PathLike]) -> Records:
    """List the images in the order of `paths`. If they have several parent directories, those are their classes."""
    ids = [os.fspath(path) for path in paths]
    if not ids:
        raise InputError("The list of images is empty.")
    files = [create_file(os.path.abspath(path)) if os.path.isfile(path) else _find_archive_member(path) for path in ids]
    if missing_paths := [path for path, file in zip(ids, files, strict=True) if file is None]:
        raise FileNotFoundError(f"No such image: {format_list(missing_paths, 20)}.")
    table = pd.DataFrame({"id": list(map(decode_name, ids))})
    parents = [Path(str(file)).parent.parts for file in files]
    if len(set(parents)) > 1:
        prefix_length = sum(1 for _ in takewhile(lambda names: len(set(names)) == 1, zip(*parents, strict=False)))
        # Only the last two components are significant, since the paths may have unrelated roots.
        tails = [parent[prefix_length:][-2:] for parent in parents]
        splits = [parse_split_name(tail[0]) if tail else None for tail in tails]
        rows = zip(parents, tails, splits, strict=True)
        table["label"] = [None if split and len(tail) == 1 else parent[-1] for parent, tail, split in rows]
        if len(classes := set(table["label"].dropna())) == 1 and _list_generic_names(classes):
            table["label"] = None
        if all(splits):
            table["split"] = splits
    return Records(table, ChipSource([file for file in files if file]))


def _list_generic_names(classes: Iterable[str]) -> list[str]:
    """Return the directory names, such as `images`, that belong to an annotation format and are never a class."""
    return sorted(filter(layouts.IMAGE_DIRECTORY.fullmatch, set(classes)))


def _check_layout(directory: Directory, classes: set[str]) -> None:
    """Refuse a directory whose labels are in annotation files, and not in the names of its subdirectories."""
    generic_names = _list_generic_names(
        classes or {name for image in directory.image_names for name in image.split("/")[:-1]}
    )
    if len(classes) > 1 and not generic_names:
        return
    names = layouts.list_annotation_files(directory)
    for sample in layouts.read_samples(directory, names):
        layouts.reject_known_format(sample, str(directory))
    if generic_names and names:
        raise InputError(
            f"{directory} has no class directories, and its annotation layout is not recognised "
            f"({format_list(names, 3)}). If one of those files has the labels, as a table or COCO, load that file. "
            "To ignore them, load the directory of images."
        )
    if generic_names and len(classes) > len(generic_names):
        raise InputError(
            f"{directory} has the directories {format_list(sorted(classes))}, but {generic_names[0]!r} is not a class. "
            "Pass the parent directory of the classes, or a table of files and labels."
        )
    if table_names := [name for name in names if not name.lower().endswith((".txt", ".xml"))]:
        emit_notice(
            f"{directory} has no class directories. If {directory}/{table_names[0]} has the labels, load that file."
        )


def _find_archive_member(path: str) -> File | None:
    with suppress(FileNotFoundError):
        if isinstance(resolved_path := resolve_path(path), File):
            return resolved_path
    return None


def _infer_labels_and_splits(parents: Sequence[PathComponents], root: Directory) -> dict[str, list[str | None]]:
    """Return the `label` column, and the `split` column if there is one, from each image's parent directory."""
    image_counts = Counter(parents)
    # A single "train" among other image directories is a class.
    split_names = {parse_split_name(name) for parent in image_counts for name in parent} - {None}
    has_splits = len(split_names) > 1 or any(parse_split_name(name) for parent in image_counts for name in parent[:-1])
    subpaths_by_split: dict[str | None, dict[PathComponents, PathComponents]] = defaultdict(dict)
    for parent in image_counts:
        split, subpath = _extract_split(parent) if has_splits else (None, parent)
        subpaths_by_split[split][parent] = subpath
    labels: dict[PathComponents, str | None] = {}
    splits = {parent: split for split, subpaths in subpaths_by_split.items() for parent in subpaths}
    for subpaths in sorted(subpaths_by_split.values(), key=len, reverse=True):
        classes = set(labels.values()) - {None}
        class_paths = _find_class_paths(Counter({path: image_counts[parent] for parent, path in subpaths.items()}))
        depth = _find_class_depth(class_paths, root)
        for parent, subpath in subpaths.items():
            labels[parent] = subpath[depth] if depth < len(subpath) and subpath in class_paths else None
            if has_splits and len(subpaths) == 1:  # A split's only directory is a class only if another split has it.
                labels[parent] = next((name for name in subpath if name in classes), None)
    columns = {"label": [labels[parent] for parent in parents]}
    return {**columns, "split": [splits[parent] for parent in parents]} if has_splits else columns


def _extract_split(path: PathComponents) -> tuple[str | None, PathComponents]:
    """Return the split, and the components that may name the class: those after it, or else those before it."""
    for depth, name in enumerate(path):
        if split := parse_split_name(name):
            return split, path[depth + 1 :] or path[:depth]
    return None, ()


def _find_class_paths(image_counts: Counter[PathComponents]) -> set[PathComponents]:
    """Exclude directories with very few images, such as `docs/`, that are siblings of the classes' common parent."""
    for depth in range(1, max(map(len, image_counts))):
        subtree_counts = Counter[PathComponents]()
        for path, count in image_counts.items():
            subtree_counts[path[:depth]] += count
        largest_subtree, largest_count = subtree_counts.most_common(1)[0]
        descendants = Counter({path: count for path, count in image_counts.items() if path[:depth] == largest_subtree})
        if len(subtree_counts) > 1:
            is_dominant = image_counts.total() - largest_count <= min(largest_count / 5, max(2, largest_count / 200))
            is_wrapper = is_dominant and largest_subtree not in descendants and len(descendants) > 1
            return _find_class_paths(descendants) if is_wrapper else set(image_counts)
    return set(image_counts)


def _find_class_depth(paths: set[PathComponents], root: Directory) -> int:
    """Return the index of the path component that names the class."""
    leaves = paths - {path[:depth] for path in paths for depth in range(len(path))}
    if len(leaves) == 1:
        return max(len(next(iter(leaves))) - 1, 0)
    depth = next(depth for depth in range(99) if len({leaf[: depth + 1] for leaf in leaves}) > 1)
    nested_paths = sorted({leaf[depth : depth + 2] for leaf in leaves if len(leaf) > depth + 1})
    repeated_names = sorted(name for name, count in Counter(child for _, child in nested_paths).items() if count > 1)
    if len(repeated_names) > 1:
        parent_names = sorted({name for name, _ in nested_paths})
        raise InputError(
            f"The classes in {root} could be {format_list(parent_names, 3)}, or {format_list(repeated_names, 3)}. "
            "Pass the parent directory of the classes, or a table of files and labels."
        )
    if nested_paths:
        emit_notice(
            f"Subdirectories of a class, such as {format_list(map('/'.join, nested_paths), 3)}, belong to that class. "
            "If they are the classes, pass their parent directory."
        )
    return depth
