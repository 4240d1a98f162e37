"""Handlers for the differences between patients and controls in the unharmonised features."""

import math
from collections.abc import Iterator

import numpy as np
import pandas as pd

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_core.features.splits import IntArray
from lgmf_core.features.subjects import Column
from lgmf_core.features.yeo_networks import NetworkPairs
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import ADJUSTMENT_COVARIATES, AggregateResult, FeatureSlice
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.stats.heterogeneity import compute_weighted_powers
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.matched_pairs import PairSums, compute_pair_sums
from lgmf_core.stats.regression import (
    ScatterSums,
    centre_columns,
    compute_scatter_sums,
    estimate_label_effect,
)


class EffectDesign:
    """The regression design of covariates and label, with one stratum (intercept) per scanner.

    A subject with a missing covariate is excluded, unless most subjects of that scanner lack it.
    Those subjects then form a separate stratum, so a site that never recorded it still contributes.

    Attributes:
        rows: The included subjects' indices, which the other arrays follow.
        matrix: Shape [row, covariate + 1]. The last column is the label.
    """

    def __init__(self, context: QueryContext) -> None:
        subjects = context.subjects
        covariates = subjects.scale_covariates(ADJUSTMENT_COVARIATES).numpy()
        rows = np.flatnonzero(subjects.labelled_mask)
        scanners = _encode_groups(subjects.table[Column.BATCH])[rows]
        missing_mask = ~np.isfinite(covariates[rows])
        required_mask = (
            pd.DataFrame(missing_mask).groupby(scanners).transform("mean").to_numpy() <= 0.5
        )
        included_mask = ~(missing_mask & required_mask).any(1)
        self.rows = rows[included_mask]
        self.strata = _encode_groups(scanners, *missing_mask.T)[included_mask]
        filled = np.where(missing_mask, 0, covariates[rows])
        self.matrix = np.column_stack([filled, subjects.labels[rows]])[included_mask]
        self.sites = np.array(subjects.table[Column.SITE], dtype=str)[self.rows]
        self._site_names = context.dataset.site_names

    def compute_site_sums(self, values: FloatArray) -> Iterator[tuple[str, ScatterSums]]:
        """Yield each local site's name and scatter sums, given all [subject, feature] values."""
        for site in self._site_names:
            mask = self.sites == site
            yield (
                site,
                compute_scatter_sums(self.matrix[mask], values[self.rows[mask]], self.strata[mask]),
            )


@handle_query.register
def handle_anatomy_variance(
    query: messages.AnatomyVarianceQuery, context: QueryContext
) -> AggregateResult:
    """Return the root of each feature's sum of squares within strata."""
    design, values = context.get_state(EffectDesign), _select_features(context, query.features)
    sum_of_squares = np.zeros(values.shape[1])
    for stratum in np.unique(design.strata):
        centred, _ = centre_columns(values[design.rows[design.strata == stratum]])
        sum_of_squares += np.square(centred).sum(0)
    return AggregateResult(values=np.sqrt(sum_of_squares))


@handle_query.register
def handle_group_regression(
    query: messages.GroupRegressionQuery, context: QueryContext
) -> messages.RegressionSums:
    """Return the scatter sums, and the weighted powers of each site's effect size."""
    values = _select_features(context, query.features)
    min_group_size = context.study.privacy.smallest_group
    if query.feature_scales is not None:
        values = values / query.feature_scales.reshape(values.shape[1])
    site_sums = [sums for _, sums in context.get_state(EffectDesign).compute_site_sums(values)]
    pooled = {
        name: sum(getattr(sums, name) for sums in site_sums) for name in ScatterSums.model_fields
    }
    effects = [estimate_label_effect(sums, min_group_size) for sums in site_sums]
    powers = np.sum([compute_weighted_powers(effect) for effect in effects], 0)
    return messages.RegressionSums(pooled=ScatterSums(**pooled), site_effect_powers=powers)


@handle_query.register
def handle_site_effect_size(
    query: messages.SiteEffectSizeQuery, context: QueryContext
) -> messages.SiteEffectSizeReply:
    """Return Hedges' g and its margin for each site whose policy and group sizes allow it."""
    min_group_size = max(context.min_shared_count, context.study.privacy.smallest_group)
    if min_group_size == math.inf:
        return messages.SiteEffectSizeReply(sites={})
    values = np.column_stack([_select_features(context, source)[:, 0] for source in query.features])
    norms = np.linalg.norm(centre_columns(values)[0], axis=0)
    values = values / np.where(norms > 0, norms, 1)
    effects = {}
    for site, sums in context.get_state(EffectDesign).compute_site_sums(values):
        effect = estimate_label_effect(sums, min_group_size).apply_hedges_correction()
        if np.isfinite(effect.cohens_d).any():
            effects[site] = np.stack([effect.cohens_d, effect.margin])
    return messages.SiteEffectSizeReply(sites=effects)


@handle_query.register
def handle_matched_pairs(query: messages.MatchedPairsQuery, context: QueryContext) -> PairSums:
    """Compare the network means of subjects who share a scanner and every covariate's bin."""
    subjects = context.subjects
    bin_indices = []
    for name, edges in query.bin_edges.items():
        values = np.array(subjects.table[name], dtype=float)
        bin_indices.append(np.where(np.isnan(values), -1, np.digitize(values, edges)))
    strata = _encode_groups(subjects.table[Column.BATCH], *bin_indices)
    means = _select_features(context, FeatureSlice(kind="networks", atlas=query.atlas))
    return compute_pair_sums(means, subjects.labels, strata)


def _select_features(context: QueryContext, features: FeatureSlice) -> FloatArray:
    """Return [subject, feature], with NaN for missing values."""
    subjects, plan = context.subjects, context.plan
    if features.kind == "anatomy":
        values: FloatArray = subjects.blocks["anatomy"].numpy()
    else:
        values = subjects.fisher_z[features.atlas].numpy()
    if features.kind == "networks":
        regions = resolve_regions(plan.layout.atlases, plan.study.regions)[features.atlas]
        values = NetworkPairs(regions).compute_means(values)
    return values[:, features.start : features.start + features.count]


def _encode_groups(*columns: object) -> IntArray:
    """Return an integer code for each row's combination of values."""
    codes = np.column_stack([pd.factorize(np.asarray(column))[0] for column in columns])
    return np.unique(codes, axis=0, return_inverse=True)[1].ravel()
