"""The default ROI GNN, whose learned adjacency comes from its temporal encoder's whole output."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from lgmf_core.models.components import compute_segment_std, flatten_pairs, whiten_windows
from lgmf_core.models.edge_readout import (
    EdgeChannel,
    build_pair_matrices,
    scale_to_unit_rms,
    select_pairs,
    standardise_pairs,
)
from lgmf_core.models.encoders.encoder import Encoder, ScanEncoding
from lgmf_core.models.encoders.roi_gnn import RoiGcn
from lgmf_core.models.inputs import Scans, Windowing
from lgmf_core.study import Model

KERNEL_SIZE = 5
INITIAL_LAGS = (1, 3)  # One for each head, in samples.
SEGMENT_LENGTH = 10


class TemporalRoiGnn(Encoder, name="temporal_gnn"):
    """A GCN over an adjacency that holds direction, frequency and change as well as strength.

    In each head of the temporal encoder, a query filter q and a key filter k are convolved with
    every node's series x. Their covariance over the whole scan is an asymmetric matrix:

        Aᵢⱼ = cov(q * xᵢ, k * xⱼ) = Σ_ab q_a k_b Cᵢⱼ(b − a)

    The lagged covariances C(τ) have no parameters, so each scan's are computed once. A's
    antisymmetric part tells which node leads, and its symmetric part at which frequencies the two
    are coupled. With the channels of `edge_channels` they form the edge features φ, which the edge
    readout reads directly. The GCN's adjacency is softmax(Σ_c a_c φ_c).
    """

    windowing: ClassVar[Windowing] = Windowing(10, 20, 40.0)
    learns_adjacency = True
    explained_through_windows = False  # The edge features are explained directly.
    edge_channels = (
        EdgeChannel.STRENGTH,
        *[EdgeChannel.DIRECTION] * len(INITIAL_LAGS),
        *[EdgeChannel.FREQUENCY] * len(INITIAL_LAGS),
        *[EdgeChannel.AMPLITUDE] * 3,
        EdgeChannel.VARIABILITY,
        *[EdgeChannel.MAGNITUDE] * 2,
    )
    antisymmetric_channels = (1, 2, 5)
    lag_selectors: Tensor
    channel_parities: Tensor

    def __init__(self, mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__(mean_connectivity, settings)
        impulses, channel_count = torch.eye(KERNEL_SIZE), len(self.edge_channels)
        self.query_filters = nn.Parameter(impulses[[0] * len(INITIAL_LAGS)])
        self.key_filters = nn.Parameter(impulses[list(INITIAL_LAGS)])
        self.channel_weights = nn.Parameter(torch.full((channel_count,), channel_count**-0.5))
        self.gcn = RoiGcn(len(mean_connectivity))
        # C(−τ) = C(τ)ᵀ, so the tap pair (a, b) weighs the two parts of C(|b − a|) by 1 and ±1.
        lags = torch.arange(KERNEL_SIZE) - torch.arange(KERNEL_SIZE)[:, None]
        selector = impulses[lags.abs()]
        self.register_buffer(
            "lag_selectors", torch.stack([selector, lags.sign()[..., None] * selector])
        )
        is_odd = torch.isin(torch.arange(channel_count), torch.tensor(self.antisymmetric_channels))
        self.register_buffer("channel_parities", torch.stack([~is_odd, is_odd]).float())

    @classmethod
    def preprocess_windows(cls, windows: Tensor) -> Tensor:
        """Map [B, window, point, R] to the parameter-free statistics, [B, 1, statistic, pair].

        They are the symmetric and the antisymmetric parts of C(0) to C(4), then the standardised
        amplitude and variability channels. Whitening first removes the static connectivity.
        """
        series = whiten_windows(windows) * (windows.shape[1] * windows.shape[2]) ** 0.5
        windows, point_count = series.view_as(windows), windows.shape[2]
        lagged = [
            windows[:, :, : point_count - lag].flatten(1, 2).mT
            @ windows[:, :, lag:].flatten(1, 2)
            / (windows.shape[1] * (point_count - lag))
            for lag in range(KERNEL_SIZE)
        ]
        covariances = torch.stack(lagged, 1)
        amplitudes = series.abs() - series.abs().mean(1, keepdim=True)
        mixed = amplitudes.mT @ series
        symmetric = [mixed + mixed.mT, amplitudes.mT @ amplitudes]
        symmetric.append(compute_segment_std(series, SEGMENT_LENGTH))
        statistics = [
            select_pairs(covariances + covariances.mT),
            select_pairs(covariances - covariances.mT),
            scale_to_unit_rms(select_pairs(mixed - mixed.mT))[:, None],
            standardise_pairs(select_pairs(torch.stack(symmetric, 1))),
        ]
        return torch.cat(statistics, 1)[:, None]

    def forward(self, scans: Scans) -> Tensor:
        """Return region embeddings, [B, R, REGION_WIDTH]."""
        return self.encode_scans(scans).regions

    def encode_scans(self, scans: Scans) -> ScanEncoding:
        """Return the region embeddings, and the edge features of `edge_channels`."""
        edge_features = self._compute_edge_features(scans)
        regions = self.gcn(scans.connectivity, self._build_adjacency(edge_features))
        return ScanEncoding(regions, edge_features)

    def compute_adjacency(self, scans: Scans) -> Tensor:
        """Return softmax(Σ_c a_c φ_c), [B, R, R]. It is asymmetric."""
        return self._build_adjacency(self._compute_edge_features(scans))

    def _compute_edge_features(self, scans: Scans) -> Tensor:
        even, odd, fixed = scans.windows[:, 0].tensor_split([KERNEL_SIZE, 2 * KERNEL_SIZE], 1)
        even_weights, odd_weights = torch.einsum(
            "ha,hb,pabl->phl", self.query_filters, self.key_filters, self.lag_selectors
        )
        strength = scale_to_unit_rms(flatten_pairs(scans.connectivity))[:, None]
        direction = scale_to_unit_rms(odd_weights.expand(len(odd), -1, -1).bmm(odd))
        frequency = standardise_pairs(even_weights.expand(len(even), -1, -1).bmm(even))
        # Magnitudes show a coupling whose sign differs between patients.
        magnitudes = torch.cat([strength, direction[:, :1]], 1).abs()
        magnitudes = nn.functional.layer_norm(magnitudes, magnitudes.shape[-1:])
        return torch.cat([strength, direction, frequency, fixed, magnitudes], 1)

    def _build_adjacency(self, edge_features: Tensor) -> Tensor:
        weights = (self.channel_parities * self.channel_weights).expand(len(edge_features), -1, -1)
        return build_pair_matrices(*weights.bmm(edge_features).unbind(1)).softmax(-1)
