"""Time series file formats, their validation, and identifier matching."""

import json
import os

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from lgmf_core.cohort.formats import filesystem
from lgmf_core.cohort.identifiers import ParticipantIndex

REGION_CODES = [str(2001 + 10 * number) for number in range(12)]


def write_frame(path, scan, columns=None, **options):
    pd.DataFrame(scan, columns=columns).to_csv(path, na_rep="n/a", **options)


def write_dpabi(stem, scan):
    savemat(stem.with_suffix(".mat"), {"ROISignals": scan, "other": np.eye(3)})
    np.savetxt(stem.with_suffix(".txt"), scan, fmt="%16.7e", delimiter="\t", newline="\t\n")
    np.savetxt(stem.with_name(stem.name.replace("Signals", "Correlation") + ".txt"), np.eye(12))


def write_afni(path, scan):
    frame = pd.DataFrame(scan).add_prefix("Mean_")
    frame.insert(0, "Sub-brick", [f"{time}[?]" for time in range(len(scan))])
    frame.insert(0, "File", "rest.nii.gz")
    frame.to_csv(path, sep="\t", index=False)


def write_spreadsheet_export(path, scan):
    rows = ["\t".join(f"{value + 5000:,.8f}" for value in row) for row in scan]
    path.write_text("\n".join(["Exported\tMay" + "\t" * 10, *rows]))


WRITERS = {
    "{}_titled.tsv": write_spreadsheet_export,
    "{}_rois.1D": lambda path, scan: write_frame(
        path, scan + 100 * scan.std(), [f"#{code}" for code in REGION_CODES], sep="\t", index=False
    ),
    "{}.txt": np.savetxt,
    "{}.npy": np.save,
    "{}.mat": lambda path, scan: savemat(path, {"tc": scan, "tr": 2}),
    "ROISignals_{}": write_dpabi,
    "{}_stats.1D": write_afni,
    "{}_counted.tsv": lambda path, scan: write_frame(path, scan, sep="\t", index=False),
    "{}_indexed.csv": write_frame,
    "{}_from_r.txt": lambda path, scan: write_frame(
        path, scan, REGION_CODES, sep=" ", index_label=False
    ),
    "{}_german.csv": lambda path, scan: write_frame(path, scan, sep=";", decimal=",", index=False),
    "{}_trailing.txt": lambda path, scan: np.savetxt(path, scan, delimiter="\t", newline="\t\n"),
}


@pytest.mark.parametrize("name", WRITERS)
def test_file_formats_yield_same_arrays(disk_site, name):
    disk_site.remove_paths("timeseries")
    for participant, scan in disk_site.scans.items():
        WRITERS[name](
            disk_site.prepare_path(f"timeseries/atlas12/{name.format(participant)}"),
            scan.astype(float),
        )
    disk_site.assert_same_scans(disk_site.read_site().series["atlas12"])


def test_xcp_d_tree_is_read_without_duplicating_concatenated_runs(disk_site):
    disk_site.remove_paths("timeseries")
    for participant, scan in disk_site.scans.items():
        for run, segment in {"_run-10": scan[70:], "_run-2": scan[:70], "": scan}.items():
            directory = f"derivatives/xcp_d/{participant}/func"
            stem = f"{directory}/{participant}_task-rest{run}_space-MNI_seg-Toy_stat-"
            write_frame(
                disk_site.prepare_path(f"{stem}mean_timeseries.tsv"),
                segment,
                REGION_CODES,
                sep="\t",
                index=False,
            )
            write_frame(disk_site.prepare_path(f"{stem}pearsoncorrelation_relmat.tsv"), np.eye(12))
        disk_site.prepare_path(
            f"derivatives/fmriprep/{participant}/{participant}_desc-confounds_timeseries.tsv"
        ).touch()
        segments = (scan[:70], scan[70:])
        disk_site.scans[participant] = np.concatenate(
            [segment - segment.mean(axis=0) for segment in segments]
        )
    site = disk_site.read_site()
    assert site.regions == {"toy": tuple(REGION_CODES)}
    disk_site.assert_same_scans(site.series["toy"])


