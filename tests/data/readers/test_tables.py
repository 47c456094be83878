import csv
import io
import shutil

import openpyxl
import pandas as pd
import pytest
from helpers import get_labels_by_id, write_image_tree
from hypothesis import given
from hypothesis import strategies as st

from satclf import InputError, Notice, data
from satclf.utils import format_csv

EXPECTED_LABELS = {"chips/007.png": "NA", "chips/b.jpg": "None", "chips/c.1.tif": "Forêt"}
CANONICAL_CSV = "file,label\nchips/007.png,NA\nchips/b.jpg,None\nchips/c.1.tif,Forêt\n"


@pytest.fixture(scope="module")
def image_directory(tmp_path_factory):
    return write_image_tree(tmp_path_factory.mktemp("image_directory"), *EXPECTED_LABELS)


@pytest.fixture
def load_csv(image_directory, tmp_path):
    def write_and_load(text, file_encoding="utf-8", **options):
        (tmp_path / "labels.csv").write_bytes(text.encode(file_encoding))
        return data.load(tmp_path / "labels.csv", images=image_directory, **options)

    return write_and_load


@pytest.mark.parametrize(
    "text",
    [
        CANONICAL_CSV,
        CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace(",", "\t"),
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        "\ufeff" + CANONICAL_CSV,
        "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
        CANONICAL_CSV.replace("\n", "\n\n,\n"),
        "Labels, by image\nName,Survey 3\n\n" + CANONICAL_CSV,
        CANONICAL_CSV.replace("file,label", "File Name, CLASS "),
        CANONICAL_CSV.replace("file,label", "image_id,landcover"),
        CANONICAL_CSV.replace(",", " \u00a0, "),
        CANONICAL_CSV.replace("\n", ",,\n"),
        CANONICAL_CSV.replace("chips/", "chips\\"),
        CANONICAL_CSV.replace("chips/", "C:\\Users\\me\\tiles\\"),
        CANONICAL_CSV.replace("chips/", ""),
        CANONICAL_CSV.replace(".png", "").replace(".jpg", ".JPG").replace(".tif", ""),
        CANONICAL_CSV + CANONICAL_CSV,
        CANONICAL_CSV.replace("ê", "e\u0302").replace("NA", "NA\0"),
        ",Filename,Label,ClassName\n0,007.png,0,NA\n1,b.jpg,1,None\n2,c.1.tif,2,Forêt\n",
    ],
)
def test_formatting_variants_equal_canonical_table(load_csv, text):
    assert get_labels_by_id(load_csv(text)) == EXPECTED_LABELS


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_non_utf8_table_requires_encoding_option(load_csv, encoding):
    with pytest.raises(InputError, match=r"not UTF-8.*encoding="):
        load_csv(CANONICAL_CSV, encoding)
    assert get_labels_by_id(load_csv(CANONICAL_CSV, encoding, encoding=encoding)) == EXPECTED_LABELS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("007.png,NA\nb.jpg,None\n", "no header row"),
        ("file,label\n", "no rows"),
        ("file,crop,soil\nb.jpg,x,y\n", "could be any of crop, soil.*label_column="),
        ("file,label,class\nb.jpg,x,y\n007,x,z\n", "label_column="),
        ("file,label,Label\nb.jpg,x,y\n", "same name"),
        (CANONICAL_CSV + "b.jpg,sea\n", "more than one label, in rows 3, 5"),
        (CANONICAL_CSV + "missing.png,sea\n", r"missing\.png \(row 5\)"),
        (CANONICAL_CSV + ",sea\n", "no file name in row 5"),
        ("file,label\nb.jpg,sea, deep\n", "Row 2 .* more cells"),
        ('file,label\nb.jpg,"sea\n007,land\n', "quotation mark"),
        ("file,label,split\nb.jpg,sea,dev\n007,sea,train\n", "Row 2 .* 'dev'"),
        ("file,label,lon,lat\nb.jpg,sea,12°E,3\n", "Row 2 .* longitude"),
    ],
)
def test_invalid_tables_raise_specific_errors(load_csv, text, message):
    with pytest.raises(InputError, match=message):
        load_csv(text)


