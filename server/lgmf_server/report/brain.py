"""Figures of connectivity: matrices and, where regions have positions, glass brains."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
lazy from nilearn.plotting import plot_glass_brain

from lgmf_core.features.connectivity import convert_edges_to_matrices, get_edge_indices
from lgmf_core.regions.naming import Regions
from lgmf_core.stats.histograms import FloatArray
from lgmf_server.analyses.interpretation.findings import RankedConnection
from lgmf_server.report.drawing import BLACK, BLUE, PAGE_WIDTH_INCHES, RED, Plot, create_panels

MATRIX_LABELS = {
    "adjusted": ("Adjusted difference", "Cohen's d"),
    "measured": ("Measured connectivity", "Difference (standard deviations)"),
    "learned": ("Learned connectivity", "Difference in adjacency"),
    "weights": ("Weights of the component model", "Weight (log odds)"),
}
# For each of nilearn's views, the two coordinates that it shows.
PROJECTION_AXES = {"x": [1, 2], "y": [0, 2], "z": [0, 1]}
# A matrix is embedded at one pixel per cell up to this size. The page cannot show a finer one.
MAX_PIXELS = 450


class Heatmap(NamedTuple):
    """One value for each edge of an atlas. `kind` is a key of `MATRIX_LABELS`."""

    kind: str
    edges: FloatArray
    highlighted_connections: list[RankedConnection]


def plot_connectivity_matrices(
    atlas: str, region_count: int, heatmaps: list[Heatmap]
) -> Plot | None:
    """Plot each heatmap that has a finite value, and circle its highlighted connections."""
    if not (heatmaps := [heatmap for heatmap in heatmaps if np.isfinite(heatmap.edges).any()]):
        return None
    figure, panels = create_panels(
        [MATRIX_LABELS[heatmap.kind][0] for heatmap in heatmaps], 4.8, 3.9
    )
    for axes, (kind, edges, highlighted_connections) in zip(panels, heatmaps, strict=True):
        colour_limit = float(np.nanmax(np.abs(edges))) or 1.0
        image = axes.imshow(
            convert_edges_to_matrices(
                torch.tensor(edges, dtype=torch.float32), region_count
            ).numpy(),
            cmap="RdBu_r",
            vmin=-colour_limit,
            vmax=colour_limit,
            interpolation="none" if region_count <= MAX_PIXELS else "nearest",
            extent=(0.5, region_count + 0.5, region_count + 0.5, 0.5),
        )
        for connection in highlighted_connections:
            if connection.atlas == atlas:
                x, y = np.add(connection.columns, 1)
                axes.scatter(x, y, s=45, facecolor="none", edgecolor=BLACK, linewidth=0.7)
        axes.set(xlabel=f"Region of {atlas}", ylabel=f"Region of {atlas}")
        axes.spines[:].set_visible(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10]))
        figure.colorbar(image, ax=axes, label=MATRIX_LABELS[kind][1], shrink=0.85)
    first, second = get_edge_indices(region_count).numpy() + 1
    value_columns = {heatmap.kind: heatmap.edges for heatmap in heatmaps}
    return Plot(figure, pd.DataFrame({"first": first, "second": second} | value_columns))


def plot_connections(
    connections: list[RankedConnection], atlas_regions: dict[str, Regions]
) -> Plot | None:
    """Plot on a glass brain the connections whose regions have positions, numbered by rank."""
    drawable = {}
    for number, connection in enumerate(connections, 1):
        positions = [
            atlas_regions[connection.atlas][column].position for column in connection.columns
        ]
        if all(positions):
            drawable[number] = connection, np.array(positions)
    if not drawable:
        return None

    figure = Figure((PAGE_WIDTH_INCHES, 3.5))
    figure.set_layout_engine("none")  # nilearn positions its own axes.
    display = plot_glass_brain(None, figure=figure, axes=(0, 0.02, 1, 0.96), alpha=0.3)
    max_importance = max(connection.importance for connection, _ in drawable.values())
    for view, coordinates in PROJECTION_AXES.items():
        axes = display.axes[view].ax
        occupied_points = np.concatenate(
            [endpoints[:, coordinates] for _, endpoints in drawable.values()]
        )
        for number, (connection, endpoints) in drawable.items():
            colour, points = (
                RED if connection.stronger_in_patients else BLUE,
                endpoints[:, coordinates],
            )
            line_style = (0, (2.5, 1.5)) if connection.is_stable is False else "-"
            line_width = 0.6 + 2.2 * connection.importance / max_importance
            axes.plot(
                *points.T, color=colour, linewidth=line_width, linestyle=line_style, zorder=1000
            )
            axes.scatter(*points.T, s=16, color=BLACK, zorder=1001)
            label_position = _choose_label_position(points, occupied_points)
            occupied_points = np.vstack([occupied_points, label_position])
            label_box = {"boxstyle": "circle,pad=0.2", "fc": "white", "ec": colour, "lw": 0.7}
            axes.text(
                *label_position,
                number,
                size=6.5,
                ha="center",
                va="center",
                bbox=label_box,
                zorder=1002,
            )
    rows = [
        (
            number,
            *connection.regions,
            connection.importance,
            connection.stronger_in_patients,
            connection.is_stable,
            *endpoints.ravel(),
        )
        for number, (connection, endpoints) in drawable.items()
    ]
    columns = ["number", "first", "second", "size", "stronger_in_patients", "stable"]
    return Plot(figure, pd.DataFrame(rows, columns=[*columns, "x1", "y1", "z1", "x2", "y2", "z2"]))


def _choose_label_position(endpoints: np.ndarray, occupied_points: np.ndarray) -> np.ndarray:
    """Return the point on the line that is farthest from its nearest occupied point."""
    candidates = np.linspace(endpoints[0], endpoints[1], 15)[2:-2]
    distances = np.linalg.norm(candidates[:, None] - occupied_points, axis=2).min(1)
    return np.asarray(candidates[distances.argmax()])
