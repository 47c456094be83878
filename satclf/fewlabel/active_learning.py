"""Active learning: selecting the chips to label next."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import pandas as pd
from sklearn.cluster import AgglomerativeClustering, KMeans

from satclf.data import Chips, Source, as_chips, load
from satclf.data.fingerprints import compute_fingerprints
from satclf.data.statistics import is_blank
from satclf.fewlabel.features import FeatureCache, reduce_dimensions
from satclf.fewlabel.pool_features import SURVEY_COUNT, PoolFeatures, estimate_probabilities
from satclf.fewlabel.probes import TARGET_SIZE, build_middle_stage_probe
from satclf.inference import Predictor, get_predictor
from satclf.inference.conforming import conform_chips
from satclf.inference.predictor import get_top_two
from satclf.labelling.exclusion import find_excluded_chips
from satclf.labelling.page import write_page
from satclf.labelling.tables import check_round_outputs, create_round_table
from satclf.labelling.tiling import is_scene, tile_scene
from satclf.models.backbones import RESNET18
from satclf.raster import ReadOptions
from satclf.tasks import Task
from satclf.train import model_setup
from satclf.utils import InputError, PathLike, emit_notice, format_csv, format_list, write_text

CANDIDATES_PER_SUGGESTION = 10  # Only the most uncertain chips are clustered.
SHORTLIST_PER_SUGGESTION = 20  # With cached features, the model predicts only those estimated to be most uncertain.
MAX_POOL_SIZE = 50_000  # A larger pool is sampled at random.
MAX_ENLARGED_TILE_COUNT = 2500  # More tiles are enlarged half as much as a probe's chips, in a quarter of the time.
READ_OPTION_NAMES = frozenset(field.name for field in dataclasses.fields(ReadOptions))

type Sources = Chips | Source | Sequence[Chips | Source]


def suggest(
    model: keras.Model | PathLike | None,
    unlabelled: Chips | Source,
    n: int,
    out: PathLike | None = None,
    *,
    size: int | None = None,
    exclude: Sources = (),
    classes: Sequence[str] = (),
    backbone: PathLike = RESNET18,
    seed: int = 0,
    overwrite: bool = False,
    **load_options: Any,
) -> pd.DataFrame:
    """Select `n` uncertain and diverse chips to label, in order of priority.

    The table has each chip's `id`, an empty `label` and the model's `uncertainty`. Its index is the pool's index.

    Args:
        model: A satclf Keras model, or None to select chips that are representative of the pool.
        unlabelled: The pool: chips, whose labels are ignored, or a scene. With `size`, a list of files is one scene.
        n: The number of chips to select.
        out: A new CSV file, which `satclf.data.load` reads once its labels are filled in. The page to label on has the
            suffix `.html`. Chips of an archive or an array are written to an adjacent directory.
        size: The size of a scene's tiles, in its pixels. By default, they cover the ground of the model's chips.
        exclude: The earlier rounds: tables, directories or `Chips`. Their chips, labelled or skipped, are not selected,
            nor are tiles that overlap them.
        classes: Classes for the page, in addition to those of `model` and `exclude`.
        backbone: The network that computes the embeddings if `model` is None.
        seed: The seed of the sampling and the clustering.
        overwrite: Replace an existing table, which may contain labels, with its page and chips.
        load_options: Those of `satclf.data.load`. For a scene, those that describe pixels, such as `bands=`.

    >>> chips = satclf.data.synthetic(2)
    >>> suggest(satclf.models.compact(chips.shape, chips.classes), chips, 3).shape
    (3, 3)
    """
    path = None if out is None else check_round_outputs(out, (), overwrite)
    predictor = None if model is None else get_predictor(model)
    if predictor and not isinstance(predictor.model, keras.Model):
        raise InputError("suggest needs a Keras model, because an export does not output its embedding.")
    is_tiled = is_scene(unlabelled, size is not None) or (size is not None and isinstance(unlabelled, list | tuple))
    if is_tiled:
        pool = _tile_pool(unlabelled, size, predictor, n, seed, load_options)
    else:
        load_options |= {} if size is None else {"size": size}
        pool = as_chips(unlabelled, labelled=False, **load_options)
    earlier_rounds = _load_earlier_rounds(exclude, pool, load_options)
    if path:
        inputs = itertools.chain.from_iterable(chips.list_input_paths() for chips in (pool, *earlier_rounds))
        check_round_outputs(path, inputs, overwrite)
    sample_indices = np.sort(np.random.default_rng(seed).permutation(len(pool))[: max(MAX_POOL_SIZE, n)])
    sample = pool[sample_indices]
    is_available = ~find_excluded_chips(sample, earlier_rounds)
    if is_tiled and 0 < is_available.sum() < n:
        emit_notice(f"n is {n:,}, but only {is_available.sum():,} tiles are left. All of them are selected.")
        n = int(is_available.sum())
    if not 0 < n <= (available_count := is_available.sum() + len(pool) - len(sample)):
        remark = ", after those of exclude" * bool(earlier_rounds)
        raise InputError(f"n must be from 1 to the pool size of {available_count:,} chips{remark}, but is {n}.")
    if predictor:
        scores = _score_with_model(predictor, sample, is_available, n, seed)
    else:
        scores = _score_without_model(sample, backbone, is_tiled, seed)
    scores = scores.take(np.flatnonzero(is_available[scores.indices]))
    candidates = np.lexsort((-scores.uncertainty, scores.is_blank))[: max(n, int((~scores.is_blank).sum()))]
    scores = scores.take(candidates[: n * CANDIDATES_PER_SUGGESTION] if predictor else candidates)
    scores.embeddings = reduce_dimensions(scores.embeddings, seed)
    scores = scores.take(_find_cluster_centres(scores.embeddings, scores.uncertainty + 1e-6, n, seed))
    table = pool.table.loc[sample_indices[scores.indices], ["id"]].assign(label=None, uncertainty=scores.uncertainty)
    if path:
        classes = [*classes, *(name for chips in earlier_rounds for name in chips.classes)]
        _write_round(path, pool[table.index], scores, predictor.spec.task if predictor else None, classes)
    return table


@dataclasses.dataclass
class _Scores:
    """A row for each of the pool's chips at `indices`. Without a model, `probabilities` has no columns."""

    indices: np.ndarray
    embeddings: np.ndarray
    probabilities: np.ndarray
    uncertainty: np.ndarray
    is_blank: np.ndarray

    def take(self, rows: np.ndarray) -> _Scores:
        return _Scores(*(array[rows] for array in vars(self).values()))


