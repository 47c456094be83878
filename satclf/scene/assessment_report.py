"""`Assessment`: the result of `assess_map`, as text, a page, CSV and JSON."""

import html
import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from satclf.utils import PathLike, check_output, format_count, format_csv, write_text
from satclf.utils.html_rendering import render_template

ASSESSMENT_SUFFIXES = (".html", ".csv", ".json")


@dataclass(repr=False, eq=False)
class Assessment:
    """A map's accuracy and areas. Accuracies are from 0 to 1, and `_low` and `_high` bound a 95% interval.

    Tables have a row for each class in the map's order, and then for each reference class that the map lacks.

    Attributes:
        accuracy: The fraction of the ground that is mapped correctly.
        accuracy_interval: Its lower and upper bound.
        per_class: `users_accuracy` and `producers_accuracy` with their bounds; `map_count`, the samples in the mapped
            class; and `reference_count`, those labelled as it.
        areas: The estimated `km2` and `share` of the ground with their bounds, and `mapped_km2` and `mapped_share`.
        confusion: Fractions of the ground. Rows are map classes, and columns are reference classes.
        counts: The same matrix in samples. A polygon counts in each map class that it overlaps.
        point_count, polygon_count: The reference samples that were used.
        skipped: The counts of the others, by cause.
        notes: What limits the validity of the estimates.
    """

    accuracy: float
    accuracy_interval: tuple[float, float]
    per_class: pd.DataFrame
    areas: pd.DataFrame
    confusion: pd.DataFrame
    counts: pd.DataFrame
    point_count: int
    polygon_count: int
    skipped: dict[str, int]
    notes: list[str]
    map_name: str
    reference_name: str
    input_paths: tuple[str, ...]

    def save(self, path: PathLike) -> None:
        """Write the offline `.html` page, the `.csv` table of classes, or everything as `.json`."""
        suffix = check_output(path, ASSESSMENT_SUFFIXES, self.input_paths).suffix.lower()
        write_text(path, {".html": _render_page, ".csv": _render_csv, ".json": _render_json}[suffix](self))

    def __repr__(self) -> str:
        (low, high), confusion = self.accuracy_interval, 100 * self.confusion.rename_axis(index=None, columns=None)
        sections = [
            f"Overall accuracy {self.accuracy:.1%} ({low:.1%} to {high:.1%}), from {_describe_sample(self)}. "
            "The ranges are 95% intervals.",
            _format_classes(self).to_string(),
            "Percent of the ground, by map class (rows) and reference class (columns):\n"
            + confusion.to_string(float_format="{:.2f}".format, na_rep="–"),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n\n".join(sections)

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its styles from the notebook."""
        page = html.escape(_render_page(self))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'


def _describe_sample(assessment: Assessment) -> str:
    counts = {"reference point": assessment.point_count, "reference polygon": assessment.polygon_count}
    return " and ".join(format_count(count, noun) for noun, count in counts.items() if count)


def _format_classes(assessment: Assessment) -> pd.DataFrame:
    """Return the table of classes as text, with each estimate's interval in brackets."""
    table = assessment.areas.join(assessment.per_class).rename_axis(None)
    column, unit, area_format = "share", "share", ".1%"
    if total_km2 := table["km2"].sum():  # Five or more significant digits of the total.
        column, unit, area_format = "km2", "km²", f",.{max(0, 4 - int(np.floor(np.log10(total_km2))))}f"

    def format_estimates(name: str, number_format: str) -> list[str]:
        return [
            "–" if np.isnan(value) else f"{value:{number_format}} ({low:{number_format}} to {high:{number_format}})"
            for value, low, high in table[[name, f"{name}_low", f"{name}_high"]].to_numpy()
        ]

    columns = {
        f"Mapped {unit}": [format(value, area_format) for value in table[f"mapped_{column}"]],
        f"Estimated {unit}": format_estimates(column, area_format),
        "User's accuracy": format_estimates("users_accuracy", ".1%"),
        "Producer's accuracy": format_estimates("producers_accuracy", ".1%"),
        "Samples": list(map("{:,}".format, table["map_count"])),
    }
    return pd.DataFrame(columns, table.index)


def _render_page(assessment: Assessment) -> str:
    return render_template(
        "assessment.html", assessment=assessment, table=_format_classes(assessment), sample=_describe_sample(assessment)
    )


def _render_csv(assessment: Assessment) -> str:
    return format_csv(assessment.areas.join(assessment.per_class).reset_index())


def _render_json(assessment: Assessment) -> str:
    names = ("accuracy", "accuracy_interval", "point_count", "polygon_count", "skipped", "notes")
    document: dict[str, Any] = {"map": assessment.map_name, "reference": assessment.reference_name}
    document |= {name: getattr(assessment, name) for name in names}
    for name in ("areas", "per_class", "confusion", "counts"):
        table = getattr(assessment, name)
        document[name] = table.astype(object).where(table.notna(), None).to_dict("index")  # JSON has no NaN.
    return json.dumps(document, indent=2, ensure_ascii=False, allow_nan=False) + "\n"
