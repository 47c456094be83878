"""`sample_points`: a stratified random sample of a map, to be labelled as reference data."""

import warnings
from numbers import Integral
from pathlib import Path

import numpy as np
import pandas as pd
import scipy.optimize
import shapely

from satclf.raster import WGS84, Georeference
from satclf.scene.class_rasters import ClassRaster, open_class_raster
from satclf.utils import InputError, PathLike, check_output, emit_notice, format_csv, write_atomically, write_text

SAMPLE_SUFFIXES = (".gpkg", ".geojson", ".csv")
FINGERPRINT_COLUMN = "map_id"
RARE_CLASS_POINT_COUNT = 50  # Olofsson et al. (2014) suggest 50 to 100.
PIXEL_MARGIN = 0.02  # A fraction of a pixel. Rounding and reprojection must not move a point into the next pixel.
COORDINATE_DECIMALS = 9


def sample_points(
    map: PathLike,
    point_count: int,
    output_path: PathLike,
    *,
    min_per_class: int | None = None,
    seed: int = 0,
    nodata: float | None = None,
) -> pd.DataFrame:
    """Write random points, stratified by the map's classes, with an empty `label` field to fill in.

    Within a class, all ground is equally likely. The file omits the mapped class and is in random order, so the
    interpreter's labels are independent of the map.

    Args:
        map: A class raster from any program, or a `Map`.
        point_count: The total. Each class gets a number in proportion to its area, or else `min_per_class`.
        output_path: A `.gpkg` in the map's CRS, or a `.geojson` or `.csv` in WGS 84.
        min_per_class: By default 50, or half of an equal allocation if that is less.
        seed: The same seed gives the same points on the same file.
        nodata: A value that is not a class, beside the file's own nodata value.

    Returns:
        The file's rows, with each point's `map_class` too.

    >>> scene_map = satclf.scene.classify("eurosat", scene_path, tmp_path / "map.tif", verbose=False)
    >>> len(sample_points(scene_map, 40, tmp_path / "points.gpkg"))
    40
    """
    for name, value, minimum in (
        ("point_count", point_count, 1),
        ("min_per_class", min_per_class, 1),
        ("seed", seed, 0),
    ):
        if (value is not None or name == "point_count") and not (isinstance(value, Integral) and value >= minimum):
            raise InputError(f"{name} must be an integer of at least {minimum}; got {name}={value!r}.")
    path, rng = check_output(output_path, SAMPLE_SUFFIXES, [map]), np.random.default_rng(seed)
    with open_class_raster(map, nodata) as raster:
        check_output(path, inputs=raster.paths)
        if not raster.has_km2 and path.suffix.lower() == ".geojson":
            raise InputError(f"{path} needs longitudes, but {raster} is not located on the Earth. Write .gpkg or .csv.")
        counts = allocate_points(raster.areas, raster.pixel_counts, point_count, min_per_class)
        pixels = rng.permutation(_draw_pixels(raster, counts, rng))
    if (counts == 1).any():
        emit_notice("A class with one point has no variance estimate. Increase point_count (--number).")
    if not raster.has_km2:
        emit_notice(f"{raster} is not located on the Earth, so the points have its own x and y.")
    rows, columns = pixels[:, :2].T + rng.uniform(PIXEL_MARGIN, 1 - PIXEL_MARGIN, (2, point_count))
    georeference = raster.georeference
    x, y = georeference.transform @ (columns, rows)
    coordinates = {"x": x, "y": y}
    if raster.has_km2:
        longitudes, latitudes = georeference.to_lonlat(rows, columns)
        coordinates = {"longitude": (longitudes + 180) % 360 - 180, "latitude": latitudes}
    points = pd.DataFrame({"id": np.arange(1, point_count + 1), **coordinates}).round(COORDINATE_DECIMALS)
    points = points.assign(label=np.full(point_count, "", object), **{FINGERPRINT_COLUMN: raster.fingerprint})
    _write_points(path, points, shapely.points(x, y), georeference)
    return points.assign(map_class=pd.Categorical.from_codes(pixels[:, 2], pd.Index(raster.classes)))


