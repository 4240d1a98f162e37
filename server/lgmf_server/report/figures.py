"""Render all figures of a study. A figure that fails is recorded, and the others still render."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import pandas as pd

from lgmf_core.regions.naming import Regions, resolve_regions
from lgmf_server.outcome import Outcome
from lgmf_server.report import brain, charts, differences
from lgmf_server.report.drawing import Plot, render_svg, use_figure_style

type PlotFactory = Callable[[], Plot | None]


class RenderedFigure(NamedTuple):
    """A figure as SVG, and the data that it plots."""

    svg: bytes
    data: pd.DataFrame


def render_figures(outcome: Outcome) -> dict[str, RenderedFigure]:
    """Render each figure that has data, by name. Errors are recorded in `outcome.failures`."""
    atlas_regions = resolve_regions(outcome.plan.layout.atlases, outcome.plan.study.regions)
    figures = {}
    with use_figure_style():
        for name, create_plot in [
            *_iter_effect_plots(outcome, atlas_regions),
            *_iter_model_plots(outcome, atlas_regions),
        ]:
            step = partial(_render_figure, create_plot)
            if figure := outcome.failures.run_step(f"the figure “{name}”", step):
                figures[name] = figure
    return figures


def _render_figure(create_plot: PlotFactory) -> RenderedFigure | None:
    plot = create_plot()
    return RenderedFigure(render_svg(plot.figure), plot.data) if plot else None


def _iter_effect_plots(
    outcome: Outcome, atlas_regions: dict[str, Regions]
) -> Iterator[tuple[str, PlotFactory]]:
    tables, interpretation = outcome.tables, outcome.interpretation
    effects = tables.get("effects")
    yield "forest", partial(differences.plot_forest, tables.get("effects_by_site"), effects)
    for atlas, regions in atlas_regions.items():
        if "networks" in tables:
            yield (
                f"networks {atlas}",
                partial(differences.plot_network_matrix, tables["networks"], atlas),
            )
        if effects is not None:
            edges = effects["d"][(effects["source"] == atlas) & effects["first"].notna()]
            heatmap = brain.Heatmap(
                "adjusted", edges.to_numpy(), interpretation.connections if interpretation else []
            )
            yield (
                f"effects {atlas}",
                partial(brain.plot_connectivity_matrices, atlas, len(regions), [heatmap]),
            )


def _iter_model_plots(
    outcome: Outcome, atlas_regions: dict[str, Regions]
) -> Iterator[tuple[str, PlotFactory]]:
    task, evaluation = outcome.plan.study.task, outcome.evaluation
    if outcome.histories:
        yield "learning", partial(charts.plot_learning_curves, outcome.histories)
    if evaluation:
        digits = 2 if outcome.plan.study.private else 3
        yield "performance", partial(charts.plot_performance, evaluation.overall, task, digits)
        yield "permutations", partial(charts.plot_permutations, outcome.tables.get("permutations"))
    if (interpretation := outcome.interpretation) is None:
        return
    connections = interpretation.connections
    learned_connections = interpretation.learned_connections
    yield "site effects", partial(charts.plot_site_effects, interpretation.site_effects)
    yield "severity", partial(charts.plot_score_by_severity, interpretation.severity, task)
    yield "connections", partial(brain.plot_connections, connections, atlas_regions)
    yield "learned connections", partial(brain.plot_connections, learned_connections, atlas_regions)
    for atlas, regions in atlas_regions.items():
        heatmaps = [
            brain.Heatmap(kind, edges, learned_connections if kind == "learned" else connections)
            for kind, map_atlas, edges in interpretation.edge_maps
            # The adjusted differences of effects.csv replace the measured ones.
            if map_atlas == atlas and not (kind == "measured" and "effects" in outcome.tables)
        ]
        yield (
            f"model {atlas}",
            partial(brain.plot_connectivity_matrices, atlas, len(regions), heatmaps),
        )
