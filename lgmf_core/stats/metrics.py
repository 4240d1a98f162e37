"""Classification metrics, computed from aggregated histograms."""

from dataclasses import dataclass
from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import expit

from lgmf_core.stats.histograms import Bins, FloatArray, compute_auroc, compute_midrank_cdf
from lgmf_core.support.serialisation import Array, Record

Z_95 = 1.959964
CALIBRATION_BIN_COUNT = 10
ROC_POINT_COUNT = 101
DECISION_THRESHOLDS = np.arange(1, 20) / 20

type Interval = tuple[float, float]


class PredictionCounts(Record):
    """The test subjects' logit histogram, [label, bin], and decisions, [label, predicted label]."""

    histogram: Array
    confusion_matrix: Annotated[Array, Field(alias="decisions")]


@dataclass(frozen=True)
class Metrics:
    """Test metrics. The field names are keys of metrics.json.

    A metric is None where it is undefined, as precision is without a positive prediction.

    Attributes:
        tested: The number of test subjects.
        roc_curve: Points of (false positive rate, true positive rate).
        calibration_curve: Points of (mean predicted probability, observed fraction of patients).
        intervals: The 95% interval of each proportion that is defined.
        decision_curve: Points of (threshold, the model's net benefit, that of treating everyone).
    """

    tested: int
    auroc: float | None
    auroc_interval: tuple[float, float] | None
    accuracy: float | None
    balanced_accuracy: float | None
    sensitivity: float | None
    specificity: float | None
    precision: float | None
    f1: float | None
    brier: float | None
    calibration_error: float | None
    roc_curve: list[tuple[float, float]]
    calibration_curve: list[tuple[float, float]]
    negative_predictive_value: float | None
    intervals: dict[str, Interval]
    decision_curve: list[tuple[float, float, float]]


def compute_metrics(
    prediction_counts: PredictionCounts,
    bins: Bins,
    histogram_std: float = 0.0,
    confusion_std: float = 0.0,
) -> Metrics:
    """Compute all test metrics.

    Args:
        prediction_counts: The aggregate over all sites.
        bins: The logit bins of `prediction_counts.histogram`.
        histogram_std: The standard deviation of the noise in each bin, which widens the intervals.
        confusion_std: The same for each cell of the confusion matrix.
    """
    histogram, confusion_matrix = prediction_counts.histogram, prediction_counts.confusion_matrix
    counts, probability = np.maximum(histogram, 0), expit(bins.centres)
    (true_negative, false_positive), (false_negative, true_positive) = confusion_matrix.clip(min=0)
    sensitivity = _compute_ratio(true_positive, true_positive + false_negative)
    specificity = _compute_ratio(true_negative, true_negative + false_positive)
    curve = _compute_calibration_curve(counts, probability)
    proportions = {
        "sensitivity": (true_positive, false_negative),
        "specificity": (true_negative, false_positive),
        "precision": (true_positive, false_positive),
        "negative_predictive_value": (true_negative, false_negative),
    }
    squared_error = counts[0] @ probability**2 + counts[1] @ (1 - probability) ** 2
    calibration_errors = [abs(predicted - observed) for predicted, observed in curve]
    return Metrics(
        tested=max(round(confusion_matrix.sum()), 0),
        auroc=compute_auroc(histogram),
        auroc_interval=_compute_delong_interval(histogram, histogram_std),
        accuracy=_compute_ratio(true_positive + true_negative, confusion_matrix.clip(min=0).sum()),
        balanced_accuracy=(
            None if sensitivity is None or specificity is None else (sensitivity + specificity) / 2
        ),
        sensitivity=sensitivity,
        specificity=specificity,
        precision=_compute_ratio(true_positive, true_positive + false_positive),
        f1=_compute_ratio(2 * true_positive, 2 * true_positive + false_positive + false_negative),
        brier=_compute_ratio(squared_error, counts.sum()),
        calibration_error=float(np.mean(calibration_errors)) if curve else None,
        roc_curve=_compute_roc_curve(counts),
        calibration_curve=curve,
        negative_predictive_value=_compute_ratio(true_negative, true_negative + false_negative),
        intervals={
            name: compute_wilson_interval(success_count, failure_count, confusion_std)
            for name, (success_count, failure_count) in proportions.items()
            if _compute_ratio(success_count, success_count + failure_count) is not None
        },
        decision_curve=_compute_decision_curve(counts, bins),
    )


