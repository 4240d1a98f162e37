"""Left-right asymmetry, whose sign reverses if a scan's or a table's hemispheres are swapped.

Mean connectivity is nearly symmetric, so a swap barely changes a scan's similarity to others.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.special import stdtrit
from torch import Tensor

from lgmf_core.features.combat import MIN_BATCH_SCANS
from lgmf_core.features.connectivity import get_edge_indices
from lgmf_core.features.layout import Layout
from lgmf_core.features.region_order import CRITICAL_Z
from lgmf_core.features.splits import IntArray
from lgmf_core.features.subjects import Mask
from lgmf_core.regions.naming import Regions, resolve_regions
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Array, Record

SIDE_PATTERN = re.compile(r"(?<![a-z])(?:l|r|lh|rh|left|right)(?![a-z])")
OPPOSITE_SIDES = {"l": "r", "r": "l", "lh": "rh", "rh": "lh", "left": "right", "right": "left"}
MIN_PAIR_COUNT = 10
MAX_SAMPLED_FEATURES = 2**15  # More features of a block add cost to a check, but no power.
FALSE_POSITIVE_RATE = 1e-3
# Unswapped subjects score 1 on average, and swapped ones −1.
MAX_SWAPPED_SCORE = -0.2
MAX_SWAPPED_SIMILARITY = -0.3  # The cosine between two groups' mean asymmetries.


class AsymmetryReference(Record):
    """The asymmetry of one source in a site's past cases.

    Attributes:
        mean: The mean of the cases' unit-norm asymmetries, of shape [pair].
        threshold: The inner product with `mean` below which a subject's sides count as swapped.
    """

    mean: Array
    threshold: float

    @classmethod
    def from_asymmetries(cls, asymmetries: FloatArray) -> Self | None:
        """Fit to [case, pair] rows. Return None if they are too few, or share no asymmetry."""
        rows = asymmetries[asymmetries.any(1)]
        if (case_count := len(rows)) < MIN_BATCH_SCANS:
            return None
        mean = rows.mean(0)
        scores = (case_count * rows @ mean - 1) / (case_count - 1)  # Leave-one-out.
        expected, std = float(scores.mean()), float(scores.std(ddof=1))
        margin = -stdtrit(case_count - 1, FALSE_POSITIVE_RATE) * std * math.sqrt(1 + 1 / case_count)
        if margin >= 2 * expected:  # Even a typical swapped subject would pass.
            return None
        return cls(mean=mean, threshold=min(MAX_SWAPPED_SCORE * expected, expected - margin))

    def detect_swapped_hemispheres(self, asymmetries: FloatArray) -> Mask:
        return np.asarray(asymmetries @ self.mean < self.threshold)


def iter_asymmetries(
    blocks: Mapping[str, Tensor], layout: Layout, label_tables: Mapping[str, Regions]
) -> Iterator[tuple[str, FloatArray]]:
    """Yield each atlas, and "anatomy", with its left − right differences, if its sides are known.

    The differences have shape [subject, pair], and unit norm or, if all are missing, zero norm.
    """
    for atlas, regions in resolve_regions(layout.atlases, label_tables).items():
        if pairs := _list_pairs(mirror_edges(mirror_regions(regions))):
            edges = blocks[f"{atlas}/edges"].numpy()
            yield atlas, normalise_vectors(edges[:, pairs[0]] - edges[:, pairs[1]])
    if pairs := _list_pairs(_mirror_names(layout.anatomy)):
        anatomy = blocks["anatomy"].numpy()
        # Features have different units, so only the signs are comparable.
        signs = np.nan_to_num(np.sign(anatomy[:, pairs[0]] - anatomy[:, pairs[1]]))
        yield "anatomy", normalise_vectors(signs)


def is_reversed(asymmetry: FloatArray, reference: FloatArray) -> bool:
    """Return whether two mean asymmetries of shape [pair] have a significantly negative cosine."""
    norm_product = np.linalg.norm(asymmetry) * np.linalg.norm(reference)
    limit = min(MAX_SWAPPED_SIMILARITY, -CRITICAL_Z / math.sqrt(len(reference)))
    return bool(norm_product > 1e-5 and asymmetry @ reference < limit * norm_product)


def mirror_regions(regions: Regions) -> IntArray:
    """Return the index of each region's contralateral one, by position or else by name."""
    if not all(region.position for region in regions):
        return _mirror_names([region.name for region in regions])
    positions = np.array([region.position for region in regions])
    distances = cdist(positions, positions * (-1, 1, 1), "sqeuclidean")
    return np.asarray(linear_sum_assignment(distances)[1])


def mirror_edges(mirrored_regions: IntArray) -> IntArray:
    """Return the index of each edge's contralateral one."""
    region_count = len(mirrored_regions)
    rows, columns = get_edge_indices(region_count).numpy()
    lookup = np.zeros((region_count, region_count), dtype=int)
    lookup[rows, columns] = lookup[columns, rows] = np.arange(len(rows))
    return np.asarray(lookup[mirrored_regions[rows], mirrored_regions[columns]])


def sample_features(feature_count: int) -> slice:
    """Select at most `MAX_SAMPLED_FEATURES` evenly spaced features."""
    return slice(None, None, max(math.ceil(feature_count / MAX_SAMPLED_FEATURES), 1))


def normalise_vectors(rows: FloatArray) -> FloatArray:
    """Scale each row to unit norm. A row of zeros, or of rounding errors, becomes zero."""
    norms = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.asarray(rows / np.where(norms > 1e-4, norms, np.inf))


def _mirror_names(names: Sequence[str]) -> IntArray:
    """A name without a side, or without a counterpart, maps to itself."""
    keys = [name.casefold() for name in names]
    indices = {key: index for index, key in enumerate(keys)}
    if len(indices) < len(keys):
        return np.arange(len(keys))
    opposites = (SIDE_PATTERN.sub(lambda side: OPPOSITE_SIDES[side[0]], key) for key in keys)
    return np.array([indices.get(key, index) for index, key in enumerate(opposites)], dtype=int)


def _list_pairs(mirrored: IntArray) -> tuple[IntArray, IntArray] | None:
    first = np.flatnonzero(np.arange(len(mirrored)) < mirrored)
    first = first[sample_features(len(first))]
    return (first, mirrored[first]) if len(first) >= MIN_PAIR_COUNT else None
