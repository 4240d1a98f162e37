"""A scanner that recruited mostly patients must not be learned as the diagnosis."""

from dataclasses import replace

import numpy as np
import pytest

import toy
from lgmf_client.enforcement import request_handler
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_core.features.label_balance import compute_class_weights, estimate_prevalences
from lgmf_core.protocol.messages import DpGnnGradientQuery, DpLinearGradientQuery


@pytest.mark.parametrize("target_prevalence", [0.5, 0.2])
@pytest.mark.parametrize("patient_count", [1, 4, 17])
def test_class_weights_give_a_batch_the_target_prevalence(patient_count, target_prevalence):
    labels = (np.arange(20) < patient_count).astype(float)
    weights = compute_class_weights(labels, np.full(20, labels.mean()), target_prevalence)
    assert np.average(labels, weights=weights) == pytest.approx(target_prevalence)
    assert weights.min() > 0 and weights.max() == pytest.approx(1)


def test_estimated_prevalence_follows_the_counts_only_beyond_the_noise():
    counts = np.array([[30.0, 170], [170, 30], [200, -3]])
    np.testing.assert_allclose(estimate_prevalences(counts, 3, 0.3), [0.85, 0.15, 0], atol=0.02)
    np.testing.assert_allclose(estimate_prevalences(counts, 1e5, 0.3), 0.3, atol=0.01)


def confound_with_scanner(site, rng):
    """Give half of the scans an artefact, and make 85% of those subjects patients at random."""
    is_first_scanner = np.arange(len(site)) % 2 == 0
    [(atlas, scans)] = site.series.items()
    pattern = np.resize([1, 1, 0, -1], scans[0].shape[1])
    scans = [
        (scan + is_first * scan.std() * rng.normal(size=(len(scan), 1)) * pattern).astype("f4")
        for scan, is_first in zip(scans, is_first_scanner, strict=True)
    ]
    is_patient = rng.random(len(site)) < np.where(is_first_scanner, 0.85, 0.15)
    return toy.assign_columns(
        replace(site, series={atlas: scans}),
        diagnosis=np.where(is_patient, "patient", "control"),
        scanner=np.where(is_first_scanner, "first", "second"),
    )


@pytest.fixture(scope="module")
def sites():
    rng, cohort = np.random.default_rng(0), toy.make_cohort(subject_count=240, effect_size=0)
    return {name: confound_with_scanner(site, rng) for name, site in cohort.items()}


def test_private_gradients_do_not_follow_the_scanner(sites, monkeypatch, tmp_path):
    """Each first gradient is recomputed without the estimates, so that only the weights differ."""
    norms = {}

    def record_gradient(query, context):
        reply, key = handle_query(query, context), (type(query), *context.dataset.site_names)
        if isinstance(query, DpLinearGradientQuery | DpGnnGradientQuery) and key not in norms:
            stage_config = context.stage_config.model_copy(update={"batch_prevalences": None})
            unbalanced = handle_query(query, QueryContext(stage_config, context.dataset, np.inf))
            norms[key] = np.linalg.norm(reply.values), np.linalg.norm(unbalanced.values)
        return reply

    monkeypatch.setattr(request_handler, "handle_query", record_gradient)
    toy.run_simulation(sites, tmp_path, analyses=["classification"], privacy__epsilon=8)
    for query_type in (DpLinearGradientQuery, DpGnnGradientQuery):
        balanced, unbalanced = np.sum([norms[query_type, name] for name in sites], 0)
        assert balanced < unbalanced / 2
    assert compute_probability_difference(tmp_path) < 0.1


def test_ridge_regression_does_not_learn_the_scanner_without_combat(sites, tmp_path):
    changes = {"model__name": "linear", "harmonisation__combat": False}
    toy.run_simulation(sites, tmp_path, analyses=["classification"], **changes)
    assert compute_probability_difference(tmp_path) < 0.1


def compute_probability_difference(output_directory):
    """A model of the scanner would give patients a probability that is higher by about 0.5."""
    scores = toy.read_predictions(output_directory).groupby("diagnosis")["probability_shared"]
    return scores.mean()["patient"] - scores.mean()["control"]
