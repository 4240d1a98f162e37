"""Screening finds what the edge readout cannot: anatomical moderators and single edges."""

import numpy as np
import pytest
from scipy.special import logit

import planted_effects
import toy
from lgmf_core.cohort.synthetic import get_planted_connections
from lgmf_core.features.connectivity import get_edge_indices
from lgmf_server.training.context import FoldContext

SETTINGS = {"analyses": ["classification"], "model__components": 8, "training__rounds": None}


def get_screened_features(outcome):
    return outcome.model.graph_model.component_model.component_features.screened_features


def test_anatomical_moderator_is_detected_and_explained():
    sites = planted_effects.make_cohort("anatomy")
    outcome = toy.run_simulation(sites, **SETTINGS)
    assert outcome.evaluation.within_site_auroc > 0.95 and outcome.model.ensemble_weight > 0.3
    pathway, top_regions = outcome.interpretation.pathways[0], outcome.interpretation.regions[:6]
    assert pathway.mechanism == "anatomy"
    assert {region.name for region in top_regions} <= planted_effects.PLANTED_REGION_NAMES
    assert next(iter(sites.values())).anatomy.columns[3] in pathway.detail
    assert not get_screened_features(toy.run_simulation(sites, model__screening=False))


def test_no_feature_is_selected_without_a_planted_effect():
    outcome = toy.run_simulation(planted_effects.make_cohort("none"), **SETTINGS)
    assert get_screened_features(outcome) == outcome.model.graph_model.edge_z_scores == ()
    assert outcome.evaluation.within_site_auroc_interval[0] < 0.5


def test_rounds_setting_fixes_the_round_count():
    assert toy.run_simulation(toy.make_cohort(), training__rounds=23).histories[0].rounds == 23


@pytest.mark.parametrize(("epsilon", "effect_size"), [("off", 0.7), (20, 1.2)])
def test_planted_edges_are_screened_and_reported(epsilon, effect_size):
    sites = toy.make_cohort(subject_count=700, region_count=40, effect_size=effect_size)
    outcome = toy.run_simulation(sites, privacy__epsilon=epsilon, **SETTINGS)
    planted, edges = set(get_planted_connections(region_count=40)), get_edge_indices(40).T.tolist()
    features = get_screened_features(outcome)
    screened = {tuple(edges[feature.pair]) for feature in features if feature.atlas}
    assert len(screened & planted) >= 10
    top_connections = outcome.interpretation.connections[:10]
    assert sum(connection.columns in planted for connection in top_connections) >= 8
    assert outcome.evaluation.within_site_auroc > 0.8 and not outcome.interpretation.pathways


def test_small_private_study_skips_edge_screening(monkeypatch):
    labels, aggregate_release = [], FoldContext.aggregate_release

    def record_label(context, label, *arguments):
        labels.append(label)
        return aggregate_release(context, label, *arguments)

    monkeypatch.setattr(FoldContext, "aggregate_release", record_label)
    sites = toy.make_cohort(subject_count=150, region_count=40)
    toy.run_simulation(sites, privacy__epsilon=8, **SETTINGS)
    assert "views" in labels and "connections" not in labels


def test_private_component_model_logit_std_matches_its_calibration(tmp_path):
    """With a larger std, probabilities are overconfident and reflect a site's recruitment."""
    sites = toy.make_cohort(subject_count=900, region_count=24, effect_size=0)
    rng = np.random.default_rng(0)
    for site in sites.values():
        patient_mask = site.participants.diagnosis == "patient"
        for scan, is_patient in zip(site.series["atlas24"], patient_mask, strict=True):
            scan /= scan.std(0)
            amplitude = rng.normal(0.8 + 0.3 * is_patient, 0.3)
            scan[:, :12] += amplitude * rng.normal(size=(len(scan), 1))
    outcome = toy.run_simulation(sites, tmp_path, privacy__epsilon=8, model__name="linear", seed=1)
    logit_std = logit(toy.read_predictions(tmp_path).probability_shared).std()
    assert logit_std == pytest.approx(outcome.model.linear_model.calibration.logit_std, rel=0.4)
