"""Fit the linear model or the component model by federated ridge regression, without DP."""

from functools import partial
from typing import NamedTuple

import numpy as np

from lgmf_core.models.screened_features import ComponentFeatures
from lgmf_core.protocol.messages import RidgeProductQuery, RidgeValidationQuery
from lgmf_core.stats.calibration import fit_calibration
from lgmf_core.stats.histograms import Bins
from lgmf_core.trained import LinearModel
from lgmf_server.training.context import FoldContext
from lgmf_server.training.krylov import KrylovSolver

PENALTIES = (0.5, 1.0, 2.0, 4.0, 16.0)
TOLERANCE = 0.03  # Of the relative residual.
MAX_STEPS, EXPECTED_STEPS = 30, 12
SCORE_BINS = Bins.from_sinh_grid(256, linear_range=0.05, limit=5)


class LinearFit(NamedTuple):
    """A fitted linear model.

    Attributes:
        out_of_fold_model: Scores the training subjects. It has one row of weights per inner fold,
            except under DP, where it is `model`.
        penalty: The selected ridge penalty, or None under DP.
    """

    model: LinearModel
    out_of_fold_model: LinearModel
    step_count: int
    penalty: float | None


def fit_ridge(context: FoldContext, component_features: ComponentFeatures | None) -> LinearFit:
    """Solve the pooled problem (XᵀMX + λI)w = XᵀMy, where M is `WithinBatchWeighting`.

    λ minimises the cross-validated total log loss plus (log₂ λ)² / 2. Without that prior, a small
    cohort would select among the `PENALTIES` almost at random.

    Args:
        context: The fold.
        component_features: The component model's features, or None for the linear model.
    """
    label, stage = (
        ("component", "component model") if component_features else ("linear", "linear model")
    )
    requested_steps = (
        context.study.training.rounds if context.study.model.name == "linear" else None
    )
    build_query = partial(
        RidgeProductQuery,
        subject_count=sum(context.plan.subject_counts),
        component_features=component_features,
    )
    targets = context.aggregate_query(f"{label} targets", build_query(directions=None))
    solver = KrylovSolver(targets.values)
    for step in range(1, (requested_steps or MAX_STEPS) + 1):
        context.report_progress(stage, step, requested_steps or max(step, EXPECTED_STEPS))
        query = build_query(directions=solver.directions)
        solver.extend_basis(context.aggregate_query(f"{label} round {step}", query).values)
        if solver.compute_residual(PENALTIES[0]) < (1e-6 if requested_steps else TOLERANCE):
            break
    # Half precision changes a score by far less than the width of a bin.
    candidates = np.stack(
        [solver.compute_solution(penalty)[:-1].astype(np.half) for penalty in PENALTIES]
    )
    validation_query = RidgeValidationQuery(
        component_features=component_features, weights=candidates, bins=SCORE_BINS
    )
    calibrations = [
        fit_calibration(histogram, SCORE_BINS, context.global_statistics.prevalence)
        for histogram in context.aggregate_query(f"{label} validation", validation_query).values
    ]
    losses = (
        np.array([calibration.loss for calibration in calibrations])
        * context.global_statistics.subject_count
    )
    best_index = int(np.argmin(losses + np.square(np.log2(PENALTIES)) / 2))
    solution = solver.compute_solution(PENALTIES[best_index])
    model, out_of_fold_model = (
        LinearModel(
            weights=weights.copy(),
            calibration=calibrations[best_index],
            component_features=component_features,
        )
        for weights in (solution[-1], solution[:-1])
    )
    return LinearFit(model, out_of_fold_model, step, PENALTIES[best_index])
