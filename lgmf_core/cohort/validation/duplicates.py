"""Detect scans of the same recording, even if rescaled, trimmed or denoised differently.

Candidate pairs are nearest neighbours in connectivity, which is cheap to compare and invariant to
time shifts. Each pair is then confirmed by cross-correlation at every lag: two participants can
have similar connectivity, but their resting-state signals are uncorrelated.
"""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems
from lgmf_core.cohort.runs import Run
from lgmf_core.cohort.site_data import ScanArray

SAMPLED_REGION_COUNT = 32
DUPLICATE_CORRELATION = 0.7
DUPLICATE_MATRIX_TOLERANCE = 0.01  # The maximum difference between two roundings of one matrix.
BLOCK_SIZE = 1024  # Rows of the similarity matrix that are computed at once.


def report_duplicates(
    runs_by_atlas: Iterable[list[Run]], is_diagnosed: Mapping[str, bool], problems: Problems
) -> None:
    """Report duplicate runs, once per pair of participants.

    A duplicate between two diagnosed participants would leak across splits, so it is an error.
    Any other is a warning.
    """
    pairs: dict[tuple[str, str], tuple[Run, Run, float]] = {}
    for runs in runs_by_atlas:
        find_pairs = (
            _find_duplicate_matrices if any(run.is_matrix for run in runs) else find_duplicates
        )
        for (first_index, second_index), score in find_pairs([run.series for run in runs]).items():
            first, second = runs[first_index], runs[second_index]
            pairs.setdefault((first.participant, second.participant), (first, second, score))
    for first, second, score in pairs.values():
        kind = "duplicate" if score > 0.9999 else f"near-duplicate (r = {score:.2f})"
        cause = f"a {kind} of {first.path.name}"
        if first.participant == second.participant:
            problems.add_warning(
                second.path, f"{cause}, so it counts twice", "Remove one of the runs"
            )
            continue
        fix = f"Correct the file, or write {SETTING_PLACEHOLDER}"
        if is_diagnosed[first.participant] and is_diagnosed[second.participant]:
            cause += ", which would leak across splits"
            problems.add_error(second.path, cause, fix, exclude=[second.participant])
        else:
            problems.add_warning(second.path, cause, fix, exclude=[second.participant])


def find_duplicates(scans: Sequence[ScanArray]) -> dict[tuple[int, int], float]:
    """Find duplicates among [time, region] scans.

    Returns:
        The peak cross-correlation of each pair of indices for which it exceeds
        `DUPLICATE_CORRELATION`.
    """
    if len(scans) < 2:
        return {}
    signals = [_compute_differences(scan[:, _sample_regions(scan)]) for scan in scans]
    pairs = _find_nearest_neighbours([signal.T @ signal for signal in signals])
    scores = {pair: _compute_peak_correlation(signals[pair[0]], signals[pair[1]]) for pair in pairs}
    return {pair: score for pair, score in scores.items() if score > DUPLICATE_CORRELATION}


def _find_duplicate_matrices(scans: Sequence[ScanArray]) -> dict[tuple[int, int], float]:
    if len(scans) < 2:
        return {}
    pairs = _find_nearest_neighbours(
        [scan[np.ix_(_sample_regions(scan), _sample_regions(scan))] for scan in scans]
    )
    return {
        (first, second): 1.0
        for first, second in pairs
        if np.abs(scans[first] - scans[second]).max() <= DUPLICATE_MATRIX_TOLERANCE
    }


def _sample_regions(scan: ScanArray) -> list[int]:
    width = scan.shape[1]
    return list(np.linspace(0, width - 1, min(width, SAMPLED_REGION_COUNT)).round().astype(int))


def _compute_differences(scan: ScanArray) -> ScanArray:
    """Return clipped, unit-norm first differences, which suppress shared drifts and spikes."""
    differences = np.diff(scan, axis=0).astype(np.float64)
    differences -= differences.mean(axis=0)
    bound = 3 * np.abs(differences).mean(axis=0)
    differences = differences.clip(-bound, bound)
    norms = np.linalg.norm(differences, axis=0)
    return np.asarray(differences / np.where(norms > 0, norms, 1), dtype=np.float32)


def _find_nearest_neighbours(matrices: Sequence[ScanArray]) -> list[tuple[int, int]]:
    """Pair each matrix with the one of highest cosine similarity, after centring the edges."""
    edge_indices = np.triu_indices(len(matrices[0]), 1)
    edges = np.array([matrix[edge_indices] for matrix in matrices])
    edges -= edges.mean(axis=0)
    edges /= np.linalg.norm(edges, axis=1, keepdims=True) + 1e-12
    neighbours = []
    for start in range(0, len(edges), BLOCK_SIZE):
        similarity = edges[start : start + BLOCK_SIZE] @ edges.T
        np.fill_diagonal(similarity[:, start:], -np.inf)
        neighbours += similarity.argmax(axis=1).tolist()
    return sorted({(min(pair), max(pair)) for pair in enumerate(neighbours)})


def _compute_peak_correlation(first: ScanArray, second: ScanArray) -> float:
    """Maximise the mean cross-correlation over lags. A scan and an excerpt of it score about 1."""
    fft_size = 1 << (len(first) + len(second)).bit_length()
    spectra = np.fft.rfft(first, fft_size, axis=0) * np.fft.rfft(second, fft_size, axis=0).conj()
    cross_correlation = np.fft.irfft(spectra.sum(axis=1), fft_size)
    region_count = max(1, int((first.any(axis=0) & second.any(axis=0)).sum()))
    shorter, longer = sorted((len(first), len(second)))
    return min(1.0, float(cross_correlation.max() / region_count * np.sqrt(longer / shorter)))
