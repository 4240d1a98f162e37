"""Detect whether connectivity matrices contain correlations or Fisher's z, and convert them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lgmf_core.cohort.formats.conventions import infer_convention
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, UnusableFileError
from lgmf_core.cohort.runs import EXCLUDE_HINT, Run
from lgmf_core.cohort.site_data import ScanArray
from lgmf_core.cohort.site_file import ConnectivityScale

ROUNDING_TOLERANCE = 1e-3
MAX_FISHER_Z = 5  # A correlation of 0.9999.


def convert_to_correlations(
    atlas: str, runs: list[Run], declared_scale: ConnectivityScale | None, problems: Problems
) -> list[Run]:
    """Convert one atlas's matrices to correlations, and report and drop those that cannot be.

    Without `declared_scale`, each matrix's scale is inferred from its diagonal and range. An
    ambiguous matrix takes the scale of the atlas's other matrices, if they decide it.
    """
    inferred: list[tuple[Run, ConnectivityScale | None]] = []
    for run in runs:
        with problems.collect_errors():
            inferred.append((run, _infer_scale(run, declared_scale)))
    subject_scales = {(run.participant, scale) for run, scale in inferred if scale}
    votes = Counter(scale for _, scale in subject_scales)
    subject_count = len({run.participant for run in runs})
    default_scale = infer_convention(votes, "fisher_z", subject_count) if votes else declared_scale
    converted = []
    for run, run_scale in inferred:
        if scale := run_scale or default_scale:
            converted.append(replace(run, series=_convert_matrix(run.series, scale)))
        else:
            problems.add_error(
                run.path,
                "could be correlations or Fisher's z, with an empty diagonal and no value over 1",
                f"Write {SETTING_PLACEHOLDER}, where SCALE is correlation or fisher_z",
                atlases={atlas: {"values": "SCALE"}},
            )
    return converted


def average_correlations(matrices: Sequence[ScanArray]) -> ScanArray:
    """Compute tanh(mean(artanh(r))) of each connection, over the runs that have both its regions.

    Args:
        matrices: One [region, region] correlation matrix per run. The diagonal is 1 for a region
            that is present and 0 for one that is missing.
    """
    presence = np.array([matrix.diagonal() for matrix in matrices])
    z_sum = np.arctanh(np.clip(matrices, -1 + 1e-6, 1 - 1e-6)).sum(axis=0)
    return _convert_matrix(z_sum / np.maximum(presence.T @ presence, 1), "fisher_z")


def _infer_scale(run: Run, declared_scale: ConnectivityScale | None) -> ConnectivityScale | None:
    """Validate the matrix and return its scale, or None if that is declared or ambiguous."""
    values = np.nan_to_num(run.series)
    diagonal = values.diagonal()[values.diagonal() != 0]
    max_off_diagonal = np.abs(values[~np.eye(len(values), dtype=bool)]).max()
    if not max_off_diagonal:
        fix = f"Save it again, {EXCLUDE_HINT}"
        raise UnusableFileError(run.path, "contains no connections", fix)
    # Shrinkage estimators and a divisor of n make the diagonal slightly less than 1.
    has_unit_diagonal = diagonal.size and (np.abs(diagonal - 1) < 0.02).all()
    # artanh(1) is infinite, or a constant if the pipeline clipped the correlation first.
    has_z_diagonal = (
        diagonal.size and diagonal.min() > 2 and np.ptp(diagonal.clip(max=8)) < ROUNDING_TOLERANCE
    )
    if max_off_diagonal > MAX_FISHER_Z or (
        diagonal.size and not has_unit_diagonal and not has_z_diagonal
    ):
        cause = "its diagonal and range match neither correlations nor Fisher's z"
        raise UnusableFileError(run.path, cause, "Save Pearson's correlations between regions")
    exceeds_one = max_off_diagonal > 1 + ROUNDING_TOLERANCE
    if exceeds_one and declared_scale == "correlation":
        cause = f"contains the magnitude {max_off_diagonal:.3g}, but a correlation is at most 1"
        raise UnusableFileError(run.path, cause, "Correct `values` in site.yaml")
    if declared_scale:
        return None
    if has_z_diagonal or exceeds_one:
        return "fisher_z"
    return "correlation" if has_unit_diagonal else None


def _convert_matrix(values: ScanArray, scale: ConnectivityScale) -> ScanArray:
    """Return correlations with a diagonal of 1, or 0 for a region without connections."""
    matrix = np.nan_to_num(np.tanh(values) if scale == "fisher_z" else values).clip(-1, 1)
    np.fill_diagonal(matrix, 0)
    np.fill_diagonal(matrix, matrix.any(axis=0))
    return matrix.astype(np.float32, order="C")
