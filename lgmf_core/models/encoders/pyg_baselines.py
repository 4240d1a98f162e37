"""GCN, GAT and GIN from torch-geometric, as baseline encoders."""

import itertools

from torch import Tensor, nn
lazy from torch_geometric.nn import DenseGATConv, DenseGCNConv, DenseGINConv

from lgmf_core.models.encoders.encoder import REGION_WIDTH, Encoder
from lgmf_core.models.graphs import build_region_graph
from lgmf_core.models.inputs import Scans
from lgmf_core.study import Model


class PygEncoder(Encoder):
    """Two layers H_next = tanh(conv(H, A)), where A is the kNN graph of the mean connectivity."""

    adjacency: Tensor

    def __init__(self, mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__(mean_connectivity, settings)
        adjacency = build_region_graph(mean_connectivity, settings.neighbours)
        self.register_buffer("adjacency", adjacency)
        widths = [len(mean_connectivity), 2 * REGION_WIDTH, REGION_WIDTH]
        self.layers = nn.ModuleList(
            self.build_layer(*sizes) for sizes in itertools.pairwise(widths)
        )

    def build_layer(self, input_width: int, output_width: int) -> nn.Module:
        """Return one dense graph convolution."""
        raise NotImplementedError

    def forward(self, scans: Scans) -> Tensor:
        """Return region embeddings, [B, R, REGION_WIDTH]."""
        features = scans.connectivity
        for layer in self.layers:
            features = layer(features, self.adjacency[None]).tanh()
        return features


class Gcn(PygEncoder, name="gcn"):
    """Graph convolution (Kipf and Welling 2017)."""

    def build_layer(self, input_width: int, output_width: int) -> nn.Module:
        layer: nn.Module = DenseGCNConv(input_width, output_width)
        return layer


class Gat(PygEncoder, name="gat"):
    """Graph attention (Veličković et al. 2018)."""

    def build_layer(self, input_width: int, output_width: int) -> nn.Module:
        layer: nn.Module = DenseGATConv(input_width, output_width)
        return layer


class Gin(PygEncoder, name="gin"):
    """The graph isomorphism network (Xu et al. 2019)."""

    def build_layer(self, input_width: int, output_width: int) -> nn.Module:
        mlp = nn.Sequential(
            nn.Linear(input_width, output_width),
            nn.LayerNorm(output_width),
            nn.ReLU(),
            nn.Linear(output_width, output_width),
        )
        layer: nn.Module = DenseGINConv(mlp, train_eps=True)
        return layer
