"""Features of a single scan. No function here depends on another subject's data.

An edge is a pair of regions. Edges are ordered as the upper triangle of a matrix, row by row.
"""

import functools
import logging
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lgmf_core.models.inputs import Windowing

log = logging.getLogger(__name__)

SHRINKAGE = 0.1
MAX_CORRELATION = 0.999


def standardise_series(series: Tensor) -> tuple[Tensor, Tensor]:
    """Z-score each region of a [time, region] series.

    Returns:
        The z-scores, zero in a constant (missing) region, and the [region] standard deviations.
    """
    centred = series.to(torch.double, copy=True)
    centred -= centred.mean(0)
    std = centred.square().mean(0).sqrt()
    return (centred / std.where(std > 0, torch.inf)).float(), std.float()


def normalise_volumes(z_scores: Tensor) -> Tensor:
    """Scale each row of [time, region] to unit norm, so that a motion spike counts as one volume.

    Returns:
        The scaled series, z-scored again.
    """
    return standardise_series(normalize(z_scores))[0]


def compute_correlation(z_scores: Tensor) -> Tensor:
    """Compute Pearson's C = ZᵀZ / T from z-scores Z of shape [T, region]."""
    return z_scores.T @ z_scores / len(z_scores)


def compute_edges(correlation: Tensor, measure: str, z_scores: Tensor | None = None) -> Tensor:
    """Compute a scan's connectivity features.

    The matrix square root damps the few strong modes that all edges share, as tangent-space
    measures do, but needs no group mean. Shrinkage keeps it stable for scans with fewer time
    points than regions.

    Args:
        correlation: C, of shape [region, region].
        measure: "correlation" selects atanh(C). Any other value selects ((1 − s)·C + s·I)^½, where
            s = `SHRINKAGE`.
        z_scores: The [time, region] series behind C. It speeds up the root of a short scan.

    Returns:
        Shape [edge]. If the root cannot be computed, every edge is NaN, which means missing.
    """
    if measure == "correlation":
        return _extract_edges(correlation).clamp(-MAX_CORRELATION, MAX_CORRELATION).atanh()
    # With fewer time points than regions, ZZᵀ is smaller than C and has the same eigenvalues.
    short_series = z_scores if z_scores is not None and len(z_scores) < len(correlation) else None
    eigenvalues, eigenvectors = _decompose_symmetric_matrix(
        correlation if short_series is None else short_series @ short_series.T / len(short_series)
    )
    # A matrix that a site stored, rounded or averaged over runs can have negative eigenvalues.
    roots = ((1 - SHRINKAGE) * eigenvalues.clamp(min=0) + SHRINKAGE).sqrt()
    if short_series is not None:
        # Off the diagonal, eigenvalue λ has weight root − √s. These vectors have squared norm λ.
        eigenvectors = short_series.T @ eigenvectors / len(short_series) ** 0.5
        roots = (1 - SHRINKAGE) / (roots + SHRINKAGE**0.5)
    return _extract_edges((eigenvectors * roots) @ eigenvectors.T)


def compute_fisher_z(correlation: Tensor) -> Tensor:
    """Compute atanh(C) as [edge], for the effect tables. Edges of a missing region are NaN."""
    region_mask = correlation.diagonal() > 0
    return compute_edges(
        correlation.where(region_mask & region_mask[:, None], torch.nan), "correlation"
    )


def compute_amplitude(std: Tensor) -> Tensor:
    """Compute log(std) minus its median over regions, as [region]. A missing region is NaN."""
    log_std = std.where(std > 0, torch.nan).log()
    return log_std - log_std.nanmedian()


def compute_smoothness(z_scores: Tensor, std: Tensor) -> Tensor:
    """Compute the lag-1 autocorrelation minus its mean, as [region]. A missing region is NaN."""
    autocorrelation = (z_scores[1:] * z_scores[:-1]).mean(0).where(std > 0, torch.nan)
    return autocorrelation - autocorrelation.nanmean()


def extract_windows(
    z_scores: Tensor, windowing: Windowing, repetition_time: float | None
) -> Tensor:
    """Resample evenly spaced windows of a scan by linear interpolation.

    Args:
        z_scores: Shape [time, region].
        windowing: The number of windows, and each one's points and duration.
        repetition_time: In seconds. If it is None, the points are consecutive volumes.

    Returns:
        Shape [window, point, region], for a scan of any length.
    """
    last_index = len(z_scores) - 1
    stride = windowing.seconds / repetition_time / windowing.points if repetition_time else 1.0
    span = min(stride * (windowing.points - 1), last_index)
    starts = torch.linspace(0, last_index - span, windowing.windows).floor()
    times = starts[:, None] + torch.linspace(0, span, windowing.points)
    indices = times.long().clamp(max=last_index - 1)
    return torch.lerp(z_scores[indices], z_scores[indices + 1], (times - indices)[..., None])


@functools.cache
def get_edge_indices(region_count: int) -> Tensor:
    """Return each edge's row and column, of shape [2, edge]."""
    return torch.triu_indices(region_count, region_count, 1)


def convert_edges_to_matrices(edges: Tensor, region_count: int) -> Tensor:
    """Convert [..., edge] to symmetric [..., region, region] with a zero diagonal."""
    padded = torch.nn.functional.pad(edges, (1, 0))
    indices = _get_edge_lookup(region_count).to(edges.device).expand(*edges.shape[:-1], -1)
    return padded.gather(-1, indices).view(*edges.shape[:-1], region_count, region_count)


def sum_edge_directions(matrices: Tensor) -> Tensor:
    """Convert A of shape [..., region, region] to the edges of A + Aᵀ, of shape [..., edge]."""
    return _extract_edges(matrices + matrices.mT)


def _decompose_symmetric_matrix(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return eigenvalues and eigenvectors, or NaNs: an exception would reveal this scan."""
    for dtype in (matrix.dtype, torch.double):
        with suppress(torch.linalg.LinAlgError):  # type: ignore[attr-defined]
            eigenvalues, eigenvectors = torch.linalg.eigh(matrix.to(dtype))
            return eigenvalues.to(matrix), eigenvectors.to(matrix)
    log.warning("A scan's eigendecomposition failed, so its connectivity is treated as missing.")
    return torch.full_like(matrix[0], torch.nan), torch.full_like(matrix, torch.nan)


def _extract_edges(matrices: Tensor) -> Tensor:
    indices = _get_flat_edge_indices(matrices.shape[-1]).to(matrices.device)
    return matrices.flatten(-2).gather(-1, indices.expand(*matrices.shape[:-2], -1))


@functools.cache
def _get_flat_edge_indices(region_count: int) -> Tensor:
    rows, columns = get_edge_indices(region_count)
    return torch.add(columns, rows, alpha=region_count)


@functools.cache
def _get_edge_lookup(region_count: int) -> Tensor:
    """Return the 1-based edge index of each flattened matrix entry, or 0 on the diagonal."""
    rows, columns = get_edge_indices(region_count)
    lookup = torch.zeros(region_count, region_count, dtype=torch.long)
    lookup[rows, columns] = lookup[columns, rows] = torch.arange(1, len(rows) + 1)
    return lookup.flatten()
