"""Interpretation recovers planted effects, and reports none where there are none."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import toy
from lgmf_client.dataset import LocalDataset
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_client.handlers.held_out import HeldOutEvaluator
from lgmf_core.cohort.synthetic import get_planted_connections
from lgmf_core.protocol.messages import EdgeSignQuery, GroupContrast
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.stats.verdict import Verdict
from lgmf_server.analyses import private_evaluation
from lgmf_server.analyses.evaluation import EvaluationResult
from lgmf_server.analyses.interpretation.from_weights import compute_sign_contrast
from lgmf_server.analyses.interpretation.stability import assess_stability
from lgmf_server.simulation.simulator import simulate

REGION_COUNT = 32
PLANTED_CONNECTIONS = get_planted_connections(region_count=REGION_COUNT)


def count_stable_findings(interpretation):
    stable_flags = [
        connection.is_stable
        for connection in interpretation.connections + interpretation.learned_connections
    ]
    feature_groups = (
        interpretation.regions + interpretation.learned_regions + interpretation.anatomy
    )
    return sum(stable_flags) + sum(group.stable_member_count or 0 for group in feature_groups)


@pytest.fixture(scope="module")
def sites():
    return toy.make_cohort(subject_count=600, region_count=REGION_COUNT, effect_size=2)


@pytest.fixture(scope="module")
def non_private_run(sites, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("run")
    outcome = toy.run_simulation(sites, output_directory, evaluation__severity="BDI")
    return outcome, toy.read_predictions(output_directory)


def test_top_connections_recover_planted_edges_and_signs(non_private_run):
    interpretation = non_private_run[0].interpretation
    planted = [
        connection
        for connection in interpretation.connections
        if connection.columns in PLANTED_CONNECTIONS
    ]
    assert len(interpretation.connections) == 10
    assert len(planted) >= 8
    assert all(
        connection.stronger_in_patients == (PLANTED_CONNECTIONS.index(connection.columns) % 2 == 0)
        for connection in planted
    )
    assert sum(connection.is_stable for connection in planted) >= 8
    assert (interpretation.basis, interpretation.set_count) == ("held-out subjects", 5)
    assert interpretation.subject_count == len(non_private_run[1])


def test_modality_with_planted_effect_has_highest_weight(non_private_run):
    interpretation = non_private_run[0].interpretation
    for fractions in (interpretation.modality_weights, interpretation.modality_attention):
        assert sum(fraction.mean for fraction in fractions.values()) == pytest.approx(1, abs=1e-5)
        assert all(
            fraction.set_range[0] <= fraction.mean <= fraction.set_range[1]
            for fraction in fractions.values()
        )
    assert interpretation.modality_weights["atlas32"].mean > 0.5


def test_harmonisation_reduces_site_effects(non_private_run):
    for block in ("atlas32/edges", "anatomy"):
        effect = non_private_run[0].interpretation.site_effects[block]
        assert effect.after < effect.before / 2


def test_severity_correlation_matches_site_predictions(sites, non_private_run):
    outcome, predictions = non_private_run
    participants = pd.concat({name: site.participants for name, site in sites.items()})
    patients = predictions[predictions["diagnosis"] == "patient"]
    expected = np.corrcoef(
        participants.loc[patients.index, "bdi"].astype(float), patients["probability"]
    )
    severity = outcome.interpretation.severity
    assert severity.correlations["patient"] == pytest.approx(expected[0, 1], abs=1e-6)
    assert min(group.subject_count for group in severity.groups) >= 5


@pytest.mark.parametrize(("split", "seed"), [("holdout", 0), ("cv", 1), ("loso", 3)])
def test_null_cohort_has_no_stable_findings_even_if_its_model_passes(split, seed, monkeypatch):
    monkeypatch.setattr(EvaluationResult, "verdict", Verdict.WORKS)
    sites = toy.make_cohort(subject_count=300, region_count=REGION_COUNT, effect_size=0, seed=seed)
    interpretation = toy.run_simulation(
        sites, evaluation__split=split, training__rounds=1
    ).interpretation
    assert interpretation.set_count == 5
    assert len(interpretation.connections) == len(interpretation.learned_connections) == 10
    assert count_stable_findings(interpretation) == 0


def test_site_confounding_produces_no_stable_findings():
    sites = toy.make_cohort(subject_count=400, effect_size=0)
    for prevalence, (name, site) in zip((0.1, 0.5, 0.9), sites.items(), strict=True):
        diagnosis = np.where(np.arange(len(site)) < prevalence * len(site), "patient", "control")
        sites[name] = toy.assign_columns(site, diagnosis=diagnosis, diagnosis_as_written=diagnosis)
    outcome = toy.run_simulation(
        sites, model__name="linear", harmonisation__combat=False, evaluation__split="cv"
    )
    assert outcome.evaluation.standalone_aurocs["site"] > 0.65
    assert outcome.evaluation.overall.auroc == pytest.approx(0.5, abs=0.1)
    assert count_stable_findings(outcome.interpretation) == 0


def test_masking_ranks_planted_radiomic_family_first():
    sites = toy.make_cohort(subject_count=300, effect_size=0)
    for name, site in sites.items():
        anatomy, is_patient = site.anatomy.copy(), site.participants["diagnosis"] == "patient"
        for column in anatomy.filter(like="glrlm_RunEntropy"):
            anatomy[column] += 2 * anatomy[column].std() * is_patient
        sites[name] = replace(site, anatomy=anatomy)
    top_family = toy.run_simulation(sites, model__name="linear").interpretation.anatomy[0]
    assert top_family.name == "glrlm_RunEntropy"
    assert top_family.member_count == top_family.stable_member_count == 2
    assert top_family.importance > 0.1


def test_untested_model_has_no_findings():
    outcome = toy.run_simulation(toy.make_cohort(), evaluation__split="none", model__name="linear")
    interpretation = outcome.interpretation
    assert outcome.metrics()["verdict"] == "cannot be judged"
    assert not (interpretation.connections or interpretation.regions or interpretation.edge_maps)
    assert interpretation.omissions == ["every finding, since the model is not shown to work"]


def test_findings_are_suppressed_below_minimum_group_size():
    changes = {"privacy__smallest_group": 12, "evaluation__severity": "bdi"}
    interpretation = toy.run_simulation(
        toy.make_cohort(), model__name="linear", **changes
    ).interpretation
    assert not (
        interpretation.connections
        or interpretation.edge_maps
        or interpretation.severity
        or interpretation.modality_weights
    )
    assert "a group is smaller than 12" in interpretation.omissions[0]


def test_metrics_only_skips_interpretation():
    outcome = simulate(
        toy.make_study(model__name="linear"), toy.make_loaders(toy.make_cohort()), metrics_only=True
    )
    assert outcome.metrics()["interpretation"] is None


@pytest.fixture(scope="module")
def private_outcome(sites):
    with pytest.MonkeyPatch.context() as patch:  # Test stability, as a larger cohort would.
        patch.setattr(private_evaluation, "PLANNING_FRACTION", 2)
        return toy.run_simulation(sites, privacy__epsilon=8, training__rounds=None)


def test_private_interpretation_uses_weights_within_budget(private_outcome):
    interpretation = private_outcome.interpretation
    assert (interpretation.basis, interpretation.set_count) == ("released weights", 5)
    assert interpretation.subject_count is None
    assert (
        sum(connection.columns in PLANTED_CONNECTIONS for connection in interpretation.connections)
        >= 5
    )
    assert not (interpretation.modality_weights or interpretation.site_effects)
    assert private_outcome.metrics()["epsilon_spent"] <= 8 + 1e-6


def test_edge_sign_query_respects_its_sensitivity(private_outcome):
    name, site = next(iter(toy.make_cohort(subject_count=30, region_count=REGION_COUNT).items()))
    stage_config = StageConfig(plan=private_outcome.plan, models=(private_outcome.model,))
    query = EdgeSignQuery(subset_count=5, edge_indices=tuple(range(10)))

    def create_context(site_data):
        return QueryContext(stage_config, LocalDataset({name: lambda: site_data}), 5)

    def compute_reply(row_index, diagnosis, scan):
        scans, labels = list(site.series["atlas32"]), list(site.participants["diagnosis"])
        scans[row_index], labels[row_index] = scan, diagnosis
        changed = toy.assign_columns(site, diagnosis=labels, diagnosis_as_written=labels)
        return handle_query(
            query, create_context(replace(changed, series={"atlas32": scans}))
        ).values

    evaluator = create_context(site).get_state(HeldOutEvaluator)
    row_index = np.flatnonzero(evaluator.splits[0].test_mask)[0]
    scan = site.series["atlas32"][row_index]
    original, unlabelled = (
        compute_reply(row_index, "patient", scan),
        compute_reply(row_index, None, scan),
    )
    extreme = compute_reply(row_index, "control", 1e12 * scan[:, ::-1] ** 3)
    assert 0 < np.linalg.norm(original - unlabelled) <= query.sensitivity / 2**0.5
    assert 0 < np.linalg.norm(original - extreme) <= query.sensitivity


def test_sign_contrast_null_variance_bounds_empirical_variance():
    rng, noise_std, z_scores = np.random.default_rng(0), 6.0, []
    counts = np.tile([[[30], [70]]], (5, 1, 1))
    for _ in range(400):
        signs = 2 * rng.binomial(counts, 0.7, (5, 2, 10)) - counts
        sums = np.concatenate([counts, signs], 2) + rng.normal(0, noise_std, (5, 2, 11))
        contrast = compute_sign_contrast(sums, noise_std)
        z_scores.append(contrast.cross_products.sum(0) / contrast.null_variance**0.5)
    assert abs(np.mean(z_scores)) < 0.1
    assert 0.8 < np.std(z_scores) < 1.03


def test_difference_driven_by_one_set_is_not_stable():
    cross_products = np.array([[50, -1, -1, 1, 1], [10, 10, 10, 10, -1]], dtype=float).T
    stability = assess_stability(
        GroupContrast(cross_products=cross_products, null_variance=np.ones(2)), np.ones(2)
    )
    assert stability.agreeing_set_counts.tolist() == [3, 4]
    assert stability.stable_mask.tolist() == [False, True]
