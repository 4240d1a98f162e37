"""Test which patient-control differences are stable across disjoint sets of subjects.

A finding is selected on the subjects that would confirm it, and the models of different folds share
most of their training subjects, so agreement alone would report noise as stable. The test therefore
uses the subjects' measurements, and corrects for every feature that could have been selected.
"""

import math
from typing import NamedTuple

import numpy as np

from lgmf_core.features.splits import IntArray
from lgmf_core.features.subjects import Mask
from lgmf_core.protocol.messages import GroupContrast
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.multiple_testing import compute_q_values

FALSE_DISCOVERY_RATE = 0.01
MIN_AGREEING_FRACTION = 0.8
MIN_SETS = 3
# A smaller variance is the rounding error of a constant feature.
MIN_VARIANCE = 1e-7


class StabilityResult(NamedTuple):
    """For each feature, the number of sets with the expected sign, and whether it is stable."""

    agreeing_set_counts: IntArray
    stable_mask: Mask


def assess_stability(contrast: GroupContrast, directions: FloatArray) -> StabilityResult:
    """Test each feature for a difference in its expected direction.

    A feature is stable if the pooled difference is significant at `FALSE_DISCOVERY_RATE`, and at
    least `MIN_AGREEING_FRACTION` of the sets agree in sign.

    Args:
        contrast: Cross-products of shape [set, feature], and null variances of shape [feature].
        directions: Shape [feature]. Positive where the feature should be higher in patients.
    """
    signed_products = contrast.cross_products * np.sign(directions)
    varying_mask = contrast.null_variance > MIN_VARIANCE
    z_scores = signed_products.sum(0) / np.sqrt(
        np.where(varying_mask, contrast.null_variance, np.inf)
    )
    significant_mask = (compute_q_values(z_scores) <= FALSE_DISCOVERY_RATE) & (z_scores > 0)
    agreeing_set_counts = (signed_products > 0).sum(0)
    agreeing_mask = agreeing_set_counts >= compute_min_agreeing_sets(len(signed_products))
    return StabilityResult(agreeing_set_counts, significant_mask & agreeing_mask)


def compute_min_agreeing_sets(set_count: int) -> int:
    return math.ceil(MIN_AGREEING_FRACTION * set_count)
