"""`find`: the objects of one class in a scene."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import scipy.spatial
from PIL import Image, ImageDraw

from satclf import data
from satclf.data.background import BACKGROUND
from satclf.data.thumbnails import create_thumbnail_renderer
from satclf.inference import Model, get_predictor
from satclf.raster import Window
from satclf.scene import writers
from satclf.scene.reader import Scene, SceneFiles, open_scene
from satclf.scene.screening import search_windows
from satclf.scene.search_scales import choose_search_sizes
from satclf.utils import (
    InputError,
    PathLike,
    check_output,
    defaults,
    emit_notice,
    format_csv,
    normalise_name,
    write_atomically,
    write_text,
)

MAX_OVERLAP = 0.2
MAX_OVERLAY_LENGTH = 3000
ACCEPTED_COLOUR, REVIEW_COLOUR = "#ffd400", "#ff4dff"


def find(
    model: Model | PathLike,
    scene: SceneFiles,
    label: str,
    out: PathLike | None = None,
    *,
    overlay: PathLike | None = None,
    stride: int = defaults.SEARCH_STRIDE,
    threshold: float = defaults.SEARCH_THRESHOLD,
    overlap: float = MAX_OVERLAP,
    object_size: float | Sequence[float] | None = None,
    exhaustive: bool = False,
    verbose: bool = True,
    **read_options: Any,
) -> pd.DataFrame:
    """Return a row per object, highest `score` first, which is the model's probability for its window.

    `x` and `y` are its centre, and `left`, `top`, `right` and `bottom` its window, in the scene's pixels.
    A georeferenced scene adds `longitude` and `latitude`. `review` and `reason` are `predict`'s, for the window.

    Args:
        model, scene, verbose, read_options: As for `classify`.
        label: The class to find.
        out: A `.csv` of the table, or a `.geojson` of points with the columns as properties.
        overlay: A PNG of the scene with the boxes.
        stride: Pixels between windows, at the model's resolution.
        threshold: The minimum score.
        overlap: Of two windows with a greater intersection over union, only the higher scoring is kept.
        object_size: For a model trained on boxes, the objects' longer edge in the scene's pixels, or several lengths.
            By default, the range of the class's training boxes.
        exhaustive: Score each window separately, without shared convolutions. The result is the same.

    >>> list(find("ships", scene_path, "ship", verbose=False))[:3]
    ['x', 'y', 'score']
    """
    predictor = get_predictor(model)
    spec, chip_size, class_index = predictor.spec, predictor.spec.input.size, predictor.spec.task.find_class(label)
    if stride not in range(1, min(chip_size) + 1):
        raise InputError(
            f"stride must be a whole number from 1 to the chip's {min(chip_size)} pixels, but is {stride}."
        )
    if not (0 < threshold < 1 and 0 <= overlap < 1):
        raise InputError(f"threshold and overlap must be between 0 and 1, but are {threshold} and {overlap}.")
    with open_scene(scene, spec, **read_options) as source:
        path = out and check_output(out, [".geojson", ".json", ".csv"], source.paths)
        overlay_path = overlay and check_output(overlay, [".png"], source.paths)
        sizes = choose_search_sizes(spec.input, spec.classes[class_index], object_size, source.size, source.finest.size)
        is_exclusive = spec.input.crop_lengths and not spec.task.is_multilabel
        if is_exclusive and BACKGROUND not in map(normalise_name, spec.classes):
            emit_notice(
                f"The model was trained on boxes and has no class {BACKGROUND}, so it can report empty ground as "
                "objects. Train it with background=True (--background)."
            )
        scale_hits, scale_boxes = [], []
        for number, size in enumerate(sizes, start=1):
            resampled = copy.copy(source)
            resampled.size = size
            task = "Searching" + f" scale {number} of {len(sizes)}" * (len(sizes) > 1) if verbose else None
            hits = search_windows(predictor, resampled, class_index, int(stride), threshold, exhaustive, task)
            starts = hits[["top", "left"]].to_numpy()
            stops = np.minimum(starts + chip_size, size)
            scale_hits.append(hits)
            scale_boxes.append(np.hstack([edges * source.size / size for edges in (starts, stops)]))
        hits, boxes = pd.concat(scale_hits), np.concatenate(scale_boxes)
        selected = suppress_overlaps(boxes, hits["score"].to_numpy(), overlap)
        detections = _describe_hits(hits.iloc[selected], boxes[selected], source)
        if overlay_path:
            _write_overlay(source, detections, spec.bands, Path(overlay_path))
        if path:
            _write_detections(detections, spec.classes[class_index], Path(path))
    return detections


def suppress_overlaps(boxes: np.ndarray, scores: np.ndarray, max_overlap: float) -> np.ndarray:
    """Return the indices that non-maximum suppression keeps, highest score first. A box is (top, left, bottom, right).

    >>> suppress_overlaps(np.array([[0, 0, 9, 9], [0, 2, 9, 11], [0, 9, 9, 18]]), np.array([0.6, 0.9, 0.7]), 0.3)
    array([1, 2])
    """
    starts, stops = boxes[:, :2], boxes[:, 2:]
    areas, radius = (stops - starts).prod(axis=1), (stops - starts).max(initial=0)
    tree, is_candidate, selected = scipy.spatial.KDTree(starts), np.ones(len(scores), bool), []
    for index in np.lexsort((starts[:, 1], starts[:, 0], -scores)):
        if is_candidate[index]:
            selected.append(index)
            neighbours = np.array(tree.query_ball_point(starts[index], radius, p=np.inf))
            lengths = np.minimum(stops[neighbours], stops[index]) - np.maximum(starts[neighbours], starts[index])
            intersections = lengths.clip(0).prod(axis=1)
            unions = areas[neighbours] + areas[index] - intersections
            is_candidate[neighbours[intersections / unions > max_overlap + 1e-9]] = False
    return np.array(selected, int)


def _describe_hits(hits: pd.DataFrame, boxes: np.ndarray, scene: Scene) -> pd.DataFrame:
    start, stop, reasons = boxes[:, :2], boxes[:, 2:], hits["reason"].to_numpy()
    (top, left), (bottom, right) = ((corner * scene.finest.size / scene.size).T for corner in (start, stop))
    centres = {"x": (left + right) / 2, "y": (top + bottom) / 2}
    edges = {"left": left, "top": top, "right": right, "bottom": bottom}
    detections = pd.DataFrame({**centres, "score": hits["score"].to_numpy(), **edges})
    if scene.georeference.is_on_earth:
        detections["longitude"], detections["latitude"] = scene.georeference.to_lonlat(*(start + stop).T / 2)
    return detections.assign(review=reasons != "", reason=reasons)


def _write_detections(detections: pd.DataFrame, label: str, path: Path) -> None:
    if path.suffix.lower() == ".csv":
        write_text(path, format_csv(detections.round(7)))
        return
    if "longitude" not in detections:
        emit_notice(f"The scene has no coordinate system, so {path} is in its pixels.")
    centres = (
        detections[["longitude", "latitude"] if "longitude" in detections else ["x", "y"]].round(7).to_numpy().tolist()
    )
    rows = detections.round(5).drop(columns=["longitude", "latitude"], errors="ignore").to_dict("records")
    features = (
        ({"type": "Point", "coordinates": centre}, {"label": label, **row})
        for centre, row in zip(centres, rows, strict=True)
    )
    with write_atomically(path) as temporary_path:
        writers.write_features(temporary_path, features)


def _write_overlay(scene: Scene, detections: pd.DataFrame, bands: tuple[str, ...], path: Path) -> None:
    height, width = (max(1, round(length * min(1, MAX_OVERLAY_LENGTH / max(scene.size)))) for length in scene.size)
    chips = data.from_arrays(scene.read(Window(0, 0, height, width), (height, width))[None], bands=bands)
    image = Image.fromarray(create_thumbnail_renderer(chips, MAX_OVERLAY_LENGTH)(np.arange(1))[0])
    drawing = ImageDraw.Draw(image)
    for row in detections.itertuples():
        box = np.array([row.left, row.top, row.right, row.bottom]) * width / scene.finest.size[1]
        colour = REVIEW_COLOUR if row.review else ACCEPTED_COLOUR
        drawing.rectangle(box.tolist(), outline=colour, width=2)
        drawing.text((box[:2] + 4).tolist(), f"{row.score:.2f}" + " review" * row.review, fill=colour)
    with write_atomically(path) as temporary_path:
        image.save(temporary_path, compress_level=1)
