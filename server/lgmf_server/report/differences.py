"""Figures of the adjusted group differences: the network matrix and the forest plot."""

import textwrap

import numpy as np
import pandas as pd

from lgmf_core.regions.atlas import YEO_NETWORK_ALIASES
from lgmf_server.analyses.effects import FALSE_DISCOVERY_RATE
from lgmf_server.report.drawing import BLACK, BLUE, GREY, RED, Plot, create_panels

POOLED_LABEL = "All sites"


def plot_network_matrix(networks: pd.DataFrame, atlas: str) -> Plot | None:
    """Plot Cohen's d for each pair of networks in `atlas`.

    The colour scale also grows with the confidence intervals, so that pure noise stays pale.
    """
    pairs = networks[(networks["source"] == atlas) & networks["d"].notna()]
    if len(pairs) < 2:
        return None
    names = [name for name in YEO_NETWORK_ALIASES if name in {*pairs["first"], *pairs["second"]}]
    figure, [axes] = create_panels([""], 5.8, 4.3)
    cells = np.full((len(names), len(names)), np.nan)
    for pair in pairs.itertuples():
        cells[names.index(pair.second), names.index(pair.first)] = pair.d
    margins = np.minimum(pairs["d"] - pairs["low"], pairs["high"] - pairs["d"])
    colour_limit = max(pairs["d"].abs().max(), 2 * min(margins.median(), 5))
    mesh = axes.pcolormesh(
        cells, cmap="RdBu_r", vmin=-colour_limit, vmax=colour_limit, edgecolor="white"
    )
    for pair in pairs.itertuples():
        is_significant = pair.q <= FALSE_DISCOVERY_RATE
        axes.text(
            names.index(pair.first) + 0.5,
            names.index(pair.second) + 0.5,
            f"{pair.d:z.2f}".replace("-", "−") + "*" * is_significant,
            ha="center",
            va="center",
            size=8,
            weight="bold" if is_significant else "normal",
            color="white" if abs(pair.d) > 0.6 * colour_limit else BLACK,
        )
    positions, labels = np.arange(len(names)) + 0.5, [name.replace("_", " ") for name in names]
    axes.set_xticks(positions, labels, rotation=35, ha="right", rotation_mode="anchor")
    axes.set_yticks(positions, labels)
    axes.set(aspect="equal", ylim=(len(names), 0))
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
    figure.colorbar(mesh, ax=axes, label="Cohen's d", shrink=0.8)
    return Plot(figure, pairs[["first", "second", "d", "low", "high", "q"]])


def plot_forest(site_effects: pd.DataFrame | None, effects: pd.DataFrame | None) -> Plot | None:
    """Plot each site's effect size and the pooled one, with a panel for each feature."""
    if site_effects is None or effects is None or site_effects.empty:
        return None
    keys = ["source", "feature"]
    pooled_effects = site_effects[keys].drop_duplicates().merge(effects).drop_duplicates(keys)
    sites = [*sorted(set(site_effects["site"]))]
    titles = [
        textwrap.fill(f"{row.source}: {row.feature}"[:90], 30)
        for row in pooled_effects.itertuples()
    ]
    figure, panels = create_panels(titles, 4.2, 1.5 + 0.17 * len(sites))
    for axes, pooled_row in zip(panels, pooled_effects.itertuples(), strict=True):
        site_rows = site_effects[
            (site_effects["source"] == pooled_row.source)
            & (site_effects["feature"] == pooled_row.feature)
        ]
        positions, colour = (
            [sites.index(site) for site in site_rows["site"]],
            RED if pooled_row.d > 0 else BLUE,
        )
        axes.axvline(0, color=GREY, linewidth=0.8)
        axes.axvline(pooled_row.d, color=colour, linestyle=":", linewidth=0.8)
        axes.hlines(positions, site_rows["low"], site_rows["high"], color=BLACK, linewidth=0.8)
        axes.plot(site_rows["d"], positions, "s", color=BLACK, markersize=3)
        diamond = len(sites) + 0.5 + np.array([0, 0.4, 0, -0.4])
        axes.fill(
            [pooled_row.low, pooled_row.d, pooled_row.high, pooled_row.d], diamond, color=colour
        )
        axes.set(xlabel="Standardised difference", ylim=(len(sites) + 1.5, -1), yticks=[])
        axes.spines["left"].set_visible(False)
    labels = [site[:24] for site in sites]
    panels[0].set_yticks([*range(len(sites)), len(sites) + 0.5], [*labels, POOLED_LABEL], size=8)
    panels[0].tick_params(axis="y", length=0)
    return Plot(
        figure,
        pd.concat([site_effects, pooled_effects.assign(site=POOLED_LABEL)[site_effects.columns]]),
    )
