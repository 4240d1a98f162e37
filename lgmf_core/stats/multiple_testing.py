"""False discovery rate control."""

import numpy as np
from scipy.special import ndtr
lazy from scipy.stats import false_discovery_control

from lgmf_core.stats.histograms import FloatArray


def adjust_p_values(p_values: FloatArray) -> FloatArray:
    """Adjust p-values of shape [hypothesis] (Benjamini and Hochberg 1995).

    For m sorted p-values, q_(i) = min_{j≥i} m · p_(j) / j. NaN marks an untested hypothesis, which
    does not count towards m.
    """
    tested_mask, q_values = ~np.isnan(p_values), np.full(len(p_values), np.nan)
    q_values[tested_mask] = false_discovery_control(p_values[tested_mask])
    return q_values


def compute_q_values(z_scores: FloatArray) -> FloatArray:
    """Adjust the two-sided p-values 2Φ(−|z|) of z-scores of shape [hypothesis]."""
    return adjust_p_values(2 * ndtr(-np.abs(z_scores)))
