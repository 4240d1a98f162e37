"""The algebra of the linear model and the component model, which are ridge regressions.

Each batch (a scanner at a site) has a random intercept, which its site integrates out by weighting
its residuals r with a matrix M. The loss Σ_site rᵀMr + λ‖w‖² therefore learns within batches.
"""

from typing import NamedTuple

import torch
from torch import Tensor

BATCH_OFFSET_VARIANCE = 3.0


class DesignMatrix(NamedTuple):
    """The implicit matrix X = [diag(f₁)·F, …, diag(f_K)·F], for features F and factors f_k.

    A weight vector holds K blocks of P weights, one block for each factor.
    """

    features: Tensor  # [N, P]
    factors: Tensor  # [N, K]

    @classmethod
    def from_features(cls, features: Tensor) -> DesignMatrix:
        """Return X = F."""
        return cls(features, torch.ones_like(features[:, :1]))

    def compute_scores(self, weights: Tensor) -> Tensor:
        """Return Xw, [..., N], for weights [..., K·P]."""
        return (self._split_blocks(weights) @ self.features.T * self.factors.T).sum(-2)

    def multiply_transposed_matrix(self, residuals: Tensor) -> Tensor:
        """Return Xᵀr, [..., K·P], for residuals [..., N]."""
        return (residuals[..., None, :] * self.factors.T @ self.features).flatten(-2)

    def compute_effects(self, weights: Tensor) -> Tensor:
        """Return each feature's contribution to each score, [N, P], for weights [K·P]."""
        return self.factors @ self._split_blocks(weights) * self.features

    def _split_blocks(self, weights: Tensor) -> Tensor:
        return torch.unflatten(weights, -1, (self.factors.shape[1], -1))


class WithinBatchWeighting:
    """M = (I + σ² ZZᵀ)⁻¹, for batch indicators Z and intercept variance σ², on several subsets.

    Args:
        subset_masks: Shape [subset, N], 1 for the subjects of each ridge problem.
        batches: Batch indices, [N].
    """

    def __init__(self, subset_masks: Tensor, batches: Tensor) -> None:
        self._subset_masks = subset_masks
        self._batch_indicators = (batches[:, None] == batches.unique()).to(subset_masks)
        self._regularised_counts = subset_masks @ self._batch_indicators + 1 / BATCH_OFFSET_VARIANCE

    def __call__(self, residuals: Tensor) -> Tensor:
        """Return Mr for residuals [subset, N]."""
        batch_sums = (residuals * self._subset_masks) @ self._batch_indicators
        intercepts = batch_sums / self._regularised_counts
        return torch.mul(residuals - intercepts @ self._batch_indicators.T, self._subset_masks)


def compute_clipped_errors(scores: Tensor, labels: Tensor) -> Tensor:
    """Return clip(2y − 1 − score, −1, 1): the residuals of DP training."""
    return (2 * labels - 1 - scores).nan_to_num().clamp(-1, 1)
