"""Solve (A + λI)w = b for every λ at once, given only aggregated matrix-vector products Av."""

import numpy as np

from lgmf_core.stats.histograms import FloatArray


class KrylovSolver:
    """The Lanczos method with full reorthogonalisation, on a batch of problems.

    With the orthonormal Krylov basis V, the solution is w = ‖b‖ · V (VᵀAV + λI)⁻¹ e₁. V does not
    depend on λ, so additional penalties need no additional aggregation rounds.

    Args:
        right_hand_sides: b, of shape [problem, feature].
    """

    def __init__(self, right_hand_sides: FloatArray) -> None:
        self._rhs_norms = np.linalg.norm(right_hand_sides, axis=1)
        self._basis = [_normalise_directions(right_hand_sides)]
        self._projected_matrix = np.zeros((len(right_hand_sides), 0, 0))
        self._remainder_norms: FloatArray = np.ones(len(right_hand_sides))

    @property
    def directions(self) -> FloatArray:
        """The [problem, feature] vectors v whose products Av are needed next."""
        return self._basis[-1]

    def extend_basis(self, products: FloatArray) -> None:
        """Take one Lanczos step, given the products Av of `directions`."""
        projections = np.stack([np.vecdot(vector, products) for vector in self._basis], 1)
        self._projected_matrix = np.pad(self._projected_matrix, [(0, 0), (0, 1), (0, 1)])
        self._projected_matrix[:, -1], self._projected_matrix[:, :, -1] = projections, projections
        remainder = products.astype(np.float32)
        for _ in range(2):  # One Gram-Schmidt pass leaves rounding error along the basis.
            for vector in self._basis:
                remainder -= np.vecdot(vector, remainder)[:, None] * vector
        self._remainder_norms = np.linalg.norm(remainder, axis=1)
        self._basis.append(_normalise_directions(remainder))

    def compute_solution(self, penalty: float) -> FloatArray:
        """Compute w for λ = `penalty`, of shape [problem, feature]."""
        coordinates = (self._solve_projected_system(penalty) * self._rhs_norms[:, None]).astype(
            np.float32
        )
        weights = np.zeros_like(self._basis[0])
        for coordinate, vector in zip(coordinates.T, self._basis, strict=False):
            weights += coordinate[:, None] * vector
        return weights

    def compute_residual(self, penalty: float) -> float:
        """Compute the maximum of ‖(A + λI)w − b‖ / ‖b‖ over the problems, for λ = `penalty`."""
        return float(
            np.abs(self._remainder_norms * self._solve_projected_system(penalty)[:, -1]).max()
        )

    def _solve_projected_system(self, penalty: float) -> FloatArray:
        eigenvalues, eigenvectors = np.linalg.eigh(self._projected_matrix)
        # A changes slightly when a site drops out, which can make an eigenvalue negative.
        scaled = eigenvectors[:, 0] / (np.maximum(eigenvalues, 0) + penalty)
        return np.asarray((eigenvectors @ scaled[..., None])[..., 0])


def _normalise_directions(vectors: FloatArray) -> FloatArray:
    """Scale rows to unit norm. A converged problem's row is rounding error, and becomes zero."""
    norms = np.linalg.norm(vectors, axis=1, keepdims=True)
    return np.asarray(vectors / np.where(norms > 1e-4, norms, np.inf), dtype=np.float32)
