"""Fit one fold's global model: the statistics, the linear and graph models, and their ensemble."""

from dataclasses import dataclass, field, replace
from typing import Annotated

import numpy as np
from pydantic import Field

from lgmf_core.protocol.messages import EnsembleValidationQuery, MotionRegressionQuery
from lgmf_core.scoring.personalisation import estimate_motion_slope
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.trained import LinearModel, TrainedModel
from lgmf_server.strategy import FittedGraphModel, GnnStrategy, LearningCurves, PrivateGnnStrategy
from lgmf_server.training.brain_age import BrainAgeHistory, fit_brain_age
from lgmf_server.training.context import FoldContext
from lgmf_server.training.dp_linear import fit_dp_linear
from lgmf_server.training.feature_screening import screen_features
from lgmf_server.training.global_statistics import (
    check_private_region_order,
    fit_batch_prevalences,
    fit_exact_statistics,
    fit_private_statistics,
)
from lgmf_server.training.ridge import LinearFit, fit_ridge

ENSEMBLE_WEIGHTS = np.linspace(0, 1, 11)
# Log-likelihood penalty per unit of ensemble_weight. It offsets the optimistic bias from early
# stopping and calibrating the graph model on the same validation fold.
ENSEMBLE_WEIGHT_PENALTY = 8.0


@dataclass(frozen=True)
class TrainingHistory:
    """How one fold's model was trained. Every choice here was made on validation subjects."""

    fold: str
    rounds: int
    best_round: Annotated[int | None, Field(alias="kept_round")]
    penalty: float | None
    ensemble_weight: Annotated[float, Field(alias="graph_share")]
    validation_loss: dict[str, float]
    curves: LearningCurves = field(default_factory=dict)
    brain_age: BrainAgeHistory | None = None


def fit_model(context: FoldContext, *, is_synthetic: bool) -> tuple[TrainedModel, TrainingHistory]:
    """Fit the model of the fold in `context`, recording whether its data is synthetic."""
    study, mode, fold = context.study, context.plan.privacy_mode, context.stage_config.fold
    assert fold
    brain_age_weights, brain_age = fit_brain_age(context) if study.has_brain_age else (None, None)
    context.report_progress("harmonising", 0, 1)
    if study.private:
        statistics = fit_private_statistics(context)
        batch_prevalences = fit_batch_prevalences(context, statistics.prevalence)
    else:
        statistics, batch_prevalences = fit_exact_statistics(context, brain_age_weights), None
    stage_config = context.stage_config.model_copy(
        update={"global_statistics": statistics, "batch_prevalences": batch_prevalences}
    )
    context = replace(context, stage_config=stage_config)
    if study.private and fold == context.plan.folds[0]:  # Without DP, each site checks its own.
        check_private_region_order(context)

    linear_fit = fit_ridge(context, None) if mode.has_linear_model else None
    # Under DP the GNN comes first, because its first gradient decides how the budget is divided.
    graph_fit = PrivateGnnStrategy(context).start() if mode.encoder and study.private else None
    component_fit = _fit_component_model(context) if mode.has_component_model else None
    if graph_fit and component_fit:
        graph_fit = _attach_component_model(graph_fit, component_fit.model)
    elif mode.encoder and not graph_fit:
        graph_fit = GnnStrategy(context, component_fit).start()
    if not graph_fit:
        linear_fit = linear_fit or component_fit
    ensemble_weight = float(bool(graph_fit))
    if linear_fit and graph_fit:
        ensemble_weight = _estimate_ensemble_weight(context, linear_fit, graph_fit)

    motion_slope = None
    if study.harmonisation.motion and "mean_fd" in statistics.log_ratio_moments:
        query = MotionRegressionQuery(
            linear_model=linear_fit.out_of_fold_model if linear_fit else None,
            graph_model=graph_fit.validation_model if graph_fit else None,
            ensemble_weight=ensemble_weight,
        )
        motion_slope = estimate_motion_slope(context.aggregate_query("motion", query).values)
    model = TrainedModel(
        study=study,
        layout=context.plan.layout,
        fold=fold,
        global_statistics=statistics,
        linear_model=linear_fit.model if linear_fit else None,
        graph_model=graph_fit.model if graph_fit else None,
        ensemble_weight=ensemble_weight,
        synthetic=is_synthetic,
        residual_penalty=mode.residual_penalty,
        motion_slope=motion_slope,
    )
    submodels = {"direct path": model.linear_model, "graph path": model.graph_model}
    history = TrainingHistory(
        fold=fold.name,
        rounds=graph_fit.round_count if graph_fit else linear_fit.step_count if linear_fit else 0,
        best_round=graph_fit.best_round if graph_fit else None,
        penalty=linear_fit.penalty if linear_fit else None,
        ensemble_weight=ensemble_weight,
        validation_loss={
            key: submodel.calibration.loss for key, submodel in submodels.items() if submodel
        },
        curves=graph_fit.curves if graph_fit else {},
        brain_age=brain_age,
    )
    return model, history


def _fit_component_model(context: FoldContext) -> LinearFit:
    screening = screen_features(context)
    if context.study.private:
        return fit_dp_linear(context, *screening)
    return fit_ridge(context, screening.component_features)


def _attach_component_model(
    fit: FittedGraphModel, component_model: LinearModel
) -> FittedGraphModel:
    """Add a separately fitted component model's logit to the GNN's."""
    calibration = component_model.calibration.to_identity(component_model.calibration.loss)
    calibration = calibration.add_separation(fit.model.calibration.separation)
    update = {"component_model": component_model, "calibration": calibration}
    return fit._replace(model=fit.model.model_copy(update=update))


def _estimate_ensemble_weight(
    context: FoldContext, linear_fit: LinearFit, graph_fit: FittedGraphModel
) -> float:
    """Return the weight's posterior mean, which has less variance than its mode."""
    query = EnsembleValidationQuery(
        linear_model=linear_fit.out_of_fold_model,
        graph_model=graph_fit.validation_model,
        ensemble_weights=ENSEMBLE_WEIGHTS,
    )
    losses: FloatArray = context.aggregate_query("mix", query).values
    losses = losses + ENSEMBLE_WEIGHT_PENALTY * ENSEMBLE_WEIGHTS
    return float(np.average(ENSEMBLE_WEIGHTS, weights=np.exp(losses.min() - losses)))
