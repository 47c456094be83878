"""Band identity: names, sensors and wavelengths, and how requested bands are found in a file."""

import os
import re
from collections.abc import Sequence
from numbers import Integral
from typing import NamedTuple

from satclf.utils import InputError, format_count, format_list

type Bands = Sequence[str | int]

RGB, GREY = ("red", "green", "blue"), ("grey",)
# Centre wavelengths in nanometres. Panchromatic bands have no counterpart, and are omitted.
COMMON_WAVELENGTHS = {"coastal": 443, "blue": 485, "green": 560, "red": 660, "nir": 840, "swir1": 1630, "swir2": 2200}
SENSOR_WAVELENGTHS = {
    "sentinel-2": {
        "b1": 443, "b2": 492, "b3": 560, "b4": 665, "b5": 704, "b6": 740, "b7": 783, "b8": 833, "b8a": 865,
        "b9": 945, "b10": 1374, "b11": 1614, "b12": 2202,
    },
    "landsat-oli": {
        "b1": 443, "b2": 482, "b3": 561, "b4": 655, "b5": 865, "b6": 1609, "b7": 2201, "b9": 1373, "b10": 10895,
        "b11": 12005,
    },
    "landsat-tm": {"b1": 485, "b2": 560, "b3": 660, "b4": 835, "b5": 1650, "b6": 11400, "b7": 2220},
}  # fmt: skip
WAVELENGTH_TOLERANCE = 0.05
BAND_NAME_PATTERN = r"B6_VCID_[12]|B\d{1,2}A?|red|green|blue|nir|swir[12]|VV|VH|HH|HV"
# For each sensor, the pattern of its `sensor=` values and the pattern of its product names.
SENSOR_PATTERNS = {
    "sentinel-2": (r"(sentinel|s)2[a-d]?|msi", r"S2[A-D]_MSIL|T\d\d[A-Z]{3}_\d{8}T\d{6}"),
    "landsat-oli": (r"(landsat|l[co]?)0?[89]|(landsat)?oli2?", r"L[CO](0[89]_|[89]\d{13})"),
    "landsat-tm": (r"(landsat|l[te]?)0?[457]|(landsat)?e?tm", r"L[TE](0[457]_|[457]\d{13})"),
}


class BandLayout(NamedTuple):
    """A file's band names, its sensor if known, and whether its last band is transparency."""

    names: tuple[str, ...]
    sensor: str | None = None
    has_alpha: bool = False

    @property
    def band_count(self) -> int:
        """The number of bands other than alpha."""
        return len(self.names) - self.has_alpha

    def select(self, bands: Bands | None, names: Sequence[str] | None, source: object) -> tuple[list[int], list[str]]:
        """Return the indices and names of `bands`, by default all but alpha. `names` replace the file's own."""
        default_count = self.band_count
        if names and len(names) not in (default_count, len(self.names)):
            raise InputError(f"{source} has {format_count(default_count, 'band')}, but {len(names)} are named.")
        if names:
            default_count = len(names)
        elif self.has_alpha and not has_band_names(self.names):
            names = {1: GREY, 3: RGB}.get(default_count)
        all_names = [*(names or self.names), "alpha"][: len(self.names)]
        if bands is None:
            return list(range(default_count)), all_names[:default_count]
        if isinstance(bands, str) or not len(bands):
            raise InputError(f"bands must be a list of names or indices, but is {bands!r}.")
        indices = find_band_indices(all_names, self.sensor, bands, self.sensor)
        if missing_bands := [band for band, index in zip(bands, indices, strict=True) if index < 0]:
            raise InputError(
                f"{source} has no band {format_list(missing_bands)}. Its bands are {format_list(all_names, 16)}, "
                f"or 0 to {len(all_names) - 1} by index."
            )
        return indices, [all_names[index] for index in indices]


def get_default_band_names(band_count: int) -> tuple[str, ...]:
    return tuple(f"band_{index}" for index in range(band_count))


def has_band_names(bands: Sequence[str] | None) -> bool:
    return bands is not None and not all(
        re.fullmatch(r"(band|layer)[ _]?\d+|grey", band, re.IGNORECASE) for band in bands
    )


def normalise_band_name(band: str) -> str:
    """Return one spelling of a band name.

    >>> normalise_band_name("B04"), normalise_band_name("SR_B4"), normalise_band_name("R")
    ('b4', 'b4', 'red')
    """
    name = re.sub(r"^(?:s[rt]_)?b0*(?=\d)", "b", band.strip().casefold())
    return {"r": "red", "g": "green", "b": "blue"}.get(name, name)


