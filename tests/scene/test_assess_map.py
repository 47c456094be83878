import json
import zipfile

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import shapely
from assessment_helpers import PIXEL_KM2, create_points, locate_points, write_map, write_reference
from helpers import UTM, make_mosaic, run_python, write_raster

from satclf import InputError, Notice
from satclf.scene import assess_map, class_rasters, classify, sample_points
from satclf.scene.estimation import StratifiedEstimator

# Olofsson et al. (2014), tables 5 and 8.
PAPER_NAMES = {1: "deforestation", 2: "forest gain", 3: "stable forest", 4: "stable non-forest"}
PAPER_PIXEL_COUNTS = np.array([200_000, 150_000, 3_200_000, 6_450_000])
PAPER_COUNTS = np.array([[66, 0, 5, 4], [0, 55, 8, 12], [1, 0, 153, 11], [2, 1, 9, 313]])
NAMES = {1: "forest", 2: "water", 3: "<b>=town"}


@pytest.fixture(scope="module")
def paper_assessment(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("paper"), np.random.default_rng(0)
    values = np.repeat(np.array(list(PAPER_NAMES), "uint8"), PAPER_PIXEL_COUNTS).reshape(2500, 4000)
    starts = np.cumsum(PAPER_PIXEL_COUNTS) - PAPER_PIXEL_COUNTS
    strata = zip(starts, PAPER_PIXEL_COUNTS, PAPER_COUNTS.sum(axis=1), strict=True)
    pixels = np.concatenate([start + rng.choice(length, count, replace=False) for start, length, count in strata])
    labels = np.repeat(list(PAPER_NAMES.values()) * 4, PAPER_COUNTS.ravel()).tolist()
    map_path = write_map(directory / "map.tif", values, PAPER_NAMES, tiled=True, compress="deflate")
    points = create_points(*np.divmod(pixels, 4000))
    return assess_map(map_path, write_reference(directory / "points.gpkg", points, labels, "EPSG:4326"))


@pytest.fixture
def map_path(tmp_path, monkeypatch):
    """Rows 0 to 59 are forest, 60 to 89 water, 90 to 99 town, and the rest nodata."""
    monkeypatch.setattr(class_rasters, "BLOCK_LENGTH", 32)
    values = np.repeat(np.array([1, 2, 3, 0], "uint8"), [6000, 3000, 1000, 1000]).reshape(110, 100)
    return write_map(tmp_path / "map.tif", values, NAMES, nodata=0, tiled=True, blockxsize=16, blockysize=16)


@pytest.fixture
def points_path(tmp_path):
    points = create_points([0, 1, 2, 3, 60, 61, 90, 91], [5] * 8)
    return write_reference(tmp_path / "points.geojson", points, [1, 1, 1, 2, 2, 2, 3, 1], "EPSG:4326")


def get_margins(table, name):
    """Return the half-widths from the lower bounds, since an upper bound can be clipped at 1."""
    return (table[name] - table[f"{name}_low"]).tolist()


def test_paper_areas(paper_assessment):
    hectares = paper_assessment.areas * 100
    assert hectares.index.tolist() == list(PAPER_NAMES.values())
    assert hectares["km2"].round().tolist() == [21_158, 11_686, 285_770, 581_386]
    assert np.round(get_margins(hectares, "km2")).tolist() == [6_158, 3_756, 15_510, 16_282]
    assert (hectares["km2_high"] - hectares["km2"]).tolist() == pytest.approx(get_margins(hectares, "km2"))
    assert hectares["mapped_km2"].tolist() == pytest.approx(PAPER_PIXEL_COUNTS * 0.09)


def test_paper_accuracies(paper_assessment):
    per_class, (low, high) = paper_assessment.per_class, paper_assessment.accuracy_interval
    assert (round(paper_assessment.accuracy, 2), round((high - low) / 2, 2)) == (0.95, 0.02)
    assert per_class["users_accuracy"].round(2).tolist() == [0.88, 0.73, 0.93, 0.96]
    assert np.round(get_margins(per_class, "users_accuracy"), 2).tolist() == [0.07, 0.10, 0.04, 0.02]
    assert per_class["producers_accuracy"].round(2).tolist() == [0.75, 0.85, 0.93, 0.96]
    assert paper_assessment.confusion.iloc[0].round(4).tolist() == [0.0176, 0, 0.0013, 0.0011]
    assert paper_assessment.counts.to_numpy().tolist() == PAPER_COUNTS.tolist()
    assert paper_assessment.notes == []
    assert "211.6 (150.0 to 273.2)" in str(paper_assessment)


def test_producers_accuracy_variance_equals_equation_7(paper_assessment):
    fractions = PAPER_COUNTS / PAPER_COUNTS.sum(axis=1, keepdims=True)
    variances = PAPER_PIXEL_COUNTS[:, None] ** 2 * fractions * (1 - fractions) / (PAPER_COUNTS.sum(axis=1) - 1)[:, None]
    totals, own_variances = PAPER_PIXEL_COUNTS @ fractions, np.diag(variances)
    accuracies = PAPER_PIXEL_COUNTS * np.diag(fractions) / totals
    variance = (1 - accuracies) ** 2 * own_variances + accuracies**2 * (variances.sum(axis=0) - own_variances)
    expected = 1.96 * np.sqrt(variance) / totals
    assert get_margins(paper_assessment.per_class, "producers_accuracy") == pytest.approx(expected, rel=1e-5)


def test_intervals_of_sampled_points_cover_the_truth(tmp_path):
    rng, repeat_count = np.random.default_rng(0), 120
    truth = rng.choice(3, (120, 120), p=[0.6, 0.3, 0.1])
    values = np.where(rng.random(truth.shape) < 0.25, rng.integers(0, 3, truth.shape), truth).astype("uint8")
    path, expected_km2 = write_map(tmp_path / "map.tif", values), np.bincount(truth.ravel()) * PIXEL_KM2
    is_covered, estimates = [], []
    for seed in range(repeat_count):
        points = sample_points(path, 300, tmp_path / "points.csv", seed=seed)
        labels = truth[locate_points(path, points["longitude"], points["latitude"])]
        assessment = assess_map(path, points.assign(label=labels))
        areas, (low, high) = assessment.areas, assessment.accuracy_interval
        are_areas_covered = (areas["km2_low"] <= expected_km2) & (expected_km2 <= areas["km2_high"])
        is_covered.append([*are_areas_covered, low <= np.mean(values == truth) <= high])
        estimates.append(areas["km2"])
    assert np.mean(is_covered, axis=0) == pytest.approx(0.95, abs=0.045)
    assert np.mean(is_covered) == pytest.approx(0.95, abs=0.025)
    assert (abs(np.mean(estimates, axis=0) - expected_km2) < 3 * scipy.stats.sem(estimates)).all()


def test_intervals_of_random_fields_cover_the_truth():
    """Fields differ in size, and the map has one error rate in each, so a field's pixels are correlated."""
    rng, field_count = np.random.default_rng(0), 5000
    labels, sizes = rng.integers(0, 2, field_count), rng.lognormal(4, 0.7, field_count)
    correct_fractions = rng.beta(1.2, 0.4, field_count)
    weights = sizes[:, None] * np.where(
        labels[:, None] == [0, 1], correct_fractions[:, None], 1 - correct_fractions[:, None]
    )
    expected = [np.average(correct_fractions, weights=sizes), np.average(labels, weights=sizes)]
    is_covered = []
    for _ in range(500):
        fields = rng.choice(field_count, 60, replace=False)
        columns = {"unit": fields.repeat(2), "map_class": [0, 1] * 60, "reference_class": labels[fields].repeat(2)}
        overlaps = pd.DataFrame({**columns, "weight": weights[fields].ravel(), "is_polygon": True})
        estimator = StratifiedEstimator(overlaps, weights.sum(axis=0) / weights.sum())
        _, lows, highs = np.transpose([estimator.estimate_accuracy(), estimator.estimate_area(1)])
        is_covered.append((lows <= expected) & (expected <= highs))
    assert np.mean(is_covered, axis=0) == pytest.approx(0.95, abs=0.03)


def test_polygon_intervals_do_not_depend_on_pixel_count(map_path, tmp_path):
    corners = np.array([(column, row) for row in (0, 30, 60, 90) for column in range(0, 100, 10)])
    labels = [1] * 17 + [2] * 11 + [3] * 9 + [1] * 3
    assessments = []
    for length in (0.2, 1, 9):
        path = write_reference(tmp_path / f"{length}.gpkg", shapely.box(*corners.T, *corners.T + length), labels)
        with pytest.warns(Notice) as notices:
            assessments.append(assess_map(map_path, path))
        assert "not a probability sample" in str(notices[0].message)
    for assessment in assessments:
        assert (assessment.polygon_count, assessment.accuracy) == (40, pytest.approx(0.6 * 0.85 + 0.3 * 0.8 + 0.07))
        pd.testing.assert_frame_equal(assessment.areas, assessments[0].areas)


def test_polygon_is_weighted_by_its_valid_pixels_in_each_class(map_path, tmp_path):
    with_hole = shapely.box(-50, 50, 40, 70).difference(shapely.box(10, 52, 20, 58))
    polygons = [with_hole, shapely.box(50, 0, 56, 10), shapely.box(50, 80, 60, 200), shapely.box(0, 101, 9, 109)]
    assessment = assess_map(map_path, write_reference(tmp_path / "a.shp", polygons, [1, 2, 2, 2], "EPSG:32632"))
    expected = [[0.6 * 340 / 400, 0.6 * 60 / 400, 0], [0.3 * 400 / 500, 0.3 * 100 / 500, 0], [0, 0.1, 0]]
    assert assessment.confusion.to_numpy() == pytest.approx(np.array(expected))
    assert (assessment.polygon_count, assessment.skipped) == (3, {"on nodata": 1})


def test_unusable_features_are_counted_by_cause(map_path, tmp_path):
    shapes = [*create_points([0, 1, 2, 105, 5, -1], [0, 0, 0, 0, 5000, 0]), shapely.LineString([(0, 0), (5, 5)])]
    path = write_reference(tmp_path / "a.gpkg", shapes, ["Forest", "", None, *["water"] * 4])
    assessment = assess_map(map_path, path)
    expected = {"without a label": 2, "outside the map": 2, "on nodata": 1, "neither a point nor a polygon": 1}
    assert (assessment.point_count, assessment.skipped) == (1, expected)
    assert "Skipped 6 reference features" in str(assessment)


def test_reference_class_that_the_map_lacks_has_an_area(map_path, tmp_path):
    points = create_points([0, 1, 60, 61, 90, 91], [0] * 6)
    assessment = assess_map(
        map_path, write_reference(tmp_path / "a.fgb", points, ["1", "snow", "2", "water", "3", "3"])
    )
    assert assessment.areas.index.tolist() == [*NAMES.values(), "snow"]
    assert assessment.areas["km2"].tolist() == pytest.approx([2.7, 2.7, 0.9, 2.7])
    assert assessment.accuracy == pytest.approx(0.7)
    assert assessment.per_class.loc["snow", "producers_accuracy"] == 0
    assert "rows of their own: snow" in str(assessment)


@pytest.mark.parametrize(("town_rows", "message"), [([], "No reference sample"), ([95], "Only one reference sample")])
def test_intervals_allow_any_class_in_a_stratum_without_variance(map_path, tmp_path, town_rows, message):
    rows = [0, 1, 60, 61, *town_rows]
    path = write_reference(tmp_path / "a.gpkg", create_points(rows, [0] * len(rows)), [1, 1, 2, 2, 3][: len(rows)])
    assessment = assess_map(map_path, path)
    assert assessment.accuracy_interval == pytest.approx((0.9, 1))
    expected = np.array([[0.6, 0.6, 0.7], [0.3, 0.3, 0.4], [0.1, 0, 0.1]])
    assert assessment.areas[["share", "share_low", "share_high"]].to_numpy() == pytest.approx(expected)
    assert assessment.per_class.loc["forest", "producers_accuracy_low"] == pytest.approx(6 / 7)
    assert np.isnan(assessment.per_class["users_accuracy"].iloc[2]) == (not town_rows)
    assert message in str(assessment)
    assessment.save(tmp_path / "a.json")
    assessment.save(tmp_path / "a.html")
    assert "NaN" not in (tmp_path / "a.json").read_text()
    assert "nan" not in (tmp_path / "a.html").read_text("utf-8")


def test_rare_class_without_observed_omissions_is_reported(map_path, tmp_path):
    points = create_points(np.repeat([0, 60, 90], [20, 20, 100]), [*range(20), *range(20), *range(100)])
    labels = np.repeat([1, 2, 1, 3], [15, 20, 10, 95])
    (note,) = assess_map(map_path, write_reference(tmp_path / "a.gpkg", points, labels)).notes
    assert "omissions of <b>=town (10.0% of the map)" in note


def test_layer_label_column_crs_and_archive(map_path, tmp_path):
    points = create_points([0, 60], [0, 0])
    write_reference(path := tmp_path / "a.gpkg", points, [2, 1], layer="training")
    write_reference(path, points, [1.0, 2.0], layer="test", column="truth")
    with pytest.raises(InputError, match="--layer"):
        assess_map(map_path, path)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(path, "a.gpkg")
    assert assess_map(map_path, tmp_path / "a.zip", layer="test", label_column="truth").accuracy == 1
    table = pd.DataFrame({"x": [4_300_015], "y": [3_199_985], "label": ["forest"]})
    with pytest.raises(InputError, match="--crs"):
        assess_map(map_path, table)
    with pytest.raises(InputError, match="1 outside the map"):
        assess_map(map_path, table, crs="EPSG:32632")
    assert assess_map(map_path, table, crs="EPSG:3035").accuracy == 1
    with pytest.raises(InputError, match="no points or polygons"):
        assess_map(map_path, map_path)


def test_map_object_is_accepted(fit_result, pattern_chips, tmp_path):
    scene = write_raster(tmp_path / "scene.tif", make_mosaic(pattern_chips.pixels()[::15], 4), **UTM)
    scene_map = classify(fit_result.model, scene, tmp_path / "map.tif", verbose=False)
    points = sample_points(scene_map, 60, tmp_path / "points.csv")
    areas = assess_map(scene_map, points.assign(label=points["map_class"])).areas
    assert areas.index.tolist() == scene_map.areas.index.tolist()
    assert areas["km2"].sum() == pytest.approx(scene_map.areas["km2"].sum())


def test_saved_files_keep_names_as_text(tmp_path, points_path):
    values = np.repeat(np.array([1, 2, 3], "uint8"), [6000, 3000, 1000]).reshape(100, 100)
    assessment = assess_map(write_map(tmp_path / "map.tif", values, {1: "=1+1", 2: "<script>"}), points_path)
    for suffix in (".html", ".csv", ".json"):
        assessment.save(tmp_path / f"result{suffix}")
    page, table = (tmp_path / "result.html").read_text("utf-8"), pd.read_csv(tmp_path / "result.csv")
    assert ("&lt;script&gt;" in page, "<script>" in page, "http:" in page or "https:" in page) == (True, False, False)
    assert table["class"].tolist() == ["'=1+1", "<script>", "3"]
    assert table["km2"].tolist() == pytest.approx([4.5, 4.05, 0.45])
    document = json.loads((tmp_path / "result.json").read_text())
    assert (document["accuracy"], document["confusion"]["=1+1"]["<script>"]) == pytest.approx((0.8, 0.15))


@pytest.mark.parametrize(
    ("command", "output"),
    [("sample map.tif", "reference.gpkg"), ("assess map.tif points.geojson --out a.csv --out a.html", "a.html")],
)
def test_commands_need_overwrite_before_any_work(run_cli, map_path, points_path, monkeypatch, command, output):
    monkeypatch.chdir(directory := map_path.parent)
    (directory / output).write_bytes(b"user content")
    status, stdout, stderr = run_cli(*command.replace("map.tif", "missing.tif").split())
    assert (status, stdout, "--overwrite" in stderr, len(list(directory.iterdir()))) == (1, "", True, 3)
    status, stdout, stderr = run_cli(*command.split(), "--overwrite")
    assert (status, "water" in stdout, stderr) == (0, True, "")
    assert (directory / output).read_bytes() != b"user content"


def test_reference_is_never_replaced(run_cli, map_path, tmp_path):
    sample_points(map_path, 30, path := tmp_path / "points.csv").assign(label=1).to_csv(path, index=False)
    content = path.read_bytes()
    assert "overwrite an input" in run_cli("assess", map_path, path, "--out", path, "--overwrite")[2]
    with pytest.raises(InputError, match="overwrite an input"):
        assess_map(map_path, path).save(path)
    assert path.read_bytes() == content


def test_commands_do_not_import_backend(map_path, points_path, tmp_path):
    code = """
import sys, satclf.cli
map_path, points_path, output = sys.argv[1:]
assert satclf.cli.main(["sample", map_path, "--out", f"{output}.gpkg"]) == 0
assert satclf.cli.main(["assess", map_path, points_path, "--out", f"{output}.html"]) == 0
assert not {"tensorflow", "keras"} & set(sys.modules)
"""
    run_python(code, map_path, points_path, tmp_path / "output")
