"""Fit a fold's `GlobalStatistics`: ComBat's pooled regression or, under DP, noised means."""

import math
from itertools import dropwhile

import numpy as np
import torch

from lgmf_core.features.combat import (
    CombatParameters,
    CombatSums,
    PartialFeatureSums,
    find_partial_features,
)
from lgmf_core.features.connectivity import convert_edges_to_matrices
from lgmf_core.features.global_statistics import (
    GlobalStatistics,
    build_mean_only_parameters,
    fit_combat_parameters,
)
from lgmf_core.features.label_balance import estimate_prevalences
from lgmf_core.features.region_order import CRITICAL_Z, MIN_SIMILARITY_FRACTION, RegionOrderError
from lgmf_core.models.components import fit_component_basis
from lgmf_core.protocol.forecast import choose_component_count
from lgmf_core.protocol.messages import (
    AnatomyStatisticsQuery,
    BatchLabelCountQuery,
    GlobalStatisticsQuery,
    MeanConnectivityQuery,
    OutlierCountQuery,
    PartialFeatureQuery,
)
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.errors import LgmfError
from lgmf_server.training.budget import Release
from lgmf_server.training.context import FoldContext

MIN_SUBJECTS_PER_LABEL = 2
PREVALENCE_PRIOR_STD = 0.15
COUNT_MARGIN_Z = 3
MIN_SCALED_SHRINKAGE = 9  # A bound on shrinkage · √edges, which is about √2 for pure noise.


class TooFewSubjectsError(LgmfError):
    """Too few training subjects have one of the labels, or the T1 images that the study needs."""


def fit_exact_statistics(
    context: FoldContext, brain_age_weights: FloatArray | None = None
) -> GlobalStatistics:
    """Fit the statistics without DP. They equal those of the pooled data.

    Args:
        context: The fold.
        brain_age_weights: The encoder whose features complete the anatomy block, if there is one.

    Raises:
        TooFewSubjectsError: If a label has fewer than `MIN_SUBJECTS_PER_LABEL` training subjects.
    """
    sums = context.aggregate_query("reference", GlobalStatisticsQuery())
    task = context.study.task
    for label, count in zip(
        (task.negative_name, task.positive_name), sums.label_counts, strict=True
    ):
        if count < MIN_SUBJECTS_PER_LABEL:
            raise TooFewSubjectsError(
                f"Only {count:.0f} training subjects have {task.column} = {label!r}; at least "
                f"{MIN_SUBJECTS_PER_LABEL} are required. Check the participants tables and the "
                "study's task."
            )
    block_sums = dict(sums.blocks)
    if context.plan.layout.anatomy:
        block_sums["anatomy"] = context.aggregate_query(
            "anatomy", AnatomyStatisticsQuery(brain_age_weights=brain_age_weights)
        )
    partial_sums = _aggregate_partial_sums(context, block_sums, brain_age_weights)
    parameters = {
        name: fit_combat_parameters(block, partial_sums.get(name))
        for name, block in block_sums.items()
    }
    moments = {}
    for name, (count, total, squares) in sums.log_size_sums.items():
        if count >= context.study.privacy.smallest_group:
            moments[name] = total / count, max(squares / count - (total / count) ** 2, 1e-4) ** 0.5
    return GlobalStatistics(
        combat_parameters=parameters,
        prevalence=sums.label_counts[1] / sums.label_counts.sum(),
        subject_count=sums.label_counts.sum(),
        brain_age_weights=brain_age_weights,
        components=_fit_components(context, parameters, context.study.model.components),
        log_ratio_moments=moments,
    )


def fit_private_statistics(context: FoldContext) -> GlobalStatistics:
    """Fit the statistics under DP, from one noised sum of unit-norm edge vectors and labels.

    Each atlas's sum s is multiplied by the James-Stein factor 1 − σ² / mean(s²). Otherwise its
    noise would increase the norm of every subject's centred vector.
    """
    query = MeanConnectivityQuery()
    sums, noise_std = context.aggregate_release("reference", query, Release.MEANS)
    subject_count, prevalence = _estimate_count_and_prevalence(
        sums.labels, noise_std, sum(context.plan.subject_counts)
    )
    divisor = subject_count * query.compute_block_norm(len(sums.blocks))
    parameters, shrinkage = {}, {}
    for atlas, total in sums.blocks.items():
        shrinkage[atlas] = float(np.clip(1 - noise_std**2 / np.mean(total**2), 0.01, 1))
        mean = total * shrinkage[atlas] / divisor
        parameters[f"{atlas}/edges"] = build_mean_only_parameters(mean, context.study.harmonisation)
    component_count = min(
        context.study.model.components, choose_component_count(context.plan, subject_count)
    )
    return GlobalStatistics(
        combat_parameters=parameters,
        prevalence=prevalence,
        subject_count=subject_count,
        components=_fit_components(context, parameters, component_count),
        shrinkage=shrinkage,
        subject_count_margin=COUNT_MARGIN_Z * _compute_count_std(noise_std),
    )


