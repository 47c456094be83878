"""`assess_map`: a map's accuracy and its classes' areas, from reference data."""

import os
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd

from satclf.scene.assessment_report import Assessment
from satclf.scene.class_names import match_labels
from satclf.scene.class_rasters import ClassRaster, open_class_raster
from satclf.scene.estimation import StratifiedEstimator
from satclf.scene.references import Reference, overlay_reference, read_reference
from satclf.scene.sampling import FINGERPRINT_COLUMN
from satclf.utils import InputError, PathLike, emit_notice, format_count, format_list

MAX_UNMAPPED_CLASS_COUNT = 100
SMALL_UNIT_COUNT = 20  # Below it, a stratum's normal interval is unreliable.


def assess_map(
    map: PathLike,
    reference: PathLike | pd.DataFrame,
    *,
    label_column: str | None = None,
    layer: str | None = None,
    crs: str | None = None,
    encoding: str = "utf-8-sig",
    nodata: float | None = None,
) -> Assessment:
    """Estimate a map's accuracy and each class's area, with 95% intervals, by Olofsson et al. (2014).

    The estimates are unbiased if the reference is random within each map class, as that of `sample_points` is.

    Args:
        map: A class raster from any program, or a `Map`.
        reference: Points or polygons whose `label` is a class's name or value: a vector file, or a table or DataFrame
            with coordinates. A polygon is one sampling unit, however many pixels it covers.
        label_column: The field with the labels, if it is not `label`.
        layer: Of a file with several layers.
        crs: Of the reference, if it declares none.
        encoding: Of a CSV file or Shapefile that is not UTF-8.
        nodata: A value of the map that is not a class, beside the file's own nodata value.

    >>> scene_map = satclf.scene.classify("eurosat", scene_path, tmp_path / "map.tif", verbose=False)
    >>> points = satclf.scene.sample_points(scene_map, 40, tmp_path / "points.csv")
    >>> round(assess_map(scene_map, points.assign(label=points["map_class"])).accuracy, 3)
    1.0
    """
    source = read_reference(reference, map, label_column, layer, crs, encoding)
    with open_class_raster(map, nodata) as raster:
        overlaps, skip_counts = overlay_reference(source, raster)
    skip_counts = {cause: count for cause, count in skip_counts.items() if count}
    if overlaps.empty:
        raise InputError(
            f"No labelled point or polygon of {source.name} is on a valid pixel of {raster} "
            f"({_format_causes(skip_counts)}). Are its coordinates x or longitude first, and in the CRS that it "
            "declares? If not, pass crs= (--crs)."
        )
    name_by_label = match_labels(overlaps["label"], raster.names, source.name)
    unmapped_classes = sorted(set(name_by_label.values()) - set(raster.classes))
    if len(unmapped_classes) > MAX_UNMAPPED_CLASS_COUNT:
        raise InputError(
            f"{source.name} has {len(unmapped_classes):,} labels that are not classes of {raster}: "
            f"{format_list(unmapped_classes)}. Select the column of classes with label_column= (--label-column)."
        )
    classes = pd.Index([*raster.classes, *unmapped_classes], name="class")
    overlaps["reference_class"] = classes.get_indexer(overlaps["label"].map(name_by_label))
    mapped_shares = np.pad(raster.areas / raster.areas.sum(), (0, len(unmapped_classes)))
    estimator = StratifiedEstimator(overlaps, mapped_shares)

    def create_table(name: str, estimate: Callable[[int], tuple[float, float, float]]) -> pd.DataFrame:
        rows = [estimate(index) for index in range(len(classes))]
        return pd.DataFrame(rows, classes, [name, f"{name}_low", f"{name}_high"], dtype=float)

    shares = create_table("share", estimator.estimate_area).assign(mapped_share=mapped_shares)
    km2 = shares.rename(columns=lambda name: name.replace("share", "km2"))
    km2 *= raster.areas.sum() if raster.has_km2 else np.nan
    units = overlaps.drop_duplicates("unit")
    per_class = create_table("users_accuracy", estimator.estimate_users_accuracy)
    per_class = per_class.join(create_table("producers_accuracy", estimator.estimate_producers_accuracy))
    per_class["map_count"] = estimator.counts.sum(axis=1)
    per_class["reference_count"] = np.bincount(units["reference_class"], minlength=len(classes))
    accuracy, low, high = estimator.estimate_accuracy()
    axes = classes.rename("map"), classes.rename("reference")
    assessment = Assessment(
        accuracy=accuracy,
        accuracy_interval=(low, high),
        per_class=per_class,
        areas=km2.join(shares),
        confusion=pd.DataFrame(estimator.confusion, *axes),
        counts=pd.DataFrame(estimator.counts, *axes),
        point_count=int((~units["is_polygon"]).sum()),
        polygon_count=int(units["is_polygon"].sum()),
        skipped=skip_counts,
        notes=[],
        map_name=os.path.basename(map),
        reference_name=os.path.basename(source.name),
        input_paths=(*raster.paths, *source.paths),
    )
    assessment.notes += [*_describe_inputs(assessment, source, raster), *_describe_sparse_classes(assessment)]
    for note in assessment.notes:
        emit_notice(note)
    return assessment