def test_skip_bad_skips_and_counts_missing_images(load_csv):
    with pytest.warns(Notice, match="1 whose image is missing"):
        assert get_labels_by_id(load_csv(CANONICAL_CSV + "missing.png,sea\n", skip_bad=True)) == EXPECTED_LABELS


def test_labels_that_differ_by_case_or_spacing_are_one_class(load_csv):
    with pytest.warns(Notice, match="'Sea Lake' = 'sea  lake'"):
        assert load_csv("file,label\n007,Sea Lake\nb,sea  lake\nc.1,Sea Lake\n").classes == ["Sea Lake"]


def test_group_split_coordinate_and_extra_columns_are_kept(load_csv):
    chips = load_csv("id;label;Scene;split;lon;lat;sky\n007;a;01;Train;1,5;2;NA\nb;;1;valid;3;4;\nc.1;b;;TEST;5;6;x\n")
    assert chips.labels.tolist() == [0, -1, 1]
    assert chips.table["group"].tolist()[:2] == ["01", "1"]
    assert chips.table["split"].tolist() == ["train", "val", "test"]
    assert chips.coordinates().tolist() == [[1.5, 2], [3, 4], [5, 6]]
    assert chips.table["sky"][0] == "NA"


def test_ambiguous_or_mismatched_image_paths_are_rejected(tmp_path):
    write_image_tree(tmp_path, "a/1.png", "b/1.png", "b/2.png")
    with pytest.raises(InputError, match=r"could be any of a/1\.png, b/1\.png"):
        data.load(pd.DataFrame({"file": ["1"], "label": ["x"]}), images=tmp_path)
    for mismatched_path in ("a/2.png", "missing/2.png", "C:\\data\\test\\2.png"):
        with pytest.raises(InputError, match="missing from"):
            data.load(pd.DataFrame({"file": [mismatched_path], "label": ["x"]}), images=tmp_path)


def test_dataframe_with_paths_and_numeric_labels_is_loaded(image_directory):
    frame = pd.DataFrame({"path": [image_directory / name for name in EXPECTED_LABELS], "label": [1.0, None, 0.0]})
    chips = data.load(frame)
    assert (chips.classes, chips.labels.tolist(), len(chips.pixels())) == (["0", "1"], [1, -1, 0], 3)


def test_workbook_title_rows_and_notes_sheet_are_ignored(image_directory, tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the survey"])
    for title in ("2026", "2027"):
        sheet = workbook.create_sheet(title)
        for row in (["Survey"], [], [None, "File", "Label"], *([None, *pair] for pair in EXPECTED_LABELS.items())):
            sheet.append(row)
        workbook.save(tmp_path / f"{title}.xlsx")
    assert get_labels_by_id(data.load(tmp_path / "2026.xlsx", images=image_directory)) == EXPECTED_LABELS
    with pytest.raises(InputError, match=r"2026, 2027.*sheet="):
        data.load(tmp_path / "2027.xlsx", images=image_directory)
    assert get_labels_by_id(data.load(tmp_path / "2027.xlsx", images=image_directory, sheet="2027")) == EXPECTED_LABELS


def test_table_in_zip_resolves_images_in_same_archive(image_directory, tmp_path):
    shutil.copytree(image_directory, tmp_path / "set")
    (tmp_path / "set" / "train.csv").write_text(CANONICAL_CSV, "utf-8")
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path / "set")
    assert get_labels_by_id(data.load(f"{archive}/train.csv")) == EXPECTED_LABELS
    with pytest.warns(Notice, match=r"train\.csv has the labels"):
        data.load(archive)


@given(label=st.text("=+-@'\",; aé0", min_size=1, max_size=6).map(str.strip).filter(bool))
def test_written_csv_escapes_formulas_and_round_trips(image_directory, label):
    text = format_csv(pd.DataFrame({"file": ["b"], "label": [label]}))
    assert not list(csv.reader(io.StringIO(text)))[1][1].startswith(tuple("=+-@"))
    (image_directory / "output.csv").write_text(text, "utf-8")
    assert data.load(image_directory / "output.csv").classes == [label]


