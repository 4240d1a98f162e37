"""The training objective of LGMF-GNN and each of its terms.

Shapes use m for a graph's subjects, M for modalities and d for the embedding's width. No term forms
an m × m matrix.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, cross_entropy

from lgmf_core.models.inputs import ModelOutput, NodeEmbeddings
from lgmf_core.study import LossSettings, TrainingStage

MOMENT_COUNT = 5
EMBEDDING_RANGE = 2.0
GRADIENT_REVERSAL_SCALE = 0.5


class Targets(NamedTuple):
    """What the objective compares one graph's output with."""

    labels: Tensor  # [m], 0 or 1
    logit_offsets: Tensor  # [m], the component model's logits, to which the GNN's are added
    site_membership: Tensor  # [site, m], 1 for the subjects of each site that is aligned


class Objective(NamedTuple):
    """The loss to minimise, and the two unweighted terms that the learning curves show."""

    total: Tensor
    classification: Tensor
    cmd: Tensor


def compute_objective(
    nodes: NodeEmbeddings,
    output: ModelOutput,
    targets: Targets,
    *,
    weights: LossSettings,
    stage: TrainingStage,
    site_adversary: nn.Module | None,
    global_moments: Tensor | None,
) -> Objective:
    """Compute one graph's training objective: equation 19, plus CMD.

    L = L_cls + w_hsic · L_hsic + w_similarity · L_similarity / m² + w_adversary · L_site
        + w_cmd · Σ_site (m_site / m) · CMD(site, global)

    Weight decay and FedProx's proximal term are added to the gradient, by `GnnStrategy` and
    `Trainer`.

    Args:
        nodes: The graph's m nodes, with their local logits and site indices.
        output: The subject GNN's output for them.
        targets: Their labels, logit offsets and site membership.
        weights: The study's `loss_weights`.
        stage: The local stage of two-stage training uses L_cls alone.
        site_adversary: Maps [m, d] embeddings to site logits. A model without a subject GNN has
            none, and uses L_cls alone.
        global_moments: The previous round's central moments over all sites, [5, d]. The first round
            has none, and omits CMD.
    """
    logits, subject_count = output.logits + targets.logit_offsets, len(targets.labels)
    total = classification = compute_classification_loss(
        logits, nodes.local_logits, targets.labels, weights.local, stage
    )
    cmd = torch.zeros_like(total)
    if site_adversary is None or stage == TrainingStage.LOCAL:
        return Objective(total, classification, cmd)
    total = total + weights.hsic * compute_hsic_loss(output.specific, output.common.mean(0))
    total = total + weights.similarity / subject_count**2 * compute_similarity_loss(output.common)
    site_logits = site_adversary(reverse_gradient(output.embedding, GRADIENT_REVERSAL_SCALE))
    site_losses = targets.site_membership * cross_entropy(site_logits, nodes.site, reduction="none")
    total = total + weights.adversary / subject_count * site_losses.sum()
    if global_moments is not None:
        site_moments = compute_site_moments(output.embedding, targets.site_membership)
        site_fractions = targets.site_membership.mean(1)
        cmd = (site_fractions * compute_cmd_loss(site_moments, global_moments)).sum()
    return Objective(total + (weights.cmd or 0) * cmd, classification, cmd)


def compute_private_objective(
    logits: Tensor,
    local_logits: Tensor,
    embedding: Tensor,
    label: Tensor,
    cmd_slopes: Tensor,
    *,
    weights: LossSettings,
    stage: TrainingStage,
) -> Tensor:
    """Compute one subject's objective under DP, where no term may depend on another subject.

    L = L_cls + w_cmd · Σ_k ⟨slope_k, hᵏ⟩

    Args:
        logits: The subject's logit, offset included, [1].
        local_logits: Shape [1, atlas].
        embedding: The subject's embedding h, [1, d].
        label: Shape [1].
        cmd_slopes: The linearisation of CMD at the subject's site, from `compute_cmd_slopes`.
        weights: The study's `loss_weights`.
        stage: The stage of two-stage training.
    """
    cmd = (cmd_slopes * compute_power_sums(embedding)[1:]).sum()
    classification = compute_classification_loss(logits, local_logits, label, weights.local, stage)
    return classification + (weights.cmd or 0) * cmd


def compute_classification_loss(
    logits: Tensor, local_logits: Tensor, labels: Tensor, local_weight: float, stage: TrainingStage
) -> Tensor:
    """Compute equation 20: L_cls = CE(global) + λ · CE(local), each a mean.

    Args:
        logits: The subject GNN's logits, [m].
        local_logits: Each atlas's local classifier's logits, [m, atlas].
        labels: Shape [m], 0 or 1.
        local_weight: λ.
        stage: Two-stage training uses CE(local) alone, and then CE(global) alone.
    """
    local_labels = labels[:, None].expand_as(local_logits)
    local_loss = binary_cross_entropy_with_logits(local_logits, local_labels)
    if stage == TrainingStage.LOCAL:
        return local_loss
    global_loss = binary_cross_entropy_with_logits(logits, labels)
    return global_loss if stage == TrainingStage.GLOBAL else global_loss + local_weight * local_loss


