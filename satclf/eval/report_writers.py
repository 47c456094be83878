"""Writers for each file format of a `Report`."""

import json
from typing import Any

import numpy as np
import pandas as pd

from satclf.data.thumbnails import create_thumbnail_renderer
from satclf.eval import plots
from satclf.eval.diagnostics import grad_cam
from satclf.eval.metrics import Metrics
from satclf.eval.thresholds import compute_coverage_curve
from satclf.inference import facts_of, get_predictor
from satclf.utils import InputError, PathLike, check_output, format_csv, html_rendering, write_atomically, write_text

REPORT_SUFFIXES = (".html", ".json", ".csv", ".png", ".md")
MAX_MISCLASSIFIED_CHIPS, MAX_SLICE_TABLES, MAX_SLICE_ROWS = 16, 4, 10
THUMBNAIL_SIZE = 128


def save_report(report: Metrics, path: PathLike) -> None:
    suffix = check_output(path, REPORT_SUFFIXES, report.chips.list_input_paths() if report.chips else ()).suffix.lower()
    if suffix == ".png":
        with write_atomically(path) as temporary_path:
            plots.plot_confusion(report).savefig(temporary_path, dpi=150)
    else:
        renderers = {".html": render_page, ".json": _render_json, ".csv": _render_csv, ".md": _render_model_card}
        write_text(path, renderers[suffix](report))


def render_page(report: Metrics) -> str:
    per_class = report.per_class[report.per_class["support"] > 0]
    return html_rendering.render_template(
        "report.html",
        report=report,
        lowest_f1_classes=per_class[per_class["f1"] < 1].nsmallest(min(3, len(per_class) - 1), "f1"),
        history_figure=None if report.history is None else plots.plot_history(report.history),
        calibration_figure=plots.plot_calibration(report, compute_coverage_curve(report.confidence, report.is_correct)),
        misclassified_chips=_describe_misclassified_chips(report),
        slice_tables=_select_slice_tables(report),
    )


def _render_json(report: Metrics) -> str:
    metrics: dict[str, Any] = {**report.headline, "n": report.n, "intervals": report.intervals.to_dict("index")}
    metrics["calibration_error"] = report.calibration_error
    if report.calibration and report.uncalibrated:
        metrics["calibration_error_before"] = report.uncalibrated.calibration_error
        metrics["automatic_share"] = report.automatic_share
        metrics["automatic_precision"] = report.automatic_precision if report.automatic_share else None
        metrics["certified"] = report.calibration.certified
    if report.robustness is not None:
        metrics["robustness"] = report.robustness.to_dict("index")
    metrics |= {"notes": report.notes + report.alerts, "per_class": report.per_class.to_dict("index")}
    return json.dumps(metrics, indent=2) + "\n"


def _render_csv(report: Metrics) -> str:
    automatic_columns = report.automatic.add_prefix("automatic_") if report.calibration else []
    return format_csv(report.per_class.join(automatic_columns).reset_index())


def _render_model_card(report: Metrics) -> str:
    if report.model is None:
        raise InputError("A model card requires report.model. Create the report with satclf.eval.evaluate.")
    return html_rendering.render_template("card.md", report=report, spec=facts_of(report.model))


def _describe_misclassified_chips(report: Metrics) -> list[dict[str, Any]]:
    indices = np.flatnonzero(~report.is_correct)
    indices = indices[np.argsort(-report.confidence[indices], kind="stable")][:MAX_MISCLASSIFIED_CHIPS]
    if not report.chips or not len(indices):
        return []
    thumbnails, overlays = create_thumbnail_renderer(report.chips, THUMBNAIL_SIZE)(indices), []
    if report.model and get_predictor(report.model).supports_saliency():
        heat_maps = grad_cam(report.model, report.chips[indices].detach())
        overlays = list(map(plots.overlay_heat_map, thumbnails, heat_maps, strict=True))
    return [
        {
            "id": report.chips.table["id"][index],
            "label": report.task.format_labels(report.labels[[index]])[0] or "no tag",
            "prediction": report.task.format_labels(report.predictions[[index]])[0] or "no tag",
            "confidence": report.confidence[index],
            "needs_review": report.calibration is not None and report.review[index],
            "images": [thumbnails[rank], overlays[rank]] if overlays else [thumbnails[rank]],
        }
        for rank, index in enumerate(indices)
    ]


def _select_slice_tables(report: Metrics) -> dict[str, pd.DataFrame]:
    """Return tables by title, for brightness and the columns that have two or more slices of at least 5 chips."""
    if not report.chips or not report.answers:
        return {}
    tables = {}
    for column in dict.fromkeys(["brightness", *report.chips.table.columns.drop(["id", "label"])[:12]]):
        table = report.slices(column).loc[lambda slices: slices["n"] >= 5]
        if len(table) > MAX_SLICE_ROWS:
            tables[f"{column} (lowest accuracy)"] = table.nsmallest(MAX_SLICE_ROWS, "accuracy")
        elif len(table) > 1:
            tables[column] = table
    return dict(list(tables.items())[:MAX_SLICE_TABLES])
