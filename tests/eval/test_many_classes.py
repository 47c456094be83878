"""Reports of 1,000 classes."""

import json
import re

import numpy as np
import pytest
from assessment_helpers import create_points, write_map, write_reference
from helpers import make_noise
from sklearn import metrics

import satclf
from satclf.eval import score

CLASSES = [f"crop {index}" for index in range(1000)]


def sample_predictions(labels, rng):
    return np.where(rng.random(len(labels)) < 0.7, labels, rng.integers(1000, size=len(labels)))


@pytest.fixture
def report():
    """Every chip is correct, except that crop 700 is predicted as crop 7 three times, and crop 5 as crop 900 once."""
    labels = np.repeat(np.arange(1000), 3)
    predictions = labels.copy()
    predictions[labels == 700], predictions[15] = 7, 900
    return score(labels, np.eye(1000)[predictions], CLASSES)


def test_text_fits_terminal_and_starts_with_worst_class(report):
    lines = str(report).splitlines()
    assert len(lines) < 50
    assert max(map(len, lines)) <= 120
    assert lines[2].startswith("crop 700 ")
    assert re.search(r"crop 700 +crop 7 +3\n +crop 5 +crop 900 +1\n", str(report))


def test_page_lists_confusions_and_collapses_class_table(report, tmp_path):
    report.save(tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    visible, collapsed = page.split("<details>")
    assert len(page) < 500_000
    assert re.search(r"crop 700</th><td[^>]*>crop 7</td><td>3</td><td>100.0%", visible)
    assert visible.count("<tr>") < 50
    assert re.findall(r"<th>(crop \d+)</th>", collapsed) == CLASSES


def test_plot_shows_most_confused_classes(report):
    axes = report.plot_confusion(normalised=False).axes[0]
    names = [label.get_text() for label in axes.get_yticklabels()]
    assert (names[:4], len(names)) == (["crop 700", "crop 7", "crop 5", "crop 900"], 20)
    assert axes.images[0].get_array()[0, 1] == 3


def test_model_card_is_short_and_json_is_complete(report, tmp_path):
    report.model = satclf.models.ship((20, 20, 3), CLASSES)
    for name in ("card.md", "metrics.json"):
        report.save(tmp_path / name)
    card = (tmp_path / "card.md").read_text("utf-8")
    assert "| Raw pixels |" in card  # An untrained model has no range of values.
    rows = re.findall(r"\| (crop \d+) \|", card)
    assert (rows[0], len(rows)) == ("crop 700", 20)
    assert list(json.loads((tmp_path / "metrics.json").read_text())["per_class"]) == CLASSES


def test_audit_text_lists_largest_and_smallest_classes():
    labels = [*CLASSES[:100], *CLASSES[:99], "crop 42"]
    text = str(satclf.data.audit(satclf.data.from_arrays(make_noise((len(labels), 8, 8, 3)), labels)))
    assert len(text.splitlines()) < 40
    assert re.search(r"100 classes:\ncrop 42 +3\n.*\ncrop 99 +1\n\n", text, re.DOTALL)


def test_assessment_page_lists_largest_confusions(tmp_path):
    labels = np.r_[:42, 7, 43:100]  # The ground of map class 42, a hundredth of the map, is class 7.
    class_map = write_map(tmp_path / "map.tif", np.arange(100, dtype="uint8")[None])
    reference = write_reference(tmp_path / "points.gpkg", create_points(np.zeros(100), np.arange(100)), labels)
    satclf.scene.assess_map(class_map, reference).save(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert re.findall(r'<th>(\d+)</th><td class="text">(\d+)</td><td>([\d.]+)', page) == [("42", "7", "1.000")]
    assert page.count("<td") < 2000


def test_macro_intervals_cover_mean_of_independent_test_sets():
    rng, labels = np.random.default_rng(0), np.repeat(np.arange(1000), 3)
    expected = np.mean([metrics.f1_score(labels, sample_predictions(labels, rng), average="macro") for _ in range(20)])
    low, high = score(labels, np.eye(1000)[sample_predictions(labels, rng)], CLASSES).intervals.loc["macro_f1"]
    assert low < expected < high < low + 0.05
