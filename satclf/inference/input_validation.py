"""Converting new values to a model's units, and refusing those on another scale than its training chips."""

import numpy as np

from satclf.data.statistics import compute_band_means, compute_band_statistics, is_blank
from satclf.raster import Units, mask_nodata
from satclf.spec import BandStatistics, ModelSpec
from satclf.utils import InputError, emit_notice

MIN_MAGNITUDE_RATIO = 1 / 50  # To the darkest class: values from 0 to 1 are 1/255 of 8-bit ones.
SENTINEL2_OFFSET = 1000  # Added to every value from 2022 on.
MIN_OFFSET_CHIPS = 10  # Fewer chips can look offset just by being bright.
UNITS_REMEDY = "State the units with scale= and offset= (--scale, --offset); offset=0 keeps the values as stored."


def resolve_units(spec: ModelSpec, sample: np.ndarray, units: Units | None, are_units_stated: bool) -> Units | None:
    """Return the conversion to the model's units, or None if there is none, having checked the converted values.

    Args:
        spec: The model's.
        sample: Stored values of shape (chip_count, height, width, bands). Blank chips are ignored.
        units: Those that the files or the user state.
        are_units_stated: Whether they come from the user.
    """
    sample = mask_nodata(sample, spec.input.nodata)
    sample = sample[~is_blank(sample)]
    candidates = _list_conversions(spec, units, are_units_stated)
    if not (training := spec.statistics) or not training.std.any() or not len(sample):
        # Without statistics, only units on both sides or a user's statement justify a conversion.
        is_certain = are_units_stated or (units and spec.input.units)
        return candidates[0] if is_certain and not candidates[0].is_identity else None
    stored = compute_band_statistics([sample], sample.shape[-1])[0]
    declared = units or spec.input.units
    if declared and len(candidates) > 1 and not are_units_stated and not (units and spec.input.units):
        # The other side cannot share the declared offset if some of its means would then be negative quantities.
        means = (
            compute_band_means(sample)
            if not units
            else spec.calibration.levels
            if spec.calibration
            else [training.minimum]
        )
        if (np.less(means, -0.9 * np.divide(declared.offset, declared.scale)) & np.greater_equal(means, 0)).any():
            candidates = [candidate for candidate in candidates if not candidate.is_identity]
    misfits = np.array([_compute_misfit(training, _convert_statistics(stored, each)) for each in candidates])
    conversion = candidates[misfits.argmin()]
    if (misfits < 1.5 * misfits.min()).sum() > 1:
        raise InputError(f"Either these values or the model's training values have unknown units. {UNITS_REMEDY}")
    is_offset_known = are_units_stated or not conversion.is_identity or bool(units and spec.input.units)
    _check_values(spec, training, _convert_statistics(stored, conversion), sample, is_offset_known)
    return None if conversion.is_identity else conversion


def _list_conversions(spec: ModelSpec, units: Units | None, are_units_stated: bool) -> list[Units]:
    """Return the plausible conversions. There is just one if both sides declare a scale."""
    identity = Units.create(1, 0, len(spec.bands))
    source, target = units or identity, spec.input.units or identity
    candidates = [source.get_conversion(target)]
    if identity.scale in (source.scale, target.scale):
        # A side with no scale may hold the other's quantity in its integer steps, such as reflectance × 10,000.
        offset = np.divide(source.offset, source.scale) - np.divide(target.offset, target.scale)
        candidates.append(Units.create(1, offset.round(6), len(offset)))
    if not are_units_stated and not (units and spec.input.units):
        candidates.append(identity)  # The side that declares nothing may be stored as the other is.
    return list(dict.fromkeys(candidates))


def _convert_statistics(statistics: BandStatistics, conversion: Units) -> BandStatistics:
    mean, *bounds = conversion.apply(np.array([statistics.mean, statistics.minimum, statistics.maximum])).astype(float)
    return BandStatistics(mean, statistics.std * np.abs(conversion.scale), *np.sort(bounds, axis=0))


