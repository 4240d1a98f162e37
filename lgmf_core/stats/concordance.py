"""The stratified AUROC from aggregates, with bounded sensitivity and a score interval.

A stratum of m controls and k patients, with n = m + k, contributes van Elteren's statistics:

    excess = (concordant pairs − mk / 2) / n      weight = mk / n
    AUROC = ½ + Σ excess / Σ weight

Add a subject to a stratum in which a fraction u has the other label. With r = n / (n + 1) < 1, the
weight grows by r·u², and the excess changes by at most r·u(2 − u) / 2. The release holds the
excesses of K predictors divided by √K, and half the weight, so an addition or a removal changes it
by at most 1/√2. A replacement is one of each, in strata with fractions u and v. Its squared norm
is convex in the two values of r, and with a = 1 − u and b = 1 − v it is at most

    ((2 − a² − b²)² + (b − a)²(2 − a − b)²) / 4 ≤ 1

because the second term is at most c²(2 − c)² ≤ t(4 − t), for c = max(a, b) and t = a² + b².
"""

import math
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
lazy from scipy.stats import rankdata

from lgmf_core.stats.bootstrap import StratumArray
from lgmf_core.stats.histograms import FloatArray, count_concordant_pairs
from lgmf_core.stats.metrics import Z_95, Interval

CONCORDANCE_SENSITIVITY = 1.0
WEIGHT_SCALE = 0.5
# An AUROC's null variance is (1 + 1/n) / (12 · weight), and n is not released. This assumes n = 5.
NULL_VARIANCE_FACTOR = 0.1
AUROC_GRID = np.linspace(0, 1, 2001)


def compute_concordance_sums(
    scores: FloatArray, labels: FloatArray, strata: StratumArray
) -> FloatArray:
    """Return the release, of shape [predictor + 1]: each scaled excess, then the scaled weight.

    Args:
        scores: Shape [subject, predictor]. A pair with a NaN counts as a tie.
        labels: Shape [subject], 1 for patients and 0 for controls.
        strata: Shape [subject].
    """
    predictor_count = scores.shape[1]
    excesses, weight = np.zeros(predictor_count), 0.0
    for rows in pd.Series(labels).groupby(strata).indices.values():
        weight += labels[rows].sum() * (1 - labels[rows].mean())
        for index, column in enumerate(scores.T):
            known_rows = rows[~np.isnan(column[rows])]
            concordant, total = count_concordant_pairs(column[known_rows], labels[known_rows])
            excesses[index] += (concordant - total / 2) / len(rows)
    return np.append(excesses / math.sqrt(predictor_count), WEIGHT_SCALE * weight)


def compute_score_interval(auroc: float, null_variance: float) -> Interval:
    """Return the θ with (auroc − θ)² ≤ z² · 4θ(1 − θ) · `null_variance`, the variance at θ = ½.

    Unlike Wald's interval, it stays wide when a few subjects are perfectly separated.
    """
    term = 4 * Z_95**2 * null_variance
    margin = math.sqrt(max(term * auroc * (1 - auroc), 0) + term**2 / 4)
    low, high = ((auroc + term / 2 + sign * margin) / (1 + term) for sign in (-1, 1))
    return max(min(low, auroc), 0.0), min(max(high, auroc), 1.0)


def compute_difference_sums(
    scores: FloatArray, labels: FloatArray, strata: StratumArray
) -> FloatArray:
    """Return the five sums that `estimate_auroc_difference` needs. They add up across sites.

    Args:
        scores: Two predictors' scores, [subject, 2].
        labels: Shape [subject], 1 for patients and 0 for controls.
        strata: Shape [subject]. Each stratum is weighted by its size.
    """
    sums = np.zeros(5)
    for rows in pd.Series(labels).groupby(strata).indices.values():
        patient_mask = labels[rows] == 1
        if patient_mask.all() or not patient_mask.any():
            continue
        # DeLong's placements: the fraction of the other label that each subject is ordered with.
        ranks, variance_terms = rankdata(scores[rows], axis=0), np.zeros(3)
        for mask, sign in ((~patient_mask, -1), (patient_mask, 1)):
            placements = (ranks[mask] - rankdata(scores[rows[mask]], axis=0)) / (~mask).sum()
            differences = sign * (placements[:, 0] - placements[:, 1])
            variance_terms += [np.mean(differences**power) / mask.sum() for power in (2, 1, 0)]
        sums += [len(rows) * differences.mean(), len(rows), *(len(rows) ** 2 * variance_terms)]
    return sums


def estimate_auroc_difference(sums: FloatArray) -> tuple[float, Interval]:
    """Return the first predictor's stratified AUROC less the second's, with a paired 95% interval.

    Placements are centred on the overall difference, as a stratum can be too small for its own.
    """
    weighted_sum, subject_count, second_moment, first_moment, weight = sums.tolist()
    difference = weighted_sum / subject_count
    variance = second_moment - 2 * difference * first_moment + difference**2 * weight
    margin = Z_95 * math.sqrt(max(variance, 0)) / subject_count
    return difference, (max(difference - margin, -1.0), min(difference + margin, 1.0))


class NoisedConcordance(NamedTuple):
    """One predictor's noised excess and weight, with the standard deviation of each one's noise."""

    excess: float
    weight: float
    excess_std: float
    weight_std: float

    @classmethod
    def from_release(cls, values: FloatArray, noise_std: float) -> list[Self]:
        """Split an aggregate of `compute_concordance_sums` by predictor."""
        *excesses, weight = values.tolist()
        gain = math.sqrt(len(excesses))
        return [
            cls(gain * excess, weight / WEIGHT_SCALE, gain * noise_std, noise_std / WEIGHT_SCALE)
            for excess in excesses
        ]

    @property
    def noise_margin(self) -> float:
        """The 95% margin of the noise in an AUROC of ½."""
        return Z_95 * self.excess_std / max(self.weight, self.weight_std)

    @property
    def null_variance(self) -> float:
        """The variance of an AUROC of ½, from both sampling and noise."""
        return NULL_VARIANCE_FACTOR / self.weight + (self.excess_std / self.weight) ** 2

    def estimate_auroc(self) -> tuple[float, Interval]:
        """Return the AUROC and Fieller's 95% interval of it. `weight` must be positive.

        The estimate is the mean over [0, 1] under the noise's likelihood, so noise cannot put it
        at either end. The interval also covers sampling, as `compute_score_interval` does.
        """
        offsets = AUROC_GRID - 0.5
        squared_residuals = (self.excess - offsets * self.weight) ** 2
        noise_variances = self.excess_std**2 + (offsets * self.weight_std) ** 2
        deviances = squared_residuals / noise_variances
        auroc = float(np.average(AUROC_GRID, weights=np.exp((deviances.min() - deviances) / 2)))
        sampling_variances = (1 - 4 * offsets**2) * NULL_VARIANCE_FACTOR * self.weight
        accepted_mask = squared_residuals <= Z_95**2 * (noise_variances + sampling_variances)
        accepted = np.append(AUROC_GRID[accepted_mask], auroc)
        return auroc, (float(accepted.min()), float(accepted.max()))
