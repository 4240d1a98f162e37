"""Components: K groups of covarying regions, which are the nodes of a scan's graph.

A basis U has shape [R, K] and orthonormal columns. A pair is an entry of a [K, K] upper triangle.
"""

import functools
import math

import torch
from torch import Tensor

VARIMAX_STEPS = 40
WHITENING_FLOOR = 0.1


def fit_component_basis(mean_connectivity: Tensor, component_count: int) -> Tensor:
    """Return the leading eigenvectors of an [R, R] matrix after varimax rotation, [R, K].

    The rotation makes each component load on few regions, mostly with a positive sign.
    """
    eigenvectors = torch.linalg.eigh(mean_connectivity.double()).eigenvectors[:, -component_count:]
    basis: Tensor = eigenvectors
    for _ in range(VARIMAX_STEPS):
        gradient = eigenvectors.T @ (basis**3 - basis * basis.square().mean(0))
        left, _, right = torch.linalg.svd(gradient)
        basis = eigenvectors @ left @ right
    return (basis * (basis**3).sum(0).sign().add(0.5).sign()).float()


@functools.cache
def get_pair_indices(component_count: int) -> Tensor:
    """Return the row and column of each pair, [2, pair]. The diagonal is included."""
    return torch.triu_indices(component_count, component_count)


def flatten_pairs(matrices: Tensor) -> Tensor:
    """Flatten symmetric matrices [..., K, K] to [..., pair], preserving the Frobenius norm."""
    rows, columns = get_pair_indices(matrices.shape[-1]).to(matrices.device)
    return matrices[..., rows, columns] * torch.where(rows == columns, 1, 2**0.5)


def unflatten_pairs(pairs: Tensor, component_count: int) -> Tensor:
    """Invert `flatten_pairs`."""
    rows, columns = get_pair_indices(component_count)
    indices = torch.empty(component_count, component_count, dtype=torch.long)
    indices[rows, columns] = indices[columns, rows] = torch.arange(len(rows))
    return (pairs / torch.where(rows == columns, 1, 2**0.5).to(pairs))[..., indices]


def whiten_windows(windows: Tensor) -> Tensor:
    """Concatenate windows [B, window, point, K] to X [B, time, K], and return X (XᵀX + εI)^-½.

    This removes each scan's static connectivity. ε is `WHITENING_FLOOR` of the mean eigenvalue.
    """
    series = windows.flatten(1, 2)
    gram, node_count = series.mT @ series, series.shape[-1]
    floor = WHITENING_FLOOR * gram.diagonal(dim1=1, dim2=2).mean(1) + 1e-6
    regularised = gram + torch.diag_embed(floor[:, None].expand(-1, node_count))
    return series @ _compute_inverse_roots(regularised, node_count * (1 + 1 / WHITENING_FLOOR))


def _compute_inverse_roots(matrices: Tensor, max_condition: float) -> Tensor:
    """Compute A^-½ of positive definite [B, K, K] matrices by coupled Newton-Schulz iteration.

    `eigh` can fail to converge on one scan, which would reveal it. A fixed number of matrix
    products cannot fail.

    Args:
        matrices: A.
        max_condition: A bound on each trace over its smallest eigenvalue.
    """
    identity = torch.eye(matrices.shape[-1]).to(matrices).expand_as(matrices)
    norms = torch.linalg.matrix_norm(matrices, keepdim=True)
    root, inverse_root = matrices / norms, identity
    # A step multiplies a small eigenvalue by 9/4. Near 1, convergence is quadratic.
    for _ in range(math.ceil(math.log(max_condition, 9 / 4)) + 4):
        step = torch.baddbmm(identity, inverse_root, root, beta=1.5, alpha=-0.5)
        root, inverse_root = root @ step, step @ inverse_root
    result: Tensor = inverse_root * norms.rsqrt()
    return result


def compute_segment_std(series: Tensor, segment_length: int) -> Tensor:
    """Return the standard deviation of the correlation matrix over segments of a scan.

    Args:
        series: Shape [B, time, K].
        segment_length: Samples per segment.

    Returns:
        Shape [B, K, K], zero on the diagonal.
    """
    usable_length = series.shape[1] // segment_length * segment_length
    segments = normalise_length(series[:, :usable_length].unflatten(1, (-1, segment_length)), 2)
    correlations = segments.mT @ segments
    variance = correlations.square().mean(1) - correlations.mean(1).square()
    off_diagonal = 1 - torch.eye(series.shape[-1], device=series.device)
    return variance.clamp(min=1e-8).sqrt() * off_diagonal


def compute_variability(series: Tensor, segment_length: int) -> Tensor:
    """Flatten `compute_segment_std` to pairs, relative to the scan's mean.

    Subtracting the mean removes the effect of the scan's length and smoothness.

    Args:
        series: The output of `whiten_windows`, [B, time, K].
        segment_length: Samples per segment.

    Returns:
        Shape [B, pair], zero on the diagonal.
    """
    std = compute_segment_std(series, segment_length)
    off_diagonal = 1 - torch.eye(series.shape[-1], device=series.device)
    mean_std = (std * off_diagonal).sum((1, 2), keepdim=True) / off_diagonal.sum()
    return flatten_pairs((std - mean_std) * off_diagonal)


def normalise_length(values: Tensor, dim: int) -> Tensor:
    """Scale to unit norm along `dim`. A zero vector stays zero and has a zero gradient."""
    squared_norm = values.square().sum(dim, keepdim=True)
    return values * ((squared_norm > 1e-10) * squared_norm.clamp(min=1e-10).rsqrt())
