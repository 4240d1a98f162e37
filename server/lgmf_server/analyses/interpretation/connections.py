"""Rank the connections and regions of all atlases together."""

from collections.abc import Mapping

import numpy as np

from lgmf_core.features.connectivity import get_edge_indices
from lgmf_core.features.splits import IntArray
from lgmf_core.features.subjects import Mask
from lgmf_core.regions.naming import Regions
from lgmf_core.stats.histograms import FloatArray
from lgmf_server.analyses.interpretation.findings import RankedConnection, RankedFeatureGroup
from lgmf_server.analyses.interpretation.stability import StabilityResult

CONNECTIONS_PER_DIRECTION = 5
TOP_REGION_COUNT = 10


class EdgeRanker:
    """Ranks the edges of all atlases, concatenated. Each array argument has one value per edge."""

    def __init__(self, atlas_regions: Mapping[str, Regions]) -> None:
        self._atlas_columns = [
            (atlas, column)
            for atlas, regions in atlas_regions.items()
            for column in range(len(regions))
        ]
        self._region_names = [
            region.name for regions in atlas_regions.values() for region in regions
        ]
        atlas_edges = [get_edge_indices(len(regions)).numpy() for regions in atlas_regions.values()]
        offsets = np.cumsum([0, *map(len, atlas_regions.values())])
        self._endpoints = np.hstack(
            [edges + offset for edges, offset in zip(atlas_edges, offsets, strict=False)]
        )
        self._atlases = list(atlas_regions)
        self._split_indices = np.cumsum([edges.shape[1] for edges in atlas_edges])[:-1]

    def split_by_atlas(self, values: FloatArray) -> dict[str, FloatArray]:
        return dict(zip(self._atlases, np.split(values, self._split_indices), strict=True))

    def build_connection(
        self,
        edge_index: int,
        importance: float,
        direction: float,
        difference: float | None = None,
        stability: StabilityResult | None = None,
        stability_index: int | None = None,
    ) -> RankedConnection:
        """Describe one edge.

        Args:
            edge_index: Its index among the edges of all atlases.
            importance: The value by which it was ranked.
            direction: Positive if the connection is stronger in patients.
            difference: The patients' mean minus the controls', if it was measured.
            stability: The result of the stability test, if there was one.
            stability_index: Its index in `stability`, if that covers only some edges.
        """
        first, second = self._endpoints[:, edge_index]
        atlas, first_column = self._atlas_columns[first]
        _, second_column = self._atlas_columns[second]
        index = edge_index if stability_index is None else stability_index
        return RankedConnection(
            atlas=atlas,
            columns=(first_column, second_column),
            regions=(self._region_names[first], self._region_names[second]),
            stronger_in_patients=bool(direction > 0),
            importance=float(importance),
            difference=None if difference is None else float(difference),
            agreeing_set_count=int(stability.agreeing_set_counts[index]) if stability else None,
            is_stable=bool(stability.stable_mask[index]) if stability else None,
        )

    def rank_connections(
        self, importances: FloatArray, differences: FloatArray, stability: StabilityResult | None
    ) -> list[RankedConnection]:
        """Return the most important connections for each sign of `differences`."""
        return [
            self.build_connection(
                index, importances[index], differences[index], differences[index], stability
            )
            for index in select_top_edges(importances, differences)
        ]

    def rank_regions(
        self, importances: FloatArray, stable_mask: Mask | None
    ) -> list[RankedFeatureGroup]:
        """Return the regions of highest degree, which is the sum of their edges' `importances`."""
        degrees = self._sum_by_region(importances)
        edge_counts = self._sum_by_region(np.ones(len(importances)))
        stable_counts = (
            None if stable_mask is None else self._sum_by_region(stable_mask.astype(float))
        )
        return [
            RankedFeatureGroup(
                self._region_names[index],
                float(degrees[index]),
                int(edge_counts[index]),
                None if stable_counts is None else int(stable_counts[index]),
            )
            for index in select_top_indices(degrees, TOP_REGION_COUNT)
        ]

    def _sum_by_region(self, values: FloatArray) -> FloatArray:
        return np.bincount(self._endpoints.ravel(), np.tile(values, 2)).astype(float)


def select_top_edges(importances: FloatArray, directions: FloatArray) -> IntArray:
    """Return the indices of the top edges with a positive direction, then with a negative one."""
    return np.concatenate(
        [
            select_top_indices(importances * (sign * directions > 0), CONNECTIONS_PER_DIRECTION)
            for sign in (1, -1)
        ]
    )


def select_top_indices(values: FloatArray, index_count: int) -> IntArray:
    """Return the indices of at most `index_count` positive values, in descending order of value."""
    order = np.argsort(-values, kind="stable")[:index_count]
    return order[values[order] > 0]
