"""Evaluate a private study's models from two noised aggregates of their test subjects."""

from dataclasses import replace
from statistics import NormalDist

import numpy as np
from scipy.special import logit

from lgmf_core.features.splits import HOLDOUT_FOLD_COUNT
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.stats import noised_metrics
from lgmf_core.stats.concordance import NoisedConcordance
from lgmf_core.stats.histograms import Bins, FloatArray
from lgmf_core.stats.metrics import PredictionCounts
from lgmf_core.stats.noise_limits import (
    MAX_AUROC_MARGIN,
    MAX_PROPORTION_MARGIN,
    estimate_required_subjects,
)
from lgmf_core.study import Split
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.analyses.demographics import Demographics, estimate_best_auroc
from lgmf_server.analyses.evaluation import EvaluationResult, estimate_subjects_for_verdict
from lgmf_server.analyses.table_budget import (
    PLANNING_FRACTION,
    TABLE_BUDGET_FRACTION,
    read_stored_reply,
)
from lgmf_server.training.budget import build_fraction_allocator

# The fraction of the test partition's remaining budget that each attempt spends, in execution
# order. A cohort that can afford only coarse bins has no test of stability to save for.
CONCORDANCE_FRACTION = 0.62
HISTOGRAM_FRACTIONS = {noised_metrics.COARSE_BIN_COUNT: 0.9, noised_metrics.FINE_BIN_COUNT: 0.62}
STABILITY_FRACTION = 0.9
WITHIN_SITE_AUROC, DEMOGRAPHICS_BASELINE = "AUROC within sites", "the demographics baseline"
# The journals of release 0.2 hold the weight of the "pairs" aggregate at this scale.
STORED_WEIGHT_SCALE = 0.25


def evaluate_with_dp(
    aggregator: Aggregator, stage_config: StageConfig, demographics: Demographics | None
) -> EvaluationResult:
    """Spend most of the test budget on the within-site AUROC, and then some on a histogram."""
    return build_private_result(
        _query_concordance(aggregator, stage_config),
        *_query_histogram(aggregator, stage_config),
        demographics,
        sum(stage_config.plan.subject_counts),
    )


def build_private_result(
    concordance: NoisedConcordance,
    histogram: FloatArray,
    bins: Bins,
    histogram_std: float,
    demographics: Demographics | None,
    subject_count: int,
) -> EvaluationResult:
    """Estimate each statistic whose noise is within its limit, and list the others as withheld.

    Args:
        concordance: The model's noised concordance within scanners and folds.
        histogram: The noised test scores, of shape [label, bin].
        bins: The logit bins of `histogram`.
        histogram_std: The standard deviation of the noise in each count.
        demographics: The noised concordance of each covariate, if it was queried.
        subject_count: The public size of the cohort.
    """
    metrics, ratios = noised_metrics.compute_noised_metrics(histogram, bins, histogram_std)
    result, withheld = EvaluationResult(metrics), {}
    if concordance.noise_margin <= MAX_AUROC_MARGIN:
        auroc, interval = concordance.estimate_auroc()
        result = replace(result, within_site_auroc=auroc, within_site_auroc_interval=interval)
    else:
        withheld[WITHIN_SITE_AUROC] = concordance.noise_margin / MAX_AUROC_MARGIN
    if demographics and demographics["age"].noise_margin <= MAX_AUROC_MARGIN:
        auroc, interval = estimate_best_auroc(demographics)
        result = replace(
            result,
            standalone_aurocs={"demographics": auroc},
            demographics_interval=interval,
            demographic_covariates=tuple(demographics),
        )
    elif demographics:
        withheld[DEMOGRAPHICS_BASELINE] = demographics["age"].noise_margin / MAX_AUROC_MARGIN
    floored = concordance._replace(weight=max(concordance.weight, concordance.weight_std))
    noise_variance = (floored.excess_std / floored.weight) ** 2
    return replace(
        result,
        withheld={
            name: estimate_required_subjects(subject_count, ratio, PLANNING_FRACTION)
            for name, ratio in (withheld | ratios).items()
        },
        decisive_subject_count=estimate_subjects_for_verdict(
            subject_count, floored.null_variance - noise_variance, noise_variance
        ),
    )


def _query_concordance(aggregator: Aggregator, stage_config: StageConfig) -> NoisedConcordance:
    if stored_reply := read_stored_reply(aggregator, "pairs"):
        excess, weight = messages.AggregateResult.from_bytes(stored_reply).values.tolist()
        noise_std = aggregator.get_noise_std("pairs", stage_config)
        return NoisedConcordance(
            excess, weight / STORED_WEIGHT_SCALE, noise_std, noise_std / STORED_WEIGHT_SCALE
        )
    label, allocator = "scanner pairs", build_fraction_allocator(CONCORDANCE_FRACTION)
    sums = aggregator.aggregate_query(label, stage_config, messages.ConcordanceQuery(), allocator)
    [concordance] = NoisedConcordance.from_release(
        sums.values, aggregator.get_noise_std(label, stage_config)
    )
    return concordance


def _query_histogram(
    aggregator: Aggregator, stage_config: StageConfig
) -> tuple[FloatArray, Bins, float]:
    """Return the noised histogram, its logit bins and the standard deviation of its noise."""
    threshold = float(logit(stage_config.models[-1].threshold))
    if stored_reply := read_stored_reply(aggregator, label := "test"):  # From release 0.2.
        histogram = PredictionCounts.from_bytes(stored_reply).histogram
    else:
        label, bin_count = "score histogram", choose_bin_count(stage_config.plan)
        allocator = build_fraction_allocator(HISTOGRAM_FRACTIONS[bin_count])
        offsets = _compute_bin_offsets(stage_config, bin_count)
        query = messages.ScoreHistogramQuery(bins=Bins(centres=offsets))
        histogram = aggregator.aggregate_query(label, stage_config, query, allocator).values
    bins = Bins(centres=threshold + _compute_bin_offsets(stage_config, histogram.shape[1]))
    return histogram, bins, aggregator.get_noise_std(label, stage_config)


def choose_bin_count(plan: Plan) -> int:
    """Each bin is noised, so use fine bins only if the calibration curve will be reported."""
    evaluation = plan.study.evaluation
    test_count = float(sum(plan.subject_counts))
    if evaluation.split == Split.HOLDOUT:
        test_count /= HOLDOUT_FOLD_COUNT
    elif evaluation.external_site:
        test_count = plan.subject_counts[plan.layout.sites.index(evaluation.external_site)]
    fraction = (1 - TABLE_BUDGET_FRACTION) * (1 - CONCORDANCE_FRACTION)
    fraction *= HISTOGRAM_FRACTIONS[noised_metrics.FINE_BIN_COUNT]
    noise_std = plan.compute_total_noise_std(
        messages.ScoreHistogramQuery.sensitivity, fraction * plan.budget
    )
    margin = noised_metrics.compute_calibration_margin(test_count, noise_std)
    is_affordable = margin <= PLANNING_FRACTION * MAX_PROPORTION_MARGIN
    return noised_metrics.FINE_BIN_COUNT if is_affordable else noised_metrics.COARSE_BIN_COUNT


def _compute_bin_offsets(stage_config: StageConfig, bin_count: int) -> FloatArray:
    """Return bin centres relative to the threshold, at normal quantiles of validation logits."""
    model = stage_config.models[-1]
    submodels = model.linear_model, model.graph_model
    logit_std = max(submodel.calibration.logit_std for submodel in submodels if submodel)
    distribution = NormalDist(0, logit_std)
    return np.array([distribution.inv_cdf((index + 0.5) / bin_count) for index in range(bin_count)])
