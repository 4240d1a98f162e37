"""Fit and calibrate the component model under DP, by a few steps of noised gradient descent."""

from statistics import NormalDist

import numpy as np

from lgmf_core.models.screened_features import SCREENED_FRACTION, ComponentFeatures
from lgmf_core.protocol.messages import (
    UNIT_VECTOR_SENSITIVITY,
    AggregateResult,
    DpLinearGradientQuery,
    DpLinearValidationQuery,
)
from lgmf_core.stats.calibration import fit_calibration
from lgmf_core.stats.histograms import Bins, FloatArray
from lgmf_core.trained import LinearModel
from lgmf_server.training.budget import Release
from lgmf_server.training.context import FoldContext
from lgmf_server.training.ridge import LinearFit

# More steps fit weaker directions, which need a high ratio of subject count to noise std.
REFERENCE_STEPS, REFERENCE_RATIO = 5, 500
MIN_STEPS, MAX_STEPS = 3, 30
MAX_LEARNING_RATE = 8.0
NORMAL_QUARTILE_MEANS = np.array([-1.27, -0.32, 0.32, 1.27])
# Outside this range, the fraction of scores in the outer bins no longer determines their variance.
OUTER_FRACTION_RANGE = 0.2, 0.8


def fit_dp_linear(
    context: FoldContext, component_features: ComponentFeatures, curvature: float
) -> LinearFit:
    """Iterate w ← w + step_size · (Σ clipped error · x + noise) from zero, then calibrate.

    Args:
        context: The fold.
        component_features: The definition of x.
        curvature: An estimate of the largest eigenvalue of the mean of xxᵀ. The learning rate is
            at most its reciprocal, because a larger step would overshoot.
    """
    study, plan, statistics = context.study, context.plan, context.global_statistics
    screened_features = component_features.screened_features
    pair_count = len(component_features.centre)
    full_budget_std = plan.compute_total_noise_std(UNIT_VECTOR_SENSITIVITY, plan.budget)
    ratio = statistics.subject_count / full_budget_std
    default_steps = round(REFERENCE_STEPS * (ratio / REFERENCE_RATIO) ** 0.5)
    requested_steps = study.training.rounds if study.model.name == "linear" else None
    step_count = requested_steps or int(np.clip(default_steps, MIN_STEPS, MAX_STEPS))
    step_size = 1 / max(1 / MAX_LEARNING_RATE, curvature) / statistics.subject_count
    history: list[FloatArray] = [np.zeros(pair_count + len(screened_features), np.float32)]
    label = _choose_journal_label(context, len(history[0]))
    for step in range(1, step_count + 1):
        context.report_progress("component model", step, step_count)
        query = DpLinearGradientQuery(component_features=component_features, weights=history[-1])
        direction, _ = context.aggregate_release(
            f"{label} round {step}", query, Release.COMPONENT_MODEL, step, step_count
        )
        history.append((history[-1] + step_size * direction.values).astype(np.float32))

    # Every bin is noised, so there are only four, placed by the scores' predicted variance.
    pair_weights, screened_weights = np.split(history[-1], [pair_count])
    pair_variance = np.mean(pair_weights**2)
    screened_variance = (
        SCREENED_FRACTION * np.abs(screened_weights).sum() ** 2 / max(len(screened_weights), 1) / 2
    )
    bins = Bins(centres=NORMAL_QUARTILE_MEANS * (pair_variance + screened_variance) ** 0.5)
    validation_query = DpLinearValidationQuery(
        component_features=component_features,
        weight_history=np.stack(history),
        step_size=step_size,
        bins=bins,
    )
    histogram, noise_std = context.aggregate_release(
        f"{label} validation", validation_query, Release.CALIBRATION
    )
    # A dominant screened feature on a component pair makes the scores bimodal, not normal.
    if pair_variance > screened_variance or all(feature.atlas for feature in screened_features):
        bins = _refit_bin_centres(bins, histogram.values)
    calibration = fit_calibration(histogram.values, bins, statistics.prevalence, noise_std)
    model = LinearModel(
        weights=history[-1], calibration=calibration, component_features=component_features
    )
    return LinearFit(model, model, step_count, None)


def _choose_journal_label(context: FoldContext, weight_count: int) -> str:
    """Avoid replaying a format 2 journal's gradients for features that are no longer screened."""
    assert context.stage_config.fold
    label = f"{context.stage_config.fold.name}/readout round 1"
    reply = context.aggregator.journal.read_reply(label)
    is_stale = reply and len(AggregateResult.from_bytes(reply).values) != weight_count
    return "component model" if is_stale else "readout"


def _refit_bin_centres(bins: Bins, histogram: FloatArray) -> Bins:
    """Move each centre to the bin's mean under the normal distribution that matches the counts."""
    # The outer bins are unbounded, and weights that fit a signal put scores far beyond the centres.
    counts, edge, normal = histogram.sum(0), bins.centres[-2:].mean(), NormalDist()
    outer_fraction = np.clip((counts[0] + counts[-1]) / max(counts.sum(), 1), *OUTER_FRACTION_RANGE)
    edge_z = normal.inv_cdf(1 - outer_fraction / 2)
    inner = (normal.pdf(0) - normal.pdf(edge_z)) / (1 - outer_fraction)
    outer = normal.pdf(edge_z) / outer_fraction
    return Bins(centres=2 * edge / edge_z * np.array([-outer, -inner, inner, outer]))