def test_giga_connectome_requires_denoising_choice_and_provides_sidecars(disk_site):
    disk_site.remove_paths("timeseries", "site.yaml")
    disk_site.write_table(disk_site.read_table().drop(columns="mean_fd"))
    for participant, scan in disk_site.scans.items():
        for desc, values in {"denoiseGsr": -scan, "denoiseSimple": scan}.items():
            stem = f"{participant}/func/{participant}_task-rest_%sdesc-{desc}_timeseries"
            write_frame(
                disk_site.prepare_path(stem % "seg-Toy_" + ".tsv"), values, sep="\t", index=False
            )
            sidecar_fields = {"SamplingFrequency": 0.5, "MeanFramewiseDisplacement": 0.03}
            disk_site.prepare_path(stem % "" + ".json").write_text(json.dumps(sidecar_fields))
    assert "`bids: {desc: denoiseGsr}`" in disk_site.read_error()
    disk_site.write_site_file("bids: {desc: denoiseSimple}")
    site = disk_site.read_site()
    disk_site.assert_same_scans(site.series["toy"])
    assert set(site.repetition_times) == {2}
    assert set(site.participants["mean_fd"]) == {0.03}


def test_atlas_is_selected_by_declared_column_range(disk_site):
    disk_site.remove_paths("timeseries")
    for extra_column_count, (participant, scan) in enumerate(disk_site.scans.items()):
        all_atlas_series = np.hstack([scan[::-1, :3], scan, scan[:, :extra_column_count]])
        np.save(disk_site.prepare_path(f"signals/{participant}.npy"), all_atlas_series)
    assert "atlases: {aal: {files: DIRECTORY}}" in disk_site.read_error()
    disk_site.write_site_file("atlases: {toy: {files: signals, columns: 4-15}}")
    disk_site.assert_same_scans(disk_site.read_site().series["toy"])
    disk_site.write_site_file("atlases: {toy: {files: signals/*.npy, columns: 4-16}}")
    assert "has 15 columns, but the atlas is in columns 4-16" in disk_site.read_error()


def test_regions_are_matched_by_name_within_site(disk_site):
    for row, scan in enumerate(disk_site.scans.values()):
        step = -1 if row == 0 else 1
        write_frame(
            disk_site.get_scan_path(row),
            scan[:, ::step],
            REGION_CODES[::step],
            sep="\t",
            index=False,
        )
    disk_site.assert_same_scans(disk_site.read_site().series["atlas12"])
    write_frame(
        disk_site.get_scan_path(0), scan[::-1], ["Other", *REGION_CODES[1:]], sep="\t", index=False
    )
    assert "names regions unlike the other files' (Other)" in disk_site.read_error()


def test_constant_and_missing_regions_are_zeroed_and_counted(disk_site):
    scan = disk_site.scans[disk_site.ids[0]].copy()
    scan[:, 0], scan[:, 5], scan[3] = 7.3, np.nan, np.nan
    write_frame(disk_site.get_scan_path(0), scan, sep="\t", index=False, header=False)
    site = disk_site.read_site()
    actual = site.series["atlas12"][0]
    assert len(actual) == len(scan) - 1
    assert np.flatnonzero(~actual.any(axis=0)).tolist() == [0, 5]
    assert any("2 missing regions, constant or n/a (1, 6)" in line for line in site.warnings)


@pytest.mark.parametrize("missing_marker", ["n/a", "NaN", "", "#N/A"])
def test_missing_values_in_edge_cells_are_not_header_or_comment(disk_site, missing_marker):
    scan = disk_site.scans[disk_site.ids[0]].copy()
    scan[0], scan[:, 0], scan[:, -1] = np.nan, np.nan, np.nan
    pd.DataFrame(scan, columns=REGION_CODES).to_csv(
        disk_site.get_scan_path(0), sep="\t", na_rep=missing_marker, index=False
    )
    site = disk_site.read_site()
    actual = site.series["atlas12"][0]
    assert len(actual) == len(scan) - 1
    assert np.flatnonzero(~actual.any(axis=0)).tolist() == [0, 11]


