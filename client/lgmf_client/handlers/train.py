"""Handlers that train and validate the GNN, and weigh it against the linear model."""

import numpy as np
from scipy.special import logit

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_client.handlers.training_set import TrainingSet
from lgmf_core.features.subjects import Column
from lgmf_core.protocol import messages
from lgmf_core.protocol.messages import AggregateResult
from lgmf_core.scoring.global_model import compute_ensemble_logits
from lgmf_core.scoring.personalisation import compute_motion_sums
from lgmf_core.stats.histograms import FloatArray, compute_log_loss
from lgmf_core.support.errors import RefusedError
from lgmf_core.trained import GraphModel, LinearModel

PRIOR_SUBJECT_COUNT = 2


@handle_query.register
def handle_train(query: messages.TrainQuery, context: QueryContext) -> messages.ClientUpdate:
    training = context.get_state(TrainingSet)
    return training.trainer.train(query, _compute_logit_offsets(training, query.component_model))


@handle_query.register
def handle_dp_train(query: messages.DpGnnGradientQuery, context: QueryContext) -> AggregateResult:
    training = context.get_state(TrainingSet)
    logit_offsets = _compute_logit_offsets(training, query.component_model)
    # Clipping would undo an offset for each batch's prevalence, so the gradients are weighted.
    weights = training.recruitment_weights
    return AggregateResult(
        values=training.trainer.sum_clipped_gradients(query, logit_offsets, weights)
    )


@handle_query.register
def handle_prototypes(query: messages.PrototypeQuery, context: QueryContext) -> AggregateResult:
    if not context.study.has_prototypes:
        raise RefusedError("the study has no prototypes: see library.enabled and model.name.")
    trainer = context.get_state(TrainingSet).trainer
    return AggregateResult(values=trainer.sum_prototype_groups(query.weights))


@handle_query.register
def handle_moments(query: messages.EmbeddingMomentsQuery, context: QueryContext) -> AggregateResult:
    trainer = context.get_state(TrainingSet).trainer
    return AggregateResult(values=trainer.sum_embedding_powers(query))


@handle_query.register
def handle_gnn_validation(
    query: messages.GnnValidationQuery, context: QueryContext
) -> AggregateResult:
    training = context.get_state(TrainingSet)
    validation_mask = training.trainer.validation_mask
    logits = _compute_validation_logits(training, query)[training.sample_mask[validation_mask]]
    labels = training.subjects.labels[validation_mask & training.sample_mask]
    return AggregateResult(values=query.bins.count_scores(logits, labels))


@handle_query.register
def handle_ensemble_validation(
    query: messages.EnsembleValidationQuery, context: QueryContext
) -> AggregateResult:
    training, graph_model = context.get_state(TrainingSet), query.graph_model
    validation_mask = training.trainer.validation_mask
    labels = training.subjects.labels[validation_mask]
    linear_logits = training.compute_logits(query.linear_model)[validation_mask]
    graph_logits = graph_model.calibration(_compute_validation_logits(training, graph_model))
    losses = [
        compute_log_loss(compute_ensemble_logits(linear_logits, graph_logits, weight), labels).sum()
        for weight in query.ensemble_weights
    ]
    return AggregateResult(values=np.array(losses))


@handle_query.register
def handle_motion_regression(
    query: messages.MotionRegressionQuery, context: QueryContext
) -> AggregateResult:
    """Regress out-of-fold logits on head motion, since only those have a new patient's slope.

    The linear and component models have out-of-fold logits for every subject, and dominate the
    score. A GNN without a component model has them for its validation subjects only.
    """
    training, graph_model = context.get_state(TrainingSet), query.graph_model
    row_mask = np.ones(len(training.subjects), dtype=bool)
    graph_logits = training.compute_logits(graph_model.component_model if graph_model else None)
    if graph_model and not graph_model.component_model:
        row_mask = training.trainer.validation_mask
        raw_logits = _compute_validation_logits(training, graph_model)
        graph_logits[row_mask] = graph_model.calibration(raw_logits)
    linear_logits = training.compute_logits(query.linear_model)
    logits = compute_ensemble_logits(linear_logits, graph_logits, query.ensemble_weight)
    sums = compute_motion_sums(training.subjects.select_rows(row_mask), logits[row_mask])
    return AggregateResult(values=sums)


def _compute_logit_offsets(
    training: TrainingSet, component_model: LinearModel | None
) -> FloatArray:
    """Return what the GNN need not learn: the component model's logits and each batch's prevalence.

    Time series identify the scanner, so an edge readout would otherwise learn whom it recruited.
    """
    offsets, prevalence = (
        training.compute_logits(component_model),
        training.global_statistics.prevalence,
    )
    if not training.trainer.model.edge_readouts:
        return offsets
    batch_prevalence = np.full(len(offsets), prevalence)
    if not training.study.private:
        training_mask, labels = ~training.trainer.validation_mask, training.subjects.labels
        _, batches = np.unique(training.subjects.table[Column.BATCH], return_inverse=True)
        patient_counts = (
            np.bincount(batches, training_mask * labels) + PRIOR_SUBJECT_COUNT * prevalence
        )
        subject_counts = np.bincount(batches, training_mask) + PRIOR_SUBJECT_COUNT
        batch_prevalence = (patient_counts / subject_counts)[batches]
    return np.asarray(offsets + logit(batch_prevalence) - bool(component_model) * logit(prevalence))


def _compute_validation_logits(
    training: TrainingSet, model: messages.GnnValidationQuery | GraphModel
) -> FloatArray:
    trainer = training.trainer
    logits = trainer.compute_validation_logits(model.weights, model.prototypes)
    return logits + training.compute_logits(model.component_model)[trainer.validation_mask]