def _format_causes(skip_counts: dict[str, int]) -> str:
    return "; ".join(f"{count:,} {cause}" for cause, count in skip_counts.items())


def _describe_inputs(assessment: Assessment, reference: Reference, raster: ClassRaster) -> Iterator[str]:
    if assessment.polygon_count:
        yield (
            "Each polygon is one sampling unit, since its pixels are not independent. Polygons that were drawn by "
            "choice are not a probability sample: they usually overstate the accuracy and bias the areas, and the "
            "intervals do not include that bias. satclf sample draws a probability sample."
        )
    fingerprints = reference.features.properties.get(FINGERPRINT_COLUMN, pd.Series()).astype(str)
    if (fingerprints.str.fullmatch("map-[0-9a-f]{8}") & (fingerprints != raster.fingerprint)).any():
        yield (
            "The points were stratified by another map, or with another nodata value. They are not random within "
            "this map's classes, so the estimates may be biased. Draw a sample of this map."
        )
    if assessment.skipped:
        bias = " If the unlabelled ones are the difficult ones, the accuracy is overstated."
        yield (
            f"Skipped {format_count(sum(assessment.skipped.values()), 'reference feature')}: "
            f"{_format_causes(assessment.skipped)}.{bias * ('without a label' in assessment.skipped)}"
        )
    if len(unmapped_classes := assessment.areas.index[len(raster.classes) :]):
        yield (
            f"Reference labels that are not classes of the map count as errors, and have rows of their own: "
            f"{format_list(unmapped_classes, 20)}. Check their spelling."
        )
    if not raster.has_km2:
        yield "The map is not located on the Earth, so areas are fractions of its valid pixels, and not km²."


def _describe_sparse_classes(assessment: Assessment) -> Iterator[str]:
    table = assessment.per_class.join(assessment.areas).query("mapped_share > 0")
    counts = table["map_count"]

    def format_classes(is_selected: pd.Series) -> str:
        return (
            f"{format_list(table.index[is_selected], 20)} ({table['mapped_share'][is_selected].sum():.1%} of the map)"
        )

    if (counts == 0).any():
        yield (
            f"No reference sample is in the map class {format_classes(counts == 0)}. The accuracy excludes that "
            "area, the class areas take it as mapped, and the intervals allow it to be any class."
        )
    if (counts == 1).any():
        yield (
            f"Only one reference sample is in the map class {format_classes(counts == 1)}. That gives no "
            "variance, so the intervals allow that area to be any class."
        )
    if (is_small := counts.between(2, SMALL_UNIT_COUNT - 1)).any():
        yield (
            f"Fewer than {SMALL_UNIT_COUNT} reference samples are in the map class {format_classes(is_small)}, "
            "so the intervals may be too narrow."
        )
    if (is_uniform := (counts > 1) & (assessment.counts.max(axis=1)[table.index] == counts)).any():
        yield (
            f"The reference samples have a single label in the map class {format_classes(is_uniform)}. "
            "Its estimated variance is 0, so the intervals are too narrow."
        )
    # The normal interval has no term for a stratum in which the class was not observed.
    is_unobserved = assessment.counts.loc[table.index, table.index] == 0
    omitted_shares = is_unobserved.mul(table["mapped_share"] / counts.where(counts > 1), axis=0).max()
    if (is_rare := omitted_shares > table["share_high"] - table["share"]).any() and not is_uniform.all():
        yield (
            f"The sample is too small to bound the omissions of {format_classes(is_rare)}: one such sample in a larger "
            "map class would put the area above its interval. The producer's accuracy may be overstated too."
        )
