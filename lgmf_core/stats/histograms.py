"""Score histograms. Scores leave a site only as bin counts, which are additive across sites."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import field_validator

from lgmf_core.support.serialisation import Array, Record

MAX_BINS = 4096

type FloatArray = NDArray[np.floating[Any]]


class Bins(Record):
    """Histogram bins, defined by their ascending centres. A score falls in the nearest bin."""

    centres: Array

    @field_validator("centres")
    @classmethod
    def _validate_centres(cls, centres: FloatArray) -> FloatArray:
        """With unsorted centres, a subject's bin could depend on the previous subject's score."""
        if centres.ndim != 1 or not 0 < len(centres) <= MAX_BINS:
            raise ValueError(
                f"the bins' centres have shape {centres.shape}; expected (1,) to ({MAX_BINS},)"
            )
        centres = centres.astype(float)
        if not (np.abs(centres) < 1e30).all() or (np.diff(centres) < 0).any():
            raise ValueError("the bins' centres must be within ±1e30 and in ascending order")
        return centres

    @classmethod
    def from_sinh_grid(cls, bin_count: int, *, linear_range: float, limit: float) -> Bins:
        """Build bins that are about uniform within ±`linear_range` and widen out to ±`limit`."""
        end = np.arcsinh(limit / linear_range)
        return cls(centres=linear_range * np.sinh(np.linspace(-end, end, bin_count)))

    def count_scores(
        self, scores: FloatArray, labels: FloatArray, weights: FloatArray | None = None
    ) -> FloatArray:
        """Return [label, bin] counts. A subject adds 1 or their weight, even with a NaN score."""
        bin_count = len(self.centres)
        indices = np.searchsorted((self.centres[1:] + self.centres[:-1]) / 2, np.nan_to_num(scores))
        counts = np.bincount(
            labels.astype(int) * bin_count + indices, weights, minlength=2 * bin_count
        )
        return counts.reshape(2, bin_count).astype(float)


def denoise_histogram(histogram: FloatArray, noise_std: float) -> FloatArray:
    """Zero each bin of a [label, bin] histogram whose total is under 2√2 · `noise_std`.

    Noise alone could fill such a bin, and in the tails it would have high leverage on a fit.
    """
    return np.asarray(histogram * (histogram.sum(0) >= 2 * np.sqrt(2) * noise_std))


def compute_auroc(histogram: FloatArray) -> float | None:
    """Compute AUROC = P(patient's score > control's) + ½ P(tie) from [label, bin] counts.

    Returns:
        None if either label is absent.
    """
    controls, patients = histogram
    if min(controls.sum(), patients.sum()) < 0.5:
        return None
    return float(np.clip(patients @ compute_midrank_cdf(controls) / patients.sum(), 0, 1))


def compute_midrank_cdf(counts: FloatArray) -> FloatArray:
    """Compute F_i = (Σ_{j<i} c_j + c_i / 2) / Σ_j c_j from counts c of shape [bin]."""
    cdf: FloatArray = (counts.cumsum() - counts / 2) / counts.sum()
    return cdf


def count_concordant_pairs(scores: FloatArray, labels: FloatArray) -> FloatArray:
    """Count the patient-control pairs in which the patient scores higher. Ties count half.

    Returns:
        Shape [2]: the concordant pairs and all pairs. Their ratio is the AUROC.
    """
    controls, patients = np.sort(scores[labels == 0]), scores[labels == 1]
    ranks = np.searchsorted(controls, patients, "left") + controls.searchsorted(patients, "right")
    return np.array([ranks.sum() / 2, len(controls) * len(patients)])


def compute_log_loss(logits: FloatArray, labels: FloatArray) -> FloatArray:
    """Compute log(1 + exp(logit)) − label · logit elementwise, with broadcasting."""
    losses: FloatArray = np.logaddexp(0, logits) - labels * logits
    return losses
