"""Evaluate each trained model, once, on its held-out test subjects."""

import math
from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from lgmf_core.features import confounders
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import SiteResult
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.stats.concordance import compute_score_interval, estimate_auroc_difference
from lgmf_core.stats.histograms import Bins, compute_auroc
from lgmf_core.stats.metrics import Z_95, Metrics, PredictionCounts, compute_metrics
from lgmf_core.stats.noise_limits import round_up_count
from lgmf_core.stats.verdict import DECISIVE_MARGIN, Verdict, classify_auroc_interval
from lgmf_server.aggregation.aggregator import Aggregator

LOGIT_BINS = Bins.from_sinh_grid(2048, linear_range=0.3, limit=30)
# The display names of the two models' keys in metrics.json.
PREDICTOR_NAMES = {"direct path": "linear model", "graph path": "graph model"}

type Interval = tuple[float, float]


@dataclass(frozen=True)
class EvaluationResult:
    """Test metrics. Each alias is a key of metrics.json.

    Attributes:
        overall: The metrics over the test subjects of all sites.
        within_site_auroc: The AUROC over patient-control pairs from one scanner and fold.
        within_site_auroc_interval: Its 95% confidence interval.
        motion_matched_auroc: The AUROC over pairs that are matched for head motion.
        standalone_aurocs: The AUROC of each model in the ensemble, and of each confounder.
        graph_gain: The global model's AUROC within sites, less the linear model's.
        graph_gain_interval: Its paired 95% confidence interval.
        group_metrics: The metrics of each `evaluation.breakdown` group, or None if it is too small.
        site_results: The results of the sites whose policy shares them.
        decisive_subject_count: The cohort size at which the verdict could not remain open.
        demographic_covariates: Under DP, the covariates of which the best is the baseline.
        demographics_interval: Under DP, the 95% interval of that baseline's AUROC.
        withheld: Under DP, the cohort size that each statistic hidden by noise would need.
    """

    overall: Metrics
    within_site_auroc: Annotated[float | None, Field(alias="auroc_within_sites")] = None
    within_site_auroc_interval: Annotated[
        Interval | None, Field(alias="auroc_within_sites_interval")
    ] = None
    motion_matched_auroc: Annotated[float | None, Field(alias="auroc_matched_for_motion")] = None
    standalone_aurocs: Annotated[dict[str, float | None], Field(alias="auroc_alone")] = field(
        default_factory=dict
    )
    graph_gain: float | None = None
    graph_gain_interval: Interval | None = None
    group_metrics: Annotated[dict[str, Metrics | None], Field(alias="groups")] = field(
        default_factory=dict
    )
    site_results: Annotated[dict[str, SiteResult], Field(alias="per_site")] = field(
        default_factory=dict
    )
    decisive_subject_count: Annotated[int | None, Field(alias="subjects_for_verdict")] = None
    demographic_covariates: Annotated[tuple[str, ...], Field(exclude=True)] = ()
    demographics_interval: Annotated[
        Interval | None, Field(alias="auroc_demographics_interval")
    ] = None
    withheld: dict[str, int] = field(default_factory=dict)

    @property
    def verdict(self) -> Verdict:
        return classify_auroc_interval(self.within_site_auroc_interval)

    @property
    def graph_gain_statement(self) -> str:
        """What the graph model added to the linear model, or nothing if either is absent."""
        if self.graph_gain_interval is None:
            return ""
        low, high = self.graph_gain_interval
        return (
            f"The graph model adds {self.graph_gain:+z.3f} to the linear model's AUROC "
            f"within sites (paired 95% interval {low:+z.3f} to {high:+z.3f})."
        )


