"""Compute findings from the aggregated reply to an `ExplanationQuery`."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from lgmf_core.features.layout import Layout
from lgmf_core.protocol.messages import ExplanationSums, GroupContrast
from lgmf_core.regions.naming import group_anatomy_features
from lgmf_core.stats.histograms import FloatArray
from lgmf_server.analyses.interpretation.connections import EdgeRanker, select_top_indices
from lgmf_server.analyses.interpretation.findings import (
    EdgeMap,
    Interpretation,
    ModalityFraction,
    RankedFeatureGroup,
    SiteEffect,
)
from lgmf_server.analyses.interpretation.stability import (
    MIN_VARIANCE,
    StabilityResult,
    assess_stability,
)

TOP_FAMILY_COUNT = 5


def compute_findings(
    sums: ExplanationSums, layout: Layout, ranker: EdgeRanker, interpretation: Interpretation
) -> Interpretation:
    """Return `interpretation` with the findings added.

    Stability is assessed only if `interpretation.set_count` is not None.
    """
    label_sum_of_squares = float(sums.label_sum_of_squares[0])
    has_sets = interpretation.set_count is not None

    def evaluate_contrast(contrast: GroupContrast) -> tuple[FloatArray, StabilityResult | None]:
        differences = contrast.cross_products.sum(0) / label_sum_of_squares
        return differences, assess_stability(contrast, differences) if has_sets else None

    # An edge's effect is its contribution to the patients' mean logit minus the controls'.
    effects = np.concatenate(list(sums.edge_effects.values())) / label_sum_of_squares
    differences, stability = evaluate_contrast(
        _concatenate_contrasts(sums.measured_contrasts[atlas] for atlas in sums.edge_effects)
    )
    set_sizes = sums.subject_counts.sum(1)
    # The attention is zero only for a modality that no subject has.
    absent_modalities = {name for name, totals in sums.attention.items() if not totals.any()}
    modality_effects, attention = (
        {name: totals for name, totals in group.items() if name not in absent_modalities}
        for group in (sums.modality_effects, sums.attention)
    )
    interpretation = replace(
        interpretation,
        connections=ranker.rank_connections(effects, differences, stability),
        regions=ranker.rank_regions(
            effects, stability.stable_mask & (effects > 0) if stability else None
        ),
        modality_weights=_compute_modality_fractions(
            modality_effects, np.sum(list(modality_effects.values()), 0), has_sets
        ),
        modality_attention=_compute_modality_fractions(attention, set_sizes, has_sets),
        site_effects=_compute_site_effects(sums.site_effects),
        edge_maps=[
            EdgeMap("measured", *item) for item in ranker.split_by_atlas(differences).items()
        ],
    )
    if layout.anatomy:
        _, stability = evaluate_contrast(sums.measured_contrasts["anatomy"])
        interpretation = replace(
            interpretation, anatomy=_rank_anatomy_families(sums.pair_counts, layout, stability)
        )
    # TAGCN without its data-dependent graph learns one adjacency matrix for all subjects.
    learned_contrasts = sums.learned_contrasts.values()
    if any(contrast.null_variance.max() > MIN_VARIANCE for contrast in learned_contrasts):
        differences, stability = evaluate_contrast(_concatenate_contrasts(learned_contrasts))
        learned_maps = [
            EdgeMap("learned", *item) for item in ranker.split_by_atlas(differences).items()
        ]
        magnitudes = np.abs(differences)
        interpretation = replace(
            interpretation,
            learned_connections=ranker.rank_connections(magnitudes, differences, stability),
            learned_regions=ranker.rank_regions(
                magnitudes, stability.stable_mask if stability else None
            ),
            edge_maps=interpretation.edge_maps + learned_maps,
        )
    return interpretation


def _concatenate_contrasts(contrasts: Iterable[GroupContrast]) -> GroupContrast:
    cross_products, variances = zip(
        *((contrast.cross_products, contrast.null_variance) for contrast in contrasts), strict=True
    )
    return GroupContrast(
        cross_products=np.hstack(cross_products), null_variance=np.hstack(variances)
    )


def _compute_modality_fractions(
    numerators: dict[str, FloatArray], denominators: FloatArray, has_sets: bool
) -> dict[str, ModalityFraction]:
    """Divide each modality's sums by `denominators`. Each array has one value per subject set."""
    if not denominators.any():
        return {}
    has_range = has_sets and (denominators > 0).all()
    fractions = {}
    for name, sums in numerators.items():
        set_range = None
        if has_range:
            set_range = float(min(sums / denominators)), float(max(sums / denominators))
        fractions[name] = ModalityFraction(float(sums.sum() / denominators.sum()), set_range)
    return fractions


def _rank_anatomy_families(
    pair_counts: FloatArray, layout: Layout, stability: StabilityResult | None
) -> list[RankedFeatureGroup]:
    """Rank feature families by the drop in within-site AUROC when each is masked."""
    aurocs = pair_counts[:, 0] / pair_counts[:, 1]
    auroc_drops = aurocs[0] - aurocs[1:]
    families = list(group_anatomy_features(layout.anatomy).items())
    ranking = []
    for index in select_top_indices(auroc_drops, TOP_FAMILY_COUNT):
        name, columns = families[index]
        stable_count = int(stability.stable_mask[columns].sum()) if stability else None
        ranking.append(
            RankedFeatureGroup(name, float(auroc_drops[index]), len(columns), stable_count)
        )
    return ranking


def _compute_site_effects(block_sums: dict[str, FloatArray]) -> dict[str, SiteEffect]:
    """Compute ω² of a one-way ANOVA about the global mean, over each block's features."""
    effects = {}
    for block, sums in block_sums.items():
        between_squares, within_squares, group_count, subject_count = sums.T
        if (subject_count > group_count).all() and within_squares.all():
            null_squares = group_count * within_squares / (subject_count - group_count)
            before, after = np.maximum(between_squares - null_squares, 0) / (
                between_squares + within_squares
            )
            effects[block] = SiteEffect(float(before), float(after))
    return effects