def _tile_pool(
    scene: Any, size: int | None, predictor: Predictor | None, n: int, seed: int, load_options: dict[str, Any]
) -> Chips:
    if unknown_options := sorted(set(load_options) - READ_OPTION_NAMES):
        raise InputError(f"A scene takes no {format_list(unknown_options)}. Those options are for labelled data.")
    if predictor and predictor.spec.input.is_per_pixel:
        raise InputError("Tiles are labelled whole, so they need a model of chips, and not the pixel model.")
    tile_size = predictor.spec.input if size is None and predictor and all(predictor.spec.input.size) else size
    if tile_size is None:
        raise InputError("To tile a scene, give the tiles' size in pixels as size= (--size), such as 64.")
    return tile_scene(scene, tile_size, ReadOptions(**load_options), n, seed)


def _load_earlier_rounds(exclude: Sources, pool: Chips, load_options: dict[str, Any]) -> list[Chips]:
    options = {name: value for name, value in load_options.items() if name in (*READ_OPTION_NAMES, "encoding")}
    sources: Any = exclude if isinstance(exclude, list | tuple) else [exclude]
    return [each if isinstance(each, Chips) else load(each, size=pool.shape[:2], **options) for each in sources]


def _score_without_model(chips: Chips, backbone: PathLike, is_tiled: bool, seed: int) -> _Scores:
    target_size = TARGET_SIZE // 2 if is_tiled and len(chips) > MAX_ENLARGED_TILE_COUNT else TARGET_SIZE
    probe = build_middle_stage_probe(chips, ["unused0", "unused1"], backbone, target_size)
    conformed = model_setup.adopt_input(probe, chips, standardise=False)
    blank_mask = np.concatenate(list(map(is_blank, conformed.batches())))
    embeddings, count = FeatureCache().get_embeddings(probe, conformed), len(chips)
    if _needs_shortlist(count, SHORTLIST_PER_SUGGESTION):
        PoolFeatures(compute_fingerprints(chips)).write_points(reduce_dimensions(embeddings, seed))
    return _Scores(np.arange(count), embeddings, np.zeros((count, 0)), np.ones(count), blank_mask)


