"""A site's training step and validation of the GNN."""

from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from lgmf_client.batches import GraphBatch, build_batches
from lgmf_core.features.preprocessing import (
    IndexArray,
    PreprocessedSubjects,
    build_gnn,
    split_into_chunks,
)
from lgmf_core.features.splits import compute_keyed_hash, hash_subjects
from lgmf_core.features.subjects import Column, Mask
from lgmf_core.models import losses
from lgmf_core.models.graphs import map_graphs
from lgmf_core.models.inputs import ModelInput, NodeEmbeddings, make_seeded_dropout
from lgmf_core.models.lgmf_gnn import SPARSE_PARAMETERS
from lgmf_core.privacy.mechanisms import clip_row_norms
from lgmf_core.privacy.prototypes import (
    assign_groups,
    clip_node_features,
    compute_group_count,
    sum_by_group,
)
from lgmf_core.protocol.messages import (
    ClientUpdate,
    DpGnnGradientQuery,
    EmbeddingMomentsQuery,
    TrainQuery,
)
from lgmf_core.scoring.global_model import classify_target_nodes, embed_batches, select_source_rows
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import Study

MAX_VMAP_GRADIENT_ELEMENTS = 2**21
MAX_VMAP_SUBJECTS_ON_REGIONS = 16


class Trainer:
    """Computes a site's terms of the GNN's aggregates, before noise and masking.

    Args:
        subjects: One fold's training partition. Under DP it is padded to a public size.
        study: The study as it runs.
        validation_mask: The rows that validate the GNN. The others train it.
        sample_mask: The rows that contribute to a DP aggregate, as opposed to padding.
    """

    def __init__(
        self, subjects: PreprocessedSubjects, study: Study, validation_mask: Mask, sample_mask: Mask
    ) -> None:
        self._subjects, self._study, self._to_tensor = subjects, study, subjects.to_tensor
        self.validation_mask, self._sample_mask = validation_mask, sample_mask
        self.model = build_gnn(study, subjects.layout, subjects.global_statistics)
        self._parameters = list(self.model.to(subjects.device).parameters())
        # The parameters become views of one vector, so a single copy loads them all.
        self._weights = parameters_to_vector(self._parameters).detach()
        vector_to_parameters(self._weights, self._parameters)
        # Only the server moves the edge readouts, which a few local steps would overfit.
        dense_mask = ~self.model.get_parameter_mask(SPARSE_PARAMETERS)
        self._local_learning_rates = self._to_tensor(
            study.training.local_learning_rate * dense_mask
        )
        self._generator = torch.Generator(subjects.device)
        self._dropout = make_seeded_dropout(study.model.dropout, self._generator)

    def train(self, query: TrainQuery, logit_offsets: FloatArray) -> ClientUpdate:
        """Take the study's local gradient steps from `query.weights`.

        Args:
            query: The global weights, prototypes and moments.
            logit_offsets: Each subject's logit from the component model, [subject].

        Returns:
            The mean gradient over the steps, and the first step's losses and embedding power sums,
            each summed over subjects. With one step, the aggregate is the full-batch gradient.
        """
        settings = self._study.training
        first_site = self._subjects.subjects.table[Column.SITE].array[:1]
        self._generator.manual_seed(compute_keyed_hash(self._study, query.round_index, *first_site))
        global_weights, prototypes = map(self._to_tensor, (query.weights, query.prototypes))
        compute_objective = partial(
            losses.compute_objective,
            weights=self._study.loss_weights,
            stage=query.stage,
            site_adversary=self.model.site_adversary,
            global_moments=None if query.moments is None else self._to_tensor(query.moments),
        )
        subject_count = sum(len(batch.rows) for batch in self._batches)
        gradient_sum, loss_sums = torch.zeros_like(global_weights), global_weights.new_zeros(2)
        power_sums = global_weights.new_zeros(losses.MOMENT_COUNT + 1, self._study.model.width)

        for step in range(settings.local_step_count):
            self._weights.copy_(global_weights - self._local_learning_rates * gradient_sum)
            for batch in self._batches:
                graph_size = batch.labels.shape[1]
                offsets = self._to_tensor(logit_offsets[batch.rows]).view_as(batch.labels)
                targets = losses.Targets(batch.labels, offsets, batch.site_membership)

                nodes, output = self.model(batch.inputs, prototypes, graph_size, self._dropout)
                objective = map_graphs(compute_objective, nodes, output, targets)
                gradients = torch.autograd.grad(
                    objective.total.sum(), self._parameters, materialize_grads=True
                )
                gradient_sum.add_(parameters_to_vector(gradients), alpha=graph_size / subject_count)

                if step == 0:
                    terms = torch.stack([objective.classification, objective.cmd]).detach()
                    loss_sums += terms.sum(1) * graph_size
                    power_sums += losses.compute_power_sums(output.embedding.detach().flatten(0, 1))
            if settings.strategy == "fedprox":
                gradient_sum += settings.proximal * (self._weights - global_weights)

        loss, cmd = loss_sums.cpu().numpy()
        return ClientUpdate(
            gradient=(gradient_sum * (subject_count / settings.local_step_count)).cpu().numpy(),
            subject_count=np.array(subject_count),
            loss=loss,
            cmd=cmd,
            power_sums=power_sums.cpu().numpy(),
        )

    def sum_clipped_gradients(
        self, query: DpGnnGradientQuery, logit_offsets: FloatArray, sample_weights: FloatArray
    ) -> FloatArray:
        """Return the DP step: Σ sample weight · per-subject gradient clipped to norm 1."""
        self._set_weights(query.weights)
        subjects, to_tensor = self._subjects, self._to_tensor
        prototypes, cmd_slopes = to_tensor(query.prototypes), to_tensor(query.cmd_gradients)
        parameters = {name: weight.detach() for name, weight in self.model.named_parameters()}
        loss_scale = self.model.private_loss_scale

        def compute_loss(
            parameters: dict[str, Tensor],
            inputs: ModelInput,
            label: Tensor,
            offset: Tensor,
            slopes: Tensor,
        ) -> Tensor:
            nodes, output = torch.func.functional_call(self.model, parameters, (inputs, prototypes))
            return loss_scale * losses.compute_private_objective(
                output.logits[0] + offset,
                nodes.local_logits[0],
                output.embedding[0],
                label,
                slopes,
                weights=self._study.loss_weights,
                stage=query.stage,
            )

        compute_gradients = torch.func.vmap(torch.func.grad(compute_loss), (None, 0, 0, 0, 0))
        total = to_tensor(np.zeros(len(query.weights)))
        chunk_size = min(
            MAX_VMAP_GRADIENT_ELEMENTS // len(total) + 1, self._study.training.graph_size
        )
        if not subjects.component_scans:
            chunk_size = min(chunk_size, MAX_VMAP_SUBJECTS_ON_REGIONS)
        for rows in split_into_chunks(~self.validation_mask, chunk_size):
            inputs = subjects.build_inputs(rows)
            gradients = compute_gradients(
                parameters,
                inputs.split_subjects(),
                to_tensor(subjects.subjects.labels[rows, None]),
                to_tensor(logit_offsets[rows]),
                cmd_slopes[inputs.site],
            )
            flattened = [gradient.reshape(len(rows), -1) for gradient in gradients.values()]
            total += to_tensor(sample_weights[rows]) @ clip_row_norms(torch.cat(flattened, 1))
        return total.cpu().numpy()

    @torch.no_grad()
    def sum_embedding_powers(self, query: EmbeddingMomentsQuery) -> FloatArray:
        """Return the clipped sums of hᵏ for k = 1 to 5, [site, 5, d], for CMD under DP."""
        self._set_weights(query.weights)
        site_count, orders = len(self._subjects.layout.sites), range(1, losses.MOMENT_COUNT + 1)
        sums = self._weights.new_zeros(site_count, losses.MOMENT_COUNT, self._study.model.width)
        for batch in self._batches:
            _, output = self.model(batch.inputs, self._to_tensor(query.prototypes))
            powers = torch.stack([output.embedding[0] ** order for order in orders], 1)
            scales = self._to_tensor(self._sample_mask[batch.rows, None, None] * query.power_norm)
            sums.index_add_(0, batch.inputs.site, clip_row_norms(powers * scales))
        return sums.cpu().numpy()

    def sum_prototype_groups(self, weights: FloatArray) -> FloatArray:
        """Return the sum of clipped node features in each label's groups, [2 · group, M · d]."""
        self._set_weights(weights)
        subjects, statistics = self._subjects.subjects, self._subjects.global_statistics
        group_count = compute_group_count(self._study.library, statistics.subject_count)
        hashes = hash_subjects(subjects, self._study, "library")
        groups = np.where(
            self._sample_mask, assign_groups(subjects.labels, hashes, group_count), -1
        )
        width = len(self._subjects.layout.modalities) * self._study.model.width
        sums = self._to_tensor(np.zeros((2 * group_count, width)))
        for batch, nodes in zip(self._batches, self._embed_training_subjects(), strict=True):
            sums += sum_by_group(
                clip_node_features(nodes.features), groups[batch.rows], group_count
            )
        return sums.cpu().numpy()

    def compute_validation_logits(self, weights: FloatArray, prototypes: FloatArray) -> FloatArray:
        """Return the GNN's logit for each validation subject, as a target node."""
        if not self.validation_mask.any():
            return np.zeros(0)
        self._set_weights(weights)
        source_rows = select_source_rows(self._study, ~self.validation_mask)
        if len(source_rows) == (~self.validation_mask).sum():
            source_nodes = self._embed_training_subjects()
        else:
            source_nodes = self._embed_rows(source_rows)
        target_nodes = self._embed_rows(np.flatnonzero(self.validation_mask))
        logits, _ = classify_target_nodes(
            self.model, source_nodes, target_nodes, self._to_tensor(prototypes)
        )
        return logits

    @cached_property
    def _batches(self) -> list[GraphBatch]:
        return build_batches(self._subjects, self._study, ~self.validation_mask)

    def _embed_training_subjects(self) -> list[NodeEmbeddings]:
        return embed_batches(self.model, (batch.inputs for batch in self._batches))

    def _embed_rows(self, rows: IndexArray) -> list[NodeEmbeddings]:
        chunks = split_into_chunks(rows, self._study.training.graph_size)
        return embed_batches(self.model, map(self._subjects.build_inputs, chunks))

    def _set_weights(self, weights: FloatArray) -> None:
        self._weights.copy_(self._to_tensor(weights))
