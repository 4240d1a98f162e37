"""Prototypes: noised group means of node features, aggregated over all sites.

A keyed hash assigns each subject to one of their label's groups. Sums are divided by the expected
group size, because an exact count would be a separate release.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lgmf_core.privacy.mechanisms import clip_row_norms
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import PrototypeSettings

MAX_GROUPS_PER_LABEL = 16
# The typical magnitude of a node feature, by which features are divided before clipping.
FEATURE_SCALE = 0.5


def compute_group_count(settings: PrototypeSettings, subject_count: float) -> int:
    """Return the number of groups per label."""
    return int(np.clip(subject_count // (2 * settings.group_size), 1, MAX_GROUPS_PER_LABEL))


def assign_groups(
    labels: FloatArray, hashes: NDArray[np.int64], groups_per_label: int
) -> NDArray[np.int64]:
    """Return each subject's group index in [0, 2 · groups_per_label), with controls first."""
    return labels.astype(np.int64) * groups_per_label + hashes % groups_per_label


def clip_node_features(features: Tensor) -> Tensor:
    """Flatten [subjects, modalities, width] features to scaled rows of L2 norm at most 1."""
    rows = features.flatten(1)
    return clip_row_norms(rows / (FEATURE_SCALE * math.sqrt(rows.shape[1])))


def sum_by_group(rows: Tensor, group_indices: NDArray[np.int64], groups_per_label: int) -> Tensor:
    """Sum [subjects, features] rows into shape [2 · groups_per_label, features]."""
    membership_mask = torch.tensor(group_indices == np.arange(2 * groups_per_label)[:, None])
    return membership_mask.to(rows) @ rows


def compute_release_std(settings: PrototypeSettings) -> float:
    """Return σ = noise · √releases, so that all releases compose to one at `settings.noise`."""
    return settings.noise * math.sqrt(settings.releases)


def compute_prototypes(
    sums: FloatArray, subject_count: float, prevalence: float, width: int
) -> FloatArray:
    """Convert noised group sums to prototype nodes.

    Args:
        sums: Shape [groups, modalities · width], the aggregate of `sum_by_group`.
        subject_count: The number of training subjects at all sites.
        prevalence: The fraction of them who are patients.
        width: The embedding width of one modality.

    Returns:
        Group means in [−1, 1], of shape [groups, modalities, width].
    """
    groups_per_label = len(sums) // 2
    label_fractions = np.repeat([1 - prevalence, prevalence], groups_per_label)
    expected_sizes = label_fractions * subject_count / groups_per_label
    means = sums / np.maximum(expected_sizes, 1)[:, None] * FEATURE_SCALE * math.sqrt(sums.shape[1])
    nodes: FloatArray = means.clip(-1, 1).reshape(len(sums), -1, width).astype(np.float32)
    return nodes
