"""Platt scaling from a histogram of validation scores."""

from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.special import expit, logit

from lgmf_core.stats.histograms import Bins, FloatArray, compute_log_loss
from lgmf_core.support.serialisation import Record

NEWTON_STEPS = 30
LABELS = np.array([[0.0], [1.0]])
# These apply to the slope per standard deviation of the scores. The penalty is a weak prior. The
# minimum preserves a model's ranking when a small validation set contradicts it by chance.
SLOPE_PENALTY = 0.5
MIN_SLOPE = 0.05
MIN_NOISED_SLOPE = 0.005  # A larger value would add noise to the personalised model's ranking.


class Calibration(Record):
    """The affine map logit = slope · score + intercept, and its validation statistics.

    Attributes:
        loss: The mean log loss.
        logit_std: The standard deviation of the logits.
        separation: The patients' mean logit minus the controls'.
    """

    slope: float
    intercept: float
    loss: float
    logit_std: Annotated[float, Field(alias="spread")]
    separation: float

    def __call__(self, scores: FloatArray) -> FloatArray:
        return np.asarray(self.slope * scores.astype(float) + self.intercept)

    def to_identity(self, loss: float) -> Calibration:
        """Return the calibration of scores that this one has already mapped to logits."""
        return self.model_copy(update={"slope": 1.0, "intercept": 0.0, "loss": loss})

    def add_separation(self, separation: float) -> Calibration:
        """Return the statistics after adding an independent logit of that separation."""
        # Calibrated normal logits with separation s have a variance of at most s + s²/4.
        logit_std = (self.logit_std**2 + separation + separation**2 / 4) ** 0.5
        update = {"separation": self.separation + separation, "logit_std": logit_std}
        return self.model_copy(update={name: float(value) for name, value in update.items()})


def fit_calibration(
    histogram: FloatArray, bins: Bins, prevalence: float, noise_std: float = 0
) -> Calibration:
    """Fit P(patient | score) = expit(slope · score + intercept) by Newton's method.

    Args:
        histogram: Validation counts of shape [label, bin].
        bins: The bins of `histogram`.
        prevalence: The fraction of patients in the training set, to which counts are reweighted.
        noise_std: The standard deviation of the noise in each count. If it is positive, the slope
            is multiplied by max(1 − Var₀(Δ) / Δ², 0), where Δ is the difference between the
            labels' mean scores and Var₀ its variance under the null hypothesis.
    """
    counts = np.maximum(histogram, 0)
    if counts.sum(1).min() < 1:
        counts = np.ones_like(counts)  # A label is absent. Uniform counts give the minimum slope.
    subject_count = float(np.maximum(histogram, 0).sum())
    fractions = counts / counts.sum(1, keepdims=True) * [[1 - prevalence], [prevalence]]
    mass = fractions.sum(0)
    score_mean = mass @ bins.centres
    score_std = float(
        np.maximum(np.sqrt(mass @ (bins.centres - score_mean) ** 2), np.diff(bins.centres).min())
    )
    design = np.stack([(bins.centres - score_mean) / score_std, np.ones_like(mass)], 1)
    penalty = np.array([SLOPE_PENALTY / max(subject_count, 1), 1e-9])

    coefficients = np.zeros(2)
    for _ in range(NEWTON_STEPS):
        probability = expit(design @ coefficients)
        gradient = design.T @ (mass * probability - fractions[1]) + penalty * coefficients
        hessian = design.T * (mass * probability * (1 - probability)) @ design + np.diag(penalty)
        coefficients -= np.clip(np.linalg.solve(hessian, gradient), -1, 1)
    delta = float(design[:, 0] @ (fractions[1] / prevalence - fractions[0] / (1 - prevalence)))
    shrinkage = 1.0
    if noise_std:
        sizes = counts.sum(1)
        null_variance = (1 / sizes + noise_std**2 * (design[:, 0] @ design[:, 0]) / sizes**2).sum()
        shrinkage = max(1 - null_variance / max(delta**2, 1e-12), 0)
    logit_std = max(shrinkage * coefficients[0], MIN_NOISED_SLOPE if noise_std else MIN_SLOPE)
    logit_mean = shrinkage * coefficients[1] + (1 - shrinkage) * logit(prevalence)
    return Calibration(
        slope=logit_std / score_std,
        intercept=logit_mean - logit_std / score_std * score_mean,
        loss=float((fractions * compute_log_loss(design @ [logit_std, logit_mean], LABELS)).sum()),
        logit_std=logit_std,
        separation=logit_std * max(shrinkage * delta, 0),
    )


def compute_uncalibrated_loss(histogram: FloatArray, bins: Bins) -> float:
    """Compute the mean log loss of a [label, bin] histogram whose scores are already logits."""
    return float(
        (histogram * compute_log_loss(bins.centres, LABELS)).sum() / np.maximum(histogram.sum(), 1)
    )
