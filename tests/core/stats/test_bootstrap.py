import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from lgmf_core.stats.bootstrap import (
    compute_percentile_interval,
    compute_resampled_aurocs,
    draw_bootstrap_weights,
    estimate_small_sample_auroc,
)


def test_strata_are_weighted_by_size_and_single_label_strata_are_ignored():
    rng = np.random.default_rng(0)
    strata, labels = np.repeat([0, 1, 2], [30, 70, 20]), np.r_[rng.random(100) < 0.4, [1] * 20]
    scores = (labels + rng.normal(size=120) + 5 * strata).round()
    aurocs = [roc_auc_score(labels[strata == index], scores[strata == index]) for index in (0, 1)]
    resampled = compute_resampled_aurocs(scores, labels, strata, draw_bootstrap_weights(120))
    assert resampled[0] == pytest.approx(np.average(aurocs, weights=[30, 70]))
    assert estimate_small_sample_auroc(scores[100:], labels[100:], strata[100:]) == (None, None)


def test_paired_bootstrap_narrows_the_interval_of_a_difference():
    rng, weights = np.random.default_rng(0), draw_bootstrap_weights(400)
    labels = (rng.random(400) < 0.5).astype(float)
    base_scores = labels + rng.normal(size=400)
    first, second = (
        compute_resampled_aurocs(scores, labels, 0 * labels, weights)
        for scores in (base_scores, base_scores + 0.2 * rng.normal(size=400))
    )
    auroc, difference = map(compute_percentile_interval, (first, second - first))
    assert np.ptp(difference.interval) < np.ptp(auroc.interval) / 3


@pytest.mark.parametrize(("subject_count", "fold_count"), [(8, 1), (40, 5), (200, 5)])
def test_small_sample_interval_covers_the_true_auroc(subject_count, fold_count):
    rng = np.random.default_rng(0)
    true_auroc = 0.8556  # Of unit normal scores whose means differ by 1.5.
    labels, strata = np.arange(subject_count) % 2.0, np.arange(subject_count) // 2 % fold_count
    samples = 1.5 * labels + rng.normal(size=(200, subject_count))
    low, high = np.array(
        [estimate_small_sample_auroc(scores, labels, strata).interval for scores in samples]
    ).T
    assert np.mean((low <= true_auroc) & (true_auroc <= high)) > 0.92
    assert np.mean(high - low) < 2 / subject_count**0.5