def _compute_misfit(training: BandStatistics, new: BandStatistics) -> float:
    """Return how poorly new values fit: their shift and their excess range in deviations, and their scale ratio."""
    excess = (training.minimum - new.minimum).clip(0) + (new.maximum - training.maximum).clip(0)
    shift = np.nan_to_num((abs(new.mean - training.mean) + excess) / training.std.clip(1e-3 * training.std.max()))
    return float(np.median(shift) + 10 * max(abs(np.log10(_get_magnitude(new) / _get_magnitude(training))) - 1, 0))


def _check_values(
    spec: ModelSpec, training: BandStatistics, new: BandStatistics, sample: np.ndarray, is_offset_known: bool
) -> None:
    has_values = ~np.isnan(new.minimum)
    training, new = (BandStatistics(*np.array(each)[:, has_values]) for each in (training, new))
    shift = (new.mean - training.mean) / training.std.clip(min=1e-6)
    # In radar or infrared, water lies far below the other classes.
    class_means = np.array(spec.calibration.levels if spec.calibration else [training.mean])
    darkest = min(_get_magnitude(training), abs(class_means).mean(axis=1).min() if spec.calibration else np.inf)
    cause = _explain_low_values(training, new, darkest, sample.dtype) or _explain_high_values(training, new, shift)
    ranges = f"The model was trained on values {_format_range(training)}, but these are {_format_range(new)}."
    minimum_rise = (new.minimum - training.minimum) / SENTINEL2_OFFSET
    mean_rise = (new.mean - training.mean) / SENTINEL2_OFFSET
    has_offset = (
        training.minimum.min() < SENTINEL2_OFFSET and ((minimum_rise > 0.9) & (abs(mean_rise - 1) <= 0.7)).all()
    )
    training_floor = class_means.min() if spec.calibration else training.minimum.min()
    lowest_plausible = np.maximum(0.9 * SENTINEL2_OFFSET, training.minimum - SENTINEL2_OFFSET / 2)
    may_lack_offset = not is_offset_known and training_floor >= SENTINEL2_OFFSET and (mean_rise < 0).all()
    lacks_offset = (
        may_lack_offset and (compute_band_means(mask_nodata(sample, 0))[:, has_values] < lowest_plausible).any()
    )
    if not is_offset_known and (has_offset or (lacks_offset and not cause)):
        explanation = (
            f"They may {'carry' if has_offset else 'lack'} an offset, such as Sentinel-2's {SENTINEL2_OFFSET}."
        )
        if has_offset and not cause and shift.max() < 10 and len(sample) < MIN_OFFSET_CHIPS:
            emit_notice(f"{ranges} {explanation}")
            return
        cause = explanation
    if cause:
        raise InputError(f"{ranges} {cause} {UNITS_REMEDY}")


def _explain_low_values(training: BandStatistics, new: BandStatistics, darkest: float, dtype: np.dtype) -> str | None:
    is_dim = _get_magnitude(new) < MIN_MAGNITUDE_RATIO * darkest
    is_unit_range = new.maximum.max() <= 2 < training.maximum.max() and new.minimum.min() > -2
    if is_unit_range and (is_dim or (_get_magnitude(training) > 20 and darkest > 2)):
        return "They may be scaled from 0 to 1."
    is_8_bit = dtype.itemsize == 1 and new.maximum.max() <= 255
    return "They may be 8-bit." if is_dim or (is_8_bit and _get_magnitude(training) > 500) else None


def _explain_high_values(training: BandStatistics, new: BandStatistics, shift: np.ndarray) -> str | None:
    is_far_above = np.median(shift) > 5 and new.mean.mean() > 1.5 * training.maximum.mean()
    if not (new.mean.mean() > 255 if training.is_8_bit else is_far_above):  # Any 8-bit image suits an 8-bit model.
        return None
    return "They may be 16-bit." if training.maximum.max() > 2 else "The training chips were scaled from 0 to 1."


def _get_magnitude(statistics: BandStatistics) -> float:
    """Return the root mean square of the values."""
    return float(np.hypot(statistics.mean, statistics.std).mean())


def _format_range(statistics: BandStatistics) -> str:
    return f"around {statistics.mean.mean():.4g} ({statistics.minimum.min():.5g} to {statistics.maximum.max():.5g})"
