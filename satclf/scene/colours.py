"""The colour of each class: the user's, a conventional one for its name, or one from a palette."""

import colorsys
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
from PIL import ImageColor

from satclf.tasks import Task
from satclf.utils import InputError

type Colours = str | Mapping[str, str | Sequence[int]] | Mapping[int, str | Sequence[int]]

MIN_COLOUR_DISTANCE = 48  # Euclidean, in 8-bit RGB.
# Each row has word patterns, then colours in order of preference. The first row that matches a name applies.
CONVENTIONAL_COLOURS = (
    ("shadow", "#3c3c46 #69697d"),
    ("cloud", "#e6e6f0 #bebed2"),
    ("snow|ice|glacier", "#c8f0fa #a0c8e6"),
    ("burn|burnt|burned|fire", "#50281e #8c3c1e"),
    ("wetland|marsh|swamp|bog|peat|peatland|mangrove|flooded (?:veg|forest).*", "#46a5a0 #78cdbe #1e7873"),
    ("road|highway|street|motorway|freeway|rail|railway|runway|airport|parking|asphalt|pavement", "#555555 #919191"),
    ("industrial|industry|commercial|factory|mine|quarry", "#96789b #694b73"),
    (
        "urban|built|builtup|building|developed|residential|settlement|city|town|house|housing|roof|impervious"
        "|artificial|sealed",
        "#d7301f #f5826e #8c1414 #969696",
    ),
    ("orchard|vineyard|olive|permanent crop", "#dc963c #aa6e28"),
    (
        "crop|cropland|agri.*|farm|farmland|arable|cultivated|field|rice|paddy|wheat|maize|corn|barley|soy|soybean",
        "#f0d746 #dc963c #faf0a0 #b9a51e #ffb469",
    ),
    ("forest|tree|wood|woodland|woody|conifer.*|deciduous|evergreen|broadlea.*|plantation", "#1e6e32 #469b3c #0a411e"),
    ("shrub|shrubland|scrub|scrubland|bush|heath|heathland|chaparral|savannah?", "#96a046 #6e7832"),
    ("pasture|meadow|rangeland", "#bee182 #8cc35a"),
    ("grass|grassland|herbaceous|lawn|park|golf|moss|tundra", "#8cc35a #bee182 #5aa046"),
    ("sand|beach|dune|desert|sediment", "#f0dcaa #d2b478"),
    ("bare|barren|bareland|soil|rock|dirt|gravel|fallow|unvegetated|non vegetat.*", "#be9b6e #8c6946 #e1c8a0"),
    ("river|stream|canal", "#5aaae6 #1f64b4"),
    ("water|waterbody|sea|lake|ocean|pond|reservoir|lagoon|flood|flooded", "#1f64b4 #5aaae6 #0f3778 #a0d2f0"),
    ("vegetation|vegetated|green", "#4ba046 #8cc35a #1e6e32"),
    ("land|ground", "#d2be96 #aa8c64"),
    ("background|other|unknown|unclassified|none", "#c8c8c8 #969696"),
)
NEGATION_COLOURS = "#d2d2c8 #a0a096"  # For "non-forest" and "no water".


def create_palette(class_count: int) -> np.ndarray:
    """Return RGB colours of shape (class_count, 3). Steps of the golden angle keep any number of hues apart."""
    colours = [
        ((0.58 + 0.382 * index) % 1, (0.7, 0.45, 0.85)[index % 3], (0.8, 0.95, 0.55)[index % 3])
        for index in range(class_count)
    ]
    return np.array([colorsys.hsv_to_rgb(*colour) for colour in colours]).dot(255).astype("uint8")


def assign_colours(task: Task, colors: Colours | None = None) -> np.ndarray:
    """Return RGB colours of shape (class_count, 3). Those that `colors` does not set differ from all the others.

    >>> assign_colours(Task(("SeaLake", "forest")), "forest=darkgreen").tolist()
    [[31, 100, 180], [0, 100, 0]]
    """
    classes = task.classes
    assigned = {index: _parse_colour(name) for index, name in enumerate(classes) if re.fullmatch("#[0-9a-f]{6}", name)}
    for name, colour in parse_colours(colors or {}).items():
        assigned[classes.index(name) if name in classes else task.find_class(name)] = colour
    preferences = {index: _match_colours(name) for index, name in enumerate(classes) if index not in assigned}
    palette = create_palette(len(classes) + 32)
    # Every first choice is assigned before any second one, and names without a convention are last.
    for index, candidates in preferences.items():
        if len(candidates) and _measure_distances(candidates[:1], assigned)[0] > 0:
            assigned[index] = candidates[0]
    for index in sorted(set(preferences) - set(assigned), key=lambda index: (not len(preferences[index]), index)):
        candidates = _add_shades(preferences[index]) if len(preferences[index]) else palette[index : index + 32]
        distances = _measure_distances(candidates, assigned)
        if not distances.any():
            distances = _measure_distances(candidates := palette, assigned)
        assigned[index] = candidates[np.minimum(distances, MIN_COLOUR_DISTANCE).argmax()]
    return np.array([assigned[index] for index in range(len(classes))], "uint8")


def parse_colours(colors: Colours) -> dict[str, np.ndarray]:
    """Return RGB colours by class name, from a mapping or from text such as `water=#1f78b4,forest=darkgreen`."""
    if not isinstance(colors, str | Mapping) or (
        isinstance(colors, str) and not re.fullmatch(r"(?:[^=]+=[^=,]+(?:,|$))+\s*", colors)
    ):
        raise InputError(f"colors must pair classes with colours, as water=#1f78b4,forest=green; got {colors!r}.")
    pairs = re.findall(r"([^=]+)=([^=,]+),?", colors) if isinstance(colors, str) else colors.items()
    return {str(name).strip(): _parse_colour(colour) for name, colour in pairs}


def _parse_colour(colour: str | Sequence[int]) -> np.ndarray:
    try:
        rgb = np.array(ImageColor.getrgb(colour.strip())[:3] if isinstance(colour, str) else colour)
        if rgb.shape == (3,) and rgb.dtype.kind in "iu" and 0 <= rgb.min() <= rgb.max() <= 255:
            return rgb
    except ValueError:
        pass
    raise InputError(
        f"colors has the unknown colour {colour!r}. Use #rrggbb, a CSS name such as darkgreen, or three integers "
        "from 0 to 255."
    )


def _match_colours(name: str) -> np.ndarray:
    """Return the conventional colours for a class name, of shape (colour_count, 3)."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    matches = (colours for pattern, colours in CONVENTIONAL_COLOURS if re.search(rf"\b(?:{pattern})s?\b", words))
    colours = NEGATION_COLOURS if re.match(r"(?:no|non|not) (?!vegetat|irrigated)", words) else next(matches, "")
    return np.array([ImageColor.getrgb(colour) for colour in colours.split()], int).reshape(-1, 3)


def _add_shades(colours: np.ndarray) -> np.ndarray:
    """Append mixtures of `colours` with white and with black."""
    mixtures = itertools.product((0.25, 0.5), (255, 0))
    return np.concatenate([colours, *(colours + weight * (level - colours) for weight, level in mixtures)]).astype(int)


def _measure_distances(candidates: np.ndarray, assigned: Mapping[int, np.ndarray]) -> np.ndarray:
    """Return the distance from each candidate to the nearest assigned colour."""
    differences = candidates[:, None] - np.array(list(assigned.values()), float).reshape(-1, 3)
    return np.asarray(np.linalg.norm(differences, axis=2).min(axis=1, initial=np.inf))