def compute_hsic_loss(specific: Tensor, common: Tensor) -> Tensor:
    """Compute equations 21 to 24 with linear kernels: Σ_modality ‖Hₛᵀ R H꜀‖² / (m − 1)².

    R = I − 11ᵀ/m is the centring matrix.

    Args:
        specific: The modality-specific embeddings Hₛ, [M, m, d].
        common: The mean modality-common embedding H꜀, [m, d].
    """
    covariance = specific.mT @ (common - common.mean(0))
    return covariance.square().sum() / max(len(common) - 1, 1) ** 2


def compute_similarity_loss(common: Tensor) -> Tensor:
    """Compute equations 25 and 26: Σ_{a<b} ‖HₐHₐᵀ − HᵦHᵦᵀ‖² over pairs of modalities.

    Args:
        common: The modality-common embeddings, [M, m, d].
    """
    concatenated = common.transpose(0, 1).flatten(1)
    within_modality, all_pairs = common.mT.bmm(common), concatenated.T @ concatenated
    return len(common) * within_modality.square().sum() - all_pairs.square().sum()


def reverse_gradient(features: Tensor, scale: float) -> Tensor:
    """Return `features` unchanged, with their gradient multiplied by −`scale`."""
    detached = features.detach()
    return detached - scale * (features - detached)


def compute_cmd_loss(site_moments: Tensor, global_moments: Tensor) -> Tensor:
    """Compute the central moment discrepancy (Zellinger et al. 2017) of embeddings in [−1, 1].

    CMD = Σ_{k=1..5} ‖c_k(site) − c_k(global)‖₂ / 2ᵏ, where c_1 is the mean and c_k the k-th
    central moment.

    Args:
        site_moments: Shape [..., 5, d].
        global_moments: Shape [5, d], aggregated over all sites.

    Returns:
        One discrepancy per site, [...].
    """
    orders = torch.arange(1.0, MOMENT_COUNT + 1, device=site_moments.device)
    distances: Tensor = torch.linalg.vector_norm(site_moments - global_moments, dim=-1)
    return (distances / torch.full_like(orders, EMBEDDING_RANGE) ** orders).sum(-1)


def compute_cmd_slopes(power_sums: Tensor, global_moments: Tensor) -> Tensor:
    """Compute ∂CMD/∂E[hᵏ] for k = 1 to 5, at one site's raw moments.

    Σ_k ⟨slope_k, hᵏ⟩ then has the gradient of CMD, and depends on one subject alone.

    Args:
        power_sums: The site's `compute_power_sums`, [6, d].
        global_moments: Shape [5, d].

    Returns:
        The slopes, [5, d].
    """
    raw_moments = (power_sums / power_sums[0].clamp(min=1)).detach().requires_grad_()
    cmd = compute_cmd_loss(compute_central_moments(raw_moments), global_moments)
    [slopes] = torch.autograd.grad(cmd, raw_moments)
    return slopes[1:]


def compute_power_sums(embeddings: Tensor) -> Tensor:
    """Sum hᵏ over [m, d] embeddings for k = 0 to 5. The [6, d] results add up across sites."""
    return _compute_powers(embeddings, 0).sum(1)


def compute_central_moments(power_sums: Tensor) -> Tensor:
    """Convert [6, d] power sums to [5, d]: the mean, then the central moments of order 2 to 5."""
    raw_moments = power_sums / power_sums[0].clamp(min=1)
    mean = raw_moments[1]
    moments = [mean]
    # E[xʲ(x − μ)ᵏ] = E[xʲ⁺¹(x − μ)ᵏ⁻¹] − μ E[xʲ(x − μ)ᵏ⁻¹], one order at a time.
    mixed_moments = raw_moments[1:] - mean * raw_moments[:-1]
    while len(mixed_moments) > 1:
        mixed_moments = mixed_moments[1:] - mean * mixed_moments[:-1]
        moments.append(mixed_moments[0])
    return torch.stack(moments)


def compute_site_moments(embeddings: Tensor, site_membership: Tensor) -> Tensor:
    """Compute each site's mean and central moments of order 2 to 5.

    Args:
        embeddings: Shape [m, d].
        site_membership: Shape [site, m], 1 for each site's subjects.

    Returns:
        The moments, [site, 5, d].
    """
    averaging = site_membership / site_membership.sum(1, keepdim=True).clamp(min=1)
    means = averaging @ embeddings
    higher_moments = averaging @ _compute_powers(embeddings - site_membership.T @ means, 2)
    return torch.cat([means[None], higher_moments]).transpose(0, 1)


def _compute_powers(values: Tensor, min_order: int) -> Tensor:
    orders = torch.arange(min_order, MOMENT_COUNT + 1, dtype=values.dtype, device=values.device)
    return values ** orders[:, None, None]
