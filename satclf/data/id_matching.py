"""Matching the names in a list to chip ids."""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from satclf.raster.filesystem import File, is_image_name, strip_image_suffix
from satclf.utils import InputError, PathLike, format_count, format_list, require_path


def get_image_name(chip_id: str) -> str:
    """Return the name of a chip's source image.

    >>> get_image_name("harbour.jpg#10,20,50,60"), get_image_name("Forest/plot #4.png")
    ('harbour.jpg', 'Forest/plot #4.png')
    """
    return chip_id if is_image_name(chip_id) else chip_id.rpartition("#")[0] or chip_id


def find_names(ids: Sequence[str], names: PathLike | Iterable[str]) -> np.ndarray:
    """Return the unique indices into `ids` that match `names`, in the order of `names`."""
    source = "The list"
    if isinstance(names, str | os.PathLike):
        source, names = os.fspath(names), File(require_path(names)).read_text().splitlines()
    images = list(map(get_image_name, ids))
    indices_by_id: dict[str, list[int]] = defaultdict(list)
    indices_by_image: dict[str, list[int]] = defaultdict(list)
    for index, chip_id in enumerate(ids):
        indices_by_id[chip_id].append(index)
        indices_by_image[images[index]].append(index)
    images_by_path: dict[tuple[str, ...], list[str]] = defaultdict(list)
    images_by_tail: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for image in indices_by_image:
        images_by_path[path := _split_path(image)].append(image)
        for tail in _list_tails(path):
            images_by_tail[tail].append(image)
    directory_names = {component for path in images_by_path for component in path[:-1]}
    selected_indices, missing_names = [], []
    for name in dict.fromkeys(filter(None, (str(raw_name).strip().strip('"') for raw_name in names))):
        if not (matches := indices_by_id.get(name, [])):
            candidates = images_by_tail.get((path := _split_path(name))[-1:], [])
            # Directories disambiguate equal stems, and exclude an image with that stem in another known directory.
            if len(candidates) > 1 or directory_names.intersection(path[-2:-1]):
                shorter_paths = (image for tail in _list_tails(path)[1:] for image in images_by_path.get(tail, ()))
                candidates = [*images_by_tail.get(path, ()), *shorter_paths]
            if len(candidates) > 1:
                raise InputError(f"{source} has {name}, which could be {format_list(candidates)}.")
            matches = indices_by_image[candidates[0]] if candidates else []
        selected_indices += matches
        missing_names += [] if matches else [name]
    if missing_names:
        count = format_count(len(missing_names), "chip")
        raise InputError(f"{source} has {count} missing from the data: {format_list(missing_names)}.")
    return np.array(list(dict.fromkeys(selected_indices)), int)


def _split_path(name: str) -> tuple[str, ...]:
    return tuple(strip_image_suffix(name).replace("\\", "/").casefold().split("/"))


def _list_tails(path: tuple[str, ...]) -> list[tuple[str, ...]]:
    return [path[start:] for start in range(len(path))]