def evaluate_without_dp(aggregator: Aggregator, stage_config: StageConfig) -> EvaluationResult:
    """Compute every metric from exact aggregates."""
    counts = aggregator.aggregate_query(
        "test", stage_config, messages.EvaluationQuery(bins=LOGIT_BINS)
    )
    result = EvaluationResult(compute_metrics(counts, LOGIT_BINS))
    cross_products = aggregator.aggregate_query(
        "confounders", stage_config, messages.ConfounderRegressionQuery()
    ).values
    query = messages.DetailedEvaluationQuery(
        bins=LOGIT_BINS, confounders=confounders.fit_baselines(cross_products)
    )
    details = aggregator.aggregate_query("detailed test", stage_config, query)
    auroc_sum, subject_count, variance_sum = details.within_sites
    if subject_count:
        auroc, null_variance = float(auroc_sum / subject_count), variance_sum / subject_count**2
        auroc = min(max(auroc, 0.0), 1.0)  # The aggregates are rounded to fixed point.
        result = replace(
            result,
            within_site_auroc=auroc,
            within_site_auroc_interval=compute_score_interval(auroc, float(null_variance)),
            decisive_subject_count=estimate_subjects_for_verdict(
                sum(stage_config.plan.subject_counts), null_variance
            ),
        )
    concordant_count, pair_count = details.motion_matched_pairs
    model = stage_config.models[-1]
    if subject_count and model.linear_model and model.graph_model:
        sums = aggregator.aggregate_query("graph gain", stage_config, messages.GraphGainQuery())
        gain, interval = estimate_auroc_difference(sums.values)
        result = replace(result, graph_gain=gain, graph_gain_interval=interval)
    is_absent = {"direct path": model.linear_model is None, "graph path": model.graph_model is None}
    min_group_size = stage_config.plan.study.privacy.smallest_group
    return replace(
        result,
        motion_matched_auroc=(
            float(concordant_count / pair_count) if pair_count >= min_group_size**2 else None
        ),
        standalone_aurocs={
            name: compute_auroc(histogram)
            for name, histogram in details.predictor_histograms.items()
            if not is_absent.get(name)
        },
        group_metrics={
            name: _compute_group_metrics(_add_controls(group_counts, counts), min_group_size)
            for name, group_counts in details.groups.items()
        },
        site_results=_fetch_site_results(aggregator, stage_config),
    )


def estimate_subjects_for_verdict(
    subject_count: int, sampling_variance: float, noise_variance: float = 0
) -> int:
    """Return the cohort size at which the AUROC's 95% margin would be `DECISIVE_MARGIN`.

    At r · `subject_count` subjects, its variance is sampling_variance / r + noise_variance / r².
    """
    target = (DECISIVE_MARGIN / Z_95) ** 2
    root = math.sqrt(sampling_variance**2 + 4 * target * noise_variance)
    return round_up_count(max(subject_count * (sampling_variance + root) / (2 * target), 1))


def _add_controls(group: PredictionCounts, overall: PredictionCounts) -> PredictionCounts:
    """Give a group that has only patients all the controls of `overall`."""
    control_count, patient_count = group.confusion_matrix.sum(1).round()
    if control_count or not patient_count:
        return group
    return PredictionCounts(
        histogram=np.stack([overall.histogram[0], group.histogram[1]]),
        confusion_matrix=np.stack([overall.confusion_matrix[0], group.confusion_matrix[1]]),
    )


def _compute_group_metrics(counts: PredictionCounts, min_group_size: int) -> Metrics | None:
    """Return None if a class is so small that the metrics would disclose its subjects' scores."""
    class_counts = counts.confusion_matrix.sum(1).round()
    if class_counts.any() and class_counts[class_counts > 0].min() >= min_group_size:
        return compute_metrics(counts, LOGIT_BINS)
    return None


def _fetch_site_results(aggregator: Aggregator, stage_config: StageConfig) -> dict[str, SiteResult]:
    label = "site results"
    if stored_reply := aggregator.journal.read_reply(label):
        return messages.SiteResultReply.from_bytes(stored_reply).sites
    replies = aggregator.query_connected_sites(stage_config, messages.SiteResultQuery())
    site_results = dict(sorted(item for reply in replies.values() for item in reply.sites.items()))
    aggregator.journal.write_reply(label, messages.SiteResultReply(sites=site_results).to_bytes())
    return site_results
