"""Group differences with bounded sensitivity, for a study with differential privacy.

Subjects are compared only within their stratum, and each pair's difference is clipped to unit L2
norm. Without clipping, the estimate equals least squares with one intercept per stratum. It needs
no centring constant, and noise does not enter the covariate adjustment.

Add a subject to a stratum of m subjects, of whom a have the same label and b the other. The
fields of `PairSums` then change by at most:

    contrast               b/(m + 1) + ab/(m(m + 1)) ≤ 1
    information            1
    absolute_differences   √(1 + ¼), as the new pairs' gain and the old pairs' loss are positive
    pair_weight            ½

`PAIR_SUM_SCALES` bounds their joint norm by one. Replacing a record is a removal and an addition.
"""

from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from scipy.special import ndtr

from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.metrics import Z_95
from lgmf_core.support.serialisation import Array, Record

# The root mean square over features, in Fisher's z, at which a pair's difference is clipped.
CLIP_RMS = 0.1
PAIR_SUM_SCALES = np.sqrt(np.array([0.75, 0.06, 0.16, 0.03]) / np.array([1, 1, 1.25, 0.25]))
# information · std · √features / subjects, as measured on ABIDE's AAL networks.
TYPICAL_SIGNAL_PER_SUBJECT = 0.083


class PairSums(Record):
    """Sums over pairs within strata, each multiplied by its entry in `PAIR_SUM_SCALES`.

    Attributes:
        contrast: Σ (patient − control) / stratum size, of shape [feature].
        information: Σ 1 / stratum size over the same pairs, of shape [1].
        absolute_differences: Σ |difference| / group size over same-label pairs, of shape [feature].
        pair_weight: Σ 1 / group size over same-label pairs, of shape [1].
    """

    contrast: Array
    information: Array
    absolute_differences: Annotated[Array, Field(alias="spread")]
    pair_weight: Annotated[Array, Field(alias="pairs")]


class NoisedEstimate(NamedTuple):
    """Group differences of shape [feature]. The field names are CSV columns.

    Attributes:
        difference: Patients minus controls, in the features' unit.
        d: Cohen's d.
        low: The lower 95% limit of d. Either limit is infinite if noise hides the scale of d.
        high: The upper 95% limit of d.
        t: The test statistic, standard normal under the null hypothesis.
        p: Its two-sided p-value.
        noise_margin: The 95% margin of the noise in d. It is not a CSV column.
    """

    difference: FloatArray
    d: FloatArray
    low: FloatArray
    high: FloatArray
    t: FloatArray
    p: FloatArray
    noise_margin: FloatArray


def compute_pair_sums(
    values: FloatArray, labels: FloatArray, strata: NDArray[np.integer]
) -> PairSums:
    """Sum the clipped pairwise differences within strata.

    Args:
        values: Shape [subject, feature], in Fisher's z. Non-finite values are missing.
        labels: Shape [subject]. A subject whose label is neither 0 nor 1 is ignored.
        strata: Shape [subject].
    """
    feature_count = values.shape[1]
    scaled = np.where(np.isfinite(values), values, np.nan) / (CLIP_RMS * np.sqrt(feature_count))
    contrast, absolute_sum = np.zeros((2, feature_count))
    information, pair_weight = np.zeros((2, 1))
    for stratum in np.unique(strata):
        controls, patients = (scaled[(strata == stratum) & (labels == label)] for label in (0, 1))
        size = len(controls) + len(patients)
        for patient in patients:
            contrast += _clip_rows(patient - controls).sum(0) / size
            information += len(controls) / size
        for group in (controls, patients):
            for index, subject in enumerate(group):
                absolute_sum += np.abs(_clip_rows(subject - group[:index])).sum(0) / len(group)
                pair_weight += index / len(group)
    fields = zip(
        PairSums.model_fields,
        PAIR_SUM_SCALES,
        (contrast, information, absolute_sum, pair_weight),
        strict=True,
    )
    return PairSums(**{name: scale * total for name, scale, total in fields})


