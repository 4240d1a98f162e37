"""Patient-control differences in each feature, and in mean connectivity by pair of networks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd

from lgmf_core.features.connectivity import get_edge_indices
from lgmf_core.features.yeo_networks import NetworkPairs
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import ADJUSTMENT_COVARIATES, MAX_FEATURES_PER_QUERY, FeatureSlice
from lgmf_core.protocol.plan import Plan
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.stats.heterogeneity import compute_heterogeneity
from lgmf_core.stats.matched_pairs import NoisedEstimate, estimate_noised_effect
from lgmf_core.stats.multiple_testing import adjust_p_values
from lgmf_core.stats.noise_limits import MAX_COHENS_D_MARGIN, estimate_required_subjects
from lgmf_core.stats.regression import estimate_label_effect, find_varying_covariates
from lgmf_server.analyses import table_budget
from lgmf_server.analyses.context import AnalysisContext, AnalysisResult

FALSE_DISCOVERY_RATE = 0.05
# Anatomy is rescaled to these units. No site's sum of squares then exceeds a million, whatever a
# feature's original unit.
UNITS_PER_STD = 1000
ESTIMATE_COLUMNS = [name for name in NoisedEstimate._fields if name != "noise_margin"]
SITE_EFFECT_COLUMNS = ["source", "feature", "site", "d", "low", "high"]


@dataclass(frozen=True)
class EffectsResult(AnalysisResult):
    """The tables of group differences.

    Attributes:
        covariates: The covariates that the differences are adjusted for.
        uses_matched_pairs: Whether the adjustment is by matching instead of by regression.
        required_subject_count: The cohort size that the estimates need, if noise hides them.
    """

    covariates: tuple[str, ...]
    uses_matched_pairs: bool = False
    required_subject_count: int | None = None


class FeatureSource(NamedTuple):
    """A block of features. `feature_table` names each one, in the sites' column order."""

    features: FeatureSlice
    feature_table: pd.DataFrame


def compare_groups(context: AnalysisContext) -> EffectsResult:
    """Estimate group differences by matched pairs under DP, and by least squares otherwise."""
    context.report_progress("comparing the groups", 0)
    if context.plan.study.private:
        return _compare_by_matched_pairs(context)
    return _compare_by_least_squares(context)


def _compare_by_least_squares(context: AnalysisContext) -> EffectsResult:
    sources = list(_iter_sources(context.plan))
    varying_mask = np.zeros(len(ADJUSTMENT_COVARIATES), dtype=bool)
    total_count, completed_count = sum(len(source.feature_table) for source in sources), 0
    source_tables: dict[str, list[pd.DataFrame]] = {"effects": [], "networks": []}
    top_features: list[tuple[FeatureSlice, pd.Series]] = []
    for features, feature_table in sources:
        chunks = []
        for start in range(0, len(feature_table), MAX_FEATURES_PER_QUERY):
            context.report_progress("comparing the groups", (completed_count + start) / total_count)
            chunk, chunk_varying_mask = _fit_regressions(
                context, features.model_copy(update={"start": start})
            )
            chunks.append(chunk)
            varying_mask |= chunk_varying_mask
        completed_count += len(feature_table)
        table = feature_table.join(pd.concat(chunks, ignore_index=True))
        source_tables["networks" if features.kind == "networks" else "effects"].append(table)
        if table["t"].notna().any() and features.kind != "networks":
            index = int(table["t"].abs().idxmax())
            top_features.append((features.model_copy(update={"start": index}), table.iloc[index]))
    tables = {
        name: _insert_q_values(pd.concat(frames, ignore_index=True))
        for name, frames in source_tables.items()
    }
    tables["effects_by_site"] = _fetch_site_effects(
        context, top_features[: messages.MAX_SITE_EFFECTS]
    )
    return EffectsResult(tuple(compress(ADJUSTMENT_COVARIATES, varying_mask)), tables=tables)


