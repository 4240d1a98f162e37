"""The global subject GNN of LGMF-GNN: equations 5 to 18."""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, one_hot

from lgmf_core.models.graphs import Laplacian, build_association_graph, build_knn_graph
from lgmf_core.models.inputs import Dropout, ModelOutput
from lgmf_core.models.scan_branch import EDGE_LOGIT_RANGE
from lgmf_core.study import Model

ASSOCIATION_ENCODER_WIDTH = 128


class SubjectGnn(nn.Module):
    """Classifies subjects on one graph for each modality: equations 9 to 18.

    Each graph passes through its modality's specific block and through the common block, whose
    weights all modalities share. Attention fuses the results.

    The blocks normalise their output, which would discard the size of an edge readout's logit. So
    that node feature x also takes a residual path, through one graph convolution and the attention:

        logit += Σ_atlas (M + 1) · attention · EDGE_LOGIT_RANGE · (x + γ L x)

    Args:
        modality_count: M. The last modality is demographic.
        settings: The study's `model` section.
        edge_logit_count: The first this many modalities have an edge readout.
    """

    def __init__(self, modality_count: int, settings: Model, edge_logit_count: int = 0) -> None:
        super().__init__()
        width, self.neighbour_count = settings.width, settings.neighbours
        self.association_encoder = nn.Sequential(
            nn.Linear(width, ASSOCIATION_ENCODER_WIDTH),
            nn.ReLU(),
            nn.Linear(ASSOCIATION_ENCODER_WIDTH, width),
        )
        # Site enters only as same or different, so an unseen hospital needs no new weights.
        self.cross_site_logit = nn.Parameter(torch.zeros(()))
        block_indices = [*range(modality_count), *[modality_count] * modality_count]
        self.snowball_gcn = SnowballGcn(
            block_indices, width, settings.layers, settings.smooth_output
        )
        self.attention = ModalityAttention(modality_count + 1, width)
        self.classifier = nn.Linear(width, 1)
        self.neighbour_gain = None
        if edge_logit_count:
            self.neighbour_gain = nn.Parameter(torch.zeros(edge_logit_count, 1))  # γ

    def forward(
        self, nodes: Tensor, sites: Tensor, source_count: int, dropout: Dropout
    ) -> ModelOutput:
        """Classify N nodes.

        Args:
            nodes: Node features, [N, M, d].
            sites: Site indices, [N].
            source_count: The first this many nodes send messages.
            dropout: The dropout function.
        """
        features = nodes.transpose(0, 1)
        imaging = build_knn_graph(features[:-1], source_count, self.neighbour_count)
        demographic = build_association_graph(self.association_encoder(features[-1:]), source_count)
        same_site_mask = sites[:, None] == sites[:source_count]
        demographic = demographic * torch.where(
            same_site_mask, 1.0, self.cross_site_logit.sigmoid()
        )
        laplacian = Laplacian.from_edge_weights(torch.cat([imaging, demographic]))
        # One batched pass runs the specific blocks and the common block.
        repeated = Laplacian(*(tensor.repeat(2, 1, 1) for tensor in laplacian))
        specific, common = self.snowball_gcn(dropout(features.repeat(2, 1, 1)), repeated).chunk(2)

        embeddings = torch.cat([specific, common.mean(0, keepdim=True)])
        attention = self.attention(embeddings)
        fused = (attention[..., None] * embeddings).sum(0)
        # The fused embedding's norm is at most 1; the classifier expects entries of about 1.
        logits = self.classifier(fused * fused.shape[1] ** 0.5)[:, 0]
        if self.neighbour_gain is not None:
            atlases = slice(len(self.neighbour_gain))
            propagated = laplacian(features[..., :1])[atlases, :, 0]
            residuals = features[atlases, :, 0] + self.neighbour_gain * propagated
            gains = EDGE_LOGIT_RANGE * len(attention) * attention[atlases]
            logits = logits + (gains * residuals).sum(0)
        return ModelOutput(logits, fused, specific, common, attention.T)


class ModalityAttention(nn.Module):
    """Equations 15 to 17: a = softmax_i(tanh(WᵢHᵢ + bᵢ)), over `embedding_count` embeddings Hᵢ."""

    def __init__(self, embedding_count: int, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(embedding_count, 1, width))
        self.bias = nn.Parameter(torch.zeros(embedding_count, 1))

    def forward(self, embeddings: Tensor) -> Tensor:
        """Map embeddings [M + 1, N, d] to attention weights [M + 1, N]."""
        return ((embeddings * self.weight).sum(-1) + self.bias).tanh().softmax(0)


class SnowballGcn(nn.Module):
    """A batch of snowball GCNs: equations 5 to 8.

        H₀ = X,  Hₗ₊₁ = tanh(L [H₀, …, Hₗ] Wₗ),  C = tanh([H₀, …, Hₙ] Wₙ),
        output = normalise(Lᵖ C W꜀)

    Args:
        block_indices: Graph g uses the weights of block `block_indices[g]`.
        width: d.
        layer_count: n.
        smooth_output: Whether p is 1 rather than 0.
    """

    block_assignment: Tensor

    def __init__(
        self, block_indices: list[int], width: int, layer_count: int, smooth_output: bool
    ) -> None:
        super().__init__()
        self.register_buffer("block_assignment", one_hot(torch.tensor(block_indices)).float())
        self.width, self.smooth_output = width, smooth_output
        # One tensor stacks W₀ … Wₙ and W꜀, so one product assigns all of them to the graphs.
        self.row_counts = [width * (layer + 1) for layer in range(layer_count + 1)] + [width]
        block_count = max(block_indices) + 1
        matrices = [torch.randn(block_count, rows, width) * rows**-0.5 for rows in self.row_counts]
        self.weight = nn.Parameter(torch.cat(matrices, 1))

    def forward(self, features: Tensor, laplacian: Laplacian) -> Tensor:
        """Map features X of shape [graph, N, d] to unit vectors of the same shape."""
        weights = self.block_assignment @ self.weight.flatten(1)
        weights = weights.view(len(features), -1, self.width)
        *layer_weights, fusion_weight, output_weight = weights.split(self.row_counts, 1)
        for weight in layer_weights:
            features = torch.cat([features, laplacian(features.bmm(weight)).tanh()], -1)
        embedding = features.bmm(fusion_weight).tanh().bmm(output_weight)
        embedding = laplacian(embedding) if self.smooth_output else embedding
        # A missing modality gives a zero vector, whose direction has an unbounded gradient.
        return normalize(embedding, dim=-1, eps=1e-3)
