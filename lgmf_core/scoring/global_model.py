"""Run the global model at one site, with that site's cases as the population graph."""

from collections.abc import Iterable
from copy import copy
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch

from lgmf_core.features.combat import BatchEffect
from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.harmonisation import Harmoniser
from lgmf_core.features.preprocessing import (
    CPU,
    IndexArray,
    PreprocessedSubjects,
    build_gnn,
    split_into_chunks,
)
from lgmf_core.features.subjects import Mask, Subjects
from lgmf_core.models.inputs import ModelInput, NodeEmbeddings
from lgmf_core.models.lgmf_gnn import LgmfGnn
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import Study
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import LinearModel, TrainedModel

# A population graph has quadratic cost, so a larger site uses an evenly spaced sample.
MAX_SOURCE_NODES = 1000


class GlobalScores(NamedTuple):
    """Calibrated logits of shape [subject]. A model that the ensemble lacks gives zeros."""

    logit: FloatArray
    linear_logit: FloatArray
    graph_logit: FloatArray
    attention: FloatArray  # [subject, modality + 1]; the common embedding comes last


class GlobalScorer:
    """Scores subjects with the global model.

    A private model uses no case as a source node or for harmonisation, so each of its scores
    depends on one subject's record only.

    Args:
        model: The global model.
        cases: The site's subjects.
        training_mask: The cases that are source nodes, and whose labels harmonisation may read.
        calibration_mask: The cases from which batch effects are estimated.
        device: The device to compute on.
    """

    def __init__(
        self,
        model: TrainedModel,
        cases: Subjects,
        training_mask: Mask,
        calibration_mask: Mask,
        device: torch.device = CPU,
    ) -> None:
        self._load_model(model, device)
        self.harmoniser = Harmoniser(
            model.study, model.global_statistics, cases, calibration_mask, training_mask
        )
        self._cases = cases.select_rows(training_mask)
        self.source_nodes: list[NodeEmbeddings] = []
        if model.graph_model:
            rows = select_source_rows(model.study, np.ones(len(self.cases.subjects), dtype=bool))
            self.source_nodes = self._embed_rows(self.cases, rows)

    @cached_property
    def cases(self) -> PreprocessedSubjects:
        """The training cases."""
        return self.preprocess_subjects(self._cases)

    def copy_without_cases(self) -> Self:
        """Return a shallow copy that is small enough to cache. It recomputes `cases` on demand."""
        scorer = copy(self)
        vars(scorer).pop("cases", None)
        return scorer

    def preprocess_subjects(self, subjects: Subjects) -> PreprocessedSubjects:
        """Harmonise `subjects` with the batch effects of the calibration cases."""
        return PreprocessedSubjects(subjects, self.harmoniser, self.model.layout, self._device)

    def score_subjects(self, subjects: PreprocessedSubjects) -> GlobalScores:
        """Compute each subject's logits. No subject's score depends on another of `subjects`."""
        model, subject_count = self.model, len(subjects.subjects)
        linear_logits = graph_logits = compute_linear_logits(None, subjects)
        attention: FloatArray = np.zeros((subject_count, 0))
        if model.linear_model and subject_count:
            # The design matrix is cached on the copy, and is freed with it.
            linear_logits = compute_linear_logits(model.linear_model, copy(subjects))
        if model.graph_model and subject_count:
            target_nodes = self._embed_rows(subjects, np.arange(subject_count))
            prototypes = subjects.to_tensor(model.graph_model.prototypes)
            gnn_logits, attention = classify_target_nodes(
                self.gnn, self.source_nodes, target_nodes, prototypes
            )
            component_logits = compute_linear_logits(model.graph_model.component_model, subjects)
            graph_logits = model.graph_model.calibration(gnn_logits + component_logits)
        logits = compute_ensemble_logits(linear_logits, graph_logits, model.ensemble_weight)
        return GlobalScores(logits, linear_logits, graph_logits, attention)

    def _load_model(self, model: TrainedModel, device: torch.device) -> None:
        self.model, self._device = model, device
        if model.graph_model:
            self.gnn = build_gnn(model.study, model.layout, model.global_statistics).to(device)
            self.gnn.set_weights(model.graph_model.weights)

    def _embed_rows(self, subjects: PreprocessedSubjects, rows: IndexArray) -> list[NodeEmbeddings]:
        chunks = split_into_chunks(rows, self.model.study.training.graph_size)
        return embed_batches(self.gnn, map(subjects.build_inputs, chunks))


