"""Handlers that run before any model is fitted: site metadata and the global statistics."""

import numpy as np
from torch import Tensor

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.training_set import TrainingSet
from lgmf_core.features.combat import CombatSums
from lgmf_core.features.global_statistics import compute_block_sums, compute_partial_block_sums
from lgmf_core.features.harmonisation import add_brain_age_features
from lgmf_core.features.label_balance import BATCH_BUCKET_COUNT, get_batch_buckets
from lgmf_core.features.subjects import LOG_RATIO_BASELINES, Subjects
from lgmf_core.privacy.mechanisms import normalise_rows
from lgmf_core.protocol import messages
from lgmf_core.stats.histograms import FloatArray


@handle_query.register
def handle_site_description(
    query: messages.SiteDescriptionQuery, context: QueryContext
) -> messages.SiteDescriptionReply:
    """Return the public metadata of each local site."""
    return messages.SiteDescriptionReply(sites=context.dataset.describe_sites(context.plan))


@handle_query.register
def handle_global_statistics(
    query: messages.GlobalStatisticsQuery, context: QueryContext
) -> messages.GlobalStatisticsSums:
    """Return ComBat's sums for the scans' blocks, the label counts and the log ratios' moments."""
    subjects, settings = context.get_state(TrainingSet).subjects, context.study.harmonisation
    blocks = [block.name for block in context.plan.layout.blocks if block.atlas]
    log_ratios = {name: subjects.compute_log_ratio(name).numpy() for name in LOG_RATIO_BASELINES}
    return messages.GlobalStatisticsSums(
        blocks={name: compute_block_sums(subjects, settings, name) for name in blocks},
        label_counts=_count_labels(subjects.labels),
        log_size_sums={
            name: np.nansum([np.isfinite(values), values, values**2], 1)
            for name, values in log_ratios.items()
        },
    )


@handle_query.register
def handle_anatomy_statistics(
    query: messages.AnatomyStatisticsQuery, context: QueryContext
) -> CombatSums:
    """Return ComBat's sums for the anatomy block, including any brain-age features."""
    subjects = add_brain_age_features(
        context.get_state(TrainingSet).subjects, query.brain_age_weights
    )
    return compute_block_sums(subjects, context.study.harmonisation, "anatomy")


@handle_query.register
def handle_partial_features(
    query: messages.PartialFeatureQuery, context: QueryContext
) -> messages.PartialFeatureReply:
    """Return the covariate sums of each partly missing feature."""
    subjects = add_brain_age_features(
        context.get_state(TrainingSet).subjects, query.brain_age_weights
    )
    return messages.PartialFeatureReply(
        blocks={
            name: compute_partial_block_sums(subjects, context.study.harmonisation, name, partial)
            for name, partial in query.blocks.items()
        }
    )


@handle_query.register
def handle_mean_connectivity(
    query: messages.MeanConnectivityQuery, context: QueryContext
) -> messages.MeanSums:
    """Sum each subject's edges and one-hot label, scaled to a joint norm of at most one."""
    training, atlases = context.get_state(TrainingSet), context.plan.layout.atlases
    subjects = training.subjects.select_rows(training.sample_mask)
    norm = query.compute_block_norm(len(atlases))
    return messages.MeanSums(
        blocks={name: norm * _normalise_edges(subjects, name).sum(0).numpy() for name in atlases},
        labels=query.label_norm * _count_labels(subjects.labels),
    )


@handle_query.register
def handle_batch_label_count(
    query: messages.BatchLabelCountQuery, context: QueryContext
) -> messages.AggregateResult:
    """Count the training subjects: [site, bucket, label]."""
    training, layout = context.get_state(TrainingSet), context.plan.layout
    counts = np.zeros((len(layout.sites), BATCH_BUCKET_COUNT, 2))
    sites, buckets = get_batch_buckets(training.subjects, context.study, layout)
    np.add.at(counts, (sites, buckets, training.subjects.labels.astype(int)), training.sample_mask)
    return messages.AggregateResult(values=counts)


@handle_query.register
def handle_outlier_count(
    query: messages.OutlierCountQuery, context: QueryContext
) -> messages.AggregateResult:
    """Count, by site, the subjects whose similarity to the mean is too low in any atlas."""
    training, layout = context.get_state(TrainingSet), context.plan.layout
    sites = training.preprocessed.site_indices.cpu().numpy()
    outlier_mask = np.zeros(len(sites), dtype=bool)
    for atlas, minimums in zip(layout.atlases, query.min_similarity.T, strict=True):
        mean = training.global_statistics.combat_parameters[f"{atlas}/edges"].mean
        outlier_mask |= _normalise_edges(training.subjects, atlas).numpy() @ mean < minimums[sites]
    for site, checks in context.dataset.confirmed_checks.items():
        if "connectivity" in checks:
            outlier_mask[sites == layout.sites.index(site)] = False
    return messages.AggregateResult(
        values=np.bincount(sites, outlier_mask & training.sample_mask, len(layout.sites))
    )


def _normalise_edges(subjects: Subjects, atlas: str) -> Tensor:
    return normalise_rows(subjects.blocks[f"{atlas}/edges"])


def _count_labels(labels: FloatArray) -> FloatArray:
    return np.array([(labels == 0).sum(), (labels == 1).sum()], dtype=float)
