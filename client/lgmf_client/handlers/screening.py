"""Handlers for feature screening."""

import torch
from torch import Tensor

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.training_set import TrainingSet
from lgmf_core.models.screened_features import compute_moderator_factors, compute_scaled_features
from lgmf_core.privacy.mechanisms import clip_row_norms
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import AggregateResult

# Of a moderator's median absolute deviation at this site, in the coordinator's standard deviations.
MAX_MODERATOR_DEVIATION = 3.0


@handle_query.register
def handle_pair_statistics(
    query: messages.PairStatisticsQuery, context: QueryContext
) -> AggregateResult:
    """Sum the scaled pair statistics by label: [label, statistic, pair]."""
    training = context.get_state(TrainingSet)
    statistics = training.preprocessed.pair_statistics
    rows = clip_row_norms(statistics * statistics.new_tensor(query.statistic_norms)[:, None])
    membership = torch.stack([1 - training.labels, training.labels]) * training.sample_weights
    return AggregateResult(values=torch.tensordot(membership, rows, 1).cpu().numpy())


@handle_query.register
def handle_feature_screening(
    query: messages.FeatureScreeningQuery, context: QueryContext
) -> AggregateResult:
    """Sum signed label · scaled feature · moderator factor: [scaled feature, factor]."""
    training = context.get_state(TrainingSet)
    preprocessed = training.preprocessed
    columns = torch.tensor(query.moderators, dtype=torch.long, device=preprocessed.device)
    factors = compute_moderator_factors(
        _drop_inflated_columns(preprocessed.moderators),
        columns,
        preprocessed.to_tensor(query.thresholds),
    )
    values = preprocessed.compute_feature_values(query.scaled_features)
    features = compute_scaled_features(values, query.scaled_features)
    products = (features.T * _compute_signed_labels(training)) @ factors
    return AggregateResult(values=products.cpu().numpy())


@handle_query.register
def handle_edge_screening(
    query: messages.EdgeScreeningQuery, context: QueryContext
) -> AggregateResult:
    """Sum signed label · z-score for every edge of every atlas: [edge]."""
    training = context.get_state(TrainingSet)
    blocks = [
        training.preprocessed.harmonised_blocks[f"{name}/edges"]
        for name in context.plan.layout.atlases
    ]
    # Scaling the labels clips the rows without copying them. All of their values are finite.
    norms = torch.stack([block.norm(dim=1) for block in blocks]).norm(dim=0)
    weights = _compute_signed_labels(training).cpu() / norms.clamp(min=1)
    return AggregateResult(values=torch.cat([weights @ block for block in blocks]).numpy())


def _drop_inflated_columns(moderators: Tensor) -> Tensor:
    """Treat a column as missing if its scale is far too small, which would narrow every step."""
    if not len(moderators):
        return moderators
    deviations = (moderators - moderators.nanmedian(0).values).abs().nanmedian(0).values
    return moderators.where(deviations <= MAX_MODERATOR_DEVIATION, torch.nan)


def _compute_signed_labels(training: TrainingSet) -> Tensor:
    """Return ±1 times the class weight, or zero outside `sample_mask`."""
    return (2 * training.labels - 1) * training.balanced_weights