def _fit_regressions(
    context: AnalysisContext, features: FeatureSlice
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return a row of estimates per feature, and the mask of the covariates that vary."""
    aggregator, stage_config = context.aggregator, context.stage_config
    min_group_size, scales = context.plan.study.privacy.smallest_group, None
    label = f"{features.kind} of {features.atlas or 'the brain'} from {features.start}"
    if features.kind == "anatomy":
        query = messages.AnatomyVarianceQuery(features=features)
        stds = aggregator.aggregate_query(f"spreads in {label}", stage_config, query).values
        scales = np.where(stds > 0, stds / UNITS_PER_STD, 1)
    sums = aggregator.aggregate_query(
        label, stage_config, messages.GroupRegressionQuery(features=features, feature_scales=scales)
    )
    fit = estimate_label_effect(sums.pooled, min_group_size)
    heterogeneity = compute_heterogeneity(sums.site_effect_powers)
    margin = fit.margin
    # Round `n` down, since the few subjects who lack a feature are a small group too.
    count_step = 2 * min_group_size
    columns = {
        "difference": fit.difference * (1 if scales is None else scales),
        "d": fit.cohens_d,
        "low": fit.cohens_d - margin,
        "high": fit.cohens_d + margin,
        "t": fit.t_statistic,
        "p": fit.p_value,
        "n": (sums.pooled.subject_counts.sum(0) // count_step * count_step).astype(int),
        "sites": heterogeneity.site_count.astype(int),
        "i_squared": heterogeneity.i_squared,
        "p_heterogeneity": heterogeneity.p_value,
    }
    return pd.DataFrame(columns), find_varying_covariates(sums.pooled)


def _fetch_site_effects(
    context: AnalysisContext, top_features: list[tuple[FeatureSlice, pd.Series]]
) -> pd.DataFrame:
    """Query the effect size of each top feature at the sites whose policy shares results."""
    aggregator, label = context.aggregator, "effects by site"
    if stored_reply := aggregator.journal.read_reply(label):
        site_effects = messages.SiteEffectSizeReply.from_bytes(stored_reply).sites
    elif top_features:
        query = messages.SiteEffectSizeQuery(features=tuple(feature for feature, _ in top_features))
        replies = aggregator.query_connected_sites(context.stage_config, query).values()
        site_effects = {
            site: effects
            for site, effects in {**reply.sites for reply in replies}.items()
            if effects.shape == (2, len(top_features))
        }
        aggregator.journal.write_reply(
            label, messages.SiteEffectSizeReply(sites=site_effects).to_bytes()
        )
    rows = []
    for index, (_, feature_row) in enumerate(top_features):
        for site in sorted(site_effects):
            effect_size, margin = site_effects[site][:, index]
            interval = effect_size - margin, effect_size + margin
            rows.append(
                (feature_row["source"], feature_row["feature"], site, effect_size, *interval)
            )
    return pd.DataFrame(rows, columns=SITE_EFFECT_COLUMNS).dropna().reset_index(drop=True)


def _compare_by_matched_pairs(context: AnalysisContext) -> EffectsResult:
    """Query only one atlas's network means, since noise grows with the number of statistics."""
    plan, aggregator, stage_config = context.plan, context.aggregator, context.stage_config
    features, feature_table = max(
        _iter_network_sources(plan), key=lambda source: len(source.feature_table)
    )
    required_count = table_budget.estimate_subjects_for_effects(plan)
    if required_count and not table_budget.read_stored_reply(aggregator, "networks"):
        return _withhold_effects(feature_table, required_count)
    query = messages.MatchedPairsQuery(atlas=features.atlas)
    allocator = None if required_count else table_budget.build_table_allocator(plan, "effects")
    sums = aggregator.aggregate_query("networks", stage_config, query, allocator)
    estimate = estimate_noised_effect(sums, aggregator.get_noise_std("networks", stage_config))
    if (margin := float(np.median(estimate.noise_margin))) > MAX_COHENS_D_MARGIN:
        max_margin = table_budget.PLANNING_FRACTION * MAX_COHENS_D_MARGIN
        estimated_count = estimate_required_subjects(sum(plan.subject_counts), margin, max_margin)
        return _withhold_effects(feature_table, required_count or estimated_count)
    # A pair of networks with little variance has more noise in its d than the others.
    noisy_mask = estimate.noise_margin > MAX_COHENS_D_MARGIN
    table = feature_table.assign(
        **{name: np.where(noisy_mask, np.nan, getattr(estimate, name)) for name in ESTIMATE_COLUMNS}
    )
    tables = {"networks": _insert_q_values(table)}
    return EffectsResult(ADJUSTMENT_COVARIATES, uses_matched_pairs=True, tables=tables)


def _withhold_effects(feature_table: pd.DataFrame, required_count: int) -> EffectsResult:
    table = _insert_q_values(feature_table.assign(**dict.fromkeys(ESTIMATE_COLUMNS, np.nan)))
    return EffectsResult(ADJUSTMENT_COVARIATES, True, required_count, tables={"networks": table})


def _iter_sources(plan: Plan) -> Iterator[FeatureSource]:
    for atlas, regions in resolve_regions(plan.layout.atlases, plan.study.regions).items():
        names = np.array([region.name for region in regions], dtype=object)
        first, second = get_edge_indices(len(regions)).numpy()
        columns = {
            "source": atlas,
            "feature": names[first] + " - " + names[second],
            "first": pd.array(first + 1, "Int32"),
            "second": pd.array(second + 1, "Int32"),
        }
        yield FeatureSource(FeatureSlice(kind="connections", atlas=atlas), pd.DataFrame(columns))
    if anatomy := plan.layout.anatomy:
        columns = {"source": "anatomy", "feature": anatomy}
        yield FeatureSource(FeatureSlice(kind="anatomy"), pd.DataFrame(columns))
    yield from _iter_network_sources(plan)


def _iter_network_sources(plan: Plan) -> Iterator[FeatureSource]:
    for atlas, regions in resolve_regions(plan.layout.atlases, plan.study.regions).items():
        rows = [
            (atlas, " - ".join(pair).replace("_", " "), *pair)
            for pair in NetworkPairs(regions).pairs
        ]
        feature_table = pd.DataFrame(rows, columns=["source", "feature", "first", "second"])
        yield FeatureSource(FeatureSlice(kind="networks", atlas=atlas), feature_table)


def _insert_q_values(table: pd.DataFrame) -> pd.DataFrame:
    table.insert(table.columns.get_loc("p") + 1, "q", adjust_p_values(table["p"].to_numpy()))
    return table
