"""The plots and heat map overlays of a report."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from satclf.data.collection import sample_evenly
from satclf.eval.metrics import Metrics
from satclf.raster import resize_image
from satclf.utils.class_summaries import MAX_CLASS_COUNT, SUMMARY_ROW_COUNT, list_top_confusions
from satclf.utils.html_rendering import create_figure

if TYPE_CHECKING:
    from matplotlib.figure import Figure

BLUE, ORANGE, GREY = "#2166ac", "#d9822b", "#9aa5b1"


def plot_history(history: pd.DataFrame) -> Figure:
    figure, subplots = create_figure(10, 3, column_count=2)
    for axes, metric_name in zip(subplots, ("loss", "accuracy"), strict=True):
        for column, label, colour in ((metric_name, "training", BLUE), (f"val_{metric_name}", "validation", ORANGE)):
            if column in history:
                axes.plot(history.index, history[column], ".-", color=colour, label=label)
        axes.set(xlabel="epoch", ylabel=metric_name)
        axes.locator_params("x", integer=True, min_n_ticks=1)
    subplots[0].legend(frameon=False)
    return figure


def plot_calibration(report: Metrics, coverage_curve: pd.DataFrame) -> Figure:
    """Plot the reliability diagram on the left, and precision against coverage on the right."""
    figure, (left, right) = create_figure(10, 3.4, column_count=2)
    left.plot([0, 1], [0, 1], ":", color=GREY)
    for metrics, label, colour in ((report.uncalibrated, "before calibration", GREY), (report, "the model", BLUE)):
        if metrics:
            bins = metrics.reliability
            marker_sizes = 8 + 200 * np.sqrt(bins["chips"] / report.n)
            left.scatter(bins["confidence"], bins["accuracy"], marker_sizes, colour, label=label)
    left.set(xlabel="confidence", ylabel="accuracy")
    left.legend(frameon=False, loc="upper left", markerscale=0.5)
    points = coverage_curve.iloc[sample_evenly(len(coverage_curve), 400)]
    right.plot(points["count"] / report.n, points["correct"] / points["count"], color=BLUE)
    if report.calibration:
        right.axhline(report.calibration.precision, color=GREY, linestyle=":", label="target")
        right.plot(report.automatic_share, report.automatic_precision, "o", color=ORANGE, label="without review")
        right.legend(frameon=False, loc="best")
    right.set(xlabel="coverage (fraction of chips, by descending confidence)", ylabel="precision", xlim=(0, 1.02))
    return figure


def overlay_heat_map(image: np.ndarray, heat_map: np.ndarray) -> np.ndarray:
    """Return `image` in greyscale, blended with orange where `heat_map` is high."""
    heat_map = resize_image(heat_map[..., None], (image.shape[0], image.shape[1]))
    alpha = 0.7 * ((heat_map - heat_map.min()) / max(np.ptp(heat_map), 0.1)) ** 2
    return np.asarray(image.mean(axis=-1, keepdims=True) * (1 - alpha) + alpha * np.array([255, 110, 0]), "uint8")


def plot_confusion(report: Metrics, normalised: bool = True) -> Figure:
    """Plot the confusion matrix. Of many classes, only those of the most frequent confusions are shown."""
    matrix, title = report.confusion_normalised if normalised else report.confusion, ""
    if len(matrix) > MAX_CLASS_COUNT:
        confused_names = list_top_confusions(report.confusion)[["row", "column"]].to_numpy().ravel()
        names = list(dict.fromkeys([*confused_names, *report.listed_classes.index]))[:SUMMARY_ROW_COUNT]
        matrix, title = matrix.loc[names, names], f"The {len(names)} most confused of {len(matrix):,} classes"
    figure_size = float(np.clip(3 + 0.45 * len(matrix), 4, 16))
    figure, axes = create_figure(figure_size, figure_size)
    values = matrix.to_numpy()
    axes.imshow(values, cmap="Blues", vmin=0)
    axes.set_xticks(range(len(matrix)), matrix.columns, rotation=90, parse_math=False)
    axes.set_yticks(range(len(matrix)), matrix.index, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true", title=title)
    for row, column in np.argwhere(values) if len(matrix) <= 25 else ():
        value = values[row, column]
        text = f"{value:.2f}" if values.dtype.kind == "f" else str(value)
        axes.text(column, row, text, ha="center", va="center", color="white" if value > values.max() / 2 else "black")
    return figure
