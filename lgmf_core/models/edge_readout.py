"""A sparse linear readout of a scan's edge features, which the server trains by mirror descent.

An edge feature is one channel, such as a lagged covariance, of one pair of nodes. Shapes use B for
subjects, K for nodes and C for channels. There are K(K + 1)/2 pairs, the diagonal included.
"""

import math
from enum import StrEnum
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lgmf_core.models.components import get_pair_indices
from lgmf_core.models.inputs import AGE_SCALE

# Steps in log age, at public thresholds in years. Sums of them approximate any other threshold.
AGE_THRESHOLDS = (11.0, 15.0, 21.0, 30.0, 45.0)
AGE_STEP_SLOPE = 10.0
MODERATORS = (*["age"] * len(AGE_THRESHOLDS), "sex", "education")
MODERATOR_GAIN = 0.7
BIAS_GAIN = 4.0


class EdgeChannel(StrEnum):
    """What a channel measures at initialisation. Training adapts the filters behind it."""

    STRENGTH = "strength"
    DIRECTION = "direction"
    FREQUENCY = "frequency"
    MAGNITUDE = "magnitude"
    VARIABILITY = "variability"
    AMPLITUDE = "amplitude"


class EdgeFeature(NamedTuple):
    """One weight of the readout. A positive DIRECTION means that the first node leads."""

    channel: EdgeChannel
    moderator: int | None  # An index into `MODERATORS`.
    first_node: int
    second_node: int


class SparseEdgeReadout(nn.Module):
    """Maps edge features φ [B, C, pair] to one logit for each subject:

        logit = ⟨W, φ⟩ + Σ_m moderator_m(demographics) · ⟨V_m, φ[:V.shape[1]]⟩ + bias

    All parameters start at zero.

    Args:
        node_count: K.
        channels: The C channels. The first two are also read through each moderator.
    """

    def __init__(self, node_count: int, channels: tuple[EdgeChannel, ...]) -> None:
        super().__init__()
        self.node_count, self.channels = node_count, channels
        pair_count = get_pair_indices(node_count).shape[1]
        self.weight = nn.Parameter(torch.zeros(len(channels), pair_count))
        self.moderated_weight = nn.Parameter(
            torch.zeros(len(MODERATORS), min(len(channels), 2), pair_count)
        )
        self.bias = nn.Parameter(torch.zeros(()))

    def forward(self, edge_features: Tensor, demographics: Tensor) -> Tensor:
        """Map edge features [B, C, pair] and demographics [B, 6] to logits [B]."""
        moderated_features = edge_features[:, : self.moderated_weight.shape[1]].flatten(1)
        moderated_logits = moderated_features @ self.moderated_weight.flatten(1).T
        return (
            edge_features.flatten(1) @ self.weight.flatten()
            + (moderated_logits * compute_moderators(demographics)).sum(1)
            + BIAS_GAIN * self.bias
        )

    def list_features(self) -> list[EdgeFeature | None]:
        """Describe each parameter, in the order of the flat weights. The bias is None."""
        pairs = get_pair_indices(self.node_count).T.tolist()
        rows: list[tuple[EdgeChannel, int | None]] = [(channel, None) for channel in self.channels]
        rows += [
            (channel, moderator)
            for moderator in range(len(MODERATORS))
            for channel in self.channels[: self.moderated_weight.shape[1]]
        ]
        return [*(EdgeFeature(*row, *pair) for row in rows for pair in pairs), None]

    @property
    def feature_norm(self) -> float:
        """The typical norm of a logit's gradient, given features of unit mean square."""
        return math.sqrt(self.weight.numel() + MODERATOR_GAIN**2 * self.moderated_weight.numel())


def compute_moderators(demographics: Tensor) -> Tensor:
    """Map `ModelInput.demographics` to [B, moderator] soft signs, which are 0 where missing."""
    centre, scale = AGE_SCALE
    age, others, missing = demographics.split([1, 2, 3], 1)
    log_age = (centre + scale * age).clamp(min=1).log()
    thresholds = torch.tensor(AGE_THRESHOLDS, device=demographics.device).log()
    age_steps = (AGE_STEP_SLOPE * (log_age - thresholds)).tanh() * (1 - missing[:, :1])
    return MODERATOR_GAIN * torch.cat([age_steps, (3 * others).tanh()], 1)


def select_pairs(matrices: Tensor) -> Tensor:
    """Flatten the upper triangle of [..., K, K] to [..., pair]."""
    rows, columns = get_pair_indices(matrices.shape[-1])
    flat_indices = (rows * matrices.shape[-1] + columns).to(matrices.device)
    return matrices.flatten(-2).index_select(-1, flat_indices)


def build_pair_matrices(symmetric: Tensor, antisymmetric: Tensor) -> Tensor:
    """Return the [B, K, K] matrices with these [B, pair] symmetric and antisymmetric parts."""
    node_count = count_nodes(symmetric.shape[-1])
    rows, columns = get_pair_indices(node_count)
    indices = torch.empty(node_count, node_count, dtype=torch.long)
    indices[columns, rows] = torch.arange(len(rows)) + len(rows)
    indices[rows, columns] = torch.arange(len(rows))
    triangles = torch.cat([symmetric + antisymmetric, symmetric - antisymmetric], 1)
    flat_indices = indices.flatten().to(triangles.device).expand(len(triangles), -1)
    return triangles.gather(1, flat_indices).view(-1, node_count, node_count)


def standardise_pairs(pairs: Tensor) -> Tensor:
    """Standardise [..., pair] values within each scan, the diagonal and the rest separately.

    That removes what all of a scan's pairs share, such as the effect of its length, repetition time
    and smoothness.
    """
    rows, columns = get_pair_indices(count_nodes(pairs.shape[-1]))
    groups = torch.stack([rows == columns, rows != columns]).to(pairs)
    averaging = (groups / groups.sum(1, keepdim=True)).T
    centred = pairs - pairs @ averaging @ groups
    scales = ((centred * centred) @ averaging + 1e-8).rsqrt() @ groups
    return centred * scales


def scale_to_unit_rms(features: Tensor) -> Tensor:
    """Scale the last axis to a mean square of 1. A zero vector stays zero."""
    return features * ((features * features).mean(-1, keepdim=True) + 1e-10).rsqrt()


def count_nodes(pair_count: int) -> int:
    """Return K, given K(K + 1)/2."""
    return math.isqrt(2 * pair_count)
