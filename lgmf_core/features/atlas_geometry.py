"""Check a site's region order against its atlas's geometry, without any other site's data.

In a brain, a region is most strongly connected to its neighbours and to its mirror image. The
geometric fit is the correlation, over edges, between mean connectivity and that expectation.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.distance import cdist
from scipy.special import ndtri

from lgmf_core.cohort.problems import Problems
from lgmf_core.cohort.site_data import ScanArray, SiteData
from lgmf_core.regions.atlas import Atlas
from lgmf_core.regions.naming import Regions, resolve_regions
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.errors import LgmfError

# No import here may load torch, which would slow down `check`.
type IntArray = NDArray[np.intp]

SHRINKAGE = 0.1
LENGTH_SCALE_MM, HOMOTOPIC_WEIGHT = 15, 0.5
MIN_REGION_COUNT = 50  # With fewer regions, a centroid says too little about adjacency.
# Three of ABIDE's scans fit at 0.39 or more, and a single one at 0.27 or more.
MIN_FIT, MIN_SCANS_FOR_FIT = 0.3, 3
MIN_FIT_RATIO = 1.1  # Of another order's fit to the declared order's.
# How far, in standard deviations, a typical region's strongest edge exceeds that of Gaussian
# noise. Brains reach 0.75 or more in any region order, and noise and factor models about 0.2.
MIN_PEAK_EXCESS = 0.6
MAX_SAMPLED_SCANS = 64


def check_atlas_geometry(site: SiteData, label_tables: Mapping[str, Regions] | None = None) -> None:
    """Raise `LgmfError` with the first of `list_geometry_problems`, if there is any."""
    if problems := list_geometry_problems(site, label_tables):
        raise LgmfError(str(problems[0]))


def list_geometry_problems(
    site: SiteData, label_tables: Mapping[str, Regions] | None = None
) -> Problems:
    """Return an error for each atlas whose scans are of brains, but not in its region order.

    Args:
        site: The site. Nothing is checked if it has confirmed `connectivity`.
        label_tables: Label tables by atlas, which take precedence over the bundled ones. An atlas
            without known positions is not checked.
    """
    problems = Problems()
    for name, scans in site.series.items():
        if not scans or "connectivity" in site.confirmed_checks:
            continue
        atlas = Atlas(region_count=scans[0].shape[1], region_names=site.regions[name])
        tables = {key: table for key, table in (label_tables or {}).items() if key == name}
        try:
            regions = resolve_regions({name: atlas}, tables)[name]
        except LgmfError:  # Planning reports a label table that does not match the atlas.
            continue
        if sum(bool(region.position) for region in regions) < MIN_REGION_COUNT:
            continue
        scans = scans[:: -(-len(scans) // MAX_SAMPLED_SCANS)]
        connectivity = _compute_mean_connectivity(scans, name in site.connectivity_only)
        if cause := diagnose_region_order(connectivity, regions, len(scans)):
            problems.add_error(
                site.name,
                f"its connectivity in {name} does not follow the atlas's geometry. The likely "
                f"cause is region order: {cause}",
                "Export the regions in the atlas's order, or name each one in a header. If the "
                "data is correct, write `confirmed: [connectivity]` in site.yaml",
            )
    return problems


def diagnose_region_order(
    connectivity: FloatArray, regions: Regions, scan_count: int
) -> str | None:
    """Describe the fault in the order of a [region, region] matrix, or return None if it has none.

    Simulated data has no geometry in any order, so a poor fit alone is no evidence of a fault.
    """
    positions = np.array([region.position or (np.nan,) * 3 for region in regions])
    expected = np.exp(-cdist(positions, positions) / LENGTH_SCALE_MM)
    expected += HOMOTOPIC_WEIGHT * np.exp(
        -cdist(positions, positions * (-1, 1, 1)) / LENGTH_SCALE_MM
    )
    fit = _compute_fit(connectivity, expected)
    best_fit, cause = max(
        (_compute_fit(connectivity, expected[np.ix_(order, order)]), cause)
        for cause, order in _iter_common_orders(regions, positions[:, 0])
    )
    if best_fit > max(MIN_FIT, MIN_FIT_RATIO * fit):
        return f"the columns seem to be {cause}"
    if fit < MIN_FIT and scan_count >= MIN_SCANS_FOR_FIT and _has_local_peaks(connectivity):
        return f"connectivity correlates with proximity at {fit:.2f}, below the limit of {MIN_FIT}"
    return None


def _compute_mean_connectivity(scans: Sequence[ScanArray], are_matrices: bool) -> FloatArray:
    """Return the matrix root of the mean correlation, which is insensitive to the global signal."""
    total = np.zeros((scans[0].shape[1],) * 2)
    for scan in scans:
        if are_matrices:
            total += scan
        else:
            norms = np.linalg.norm(scan.astype(float), axis=0)
            normalised = scan / np.where(norms > 0, norms, np.inf)
            total += normalised.T @ normalised
    eigenvalues, eigenvectors = np.linalg.eigh(total / len(scans))
    roots = np.sqrt((1 - SHRINKAGE) * eigenvalues.clip(0) + SHRINKAGE)
    observed_mask = total.diagonal() > 0
    edge_mask = np.outer(observed_mask, observed_mask) & ~np.eye(len(total), dtype=bool)
    return np.where(edge_mask, (eigenvectors * roots) @ eigenvectors.T, np.nan)


def _iter_common_orders(regions: Regions, x: FloatArray) -> Iterator[tuple[str, IntArray]]:
    """Yield common faults, each with the index of the region that every column then holds."""
    indices = np.arange(len(regions))
    for start in (0, 1):
        yield "sorted as text (1, 10, 100, ...)", np.argsort((indices + start).astype(str))
    yield "sorted by name", np.argsort([region.name.casefold() for region in regions])
    yield "reversed", indices[::-1]
    yield "grouped by hemisphere", np.argsort(x > 0, kind="stable")
    yield "grouped by hemisphere", np.r_[indices[::2], indices[1::2]]
    yield "alternating between hemispheres", np.argsort(np.r_[indices[::2], indices[1::2]])
    for shift in (-2, -1, 1, 2):
        yield f"shifted by {abs(shift)}", np.roll(indices, shift)


def _compute_fit(connectivity: FloatArray, expected: FloatArray) -> float:
    edge_mask = np.isfinite(connectivity + expected)
    if edge_mask.sum() < MIN_REGION_COUNT**2 / 2:
        return 0
    first, second = (
        values[edge_mask] - values[edge_mask].mean() for values in (connectivity, expected)
    )
    return float(first @ second / (np.linalg.norm(first) * np.linalg.norm(second) + 1e-12))


def _has_local_peaks(connectivity: FloatArray) -> bool:
    """Return whether most regions have a few very strong edges, as in a brain in any order."""
    rows = connectivity[np.isfinite(connectivity).any(1)]
    if len(rows) < MIN_REGION_COUNT:
        return False
    peaks = (np.nanmax(rows, 1) - np.nanmean(rows, 1)) / (np.nanstd(rows, 1) + 1e-9)
    return bool(np.median(peaks) > ndtri(0.5 ** (1 / len(rows))) + MIN_PEAK_EXCESS)