def allocate_points(
    areas: np.ndarray, pixel_counts: np.ndarray, point_count: int, min_per_class: int | None
) -> np.ndarray:
    """Return each class's point count: proportional to its area, between `min_per_class` and its pixel count."""
    is_mapped = areas > 0
    class_count, fractions = int(is_mapped.sum()), areas[is_mapped] / areas.sum()
    if min_per_class is None:
        min_per_class = int(np.clip(point_count // (2 * class_count), 2, RARE_CLASS_POINT_COUNT))
        min_per_class = max(1, min(min_per_class, point_count // class_count))
    max_counts = np.maximum(pixel_counts[is_mapped], 2)
    if max_counts.sum() < point_count:  # The cells of a coarse map take several points each.
        max_counts = np.full(class_count, point_count)
    min_counts = np.minimum(min_per_class, max_counts)
    if min_counts.sum() > point_count:
        raise InputError(
            f"point_count (--number) must be at least {min_counts.sum():,} for {class_count} classes with "
            f"min_per_class={min_per_class}; got point_count={point_count}."
        )

    def compute_quotas(scale: float) -> np.ndarray:
        return np.asarray(np.clip(scale * fractions, min_counts, max_counts))

    max_scale = 2 * point_count / fractions.min()
    quotas = compute_quotas(
        scipy.optimize.brentq(lambda scale: compute_quotas(scale).sum() - point_count, 0, max_scale, maxiter=500)
    )
    rounded = np.floor(quotas).astype(int)
    rounded[np.argsort(rounded - quotas, kind="stable")[: point_count - rounded.sum()]] += 1
    counts = np.zeros(len(areas), int)
    counts[is_mapped] = rounded
    return counts


def _draw_pixels(raster: ClassRaster, counts: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the row, column and class index of each point. It draws blocks first, and reads only those."""
    block_counts = np.zeros(raster.block_areas.shape, int)
    for class_index in np.flatnonzero(counts):
        block_indices = _draw_indices(raster.block_areas[:, class_index], counts[class_index], rng)
        np.add.at(block_counts[:, class_index], block_indices, 1)
    pixels = []
    for block_index in np.flatnonzero(block_counts.any(axis=1)):
        block = raster.read_block(window := raster.windows[block_index])
        for class_index in np.flatnonzero(block_counts[block_index]):
            candidates = np.flatnonzero(block.classes == class_index)
            selected = _draw_indices(block.areas.ravel()[candidates], block_counts[block_index, class_index], rng)
            rows, columns = np.divmod(candidates[selected], window.width)
            pixels.append(np.column_stack([rows + window.top, columns + window.left, np.full_like(rows, class_index)]))
    return np.concatenate(pixels)


def _draw_indices(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Sample systematically in a random order: each index's expected count is exactly proportional to its weight.

    An index is repeated only if its expected count is above 1.
    """
    order = rng.permutation(np.flatnonzero(weights))
    cumulative_weights = np.cumsum(weights[order])
    positions = (rng.random() + np.arange(count)) / count * cumulative_weights[-1]
    return np.asarray(order[np.searchsorted(cumulative_weights[:-1], positions, side="right")])


def _write_points(path: Path, points: pd.DataFrame, map_geometries: np.ndarray, georeference: Georeference) -> None:
    import pyogrio.raw  # It loads a GDAL of its own, which a CSV file does not need.

    if (suffix := path.suffix.lower()) == ".csv":
        return write_text(path, format_csv(points))
    geometries, crs = map_geometries, georeference.crs.to_wkt() if georeference.crs else None
    if "longitude" in points and (suffix == ".geojson" or georeference.gcps):
        geometries, crs = shapely.points(points[["longitude", "latitude"]]), WGS84
    # An empty string, unlike null, gives a GeoJSON field the type text.
    fields = {
        name: points[name].to_numpy(int if name == "id" else object) for name in ("id", "label", FINGERPRINT_COLUMN)
    }
    options = {"RFC7946": "YES", "COORDINATE_PRECISION": COORDINATE_DECIMALS} if suffix == ".geojson" else {}
    with write_atomically(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        pyogrio.raw.write(
            str(temporary_path),
            shapely.to_wkb(geometries),
            list(fields.values()),
            list(fields),
            layer="reference_points",
            driver="GeoJSON" if suffix == ".geojson" else "GPKG",
            geometry_type="Point",
            crs=crs,
            dataset_options={"VERSION": "1.2"} if suffix == ".gpkg" else {},  # Older GDALs warn about version 1.4.
            layer_options=options,
        )
    return None
