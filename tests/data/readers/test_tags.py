import json
import re

import numpy as np
import pandas as pd
import pytest
from helpers import write_image_tree
from hypothesis import given, settings
from hypothesis import strategies as st

from satclf import InputError, data

NAMES = ["clear", "farm", "forest", "haze", "river"]
ROWS = ["clear forest", "clear forest river", "clear farm forest", "haze forest", "haze farm river", "clear river"]
EXPECTED = np.array([[name in row.split() for name in NAMES] for row in ROWS], int)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return write_image_tree(tmp_path_factory.mktemp("images"), *(f"{index}.png" for index in range(12)))


@pytest.fixture(scope="module")
def load_columns(images):
    def write_and_load(columns, **options):
        pd.DataFrame(columns).to_csv(images / "labels.csv", index_label="file")
        return data.load(images / "labels.csv", **options).records

    return write_and_load


@pytest.mark.parametrize(
    ("header", "format_tags"),
    [
        ("tags", " ".join),
        ("Labels", "  ".join),
        ("label", ";".join),
        ("cover", " | ".join),
        ("label", ",".join),
        ("label", ", ".join),
        ("label", str),
        ("label", json.dumps),
        ("label", lambda tags: str(np.array(tags))),
        ("choice", lambda tags: json.dumps({"choices": tags})),
    ],
)
def test_separated_tags_are_detected(load_columns, header, format_tags):
    records = load_columns({header: [*(format_tags(row.split()) for row in ROWS), ""]})
    assert records.classes == NAMES
    np.testing.assert_array_equal(records.tags, [*EXPECTED, [-1] * 5])
    assert records.table["label"].tolist()[-2:] == ["clear, river", None]


def test_dataframe_of_lists_gives_tags(images):
    frame = pd.DataFrame({"file": range(6), "label": [row.split() for row in ROWS]})
    np.testing.assert_array_equal(data.load(frame, images=images).records.tags, EXPECTED)


@pytest.mark.parametrize(
    "labels",
    [
        ["Annual Crop", "Permanent Crop", "Forest"],
        ["dense residential", "medium residential", "sparse residential", "beach"],
        ["ship", "no ship"],
        ["Beaches, dunes, sands", "Forest, deciduous", "Forest, evergreen"],
    ],
)
def test_names_with_spaces_or_commas_are_classes(load_columns, labels):
    records = load_columns({"label": labels})
    assert (records.tags, records.table["label"].tolist()) == (None, labels)


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ("label", ["forest", "forest road", "water"]),
        ("label", ROWS),
        ("tags", ["bare soil", "water"]),
        ("tags", ["bare soil", "bare soil water", "water", "trees", "trees water", "bare soil trees"]),
        ("label", ["a;b", "c"]),
        ("label", ["1,5", "2,5"]),
    ],
)
def test_ambiguous_values_require_multilabel_option(load_columns, header, labels):
    with pytest.raises(InputError, match="multilabel=True"):
        load_columns({header: labels})
    single = load_columns({header: labels}, multilabel=False)
    assert (single.tags, single.table["label"].tolist()) == (None, labels)
    expected = sorted({tag for label in labels for tag in re.split("[ ;,]", label)})
    assert load_columns({header: labels}, multilabel=True).classes == expected


@settings(max_examples=20, deadline=None, derandomize=True)
@given(
    st.lists(st.lists(st.booleans(), min_size=3, max_size=3), max_size=9),
    st.sampled_from([(0, 1), (0.0, 1.0), (False, True), ("no", "Yes"), ("0.00e+00", "1.00e+00")]),
)
def test_indicator_columns_round_trip(load_columns, rows, values):
    rows = [*rows, [True, False, True], [False] * 3]
    cells = [*([values[flag] for flag in row] for row in rows), [None] * 3]
    records = load_columns(pd.DataFrame(cells, columns=["bare soil", "cars", "sea"]).assign(notes="x"))
    assert records.classes == ["bare soil", "cars", "sea"]
    np.testing.assert_array_equal(records.tags, [*rows, [-1] * 3])
    assert records.table["label"].tolist()[-3:] == ["bare soil, sea", "", None]


