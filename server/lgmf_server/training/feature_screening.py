"""Select the component model's screened features: the effects that the GNN's edge readout misses.

1. Without DP, test the most variable component pairs with each anatomical feature as a moderator,
   and refine the thresholds of the significant ones.
2. Fill the remaining slots with single edges, at a controlled false discovery rate (FDR).
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from lgmf_core.models.screened_features import (
    MAX_SCREENED_FEATURES,
    MODERATOR_THRESHOLDS,
    ComponentFeatures,
    Moderator,
    PairStatistic,
    ScreenedFeature,
)
from lgmf_core.protocol.messages import (
    UNIT_VECTOR_SENSITIVITY,
    EdgeScreeningQuery,
    FeatureScreeningQuery,
    PairStatisticsQuery,
)
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.multiple_testing import compute_q_values
from lgmf_server.training.budget import Release, build_release_allocator
from lgmf_server.training.context import FoldContext

# Step 1.
CANDIDATE_PAIR_COUNT = 24
FAMILYWISE_ERROR_RATE = 0.01
FEATURE_MEAN_SQUARE = 0.65  # Of a scaled feature: slightly above its value for normal inputs.
# The z by which a moderated feature must beat the unmoderated one. Without this margin, an almost
# constant moderator factor would pass on the feature's main effect.
MODERATOR_MARGIN = 2.0
MAX_MODERATORS = 3

# Step 2.
MIN_DETECTABLE_Z = 3.0  # The z that an edge with a Cohen's d of one must be able to reach.
EXPECTED_REMAINING_FRACTION = 2 / 3  # Of the model's privacy budget, at this step.
# Training soon gives no weight to an edge that DP noise selected. One that sampling error selected
# would bias the validation scores upwards, so its FDR is much lower.
SAMPLING_FDR, NOISE_FDR = 0.001, 0.4
MEDIAN_ABSOLUTE_Z = 0.6745
EDGE_SCALE = 0.8  # The z-score at which an edge's tanh starts to saturate.


class ScreeningResult(NamedTuple):
    """`curvature` estimates the largest mean square of the pair strengths along any direction."""

    component_features: ComponentFeatures
    curvature: float


def screen_features(context: FoldContext) -> ScreeningResult:
    """Estimate the mean pair strengths and, if `model.screening` is on, select features."""
    context.report_progress("feature screening", 0, 1)
    statistics, query = context.global_statistics, PairStatisticsQuery()
    sums, noise_std = context.aggregate_release("views", query, Release.PAIR_STATISTICS)
    norms = np.array(query.statistic_norms)[:, None]
    means = sums.values.sum(0)[: len(norms)] / norms / statistics.subject_count  # [statistic, pair]
    strengths = means[PairStatistic.STRENGTH]
    # James-Stein shrinkage, from the expected squared norm of the noise in `strengths`.
    entry_std = noise_std / query.statistic_norms[PairStatistic.STRENGTH] / statistics.subject_count
    noise_power = 2 * len(strengths) * entry_std**2
    shrinkage = max(1 - noise_power / max(np.square(strengths).sum(), 1e-12), 0) if noise_std else 1
    centre = (shrinkage * strengths).astype(np.float32)
    selected: tuple[ScreenedFeature, ...] = ()
    if context.study.model.screening:
        if statistics.restrict_layout(context.plan.layout).anatomy:  # Under DP, anatomy is local.
            selected = screen_moderators(context, means)
        selected += tuple(screen_edges(context, len(selected)))
    # The error in `centre` is common to all subjects, so it is also a direction of high curvature.
    centre_error = noise_power * shrinkage
    curvature = max(
        centre_error / (1 + centre_error) / 0.6, means[PairStatistic.MAGNITUDE].max() ** 2
    )
    return ScreeningResult(
        ComponentFeatures(centre=centre, screened_features=selected), float(curvature)
    )


def screen_edges(context: FoldContext, selected_count: int) -> list[ScreenedFeature]:
    """Select single edges whose z = |Σ signed label · edge| / √(null variance) passes the FDR.

    Under DP the query is skipped if it could not detect a large effect.

    Args:
        context: The fold.
        selected_count: The number of slots that other screened features already occupy.

    Returns:
        The edges, in descending order of z.
    """
    plan, statistics = context.plan, context.global_statistics
    blocks = [block for block in plan.layout.blocks if block.kind == "edges"]
    offsets = np.cumsum([0, *(block.size for block in blocks)])
    minority = min(statistics.prevalence, 1 - statistics.prevalence)
    entry_scale = offsets[-1] ** -0.5
    sampling_variance = statistics.subject_count * minority / (1 - minority) * entry_scale**2
    allocator = build_release_allocator(plan.privacy_mode, Release.EDGES)
    mu_squared = allocator(EXPECTED_REMAINING_FRACTION * plan.budget)
    unit_effect = statistics.subject_count * minority * entry_scale
    if mu_squared:
        expected_std = plan.compute_total_noise_std(UNIT_VECTOR_SENSITIVITY, mu_squared)
        if unit_effect < MIN_DETECTABLE_Z * expected_std:
            return []
    sums, noise_std = context.aggregate_release("connections", EdgeScreeningQuery(), Release.EDGES)
    variance = sampling_variance + noise_std**2
    z = np.abs(sums.values) / variance**0.5
    # A diffuse effect inflates every z. The dense weights capture it, so rescale by the median.
    z /= max(float(np.median(z)) / MEDIAN_ABSOLUTE_Z, 1)
    fdr = np.interp(noise_std**2 / variance, [0, 1], [SAMPLING_FDR, NOISE_FDR])
    edge_count = min((compute_q_values(z) < fdr).sum(), MAX_SCREENED_FEATURES - selected_count)
    edges = np.argsort(-z, kind="stable")[:edge_count]
    return [
        ScreenedFeature(
            atlas=blocks[block_index].atlas,
            pair=edge - offsets[block_index],
            centre=0,
            std=EDGE_SCALE,
            z_score=z[edge],
        )
        for edge, block_index in zip(edges, offsets.searchsorted(edges, "right") - 1, strict=True)
    ]


def screen_moderators(context: FoldContext, means: FloatArray) -> tuple[ScreenedFeature, ...]:
    """Select pairs whose effect reverses with an anatomical feature, in descending order of z.

    Args:
        context: The fold.
        means: The mean strength and magnitude of each pair, [2, pair]. A moderated effect has both
            signs, so the pairs of largest magnitude are the candidates.
    """
    strengths, magnitudes = means[0], np.maximum(means[1], 0.5 * means.shape[1] ** -0.5)
    candidates = [
        ScreenedFeature(pair=pair, centre=strengths[pair], std=0.85 * magnitudes[pair])
        for pair in np.argsort(-magnitudes, kind="stable")[:CANDIDATE_PAIR_COUNT]
    ]
    moderators = Moderator.ANATOMY + np.arange(2 * len(context.plan.layout.anatomy))
    plain_z, z = _query_z_scores(context, "moderators", candidates, moderators, 0.0 * moderators)
    critical_value = -ndtri(FAMILYWISE_ERROR_RATE / 2 / z.size)
    best_z, best_moderators = z.max(1), moderators[z.argmax(1)]
    is_significant = best_z > np.maximum(critical_value, plain_z + MODERATOR_MARGIN)
    rows = [row for row in np.argsort(-best_z, kind="stable") if is_significant[row]]

    thresholds: dict[int, float] = {}
    for row in rows:
        if (moderator := best_moderators[row]) not in thresholds and len(
            thresholds
        ) < MAX_MODERATORS:
            label, columns = f"moderator {moderator}", np.full(len(MODERATOR_THRESHOLDS), moderator)
            _, [scores] = _query_z_scores(
                context, label, [candidates[row]], columns, MODERATOR_THRESHOLDS
            )
            weights = np.exp(2 * (scores - scores.max()))
            thresholds[moderator] = float(np.average(MODERATOR_THRESHOLDS, weights=weights))
    selected = [
        ScreenedFeature.model_validate(
            dict(candidates[row])
            | {"moderator": moderator, "threshold": thresholds[moderator], "z_score": best_z[row]}
        )
        for row in rows
        if (moderator := best_moderators[row]) in thresholds
    ]
    return tuple(selected[:MAX_SCREENED_FEATURES])


def _query_z_scores(
    context: FoldContext,
    label: str,
    features: list[ScreenedFeature],
    moderators: NDArray[np.integer],
    thresholds: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Return each feature's |z| alone, [feature], and with each moderator, [feature, moderator]."""
    query = FeatureScreeningQuery(
        scaled_features=tuple(features),
        moderators=np.r_[Moderator.NONE, moderators],
        thresholds=np.r_[0, thresholds],
    )
    statistics = context.global_statistics
    minority = min(statistics.prevalence, 1 - statistics.prevalence)
    variance = statistics.subject_count * minority / (1 - minority) * FEATURE_MEAN_SQUARE
    z = np.abs(context.aggregate_query(label, query).values) / np.sqrt(variance)
    return z[:, 0], z[:, 1:]
