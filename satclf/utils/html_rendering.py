"""Rendering of self-contained HTML pages, Markdown and figures. User-supplied names are always escaped."""

import base64
import io
import re
from functools import cache
from typing import TYPE_CHECKING, Any

import jinja2
import numpy as np
from PIL import Image

from satclf.utils.class_summaries import MAX_CLASS_COUNT, list_top_confusions

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def render_template(template: str, **context: Any) -> str:
    return _get_environment().get_template(template).render(context)


def create_figure(width: float, height: float, column_count: int = 1) -> tuple[Figure, Any]:
    """Return a figure and its axes. Avoiding pyplot means that they need no display and change no global state."""
    from matplotlib.figure import Figure  # The import is slow, and most commands plot nothing.

    figure = Figure((width, height), layout="constrained")
    subplots = figure.subplots(1, column_count)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, subplots


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("satclf"),
        autoescape=jinja2.select_autoescape(),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(image=_encode_image, figure=_encode_figure, markdown=_escape_markdown)
    environment.filters.update(percent=_format_percent, number="{:,}".format)
    environment.filters["metric_name"] = lambda name: name.replace("_", " ").replace("f1", "F1")
    environment.globals.update(MAX_CLASS_COUNT=MAX_CLASS_COUNT, list_top_confusions=list_top_confusions)
    return environment


def _escape_markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~#!])", r"\\\1", " ".join(str(text).split()))


def _format_percent(fraction: float, digits: int = 1) -> str:
    return "–" if np.isnan(fraction) else f"{fraction:.{digits}%}"


def _encode_image(pixels: np.ndarray) -> str:
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=90, subsampling=0)
    return _format_data_uri("jpeg", buffer)


def _encode_figure(figure: Any) -> str:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    return _format_data_uri("svg+xml", buffer)


def _format_data_uri(mime_subtype: str, buffer: io.BytesIO) -> str:
    return f"data:image/{mime_subtype};base64,{base64.b64encode(buffer.getvalue()).decode()}"
