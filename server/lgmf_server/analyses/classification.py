"""The classification analysis: train a model per fold, then evaluate, deliver and interpret."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from lgmf_core.protocol.plan import StageConfig
from lgmf_core.stats.verdict import Verdict
from lgmf_core.trained import HeldOutResult, TrainedModel
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.planning import ValidatedPlan
from lgmf_server.analyses.context import AnalysisContext, AnalysisResult
from lgmf_server.analyses.demographics import Demographics, query_demographics
from lgmf_server.analyses.evaluation import EvaluationResult, evaluate_without_dp
from lgmf_server.analyses.interpretation.findings import Interpretation
from lgmf_server.analyses.interpretation.from_weights import interpret_with_dp
from lgmf_server.analyses.interpretation.interpret import interpret_without_dp
from lgmf_server.analyses.interpretation.pathways import describe_pathways
from lgmf_server.analyses.model_fitting import TrainingHistory, fit_model
from lgmf_server.analyses.private_evaluation import evaluate_with_dp
from lgmf_server.training.context import FoldContext

TRAINING_TIME_FRACTION = 0.95
# The approximate fraction of a fold that is complete at the start and end of each training stage.
STAGE_PROGRESS_RANGES = {
    "linear model": (0.1, 0.3),
    "feature screening": (0.3, 0.3),
    "component model": (0.35, 0.45),
    "graph model": (0.45, 1.0),
}


@dataclass(frozen=True)
class ClassificationResult(AnalysisResult):
    """The final model and each fold's history. A step that failed or was skipped is None."""

    model: TrainedModel
    histories: list[TrainingHistory]
    evaluation: EvaluationResult | None
    interpretation: Interpretation | None


def run_classification(context: AnalysisContext) -> ClassificationResult:
    """Run the analysis. The final model is delivered to the sites before it is interpreted."""
    aggregator, report_progress = context.aggregator, context.report_progress
    demographics, has_test = None, any(fold.has_test for fold in context.plan.folds)
    if context.plan.study.private and has_test and not context.metrics_only:
        demographics = context.run_optional_step(
            "the demographics baseline",
            lambda: query_demographics(aggregator, context.stage_config),
        )
    models, histories = fit_models(
        aggregator,
        context.validated_plan,
        lambda activity, fraction: report_progress(activity, TRAINING_TIME_FRACTION * fraction),
    )
    stage_config = StageConfig(plan=context.plan, models=models)

    report_progress("testing", TRAINING_TIME_FRACTION)
    if context.metrics_only:
        evaluation = evaluate_models(aggregator, stage_config)
    else:
        evaluation = context.run_optional_step(
            "testing", lambda: evaluate_models(aggregator, stage_config, demographics)
        )

    report_progress("delivering the model", 0.97)
    stage_config = attach_test_result(stage_config, evaluation)
    context.deliver_model(stage_config)

    interpretation = None
    if not context.metrics_only:
        report_progress("interpreting", 0.98)
        interpretation = context.run_optional_step(
            "interpretation", lambda: interpret_model(aggregator, stage_config, evaluation)
        )
    return ClassificationResult(stage_config.models[-1], histories, evaluation, interpretation)


def fit_models(
    aggregator: Aggregator, validated_plan: ValidatedPlan, on_progress: Callable[[str, float], None]
) -> tuple[tuple[TrainedModel, ...], list[TrainingHistory]]:
    """Train one model for each fold of the plan.

    Args:
        aggregator: Runs the aggregate queries.
        validated_plan: The plan, with each site's description.
        on_progress: Called with each activity and the completed fraction of all training.

    Returns:
        The models and their histories, in the order of `plan.folds`.
    """
    plan = validated_plan.plan

    def report_progress(fold_index: int, stage: str, step: int, step_count: int) -> None:
        start, end = STAGE_PROGRESS_RANGES.get(stage, (0.0, 0.0))
        fraction = (fold_index + start + (end - start) * step / step_count) / len(plan.folds)
        suffix = f", round {step}" if step else ""
        on_progress(f"{plan.folds[fold_index].name}: {stage}{suffix}", fraction)

    fits = [
        fit_model(
            FoldContext(
                aggregator, StageConfig(plan=plan, fold=fold), partial(report_progress, fold_index)
            ),
            is_synthetic=validated_plan.is_synthetic,
        )
        for fold_index, fold in enumerate(plan.folds)
    ]
    return tuple(model for model, _ in fits), [history for _, history in fits]


def evaluate_models(
    aggregator: Aggregator, stage_config: StageConfig, demographics: Demographics | None = None
) -> EvaluationResult | None:
    """Evaluate `stage_config.models`. Return None if no fold has test subjects."""
    if not any(fold.has_test for fold in stage_config.plan.folds):
        return None
    if stage_config.plan.study.private:
        return evaluate_with_dp(aggregator, stage_config, demographics)
    return evaluate_without_dp(aggregator, stage_config)


def attach_test_result(
    stage_config: StageConfig, evaluation: EvaluationResult | None
) -> StageConfig:
    """Return `stage_config` with `evaluation` recorded in its final model, which the sites keep."""
    if evaluation is None:
        return stage_config
    result = HeldOutResult(
        subject_count=evaluation.overall.tested,
        auroc=evaluation.overall.auroc,
        within_site_auroc=evaluation.within_site_auroc,
        within_site_interval=evaluation.within_site_auroc_interval,
    )
    *fold_models, final_model = stage_config.models
    final_model = final_model.model_copy(update={"held_out_result": result})
    return stage_config.model_copy(update={"models": (*fold_models, final_model)})


def interpret_model(
    aggregator: Aggregator, stage_config: StageConfig, evaluation: EvaluationResult | None
) -> Interpretation:
    """Interpret the model from its released weights under DP, and from aggregates otherwise.

    A model that is not shown to work gets no findings. Site effects describe only the data.
    """
    is_validated = evaluation is not None and evaluation.verdict == Verdict.WORKS
    omissions = ["every finding, since the model is not shown to work"]
    if stage_config.plan.study.private:
        if not is_validated:
            return Interpretation("released weights", omissions=omissions)
        interpretation = interpret_with_dp(aggregator, stage_config)
    else:
        interpretation = interpret_without_dp(aggregator, stage_config, evaluation)
        if not is_validated:
            site_effects = interpretation.site_effects
            return Interpretation(
                interpretation.basis, site_effects=site_effects, omissions=omissions
            )
    return replace(interpretation, pathways=describe_pathways(stage_config.models[-1]))