def test_stray_separator_among_spaced_tags_is_rejected(load_columns):
    for multilabel in (None, True):
        with pytest.raises(InputError, match="';' in 'haze; farm'"):
            load_columns({"tags": [*ROWS, "haze; farm"]}, multilabel=multilabel)


def test_one_hot_columns_are_single_labels_unless_multilabel(load_columns):
    columns = {"sea": [1, 0, 0], "land": [0, 1, 1]}
    assert load_columns(columns).tags is None
    assert load_columns(columns).table["label"].tolist() == ["sea", "land", "land"]
    assert load_columns(columns, multilabel=True).tags.tolist() == [[0, 1], [1, 0], [1, 0]]


def test_empty_cell_is_zero_only_in_table_without_zeros(load_columns):
    assert load_columns({"a": [1, 1], "b": [None, 1]}).tags.tolist() == [[1, 0], [1, 1]]
    with pytest.raises(InputError, match="only some tags in row 2"):
        load_columns({"a": [1, 0], "b": [None, 1]})


def test_mistyped_indicator_cell_is_rejected(load_columns):
    with pytest.raises(InputError, match=r"Row 3 .* a 'l'"):
        load_columns({"a": [1, "l", 0, 0], "b": [0, 1, 1, 0], "c": [1, 1, 1, 0]}, multilabel=True)


def test_flags_beside_text_column_are_not_tags_by_default(load_columns):
    flags = {"cloudy": [1, 0], "checked": [1, 1]}
    assert load_columns({"label": ["a", "b"], **flags}).tags is None
    with pytest.raises(InputError, match=r"label_column=.*multilabel=True"):
        load_columns({"cover": ["a", "b"], **flags})


def test_row_per_tag_requires_multilabel_option(images):
    frame = pd.DataFrame({"file": [0, 1, 0], "label": ["a", "b", "b"]})
    with pytest.raises(InputError, match="multilabel=True"):
        data.load(frame, images=images)
    assert data.load(frame, images=images, multilabel=True).records.tags.tolist() == [[1, 1], [0, 1]]


def test_classes_option_selects_tags_and_keeps_all_chips(load_columns):
    records = load_columns({"tags": ROWS}, classes=["River", "farm"])
    assert records.classes == ["river", "farm"]
    np.testing.assert_array_equal(records.tags, EXPECTED[:, [4, 1]])


def test_tables_with_different_tag_columns_are_rejected(images):
    first = pd.DataFrame({"file": [0], "a": [1], "b": [1]})
    second = pd.DataFrame({"file": [1], "b": [0], "a": [1]})
    assert data.load([first, second], images=images).records.tags.tolist() == [[1, 1], [1, 0]]
    with pytest.raises(InputError, match="a column for c"):
        data.load([first, second.assign(c=1)], images=images)


def test_command_line_passes_multilabel_flag(images, tmp_path, run_cli):
    (tmp_path / "labels.csv").write_text("file,label\n0,forest\n1,forest road\n")
    arguments = ["inspect", str(tmp_path / "labels.csv"), "--images", str(images)]
    assert "multilabel=" in run_cli(*arguments)[2]
    assert "forest road" in run_cli(*arguments, "--no-multilabel")[1]


def test_uc_merced_tags_equal_pandas_reading(real_data):
    path = real_data / "ucmerced" / "tags.tsv"
    records = data.load(path, images=real_data / "ucmerced" / "images").records
    expected = pd.read_csv(path, sep="\t", index_col=0)
    assert records.classes == list(expected)
    assert records.table["id"].str.extract(r"/(\w+)\.")[0].tolist() == list(expected.index)
    np.testing.assert_array_equal(records.tags, expected)
