"""Interpret a non-private model, as far as the study's minimum group size allows."""

from dataclasses import replace

from lgmf_core.protocol.messages import MAX_SUBSETS, ExplanationQuery
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.study import Split
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.analyses.evaluation import EvaluationResult
from lgmf_server.analyses.interpretation.connections import EdgeRanker
from lgmf_server.analyses.interpretation.findings import Interpretation
from lgmf_server.analyses.interpretation.from_aggregates import compute_findings
from lgmf_server.analyses.interpretation.severity import compute_score_by_severity
from lgmf_server.analyses.interpretation.stability import MIN_SETS


def interpret_without_dp(
    aggregator: Aggregator, stage_config: StageConfig, evaluation: EvaluationResult | None
) -> Interpretation:
    """Interpret on the held-out subjects, or on the training subjects if `evaluation` is None."""
    study = stage_config.plan.study
    ranker = EdgeRanker(resolve_regions(stage_config.plan.layout.atlases, study.regions))
    interpretation = _query_findings(aggregator, stage_config, evaluation, ranker)
    if column := study.evaluation.severity:
        if evaluation and (severity := compute_score_by_severity(aggregator, stage_config, column)):
            return replace(interpretation, severity=severity)
        omission = f"score by severity, since too few test subjects have a number under {column!r}"
        return replace(interpretation, omissions=[*interpretation.omissions, omission])
    return interpretation


def _query_findings(
    aggregator: Aggregator,
    stage_config: StageConfig,
    evaluation: EvaluationResult | None,
    ranker: EdgeRanker,
) -> Interpretation:
    plan = stage_config.plan
    min_group_size = plan.study.privacy.smallest_group
    interpretation = Interpretation("held-out subjects" if evaluation else "training subjects")
    suppressed = replace(
        interpretation, omissions=[f"every finding, since a group is smaller than {min_group_size}"]
    )
    expected_count = (
        evaluation.overall.tested
        if evaluation
        else stage_config.models[-1].global_statistics.subject_count
    )
    if expected_count < 2 * min_group_size:
        return suppressed
    set_count = _choose_set_count(stage_config, int(expected_count)) if evaluation else 1
    sums = aggregator.aggregate_query(
        "attributions", stage_config, ExplanationQuery(subset_count=set_count)
    )
    if sums.subject_counts.sum(0).min() < min_group_size:
        return suppressed
    if not sums.label_sum_of_squares.any():
        return replace(
            interpretation, omissions=["every finding, since no site tested both diagnoses"]
        )

    interpretation = replace(interpretation, subject_count=round(sums.subject_counts.sum()))
    if set_count >= MIN_SETS and sums.subject_counts.sum(1).min() >= min_group_size:
        interpretation = replace(interpretation, set_count=set_count)
    else:
        reason = "too few subjects were held out" if evaluation else "nobody was held out"
        interpretation = replace(interpretation, omissions=[f"stability, since {reason}"])
    return compute_findings(sums, plan.layout, ranker, interpretation)


def _choose_set_count(stage_config: StageConfig, test_count: int) -> int:
    """Choose few enough sets that each can hold `smallest_group` subjects of both classes."""
    study = stage_config.plan.study
    fold_count = len(stage_config.models) - 1 if study.evaluation.split == Split.CV else MAX_SUBSETS
    set_count = min(MAX_SUBSETS, fold_count, test_count // (2 * study.privacy.smallest_group))
    return set_count if set_count >= MIN_SETS else 1
