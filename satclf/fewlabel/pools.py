"""The unlabelled chips for self-training: from a scene, from other chips, or from the labelled data's blank rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from satclf.data import Chips, Source, as_chips
from satclf.data.predefined_splits import select_training_chips
from satclf.data.records import SPLIT_NAMES
from satclf.inference.conforming import conform_chips, describe_chips
from satclf.labelling.exclusion import find_excluded_chips
from satclf.labelling.tiling import is_scene, tile_scene
from satclf.raster import ReadOptions
from satclf.spec import ModelSpec
from satclf.tasks import Task

MAX_POOL_PIXELS, MIN_POOL_LIMIT = 5000 * 64 * 64, 500  # A larger pool is sampled.
# Unlabelled rows are used unasked where they gain a point or so. A few blank rows are chips that were skipped.
MAX_LABELS_PER_CLASS, MIN_UNLABELLED_RATIO, MIN_UNLABELLED_COUNT = 100, 3, 500


def select_unlabelled_rows(chips: Chips) -> Chips | None:
    """Return the unlabelled chips outside any validation or test split, if there are enough to repay self-training."""
    is_usable, label_count = ~chips.has_label, int(chips.has_label.sum())
    if "split" in chips.table:
        is_usable &= ~chips.table["split"].isin(SPLIT_NAMES[1:]).to_numpy()
    has_few_labels = label_count <= MAX_LABELS_PER_CLASS * len(chips.classes)
    has_large_pool = is_usable.sum() >= max(MIN_UNLABELLED_COUNT, MIN_UNLABELLED_RATIO * label_count)
    is_supported = not chips.is_multilabel and not chips.is_per_pixel
    return chips[is_usable] if is_supported and has_few_labels and has_large_pool else None


def load_pool(source: Chips | Source, labelled: Chips, seed: int, read_options: Mapping[str, Any]) -> Chips:
    """Return a shuffled sample of `source`, without the chips that equal or overlap one of `labelled`."""
    labelled.require_single_label("Self-training")
    spec = ModelSpec(describe_chips(labelled), Task.create(labelled.classes), ())
    if not isinstance(source, Chips) and is_scene(source):
        pool = tile_scene(source, spec.input, ReadOptions(**read_options), seed=seed)
    else:
        pool = select_training_chips(as_chips(source, labelled=False, **read_options), None)[0]
    limit = max(MIN_POOL_LIMIT, MAX_POOL_PIXELS // (labelled.shape[0] * labelled.shape[1]))
    pool = pool[np.random.default_rng(seed).permutation(len(pool))[: limit + len(labelled)]].detach()
    return pool[~find_excluded_chips(conform_chips(pool, spec, validate=False), [labelled])][:limit]
