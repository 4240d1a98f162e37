"""Likelihood-ratio membership inference against a study's aggregates and its model.

Each repeat trains two models, one on each half of a random split of the subjects. The attacker
holds every record and infers which subjects were in the training set.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lgmf_client.dataset import LocalDataset
from lgmf_core.cohort.site_data import SiteData
from lgmf_core.features.splits import split_subjects
from lgmf_core.protocol.plan import Plan
from lgmf_core.scoring.global_model import GlobalScorer
from lgmf_core.stats.histograms import FloatArray, count_concordant_pairs
from lgmf_core.study import Study
from lgmf_core.trained import TrainedModel
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.handshake import negotiate_plan
from lgmf_server.analyses.classification import fit_models
from lgmf_server.simulation.aggregate_attack import (
    LikelihoodRatios,
    RecordingAggregator,
    compute_likelihood_ratios,
)
from lgmf_server.simulation.simulator import (
    SiteLoaders,
    create_simulated_sites,
    get_public_identities,
    open_local_grid,
)

FALSE_POSITIVE_RATE = 0.01
# Targets per model. Every query is recomputed for each target, which dominates the run time.
DEFAULT_TARGET_COUNT = 50
ALL_AGGREGATES, MODEL_RELEASE = "All of these", "Model"


class AttackResult(NamedTuple):
    """The success of one attack.

    Attributes:
        auroc: The AUROC of members against non-members.
        true_positive_rate: The fraction of members detected at `FALSE_POSITIVE_RATE`.
        auroc_bound: The highest AUROC that the release's noise allows, or None without noise.
    """

    auroc: float
    true_positive_rate: float
    auroc_bound: float | None


def run_membership_inference(
    study: Study,
    loaders: SiteLoaders,
    repeat_count: int,
    on_progress: Callable[[str, float], None],
    *,
    target_count: int = DEFAULT_TARGET_COUNT,
) -> dict[str, AttackResult]:
    """Train `repeat_count` pairs of models, and attack their aggregates and the models themselves.

    Args:
        study: The settings. Its split is replaced by two-fold cross-validation.
        loaders: For each site name, a function that loads the site's data.
        repeat_count: At least 2, since the other repeats supply the shadow models.
        on_progress: Called with the activity and the completed fraction.
        target_count: The approximate number of targets per model. With 0, only the model is
            attacked.

    Returns:
        A result for each message kind, then for `ALL_AGGREGATES`, then for `MODEL_RELEASE`.
    """
    overrides = {"evaluation": {"split": "cv", "folds": 2}, "analyses": ["classification"]}
    loaders = {name: partial(_load_without_folds, load) for name, load in loaders.items()}
    ratios_by_kind: dict[str, list[LikelihoodRatios]] = {}
    observations = []

    def report_progress(repeat_index: int, activity: str, completed_fraction: float) -> None:
        on_progress(
            f"repeat {repeat_index + 1}, {activity}",
            (repeat_index + completed_fraction) / repeat_count,
        )

    for repeat_index in range(repeat_count):
        repeat_study = study.changed(overrides | {"seed": study.seed + repeat_index})
        sites = create_simulated_sites(repeat_study, loaders)
        identities = get_public_identities(sites)
        datasets = [site.dataset for site in sites.values()]
        with open_local_grid(sites) as grid:
            aggregator = RecordingAggregator(Channel(grid, identities, study.deadline_seconds))
            validated_plan = negotiate_plan(
                aggregator, repeat_study, identities.values(), final_fit=False
            )
            models, _ = fit_models(
                aggregator, validated_plan, partial(report_progress, repeat_index)
            )
        plan = validated_plan.plan
        for model in models:
            observations.append(
                np.hstack([_compute_margins(model, plan, dataset) for dataset in datasets])
            )
            releases = [
                release
                for release in aggregator.releases
                if release.stage_config.fold == model.fold
            ]
            if releases and target_count:
                model_ratios = compute_likelihood_ratios(releases, datasets, target_count)
                log_ratios, costs = zip(*model_ratios.values(), strict=True)
                model_ratios[ALL_AGGREGATES] = LikelihoodRatios(np.sum(log_ratios, 0), sum(costs))
                for kind, ratios in model_ratios.items():
                    ratios_by_kind.setdefault(kind, []).append(ratios)

    results = {
        kind: _evaluate_aggregate_attack(ratios_by_kind[kind])
        for kind in sorted(ratios_by_kind, key=ALL_AGGREGATES.__eq__)
    }
    margins, membership = np.stack(observations, 1)
    scores = compute_model_log_ratios(margins, membership > 0).ravel()
    mu_squared = plan.budget or math.inf
    return results | {MODEL_RELEASE: _evaluate_attack(scores, membership.ravel() > 0, mu_squared)}


def _compute_margins(model: TrainedModel, plan: Plan, dataset: LocalDataset) -> FloatArray:
    """Return [2, subject]: the logit signed by the true label, and training-set membership."""
    subjects = dataset.get_subjects(plan)
    labelled_mask, labelled = subjects.labelled_mask, subjects.select_rows(subjects.labelled_mask)
    # The model file does not identify a site's training set, so all records calibrate ComBat.
    scorer = GlobalScorer(
        model, subjects, np.zeros_like(labelled_mask), labelled_mask, dataset.device
    )
    logits = scorer.score_subjects(scorer.preprocess_subjects(labelled)).logit
    training_mask = split_subjects(subjects, model.study, model.fold).training_mask
    return np.stack([logits * (2 * labelled.labels - 1), training_mask[labelled_mask]])


def _evaluate_aggregate_attack(ratios_by_model: list[LikelihoodRatios]) -> AttackResult:
    log_ratios = np.hstack([ratios.log_ratios for ratios in ratios_by_model])
    member_mask = np.repeat([False, True], log_ratios.shape[1])
    return _evaluate_attack(
        log_ratios.ravel(), member_mask, max(ratios.mu_squared for ratios in ratios_by_model)
    )


def compute_model_log_ratios(margins: FloatArray, member_mask: np.ndarray) -> FloatArray:
    """Compute each margin's membership log likelihood ratio (Carlini et al. 2022).

    The other repeats' models are the shadow models, which give each subject's mean margin as a
    member and as a non-member.

    Args:
        margins: Shape [model, subject]. Models 2k and 2k + 1 belong to repeat k.
        member_mask: Shape [model, subject]: whether the model trained on the subject.
    """
    margins = margins / margins.std(1, keepdims=True)
    repeat_indices, log_ratios = np.arange(len(margins)) // 2, np.zeros_like(margins)
    for model_index, margin in enumerate(margins):
        shadow_mask = repeat_indices != repeat_indices[model_index]
        in_mean, out_mean = (
            np.average(margins[shadow_mask], 0, member_mask[shadow_mask] == is_member)
            for is_member in (True, False)
        )
        # With so few shadow models, one mean shift for all subjects is the better estimate.
        log_ratios[model_index] = np.mean(in_mean - out_mean) * (margin - (in_mean + out_mean) / 2)
    return np.asarray(log_ratios)


def compute_auroc_bound(mu: float) -> float:
    """Compute Φ(μ/√2), the highest AUROC of any test against a μ-GDP release."""
    return NormalDist().cdf(mu / 2**0.5)


def _load_without_folds(load_site: Callable[[], SiteData]) -> SiteData:
    site = load_site()
    return replace(site, participants=site.participants.assign(fold=np.nan), has_fold_column=False)


def _evaluate_attack(
    scores: FloatArray, member_mask: np.ndarray, mu_squared: float
) -> AttackResult:
    concordant_count, pair_count = count_concordant_pairs(scores, member_mask.astype(float))
    threshold = np.quantile(scores[~member_mask], 1 - FALSE_POSITIVE_RATE)
    bound = compute_auroc_bound(mu_squared**0.5) if math.isfinite(mu_squared) else None
    return AttackResult(
        float(concordant_count / pair_count), float(np.mean(scores[member_mask] > threshold)), bound
    )
