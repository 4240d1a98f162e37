"""Between-site heterogeneity of effect sizes, from aggregates that reveal no site's effect."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.regression import LabelEffect

# With two sites, each could derive the other's effect from the aggregate.
MIN_HETEROGENEITY_SITES = 3


class Heterogeneity(NamedTuple):
    """Each field has shape [feature]. The last two are NaN below `MIN_HETEROGENEITY_SITES`."""

    site_count: FloatArray
    i_squared: FloatArray
    p_value: FloatArray


def compute_weighted_powers(effect: LabelEffect) -> FloatArray:
    """Compute one site's terms 1, w, w·g and w·g², where g is Hedges' g and w = 1 / Var(g).

    Returns:
        Shape [4, feature], zero where the effect is undefined.
    """
    effect = effect.apply_hedges_correction()
    weight = 1 / effect.variance
    powers = np.stack(
        [np.isfinite(weight), weight, weight * effect.cohens_d, weight * effect.cohens_d**2]
    )
    return np.asarray(np.nan_to_num(powers))


def compute_heterogeneity(powers: FloatArray) -> Heterogeneity:
    """Compute Cochran's Q test and I² (Higgins and Thompson 2002) over k sites.

        Q = Σ w·g² − (Σ w·g)² / Σ w,    I² = max(1 − (k − 1) / Q, 0)

    Args:
        powers: `compute_weighted_powers` summed over sites, of shape [4, feature].
    """
    k, weight_sum, effect_sum, square_sum = np.where(
        powers[0] >= MIN_HETEROGENEITY_SITES, powers, np.nan
    )
    q = np.maximum(square_sum - effect_sum**2 / weight_sum, 0)
    return Heterogeneity(powers[0], 1 - (k - 1) / np.maximum(q, k - 1), chdtrc(k - 1, q))
