"""The local ROI GNN of LGMF-GNN as published: equations 1 to 3."""

import itertools
from typing import ClassVar

from torch import Tensor, nn

from lgmf_core.models.encoders.encoder import REGION_WIDTH, Encoder
from lgmf_core.models.encoders.gru import BiGRU, compute_tanh
from lgmf_core.models.inputs import Scans, Windowing
from lgmf_core.study import Model

GCN_LAYER_COUNT = 3


class RoiGnn(Encoder, name="roi_gnn"):
    """A GCN over each scan's learned adjacency, followed by ROI attention.

    A GRU encodes each region's time windows. The inner products of the encodings give the
    adjacency, and each region's input features are its row of the connectivity matrix.
    """

    windowing: ClassVar[Windowing] = Windowing(8, 16, 32.0)
    learns_adjacency = True
    explained_through_windows = False  # The windows affect only the adjacency.

    def __init__(self, mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__(mean_connectivity, settings)
        self.gru = BiGRU(self.windowing.points, REGION_WIDTH // 2)
        self.gcn = RoiGcn(len(mean_connectivity))

    def forward(self, scans: Scans) -> Tensor:
        """Return region embeddings, [B, R, REGION_WIDTH]."""
        embeddings: Tensor = self.gcn(scans.connectivity, self.compute_adjacency(scans))
        return embeddings

    def compute_adjacency(self, scans: Scans) -> Tensor:
        """Return Â = softmax(hₑhₑᵀ) for the GRU's encodings hₑ, [B, R, R].

        The paper's A is R·Â. Its degrees all equal R, so Â is already D^-½ A D^-½.
        """
        subject_count, _, _, region_count = scans.windows.shape
        states: Tensor = self.gru(scans.windows.permute(1, 2, 0, 3).flatten(2))
        encodings = states.T.reshape(subject_count, region_count, -1).contiguous()
        return encodings.bmm(encodings.mT).softmax(-1)


class RoiGcn(nn.Module):
    """Three graph convolutions (equation 1), weighted by ROI attention (equations 2 and 3)."""

    def __init__(self, region_count: int) -> None:
        super().__init__()
        widths = [region_count] + [REGION_WIDTH] * GCN_LAYER_COUNT
        self.layers = nn.ModuleList(RoiGcnLayer(*sizes) for sizes in itertools.pairwise(widths))

    def forward(self, features: Tensor, adjacency: Tensor) -> Tensor:
        """Map features [B, R, R] and a row-normalised adjacency to [B, R, REGION_WIDTH]."""
        for layer in self.layers:
            features = layer(features, adjacency)
        return compute_roi_attention(adjacency)[..., None] * features


class RoiGcnLayer(nn.Module):
    """Equation 1 with self-loops: H_next = tanh(LeakyReLU((Â + I) H W₁) W₂)."""

    def __init__(self, input_width: int, output_width: int) -> None:
        super().__init__()
        self.input_layer = nn.Linear(input_width, output_width, bias=False)
        self.output_layer = nn.Linear(output_width, output_width, bias=False)
        # With biases and the default scale, three layers give every subject the same embedding.
        nn.init.orthogonal_(self.input_layer.weight)
        nn.init.orthogonal_(self.output_layer.weight)

    def forward(self, features: Tensor, adjacency: Tensor) -> Tensor:
        """Map H [B, R, input_width] and Â [B, R, R] to H_next [B, R, output_width]."""
        # W₁ is applied first, because it reduces the width of the product with Â.
        projected: Tensor = self.input_layer(features)
        aggregated = projected.baddbmm(adjacency, projected)
        return compute_tanh(self.output_layer(nn.functional.leaky_relu(aggregated, 0.2)))


def compute_roi_attention(adjacency: Tensor) -> Tensor:
    """Compute equation 3, R · softmax_j(Σᵢ Âᵢⱼ), from Â [B, R, R]. Returns [B, R].

    It sums columns, because every row of Â sums to 1.
    """
    return adjacency.sum(-2).softmax(-1) * adjacency.shape[-1]
