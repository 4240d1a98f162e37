"""Attribute the global model's logits to features and modalities, weighted as in the ensemble."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from lgmf_core.features.connectivity import get_edge_indices, sum_edge_directions
from lgmf_core.features.global_statistics import GlobalStatistics
from lgmf_core.features.preprocessing import (
    CPU,
    IndexArray,
    PreprocessedSubjects,
    split_into_chunks,
)
from lgmf_core.models.components import get_pair_indices, unflatten_pairs
from lgmf_core.models.edge_readout import count_nodes
from lgmf_core.models.inputs import NodeEmbeddings, Scans
from lgmf_core.models.lgmf_gnn import LgmfGnn
from lgmf_core.models.screened_features import ComponentFeatures, PairStatistic, ScreenedFeature
from lgmf_core.scoring.global_model import GlobalScorer, GlobalScores, HarmoniserState
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Array, Record
from lgmf_core.trained import TrainedModel

LOCAL_EFFECT_NAME = "local cases"  # Labels the personalised model's correction in tables.
type FeatureEffects = dict[str, Tensor]  # For each block, [subject, feature].


class Attribution(NamedTuple):
    """Scores and their effects. An effect is a change in logit relative to the mean subject."""

    scores: GlobalScores
    feature_effects: FeatureEffects
    modality_effects: dict[str, FloatArray]  # For each of `get_model_modalities`, [subject].


class ExplainerState(Record):
    """Everything that an `Explainer` derives from its cases, in serialisable form."""

    harmoniser: HarmoniserState
    source_nodes: list[tuple[Array, ...]]
    baseline_effects: dict[str, Array]


class Explainer(GlobalScorer):
    """A scorer that also attributes its logits.

    Linear effects are exact, and a screened feature's effect is divided among its edges. In the
    GNN, a feature's effect is gradient × input, and an edge feature's is divided among the edges
    between its components. A modality's effect is the decrease in logit when it is replaced by its
    mean.
    """

    @classmethod
    def from_state(cls, model: TrainedModel, state: ExplainerState) -> Self:
        """Restore the result of `export_state` on the CPU. The instance has no `cases`."""
        self = cls.__new__(cls)
        self._load_model(model, CPU)
        self.harmoniser = state.harmoniser.to_harmoniser()
        self.source_nodes = [
            NodeEmbeddings(*map(torch.tensor, nodes)) for nodes in state.source_nodes
        ]
        self.baseline_effects = {
            block: torch.tensor(effects) for block, effects in state.baseline_effects.items()
        }
        return self

    def export_state(self) -> ExplainerState:
        """Export everything that was derived from the cases. The instance must be on the CPU."""
        return ExplainerState(
            harmoniser=HarmoniserState.from_harmoniser(self.harmoniser),
            source_nodes=[tuple(map(Tensor.numpy, nodes)) for nodes in self.source_nodes],
            baseline_effects={
                block: effects.numpy() for block, effects in self.baseline_effects.items()
            },
        )

    @cached_property
    def baseline_effects(self) -> FeatureEffects:
        """The cases' mean linear effects. They centre a private model, whose means are noised."""
        if not self.model.study.private or not len(self.cases.subjects):
            return {}
        case_effects = self._compute_linear_effects(self.cases)
        return {block: effects.mean(0) for block, effects in case_effects.items()}

    def explain_subjects(self, subjects: PreprocessedSubjects) -> Attribution:
        """Score `subjects`, and attribute each logit to features and to modalities."""
        subject_count, effects = len(subjects.subjects), self._compute_linear_effects(subjects)
        modality_effects: dict[str, FloatArray] = {
            modality: np.zeros(subject_count) for modality in get_model_modalities(self.model)
        }
        for block in subjects.layout.blocks:
            effects[block.name] -= self.baseline_effects.get(block.name, 0)
            modality_effects[block.atlas or block.kind] += effects[block.name].sum(1).numpy()
        attribution = Attribution(self.score_subjects(subjects), effects, modality_effects)
        chunk_size = self.model.study.training.graph_size
        for rows in split_into_chunks(np.arange(subject_count), chunk_size):
            self._add_gnn_effects(attribution, subjects, rows)
        return attribution

    def _compute_linear_effects(self, subjects: PreprocessedSubjects) -> FeatureEffects:
        blocks = subjects.layout.blocks
        effects = {block.name: torch.zeros(len(subjects.subjects), block.size) for block in blocks}
        for model, gain in self.model.scaled_linear_models:
            weights = gain * subjects.to_tensor(model.weights)
            design = subjects.build_design(model.component_features)
            column_effects = design.compute_effects(weights).cpu()
            if model.component_features:
                self._add_component_effects(
                    effects, subjects, model.component_features, weights, column_effects
                )
            else:
                effects_by_block = column_effects.split([block.size for block in blocks], 1)
                for block, block_effects in zip(blocks, effects_by_block, strict=True):
                    effects[block.name] += block_effects
        return effects

    def _add_component_effects(
        self,
        effects: FeatureEffects,
        subjects: PreprocessedSubjects,
        features: ComponentFeatures,
        weights: Tensor,
        column_effects: Tensor,
    ) -> None:
        """Map the component model's effects back to edges and anatomical features."""
        statistics, pair_count = self.model.global_statistics, len(features.centre)
        strengths = subjects.pair_statistics[:, PairStatistic.STRENGTH]
        centred = strengths - subjects.to_tensor(features.centre)
        norms = (subjects.pair_strengths.norm(dim=1) * centred.norm(dim=1)).cpu().clamp(min=1e-12)
        edge_weights = compute_edge_weights(statistics, weights * features.strength_gain)
        for atlas, slopes in edge_weights.items():
            edges = subjects.harmonised_blocks[f"{atlas}/edges"] / norms[:, None]
            pooling_gain = subjects.compute_pooling_gain(atlas).cpu()
            effects[f"{atlas}/edges"].addcmul_(edges, slopes * pooling_gain)
        screened_features = features.screened_features
        for feature, effect in zip(screened_features, column_effects.T[pair_count:], strict=False):
            atlas, fractions = compute_feature_edge_fractions(statistics, feature)
            effects[f"{atlas}/edges"].addr_(effect, fractions)
        if "anatomy" in effects:
            effects["anatomy"] += column_effects[:, pair_count + len(screened_features) :]

    def _add_gnn_effects(
        self, attribution: Attribution, subjects: PreprocessedSubjects, rows: IndexArray
    ) -> None:
        graph_model, layout = self.model.graph_model, subjects.layout
        if graph_model is None:
            return
        prototypes, inputs = subjects.to_tensor(graph_model.prototypes), subjects.build_inputs(rows)
        gain = self.model.ensemble_weight * graph_model.calibration.slope
        leaves = [inputs.anatomy, *(scans.connectivity for scans in inputs.scans)]
        encoder = self.gnn.get_submodule("branches.0.encoder")
        if encoder.windowing and encoder.explained_through_windows:
            leaves += [scans.windows for scans in inputs.scans]
        for leaf in leaves:
            leaf.requires_grad_()
        with _detach_edge_features(self.gnn) as edge_features:
            nodes = self.gnn.embed_subjects(inputs)
        leaves += edge_features
        logits = gain * self._compute_gnn_logits(nodes, prototypes)
        # Target nodes do not interact, so the gradient of the sum holds each subject's gradient.
        leaf_gradients = torch.autograd.grad(logits.sum(), leaves, materialize_grads=True)
        gradients = dict(zip(leaves, leaf_gradients, strict=True))
        effects = attribution.feature_effects
        with torch.no_grad():
            if layout.anatomy:
                effects["anatomy"][rows] += (gradients[inputs.anatomy] * inputs.anatomy).cpu()
            for atlas, scans in zip(layout.atlases, inputs.scans, strict=True):
                slopes = self._compute_edge_slopes(subjects, atlas, scans, gradients).cpu()
                block = f"{atlas}/edges"
                effects[block][rows] += slopes * subjects.harmonised_blocks[block][rows]
            for atlas, features in zip(layout.atlases, edge_features, strict=False):
                pair_effects = (gradients[features] * features).sum(1).cpu()
                effects[f"{atlas}/edges"][rows] += distribute_to_edges(
                    subjects.global_statistics, atlas, pair_effects
                )
            for index, modality in enumerate(layout.modalities[: nodes.features.shape[1]]):
                ablated_nodes = self._ablate_modality(nodes, index)
                ablation_effects = logits - gain * self._compute_gnn_logits(
                    ablated_nodes, prototypes
                )
                attribution.modality_effects[modality][rows] += ablation_effects.cpu().numpy()

    def _compute_edge_slopes(
        self,
        subjects: PreprocessedSubjects,
        atlas: str,
        scans: Scans,
        gradients: dict[Tensor, Tensor],
    ) -> Tensor:
        """Return the logit's derivative with respect to each edge's z-score, [subject, edge]."""
        statistics = subjects.global_statistics
        basis = statistics.components.get(atlas)

        def project_to_edges(matrices: Tensor) -> Tensor:
            if basis is not None:
                matrices = subjects.to_tensor(basis) @ matrices @ subjects.to_tensor(basis.T)
            return sum_edge_directions(matrices)

        slopes = project_to_edges(gradients[scans.connectivity])
        if basis is not None:
            slopes *= subjects.compute_pooling_gain(atlas)
        if scans.windows.requires_grad:
            # Mixing two signals by ε raises their correlation by about 2ε, and its root by ε.
            mixing = scans.windows.flatten(1, 2).mT @ gradients[scans.windows].flatten(1, 2)
            scale = subjects.to_tensor(statistics.combat_parameters[f"{atlas}/edges"].scale)
            is_root = self.model.study.data.connectivity != "correlation"
            slopes += project_to_edges(mixing) * scale * (1 if is_root else 0.5)
        return slopes

    def _compute_gnn_logits(self, nodes: NodeEmbeddings, prototypes: Tensor) -> Tensor:
        source_count = sum(len(batch.site) for batch in self.source_nodes)
        all_nodes = NodeEmbeddings(*map(torch.cat, zip(*self.source_nodes, nodes, strict=True)))
        return self.gnn.classify_nodes(all_nodes, source_count, prototypes).logits[source_count:]

    def _ablate_modality(self, nodes: NodeEmbeddings, modality_index: int) -> NodeEmbeddings:
        """Replace one modality by the source nodes' mean, or by zeros if there are none."""
        replacements = {}
        for field in ("features", "local_logits"):
            values = getattr(nodes, field).clone()
            source_values = [getattr(batch, field) for batch in self.source_nodes] or [0 * values]
            columns = slice(modality_index, modality_index + 1)
            values[:, columns] = torch.cat(source_values)[:, columns].mean(0)
            replacements[field] = values
        return nodes._replace(**replacements)


