import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pyogrio.raw
import pyproj
import pytest
import rasterio.features
import shapely
import shapely.affinity
from helpers import UTM, make_noise, write_image, write_json, write_raster
from rasterio.transform import from_origin

from satclf import InputError, Notice, data

SCENE = make_noise((96, 128, 4), "uint16")
SHAPES = [shapely.Point(40.7, 24.7), shapely.box(64, 32, 96, 48)]
EXPECTED_PIXELS = [SCENE[17:33, 33:49], SCENE[32:48, 64:80], SCENE[32:48, 80:96]]


@pytest.fixture
def scene(tmp_path):
    return write_raster(tmp_path / "scene" / "scene.tif", SCENE, **UTM)


def project_shapes(shapes, crs):
    transformer = pyproj.Transformer.from_crs(UTM["crs"], crs, always_xy=True)
    return shapely.transform(shapes, lambda x, y: transformer.transform(*UTM["transform"] @ (x, y)), interleaved=False)


def write_vector(path, shapes, properties, crs=UTM["crs"], **options):
    wkb, fields = shapely.to_wkb(project_shapes(shapes, crs)), [np.array(values) for values in properties.values()]
    pyogrio.raw.write(path, wkb, fields, list(properties), crs=crs, geometry_type="Unknown", **options)
    return path


def write_features(path, shapes, properties):
    features = [
        {"type": "Feature", "properties": row, "geometry": shapely.geometry.mapping(shape)}
        for shape, row in zip(shapes, properties, strict=True)
    ]
    return write_json(path, {"type": "FeatureCollection", "features": features})


@pytest.mark.parametrize(
    ("name", "crs", "options"),
    [
        ("a.gpkg", "EPSG:3857", {}),
        ("a.fgb", "EPSG:4326", {"SPATIAL_INDEX": "NO"}),
        ("a.json", "EPSG:4326", {"driver": "GeoJSON"}),
        ("a.kml", "EPSG:4326", {"driver": "KML"}),
        ("a.kml", "EPSG:4326", {"driver": "LIBKML"}),
    ],
)
def test_vector_formats_give_equal_chips(tmp_path, scene, name, crs, options):
    path = write_vector(tmp_path / name, SHAPES, {"class": ["well", "field"]}, crs, **options)
    chips = data.load(path, images=scene, size=16)
    assert chips.table["label"].tolist() == ["well", "field", "field"]
    assert chips.table["id"].tolist() == ["feature 0#33,17", "feature 1#64,32", "feature 1#80,32"]
    np.testing.assert_array_equal(chips.pixels(), EXPECTED_PIXELS)


def test_geoparquet_is_read_in_its_own_crs(tmp_path, scene):
    pyarrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    column = {"encoding": "WKB", "crs": pyproj.CRS("EPSG:3857").to_json_dict()}
    table = pyarrow.table({"code": [1.0, 2.0], "shape": shapely.to_wkb(project_shapes(SHAPES, "EPSG:3857")).tolist()})
    metadata = {"geo": json.dumps({"primary_column": "shape", "columns": {"shape": column}})}
    parquet.write_table(table.replace_schema_metadata(metadata), tmp_path / "a.parquet")
    chips = data.load(tmp_path / "a.parquet", images=scene, size=16)
    assert chips.classes == ["1", "2"]
    np.testing.assert_array_equal(chips.pixels(), EXPECTED_PIXELS)


def test_shapefile_is_read_zipped_and_needs_crs_without_prj(tmp_path, scene):
    (directory := tmp_path / "labels").mkdir()
    path = write_vector(directory / "a.shp", SHAPES[1:], {"class": ["forêt"]}, "EPSG:3857")
    for source in (path, shutil.make_archive(str(directory), "zip", tmp_path, "labels")):
        chips = data.load(source, images=scene, size=16)
        assert chips.classes == ["forêt"]
        np.testing.assert_array_equal(chips.pixels(), EXPECTED_PIXELS[1:])
    assert set(data.load(path, images=scene).list_input_paths()) == set(map(str, [scene, *directory.iterdir()]))
    (directory / "a.prj").unlink()
    with pytest.raises(InputError, match="crs="):
        data.load(path, images=scene)
    assert len(data.load(path, images=scene, size=16, crs="EPSG:3857")) == 2
    (directory / "a.dbf").unlink()
    with pytest.raises(InputError, match=r"lacks its \.dbf"):
        data.load(path, images=scene)


def test_geopackage_with_several_layers_requires_layer_option(tmp_path, scene):
    for layer, shape in zip(("wells", "fields"), SHAPES, strict=True):
        path = write_vector(tmp_path / "a.gpkg", [shape], {"label": [layer]}, layer=layer)
    with pytest.raises(InputError, match=r"wells, fields.*layer="):
        data.load(path, images=scene)
    assert data.load(path, images=scene, layer="fields").classes == ["fields"]


