"""Paired comparison of models on the same chips."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from satclf import data
from satclf.data.predefined_splits import select_evaluation_chips
from satclf.data.relisting import list_for_model
from satclf.eval import bootstrap
from satclf.eval.evaluation import evaluate, find_training_chips, load_labelled_chips
from satclf.eval.report import Report
from satclf.eval.tag_report import TagReport
from satclf.inference import Predictor, get_predictor
from satclf.utils import InputError, emit_notice


def compare(*candidates: Any, chips: data.Chips | data.Source | None = None, **named_candidates: Any) -> pd.DataFrame:
    """Compare reports of the same chips, or models on `chips`, with paired 95% intervals.

    Args:
        candidates: Reports, models or their paths; or one dict of them by name. `chips` may follow two, or a dict.
        named_candidates: The same, by name.

    Returns:
        For two unnamed candidates, a row per metric: `first`, `second`, their `difference`, and its `low` and `high`
        bounds. Otherwise a row per candidate: each metric, then its `_difference` from the first row's, `_low` and
        `_high`. A difference whose interval contains 0 is not significant.

    >>> vgg, inception = (satclf.eval.score([0, 1], [0.1, second], 2) for second in (0.2, 0.9))
    >>> compare(vgg=vgg, inception=inception)["accuracy_difference"].to_dict()
    {'vgg': 0.0, 'inception': 0.5}
    """
    by_name = dict(candidates[0]) if candidates and isinstance(candidates[0], Mapping) else {}
    is_model = [isinstance(each, Report | Predictor) or hasattr(each, "layers") for each in candidates]
    if chips is None and len(candidates) == (2 if by_name else 3) and not is_model[-1]:
        *others, chips = candidates
        candidates = tuple(others)
    unnamed = candidates[1:] if by_name else candidates
    default_names = ["first", "second"] if len(unnamed) + len(named_candidates) == 2 else None
    by_name |= (
        dict(zip(default_names or (f"model {index + 1}" for index in range(len(unnamed))), unnamed, strict=False))
        | named_candidates
    )
    if len(by_name) < 2:
        raise InputError(f"compare needs at least two reports or models, but got {len(by_name)}.")
    if not all(isinstance(each, Report) for each in by_name.values()):
        if chips is None:
            raise InputError("chips is required unless every candidate is a report.")
        chips = data.as_chips(chips)
        by_name = {name: each if isinstance(each, Report) else get_predictor(each) for name, each in by_name.items()}
        chips = _exclude_training_chips(chips, [each for each in by_name.values() if isinstance(each, Predictor)])
    reports = [
        each if isinstance(each, Report) else evaluate(each, chips, include_training=True) for each in by_name.values()
    ]
    table = pd.DataFrame([report.headline for report in reports], pd.Index(by_name, name="model"))
    differences, intervals = table - table.iloc[0], _compute_difference_intervals(reports)
    if list(by_name) == ["first", "second"]:
        return table.T.rename_axis(columns=None).assign(difference=differences.iloc[1]).join(intervals[1])
    for metric in list(table):
        table[f"{metric}_difference"] = differences[metric]
        table[[f"{metric}_low", f"{metric}_high"]] = [interval.loc[metric].tolist() for interval in intervals]
    return table


def _exclude_training_chips(chips: data.Chips, predictors: list[Predictor]) -> data.Chips:
    """Leave out the chips that any of the models knows, so that all are scored on the same ones."""
    if len({each.spec.input.is_per_pixel for each in predictors}) > 1:
        raise InputError("A pixel model and a chip model classify different things, so they cannot be compared.")
    chips = select_evaluation_chips(list_for_model(chips, predictors[0].spec.input)).labelled().drop_split()
    chips = chips.with_labels(chips.labels, chips.classes)  # No other model may list them again.
    is_known = np.any([find_training_chips(load_labelled_chips(chips, each.spec), each.spec) for each in predictors], 0)
    if is_known.all():
        emit_notice("Every chip is a training or validation chip of a model, so the comparison favours that model.")
    if is_known.all() or not is_known.any():
        return chips
    emit_notice(f"{is_known.sum():,} of the chips are training or validation chips of a model, and are left out.")
    return chips[~is_known]


def _compute_difference_intervals(reports: list[Report]) -> list[pd.DataFrame]:
    """Return the bounds of each report's metrics minus the first report's."""
    if tag_reports := [report for report in reports if isinstance(report, TagReport)]:
        first = tag_reports[0]
        if any(each.classes != first.classes or not np.array_equal(each.labels, first.labels) for each in reports):
            raise InputError("The reports must be of the same chips and tags, in the same order.")
        samples = [report.sample_metrics() for report in tag_reports]
        return [bootstrap.compute_intervals(sample - samples[0]) for sample in samples]
    classes = pd.Index(dict.fromkeys(name for report in reports for name in report.classes))
    mappings = [classes.get_indexer(report.classes) for report in reports]
    distinct_ids = {tuple(report.chips.table["id"]) for report in reports if report.chips}
    has_same_labels = all(
        np.array_equal(mapping[report.labels], reports[0].labels)
        for mapping, report in zip(mappings, reports, strict=True)
    )
    if not has_same_labels or len(distinct_ids) > 1:
        raise InputError("The reports must be of the same chips, in the same order.")
    predictions = [mapping[report.predictions] for mapping, report in zip(mappings, reports, strict=True)]
    samples = bootstrap.sample_metrics(reports[0].labels, predictions, reports[0].groups)
    return [bootstrap.compute_intervals(sample - samples[0]) for sample in samples]
