"""`evaluate`, its slices and its robustness table."""

import numpy as np
import pytest
from helpers import write_image
from sklearn import metrics

from satclf import InputError
from satclf.eval import evaluate


def test_confusion_matrix_matches_keras_predictions(fit_result, pattern_splits):
    test_chips = pattern_splits[2]
    predictions = fit_result.model.predict(test_chips.pixels(), verbose=0).argmax(axis=1)
    expected = metrics.confusion_matrix(test_chips.labels, predictions)
    np.testing.assert_array_equal(evaluate(fit_result.model, test_chips).confusion, expected)


def test_classes_match_by_name_and_unknown_class_is_rejected(fit_result, pattern_splits, tmp_path):
    chips = pattern_splits[0][pattern_splits[0].labels >= 2]
    for pixels, row in zip(chips.pixels(), chips.table.itertuples(), strict=True):
        write_image(tmp_path / row.label.upper() / f"{row.id}.png", pixels)
    report = evaluate(fit_result.model, tmp_path)
    assert report.per_class["support"].tolist() == [0, 0, 36, 36]
    assert report.accuracy == evaluate(fit_result.model, chips).accuracy > 0.8
    write_image(tmp_path / "cloud" / "a.png", chips.pixels()[0])
    with pytest.raises(InputError, match="class cloud"):
        evaluate(fit_result.model, tmp_path)


def test_report_states_orientation_averaging(fit_result, pattern_splits):
    assert "8 orientations" in str(evaluate(fit_result.model, pattern_splits[2], all_orientations=True))


def test_slices_group_by_category_numeric_quintile_and_brightness(fit_result, unseen_chips):
    chips = unseen_chips[:]
    chips.table["site"], chips.table["height"] = ["north", "south", None] * 80, list(map(str, range(240)))
    report = evaluate(fit_result.model, chips)
    assert report.slices("site").loc["south"].tolist() == [report.is_correct[1::3].mean(), 80]
    assert report.slices("height").index[1] == "48 to 95"
    darkest_indices = np.argsort(chips.pixels().mean(axis=(1, 2, 3)))[:48]
    assert report.slices().iloc[0].tolist() == [report.is_correct[darkest_indices].mean(), 48]


@pytest.mark.parametrize("column", ["right", "is_correct"])
def test_slice_column_name_does_not_collide_with_internal_names(fit_result, unseen_chips, column):
    chips = unseen_chips[:]
    chips.table[column] = np.where(chips.labels < 2, "west", "east")
    report = evaluate(fit_result.model, chips)
    assert report.slices(column)["accuracy"]["west"] == report.is_correct[chips.labels < 2].mean()


def test_robustness_matches_unperturbed_and_rotated_accuracy(fit_result, unseen_chips):
    report = evaluate(fit_result.model, unseen_chips, robust=True)
    rotated_pixels = np.rot90(unseen_chips.pixels(), axes=(1, 2)).copy()
    rotated_accuracy = (fit_result.model(rotated_pixels).numpy().argmax(axis=1) == unseen_chips.labels).mean()
    assert report.robustness["accuracy"][["none", "rotation"]].tolist() == [report.accuracy, rotated_accuracy]
