import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import sqrtm

from lgmf_core.features.connectivity import (
    compute_amplitude,
    compute_correlation,
    compute_edges,
    convert_edges_to_matrices,
    extract_windows,
    standardise_series,
)
from lgmf_core.models.inputs import Windowing


def test_edges_equal_fisher_z_or_matrix_square_root():
    series = torch.randn(40, 6) * torch.logspace(-2, 3, 6)
    reference, upper = np.corrcoef(series.numpy().T), np.triu_indices(6, 1)
    correlation = compute_correlation(standardise_series(series)[0])
    expected_root = sqrtm(0.9 * reference + 0.1 * np.eye(6))[upper]
    expected_fisher_z = np.arctanh(reference[upper])
    assert np.allclose(compute_edges(correlation, "correlation"), expected_fisher_z, atol=1e-5)
    assert np.allclose(compute_edges(correlation, "root"), expected_root, atol=1e-5)


def test_low_rank_root_of_short_scan_equals_full_root():
    series = torch.randn(12, 30)
    series[:, 4] = 1
    z_scores, _ = standardise_series(series)
    correlation = compute_correlation(z_scores)
    expected = compute_edges(correlation, "root")
    assert np.allclose(compute_edges(correlation, "root", z_scores), expected, atol=1e-5)


def test_constant_region_is_missing_and_other_regions_stay_finite():
    series = torch.randn(30, 4)
    series[:, 2] = 5
    z_scores, std = standardise_series(series)
    matrix = convert_edges_to_matrices(compute_edges(compute_correlation(z_scores), "root"), 4)
    assert matrix.isfinite().all() and matrix[2].abs().max() < 1e-6
    assert compute_amplitude(std).isnan().tolist() == [False, False, True, False]


@given(st.integers(2, 400), st.none() | st.floats(0.3, 4))
def test_windows_have_fixed_shape_and_span_the_scan(volume_count, repetition_time):
    volume_indices = torch.arange(float(volume_count))[:, None]
    windows = extract_windows(volume_indices, Windowing(8, 16, 32), repetition_time)
    assert windows.shape == (8, 16, 1)
    assert windows.min() == 0 and volume_count - 2.001 <= windows.max() <= volume_count - 0.999


def test_window_duration_is_independent_of_repetition_time():
    for repetition_time in (0.8, 2.0, 3.0):
        seconds = torch.arange(300.0)[:, None] * repetition_time
        window = extract_windows(seconds, Windowing(8, 16, 32), repetition_time)[0, :, 0]
        assert torch.allclose(window.diff(), torch.tensor(2.0), atol=1e-3)


@pytest.mark.parametrize("failing_dtypes", [[torch.float], [torch.float, torch.double]])
def test_failed_eigendecomposition_is_retried_and_then_gives_missing_edges(
    monkeypatch, failing_dtypes
):
    correlation, eigh = torch.corrcoef(torch.randn(6, 40)), torch.linalg.eigh
    expected = compute_edges(correlation, "root")

    def fail_to_converge(matrix):
        if matrix.dtype in failing_dtypes:
            raise torch.linalg.LinAlgError
        return eigh(matrix)

    monkeypatch.setattr(torch.linalg, "eigh", fail_to_converge)
    expected *= torch.nan if torch.double in failing_dtypes else 1
    actual = compute_edges(correlation, "root")
    torch.testing.assert_close(actual, expected, equal_nan=True)
