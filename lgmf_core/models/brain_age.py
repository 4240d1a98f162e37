"""A small global-local transformer (He, Grant and Ou 2022), which estimates age from T1 slices.

B counts subjects, P patches and T the positions in a feature map. No layer mixes subjects.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lgmf_core.cohort.t1 import SLICES_SHAPE
from lgmf_core.support.serialisation import Array

WIDTH, HEADS, BLOCKS = 16, 2, 2
PATCH_PIXELS = 32
# Rows and columns of patches, in the order in which they tile a slice.
SIDES, DEPTHS = ("left", "middle", "right"), ("back", "centre", "front")
FEATURES = tuple(
    f"brain-age_{side}-{depth}_{channel}"
    for side in SIDES
    for depth in DEPTHS
    for channel in range(1, WIDTH + 1)
)


class AgeEstimate(NamedTuple):
    """Ages are on the public scale of `Subjects.scale_covariates`."""

    global_age: Tensor  # [B]
    local_ages: Tensor  # [B, P]
    features: Tensor  # [B, P, WIDTH], the paper's m_GLT

    @property
    def age(self) -> Tensor:
        return self.local_ages.mean(1)

    def compute_losses(self, ages: Tensor) -> Tensor:
        """Return each subject's absolute error on the global pathway plus that on the local."""
        return (self.global_age - ages).abs() + (self.local_ages - ages[:, None]).abs().mean(1)


class GlobalLocalTransformer(nn.Module):
    """A global CNN encodes whole slices; a local CNN's patch tokens attend to its output."""

    def __init__(self) -> None:
        super().__init__()
        self.global_pathway, self.local_pathway = _build_backbone(), _build_backbone()
        self.blocks = nn.ModuleList(GlobalLocalBlock() for _ in range(BLOCKS))
        self.global_head, self.local_head = nn.Linear(WIDTH, 1), nn.Linear(WIDTH, 1)

    def forward(self, slices: Tensor) -> AgeEstimate:
        """Estimate age from `slices` of shape [B, *SLICES_SHAPE]."""
        context = self.global_pathway(slices).flatten(2).mT  # [B, T, WIDTH]
        local = self.local_pathway(_extract_patches(slices).flatten(0, 1)).flatten(2).mT
        # Local tokens never attend to each other, so all patches share one query sequence.
        tokens = local.reshape(len(slices), -1, WIDTH)
        for block in self.blocks:
            tokens = block(tokens, context)
        features = tokens.unflatten(1, (-1, local.shape[1])).mean(2)
        return AgeEstimate(
            self.global_head(context.mean(1))[:, 0], self.local_head(features)[..., 0], features
        )

    def set_weights(self, weights: Array) -> None:
        vector = self.local_head.weight.new_tensor(weights)
        nn.utils.vector_to_parameters(vector, self.parameters())


class GlobalLocalBlock(nn.Module):
    """x + FFN([x, Attention(queries from x; keys and values from the global pathway)])."""

    def __init__(self) -> None:
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS, batch_first=True)
        self.feed_forward = nn.Sequential(
            nn.Linear(2 * WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        )

    def forward(self, tokens: Tensor, context: Tensor) -> Tensor:
        attended, _ = self.attention(tokens, context, context, need_weights=False)
        update: Tensor = self.feed_forward(torch.cat([tokens, attended], -1))
        return tokens + update


def _build_backbone() -> nn.Sequential:
    """Three convolutions, each of which halves the image. The slices are its channels."""
    layers: list[nn.Module] = []
    for input_channels, output_channels in pairwise((SLICES_SHAPE[0], WIDTH // 2, WIDTH, WIDTH)):
        convolution = nn.Conv2d(input_channels, output_channels, 3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(1, output_channels), nn.GELU()]
    return nn.Sequential(*layers)


def _extract_patches(slices: Tensor) -> Tensor:
    """Return [B, P, slice, pixel, pixel], with the patches spread evenly from edge to edge."""
    for axis, patch_count in ((2, len(SIDES)), (3, len(DEPTHS))):
        step = (slices.shape[axis] - PATCH_PIXELS) // (patch_count - 1)
        slices = slices.unfold(axis, PATCH_PIXELS, step)
    return slices.flatten(2, 3).transpose(1, 2)
