"""The metrics of a `Report`, and its saved files."""

import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest
from helpers import make_noise, read_image
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import satclf
from satclf import InputError, data
from satclf.eval import evaluate, score

CLASSES = list("abcde")


@pytest.mark.filterwarnings("ignore::UserWarning")
@given(pairs=st.lists(st.tuples(st.integers(0, 3), st.integers(1, 4)), min_size=1, max_size=40))
def test_metrics_match_scikit_learn_with_absent_and_unpredicted_classes(pairs):
    labels, predictions = np.transpose(pairs)
    report = score(labels, np.eye(5)[predictions], CLASSES)
    expected_macro = metrics.precision_recall_fscore_support(labels, predictions, average="macro", zero_division=0)
    assert [report.macro_precision, report.macro_recall, report.macro_f1] == pytest.approx(expected_macro[:3])
    assert report.accuracy == metrics.accuracy_score(labels, predictions)
    assert report.confusion.loc["a", "b"] == pairs.count((0, 1))
    assert report.per_class["support"].tolist() == np.bincount(labels, minlength=5).tolist()
    expected_confusion = metrics.confusion_matrix(labels, predictions, labels=range(5), normalize="true")
    np.testing.assert_allclose(report.confusion_normalised, expected_confusion)


def test_score_accepts_class_names_and_binary_probabilities():
    report = score(["sea", "ship", "ship"], [0.1, 0.9, 0.2], ["sea", "ship"])
    assert report.confusion.to_numpy().tolist() == [[1, 0], [1, 1]]


@pytest.mark.parametrize(
    ("labels", "probabilities"), [([0], np.eye(2)), ([0, -1], np.eye(2)), ([0], [[np.nan, 1]]), ([], [])]
)
def test_score_rejects_invalid_input(labels, probabilities):
    with pytest.raises(InputError):
        score(labels, probabilities, ["a", "b"])


def test_saved_reports_escape_class_names_and_are_self_contained(tmp_path, fit_result):
    report = score([0, 1, 2], np.eye(3)[[0, 1, 1]], ["<script>x</script>", "=1+1", r"$\bad{$"])
    report.history = fit_result.history
    for extension in ("html", "json", "csv", "png"):
        report.save(tmp_path / f"report.{extension}")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "<script>" not in page
    assert "&lt;script&gt;x" in page
    assert "66.7%" in page
    assert {uri[:10] for uri in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image"}
    assert json.loads((tmp_path / "report.json").read_text())["accuracy"] == 2 / 3
    assert "\n'=1+1," in (tmp_path / "report.csv").read_text()
    assert read_image(tmp_path / "report.png").width > 300


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not installed")
def test_report_with_60_classes_and_13_bands_renders_in_browser(tmp_path):
    chips = data.from_arrays(make_noise((300, 18, 18, 13), "uint16"), [f"<b>{index % 60}" for index in range(300)])
    report = evaluate(satclf.train.fit("ship", chips, chips, epochs=1, verbose=False).model, chips)
    report.save(page_path := tmp_path / "report.html")
    assert page_path.stat().st_size < 5e6
    assert report._repr_html_().startswith("<iframe sandbox srcdoc=")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --window-size=1200,5000 --dump-dom"
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    path_flags = [f"--user-data-dir={tmp_path / 'profile'}", f"--screenshot={tmp_path / 'page.png'}"]
    command = ["chromium", *flags.split(), *path_flags, page_path.as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120).stdout
    assert dom.count('alt="Its heat map"') == 16
    assert "<b>&lt;b&gt;" in dom
    screenshot = np.asarray(read_image(tmp_path / "page.png").convert("RGB"), int)[-2500:]
    is_orange = (screenshot[..., 0] - screenshot[..., 2] > 150) & (screenshot[..., 1] > 90)
    assert is_orange.sum() > 1000