@contextmanager
def _detach_edge_features(gnn: LgmfGnn) -> Iterator[list[Tensor]]:
    """Make each edge readout's input a leaf of the autograd graph, and collect those leaves."""
    leaves: list[Tensor] = []

    def replace_input(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        leaves.append(inputs[0].detach().requires_grad_())
        return leaves[-1], *inputs[1:]

    with ExitStack() as hooks:
        for readout in gnn.edge_readouts:
            hooks.enter_context(readout.register_forward_pre_hook(replace_input))
        yield leaves


def get_squared_loadings(statistics: GlobalStatistics, atlas: str, node_count: int) -> Tensor:
    """Return the fraction of each node that each region carries, [region, node]."""
    basis = statistics.components.get(atlas)
    return torch.eye(node_count) if basis is None else torch.tensor(basis).square()


def distribute_to_edges(statistics: GlobalStatistics, atlas: str, pair_values: Tensor) -> Tensor:
    """Divide [..., pair] values among the edges between each pair's regions, [..., edge]."""
    node_count = count_nodes(pair_values.shape[-1])
    matrices = pair_values.new_zeros(*pair_values.shape[:-1], node_count, node_count)
    matrices[..., *get_pair_indices(node_count)] = pair_values
    loadings = get_squared_loadings(statistics, atlas, node_count)
    return sum_edge_directions(loadings @ matrices @ loadings.T)


def get_model_modalities(model: TrainedModel) -> list[str]:
    """Return the modalities that the global model reads. Only LGMF-GNN reads demographics."""
    *imaging, demographics = model.global_statistics.restrict_layout(model.layout).modalities
    has_demographics = model.graph_model is not None and model.study.model.name == "lgmf"
    return imaging + [demographics] * has_demographics


def compute_edge_weights(statistics: GlobalStatistics, pair_weights: Tensor) -> dict[str, Tensor]:
    """Convert weights on component pairs to the weights on edges that give the same sum.

    Args:
        statistics: Holds each atlas's component basis.
        pair_weights: Starts with the weights of each atlas's pairs, in order.

    Returns:
        For each atlas, weights of shape [edge].
    """
    edge_weights = {}
    for atlas, basis, pair_slice in _iter_pair_slices(statistics):
        matrix = unflatten_pairs(pair_weights[pair_slice].cpu(), basis.shape[1])
        edge_weights[atlas] = sum_edge_directions(basis @ matrix @ basis.T)
    return edge_weights


def compute_feature_loadings(
    statistics: GlobalStatistics, feature: ScreenedFeature
) -> tuple[str, Tensor]:
    """Return a screened feature's atlas, and its two nodes' squared loadings, [2, region]."""
    if feature.atlas:  # The nodes of a screened edge are regions.
        region_count = len(statistics.components[feature.atlas])
        regions = get_edge_indices(region_count)[:, feature.pair]
        return feature.atlas, nn.functional.one_hot(regions, region_count).float()
    atlas, basis, pair_slice = next(
        entry for entry in _iter_pair_slices(statistics) if feature.pair < entry[2].stop
    )
    components = get_pair_indices(basis.shape[1])[:, feature.pair - pair_slice.start]
    return atlas, basis.T[components].square()


def compute_feature_edge_fractions(
    statistics: GlobalStatistics, feature: ScreenedFeature
) -> tuple[str, Tensor]:
    """Return a screened feature's atlas, and the fraction of it that each edge carries, [edge]."""
    atlas, (first_loadings, second_loadings) = compute_feature_loadings(statistics, feature)
    edge_loadings = sum_edge_directions(first_loadings.outer(second_loadings))
    return atlas, edge_loadings / edge_loadings.sum().clamp(min=1e-6)


def _iter_pair_slices(statistics: GlobalStatistics) -> Iterator[tuple[str, Tensor, slice]]:
    """Yield each atlas, its basis and the slice of its pairs among those of all atlases."""
    start = 0
    for atlas, basis in statistics.components.items():
        stop = start + get_pair_indices(basis.shape[1]).shape[1]
        yield atlas, torch.tensor(basis), slice(start, stop)
        start = stop
