"""Graph construction and normalisation.

A subject graph has N nodes, of which the first S are source nodes: the prototypes and the site's
training subjects. The rest only receive messages, so inference is inductive: no score depends on
which other subjects are scored. Edge weights therefore have shape [..., N, S].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize


def build_knn_graph(features: Tensor, source_count: int, neighbour_count: int) -> Tensor:
    """Connect each node to its most similar source nodes, weighted by max(cosine, 0).

    Args:
        features: Shape [..., N, d]. No gradient flows through them.
        source_count: S.
        neighbour_count: The number of edges into each node.

    Returns:
        Edge weights, [..., N, S].
    """
    similarity = _remove_self_loops(_compute_cosine(features.detach(), source_count)).clamp(min=0)
    nearest = similarity.topk(min(neighbour_count, source_count))
    return torch.zeros_like(similarity).scatter(-1, nearest.indices, nearest.values)


def build_association_graph(encoded: Tensor, source_count: int) -> Tensor:
    """Compute the pairwise association W(i, j) = (cos(MLP(ηᵢ), MLP(ηⱼ)) + 1) / 2.

    Args:
        encoded: MLP(η) for each node's demographics η, [..., N, d].
        source_count: S.

    Returns:
        Edge weights, [..., N, S].
    """
    return _remove_self_loops((_compute_cosine(encoded, source_count) + 1) / 2)


def build_region_graph(connectivity: Tensor, neighbour_count: int) -> Tensor:
    """Return the symmetric 0/1 k-nearest-neighbour graph of an [R, R] connectivity matrix."""
    region_count = connectivity.shape[-1]
    diagonal_mask = torch.eye(region_count, dtype=torch.bool, device=connectivity.device)
    off_diagonal = connectivity.masked_fill(diagonal_mask, -torch.inf)
    nearest = off_diagonal.topk(min(neighbour_count, region_count - 1))
    adjacency = torch.zeros_like(connectivity).scatter(-1, nearest.indices, 1.0)
    return torch.maximum(adjacency, adjacency.mT)


class Laplacian(NamedTuple):
    """The propagation matrices L = D^-½ (A + I) D^-½ of G graphs."""

    edge_weights: Tensor  # [G, N, S], the off-diagonal part
    diagonal: Tensor  # [G, N, 1]

    @classmethod
    def from_edge_weights(cls, adjacency: Tensor) -> Laplacian:
        """Normalise the adjacency A, [G, N, S]."""
        scale = (1 + adjacency.sum(-1, keepdim=True)).rsqrt()
        return cls(adjacency * scale * scale[:, : adjacency.shape[-1]].mT, scale.square())

    def __call__(self, features: Tensor) -> Tensor:
        """Return L·H for features H of shape [G, N, d]."""
        source_features = features[:, : self.edge_weights.shape[-1]]
        return torch.baddbmm(self.diagonal * features, self.edge_weights, source_features)


def map_graphs[Result: tuple[Tensor, ...]](
    function: Callable[..., Result], *arguments: Any
) -> Result:
    """Vectorise `function` over the leading axis of `arguments`, which are named tuples of tensors.

    A single graph skips vmap, which would only add overhead.
    """
    if len(arguments[0][0]) > 1:
        results: Result = torch.func.vmap(function, randomness="different")(*arguments)
        return results
    result = function(*(group._make(tensor.squeeze(0) for tensor in group) for group in arguments))
    return type(result)(*(tensor[None] for tensor in result))


def _compute_cosine(features: Tensor, source_count: int) -> Tensor:
    directions = normalize(features, dim=-1)
    return directions @ directions[..., :source_count, :].mT


def _remove_self_loops(weights: Tensor) -> Tensor:
    return weights * (1 - torch.eye(*weights.shape[-2:], device=weights.device))
