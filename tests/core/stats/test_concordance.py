"""The stratified AUROC's release, its intervals and the verdict."""

import itertools

import numpy as np
import pytest
from scipy.special import ndtr
from scipy.stats import norm
from sklearn.metrics import roc_auc_score

from lgmf_core.stats import concordance
from lgmf_core.stats.concordance import (
    CONCORDANCE_SENSITIVITY,
    NoisedConcordance,
    compute_concordance_sums,
    compute_score_interval,
)
from lgmf_core.stats.noised_metrics import project_counts
from lgmf_core.stats.verdict import Verdict, classify_auroc_interval


def test_one_stratum_gives_the_plain_auroc_and_missing_values_tie():
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=200).astype(float)
    scores = np.column_stack([(rng.normal(size=200) + labels).round(1), np.full(200, np.nan)])
    sums = compute_concordance_sums(scores, labels, np.zeros(200))
    known, missing = NoisedConcordance.from_release(sums, 0)
    assert 0.5 + known.excess / known.weight == pytest.approx(roc_auc_score(labels, scores[:, 0]))
    assert missing.excess == 0


def test_extreme_additions_and_replacements_are_within_the_sensitivity():
    changes = []
    sizes, signs = (0, 1, 2, 5, 20, 300), (-1, 1)
    for controls, patients, direction, rank in itertools.product(sizes, sizes, signs, signs):
        labels = np.repeat([0.0, 1.0, 1.0], [controls, patients, 1])
        scores = np.tile(np.append(direction * labels[:-1], 9 * rank)[:, None], 2)
        before, after = (
            compute_concordance_sums(scores[:end], labels[:end], np.zeros(len(labels))[:end])
            for end in (-1, None)
        )
        changes.append(after - before)
    changes = np.array(changes)
    assert np.linalg.norm(changes, axis=1).max() <= CONCORDANCE_SENSITIVITY / 2**0.5
    replacement_norm = np.linalg.norm(changes[:, None] - changes, axis=2).max()
    assert 0.98 * CONCORDANCE_SENSITIVITY < replacement_norm <= CONCORDANCE_SENSITIVITY


@pytest.mark.parametrize("auroc", [0.5, 0.8])
def test_interval_covers_the_population_auroc_under_sampling_and_noise(auroc):
    rng, coverage_flags = np.random.default_rng(1), []
    for _ in range(300):
        labels, strata = rng.integers(2, size=60).astype(float), rng.integers(3, size=60)
        scores = rng.normal(size=60) + 2**0.5 * norm.ppf(auroc) * labels + strata
        sums = compute_concordance_sums(scores[:, None], labels, strata) + rng.normal(size=2)
        estimate, (low, high) = NoisedConcordance.from_release(sums, 1)[0].estimate_auroc()
        assert 0 < estimate < 1
        coverage_flags.append(low <= auroc <= high)
    assert 0.93 <= np.mean(coverage_flags) <= 0.99


def test_four_perfectly_separated_subjects_do_not_show_that_a_model_works():
    assert (
        classify_auroc_interval(compute_score_interval(1.0, 5 / (12 * 4)))
        == Verdict.CANNOT_BE_JUDGED
    )


@pytest.mark.parametrize(
    ("interval", "expected"),
    [
        ((0.52, 0.8), Verdict.WORKS),
        ((0.44, 0.56), Verdict.DOES_NOT_WORK),
        ((0.51, 0.55), Verdict.DOES_NOT_WORK),
        ((0.14, 1.0), Verdict.CANNOT_BE_JUDGED),
        (None, Verdict.CANNOT_BE_JUDGED),
    ],
)
def test_verdict_follows_the_interval(interval, expected):
    assert classify_auroc_interval(interval) == expected


def test_projection_keeps_the_total_and_removes_negative_counts():
    assert project_counts(np.array([10, -2, 0.5, 4])) == pytest.approx([9.25, 0, 0, 3.25])
    assert not project_counts(np.array([1.0, -3])).any()


def test_paired_difference_is_exact_and_its_interval_covers_the_true_value():
    rng, labels, strata = np.random.default_rng(0), np.arange(240.0) % 2, np.arange(240) // 12
    true_difference, coverage = ndtr(1 / 2**0.5) - ndtr(1 / 2), []
    for _ in range(100):
        first = labels + rng.normal(size=240)
        scores = np.column_stack([first, first + rng.normal(size=240)])
        sums = concordance.compute_difference_sums(scores, labels, strata)
        difference, (low, high) = concordance.estimate_auroc_difference(sums)
        coverage.append(low < true_difference < high)
    by_stratum = scores.reshape(20, 6, 2, 2)  # stratum, subject, label, predictor
    aurocs = (by_stratum[:, :, None, 1] > by_stratum[:, None, :, 0]).mean((0, 1, 2))
    assert difference == pytest.approx(aurocs[0] - aurocs[1])
    assert np.mean(coverage) >= 0.92 and high - low < 0.16
