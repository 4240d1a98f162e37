"""Sites with connectivity matrices instead of time series."""

import numpy as np
import pandas as pd
import pytest

from lgmf_core.cohort.reading import find_sites, read_site
from lgmf_core.cohort.writing import write_site

REGION_NAMES = [f"Area{number}" for number in range(1, 13)]
REGION_CODES = list(range(2001, 2013))


def replace_diagonal(matrix, value):
    return np.where(np.eye(len(matrix), dtype=bool), value, matrix)


def compute_fisher_z(matrix, diagonal):
    return replace_diagonal(np.arctanh(replace_diagonal(matrix, 0)), diagonal)


@pytest.fixture
def connectivity_site(disk_site):
    """A site without time series, whose `scans` are correlations below 0.7."""
    disk_site.remove_paths("timeseries")
    correlations = {
        participant: np.corrcoef(scan.T) for participant, scan in disk_site.scans.items()
    }
    disk_site.scans = {
        participant: replace_diagonal(0.7 * matrix, 1)
        for participant, matrix in correlations.items()
    }
    return disk_site


def write_matrices(
    disk_site, transform=lambda matrix: matrix, path_template="connectivity/toy/{}.tsv", names=None
):
    for participant, matrix in disk_site.scans.items():
        frame = pd.DataFrame(transform(matrix), names, names)
        has_names = names is not None
        frame.to_csv(
            disk_site.prepare_path(path_template.format(participant)),
            sep="\t",
            index=has_names,
            header=has_names,
        )


def read_and_assert_matrices(disk_site):
    site = disk_site.read_site()
    assert site.connectivity_only == ("toy",)
    disk_site.assert_same_scans(site.series["toy"])
    return site


@pytest.mark.parametrize("names", [None, REGION_NAMES, REGION_CODES, range(12)])
@pytest.mark.parametrize(
    "transform",
    [
        lambda matrix: matrix,
        np.triu,
        lambda matrix: compute_fisher_z(matrix, np.inf),
        lambda matrix: compute_fisher_z(matrix, np.arctanh(0.999)),
    ],
    ids=["correlations", "one triangle", "z", "clipped z"],
)
def test_matrix_formats_yield_same_correlations(connectivity_site, transform, names):
    write_matrices(connectivity_site, transform, names=names)
    site = read_and_assert_matrices(connectivity_site)
    assert site.regions["toy"] == (tuple(map(str, names)) if isinstance(names, list) else ())


def test_scale_of_empty_diagonal_is_inferred_from_range_or_site_file(connectivity_site):
    write_matrices(connectivity_site, lambda matrix: compute_fisher_z(matrix, 0))
    assert "`atlases: {toy: {values: SCALE}}`" in connectivity_site.read_error()
    connectivity_site.write_site_file("atlases: {toy: {values: fisher_z}}")
    read_and_assert_matrices(connectivity_site)
    connectivity_site.write_site_file("")
    connectivity_site.scans[connectivity_site.ids[0]][[0, 1], [1, 0]] = 0.9
    write_matrices(connectivity_site, lambda matrix: compute_fisher_z(matrix, np.nan))
    read_and_assert_matrices(connectivity_site)


def test_matrices_in_timeseries_directory_are_read_as_connectivity(connectivity_site):
    write_matrices(connectivity_site, path_template="timeseries/toy/{}.tsv")
    read_and_assert_matrices(connectivity_site)


def test_time_series_take_precedence_over_matrices_of_same_atlas(disk_site):
    disk_site.scans = {
        participant: np.corrcoef(scan.T) for participant, scan in disk_site.scans.items()
    }
    for atlas in ("atlas12", "toy"):
        write_matrices(disk_site, path_template=f"connectivity/{atlas}/{{}}.tsv")
    assert len(read_and_assert_matrices(disk_site).series["atlas12"][0]) > 100


def test_runs_are_averaged_in_fisher_z_ignoring_missing_regions(connectivity_site):
    missing_offsets = np.add.outer(*[np.where(np.arange(12) == 3, np.nan, 0)] * 2)
    write_matrices(connectivity_site, path_template="connectivity/toy/{}_run-1.tsv")
    write_matrices(
        connectivity_site,
        lambda matrix: replace_diagonal(-matrix / 2, 1) + missing_offsets,
        "connectivity/toy/{}_run-2.tsv",
    )
    for participant, matrix in connectivity_site.scans.items():
        mean = replace_diagonal(
            np.tanh((compute_fisher_z(matrix, 0) + compute_fisher_z(-matrix / 2, 0)) / 2), 1
        )
        connectivity_site.scans[participant] = np.where(np.isnan(missing_offsets), matrix, mean)
    read_and_assert_matrices(connectivity_site)


def test_regions_are_matched_by_name_and_missing_region_is_zero(connectivity_site, tmp_path):
    first_matrix = connectivity_site.scans[connectivity_site.ids[0]]
    first_matrix[2], first_matrix[:, 2] = 0, 0
    write_matrices(connectivity_site, names=REGION_NAMES)
    reversed_matrix = pd.DataFrame(
        np.where(first_matrix == 0, np.nan, first_matrix), REGION_NAMES, REGION_NAMES
    ).iloc[::-1, ::-1]
    reversed_matrix.to_csv(
        connectivity_site.prepare_path(f"connectivity/toy/{connectivity_site.ids[0]}.tsv"), sep="\t"
    )
    site = read_and_assert_matrices(connectivity_site)
    assert "1 missing region, constant or n/a (Area3)" in site.warnings[0]
    write_site(site, tmp_path / "data" / "copy")
    connectivity_site.assert_same_scans(find_sites(tmp_path / "data")["copy"]().series["toy"])
    assert read_site(tmp_path / "data" / "copy").connectivity_only == ("toy",)


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda matrix: matrix * np.outer(*[np.linspace(1, 2, 12)] * 2), "neither correlations"),
        (lambda matrix: np.tile(matrix, (3, 1)), "not a symmetric matrix"),
        (lambda matrix: np.eye(12), "contains no connections"),
        (lambda matrix: replace_diagonal(np.full((12, 12), 0.3), 1), "a duplicate of"),
    ],
)
def test_invalid_connectivity_matrix_is_rejected(connectivity_site, transform, message):
    write_matrices(connectivity_site, transform)
    assert message in connectivity_site.read_error()