class HarmoniserState(Record):
    """A fitted `Harmoniser` in serialisable form."""

    study: Study
    global_statistics: GlobalStatistics
    batch_effects: dict[str, dict[str, tuple[Array, Array]]]  # batch, block: (offset, scale)

    @classmethod
    def from_harmoniser(cls, harmoniser: Harmoniser) -> Self:
        batch_effects = {
            batch: {
                block: (offset.numpy(), scale.numpy()) for block, (offset, scale) in effects.items()
            }
            for batch, effects in harmoniser.batch_effects.items()
        }
        return cls(
            study=harmoniser.study,
            global_statistics=harmoniser.global_statistics,
            batch_effects=batch_effects,
        )

    def to_harmoniser(self) -> Harmoniser:
        """Restore the harmoniser. Its constructor is skipped, because that would fit it."""
        harmoniser = Harmoniser.__new__(Harmoniser)
        harmoniser.study, harmoniser.global_statistics = self.study, self.global_statistics
        harmoniser.batch_effects = {
            batch: {block: BatchEffect(*map(torch.tensor, pair)) for block, pair in effects.items()}
            for batch, effects in self.batch_effects.items()
        }
        return harmoniser


def compute_ensemble_logits(
    linear_logits: FloatArray, graph_logits: FloatArray, ensemble_weight: float
) -> FloatArray:
    """Compute the weighted mean of the linear model's and the graph model's logits."""
    return (1 - ensemble_weight) * linear_logits + ensemble_weight * graph_logits


def compute_linear_logits(model: LinearModel | None, subjects: PreprocessedSubjects) -> FloatArray:
    """Compute a linear model's calibrated logits, or zeros if `model` is None.

    Returns:
        Shape [subject], or [fold, subject] if the model has weights for each fold.
    """
    if model is None:
        return np.zeros(len(subjects.subjects))
    design = subjects.build_design(model.component_features)
    scores = design.compute_scores(subjects.to_tensor(model.weights))
    return model.calibration(scores.cpu().numpy())


def select_source_rows(study: Study, training_mask: Mask) -> IndexArray:
    """Select the rows that are source nodes. Under DP there are none, only the prototypes."""
    rows = np.flatnonzero(training_mask & (not study.private))
    return rows[:: max(1, -(-len(rows) // MAX_SOURCE_NODES))]


@torch.no_grad()
def embed_batches(gnn: LgmfGnn, batches: Iterable[ModelInput]) -> list[NodeEmbeddings]:
    """Embed each batch of subjects, without gradients."""
    return [gnn.embed_subjects(inputs) for inputs in batches]


@torch.no_grad()
def classify_target_nodes(
    gnn: LgmfGnn,
    source_nodes: list[NodeEmbeddings],
    target_nodes: list[NodeEmbeddings],
    prototypes: torch.Tensor,
) -> tuple[FloatArray, FloatArray]:
    """Classify each batch of target nodes in a population graph with all source nodes.

    Args:
        gnn: The trained network.
        source_nodes: Batches of the nodes that send messages.
        target_nodes: Batches of the nodes that only receive messages.
        prototypes: Shape [prototype, modality, embedding_dim].

    Returns:
        Uncalibrated logits of shape [target], and attention of shape [target, modality + 1].
    """
    source_count = sum(len(nodes.site) for nodes in source_nodes)
    logits, attention = [], []
    for batch in target_nodes:
        all_nodes = NodeEmbeddings(*map(torch.cat, zip(*source_nodes, batch, strict=True)))
        output = gnn.classify_nodes(all_nodes, source_count, prototypes)
        logits.append(output.logits[source_count:])
        attention.append(output.attention[source_count:])
    return torch.cat(logits).cpu().numpy(), torch.cat(attention).cpu().numpy()
