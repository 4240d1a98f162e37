"""LGMF-GNN: a local ROI GNN for each scan, then a global GNN over the subject graphs."""

import math
import re

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from lgmf_core.models.edge_readout import SparseEdgeReadout
from lgmf_core.models.encoders.encoder import Encoder
from lgmf_core.models.graphs import map_graphs
from lgmf_core.models.inputs import Dropout, ModelInput, ModelOutput, NodeEmbeddings, skip_dropout
from lgmf_core.models.scan_branch import ScanBranch
from lgmf_core.models.subject_gnn import SubjectGnn
from lgmf_core.study import Model

DEMOGRAPHICS = ("age", "sex", "education")
PROTOTYPE_SITE_INDEX = -1
# The first stage of two-stage training fits the local parameters.
LOCAL_PARAMETERS = re.compile(r"branches\.\d+\.(encoder|readout|classifier|edge_readout)\.")
SPARSE_PARAMETERS = re.compile(r"branches\.\d+\.edge_readout\.")
# Anatomy has many weak features and overfits first, so it is damped. Chosen by validation scores.
ANATOMY_GAIN = 0.3


class LgmfGnn(nn.Module):
    """The whole network. Unless `settings.name` is "lgmf", only the scan branches are built.

    Model files store the parameters as one flat vector, so submodules must not be reordered.

    Args:
        encoder: The class that embeds one scan.
        settings: The study's `model` section.
        mean_connectivity: The global mean connectivity of each atlas, [R, R].
        anatomy_feature_count: The number of anatomical features. Zero omits that modality.
        site_count: The number of classes of the site adversary.
    """

    def __init__(
        self,
        encoder: type[Encoder],
        settings: Model,
        mean_connectivity: list[Tensor],
        anatomy_feature_count: int,
        site_count: int,
    ) -> None:
        super().__init__()
        width = settings.width
        self.branches = nn.ModuleList(
            ScanBranch(encoder, atlas_mean, settings) for atlas_mean in mean_connectivity
        )
        self.subject_gnn = self.anatomy = self.site_adversary = None
        if settings.name != "lgmf":
            return
        if anatomy_feature_count:
            # Without a bias, a subject who lacks anatomy has a zero node and no edges.
            self.anatomy = nn.Linear(anatomy_feature_count, width, bias=False)
        self.demographics = nn.Linear(2 * len(DEMOGRAPHICS), width)
        modality_count = len(self.branches) + bool(anatomy_feature_count) + 1
        self.subject_gnn = SubjectGnn(modality_count, settings, len(self.edge_readouts))
        self.site_adversary = nn.Linear(width, site_count)
        if settings.components:  # Its logit is added to the component model's, so it starts at 0.
            for parameter in self.subject_gnn.classifier.parameters():
                nn.init.zeros_(parameter)

    @property
    def edge_readouts(self) -> list[SparseEdgeReadout]:
        """Each atlas's edge readout, or none if the encoder has no edge features."""
        return [module for module in self.modules() if isinstance(module, SparseEdgeReadout)]

    @property
    def private_loss_scale(self) -> float:
        """The factor under which a subject's gradient reaches norm 1 at a residual of one half."""
        norms = [readout.feature_norm for readout in self.edge_readouts]
        return 2 / math.hypot(*norms) if norms else 1.0

    def forward(
        self,
        inputs: ModelInput,
        prototypes: Tensor,
        graph_size: int = 0,
        dropout: Dropout = skip_dropout,
    ) -> tuple[NodeEmbeddings, ModelOutput]:
        """Embed each subject, and classify them on their subject graphs.

        Args:
            inputs: B subjects.
            prototypes: Extra source nodes of every graph, [prototype, M, d].
            graph_size: Each run of this many subjects forms one graph. With zero, subjects receive
                messages from the prototypes only, so no output depends on another subject.
            dropout: The dropout function, in training.

        Returns:
            The nodes and the output, each tensor with a leading axis over the graphs.
        """
        nodes = self.embed_subjects(inputs, dropout)
        graph_shape = -1, graph_size or len(nodes.site)
        nodes = NodeEmbeddings(*(tensor.unflatten(0, graph_shape) for tensor in nodes))
        output = map_graphs(
            lambda graph: self.classify_nodes(graph, graph_size, prototypes, dropout), nodes
        )
        return nodes, output

    def embed_subjects(self, inputs: ModelInput, dropout: Dropout = skip_dropout) -> NodeEmbeddings:
        """Compute each subject's node features and local logits (equations 1 to 4)."""
        branch_outputs = [
            branch(scans, inputs.demographics, dropout)
            for branch, scans in zip(self.branches, inputs.scans, strict=True)
        ]
        features = [atlas_features for atlas_features, _ in branch_outputs]
        if self.anatomy:
            damping = ANATOMY_GAIN * inputs.anatomy.shape[1] ** -0.5
            features.append((self.anatomy(dropout(inputs.anatomy)) * damping).tanh())
        if self.subject_gnn:
            features.append(self.demographics(inputs.demographics).tanh())
        local_logits = torch.stack([logits for _, logits in branch_outputs], 1)
        return NodeEmbeddings(torch.stack(features, 1), local_logits, inputs.site)

    def classify_nodes(
        self,
        nodes: NodeEmbeddings,
        source_count: int,
        prototypes: Tensor,
        dropout: Dropout = skip_dropout,
    ) -> ModelOutput:
        """Classify the nodes of one graph (equations 5 to 18).

        Args:
            nodes: B subjects.
            source_count: The first this many subjects send messages. The rest only receive them.
            prototypes: Extra source nodes, [prototype, M, d].
            dropout: The dropout function, in training.
        """
        if self.subject_gnn is None:
            by_atlas = nodes.features.transpose(0, 1)
            attention = torch.full_like(nodes.local_logits, 1 / len(by_atlas))
            attention = nn.functional.pad(attention, (0, 1))
            logits = nodes.local_logits.mean(1)
            return ModelOutput(logits, by_atlas.mean(0), by_atlas, by_atlas, attention)
        prototype_count = len(prototypes)
        features = torch.cat([prototypes, nodes.features]) if prototype_count else nodes.features
        sites = nn.functional.pad(nodes.site, (prototype_count, 0), value=PROTOTYPE_SITE_INDEX)
        logits, embedding, specific, common, attention = self.subject_gnn(
            features, sites, prototype_count + source_count, dropout
        )
        rows = slice(prototype_count, None)
        return ModelOutput(
            logits[rows], embedding[rows], specific[:, rows], common[:, rows], attention[rows]
        )

    def get_weights(self) -> NDArray[np.float32]:
        """Return every parameter in one flat array."""
        return nn.utils.parameters_to_vector(self.parameters()).detach().cpu().numpy()

    def set_weights(self, weights: NDArray[np.float32]) -> None:
        """Load a flat array from `get_weights`."""
        parameters = list(self.parameters())
        parameter_count = sum(parameter.numel() for parameter in parameters)
        if len(weights) != parameter_count:
            raise ValueError(f"weights has {len(weights)} values; expected {parameter_count}")
        nn.utils.vector_to_parameters(parameters[0].new_tensor(weights), parameters)

    def get_parameter_mask(self, pattern: re.Pattern[str]) -> NDArray[np.bool_]:
        """Return a mask of the flat weights whose parameter names match `pattern`."""
        masks = [
            np.full(parameter.numel(), bool(pattern.match(name)))
            for name, parameter in self.named_parameters()
        ]
        return np.concatenate(masks)
