"""Interpret a private model from its released weights, which costs no further privacy budget."""

import numpy as np
import torch

from lgmf_core.features.connectivity import get_edge_indices
from lgmf_core.features.splits import IntArray
from lgmf_core.protocol.messages import MAX_SUBSETS, EdgeSignQuery, GroupContrast
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.scoring.attribution import compute_edge_weights, compute_feature_edge_fractions
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.noised_metrics import COARSE_BIN_COUNT
from lgmf_core.trained import TrainedModel
from lgmf_server.aggregation.aggregator import Aggregator, BudgetExhaustedError
from lgmf_server.analyses.interpretation.connections import EdgeRanker, select_top_edges
from lgmf_server.analyses.interpretation.findings import EdgeMap, Interpretation
from lgmf_server.analyses.interpretation.pathways import iter_significant_edges
from lgmf_server.analyses.interpretation.stability import StabilityResult, assess_stability
from lgmf_server.analyses.private_evaluation import STABILITY_FRACTION, choose_bin_count
from lgmf_server.training import budget

NON_PRIVATE_FINDINGS = "group means of connectivity, modality weights and site effects"


def interpret_with_dp(aggregator: Aggregator, stage_config: StageConfig) -> Interpretation:
    """Rank connections and regions by the weights of the final component model.

    Regions also gain from the GNN's significant edges. If the model has enough test subjects,
    one noised query tests the top connections for stability.
    """
    plan, model = stage_config.plan, stage_config.models[-1]
    ranker = EdgeRanker(resolve_regions(plan.layout.atlases, plan.study.regions))
    omissions = [f"{NON_PRIVATE_FINDINGS}, which the privacy budget does not cover"]
    if model.graph_model:
        omissions.append("the network's layers, whose weights cannot be read without subjects")
    if not model.scaled_linear_models:
        return Interpretation("released weights", omissions=omissions)
    weights, importances = _project_weights_to_edges(model)
    top_indices = select_top_edges(np.abs(weights), weights)
    stability = None
    if not model.fold.has_test:
        omissions.append("stability, since the final model was trained on every subject")
    elif choose_bin_count(plan) == COARSE_BIN_COUNT:
        omissions.append("stability, since noise would decide it among so few held-out subjects")
    elif len(top_indices):
        try:
            stability = _test_stability(aggregator, stage_config, top_indices, weights[top_indices])
        except BudgetExhaustedError:
            omissions.append("stability, since repeated rounds used up the privacy budget")
    return Interpretation(
        "released weights",
        set_count=MAX_SUBSETS if stability else None,
        connections=[
            ranker.build_connection(
                index, abs(weights[index]), weights[index], None, stability, rank
            )
            for rank, index in enumerate(top_indices)
        ],
        regions=ranker.rank_regions(_add_gnn_edges(model, ranker, importances), None),
        omissions=omissions,
        edge_maps=[EdgeMap("weights", *item) for item in ranker.split_by_atlas(weights).items()],
    )


def _project_weights_to_edges(model: TrainedModel) -> tuple[FloatArray, FloatArray]:
    """Return each edge's weight and its part of the logit's variance, with screened features."""
    [(linear_model, gain)] = model.scaled_linear_models
    assert linear_model.component_features
    features, statistics = linear_model.component_features, model.global_statistics
    pair_weights, screened_weights = (gain * torch.tensor(linear_model.weights)).tensor_split(
        [len(features.centre)]
    )
    pair_count = len(pair_weights)
    edge_weights = compute_edge_weights(statistics, pair_weights * features.strength_gain)
    variances = {atlas: weights**2 / pair_count for atlas, weights in edge_weights.items()}
    for feature, weight in zip(
        features.screened_features, screened_weights * features.screened_gain, strict=True
    ):
        atlas, edge_fractions = compute_feature_edge_fractions(statistics, feature)
        variances[atlas] += weight**2 * edge_fractions
        if feature.atlas:  # A screened edge's standard deviation is √pair_count times a pair's.
            edge_weights[atlas] += weight * pair_count**0.5 * edge_fractions
    return torch.cat([*edge_weights.values()]).numpy(), torch.cat([*variances.values()]).numpy()


def _add_gnn_edges(model: TrainedModel, ranker: EdgeRanker, importances: FloatArray) -> FloatArray:
    """Scale `importances` to a total of 1, and add 1 for each significant edge of the GNN.

    A GNN edge joins two components, so it is divided among the connections between their regions.
    """
    importances = importances / (importances.sum() or 1)
    atlas_views = ranker.split_by_atlas(importances)
    for atlas, _, (first, second), _ in iter_significant_edges(model):
        rows, columns = get_edge_indices(len(first))
        fractions = first[rows] * second[columns] + first[columns] * second[rows]
        atlas_views[atlas] += (fractions / fractions.sum().clamp(min=1e-12)).numpy()
    return importances


def _test_stability(
    aggregator: Aggregator,
    stage_config: StageConfig,
    edge_indices: IntArray,
    directions: FloatArray,
) -> StabilityResult:
    """Test only `edge_indices`, which were selected without the held-out subjects."""
    query = EdgeSignQuery(subset_count=MAX_SUBSETS, edge_indices=tuple(edge_indices.tolist()))
    allocator = budget.build_fraction_allocator(STABILITY_FRACTION)
    sums = aggregator.aggregate_query("signs", stage_config, query, allocator)
    noise_std = aggregator.get_noise_std("signs", stage_config) / query.entry_scale
    return assess_stability(
        compute_sign_contrast(sums.values / query.entry_scale, noise_std), directions
    )


def compute_sign_contrast(sums: FloatArray, noise_std: float) -> GroupContrast:
    """Compute the patient-control contrast of the features' signs.

    Args:
        sums: Shape [set, label, 1 + feature]: a subject count, then each feature's summed signs.
        noise_std: The standard deviation of the noise in each entry of `sums`.
    """
    counts, signs = sums[..., :1], sums[..., 1:]
    class_counts = np.maximum(counts.sum((0, 2)), 1)
    centred_labels = np.array([0, 1]) - class_counts[1] / class_counts.sum()
    mean = np.clip(signs.sum((0, 1)) / class_counts.sum(), -1, 1)
    # A sign's variance is at most one. The noise in the counts enters through the mean.
    variance = centred_labels**2 @ class_counts + len(sums) * noise_std**2 * (1 + mean**2) * (
        centred_labels @ centred_labels
    )
    return GroupContrast(
        cross_products=centred_labels @ (signs - counts * mean), null_variance=variance
    )
