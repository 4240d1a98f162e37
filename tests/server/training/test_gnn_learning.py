"""The GNN alone generalises on effects that no linear model sees, and explains them."""

import pytest

import planted_effects
import toy
from lgmf_server.aggregation.journal import Journal
from lgmf_server.report.page import render_report

GNN_ALONE = {
    "analyses": ["classification"],
    "model__components": 8,
    "model__direct_path": False,
    "model__screening": False,
}


@pytest.mark.parametrize(
    "mechanism", ["direction", "time", "age", "strength of either sign", "amplitude"]
)
def test_gnn_generalises_and_explains_the_planted_effect(mechanism):
    sites = planted_effects.make_cohort(mechanism, 240)
    outcome = toy.run_simulation(sites, training__rounds=10, **GNN_ALONE)
    assert outcome.evaluation.within_site_auroc > 0.95
    pathway, top_regions = outcome.interpretation.pathways[0], outcome.interpretation.regions[:6]
    assert pathway.mechanism == mechanism
    assert {region.name for region in top_regions} <= planted_effects.PLANTED_REGION_NAMES
    if mechanism == "age":
        assert pathway.detail == "reverses near 30 years"
    elif mechanism == "direction":
        leading_region = int(pathway.detail.split(" lead ")[0].split()[-1]) - 1
        assert leading_region in planted_effects.FIRST_REGIONS


def test_report_states_the_gain_over_the_linear_model():
    sites = planted_effects.make_cohort("direction", 240)
    settings = GNN_ALONE | {"model__direct_path": True, "training__rounds": 10}
    outcome = toy.run_simulation(sites, **settings)
    assert 0.2 < outcome.metrics()["graph_gain_interval"][0] < outcome.metrics()["graph_gain"]
    assert "The graph model adds +0." in render_report(outcome)


def test_tagcn_generalises_on_a_temporal_effect_and_stops_early():
    sites = planted_effects.make_cohort("time", 240)
    outcome = toy.run_simulation(sites, model__name="tagcn", training__rounds=None, **GNN_ALONE)
    [history] = outcome.histories
    assert outcome.evaluation.within_site_auroc > 0.9
    assert history.best_round <= history.rounds < 500


@pytest.mark.parametrize("mechanism", ["direction", "none"])
def test_private_gnn_budget_follows_its_first_gradient(monkeypatch, tmp_path, mechanism):
    add_entries, spent = Journal.add_entries, {}

    def record_entries(journal, label, entries):
        spent[label] = sum(entry.mu_squared for entry in entries)
        add_entries(journal, label, entries)

    monkeypatch.setattr(Journal, "add_entries", record_entries)
    sites = planted_effects.make_cohort(mechanism, 600)
    outcome = toy.run_simulation(
        sites, tmp_path, privacy__epsilon=8, training__rounds=None, **GNN_ALONE
    )
    gnn_budget = sum(spent[label] for label in spent if "/gnn " in label) / outcome.plan.budget
    graph_model = outcome.model.graph_model
    if mechanism == "none":
        assert gnn_budget < 0.08 and not graph_model.edge_z_scores
        return
    predictions = toy.read_predictions(tmp_path)
    is_correct = (predictions.probability_shared > 0.5) == (predictions.diagnosis == "patient")
    assert gnn_budget > 0.15 and is_correct.mean() > 0.9 and len(graph_model.prototypes)
    assert graph_model.calibration.separation > 2
