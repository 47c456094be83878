"""Grad-CAM heat maps, and the labels that a model disagrees with."""

import numpy as np
import pandas as pd

from satclf import data
from satclf.inference import Model, get_predictor
from satclf.inference.conforming import conform_labelled_chips
from satclf.inference.prediction import load_input
from satclf.raster import resize_image
from satclf.utils import InputError, PathLike


def grad_cam(model: Model | PathLike, source: data.Source | data.Chips, label: str | None = None) -> np.ndarray:
    """Return maps of shape (chip_count, height, width), from 0 to 1, of the evidence for the prediction or for `label`.

    Gradients weight a late feature map cell by cell. Before global pooling that is exactly Grad-CAM, and it remains
    valid before a dense layer such as `ship`'s.

    >>> grad_cam("ships", np.zeros((2, 80, 80, 3), "uint8"), "ship").shape
    (2, 80, 80)
    """
    if not (predictor := get_predictor(model)).supports_saliency():
        raise InputError("Heat maps need one of satclf's Keras architectures.")
    chips = load_input(source, predictor.spec)
    coarse_maps = predictor.compute_saliency(chips, None if label is None else predictor.spec.task.find_class(label))
    maps = np.stack([resize_image(coarse_map, chips.shape[:2])[..., 0] for coarse_map in coarse_maps])
    return np.asarray(maps / np.maximum(maps.max(axis=(1, 2), keepdims=True), 1e-12))


def label_errors(model: Model | PathLike, chips: data.Chips | data.Source) -> pd.DataFrame:
    """Return the labelled chips, likeliest error first: `id`, `label`, the `suggested` class, and `suspicion`.

    The suspicion is the highest other probability minus the label's, and the index is each chip's index. A model that
    has memorised its training chips suspects none of them.

    >>> chips = satclf.data.synthetic(2)
    >>> label_errors(satclf.models.compact(chips.shape, chips.classes), chips).shape
    (8, 4)
    """
    predictor = get_predictor(model)
    chips = data.as_chips(chips, predictor.spec.classes)
    indices = np.flatnonzero(chips.has_label)
    chips = conform_labelled_chips(chips, predictor.spec)
    chips.require_single_label("label_errors")
    probabilities, names = predictor.predict_chips(chips).probabilities, np.array(chips.classes)
    is_label = np.arange(len(names)) == chips.labels[:, None]
    others = np.where(is_label, -1, probabilities)
    columns = {"label": names[chips.labels], "suggested": names[others.argmax(axis=1)]}
    table = chips.table[["id"]].assign(**columns, suspicion=others.max(axis=1) - probabilities[is_label])
    return table.set_axis(indices).sort_values("suspicion", ascending=False, kind="stable")
