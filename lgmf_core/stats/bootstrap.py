"""Stratified AUROC and its confidence intervals, from individual scores.

Only pairs within one stratum, such as one fold of one scanner, are compared:

    AUROC = Σ_s n_s · AUROC_s / Σ_s n_s

over the strata s that contain both labels, where n_s is the number of subjects.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.metrics import Z_95

RESAMPLE_COUNT = 1000

type StratumArray = NDArray[np.generic]  # One stratum name or index per subject.


class IntervalEstimate(NamedTuple):
    """A point estimate and its 95% interval. Both are None if no stratum has both labels."""

    value: float | None
    interval: tuple[float, float] | None


def encode_strata(*columns: ArrayLike) -> StratumArray:
    """Return one index per subject, which is equal where the subjects agree in every column."""
    codes, _ = pd.MultiIndex.from_arrays([np.asarray(column) for column in columns]).factorize()
    return np.asarray(codes)


def draw_bootstrap_weights(subject_count: int) -> FloatArray:
    """Draw Poisson bootstrap weights of shape [draw, subject]. Draw 0 is the original sample."""
    weights = np.random.default_rng(0).poisson(size=(RESAMPLE_COUNT + 1, subject_count))
    weights[0] = 1
    return weights.astype(float)


def compute_resampled_aurocs(
    scores: FloatArray, labels: FloatArray, strata: StratumArray, weights: FloatArray
) -> FloatArray:
    """Compute the stratified AUROC of each bootstrap draw.

    Args:
        scores: Shape [subject].
        labels: Shape [subject], 1 for patients and 0 for controls.
        strata: Shape [subject].
        weights: Shape [draw, subject]. Use the same weights for a paired comparison of scores.

    Returns:
        Shape [draw], NaN where no stratum has both labels.
    """
    auroc_sum, size_sum = np.zeros(len(weights)), np.zeros(len(weights))
    for controls, patients in _split_strata_by_label(labels, strata):
        controls = controls[scores[controls].argsort()]
        cumulative = np.pad(weights[:, controls].cumsum(1), [(0, 0), (1, 0)])
        ranks = [
            scores[controls].searchsorted(scores[patients], side) for side in ("left", "right")
        ]
        concordant = (
            (cumulative[:, ranks[0]] + cumulative[:, ranks[1]]) / 2 * weights[:, patients]
        ).sum(1)
        counts = cumulative[:, -1], weights[:, patients].sum(1)
        size = (counts[0] + counts[1]) * (np.minimum(*counts) > 0)
        auroc_sum += size * concordant / np.maximum(counts[0] * counts[1], 1)
        size_sum += size
    return auroc_sum / np.where(size_sum > 0, size_sum, np.nan)


def compute_percentile_interval(resampled: FloatArray) -> IntervalEstimate:
    """Return draw 0 of a statistic of shape [draw], with the other draws' central 95% range."""
    if np.isnan(resampled[0]):
        return IntervalEstimate(None, None)
    low, high = np.nanpercentile(resampled[1:], [2.5, 97.5])
    return IntervalEstimate(float(resampled[0]), (float(low), float(high)))


def estimate_small_sample_auroc(
    scores: FloatArray, labels: FloatArray, strata: StratumArray
) -> IntervalEstimate:
    """Estimate the stratified AUROC with a score interval, from arrays of shape [subject].

    The interval contains each θ with |θ − AUROC| ≤ 1.96 · SE(θ). A stratum of m controls and n
    patients has Hanley and McNeil's variance, with the two group sizes averaged:

        SE(θ)² = θ(1 − θ) · (1 + ((m + n)/2 − 1) · ((1 − θ)/(2 − θ) + θ/(1 + θ))) / (mn)

    Unlike a bootstrap interval, it stays wide when a few subjects are perfectly separated.
    """
    [auroc] = compute_resampled_aurocs(scores, labels, strata, np.ones((1, len(scores))))
    if np.isnan(auroc):
        return IntervalEstimate(None, None)
    m, n = np.array(
        [[len(rows) for rows in groups] for groups in _split_strata_by_label(labels, strata)]
    ).T
    theta = np.linspace(0, 1, 2001)[:, None]
    shape_term = (1 - theta) / (2 - theta) + theta / (1 + theta)
    variances = theta * (1 - theta) * (1 + ((m + n) / 2 - 1) * shape_term) / (m * n)
    standard_errors = np.sqrt(variances @ ((m + n) / (m + n).sum()) ** 2)
    accepted = np.append(theta[np.abs(theta[:, 0] - auroc) <= Z_95 * standard_errors], auroc)
    return IntervalEstimate(float(auroc), (float(accepted.min()), float(accepted.max())))


def _split_strata_by_label(
    labels: FloatArray, strata: StratumArray
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield the control rows and patient rows of each stratum that has both."""
    for rows in pd.Series(labels).groupby(strata).indices.values():
        if 0 < labels[rows].mean() < 1:
            yield rows[labels[rows] == 0], rows[labels[rows] == 1]