def test_placemarks_of_every_kmz_folder_are_read(tmp_path, scene):
    points = project_shapes([shapely.Point(8, 8), shapely.Point(40, 40)], "EPSG:4326")
    folders = "".join(
        f"<Folder><name>{name}</name><Placemark><name>Untitled</name><Point><coordinates>{point.x},{point.y},0"
        "</coordinates></Point></Placemark></Folder>"
        for name, point in zip(("crop", "water"), points, strict=True)
    )
    with zipfile.ZipFile(tmp_path / "a.kmz", "w") as archive:
        archive.writestr("doc.kml", f'<kml xmlns="http://www.opengis.net/kml/2.2"><Document>{folders}</Document></kml>')
    assert data.load(tmp_path / "a.kmz", images=scene, label_column="folder").classes == ["crop", "water"]


@pytest.mark.parametrize("suffix", ["shp", "gpkg", "fgb", "kml", "kmz", "geojson"])
def test_content_of_another_format_is_refused(tmp_path, scene, suffix):
    source = write_vector(tmp_path / "other.gpkg", SHAPES, {"class": ["a", "b"]})
    layer = f'<OGRVRTLayer name="other"><SrcDataSource>{source}</SrcDataSource></OGRVRTLayer>'
    (path := tmp_path / f"a.{suffix}").write_text(f"<OGRVRTDataSource>{layer}</OGRVRTDataSource>")
    with pytest.raises(InputError, match=rf"a\.{suffix} (is|does) not"):
        data.load(path, images=scene)


def test_lone_feature_with_nested_collection_is_read(tmp_path, scene):
    members = [
        shapely.MultiPoint(SHAPES[:1]),
        shapely.LineString([(0, 0), (9, 9)]),
        shapely.GeometryCollection(SHAPES[1:]),
    ]
    geometry = shapely.geometry.mapping(project_shapes(shapely.GeometryCollection(members), "EPSG:4326"))
    path = write_json(tmp_path / "a.json", {"type": "Feature", "properties": {"label": "a"}, "geometry": geometry})
    np.testing.assert_array_equal(data.load(path, images=scene, size=16).pixels(), EXPECTED_PIXELS)


@pytest.mark.parametrize("west", [179.5, -180.5])
@pytest.mark.parametrize("longitudes", [(179.84, 180.16), (179.84, -179.84), (-180.16, -179.84)])
def test_polygon_crosses_the_antimeridian(tmp_path, west, longitudes):
    scene = write_raster(tmp_path / "a.tif", SCENE, crs="EPSG:4326", transform=from_origin(west, 1, 0.01, 0.01))
    shapes = [shapely.box(longitudes[0], 0.84, longitudes[1], 1), shapely.box(-1, 0, 1, 1)]
    with pytest.warns(Notice, match="1 outside the raster"):
        chips = data.load(write_features(tmp_path / "a.geojson", shapes, [{"class": "a"}] * 2), images=scene, size=16)
    np.testing.assert_array_equal(chips.pixels(), [SCENE[:16, 34:50], SCENE[:16, 50:66]])


def test_chips_without_valid_pixel_are_counted(tmp_path):
    pixels = SCENE.copy()
    pixels[:, 65:], pixels[..., 0] = 0, 0
    scene = write_raster(tmp_path / "a.tif", pixels, nodata=0, **UTM)
    path = write_vector(tmp_path / "a.gpkg", [shapely.box(0, 0, 128, 32)], {"class": ["a"]})
    with pytest.warns(Notice, match="1 with no valid pixel"):
        assert data.load(path, images=scene, size=32).store.source.boxes[:, 0].tolist() == [0, 32, 64]


@pytest.mark.parametrize("splits", [{"split": ["train", "Validation"]}, {"is_valid": [False, True]}])
def test_split_property_is_kept_and_integral_labels_are_one_class(tmp_path, scene, splits):
    chips = data.load(
        write_vector(tmp_path / "a.gpkg", SHAPES, {"code": ["1", "1.0"], **splits}), images=scene, size=16
    )
    assert (chips.classes, chips.table["split"].tolist()) == (["1"], ["train", "val", "val"])


def test_list_property_gives_tags(tmp_path, scene):
    properties = [{"labels": ["well"]}, {"labels": ["field", "well"]}]
    path = write_features(tmp_path / "a.geojson", project_shapes(SHAPES, "EPSG:4326"), properties)
    assert data.load(path, images=scene, size=16).records.tags.tolist() == [[0, 1], [1, 1], [1, 1]]


