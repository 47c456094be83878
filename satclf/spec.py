"""`ModelSpec`: all that a model knows beside its weights, as one immutable value that needs no Keras."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from satclf.raster import GREY, RGB, BandLayout, ReadOptions, Size, Units, has_band_names
from satclf.raster.bands import find_band_indices, normalise_band_name
from satclf.tasks import Task
from satclf.utils import InputError, check_format, emit_notice, format_count, format_list

FORMAT_VERSION = 2  # Format 1 lacks the units, the sensor, tags, the digest and per-class calibration.
RESOLUTION_TOLERANCE = 0.05
PIXEL_CROP_SIZE = (35, 35)  # All that the `pixel` model can see.
MAX_ENLARGEMENT = 12  # Past it, a chip would be a blur of a few source pixels.


@dataclass(frozen=True)
class ChipSpec:
    """The form of a set of chips, or of a model's input, and how it is derived from files.

    Attributes:
        size: The height and width in pixels.
        bands: The band names.
        nodata: A value that means "missing", as NaN always does.
        file_bands: The names of all the bands of the source files.
        band_indices: The index in `file_bands` of each of `bands`.
        margin: The context around a box, if the user chose it.
        resolution: Metres per pixel.
        aspect: A pixel's ground height divided by its ground width.
        units: The scale and offset of the values, if the files or the user stated them.
        sensor: The sensor that numbers the bands, if it is known.
        is_size_fixed: False if the model takes any size. `size` is then its training chips', or (0, 0).
        is_per_pixel: The model classifies the pixel at `size // 2`, and takes a larger image for a row per such pixel.
        crop_lengths: For boxes, each class with the range of its crops' longer edges, in pixels of the source files.
    """

    size: Size
    bands: tuple[str, ...]
    nodata: float | None = None
    file_bands: tuple[str, ...] = ()
    band_indices: tuple[int, ...] = ()
    margin: float | None = None
    resolution: float | None = None
    aspect: float = 1.0
    units: Units | None = None
    sensor: str | None = None
    is_size_fixed: bool = True
    is_per_pixel: bool = False
    crop_lengths: tuple[tuple[str, float, float], ...] = ()

    def to_json(self) -> str:
        """Return the stored `reading` entry, which has all but the fields that are stored elsewhere."""
        fields = {name: value for name, value in vars(self).items() if name not in ("bands", "nodata", "is_size_fixed")}
        return json.dumps({"positions": fields.pop("band_indices"), **fields}, ensure_ascii=False)

    @classmethod
    def from_json(
        cls, input_size: Sequence[Any], bands: Sequence[str], nodata: float | None, text: str | None
    ) -> ChipSpec:
        fields = json.loads(text or "{}")
        file_bands, band_indices, units = (
            tuple(fields.pop(key, None) or ()) for key in ("file_bands", "positions", "units")
        )
        fields["units"] = Units(*map(tuple, units)) if units else None
        fields["crop_lengths"] = tuple(map(tuple, fields.get("crop_lengths", ())))
        stored_size, fields["is_size_fixed"] = fields.pop("size", (0, 0)), all(input_size)
        height, width = input_size if all(input_size) else stored_size
        return cls((height, width), tuple(bands), nodata, file_bands, band_indices, **fields)

    def find_bands(
        self, layout: BandLayout, options: ReadOptions, source: object, owner: str = "this model takes"
    ) -> list[int]:
        """Return the index in a file of each of `bands`.

        A file like the source files gets their selection. Any other matches by name or wavelength where both have
        names, and otherwise by position, as do bands that the user selected.
        """
        has_other_sensor = bool(layout.sensor and self.sensor) and layout.sensor != self.sensor
        is_renumbered = has_other_sensor and has_band_names(layout.names)
        if options.bands is None and not options.band_names and layout.names == self.file_bands and not is_renumbered:
            return list(self.band_indices)
        indices, names = layout.select(options.bands, options.band_names, source)
        if tuple(names) == GREY and self.bands == RGB:
            return indices * 3
        are_both_named = has_band_names(names) and has_band_names(self.bands)
        matches = find_band_indices(names, layout.sensor, self.bands, self.sensor) if are_both_named else [-1]
        # Landsat 4 to 7 number their bands differently from every later sensor, which an unstated one may be.
        is_numbered = any(normalise_band_name(band)[1:2].isdigit() for band in self.bands)
        is_ambiguous = layout.sensor == "landsat-tm" and is_numbered and not self.sensor
        if min(matches) >= 0 and not (is_ambiguous and tuple(names) != self.bands):
            return [indices[match] for match in matches]
        if len(names) == len(self.bands) and (options.bands is not None or not are_both_named):
            if options.bands is None and has_band_names(names) and tuple(names) != RGB:
                emit_notice(f"The model's bands have no names, so they match by position: {format_list(names, 16)}.")
            return indices
        listed_names = f" ({format_list(names, 16)})" if has_band_names(names) else ""
        raise InputError(
            f"{source} has {format_count(len(names), 'band')}{listed_names}, but {owner} {len(self.bands)} "
            f"({format_list(self.bands, 16)}{f' of {self.sensor}' if self.sensor else ''}). "
            "Choose them with bands= (--bands), or name the sensor with sensor= (--sensor)."
        )

    def compute_zoom(self, pixel_size: np.ndarray | None, source: str) -> np.ndarray:
        """Return the row and column factors that resample pixels of `pixel_size` metres to this resolution."""
        if pixel_size is None or not self.resolution:
            return np.ones(2)
        factors = np.asarray(pixel_size / self.resolution / np.sqrt([self.aspect, 1 / self.aspect]))
        if np.allclose(factors, 1, atol=RESOLUTION_TOLERANCE):
            return np.ones(2)
        comparison = f"The {source} has {pixel_size.mean():.3g} m a pixel, and the model takes {self.resolution:g}"
        if factors.min() > MAX_ENLARGEMENT:
            raise InputError(f"{comparison}: more than {MAX_ENLARGEMENT} times as fine. Use a finer {source}.")
        emit_notice(f"{comparison}, so the {source} is resampled.")
        return factors


@dataclass(frozen=True)
class Calibration:
    """What `satclf.eval.calibrate` measured. The field names are stored in models.

    Attributes:
        temperature: The divisor of the logits.
        precision: The target precision of the predictions that need no review.
        threshold: The review threshold of all the classes together. It applies where there are no `class_thresholds`.
        certified: Whether the validation chips that need no review show that precision beyond chance.
        chips: The validation chip count.
        levels: The mean training value, of shape (class_count, band_count).
        spread: Per band, the within-class standard deviation of a chip's mean.
        roughest: A chip whose adjacent pixels differ by more is out of distribution.
        class_thresholds: Per class, the confidence below which a prediction of it is marked for review.
        likelihood_scale, likelihood_offsets: `scale * log(probabilities) + offsets` is each class's log likelihood,
            with no prior. Areas are estimated from it.
    """

    temperature: float
    precision: float
    threshold: float
    certified: bool
    chips: int
    levels: list[list[float]]
    spread: list[float]
    roughest: float
    class_thresholds: list[float] | None = None
    likelihood_scale: float = 1.0
    likelihood_offsets: list[float] | None = None

    def is_confident(self, task: Task, probabilities: np.ndarray, decisions: np.ndarray | None = None) -> np.ndarray:
        """Return whether each chip's confidence reaches its class's threshold. `decisions` saves computing them."""
        decisions = task.decide(probabilities) if decisions is None else decisions
        thresholds = np.take(self.class_thresholds, decisions) if self.class_thresholds else self.threshold
        return np.asarray(task.get_label_probabilities(decisions, probabilities) >= thresholds)


class BandStatistics(NamedTuple):
    """Arrays of shape (band_count,), in their stored order. The extremes are NaN for a band with no valid value."""

    mean: np.ndarray
    std: np.ndarray
    minimum: np.ndarray
    maximum: np.ndarray

    @property
    def is_8_bit(self) -> bool:
        """Whether the values have the range of an 8-bit image, whatever their dtype."""
        return bool(np.fmin.reduce(self.minimum) >= 0 and 20 < np.fmax.reduce(self.maximum) <= 255)


@dataclass(frozen=True)
class ModelSpec:
    """A model's `input` and `task`, its training `BandStatistics` (0 until measured), and its `calibration`.

    `digest` has the fingerprints of the chips that it was trained or validated on.
    """

    input: ChipSpec
    task: Task
    statistic_rows: tuple[tuple[float, ...], ...]
    calibration: Calibration | None = None
    digest: str = field(default="", repr=False)

    @property
    def shape(self) -> tuple[int, int, int]:
        return (*self.input.size, len(self.bands))

    @property
    def bands(self) -> tuple[str, ...]:
        return self.input.bands

    @property
    def classes(self) -> tuple[str, ...]:
        return self.task.classes

    @property
    def statistics(self) -> BandStatistics | None:
        return BandStatistics(*np.array(self.statistic_rows)) if np.any(self.statistic_rows) else None

    def to_metadata(self) -> dict[str, str]:
        """Return the JSON entries of an export."""
        entries: dict[str, Any] = {
            "shape": self.shape if self.input.is_size_fixed else (None, None, len(self.bands)),
            "classes": self.classes,
            "bands": self.bands,
            "nodata": self.input.nodata,
        }
        entries |= {
            "seen": self.statistic_rows,
            "calibration": self.calibration and asdict(self.calibration),
            "tag_thresholds": self.task.thresholds,
            "digest": self.digest,
            "format_version": FORMAT_VERSION,
        }
        return {name: json.dumps(value, ensure_ascii=False) for name, value in entries.items()} | {
            "reading": self.input.to_json()
        }

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> ModelSpec:
        check_format("This model", int(metadata["format_version"]), FORMAT_VERSION)
        shape, classes, bands, nodata, statistics, calibration = (
            json.loads(metadata[key]) for key in ("shape", "classes", "bands", "nodata", "seen", "calibration")
        )
        chip_spec = ChipSpec.from_json(shape[:2], bands, nodata, metadata["reading"])
        calibration, digest = calibration and Calibration(**calibration), json.loads(metadata.get("digest", '""'))
        task = Task.restore(classes, json.loads(metadata.get("tag_thresholds", "null")))
        return cls(chip_spec, task, tuple(map(tuple, statistics)), calibration, digest)
