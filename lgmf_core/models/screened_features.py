"""The component model's features: each component pair's connectivity, and a few screened features.

A screened feature is one statistic of one pair, times a smooth step on one anatomical moderator:

    tanh((statistic − centre) / std) · tanh((moderator − threshold) / MODERATOR_WIDTH)

Neither factor predicts the label alone, and anatomy has too many columns for the GNN to read
every product. The coordinator screens candidates instead, and keeps the significant ones. A
screened edge is a screened feature whose pair is one connection between regions. Models of format 2
can also have the other statistics and moderators below, which the edge readout now learns.
"""

from enum import IntEnum
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn.functional import normalize

from lgmf_core.support.serialisation import Array, Record

MODERATOR_WIDTH = 0.03
# The only thresholds that may be screened, in standard deviations of the moderator.
MODERATOR_THRESHOLDS = np.linspace(-1.2, 1.2, 21)
MAX_SCREENED_FEATURES = 16
# Fractions of a row's squared norm, chosen by validation scores.
SCREENED_FRACTION, ANATOMY_FRACTION = 0.15, 0.15


class PairStatistic(IntEnum):
    """A statistic of a pair. FAST and SLOW are its variability over short and longer segments."""

    STRENGTH = 0
    MAGNITUDE = 1
    FAST = 2
    SLOW = 3


SEGMENT_LENGTHS = {PairStatistic.FAST: 4, PairStatistic.SLOW: 8}


class Moderator(IntEnum):
    """A column of the moderator matrix. Anatomy's columns come last: harmonised, then raw."""

    NONE = 0
    AGE = 1
    SEX = 2
    EDUCATION = 3
    ANATOMY = 4


class ScreenedFeature(Record):
    """One feature that passed screening, with the `z_score` of its test.

    `pair` indexes the component pairs of all atlases or, if `atlas` is set, that atlas's edges.
    """

    statistic: Annotated[PairStatistic, Field(alias="view")] = PairStatistic.STRENGTH
    atlas: str | None = None
    pair: int = Field(ge=0)
    centre: float = Field(allow_inf_nan=False)
    std: Annotated[float, Field(alias="spread")] = Field(gt=1e-9, allow_inf_nan=False)
    moderator: int = Field(Moderator.NONE, ge=0)
    threshold: float = Field(0.0, allow_inf_nan=False)
    z_score: Annotated[float, Field(alias="z")] = 0.0


class ComponentFeatures(Record):
    """The definition of the component model's features. `centre` is each pair's mean strength."""

    centre: Array
    screened_features: Annotated[tuple[ScreenedFeature, ...], Field(alias="leads")] = Field(
        (), max_length=MAX_SCREENED_FEATURES
    )

    @property
    def strength_gain(self) -> float:
        return float((1 - SCREENED_FRACTION * bool(self.screened_features)) ** 0.5)

    @property
    def screened_gain(self) -> float:
        return float((SCREENED_FRACTION / max(len(self.screened_features), 1)) ** 0.5)


def compute_scaled_features(values: Tensor, features: tuple[ScreenedFeature, ...]) -> Tensor:
    """Compute tanh((statistic − centre) / std) from each feature's statistic, [B, feature]."""
    scaling = values.new_tensor([(feature.centre, feature.std) for feature in features])
    centre, std = scaling.view(-1, 2).T
    return torch.tanh((values - centre) / std).nan_to_num()


def compute_moderator_factors(moderators: Tensor, columns: Tensor, thresholds: Tensor) -> Tensor:
    """Compute tanh((moderator − threshold) / MODERATOR_WIDTH), or 0 for a missing moderator.

    Args:
        moderators: Shape [B, moderator].
        columns: The moderator of each factor, [factor].
        thresholds: Shape [factor].

    Returns:
        Shape [B, factor].
    """
    return ((moderators[:, columns] - thresholds) / MODERATOR_WIDTH).tanh().nan_to_num()


def compute_component_features(
    pair_statistics: Tensor,
    scaled_features: Tensor,
    moderators: Tensor,
    anatomy: Tensor,
    definition: ComponentFeatures,
) -> Tensor:
    """Compute the component model's design matrix.

    Args:
        pair_statistics: Shape [B, statistic, pair].
        scaled_features: The output of `compute_scaled_features`, [B, screened feature].
        moderators: Shape [B, moderator].
        anatomy: Shape [B, anatomical feature].
        definition: The centre and the screened features.

    Returns:
        Shape [B, pair + screened feature + anatomical feature]. Without anatomy, each row's norm is
        at most 1, which bounds the sensitivity under DP.
    """
    features, centre = definition.screened_features, pair_statistics.new_tensor(definition.centre)
    strengths = normalize(pair_statistics[:, PairStatistic.STRENGTH] - centre)
    columns = torch.tensor([feature.moderator for feature in features], dtype=torch.long)
    thresholds = pair_statistics.new_tensor([feature.threshold for feature in features])
    factors = compute_moderator_factors(moderators, columns.to(moderators.device), thresholds)
    blocks = [
        strengths * definition.strength_gain,
        scaled_features * factors * definition.screened_gain,
        normalize(anatomy) * ANATOMY_FRACTION**0.5,
    ]
    return torch.cat(blocks, 1)
