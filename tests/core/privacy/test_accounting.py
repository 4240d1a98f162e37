import numpy as np
import pytest
from opacus.accountants import PRVAccountant
from scipy import stats

import toy
from lgmf_client.enforcement import request_handler
from lgmf_core.privacy.accounting import (
    SAMPLER_DELTA,
    LedgerEntry,
    compose_mu_squared,
    compute_budget,
    compute_epsilon,
)


def integrate_delta(noise_std, epsilon):
    """Integrate the hockey-stick divergence ∫ max(p − e^ε q, 0) of N(1, σ²) from N(0, σ²)."""
    grid = np.linspace(-30, 30, 600_001) * noise_std
    p, q = stats.norm.pdf(grid, 1, noise_std), stats.norm.pdf(grid, 0, noise_std)
    return np.trapezoid((p - np.exp(epsilon) * q).clip(min=0), grid)


@pytest.mark.parametrize("epsilon", [1, 2, 4, 8])
def test_budget_satisfies_the_definition_of_dp(epsilon):
    budget = compute_budget(epsilon=epsilon, delta=1e-5)
    assert integrate_delta(budget**-0.5, epsilon) == pytest.approx(1e-5, rel=1e-3)
    assert compute_epsilon(budget, delta=1e-5) == pytest.approx(epsilon)


def test_reserved_delta_covers_the_sampler_tails():
    assert (1 + np.exp(50)) * 1e12 * 2 * stats.norm.sf(17) < SAMPLER_DELTA


@pytest.mark.filterwarnings("ignore")
def test_reported_epsilon_matches_prv_accountant_on_the_sampled_noise(monkeypatch):
    noise_multipliers, calibrate_release = {}, request_handler._calibrate_release

    def record_release(stage_config, query, mu_squared):
        entries, noise_std = calibrate_release(stage_config, query, mu_squared)
        if query.partition != "test":
            noise_multipliers[type(query), query.to_bytes()] = noise_std / query.sensitivity
        return entries, noise_std

    monkeypatch.setattr(request_handler, "_calibrate_release", record_release)
    outcome = toy.run_simulation(toy.make_cohort(), privacy__epsilon=4, evaluation__split="none")
    accountant = PRVAccountant()
    for noise_multiplier in noise_multipliers.values():
        accountant.step(noise_multiplier=noise_multiplier, sample_rate=1.0)
    spent_epsilon = outcome.metrics()["epsilon_spent"]
    assert accountant.get_epsilon(1e-5) == pytest.approx(spent_epsilon, abs=0.03)
    assert 3.9 < spent_epsilon <= 4


def test_cross_validation_reports_per_model_and_composed_epsilon():
    metrics = toy.run_simulation(
        toy.make_cohort(), privacy__epsilon=8, evaluation__split="cv", evaluation__folds=3
    ).metrics()
    total_budget = compute_budget(epsilon=8, delta=1e-5) * 4
    assert metrics["epsilon_per_model"] == 8
    assert integrate_delta(total_budget**-0.5, metrics["epsilon"]) == pytest.approx(1e-5, 1e-3)
    assert metrics["epsilon_spent"] <= metrics["epsilon"]
    assert "adversary" in " ".join(metrics["left_out"])


def test_composed_cost_uses_maximum_of_training_and_test_partitions():
    rows = [("a", "training", 1), ("a", "training", 2), ("a", "test", 2), ("b", "test", 5)]
    assert compose_mu_squared(LedgerEntry(*row) for row in rows) == 8
