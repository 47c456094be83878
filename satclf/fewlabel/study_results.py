"""`Study`: the tables, the recommendation and the page that are derived from a study's points."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from satclf.eval import Report
from satclf.eval.calibration import PRECISION, apply_temperature, fit_temperature
from satclf.eval.perturbations import PERTURBATIONS
from satclf.eval.thresholds import find_review_threshold
from satclf.fewlabel.methods import METHODS
from satclf.fewlabel.protocol import Protocol
from satclf.utils import PathLike, format_csv, html_rendering, write_text

KEY_COLUMNS = ["method", "budget"]
TABLE_NAMES = ("results", "summary", "per_class", "robustness", "by_brightness", "advice")


@dataclass
class Point:
    """The measurements of one method on one draw. The array names are stored in `points/*.npz`."""

    method: str
    budget: int
    draw: int
    test: np.ndarray  # Probabilities of shape (chip_count, class_count), as is `val`.
    val: np.ndarray
    seconds: np.ndarray  # The durations of fitting and of predicting the test set.
    robustness: np.ndarray  # The macro-F1 under each of `PERTURBATIONS`, in the first draw only.
    hardware: np.ndarray


@dataclass(repr=False)
class Study:
    """The result of `study`. Print it, or `save` it. Metrics are fractions from 0 to 1."""

    points: list[Point]
    protocol: Protocol
    brightness: np.ndarray  # The mean value of each test chip.
    price: float

    @cached_property
    def _reports(self) -> list[tuple[Point, Report]]:
        test, val, reports = self.protocol.test, self.protocol.val, []
        for point in self.points:
            temperature = fit_temperature(point.val, val.labels)
            val_report = Report(val.labels, apply_temperature(point.val, temperature), val.classes)
            threshold = find_review_threshold(val_report.confidence, val_report.is_correct, PRECISION)[0]
            report = Report(test.labels, apply_temperature(point.test, temperature), test.classes)
            report.review = report.confidence < threshold
            reports.append((point, report))
        return reports

    @cached_property
    def results(self) -> pd.DataFrame:
        """One row per method, budget and draw."""
        metric_names = ("macro_f1", "accuracy", "automatic_share", "automatic_precision")
        return pd.DataFrame(
            {key: getattr(point, key) for key in (*KEY_COLUMNS, "draw")}
            | {name: getattr(report, name) for name in metric_names}
            | {"fit_minutes": point.seconds[0] / 60, "test_minutes": point.seconds[1] / 60}
            for point, report in self._reports
        )

    @cached_property
    def summary(self) -> pd.DataFrame:
        """One row per method and budget: the means over the draws, macro-F1's standard deviation and the label cost."""
        grouped = self.results.drop(columns="draw").groupby(KEY_COLUMNS, sort=False)
        table = grouped.mean()
        table.insert(1, "macro_f1_sd", grouped["macro_f1"].std().fillna(0))
        table = table.reset_index()
        label_counts = table["budget"] * len(self.protocol.test.classes) + len(self.protocol.val)
        return table.assign(minutes=table["fit_minutes"] + table["test_minutes"], label_cost=label_counts * self.price)

    @cached_property
    def per_class(self) -> pd.DataFrame:
        """The recall, and the fraction that needs no review with its precision, as means over the draws."""
        rows = pd.concat(
            report.per_class[["recall"]]
            .join(report.automatic.add_prefix("automatic_"))
            .assign(method=point.method, budget=point.budget)
            for point, report in self._reports
        )
        return rows.groupby([*KEY_COLUMNS, "class"], sort=False).mean().reset_index()

    def confusion(self, method: str, budget: int) -> pd.DataFrame:
        """Return the confusion matrix of `method` at `budget`, summed over the draws."""
        key = (method, budget)
        return sum(report.confusion for point, report in self._reports if (point.method, point.budget) == key)

    @cached_property
    def robustness(self) -> pd.DataFrame:
        """The macro-F1 of the first draw, on a sample of the test set under each perturbation."""
        return pd.DataFrame(
            {"method": point.method, "budget": point.budget, **dict(zip(PERTURBATIONS, point.robustness, strict=True))}
            for point in self.points
            if point.draw == 0
        )

    @cached_property
    def by_brightness(self) -> pd.DataFrame:
        """The accuracy on each brightness quintile of the test set, in ascending order."""
        quintiles = np.argsort(np.argsort(self.brightness)) * 5 // len(self.brightness) + 1
        rows = pd.DataFrame(
            {"method": point.method, "budget": point.budget}
            | pd.Series(report.is_correct).groupby(quintiles).mean().add_prefix("fifth ").to_dict()
            for point, report in self._reports
        )
        return rows.groupby(KEY_COLUMNS, sort=False).mean().reset_index()

    @cached_property
    def advice(self) -> pd.DataFrame:
        """For each budget, the `best` method, and the `choice`: the fastest within one standard deviation of it."""
        rows = []
        for budget, table in self.summary.set_index("method").groupby("budget"):
            best = table.loc[table["macro_f1"].idxmax()]
            choice = table[table["macro_f1"] >= best["macro_f1"] - best["macro_f1_sd"]]["minutes"].idxmin()
            rows.append({"budget": budget, "best": best.name, "choice": choice, **table.loc[choice].drop("budget")})
        return pd.DataFrame(rows)

    @property
    def flips(self) -> list[str]:
        """One sentence for each pair of methods whose ranking reverses between consecutive budgets."""
        scores = self.summary.pivot(index="budget", columns="method", values="macro_f1")
        return [
            f"{method} overtakes {other} between {lower} and {upper} labels per class."
            for lower, upper in itertools.pairwise(scores.index)
            for method, other in itertools.permutations(scores, 2)
            if scores[method][lower] < scores[other][lower] and scores[method][upper] > scores[other][upper]
        ]

    @property
    def recommendation(self) -> str:
        rows = list(self.advice.itertuples())
        changed_rows = [row for previous, row in itertools.pairwise(rows) if row.choice != previous.choice]
        switches = " ".join(f"From {row.budget}, switch to {row.choice}." for row in changed_rows)
        suffix = switches or "No larger budget in this study changes the choice."
        return f"With {rows[0].budget} labels per class, use {rows[0].choice}. {suffix}"

    def table(self) -> pd.DataFrame:
        """Return the macro-F1 in percent, as mean ± standard deviation, by method and budget."""
        cells = [f"{100 * row.macro_f1:.1f} ± {100 * row.macro_f1_sd:.1f}" for row in self.summary.itertuples()]
        table = self.summary.assign(cell=cells).pivot(index="method", columns="budget", values="cell")
        return table.loc[self.summary["method"].unique()]

    def plot_learning_curves(self) -> Any:
        figure, axes = html_rendering.create_figure(9, 4.5)
        for method, rows in self.summary.groupby("method", sort=False):
            if method != "majority" or self.summary["method"].nunique() == 1:  # It would compress the other curves.
                means, stds = 100 * rows["macro_f1"], 100 * rows["macro_f1_sd"]
                axes.errorbar(rows["budget"], means, stds, marker="o", capsize=3, label=method)
        axes.set(xscale="log", xlabel="labels per class", ylabel="macro-F1, %")
        axes.set_xticks(self.advice["budget"], self.advice["budget"])
        axes.minorticks_off()
        figure.legend(frameon=False, loc="outside right upper")
        return figure

    def save(self, folder: PathLike) -> None:
        """Write the tables as CSV, and `study.html`, to the directory `folder`."""
        for name in TABLE_NAMES:
            write_text(Path(folder, f"{name}.csv"), format_csv(getattr(self, name).round(5)))
        counts = {key: self.confusion(*key).stack() for key in self.summary.set_index(KEY_COLUMNS).index}
        confusion = pd.concat(counts, names=KEY_COLUMNS).rename("chips").reset_index()
        write_text(Path(folder, "confusion.csv"), format_csv(confusion[confusion["chips"] > 0]))
        descriptions = {name: METHODS[name].__doc__ for name in self.summary["method"]}
        hardware = "; ".join(dict.fromkeys(str(point.hardware) for point in self.points))
        page = html_rendering.render_template("study.html", study=self, descriptions=descriptions, hardware=hardware)
        write_text(Path(folder, "study.html"), page)

    def __repr__(self) -> str:
        table = self.table().rename_axis(index=None, columns=None).to_string()
        return f"Macro-F1 in percent, by labels per class:\n{table}\n\n{self.recommendation}"
