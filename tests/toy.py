"""Small synthetic cohorts and simulated federations that the tests share."""

from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pandas as pd

from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.study import Study
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.handshake import negotiate_plan
from lgmf_server.aggregation.journal import Journal
from lgmf_server.simulation import simulator


def make_cohort(
    site_count=3, subject_count=90, region_count=12, anatomy_feature_count=8, effect_size=4, seed=0
):
    """Return synthetic `SiteData`, keyed by site name."""
    loaders = create_synthetic_sites(
        seed=seed,
        site_count=site_count,
        subject_count=subject_count,
        region_count=region_count,
        anatomy_feature_count=anatomy_feature_count,
        effect=effect_size,
    )
    return {name: load() for name, load in loaders.items()}


def make_loaders(sites):
    return {name: lambda site=site: site for name, site in sites.items()}


def make_study(**changes):
    """Return a three-round study without DP. `model__name="gcn"` sets `model.name`."""
    defaults = {"training.rounds": 3, "privacy.epsilon": "off", "model.layers": 2}
    return Study().changed(
        defaults | {key.replace("__", "."): value for key, value in changes.items()}
    )


def run_simulation(sites, output_directory=None, *, pooled=False, **changes):
    return simulator.simulate(
        make_study(**changes), make_loaders(sites), output_directory, pooled=pooled
    )


def read_predictions(output_directory):
    """Concatenate every site's predictions.csv, indexed by site and participant_id."""
    paths = sorted(output_directory.glob("sites/*/predictions.csv"))
    return pd.concat(
        pd.read_csv(path, dtype={"participant_id": str}).assign(site=path.parent.name)
        for path in paths
    ).set_index(["site", "participant_id"])


def assign_columns(site, **columns):
    return replace(site, participants=site.participants.assign(**columns))


def assign_fold_column(sites):
    return {
        name: assign_columns(site, fold=[str(row % 3) for row in range(len(site))])
        for name, site in sites.items()
    }


def has_same_weights(first_model, second_model):
    first, second = first_model.split_arrays()[1], second_model.split_arrays()[1]
    return first.keys() == second.keys() and all(
        np.array_equal(first[name], second[name]) for name in first
    )


class InterceptingGrid:
    """A Grid that passes each exchange to `intercept(messages, send)`, which returns replies."""

    def __init__(self, grid, intercept):
        self.get_node_ids, self._grid, self.intercept = grid.get_node_ids, grid, intercept

    def send_and_receive(self, messages, *, timeout=None):
        return self.intercept(
            list(messages), lambda outgoing: list(self._grid.send_and_receive(outgoing))
        )


@contextmanager
def open_aggregator(sites, study, journal_path=None):
    """Negotiate a plan, and yield (aggregator, plan, sites by node ID, `InterceptingGrid`)."""
    nodes = simulator.create_simulated_sites(study, make_loaders(sites))
    identities = simulator.get_public_identities(nodes)
    with simulator.open_local_grid(nodes) as local_grid:
        grid = InterceptingGrid(local_grid, lambda messages, send: send(messages))
        aggregator = Aggregator(
            Channel(grid, identities, 1), Journal(journal_path), lambda absent_sites: None
        )
        plan = negotiate_plan(aggregator, study, identities.values(), final_fit=True).plan
        yield aggregator, plan, nodes, grid