def test_label_column_option_overrides_header_role(load_csv):
    assert load_csv("file,scene,partition\nb,sea,1\n", label_column="scene").classes == ["sea"]


@pytest.mark.parametrize(
    "notes", [('"cloudy', "x", "y"), ('"cloudy', "x", '"hazy'), ('"cloudy', "x", '5"'), ('"cloudy', '"x"', "y")]
)
def test_unclosed_quote_error_names_its_line(load_csv, notes):
    with pytest.raises(InputError, match="quotation mark in line 2"):
        load_csv("file,label,notes\n007.png,a,{}\nb.jpg,a,{}\nc.1.tif,b,{}".format(*notes))


def test_multiline_and_long_cells_are_read(load_csv):
    limit = csv.field_size_limit()
    chips = load_csv(f'"file";"label";"notes"\n007;a;"one\ntwo; ""three""" \nb;b;"{"1 2," * 50_000}"\n')
    assert chips.table["notes"].tolist() == ['one\ntwo; "three"', "1 2," * 50_000]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(
    ("header", "values"),
    [("cloud_cover", (3, 0)), ("FID", (1, 2)), ("ndvi", (0.25, 0.5)), ("seen", ("2024-01-02", ""))],
)
def test_only_other_column_of_metadata_requires_label_column(load_csv, header, values):
    text = "file,{}\n007,{}\nb,{}\n".format(header, *values)
    with pytest.raises(InputError, match="label_column="):
        load_csv(text)
    assert load_csv(text, label_column=header).table["label"][0] == str(values[0])


def test_integer_label_with_zero_decimals_is_one_class(load_csv):
    assert load_csv("file,label\n007,1\nb,1.0\nc.1,1.10\n").classes == ["1", "1.10"]
    assert load_csv("file;label\n007;1\nb;1,0\nc.1;2,0\n").classes == ["1", "2"]


@pytest.mark.parametrize("flags", [("True", "False"), ("1.0", "0"), ("yes", "NO")])
def test_is_valid_column_gives_split(load_csv, flags):
    chips = load_csv("name,cover,is_valid\n007,a,{}\nb,b,{}\n".format(*flags))
    assert chips.table["split"].tolist() == ["val", "train"]


@pytest.mark.parametrize("prefix", ["/data/upload/12/01234567-", "0a1b2c3d-", "/data/local-files/?d=set%20a/chips/"])
def test_label_studio_prefix_is_removed(load_csv, prefix):
    chips = load_csv(f"annotator,choice,id,image\n1,sea,7,{prefix}b.jpg\n")
    assert get_labels_by_id(chips) == {"chips/b.jpg": "sea"}
    with pytest.raises(InputError, match="missing from"):
        load_csv("image,label\n20240101-b.jpg,sea\n")


def test_list_of_tables_is_one_data_set(load_csv, image_directory, tmp_path):
    paths = [tmp_path / "first.csv", tmp_path / "second.tsv"]
    paths[0].write_text("file,label\n007,sea\nb,\n")
    paths[1].write_text("image\tclass\nb\tland\n007\tSea\n")
    chips = data.load(paths, images=image_directory)
    assert get_labels_by_id(chips) == {"chips/007.png": "sea", "chips/b.jpg": "land"}
    assert chips.records.label_paths == list(map(str, paths))
    paths[1].write_text("image\tclass\n007\tland\n")
    with pytest.raises(InputError, match=r"2 of .*first\.csv, 2 of .*second\.tsv"):
        data.load(paths, images=image_directory)


def test_tables_in_different_directories_keep_equal_names_apart(tmp_path):
    paths = [write_image_tree(tmp_path / name, "1.png") / f"{name}.csv" for name in ("train", "test")]
    for path in paths:
        path.write_text("file,label\n1.png,sea\n")
    chips = data.load(iter(paths))
    assert chips.table[["id", "split"]].to_numpy().tolist() == [["train/1.png", "train"], ["test/1.png", "test"]]
    assert (chips.pixels()[0] != chips.pixels()[1]).any()
