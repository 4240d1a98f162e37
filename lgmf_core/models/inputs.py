"""The inputs and outputs of the networks.

Shapes use B for subjects, R for regions (or components), M for modalities and d for `model.width`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

type Dropout = Callable[[Tensor], Tensor]

AGE_SCALE = 35, 15  # The centre and scale, in years, of age in `ModelInput.demographics`.


class Windowing(NamedTuple):
    """How a time series is cut for an encoder.

    Attributes:
        windows: The number of evenly spaced windows.
        points: The number of samples to which each window is resampled.
        seconds: The duration of a window, where the repetition time is known.
    """

    windows: int
    points: int
    seconds: float


class Scans(NamedTuple):
    """A batch of scans in one atlas."""

    connectivity: Tensor  # [B, R, R], harmonised z-scores
    windows: Tensor  # [B, window, point, R]


class ModelInput(NamedTuple):
    """A batch of subjects, with every modality."""

    scans: tuple[Scans, ...]  # one for each atlas
    anatomy: Tensor  # [B, feature], harmonised z-scores
    demographics: Tensor  # [B, 6]: age, sex and education, then whether each is missing
    site: Tensor  # [B], the index of each subject's site

    def split_subjects(self) -> ModelInput:
        """Reshape every [B, ...] tensor to [B, 1, ...], for per-subject gradients under vmap."""
        scans = tuple(Scans(*(tensor[:, None] for tensor in atlas)) for atlas in self.scans)
        return ModelInput(scans, *(tensor[:, None] for tensor in self[1:]))


class NodeEmbeddings(NamedTuple):
    """The subject graphs' nodes. Each row depends on one subject alone."""

    features: Tensor  # [B, M, d], in [−1, 1]
    local_logits: Tensor  # [B, atlas], the local classifier's output
    site: Tensor  # [B]


class ModelOutput(NamedTuple):
    """The subject GNN's output."""

    logits: Tensor  # [B]
    embedding: Tensor  # [B, d], H of equation 18
    specific: Tensor  # [M, B, d], the modality-specific embeddings
    common: Tensor  # [M, B, d], the modality-common embeddings
    attention: Tensor  # [B, M + 1]; the common embedding's weight is last


def skip_dropout(values: Tensor) -> Tensor:
    return values


def make_seeded_dropout(rate: float, generator: torch.Generator) -> Dropout:
    """Return inverted dropout that draws from `generator`, so parallel sites are reproducible."""

    def apply_dropout(values: Tensor) -> Tensor:
        uniform = torch.rand(values.shape, generator=generator, device=values.device)
        return values * uniform.add_(1 - rate).floor_().div_(1 - rate)

    return apply_dropout if rate else skip_dropout