def test_coordinate_tables_equal_points(tmp_path, scene):
    points = project_shapes([shapely.Point(8, 8), shapely.Point(40, 24)], "EPSG:4326")
    table = pd.DataFrame(
        {"id": [1, 2], "Lat": shapely.get_y(points), "Lon": shapely.get_x(points), "label": ["a", "b"]}
    )
    table.to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    table.to_excel(tmp_path / "a.xlsx", index=False)
    geometry_table = pd.DataFrame({"geometry": points, "label": ["a", "b"]})
    geometry_table.to_csv(tmp_path / "wkt.csv", index=False)
    for source in (table, geometry_table, tmp_path / "a.csv", tmp_path / "a.xlsx", tmp_path / "wkt.csv"):
        for images in (scene, scene.parent):
            chips = data.load(source, images=images, size=16)
            assert chips.table["label"].tolist() == ["a", "b"]
            np.testing.assert_array_equal(chips.pixels(), [SCENE[:16, :16], SCENE[16:32, 32:48]])
    for name in ("1.png", "2.png"):
        write_image(tmp_path / "chips" / name)
    assert data.load(table, images=tmp_path / "chips").table["id"].tolist() == ["1.png", "2.png"]


def test_projected_columns_require_crs_and_bad_rows_are_reported_together(scene):
    table = pd.DataFrame({"X": ["500080", "east", "5°E"], "Y": [4_999_920] * 3, "class": ["a"] * 3})
    with pytest.raises(InputError, match=r"row 3 \(east.*row 4 \(5°E"):
        data.load(table, images=scene)
    with pytest.raises(InputError, match="crs="):
        data.load(table[:1], images=scene)
    with pytest.warns(Notice, match="Skipped 2 features"):
        chips = data.load(table, images=scene, size=16, crs=UTM["crs"], skip_bad=True)
    np.testing.assert_array_equal(chips.pixels(), [SCENE[:16, :16]])


def test_chips_of_random_polygons_are_covered_or_centred_inside(tmp_path, scene):
    rng = np.random.default_rng(0)
    vertices = rng.uniform(20, 76, (60, 1, 2)) + rng.normal(size=(60, 7, 2)) * rng.uniform(2, 25, (60, 1, 1))
    polygons = shapely.convex_hull(shapely.multipoints(vertices))
    chips = data.load(write_vector(tmp_path / "a.gpkg", polygons, {"class": ["a"] * 60}), images=scene, size=12)
    indices, boxes = chips.table["group"].str[8:].astype(int), shapely.box(*chips.store.source.boxes.T)
    coverage = shapely.area(shapely.intersection(polygons[indices], boxes)) / 12**2
    assert set(indices) == set(range(60))
    assert (coverage[indices.duplicated(keep=False)] > 0.68).all()
    assert (shapely.distance(polygons[indices], shapely.centroid(boxes)) < 0.71).all()


def test_too_many_chips_are_refused(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "GTiff", 50_000, 50_000, 1, dtype="uint8", sparse_ok=True, **UTM):
        path = write_vector(tmp_path / "a.gpkg", [shapely.box(0, 0, 50_000, 50_000)], {"class": ["a"]})
    with pytest.raises(InputError, match="past the limit of 2,000,000"):
        data.load(path, images=tmp_path / "a.tif", size=8)


@pytest.mark.filterwarnings("ignore::satclf.Notice")
@pytest.mark.parametrize(
    ("labels", "images", "band_count", "class_count"),
    [
        ("carolina/landsat96_points.shp", "carolina", 6, 7),
        ("carolina/landsat96_polygons.shp", "carolina/lsat7_*", 6, 7),
        ("carolina/landsat96_labelled_pixels.tif", "carolina", 6, 7),
        ("carolina/strata.tif", "carolina", 6, 7),
        ("chiapas/training_data.zip", "chiapas", 16, 5),
        ("chiapas/training_data.shp", "chiapas/*2002*.gtif", 8, 5),
        ("chiapas/training_data.gtif", "chiapas/*stack.gtif", 16, 5),
        ("leipzig/leipzig_points.gpkg", "leipzig", 8, 4),
    ],
)
def test_published_land_cover_loads_unchanged(real_data, labels, images, band_count, class_count):
    root = real_data / "landcover" / "as_published"
    chips = data.load(root / labels, images=sorted(root.glob(images)), size=3)
    assert (chips.shape, len(chips.classes)) == ((3, 3, band_count), class_count)
    assert np.isfinite(chips.values()).any(axis=(1, 2, 3)).all()
    if labels.startswith("leipzig"):  # Its points have the values of their pixels as properties.
        _, _, _, fields = pyogrio.raw.read(root / labels)
        np.testing.assert_allclose(chips.pixels()[:, 1, 1], np.column_stack(fields[:8]))
