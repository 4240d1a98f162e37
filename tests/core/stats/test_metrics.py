import numpy as np
import pytest
from scipy.special import expit
from sklearn import metrics as sklearn_metrics
from sklearn.linear_model import LogisticRegression

from lgmf_core.stats.calibration import fit_calibration
from lgmf_core.stats.histograms import Bins, count_concordant_pairs
from lgmf_core.stats.metrics import PredictionCounts, compute_metrics
from lgmf_server.analyses.evaluation import LOGIT_BINS

THRESHOLD = -0.4


def make_scores(subject_count=1000, prevalence=0.3, seed=0):
    rng = np.random.default_rng(seed)
    labels = (rng.random(subject_count) < prevalence).astype(float)
    return rng.normal(size=subject_count) + 1.2 * labels - 1, labels


def compute_federated_metrics(logits, labels):
    """Split the subjects among three sites, and compute the metrics from their summed counts."""
    sites = list(zip(np.array_split(logits, 3), np.array_split(labels, 3), strict=True))
    decision_bins = Bins(centres=np.arange(2))
    counts = PredictionCounts(
        histogram=sum(LOGIT_BINS.count_scores(*site) for site in sites),
        confusion_matrix=sum(
            decision_bins.count_scores(1.0 * (site_logits > THRESHOLD), site_labels)
            for site_logits, site_labels in sites
        ),
    )
    return compute_metrics(counts, LOGIT_BINS)


def test_metrics_from_summed_histograms_match_scikit_learn():
    logits, labels = make_scores()
    actual = compute_federated_metrics(logits, labels)
    predicted, probability = logits > THRESHOLD, expit(logits)
    deciles = np.array_split(np.argsort(logits), 10)
    expected = {
        "auroc": sklearn_metrics.roc_auc_score(labels, logits),
        "accuracy": sklearn_metrics.accuracy_score(labels, predicted),
        "balanced_accuracy": sklearn_metrics.balanced_accuracy_score(labels, predicted),
        "sensitivity": sklearn_metrics.recall_score(labels, predicted),
        "specificity": sklearn_metrics.recall_score(labels, predicted, pos_label=0),
        "precision": sklearn_metrics.precision_score(labels, predicted),
        "f1": sklearn_metrics.f1_score(labels, predicted),
        "brier": sklearn_metrics.brier_score_loss(labels, probability),
    }
    assert {name: getattr(actual, name) for name in expected} == pytest.approx(expected, abs=1e-4)
    error = np.mean([abs(probability[rows].mean() - labels[rows].mean()) for rows in deciles])
    assert actual.calibration_error == pytest.approx(error, abs=2e-3)


def test_auroc_interval_matches_the_std_of_repeated_samples():
    samples = [make_scores(300, seed=seed) for seed in range(200)]
    aurocs = [sklearn_metrics.roc_auc_score(labels, logits) for logits, labels in samples]
    low, high = compute_federated_metrics(*make_scores(300)).auroc_interval
    assert high - low == pytest.approx(2 * 1.96 * np.std(aurocs), rel=0.2)


def test_concordant_pairs_count_ties_as_half():
    logits, labels = make_scores()
    concordant, total = count_concordant_pairs(logits.round(), labels)
    expected = sklearn_metrics.roc_auc_score(labels, logits.round())
    assert concordant / total == pytest.approx(expected)


def test_auroc_is_none_with_a_single_class():
    metrics = compute_federated_metrics(np.zeros(9), np.ones(9))
    assert (metrics.auroc, metrics.specificity, metrics.sensitivity) == (None, None, 1)


def test_calibration_equals_logistic_regression():
    scores, labels = make_scores(4000)
    actual = fit_calibration(LOGIT_BINS.count_scores(scores, labels), LOGIT_BINS, labels.mean())
    expected = LogisticRegression(alpha=1e-6).fit(scores[:, None], labels)
    assert actual.slope == pytest.approx(expected.coef_.item(), abs=0.01)
    assert actual.intercept == pytest.approx(expected.intercept_.item(), abs=0.01)


@pytest.mark.parametrize("labels", [[0, 0, 1, 1], [1, 1, 0, 0], [1, 1, 1, 1]])
def test_calibration_is_finite_for_four_validation_subjects(labels):
    histogram = LOGIT_BINS.count_scores(np.arange(4.0), np.array(labels))
    calibration = fit_calibration(histogram, LOGIT_BINS, 0.5)
    assert 0 < calibration.slope < 5
    assert np.isfinite([calibration.intercept, calibration.loss]).all()
