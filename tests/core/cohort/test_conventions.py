"""Conventions of laboratories and their tools that a reader could silently misinterpret."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from lgmf_core.cohort.reading import inspect_site
from lgmf_core.cohort.validation.summary import suggest_site_file


@pytest.fixture
def empty_site(disk_site):
    """A site with only a participants table."""
    disk_site.remove_paths("timeseries", "anatomy", "site.yaml")
    disk_site.write_table(disk_site.read_table().drop(columns="mean_fd"))
    return disk_site


def write_scans(disk_site, name, transform=lambda scan: scan, subject_slice=slice(None), header=""):
    for subject in disk_site.ids[subject_slice]:
        path = disk_site.prepare_path(f"timeseries/toy/{name.format(subject)}")
        np.savetxt(path, transform(disk_site.scans[subject]), header=header, comments="")


def write_companion_files(disk_site, name, text):
    for subject in disk_site.ids:
        disk_site.prepare_path(f"timeseries/toy/{name.format(subject)}").write_text(text)


def apply_suggested_site_file(disk_site):
    disk_site.write_site_file(
        suggest_site_file(disk_site.path, inspect_site(disk_site.path).problems)
    )


def test_censored_volumes_are_detected_after_regional_offsets(empty_site):
    write_scans(
        empty_site, "{}.1D", lambda scan: np.insert(scan, [3, 9, 9], 0, axis=0) + np.arange(12.0)
    )
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


def test_volume_index_column_is_dropped(empty_site):
    write_scans(empty_site, "{}.txt", lambda scan: np.c_[np.arange(len(scan)) * 3 // 2, scan])
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


def test_transposed_scan_may_have_region_codes_and_numbered_header(empty_site):
    time_point_count = len(next(iter(empty_site.scans.values())))
    header = " ".join(f"V{column}" for column in range(1, time_point_count + 2))
    write_scans(
        empty_site, "{}.txt", lambda scan: np.c_[np.arange(12) ** 2 + 11, scan.T], header=header
    )
    assert "looks transposed" in empty_site.read_error()
    apply_suggested_site_file(empty_site)
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


@pytest.mark.parametrize("name", ["{{}}_{}.txt", "{}/{{}}.txt"])
def test_suggested_site_file_selects_baseline_visit(empty_site, name):
    write_scans(empty_site, name.format("pre"))
    write_scans(empty_site, name.format("post"), np.flipud)
    apply_suggested_site_file(empty_site)
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


@pytest.mark.parametrize(
    ("majority", "minority", "expected_message"),
    [("ses-01", "ses-02", "different sessions (01, 02)"), ("rest", "nback", "does not say so")],
)
def test_mismatched_session_or_task_is_reported(
    empty_site, caplog, majority, minority, expected_message
):
    write_scans(empty_site, f"{{}}_{majority}.txt", subject_slice=slice(1, None))
    write_scans(empty_site, f"{{}}_{minority}.txt", subject_slice=slice(1))
    empty_site.read_site()
    assert expected_message in caplog.text


@pytest.mark.parametrize("name", ["task-restingstate{}", "rfMRI_REST1_{}"])
def test_phase_encoding_directions_are_joined_as_runs(empty_site, name):
    write_scans(empty_site, f"{{}}_{name.format('LR')}.txt")
    write_scans(empty_site, f"{{}}_{name.format('RL')}.txt", np.flipud)
    assert len(empty_site.read_site().series["toy"][0]) == 2 * len(
        empty_site.scans[empty_site.ids[0]]
    )


@pytest.mark.parametrize(
    ("scan", "companion", "text"),
    [
        ("{}.txt", "{}.json", json.dumps({"MeanFramewiseDisplacement": 0.3})),
        ("{}_timeseries.tsv", "{}_motion.tsv", "framewise_displacement\n0.2\n0.4"),
        ("{}_timeseries.tsv", "{}_desc-confounds_timeseries.tsv", "framewise_displacement\n0.3"),
    ],
)
def test_motion_is_read_from_companion_files(empty_site, scan, companion, text):
    write_scans(empty_site, scan)
    write_companion_files(empty_site, companion, text)
    np.testing.assert_allclose(empty_site.read_site().participants["mean_fd"], 0.3)


def test_dpabi_fisher_z_copy_is_ignored(empty_site):
    for subject, scan in empty_site.scans.items():
        matrix = np.corrcoef(scan.T)
        kinds = {"ROICorrelation": matrix, "ROICorrelation_FisherZ": np.arctanh(0.999 * matrix)}
        for kind, values in kinds.items():
            savemat(
                empty_site.prepare_path(f"connectivity/toy/{kind}_{subject}.mat"), {kind: values}
            )
    expected = np.corrcoef(empty_site.scans[empty_site.ids[0]].T)
    np.testing.assert_allclose(empty_site.read_site().series["toy"][0], expected, atol=1e-5)


@pytest.mark.parametrize(
    ("column", "visits"),
    [("Event Name", ("Baseline", "Month 3")), ("visit_number", "12"), ("Repeat Instance", "12")],
)
def test_rating_comes_from_first_visit(disk_site, column, visits):
    first, later = (
        disk_site.read_table().assign(**{column: visit, "rating": visit[0]}) for visit in visits
    )
    disk_site.write_table(pd.concat([later, first]))
    assert set(disk_site.read_site().participants["rating"]) == {visits[0][0]}


@pytest.mark.parametrize("rows", [[0, 1, 2, 4, 5], [5, 3, 0, 1, 2], [0.0, 1.0, 2.0, 3.0, 4.0]])
def test_row_numbers_are_rejected_after_sorting_or_deletion(empty_site, rows):
    empty_site.write_table(empty_site.read_table().assign(participant_id=range(1, 7)))
    for number, scan in enumerate(empty_site.scans.values(), start=1):
        np.save(empty_site.prepare_path(f"timeseries/toy/{number}.npy"), scan)
    table = pd.DataFrame({"Measure:volume": rows, "eTIV": 1.5e6})
    table.to_csv(empty_site.prepare_path("anatomy/aseg.csv"), index=False)
    assert "holds the row numbers" in empty_site.read_error()


def test_r_style_feature_names_match_and_negative_volume_warns(disk_site, caplog):
    volumes = [7500, 7600, 7400, 7550, 7450, -7500]
    table = pd.DataFrame({"id": disk_site.ids, "Left.Thalamus.Proper": volumes})
    table.to_csv(disk_site.prepare_path("anatomy/aseg.csv"), index=False)
    assert (
        disk_site.read_site().select_anatomy(["Left-Thalamus"])["Left-Thalamus"].tolist() == volumes
    )
    assert "looks failed" in caplog.text
