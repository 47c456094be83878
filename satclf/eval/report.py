"""`Report`: metrics that can be saved and displayed."""

import html
from typing import TYPE_CHECKING

from satclf.eval import plots, report_writers
from satclf.eval.metrics import Metrics
from satclf.utils import PathLike

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Report(Metrics):
    """Classification metrics from 0 to 1, equal to scikit-learn's.

    A class that is never predicted has a precision of 0. Macro metrics are means over the classes
    that occur among the labels or the predictions.

    Attributes:
        labels: The true class indices, of shape (chip_count,).
        probabilities: An array of shape (chip_count, class_count).
        classes: The class names.
        history: The training history, for the loss and accuracy curves.
        notes: How the metrics were computed.
        alerts: Warnings about their validity, such as drift.
        robustness: The table of `satclf.eval.robustness`, if it was requested.
        training: The training details for the model card.
        model, chips, answers, calibration: Set by `evaluate`, but not by `score`. `answers` has the model's outputs.
    """

    def plot_confusion(self, normalised: bool = True) -> Figure:
        return plots.plot_confusion(self, normalised)

    def save(self, path: PathLike) -> None:
        """Write the `.html` page, `.json` metrics, `.csv` class table, `.png` confusion matrix or `.md` model card."""
        report_writers.save_report(self, path)

    def _repr_html_(self) -> str:
        """Return the page in an iframe, which isolates its styles from the notebook."""
        page = html.escape(report_writers.render_page(self))
        return f'<iframe sandbox srcdoc="{page}" style="width: 100%; height: 40rem; border: 0"></iframe>'
