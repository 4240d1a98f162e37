"""The style that all figures share, and their encoding for the report."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

RED, BLUE, GREY, BLACK = "#b2182b", "#2166ac", "#9aa3ad", "#1c2128"
PAGE_WIDTH_INCHES = 9.6

RC_PARAMS = {
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "figure.constrained_layout.use": True,
    "figure.constrained_layout.wspace": 0.07,
    "svg.hashsalt": "lgmf",
    "text.parse_math": False,  # User-supplied names may contain dollar signs.
}


class Plot(NamedTuple):
    """A figure, and the data that it plots."""

    figure: Figure
    data: pd.DataFrame


@contextmanager
def use_figure_style() -> Iterator[None]:
    """Apply `RC_PARAMS` over Matplotlib's defaults, within the context."""
    with matplotlib.style.context(["default", RC_PARAMS]), warnings.catch_warnings():
        # The report's tables show any name for which the font lacks glyphs.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_panels(
    titles: list[str], width_inches: float, height_inches: float
) -> tuple[Figure, list[Axes]]:
    """Create a row of panels, each at most `width_inches` wide. Several panels are lettered."""
    figure = Figure((min(width_inches * len(titles), PAGE_WIDTH_INCHES), height_inches))
    panels = list(figure.subplots(1, len(titles), squeeze=False)[0])
    for letter, axes, title in zip("abcdefgh", panels, titles, strict=False):
        axes.set_title(f"({letter}) {title}" if len(panels) > 1 else title)
    return figure, panels


def render_svg(figure: Figure) -> bytes:
    """Render `figure` without a timestamp, so that the bytes are reproducible."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", dpi=150, metadata={"Date": None, "Creator": None})
    return buffer.getvalue()


def encode_data_uri(svg: bytes) -> str:
    """Encode `svg` for an <img> element, where it can neither run scripts nor load resources."""
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