def parse_band_name(path: str, extra_names: Sequence[str] = ()) -> str | None:
    """Return the last band name in a file's name, or None. `extra_names` are recognised too.

    >>> parse_band_name("R10m/T33TWK_20240101T100000_B04_10m.jp2"), parse_band_name("x_dem.tif", ["dem"])
    ('B04', 'dem')
    """
    alternatives = "|".join([*map(re.escape, sorted(extra_names, key=len, reverse=True)), BAND_NAME_PATTERN])
    matches = re.findall(rf"(?:^|[_\-. ])({alternatives})(?=[_\-. ])", os.path.basename(path), re.IGNORECASE)
    return matches[-1] if matches else None


def parse_sensor(name: str) -> str:
    """Return the key in `SENSOR_WAVELENGTHS` of a `sensor=` value."""
    for sensor, (pattern, _) in SENSOR_PATTERNS.items():
        if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.casefold())):
            return sensor
    raise InputError(f"sensor must be sentinel-2, or landsat-4, -5, -7, -8 or -9, but is {name!r}.")


def detect_sensor(path: str) -> str | None:
    """Return the sensor of the last product name in `path`, if there is one."""
    patterns = SENSOR_PATTERNS.items()
    matches = [(match.end(), sensor) for sensor, (_, pattern) in patterns for match in re.finditer(pattern, path)]
    return max(matches)[1] if matches else None


def find_band_indices(names: Sequence[str], sensor: str | None, bands: Bands, band_sensor: str | None) -> list[int]:
    """Return the index in `names` of each of `bands`, or -1: by index, by name, or else by wavelength.

    >>> find_band_indices(["B1", "B2", "B3"], "landsat-tm", ["B3", "blue", 2, "B5"], "landsat-oli")
    [1, 0, 2, -1]
    """
    keys = [normalise_band_name(name) for name in names]
    requested_keys = [int(band) if isinstance(band, Integral) else normalise_band_name(str(band)) for band in bands]
    available = _get_wavelengths(keys, sensor)
    requested = _get_wavelengths([key for key in requested_keys if isinstance(key, str)], band_sensor)
    are_numbers_comparable = sensor == band_sensor or not (sensor and band_sensor)

    def find_index(key: str | int) -> int:
        if isinstance(key, int):
            return key if 0 <= key < len(keys) else -1
        if key in keys and (are_numbers_comparable or not re.match(r"b\d", key)):
            return keys.index(key)
        if key not in requested:
            return -1
        # Within one sensor, another numbered band is no substitute: B8 is not B8A.
        candidates = [name for name in available if sensor != band_sensor or not (name[1] + key[1]).isdigit()]
        errors = {name: abs(available[name] / requested[key] - 1) for name in candidates}
        nearest = min(errors, key=errors.__getitem__, default=None)
        return keys.index(nearest) if nearest and errors[nearest] <= WAVELENGTH_TOLERANCE else -1

    return list(map(find_index, requested_keys))


def find_rgb_indices(bands: Sequence[str] | None, band_count: int, sensor: str | None = None) -> list[int] | None:
    """Return the indices of red, green and blue. Three bands that do not name them are taken in order."""
    indices = find_band_indices(bands or (), sensor, RGB, None)
    return indices if min(indices) >= 0 else [0, 1, 2] if band_count == 3 else None


def _get_wavelengths(keys: Sequence[str], sensor: str | None) -> dict[str, float]:
    """Return the wavelength of each band that has a known one."""
    wavelengths = COMMON_WAVELENGTHS | SENSOR_WAVELENGTHS.get(sensor or "", {})
    numbers = {key for key in keys if re.match(r"b\d", key)}
    # B4, B3 and B2 are red, green and blue in Sentinel-2 and Landsat 8. Stacks that only those have need no sensor.
    is_full_stack = len(numbers) >= 10 and "b11" in numbers and "b13" not in numbers
    is_subset = "b1" not in numbers and ("b8" in numbers or numbers == {"b2", "b3", "b4"})
    if not sensor and (is_full_stack or is_subset or "b8a" in numbers):
        wavelengths |= {"b2": 485, "b3": 560, "b4": 660}
    elif not sensor and keys == ["b1", "b2", "b3"]:  # Earth Engine's names for an RGB upload.
        wavelengths |= {"b1": 660, "b2": 560, "b3": 485}
    return {key: wavelengths[key] for key in keys if key in wavelengths}