def test_transposed_files_are_rejected_unless_declared(disk_site):
    for row, scan in enumerate(disk_site.scans.values()):
        np.savetxt(disk_site.get_scan_path(row), scan.T)
    assert "looks transposed" in disk_site.read_error()
    disk_site.write_site_file("atlases: {atlas12: {transposed: true}}")
    disk_site.assert_same_scans(disk_site.read_site().series["atlas12"])


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda scan: scan[:, :11], "has 11 regions, but atlas12 has 12"),
        (lambda scan: np.tile(scan, 3), "columns: 1-12"),
        (lambda scan: scan.T, "looks transposed"),
        (lambda scan: scan[:5], "too short"),
        (lambda scan: np.corrcoef(scan.T), "a connectivity matrix"),
        (lambda scan: scan * 0 + 0.5, "every region is constant"),
        (lambda scan: np.where(scan == scan[4, 2], np.inf, scan), "row 5: 'inf' is not a usable"),
    ],
)
def test_invalid_scan_error_includes_path_and_cause(disk_site, transform, message):
    np.savetxt(disk_site.get_scan_path(2), transform(disk_site.scans[disk_site.ids[2]]))
    error = disk_site.read_error()
    assert str(disk_site.get_scan_path(2)) in error
    assert message in error


def test_truncated_file_error_includes_row_number(disk_site):
    lines = disk_site.get_scan_path(0).read_text().splitlines()
    disk_site.get_scan_path(0).write_text("\n".join([*lines[:99], "0.5\t0.2"]))
    assert "row 100: 2 values where other rows have 12" in disk_site.read_error()


def test_pickled_array_is_rejected(disk_site):
    disk_site.get_scan_path(0).unlink()
    np.save(disk_site.get_scan_path(0).with_suffix(".npy"), np.array([{}]), allow_pickle=True)
    assert "not a readable .npy array" in disk_site.read_error()


def test_files_without_run_markers_are_not_joined(disk_site):
    np.savetxt(disk_site.get_scan_path(0).with_stem(f"{disk_site.ids[0]}_old"), np.eye(12))
    assert "mark their names with _run-1" in disk_site.read_error()


def test_oversized_files_are_rejected(disk_site):
    os.truncate(disk_site.get_scan_path(0), filesystem.MAX_SERIES_BYTES + 1)
    assert "over the limit of 200 MB" in disk_site.read_error()
    disk_site.get_scan_path(0).unlink()
    oversized = np.zeros((filesystem.MAX_TIME_POINTS + 1, 12), np.int8)
    savemat(
        disk_site.get_scan_path(0).with_suffix(".mat"),
        {"ROISignals": oversized},
        do_compression=True,
    )
    assert "over the limit of 50,000 time points" in disk_site.read_error()


@pytest.mark.parametrize(
    ("identifiers", "name", "expected"),
    [
        (["sub-1"], "sub-10_timeseries", []),
        (["sub-1"], "sub-01", []),
        (["sub-1"], "sub-1b", []),
        (["1", "10"], "sub-10_ses-1_run-1_acq-1", ["10"]),
        (["007", "7"], "scan_007", ["007"]),
        (["007"], "scan_7", []),
        (["50003"], "Pitt_0050003", ["50003"]),
        (["NYU_05"], "sub-NYU05_task-rest", ["NYU_05"]),
        (["A1", "A1_b"], "a1_b_rest", ["A1_b"]),
        (["A_sub-1", "B_sub-1"], "B_sub-1_rest", ["B_sub-1"]),
        (["P001"], "P001aal", ["P001"]),
        (["Zo\xeb1"], "rest_Zoe\u03081", ["Zo\xeb1"]),
        (["1", "2"], "scan_1_2", ["1", "2"]),
    ],
)
def test_identifiers_match_whole_tokens(identifiers, name, expected):
    assert ParticipantIndex(identifiers).search_name(name) == expected