def _score_with_model(predictor: Predictor, chips: Chips, is_available: np.ndarray, n: int, seed: int) -> _Scores:
    """Predict every chip; or if the pool is large and its features are cached, a shortlist of the available ones."""
    conformed, task, indices = conform_chips(chips, predictor.spec), predictor.spec.task, np.arange(len(chips))
    shortlist_size, job_count = n * SHORTLIST_PER_SUGGESTION, len(chips)
    cache = PoolFeatures(compute_fingerprints(chips)) if _needs_shortlist(len(chips), shortlist_size) else None
    if (points := cache.read_points() if cache else None) is not None:
        job_count = SURVEY_COUNT + shortlist_size  # Both predictions then use one runtime.
        estimates = estimate_probabilities(
            points, lambda rows: predictor.predict_chips(conformed[rows].detach(), job_count).probabilities, seed
        )
        order = np.argsort(-_compute_uncertainty(task, estimates), kind="stable")
        indices = np.sort(order[is_available[order]][:shortlist_size])
    predictions = predictor.predict_chips(conformed[indices], job_count, embeddings=True)
    if cache and points is None:
        cache.write_points(reduce_dimensions(predictions.embeddings, seed))
    uncertainty = _compute_uncertainty(task, predictions.probabilities)
    return _Scores(indices, predictions.embeddings, predictions.probabilities, uncertainty, predictions.is_blank)


def _needs_shortlist(pool_size: int, shortlist_size: int) -> bool:
    """A shortlist is used where it at least halves the predictions, and they take more than a few seconds."""
    return pool_size > 2 * max(SURVEY_COUNT + shortlist_size, 2 * SURVEY_COUNT)


def _compute_uncertainty(task: Task, probabilities: np.ndarray) -> np.ndarray:
    if task.is_multilabel:
        return np.asarray(1 - task.get_confidence(probabilities))
    highest, second_highest = get_top_two(probabilities)
    return np.asarray(1 - (highest - second_highest))


def _find_cluster_centres(points: np.ndarray, weights: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the index of a distinct chip near each of `count` cluster centres, by descending cluster weight."""
    k_means = KMeans(count, n_init=1, max_iter=30, random_state=seed).fit(points, sample_weight=weights)
    is_selected, indices = np.zeros(len(points), bool), []
    for cluster in np.argsort(-np.bincount(k_means.labels_, weights, count), kind="stable"):
        indices.append(np.where(is_selected, -np.inf, points @ k_means.cluster_centers_[cluster]).argmax())
        is_selected[indices[-1]] = True
    return np.array(indices)


def _write_round(path: Path, chips: Chips, scores: _Scores, task: Task | None, classes: Sequence[str]) -> None:
    table = page_table = create_round_table(chips, path)
    if task is None:
        clustering = AgglomerativeClustering(round(math.sqrt(len(chips))))
        clusters = clustering.fit_predict(scores.embeddings) if len(chips) > 1 else np.zeros(1, int)
        numbers = pd.Series(clusters).value_counts().rank(method="first", ascending=False).astype(int)
        groups, notes = [f"Cluster {numbers[cluster]}" for cluster in clusters], [""] * len(chips)
    else:
        decisions, classes = task.decide(scores.probabilities), [*task.classes, *classes]
        table["suggested"] = task.format_labels(decisions)
        groups = [f"Predicted: {label or 'no tag'}" for label in table["suggested"]]
        notes = [f"{confidence:.0%} confident" for confidence in task.get_confidence(scores.probabilities)]
        if task.is_multilabel:
            tags = [list(itertools.compress(task.classes, row)) for row in decisions]
            page_table = table.assign(suggested=pd.Series(tags, dtype=object))
    multilabel = bool(task and task.is_multilabel)
    write_page(path.with_suffix(".html"), path.name, chips, page_table, classes, groups, notes, multilabel)
    write_text(path, format_csv(table))
