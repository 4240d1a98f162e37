"""TAGCN: the temporal-adaptive graph convolutional network."""

import torch
from torch import Tensor, nn

from lgmf_core.models.components import (
    compute_segment_std,
    compute_variability,
    flatten_pairs,
    normalise_length,
    unflatten_pairs,
    whiten_windows,
)
from lgmf_core.models.edge_readout import (
    EdgeChannel,
    scale_to_unit_rms,
    select_pairs,
    standardise_pairs,
)
from lgmf_core.models.encoders.encoder import REGION_WIDTH, Encoder, ScanEncoding
from lgmf_core.models.graphs import build_region_graph
from lgmf_core.models.inputs import Scans, Windowing
from lgmf_core.study import Model

EMBEDDING_WIDTH = 4
TEMPORAL_KERNEL_SIZE = 3
SEGMENT_LENGTH, VARIABILITY_GAIN = 8, 30.0


class Tagcn(Encoder, name="tagcn"):
    """An adaptive graph convolution in each time window, then a convolution over the windows.

        f_out = W f_in (A + R + S),  Sᵢⱼ = softmax_j(θ(fᵢ)ᵀ φ(fⱼ))      (equations 3 and 4)

    A region's input f is its row of a window's correlation matrix. A is the normalised kNN graph of
    the mean connectivity, and R is a free parameter. `settings.tagcn_without` removes A, R or S, or
    with T replaces the windows by the static connectivity. On components, the edge readout also
    reads each pair's strength, and its variability over time.
    """

    windowing = Windowing(10, 25, 50.0)
    edge_channels: tuple[EdgeChannel, ...] = EdgeChannel.STRENGTH, EdgeChannel.VARIABILITY
    learns_adjacency = True
    fixed_adjacency: Tensor

    def __init__(self, mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__(mean_connectivity, settings)
        region_count = len(mean_connectivity)
        self.ablations = settings.tagcn_without
        edges = build_region_graph(mean_connectivity, settings.neighbours) + torch.eye(region_count)
        scale = edges.sum(1).rsqrt()
        self.register_buffer("fixed_adjacency", scale[:, None] * edges * scale)
        # This holds Rᵀ.
        self.free_adjacency = nn.Parameter(torch.randn(region_count, region_count) * 1e-3)
        # W, θ and φ are 1×1 convolutions of the same input, so they share one product.
        self.projection = nn.Linear(region_count, REGION_WIDTH + 2 * EMBEDDING_WIDTH, bias=False)
        self.graph_norm = nn.LayerNorm(REGION_WIDTH)
        self.temporal_conv = nn.Conv2d(
            REGION_WIDTH, REGION_WIDTH, (TEMPORAL_KERNEL_SIZE, 1), padding="same"
        )
        if not settings.components:  # The published network has no edge readout.
            self.edge_channels = ()
        elif "T" in self.ablations:
            self.edge_channels = self.edge_channels[:1]
        # Edge features are explained directly.
        self.explained_through_windows = "T" not in self.ablations and not self.edge_channels

    def forward(self, scans: Scans) -> Tensor:
        """Return region embeddings, [B, R, REGION_WIDTH]."""
        values, theta, phi = self._project_inputs(scans)
        # All windows share one adjacency, so one product serves them all.
        aggregated = self._sum_adjacencies(theta, phi) @ values.flatten(2)
        hidden: Tensor = self.graph_norm(aggregated.view_as(values) + values).relu()
        if "T" not in self.ablations:
            hidden = self.temporal_conv(hidden.permute(0, 3, 2, 1)).permute(0, 3, 2, 1).relu()
        return hidden.mean(2)

    def encode_scans(self, scans: Scans) -> ScanEncoding:
        """Return the region embeddings, and the edge features of `edge_channels`."""
        channels = (
            [scale_to_unit_rms(flatten_pairs(scans.connectivity))] if self.edge_channels else []
        )
        if EdgeChannel.VARIABILITY in self.edge_channels:
            variability = compute_segment_std(scans.windows.flatten(1, 2), SEGMENT_LENGTH)
            channels.append(standardise_pairs(select_pairs(variability)))
        return ScanEncoding(self(scans), torch.stack(channels, 1) if channels else None)

    def compute_adjacency(self, scans: Scans) -> Tensor:
        """Return (A + R + S)ᵀ, [B, R, R], whose row i weighs the inputs of region i."""
        return self._sum_adjacencies(*self._project_inputs(scans)[1:])

    def _project_inputs(self, scans: Scans) -> tuple[Tensor, ...]:
        """Return W f, θ(f) and φ(f), each [B, R, window, channel]."""
        projected: Tensor
        if "T" in self.ablations:
            projected = self.projection(scans.connectivity)[:, :, None]
        else:
            # A window's correlations are ZᵀZ, so Zᵀ(ZW) projects them without forming them.
            z = normalise_length(scans.windows - scans.windows.mean(2, keepdim=True), dim=2)
            projected = (z.mT @ self.projection(z)).transpose(1, 2)
        return tuple(projected.split([REGION_WIDTH, EMBEDDING_WIDTH, EMBEDDING_WIDTH], -1))

    def _sum_adjacencies(self, theta: Tensor, phi: Tensor) -> Tensor:
        adjacency = self.fixed_adjacency.new_zeros(len(theta), *self.fixed_adjacency.shape)
        if "A" not in self.ablations:
            adjacency = adjacency + self.fixed_adjacency
        if "R" not in self.ablations:
            adjacency = adjacency + self.free_adjacency
        if "S" not in self.ablations:
            adjacency = adjacency + self._compute_similarity(theta.flatten(2), phi.flatten(2))
        return adjacency

    def _compute_similarity(self, theta: Tensor, phi: Tensor) -> Tensor:
        """Return Sᵀ, since equation 3 multiplies by S from the right."""
        return (theta @ phi.mT).softmax(-1).mT


class TagcnFormat2(Tagcn, name="tagcn_format_2"):
    """TAGCN as in model files of format 1 and 2, whose weights suit only this form.

    It applies S in place of Sᵀ, and reads variability through a dense layer.
    """

    def __init__(self, mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__(mean_connectivity, settings)
        self.edge_channels, self.explained_through_windows = (), "T" not in self.ablations
        self.variability_readout = None
        if settings.components and "T" not in self.ablations:
            self.variability_readout = nn.Linear(len(mean_connectivity), REGION_WIDTH, bias=False)

    def forward(self, scans: Scans) -> Tensor:
        embedding = super().forward(scans)
        if self.variability_readout:
            pairs = compute_variability(whiten_windows(scans.windows.detach()), SEGMENT_LENGTH)
            variability = unflatten_pairs(pairs, len(self.fixed_adjacency))
            embedding = embedding + self.variability_readout(variability) * VARIABILITY_GAIN
        return embedding

    def _compute_similarity(self, theta: Tensor, phi: Tensor) -> Tensor:
        return super()._compute_similarity(theta, phi).mT
