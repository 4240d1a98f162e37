"""Test metrics from one noised histogram. All come from the same counts, so they agree."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from lgmf_core.stats.histograms import Bins, FloatArray
from lgmf_core.stats.metrics import Z_95, Metrics, PredictionCounts, compute_metrics
from lgmf_core.stats.noise_limits import MAX_AUROC_MARGIN, MAX_PROPORTION_MARGIN

COARSE_BIN_COUNT, FINE_BIN_COUNT = 4, 10
# The display names of the groups of metrics that are withheld together.
ROC_CURVE = "the ROC curve"
DISCRIMINATION = "sensitivity and specificity"
PREDICTIVE_VALUES = "predictive values"
CALIBRATION = "the calibration and decision curves"
CALIBRATION_ERROR = "the calibration error"
# The calibration error averages absolute errors, so noise biases it upwards.
MAX_CALIBRATION_ERROR_MARGIN = 0.04
PROPORTION_NAMES = ("sensitivity", "specificity", "accuracy", "balanced_accuracy", "f1")
EMPTY_VALUES: dict[str, dict[str, Any]] = {
    ROC_CURVE: {"auroc": None, "auroc_interval": None, "roc_curve": []},
    DISCRIMINATION: dict.fromkeys(PROPORTION_NAMES),
    PREDICTIVE_VALUES: dict.fromkeys(["precision", "negative_predictive_value"]),
    CALIBRATION: {"brier": None, "calibration_curve": [], "decision_curve": []},
    CALIBRATION_ERROR: {"calibration_error": None},
}


def compute_calibration_margin(test_count: float, noise_std: float) -> float:
    """Return the noise margin of the fraction of patients in one of `FINE_BIN_COUNT` equal bins."""
    return Z_95 * noise_std * math.sqrt(0.5) * FINE_BIN_COUNT / max(test_count, 1)


def compute_noised_metrics(
    histogram: FloatArray, bins: Bins, noise_std: float
) -> tuple[Metrics, dict[str, float]]:
    """Compute the metrics whose noise margin is within its limit.

    Args:
        histogram: Noised counts of shape [label, bin]. The upper half of the bins is above the
            decision threshold.
        bins: The logit bins of `histogram`.
        noise_std: The standard deviation of the noise in each count.

    Returns:
        The metrics, and each withheld group's noise margin over its limit, by display name.
    """
    counts, bin_count = np.stack([project_counts(row) for row in histogram]), len(bins.centres)
    confusion_matrix = counts.reshape(2, 2, -1).sum(2)
    confusion_std = noise_std * math.sqrt(bin_count / 2)
    metrics = compute_metrics(
        PredictionCounts(histogram=counts, confusion_matrix=confusion_matrix),
        bins,
        histogram_std=noise_std,
        confusion_std=confusion_std,
    )
    class_margin, decision_margin = (
        Z_95 * confusion_std * math.sqrt(0.5) / max(confusion_matrix.sum(axis).min(), confusion_std)
        for axis in (1, 0)
    )
    calibration_margin = max(compute_calibration_margin(counts.sum(), noise_std), class_margin)
    if bin_count < FINE_BIN_COUNT:  # Coarse bins support no curve, whatever their noise.
        calibration_margin = max(calibration_margin, 1.01 * MAX_PROPORTION_MARGIN)
    ratios = {
        ROC_CURVE: class_margin / MAX_AUROC_MARGIN,
        DISCRIMINATION: class_margin / MAX_PROPORTION_MARGIN,
        PREDICTIVE_VALUES: max(decision_margin, class_margin) / MAX_PROPORTION_MARGIN,
        CALIBRATION: calibration_margin / MAX_PROPORTION_MARGIN,
        CALIBRATION_ERROR: calibration_margin / MAX_CALIBRATION_ERROR_MARGIN,
    }
    withheld = {name: ratio for name, ratio in ratios.items() if ratio > 1}
    empty_values = {**EMPTY_VALUES[name] for name in withheld}
    intervals = {key: value for key, value in metrics.intervals.items() if key not in empty_values}
    return replace(metrics, intervals=intervals, **empty_values), withheld


def project_counts(counts: FloatArray) -> FloatArray:
    """Return the nearest non-negative vector with the same total. Clipping would inflate it."""
    descending = np.sort(counts)[::-1]
    shifts = (descending.cumsum() - max(float(counts.sum()), 0)) / np.arange(1, len(counts) + 1)
    return np.asarray(np.maximum(counts - shifts.max(), 0))
