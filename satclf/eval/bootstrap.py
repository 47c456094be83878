"""Bootstrap confidence intervals of the summary metrics."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import scipy.sparse

SAMPLE_COUNT = 1000
METRIC_NAMES = ("accuracy", "macro_precision", "macro_recall", "macro_f1")


def sample_metrics(
    labels: np.ndarray, predictions_by_model: Sequence[np.ndarray], group_ids: np.ndarray | None
) -> list[pd.DataFrame]:
    """Return a table per model, with a row of `METRIC_NAMES` per sample. The samples are paired, of whole groups."""
    rng = np.random.default_rng(0)
    # Chips with the same outcome (label and predictions) are interchangeable, so only the outcome counts are sampled.
    outcomes, outcome_indices = np.unique([labels, *predictions_by_model], axis=1, return_inverse=True)
    if group_ids is None:
        counts = rng.multinomial(len(labels), np.bincount(outcome_indices.ravel()) / len(labels), SAMPLE_COUNT)
    else:
        counts_by_group = scipy.sparse.csr_array((np.ones(len(labels)), (outcome_indices.ravel(), group_ids)))
        group_count = counts_by_group.shape[1]
        group_samples = (rng.integers(group_count, size=group_count) for _ in range(SAMPLE_COUNT))
        counts = np.array([counts_by_group @ np.bincount(sample, minlength=group_count) for sample in group_samples])
    one_hot = scipy.sparse.eye_array(outcomes.max() + 1, format="csr")
    counts = np.asfortranarray(counts, float)  # The layout that a product with a sparse matrix would copy it to.
    return [_compute_metrics(counts, one_hot[outcomes[0]], one_hot[predictions]) for predictions in outcomes[1:]]


def _compute_metrics(
    counts: np.ndarray, is_label: scipy.sparse.csr_array, is_prediction: scipy.sparse.csr_array
) -> pd.DataFrame:
    correct, support, predicted = counts @ (is_label * is_prediction), counts @ is_label, counts @ is_prediction
    table = compute_macro_metrics(correct, support, predicted)
    return table.assign(accuracy=correct.sum(axis=1) / support.sum(axis=1))[list(METRIC_NAMES)]


def compute_macro_metrics(correct: np.ndarray, support: np.ndarray, predicted: np.ndarray) -> pd.DataFrame:
    """Return each sample's macro metrics, from chip counts of shape (sample_count, class_count)."""
    class_count = (support + predicted > 0).sum(axis=1).clip(1)
    denominators = {"macro_precision": predicted, "macro_recall": support, "macro_f1": (predicted + support) / 2}
    return pd.DataFrame(
        {name: (correct / np.maximum(counts, 0.5)).sum(axis=1) / class_count for name, counts in denominators.items()}
    )


def remove_macro_bias(samples: pd.DataFrame, estimates: dict[str, float]) -> pd.DataFrame:
    """Shift the samples of each macro metric, so that their mean is its estimate.

    Resampling lowers the metrics of a class with few chips. Over many such classes, an interval would lie wholly below
    the estimate.
    """
    names = [name for name in samples if name.startswith("macro_")]
    return samples.assign(
        **{name: (samples[name] + estimates[name] - samples[name].mean()).clip(0, 1) for name in names}
    )


def compute_intervals(samples: pd.DataFrame) -> pd.DataFrame:
    """Return the `low` and `high` bounds of each metric's 95% percentile interval."""
    return samples.quantile([0.025, 0.975]).set_axis(["low", "high"]).T
