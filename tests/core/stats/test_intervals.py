"""On simulated cohorts, 95% intervals have a coverage of 93% to 97%."""

import numpy as np
import pytest
from scipy.special import expit
from statsmodels.stats.proportion import proportion_confint

from lgmf_core.stats.histograms import Bins
from lgmf_core.stats.matched_pairs import PairSums, compute_pair_sums, estimate_noised_effect
from lgmf_core.stats.metrics import PredictionCounts, compute_metrics, compute_wilson_interval
from lgmf_core.stats.regression import compute_scatter_sums, estimate_label_effect


def make_cohort(rng, feature_count, std=0.1, effect_size=0.0, subject_count=240):
    """Return values, labels and strata. Strata differ in prevalence and in every feature."""
    strata = rng.integers(20, size=subject_count)
    labels = (rng.random(subject_count) < 0.25 + strata / 40).astype(float)
    z_scores = 0.7 * rng.normal(size=(subject_count, feature_count))
    z_scores += 0.7 * rng.normal(size=(subject_count, 1))
    z_scores[:, 0] += effect_size * labels
    values = std * z_scores * np.linspace(0.7, 1.3, feature_count) + strata[:, None] / 10
    return values, labels, strata


def add_noise(sums, noise_std, rng):
    return PairSums(**{name: total + rng.normal(0, noise_std, total.shape) for name, total in sums})


@pytest.mark.parametrize("effect_size", [0, 0.5])
def test_least_squares_intervals_cover_the_true_effect_size(effect_size):
    rng = np.random.default_rng(0)
    _, labels, strata = make_cohort(rng, 1)
    age = rng.normal(size=len(labels)) + labels
    values = rng.normal(size=(len(age), 4000)) + (age + strata + effect_size * labels)[:, None]
    sums = compute_scatter_sums(np.column_stack([age, labels]), values, strata)
    effect = estimate_label_effect(sums, 5)
    assert 0.93 <= np.mean(np.abs(effect.cohens_d - effect_size) <= effect.margin) <= 0.97


@pytest.mark.parametrize("std", [0.05, 0.2])
def test_noised_intervals_cover_zero_at_every_noise_level(std):
    rng = np.random.default_rng(1)
    samples = [compute_pair_sums(*make_cohort(rng, 28, std, subject_count=160)) for _ in range(150)]
    for noise_std in (0.3, 1.5, 8, 60):
        effects = [
            estimate_noised_effect(add_noise(sums, noise_std, rng), noise_std) for sums in samples
        ]
        coverage = np.mean([(effect.low <= 0) & (effect.high >= 0) for effect in effects])
        assert 0.93 <= coverage <= 0.97


def test_noised_estimate_detects_a_true_difference():
    rng = np.random.default_rng(2)
    sums = compute_pair_sums(*make_cohort(rng, 28, effect_size=1.0, subject_count=3000))
    effect = estimate_noised_effect(add_noise(sums, 1.5, rng), 1.5)
    assert 0.6 < effect.low[0] < 1 < effect.high[0] < 1.5 and np.abs(effect.t[1:]).max() < 4


def test_wilson_interval_matches_statsmodels_and_widens_with_noise():
    expected = proportion_confint(17, 22, method="wilson")
    assert compute_wilson_interval(17, 5) == pytest.approx(expected)
    rng = np.random.default_rng(3)
    successes = rng.binomial(200, 0.7, 2000)
    samples = np.stack([successes, 200 - successes], 1) + rng.normal(0, 10, (2000, 2))
    low, high = np.array([compute_wilson_interval(*counts, noise_std=10) for counts in samples]).T
    assert 0.93 <= np.mean((low <= 0.7) & (high >= 0.7)) <= 0.97
    assert compute_wilson_interval(3, 2, noise_std=10) == (0, 1)


def test_decision_curve_equals_net_benefit_of_individual_scores():
    rng, bins = np.random.default_rng(4), Bins.from_sinh_grid(2048, linear_range=0.3, limit=30)
    scores = rng.normal(0, 1.5, 500)
    labels = (rng.random(500) < expit(scores)).astype(float)
    counts = PredictionCounts(
        histogram=bins.count_scores(scores, labels),
        confusion_matrix=Bins(centres=np.arange(2)).count_scores(1.0 * (scores > 0), labels),
    )
    metrics = compute_metrics(counts, bins)
    assert metrics.negative_predictive_value == pytest.approx(1 - labels[scores <= 0].mean())
    assert len(metrics.decision_curve) == 19
    for threshold, model, treat_all in metrics.decision_curve:
        benefit = labels - (1 - labels) * threshold / (1 - threshold)
        assert model == pytest.approx(np.mean(benefit * (expit(scores) > threshold)), abs=0.005)
        assert treat_all == pytest.approx(benefit.mean())
