"""Convert a file's matrix to one run: the atlas's columns, centred, without censored volumes."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lgmf_core.cohort.formats.matrices import Matrix, MatrixValues
from lgmf_core.cohort.problems import Problems, UnusableFileError, format_count
from lgmf_core.cohort.site_data import ScanArray
from lgmf_core.cohort.site_file import AtlasFormat

MIN_TIME_POINTS = 10
MIN_FILL_ROW_COUNT = 3  # A row that recurs this often is a placeholder for censored volumes.
EXCLUDE_HINT = "or list the participant under `exclude` in site.yaml"


@dataclass(frozen=True)
class Run:
    """One acquisition of one participant, for one atlas.

    Attributes:
        series: Shape [time, region], or [region, region] if `is_matrix`.
        regions: The regions' names, or empty if the file has none.
    """

    participant: str
    path: Path
    series: ScanArray
    regions: tuple[str, ...]
    is_matrix: bool = False


def build_run(
    participant: str, path: Path, matrix: Matrix, atlas_format: AtlasFormat, problems: Problems
) -> Run:
    """Build a run from the matrix that was read from `path`.

    Time series are centred, and a constant or incomplete region becomes zeros. A connectivity
    matrix keeps its values, because its scale is inferred later from all the atlas's matrices.

    Raises:
        UnusableFileError: If the matrix lacks the atlas's columns, is too short, has no varying
            region, or has values outside the float32 range.
    """
    if (symmetric := _complete_symmetric_matrix(matrix)) is not None:
        regions = atlas_format.column_slice or slice(None)
        return Run(
            participant, path, symmetric[regions, regions], matrix.names[regions], is_matrix=True
        )
    if not (atlas_format.column_slice or matrix.names) or atlas_format.transposed:
        matrix = _drop_row_labels(matrix)
    matrix = Matrix(matrix.values.T) if atlas_format.transposed else matrix
    if column_slice := atlas_format.column_slice:
        if (width := matrix.values.shape[1]) < column_slice.stop:
            cause = f"has {width} columns, but the atlas is in columns {atlas_format.columns}"
            fix = "Export it again, or correct `atlases` in site.yaml"
            raise UnusableFileError(path, cause, fix)
        matrix = matrix.select_columns(range(column_slice.start, column_slice.stop))
    return Run(participant, path, _clean_series(path, matrix, problems), matrix.names)


def _complete_symmetric_matrix(matrix: Matrix) -> ScanArray | None:
    """Return the full matrix if `matrix` is symmetric or triangular, and otherwise None."""
    values = matrix.values
    present_mask = ~np.isnan(values).all(axis=0)
    if len(values) == present_mask.sum():  # The parser skips the blank row of a missing region.
        values = np.full((present_mask.size, present_mask.size), np.nan)
        values[present_mask] = matrix.values
    if not values.shape[0] == values.shape[1] > 1:
        return None
    lower_mask = np.tri(len(values), k=-1, dtype=bool)
    for oriented in (values, values.T):
        mirrored = np.where(lower_mask, oriented.T, oriented)
        is_triangular = not np.nan_to_num(oriented[lower_mask]).any()
        if is_triangular or np.allclose(mirrored, oriented, atol=1e-4, equal_nan=True):
            return mirrored.clip(-1e30, 1e30).astype(np.float32)
    return None


def _drop_row_labels(matrix: Matrix) -> Matrix:
    """Drop a strictly increasing first column, which is region codes or times and not a signal."""
    increase_mask = np.diff(np.nan_to_num(matrix.values[:, :2]), axis=0) > 0
    has_row_labels = len(increase_mask) >= MIN_TIME_POINTS and increase_mask.all(0).tolist() == [
        True,
        False,
    ]
    return Matrix(matrix.values[:, 1:]) if has_row_labels else matrix


def _build_censored_mask(values: MatrixValues) -> NDArray[np.bool_]:
    """Mark the volumes that a pipeline replaced with n/a or, as AFNI does, with zeros."""
    zero_filled = np.nan_to_num(values)
    blank_mask = ~zero_filled.any(axis=1)
    # Standardising the regions afterwards maps zero rows to another row, the only one that recurs.
    row_hashes = zero_filled @ np.cos(np.arange(zero_filled.shape[1]))
    row_hashes = (1e10 * row_hashes / (np.abs(row_hashes).max(initial=0) or 1)).round()
    unique_hashes, counts = np.unique(row_hashes[~blank_mask], return_counts=True)
    fill_hashes = unique_hashes[counts >= MIN_FILL_ROW_COUNT]
    return blank_mask | np.isin(row_hashes, fill_hashes if len(fill_hashes) == 1 else [])


def _clean_series(path: Path, matrix: Matrix, problems: Problems) -> ScanArray:
    values = matrix.values
    if (np.abs(values) > np.finfo(np.float32).max / 2).any():
        raise UnusableFileError(path, "contains infinite or huge values", "Export finite values")
    censored_mask = _build_censored_mask(values)
    if censored_mask.any() and not censored_mask.all():
        values = values[~censored_mask]
        skipped = format_count(int(censored_mask.sum()), "censored time point")
        cause = f"skipped {skipped} of {len(censored_mask)}"
        problems.add_warning(path, cause, "Nothing to do if they were censored for motion")
    if len(values) < MIN_TIME_POINTS or values.shape[1] < 2:
        cause = f"too short, with {len(values)} rows and {values.shape[1]} columns"
        fix = f"Give {MIN_TIME_POINTS} or more time points as rows, {EXCLUDE_HINT}"
        raise UnusableFileError(path, cause, fix)
    ranges = np.ptp(values, axis=0)
    # In a constant region, denoising leaves rounding error rather than exact zeros.
    present_mask = ranges > 1e-9 * np.nan_to_num(ranges).max()
    if not present_mask.any():
        fix = f"Export it again, {EXCLUDE_HINT}"
        raise UnusableFileError(path, "every region is constant or n/a", fix)
    series: ScanArray = (values - values.mean(axis=0)).astype(np.float32, order="C")
    series[:, ~present_mask] = 0
    return series