def fit_batch_prevalences(context: FoldContext, prevalence: float) -> FloatArray:
    """Estimate each batch's prevalence under DP, as [site, bucket], from noised label counts."""
    counts, noise_std = context.aggregate_release(
        "batch labels", BatchLabelCountQuery(), Release.BATCH_LABELS
    )
    estimates = [estimate_prevalences(site, noise_std, prevalence) for site in counts.values]
    return np.array(estimates, np.float32)


def check_private_region_order(context: FoldContext) -> None:
    """Check the sites' region order from a noised count of their outlier scans.

    Under DP a site cannot decide this locally, because stopping would disclose its records.

    Raises:
        RegionOrderError: If most of a site's scans are outliers, beyond what noise explains.
    """
    statistics, layout = context.global_statistics, context.plan.layout
    listed_count = sum(context.plan.subject_counts)
    site_fractions = np.array(context.plan.subject_counts) / listed_count
    # The mean was divided by a noised count. An underestimate would make every scan an outlier.
    count_correction = statistics.subject_count / min(
        statistics.subject_count + statistics.subject_count_margin, listed_count
    )
    min_similarity = np.full((len(site_fractions), len(layout.atlases)), -1.0)
    for column, atlas in enumerate(layout.atlases):
        mean = statistics.combat_parameters[f"{atlas}/edges"].mean
        if statistics.shrinkage[atlas] > MIN_SCALED_SHRINKAGE / math.sqrt(len(mean)):
            # A typical scan's inner product with the shrunk mean is that mean's squared norm. A
            # site's own contribution to the mean resembles its scans in any region order.
            fractions = np.minimum(
                site_fractions + MIN_SIMILARITY_FRACTION * (1 - site_fractions), 0.7
            )
            min_similarity[:, column] = count_correction * (mean @ mean) * fractions
    counts, noise_std = context.aggregate_release(
        "order", OutlierCountQuery(min_similarity=min_similarity), Release.REGION_ORDER
    )
    max_counts = np.maximum(site_fractions * statistics.subject_count / 2, CRITICAL_Z * noise_std)
    for site, count, max_count in zip(layout.sites, counts.values, max_counts, strict=True):
        if count > max_count:
            raise RegionOrderError(site, " or ".join(layout.atlases))


def _aggregate_partial_sums(
    context: FoldContext, block_sums: dict[str, CombatSums], brain_age_weights: FloatArray | None
) -> dict[str, PartialFeatureSums]:
    """Aggregate the sums of the blocks that have partly missing features, if any has."""
    blocks = {
        name: partial
        for name, sums in block_sums.items()
        if (partial := find_partial_features(sums))
    }
    assert context.stage_config.fold
    prefix, label = f"{context.stage_config.fold.name}/", "partial features"
    stored_labels = context.aggregator.journal.list_labels()
    later_labels = set(dropwhile(lambda stored: stored != f"{prefix}reference", stored_labels))
    later_labels -= {f"{prefix}reference", f"{prefix}anatomy"}
    # If version 0.2.0 continued this fold without these sums, its rounds assume its statistics.
    if not blocks or (later_labels and prefix + label not in later_labels):
        return {}
    query = PartialFeatureQuery(
        blocks=blocks, brain_age_weights=brain_age_weights if "anatomy" in blocks else None
    )
    return context.aggregate_query(label, query).blocks


def _compute_count_std(noise_std: float) -> float:
    return noise_std / MeanConnectivityQuery.label_norm * math.sqrt(2)


def _estimate_count_and_prevalence(
    label_sums: FloatArray, noise_std: float, listed_count: int
) -> tuple[float, float]:
    """Clip the noised count to a plausible range, and shrink the prevalence towards one half."""
    controls, patients = label_sums / MeanConnectivityQuery.label_norm
    count_std = _compute_count_std(noise_std)
    min_count = min(2 * count_std, 0.8 * listed_count)
    subject_count = max(float(np.clip(controls + patients, min_count, listed_count)), 1)
    shrinkage = 1 / (1 + (count_std / (2 * subject_count) / PREVALENCE_PRIOR_STD) ** 2)
    prevalence = 0.5 + shrinkage * (patients - controls) / (2 * subject_count)
    return subject_count, float(np.clip(prevalence, 0.02, 0.98))


def _fit_components(
    context: FoldContext, parameters: dict[str, CombatParameters], component_count: int
) -> dict[str, FloatArray]:
    components = {}
    for name, atlas in context.plan.layout.atlases.items() if component_count else ():
        mean = convert_edges_to_matrices(
            torch.tensor(parameters[f"{name}/edges"].mean), atlas.region_count
        )
        components[name] = fit_component_basis(mean, component_count).numpy()
    return components
