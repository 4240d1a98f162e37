"""Detect a site whose regions are in a different order from the study's, even without headers.

All valid scans share one pattern of strong edges, however they were denoised. If a site's scans are
similar to each other but not to that pattern, its columns are permuted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.site_findings import SiteCheckError
from lgmf_core.features.subjects import Subjects
from lgmf_core.privacy.mechanisms import normalise_rows

# A fraction of the expected similarity. ABIDE's sites exceed 0.8, and permuted ones give about 0.
MIN_SIMILARITY_FRACTION = 0.45
CRITICAL_Z = 5
# The mean cosine of two scans is 0.25 to 0.5 at a real site, and 0 for noise.
MAX_NOISE_COSINE, MIN_REFERENCE_POWER = 0.02, 0.05
MIN_EDGES_FOR_NOISE = 400


class RegionOrderError(SiteCheckError):
    def __init__(self, site: str, atlas: str) -> None:
        description = (
            f"its connectivity in {atlas} is dissimilar to the study's. The likely cause is region "
            "order, or else noise in place of regional signals. Export the regions in the same "
            "order as the study's sites, with the same atlas."
        )
        super().__init__(site, description, "connectivity")


class _EdgePattern(NamedTuple):
    """A [edge] mean, with the parts of its squared norm that are due to signal and to noise."""

    mean: Tensor
    signal_power: float
    noise_power: float


def check_region_order(
    site: str,
    subjects: Subjects,
    global_statistics: GlobalStatistics,
    training_count: float,
    *,
    rejects_noise: bool = False,
) -> None:
    """Compare a site's mean connectivity in each atlas with that of the other sites.

    Args:
        site: The site's name, for the error message.
        subjects: The site's subjects.
        global_statistics: The source of the global mean connectivity.
        training_count: The number of this site's subjects in the global mean. Their contribution
            is subtracted, because it resembles the site's scans in any region order.
        rejects_noise: Whether to also reject scans that share no pattern, if the study's do.

    Raises:
        RegionOrderError: If the similarity is significantly below its expected value.
    """
    site_fraction = training_count / global_statistics.subject_count
    for atlas in subjects.windows if len(subjects) > 1 else ():
        edges = subjects.blocks[f"{atlas}/edges"]
        parameters = global_statistics.combat_parameters[f"{atlas}/edges"]
        global_mean, (scan_count, edge_count) = torch.tensor(parameters.mean), edges.shape
        site_mean = torch.zeros(edge_count)
        for scan in edges.split(1):  # Normalising all rows at once would copy a large block.
            site_mean += normalise_rows(scan)[0] / scan_count
        # The mean cosine similarity of two different scans.
        cosine = (scan_count * float(site_mean @ site_mean) - 1) / (scan_count - 1)
        shrinkage = global_statistics.shrinkage.get(atlas)
        if shrinkage == 0 or site_fraction > 0.99:
            continue

        # Estimate the other sites' mean: exactly, or from a noised mean of unit-norm rows.
        subject_count = global_statistics.subject_count
        if shrinkage is None:
            other_mean = global_mean - site_fraction * edges.mean(0)
            noise_power = float((parameters.scale**2).sum()) * (1 - site_fraction) / subject_count
            pattern = _estimate_pattern(other_mean, noise_power, fallback_power=0)
            scan_power = float((parameters.mean**2 + parameters.scale**2).sum())
        else:
            other_mean = global_mean / shrinkage - site_fraction * site_mean
            noise_power = (1 - shrinkage) * float(global_mean @ global_mean) / shrinkage**2
            # Noise can hide the norm of the other sites' signal. This site's then replaces it.
            margin = global_statistics.subject_count_margin / subject_count
            other_fraction = max(1 - site_fraction - margin, 0)
            pattern = _estimate_pattern(other_mean, noise_power, other_fraction**2 * cosine)
            scan_power = 1
        if cosine >= CRITICAL_Z / math.sqrt(edge_count):
            is_faulty = _is_dissimilar(site_mean, cosine, scan_count, pattern)
        else:
            is_faulty = (
                rejects_noise
                and cosine < MAX_NOISE_COSINE
                and edge_count >= MIN_EDGES_FOR_NOISE
                and pattern.signal_power > MIN_REFERENCE_POWER * scan_power
            )
        if is_faulty:
            raise RegionOrderError(site, atlas)


def _estimate_pattern(mean: Tensor, noise_power: float, fallback_power: float) -> _EdgePattern:
    """Centre `mean`. Its signal power is a lower bound or, if plausible, `fallback_power`."""
    centred = mean - mean.mean()
    total_power, relative_error = float(centred @ centred), math.sqrt(2 / len(mean))
    lower_bound = max(total_power - noise_power * (1 + CRITICAL_Z * relative_error), 0)
    upper_bound = total_power - noise_power * (1 - relative_error)
    return _EdgePattern(centred, max(lower_bound, min(fallback_power, upper_bound)), noise_power)


def _is_dissimilar(
    site_mean: Tensor, cosine: float, scan_count: int, pattern: _EdgePattern
) -> bool:
    """Test whether site_mean · pattern.mean is both far and significantly below its expectation."""
    other_mean, signal_power, noise_power = pattern
    expected = math.sqrt(cosine * signal_power)
    variance = cosine * noise_power + (1 - cosine) / scan_count * (noise_power + signal_power)
    standard_error = math.sqrt(variance / len(site_mean))
    critical_value = min(MIN_SIMILARITY_FRACTION * expected, expected - CRITICAL_Z * standard_error)
    return critical_value > 0 and float(site_mean @ other_mean) < critical_value