def compute_wilson_interval(
    success_count: float, failure_count: float, noise_std: float = 0.0
) -> Interval:
    """Compute Wilson's 95% interval of a proportion, allowing for noise in both counts.

    With n trials, an observed proportion q and σ = `noise_std`, the limits are the p that solve

        (q − p)² = z² · p(1 − p) / n + (z·σ / n)² · (p² + (1 − p)²)
    """
    n = success_count + failure_count
    q, sampling_term, noise_term = success_count / n, Z_95**2 / n, (Z_95 * noise_std / n) ** 2
    quadratic, half_linear = 1 + sampling_term - 2 * noise_term, q + sampling_term / 2 - noise_term
    if quadratic <= 0:
        return 0.0, 1.0
    root = np.sqrt(max(half_linear**2 - quadratic * (q**2 - noise_term), 0))
    low, high = np.clip([(half_linear - root) / quadratic, (half_linear + root) / quadratic], 0, 1)
    return float(low), float(high)


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator >= 0.5 else None


def _compute_delong_interval(histogram: FloatArray, noise_std: float) -> Interval | None:
    """Return DeLong's 95% interval of the AUROC, widened by the noise in the counts."""
    auroc, (controls, patients) = compute_auroc(histogram), histogram
    if auroc is None or min(controls.sum(), patients.sum()) < 2:
        return None
    variance = 0.0
    for counts, placement in (
        (patients, compute_midrank_cdf(controls)),
        (controls, 1 - compute_midrank_cdf(patients)),
    ):
        squares, total = (placement - auroc) ** 2, counts.sum()
        variance += counts.clip(min=0) @ squares / (total - 1) / total
        variance += squares.sum() * (noise_std / total) ** 2
    margin = Z_95 * float(variance) ** 0.5
    return max(auroc - margin, 0.0), min(auroc + margin, 1.0)


def _compute_decision_curve(counts: FloatArray, bins: Bins) -> list[tuple[float, float, float]]:
    """Return net benefits (Vickers and Elkin 2006), taking scores as uniform within each bin."""
    if counts.sum(1).min() < 0.5:
        return []
    padded = np.pad(bins.centres, 1, mode="reflect", reflect_type="odd")
    edges, odds = (padded[1:] + padded[:-1]) / 2, DECISION_THRESHOLDS / (1 - DECISION_THRESHOLDS)
    controls, patients = counts.sum(1) / counts.sum()
    false_positives, true_positives = (
        row.sum() - np.interp(np.log(odds), edges, np.concatenate([[0], row.cumsum()]))
        for row in counts / counts.sum()
    )
    curves = np.column_stack(
        [DECISION_THRESHOLDS, true_positives - false_positives * odds, patients - controls * odds]
    )
    return [(threshold, model, treat_all) for threshold, model, treat_all in curves.tolist()]


def _compute_calibration_curve(
    counts: FloatArray, probability: FloatArray
) -> list[tuple[float, float]]:
    """Return the mean probability and the fraction of patients in groups of equal size."""
    bin_totals = counts.sum(0)
    if bin_totals.sum() < 0.5:
        return []
    ranks = np.concatenate([[0], bin_totals.cumsum()])
    edges = np.linspace(0, ranks[-1], CALIBRATION_BIN_COUNT + 1)
    predicted, observed = (
        np.diff(np.interp(edges, ranks, np.concatenate([[0], patients.cumsum()]))) / edges[1]
        for patients in (bin_totals * probability, counts[1])
    )
    return list(zip(predicted.tolist(), observed.tolist(), strict=True))


def _compute_roc_curve(counts: FloatArray) -> list[tuple[float, float]]:
    """Return the ROC curve on a uniform grid of false positive rates, not at each subject."""
    if counts.sum(1).min() < 0.5:
        return []
    fpr, tpr = (np.concatenate([[0], row[::-1].cumsum() / row.sum()]) for row in counts)
    grid = np.linspace(0, 1, ROC_POINT_COUNT)
    return [(0.0, 0.0), *zip(grid.tolist(), np.interp(grid, fpr, tpr).tolist(), strict=True)]
