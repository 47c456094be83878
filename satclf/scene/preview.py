"""A PNG of the imagery beside its map, with a legend and a scale bar."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import rasterio

from satclf.raster import Size, Window
from satclf.scene.imagery import ImagerySample
from satclf.scene.legend import Legend
from satclf.scene.rasters import to_gdal_window
from satclf.scene.reader import Scene

PANEL_INCHES, DPI = 7, 120
MAX_TAG_COUNT, MAX_LEGEND_CLASSES, MAX_LABEL_LENGTH = 24, 40, 40
ABSENT_TAG_COLOUR, MAX_TAG_BRIGHTNESS = (232, 232, 232), 170


def write_preview(
    map_path: Path,
    path: Path,
    scene: Scene,
    cell_size: Size,
    imagery: ImagerySample,
    legend: Legend,
    areas: pd.DataFrame,
) -> None:
    """Draw the extent of `imagery`. A map of tags has a panel for each of the most frequent ones."""
    from matplotlib.figure import Figure  # The import is slow.

    shares = areas["share"].reset_index(drop=True)[areas["cells"].to_numpy() > 0]
    shares = shares.nlargest(MAX_TAG_COUNT if legend.task.is_multilabel else MAX_LEGEND_CLASSES).sort_index()
    labels = {index: f"{_shorten_name(legend.task.classes[index])} ({share:.1%})" for index, share in shares.items()}
    panels = [(index + 1, label) for index, label in labels.items()] if legend.task.is_multilabel else [(1, "Map")]
    extent, pixel_metres = imagery.extent, _measure_pixel(scene)
    pixel_aspect = 1 if pixel_metres is None else pixel_metres[0] / pixel_metres[1]
    aspect = float(np.clip(extent.height * pixel_aspect / extent.width, 0.15, 4))
    column_count = int(np.clip(round(math.sqrt((len(panels) + 1) * aspect * 2)), 1, len(panels) + 1))
    row_count = math.ceil((len(panels) + 1) / column_count)
    panel_width = min(2 * PANEL_INCHES / column_count, 1.3 * PANEL_INCHES / (row_count * aspect))
    figure = Figure((column_count * panel_width + 0.3, row_count * (panel_width * aspect + 0.4) + 0.6), DPI)
    figure.set_layout_engine("compressed")

    def add_panel(image: np.ndarray, window: Window, title: str, interpolation: str) -> Any:
        axes = figure.add_subplot(row_count, column_count, len(figure.axes) + 1)
        bounds = (window.left, window.left + window.width, window.top + window.height, window.top)
        axes.imshow(image, extent=bounds, aspect=pixel_aspect, interpolation=interpolation)
        axes.set(xlim=(extent.left, extent.left + extent.width), ylim=(extent.top + extent.height, extent.top))
        axes.set(xticks=[], yticks=[])
        axes.spines[:].set_color("0.7")
        axes.set_title(title, parse_math=False)
        return axes

    first_axes = add_panel(imagery.render_image(), extent, "Imagery", "auto")
    first_cell, stop_cell = np.floor_divide(extent[:2], cell_size), -(-np.add(extent[:2], extent[2:]) // cell_size)
    cells = Window(*first_cell.tolist(), *(stop_cell - first_cell).tolist())
    scale = min(1, panel_width * DPI * max(aspect, 1) / max(cells[2:]))
    shape = tuple(max(1, round(length * scale)) for length in cells[2:])
    with rasterio.open(map_path, driver="GTiff") as dataset:
        for band, title in panels:
            colours = _add_absent_colour(legend.colours[band - 1]) if legend.task.is_multilabel else legend.colours
            palette = np.pad(np.pad(colours, [(0, 0), (0, 1)], constant_values=255), [(0, 1), (0, 0)]).astype("uint8")
            indices = legend.find_indices(dataset.read(band, window=to_gdal_window(cells), out_shape=shape))
            add_panel(palette[indices], Window(*np.multiply(cells, cell_size * 2)), title, "nearest")
    _draw_scale_bar(first_axes, extent.width, None if pixel_metres is None else pixel_metres[1])
    if labels and not legend.task.is_multilabel:
        _draw_legend(figure, legend.colours[list(labels)], list(labels.values()))
    figure.savefig(path, bbox_inches="tight", pil_kwargs={"compress_level": 3})


def choose_scale_bar(width: float, pixel_metres: float | None) -> tuple[float, str]:
    """Return the length in pixels and the label of a bar of at most a quarter of `width` pixels.

    >>> choose_scale_bar(1000, 10), choose_scale_bar(1000, None)
    ((200.0, '2 km'), (200.0, '200 pixels'))
    """
    max_length = width * (pixel_metres or 1) / 4
    magnitude = 10 ** math.floor(math.log10(max_length))
    length = magnitude * max(factor for factor in (1, 2, 5) if factor == 1 or factor * magnitude <= max_length)
    label = (
        f"{length:,g} pixels" if not pixel_metres else f"{length / 1000:,g} km" if length >= 1000 else f"{length:g} m"
    )
    return length / (pixel_metres or 1), label


def _add_absent_colour(colour: np.ndarray) -> np.ndarray:
    """Return the colours of a tag's 0 and 1. A light colour is darkened, so that the two contrast."""
    return np.array([ABSENT_TAG_COLOUR, colour * (MAX_TAG_BRIGHTNESS / max(colour.mean(), MAX_TAG_BRIGHTNESS))])


def _shorten_name(name: str) -> str:
    return name if len(name) <= MAX_LABEL_LENGTH else f"{name[: MAX_LABEL_LENGTH - 1]}…"


def _measure_pixel(scene: Scene) -> np.ndarray | None:
    """Return the ground height and width in metres of the central pixel, at the model's resolution."""
    pixel_size = scene.finest.pixel_size
    return None if pixel_size is None else pixel_size * scene.finest.size / scene.size


def _draw_scale_bar(axes: Any, width: int, pixel_metres: float | None) -> None:
    length, label = choose_scale_bar(width, pixel_metres)
    # Below the axes, it covers no imagery. x is a fraction of their width, and the offset is in points.
    position = axes.transAxes + _create_offset(axes, -10)
    axes.plot([0, length / width], [0, 0], "k", linewidth=4, solid_capstyle="butt", transform=position, clip_on=False)
    axes.annotate(label, (length / width, 0), (6, -10), "axes fraction", "offset points", va="center_baseline")


def _create_offset(axes: Any, points: float) -> Any:
    from matplotlib.transforms import ScaledTranslation

    return ScaledTranslation(0, points / 72, axes.figure.dpi_scale_trans)


def _draw_legend(figure: Any, colours: np.ndarray, labels: list[str]) -> None:
    from matplotlib.patches import Patch

    patches = [Patch(facecolor=colour / 255, edgecolor="0.4", linewidth=0.5) for colour in colours]
    # The leading space keeps a name that starts with an underscore, which Matplotlib would hide.
    options = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False, "ncols": (len(labels) - 1) // 20 + 1}
    for text in figure.legend(patches, [f" {label}" for label in labels], **options).get_texts():
        text.set_parse_math(False)
