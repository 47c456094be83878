import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from satclf import InputError, data, fewlabel
from satclf.fewlabel import learning_curve, probes
from satclf.fewlabel.protocol import create_protocol
from satclf.fewlabel.study_results import Point


def run_study(*arguments, **options):
    return fewlabel.study(*arguments, verbose=False, **options)


@settings(max_examples=10)
@given(seed=st.integers(0, 99))
def test_splits_share_no_duplicates_and_draws_are_nested(seed):
    originals = data.synthetic(90, side=16)
    source_indices = np.r_[:360, :360:9]  # Every ninth chip is duplicated.
    chips = data.from_arrays(originals.pixels()[source_indices], originals.labels[source_indices])
    protocol = create_protocol(chips, 10, seed)
    splits = (protocol.test, protocol.val, protocol.pool)
    test, val, pool = (set(source_indices[split.table["id"].astype(int)]) for split in splits)
    assert not (test & val or test & pool or val & pool)
    assert np.bincount(protocol.test.labels).tolist() == [20] * 4
    assert np.bincount(protocol.val.labels).tolist() == [50] * 4
    assert protocol.removed_count == 400 - 80 - 200 - len(protocol.pool) > 0
    small_draw, other_draw = protocol.draw_chips(3, 0)[0], protocol.draw_chips(10, 1)[0]
    large_draw, unlabelled = protocol.draw_chips(10, 0)
    assert set(small_draw.table["id"]) < set(large_draw.table["id"]) != set(other_draw.table["id"])
    assert (np.bincount(large_draw.labels).tolist(), set(unlabelled.labels)) == ([10] * 4, {-1})
    assert sorted([*large_draw.table["id"], *unlabelled.table["id"]]) == sorted(protocol.pool.table["id"])


def test_splits_share_no_groups(pattern_chips):
    chips = data.from_arrays(pattern_chips.pixels(), pattern_chips.labels, groups=np.arange(240) % 30)
    protocol = create_protocol(chips, 10, 0)
    test, val, pool = (set(split.table["group"]) for split in (protocol.test, protocol.val, protocol.pool))
    assert (len(test), len(val) > 1, test & val | test & pool | val & pool) == (6, True, set())


def test_interrupted_study_resumes_and_writes_correct_tables(pattern_chips, tmp_path, monkeypatch):
    train_sizes, fit_colour = [], fewlabel.METHODS["colour"]

    def interrupt_third_call(train, val, setting):
        train_sizes.append(len(train))
        if len(train_sizes) == 3:
            raise KeyboardInterrupt
        return fit_colour(train, val, setting)

    monkeypatch.setitem(fewlabel.METHODS, "colour", interrupt_third_call)
    options = {"budgets": [4, 16], "draws": 2, "methods": ["majority", "colour"], "out": tmp_path, "price": 2}
    with pytest.raises(KeyboardInterrupt):
        run_study(pattern_chips, **options)
    result = run_study(pattern_chips, **options)
    assert train_sizes == [16, 16, 64, 64, 64]
    labels = result.protocol.test.labels
    scores = [f1_score(labels, point.test.argmax(axis=1), average="macro") for point in result.points]
    expected = [np.mean(scores[-2:]), np.std(scores[-2:], ddof=1)]
    row = pd.read_csv(tmp_path / "summary.csv").iloc[-1]
    assert row[["macro_f1", "macro_f1_sd"]].tolist() == pytest.approx(expected, abs=1e-5)
    assert row["label_cost"] == 2 * (64 + len(result.protocol.val))
    assert result.advice["choice"].tolist() == ["colour", "colour"]
    assert "use colour" in (tmp_path / "study.html").read_text("utf-8")
    assert run_study(pattern_chips, **options | {"methods": "majority"}).summary.equals(result.summary)
    with pytest.raises(InputError, match="another study"):
        run_study(pattern_chips, **options, seed=1)


def test_study_reports_rank_reversals_and_recommends_faster_of_tied_methods(pattern_chips):
    protocol = create_protocol(pattern_chips, 4, 0)

    def create_point(method, budget, draw, error_count):
        test = np.eye(4)[np.where(np.arange(48) < error_count, 3 - protocol.test.labels, protocol.test.labels)]
        fit_seconds = {"colour": 1, "fit": 99}[method]
        return Point(method, budget, draw, test, np.eye(4)[protocol.val.labels], [fit_seconds, 0], [], "")

    error_counts = {("colour", 2): (9, 9), ("fit", 2): (4, 12), ("colour", 3): (2, 2), ("fit", 3): (6, 6)}
    error_counts |= {("colour", 4): (2, 2), ("fit", 4): (0, 0)}
    points = [create_point(*key, draw, counts[draw]) for key, counts in error_counts.items() for draw in range(2)]
    result = fewlabel.Study(points, protocol, np.zeros(48), 1)
    assert result.advice[["best", "choice"]].to_numpy().tolist() == [["fit", "colour"], ["colour"] * 2, ["fit"] * 2]
    assert result.flips[0] == "colour overtakes fit between 2 and 3 labels per class."
    assert result.recommendation.endswith("From 4, switch to fit.")


def test_study_runs_probe_methods(colour_chips, random_resnet18, tmp_path, monkeypatch):
    monkeypatch.setattr(learning_curve, "MAX_ROBUSTNESS_CHIPS", 2)
    monkeypatch.setattr(probes, "MAX_AUGMENTED_CHIPS", 1)
    result = run_study(colour_chips[:20], [4], 1, ["imagenet", "probe"], backbone=random_resnet18, out=tmp_path)
    assert result.summary.set_index("method")["macro_f1"].to_dict() == {"imagenet": 1, "imagenet-native": 1, "probe": 1}
    assert "18 against 224 pixels" in (tmp_path / "study.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"budgets": [47]}, "blobs has 48.*up to 46"),
        ({"budgets": [0]}, "budgets must be .* at least 1"),
        ({"methods": ["svm"]}, "but includes svm"),
        ({"methods": []}, "but is empty"),
        ({"draws": 0}, "draws must be at least 1"),
        ({"price": -1}, "price must be at least 0"),
    ],
)
def test_study_rejects_invalid_arguments(pattern_chips, options, message):
    with pytest.raises(InputError, match=message):
        run_study(pattern_chips, **options)


def test_rebuild_discards_points_of_other_methods(pattern_chips, tmp_path):
    run_study(pattern_chips, [2], 2, ["majority", "colour"], out=tmp_path)
    run_study(pattern_chips, [2], 1, "majority", out=tmp_path, rebuild=True)
    assert [path.name for path in (tmp_path / "points").iterdir()] == ["majority-2-0.npz"]
    assert run_study(pattern_chips, [2], 1, "majority", out=tmp_path).table().index.tolist() == ["majority"]
