"""One atlas's functional node features and local classifier: equation 4."""

import torch
from torch import Tensor, nn

from lgmf_core.models.edge_readout import SparseEdgeReadout
from lgmf_core.models.encoders.encoder import REGION_WIDTH, Encoder
from lgmf_core.models.inputs import Dropout, Scans
from lgmf_core.study import Model

EDGE_LOGIT_RANGE = 5.0


class ScanBranch(nn.Module):
    """Maps a scan to d node features, from its encoder's embedding, its connectivity or both.

        h = (R · REGION_WIDTH)^-¼ · Linear(LayerNorm(flatten(encoder(scan))))
        local logit = Linear(tanh(h))

    `settings.features` selects the node features: tanh(h) for "embedding", tanh(e) for
    "correlation", where e is the `ConnectivityReadout`, and tanh(e + gain ⊙ h) for "concatenation".

    If the encoder has edge features, their readout's logit is added to the local logit, and becomes
    the first node feature as tanh(logit / EDGE_LOGIT_RANGE).

    Args:
        encoder: The class that embeds the scan.
        mean_connectivity: The global mean, [R, R].
        settings: The study's `model` section.
    """

    def __init__(self, encoder: type[Encoder], mean_connectivity: Tensor, settings: Model) -> None:
        super().__init__()
        region_count, width = len(mean_connectivity), settings.width
        self.mode = settings.features if settings.name == "lgmf" else "embedding"
        self.encoder = encoder(mean_connectivity, settings)
        self.readout = nn.Linear(region_count * REGION_WIDTH, width)
        self.classifier = nn.Linear(width, 1)
        if self.mode != "embedding":
            self.connectivity_readout = ConnectivityReadout(region_count, width)
        if self.mode == "concatenation":
            # An untrained embedding is noise that would dominate the edges, so its gain is small.
            self.embedding_gain = nn.Parameter(torch.full((width,), 0.03))
        self.edge_readout = None
        if self.encoder.edge_channels and self.mode != "correlation":
            self.edge_readout = SparseEdgeReadout(region_count, self.encoder.edge_channels)
            for parameter in self.classifier.parameters():  # Random logits would hide its own.
                nn.init.zeros_(parameter)

    def forward(
        self, scans: Scans, demographics: Tensor, dropout: Dropout
    ) -> tuple[Tensor, Tensor]:
        """Return node features [B, d] and local logits [B]. `demographics` is [B, 6]."""
        regions, edge_features = self.encoder.encode_scans(scans)
        graph_embedding = regions.flatten(1)
        normalised = nn.functional.layer_norm(graph_embedding, graph_embedding.shape[1:])
        # Adam's step is the same for every weight, so a wide layer's output is scaled down.
        hidden = self.readout(dropout(normalised)) * normalised.shape[1] ** -0.25
        local_logits = self.classifier(hidden.tanh())[:, 0]
        if self.mode != "embedding":
            edges = self.connectivity_readout(scans.connectivity, dropout)
            hidden = edges + self.embedding_gain * hidden if self.mode == "concatenation" else edges
        if self.edge_readout:
            edge_logits = self.edge_readout(edge_features, demographics)
            hidden = torch.cat([edge_logits[:, None] / EDGE_LOGIT_RANGE, hidden[:, 1:]], 1)
            local_logits = local_logits + edge_logits
        return hidden.tanh(), local_logits


class ConnectivityReadout(nn.Module):
    """A factorised linear map of connectivity C: e = Linear(R^-¼ · Σⱼ (W ⊙ C)ᵢⱼ).

    A dense map would have d times as many weights, each of which a site must mask and send.
    """

    def __init__(self, region_count: int, width: int) -> None:
        super().__init__()
        self.edge_weight = nn.Parameter(torch.zeros(region_count, region_count))
        self.projection = nn.Linear(region_count, width)

    def forward(self, connectivity: Tensor, dropout: Dropout) -> Tensor:
        """Map connectivity [B, R, R] to features [B, d]."""
        node_strength = (connectivity * self.edge_weight).sum(-1)
        features: Tensor = self.projection(dropout(node_strength) * len(self.edge_weight) ** -0.25)
        return features
