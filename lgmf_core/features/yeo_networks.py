"""Mean connectivity between and within the Yeo networks."""

import numpy as np

from lgmf_core.features.connectivity import get_edge_indices
from lgmf_core.regions.atlas import YEO_NETWORK_ALIASES
from lgmf_core.regions.naming import Regions
from lgmf_core.stats.histograms import FloatArray

WHOLE_BRAIN = "all regions"


class NetworkPairs:
    """Groups an atlas's edges by the networks of their two regions.

    Attributes:
        has_networks: Whether the networks are known. If not, all regions form `WHOLE_BRAIN`.
        pairs: The names of each pair of networks that has at least one edge.
    """

    def __init__(self, regions: Regions) -> None:
        names = list(YEO_NETWORK_ALIASES)
        networks = np.array(
            [names.index(region.network) if region.network else -1 for region in regions]
        )
        self.has_networks = bool((networks >= 0).sum() > 1)
        if not self.has_networks:
            names, networks = [WHOLE_BRAIN], np.zeros_like(networks)
        first, second = np.sort(networks[get_edge_indices(len(regions)).numpy()], 0)
        self._edge_mask = first >= 0
        codes = (first * len(names) + second)[self._edge_mask]
        pair_codes, self._pair_indices = np.unique(codes, return_inverse=True)
        self.pairs = [(names[code // len(names)], names[code % len(names)]) for code in pair_codes]

    def compute_means(self, edges: FloatArray) -> FloatArray:
        """Average [subject, edge] to [subject, pair], ignoring non-finite values."""
        means = np.full((len(edges), len(self.pairs)), np.nan)
        for subject_means, subject_edges in zip(means, edges, strict=True):
            values = subject_edges[self._edge_mask].astype(float)
            observed_mask = np.isfinite(values)
            counts = np.bincount(self._pair_indices, observed_mask)
            totals = np.bincount(self._pair_indices, np.where(observed_mask, values, 0))
            np.divide(totals, counts, out=subject_means, where=counts > 0)
        return means