def estimate_noised_effect(sums: PairSums, noise_std: float) -> NoisedEstimate:
    """Estimate each feature's group difference, with Fieller's interval for Cohen's d.

        s = √π / 2 · absolute_differences / pair_weight    (the std, for normal values)
        d = contrast / (information · s)

    Args:
        sums: The aggregate over all sites.
        noise_std: The standard deviation of the noise in each entry of `sums`.
    """
    contrast, information, absolute_sum, pair_weight = (
        total / scale for (_, total), scale in zip(sums, PAIR_SUM_SCALES, strict=True)
    )
    contrast_noise, information_noise, absolute_noise, weight_noise = (
        noise_std / PAIR_SUM_SCALES
    ).tolist()
    absolute_sum, absolute_noise = _shrink_to_mean(absolute_sum, absolute_noise)
    errors = (information_noise, absolute_noise, weight_noise)
    floored = [
        np.maximum(*pair)
        for pair in zip((information, absolute_sum, pair_weight), errors, strict=True)
    ]
    information, absolute_sum, pair_weight = floored
    std = np.sqrt(np.pi) / 2 * absolute_sum / pair_weight
    contrast_error = np.sqrt(contrast_noise**2 + std**2 * information)
    scale_error = np.linalg.norm(
        np.broadcast_arrays(*map(np.divide, errors, floored, strict=True)), axis=0
    )
    d, t = contrast / (information * std), contrast / contrast_error
    low, high = _compute_fieller_interval(
        d, contrast_error / (information * std), np.asarray(scale_error)
    )
    difference = contrast / information * CLIP_RMS * np.sqrt(len(d))
    # Noise in the scale of d may hide noise in d, so the margin grows with it.
    noise_margin = Z_95 * contrast_noise / (information * std) * np.hypot(1, Z_95 * scale_error)
    return NoisedEstimate(difference, d, low, high, t, 2 * ndtr(-np.abs(t)), noise_margin)


def predict_noise_margin(subject_count: int, feature_count: int, noise_std: float) -> float:
    """Predict `NoisedEstimate.noise_margin` before the query, from public values."""
    signal = TYPICAL_SIGNAL_PER_SUBJECT * subject_count / np.sqrt(feature_count)
    return float(Z_95 * noise_std / PAIR_SUM_SCALES[0] / signal)


def _clip_rows(differences: FloatArray) -> FloatArray:
    filled = np.nan_to_num(differences)
    return np.asarray(filled / np.maximum(np.linalg.norm(filled, axis=1, keepdims=True), 1))


def _shrink_to_mean(values: FloatArray, noise_std: float) -> tuple[FloatArray, float]:
    """Return the empirical Bayes estimates of noised values, and their standard error."""
    signal_variance = max(float(values.var()) - noise_std**2, 0)
    shrinkage = signal_variance / (signal_variance + noise_std**2)
    error = noise_std * float(np.sqrt(shrinkage + (1 - shrinkage) / len(values)))
    return values.mean() + shrinkage * (values - values.mean()), error


def _compute_fieller_interval(
    ratio: FloatArray, error: FloatArray, relative_error: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Solve (ratio − x)² ≤ z²(error² + relative_error²·x²) for x, on the side of ratio's sign."""
    magnitude, quadratic = np.abs(ratio), 1 - (Z_95 * relative_error) ** 2
    constant = magnitude**2 - (Z_95 * error) ** 2
    numerator = magnitude + np.sqrt(np.maximum(magnitude**2 - quadratic * constant, 0))
    with np.errstate(divide="ignore", invalid="ignore"):
        lower = np.where((quadratic > 0) | (constant > 0), constant / numerator, -np.inf)
        upper = np.where(quadratic > 0, numerator / quadratic, np.inf)
    return np.where(ratio < 0, -upper, lower), np.where(ratio < 0, -lower, upper)
