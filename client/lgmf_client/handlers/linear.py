"""Handlers that fit the linear model and the component model: by ridge regression, or under DP."""

import numpy as np
from torch import Tensor

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.training_set import TrainingSet
from lgmf_core.models.linear import compute_clipped_errors
from lgmf_core.models.screened_features import ComponentFeatures
from lgmf_core.privacy.mechanisms import clip_row_norms
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import AggregateResult


@handle_query.register
def handle_ridge_product(
    query: messages.RidgeProductQuery, context: QueryContext
) -> AggregateResult:
    """Compute XᵀMXv for each direction v or, without directions, XᵀMy: [problem, feature]."""
    training = context.get_state(TrainingSet)
    design = training.preprocessed.build_design(query.component_features)
    if query.directions is None:
        residuals = 2 * (training.labels - training.global_statistics.prevalence)
    else:
        residuals = design.compute_scores(training.preprocessed.to_tensor(query.directions))
    return AggregateResult(
        values=design.multiply_transposed_matrix(training.batch_centring(residuals)).cpu().numpy()
    )


@handle_query.register
def handle_ridge_validation(
    query: messages.RidgeValidationQuery, context: QueryContext
) -> AggregateResult:
    """Count the out-of-fold scores of each candidate's weights: [candidate, label, bin]."""
    training = context.get_state(TrainingSet)
    design = training.preprocessed.build_design(query.component_features)
    candidate_scores = design.compute_scores(training.preprocessed.to_tensor(query.weights))
    histograms = [
        query.bins.count_scores(
            training.select_out_of_fold(scores),
            training.subjects.labels,
            training.recruitment_weights,
        )
        for scores in candidate_scores.cpu().numpy()
    ]
    return AggregateResult(values=np.stack(histograms))


@handle_query.register
def handle_dp_linear_gradient(
    query: messages.DpLinearGradientQuery, context: QueryContext
) -> AggregateResult:
    """Compute the descent direction Σ error · x, where |error| ≤ 1 and ‖x‖ ≤ 1: [feature]."""
    training = context.get_state(TrainingSet)
    features = _build_clipped_features(training, query.component_features)
    errors = _compute_errors(training, features @ training.preprocessed.to_tensor(query.weights))
    return AggregateResult(values=(errors @ features).cpu().numpy())


@handle_query.register
def handle_dp_linear_validation(
    query: messages.DpLinearValidationQuery, context: QueryContext
) -> AggregateResult:
    """Count the training subjects' approximate leave-one-out scores: [label, bin]."""
    training = context.get_state(TrainingSet)
    features = _build_clipped_features(training, query.component_features)
    scores = training.preprocessed.to_tensor(query.weight_history) @ features.T
    # Each step added step_size · error · x to the weights, which changed x's own score by this.
    self_influence = (
        query.step_size * _compute_errors(training, scores[:-1]).sum(0) * features.square().sum(1)
    )
    corrected_scores = (scores[-1] - self_influence).cpu().numpy()
    return AggregateResult(
        values=query.bins.count_scores(
            corrected_scores, training.subjects.labels, training.recruitment_weights
        )
    )


def _build_clipped_features(training: TrainingSet, component_features: ComponentFeatures) -> Tensor:
    """Clip rows to unit norm, which has an effect only if the coordinator is dishonest."""
    return clip_row_norms(training.preprocessed.build_design(component_features).features)


def _compute_errors(training: TrainingSet, scores: Tensor) -> Tensor:
    return compute_clipped_errors(scores, training.labels) * training.balanced_weights
