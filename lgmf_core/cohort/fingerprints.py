"""Fingerprints that identify a recording under any identifier, in any file format, even if trimmed.

A fingerprint is a set of 32-bit hashes, from which no scan can be restored. Copies of a recording
share many of them, and different recordings share none. The hashes are stored and compared between
sites, so the constants and the hash function are part of the format.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lgmf_core.cohort.site_data import ScanArray, SiteData

type HashArray = NDArray[np.uint32]

HASH_COUNT = 64  # Of each kind, per scan.
MIN_SHARED_HASHES = 4
# A series hash encodes whether the signal rises in each of WINDOW_BITS cells of a time window.
WINDOW_BITS, WINDOW_LENGTH, DIFFERENCE_LAG = 48, 16, 2
# A connectivity hash encodes EDGES_PER_HASH correlations, each rounded on a randomly shifted grid.
EDGES_PER_HASH, GRID_STEP = 24, 0.1
MIN_REGION_COUNT, MAX_REGION_COUNT = 8, 32  # Fewer regions have too few distinct matrices.


class Fingerprint(NamedTuple):
    """The hashes of one scan. `series` is empty for a matrix, or a scan shorter than one window."""

    series: HashArray
    connectivity: HashArray


def compute_fingerprints(site: SiteData, atlas: str) -> dict[str, Fingerprint]:
    """Return the fingerprint of each subject's scan of `atlas`, by participant ID."""
    is_matrix = atlas in site.connectivity_only
    return {
        participant_id: Fingerprint(
            np.empty(0, np.uint32) if is_matrix else _hash_series(scan),
            _hash_connectivity(scan, is_matrix=is_matrix),
        )
        for participant_id, scan in zip(site.participants.index, site.series[atlas], strict=True)
    }


class FingerprintIndex[Key]:
    """An inverted index of fingerprints, in which a lookup takes constant time."""

    def __init__(self, fingerprints: Mapping[Key, Fingerprint]) -> None:
        self._fingerprints = fingerprints
        self._keys_by_hash: defaultdict[int, list[Key]] = defaultdict(list)
        for key, fingerprint in fingerprints.items():
            for value in np.concatenate(fingerprint).tolist():
                self._keys_by_hash[value].append(key)

    def find_matches(self, fingerprint: Fingerprint) -> list[Key]:
        """Return the keys of the indexed scans that are the same recording as `fingerprint`."""
        values = np.concatenate(fingerprint).tolist()
        counts = Counter(key for value in values for key in self._keys_by_hash.get(value, ()))
        return [
            key
            for key, count in counts.items()
            if count >= MIN_SHARED_HASHES and _is_match(fingerprint, self._fingerprints[key])
        ]


def _is_match(first: Fingerprint, second: Fingerprint) -> bool:
    """Series take precedence: subjects can have similar connectivity, but not similar signals."""
    if len(first.series) and len(second.series):
        return len(np.intersect1d(first.series, second.series)) >= MIN_SHARED_HASHES
    return len(np.intersect1d(first.connectivity, second.connectivity)) >= MIN_SHARED_HASHES


def _hash_series(scan: ScanArray) -> HashArray:
    """Hash the window at every time point and keep the smallest hashes, in order (MinHash).

    The signs of differences are invariant to each region's offset and scale, and the selection is
    invariant to a time shift.
    """
    is_rising = scan[DIFFERENCE_LAG:] > scan[:-DIFFERENCE_LAG]
    regions = np.arange(WINDOW_BITS) * scan.shape[1] // WINDOW_BITS
    starts = np.arange(len(is_rising) - WINDOW_LENGTH + 1)
    bits = is_rising[starts[:, None] + np.arange(WINDOW_BITS) % WINDOW_LENGTH, regions]
    # Zero-filled or interpolated volumes give nearly constant bits, which any scan can have.
    is_balanced = np.abs(bits.sum(1) - WINDOW_BITS / 2) <= WINDOW_BITS / 6
    return np.unique(_hash_rows(bits[is_balanced], "series"))[:HASH_COUNT]


def _hash_connectivity(scan: ScanArray, *, is_matrix: bool) -> HashArray:
    """Hash groups of rounded Pearson correlations, which a series shares with its matrix."""
    region_count = min(scan.shape[1], MAX_REGION_COUNT)
    if region_count < MIN_REGION_COUNT:
        return np.empty(0, np.uint32)
    regions = np.arange(region_count) * scan.shape[1] // region_count
    if is_matrix:
        matrix = scan[np.ix_(regions, regions)]
    else:
        centred = scan[:, regions] - scan[:, regions].mean(0, dtype=np.float64)
        normalised = centred / np.linalg.norm(centred, axis=0).clip(min=1e-30)
        matrix = normalised.T @ normalised
    edges, shape = matrix[np.triu_indices(region_count, 1)], (HASH_COUNT, EDGES_PER_HASH)
    groups = edges[_generate_constants("edges", shape) % np.uint64(len(edges))]
    cells = np.floor(groups / GRID_STEP + _generate_constants("shifts", shape) / 2.0**64)
    # The group's index is hashed too. A group of mostly missing regions identifies nobody.
    rows = np.column_stack([cells.astype(np.int64), np.arange(HASH_COUNT)])
    return _hash_rows(rows[(groups != 0).mean(1) > 2 / 3], "connectivity")


def _hash_rows(rows: NDArray[np.int64 | np.bool_], purpose: str) -> HashArray:
    """Apply a multiply-shift hash to each row of integers."""
    coefficients = _generate_constants(purpose, (rows.shape[1],))
    return np.asarray((rows.astype(np.uint64) @ coefficients) >> np.uint64(32), np.uint32)


@cache
def _generate_constants(purpose: str, shape: tuple[int, ...]) -> NDArray[np.uint64]:
    """Return pseudorandom words that, unlike NumPy's generators, are the same in every release."""
    content = hashlib.shake_128(f"lgmf/fingerprint/{purpose}".encode())
    return np.frombuffer(content.digest(8 * int(np.prod(shape))), "<u8").reshape(shape)
