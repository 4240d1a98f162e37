"""Pipeline-specific readers, and the selection among a participant's scans."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

from lgmf_core.cohort.reading import read_site

REGION_NAMES = [f"Area{number}" for number in range(1, 13)]


@pytest.fixture
def empty_site(disk_site):
    """A site with a participants table and no scans, anatomy, motion or site.yaml."""
    disk_site.remove_paths("timeseries", "anatomy", "site.yaml")
    disk_site.write_table(disk_site.read_table().drop(columns="mean_fd"))
    return disk_site


def write_tsv(disk_site, name, values, columns=None):
    frame = pd.DataFrame(values, columns=columns)
    frame.to_csv(disk_site.prepare_path(name), sep="\t", index=False, header=columns is not None)


def write_bids_scans(disk_site, entities, transform=lambda scan: scan, subject_slice=slice(None)):
    for participant in disk_site.ids[subject_slice]:
        write_tsv(
            disk_site,
            f"{participant}/{participant}_{entities}_seg-toy_timeseries.tsv",
            transform(disk_site.scans[participant]),
        )


def centre_columns(scan):
    return scan - scan.mean(axis=0)


def test_zero_volumes_are_skipped_and_counted(empty_site):
    for censored_count, (participant, scan) in enumerate(empty_site.scans.items(), start=1):
        write_tsv(
            empty_site,
            f"timeseries/toy/{participant}.errts.1D",
            np.insert(scan, range(censored_count), 0, axis=0),
        )
    site = empty_site.read_site()
    empty_site.assert_same_scans(site.series["toy"])
    assert "skipped 6 censored time points" in site.warnings[-1]


@pytest.mark.parametrize("labels", [None, range(1, 13), [3, 8, *range(20, 30)], REGION_NAMES])
def test_3dnetcorr_files_are_read_with_regions_as_rows(empty_site, labels):
    for participant, scan in empty_site.scans.items():
        frame = pd.DataFrame(scan.T, index=labels)
        path = empty_site.prepare_path(f"timeseries/toy/{participant}_000.netts")
        frame.to_csv(path, sep="\t", header=False, index=labels is not None)
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


@pytest.mark.parametrize("atlas", ["atlas", "ho12"])
def test_conn_reader_excludes_tissue_and_network_signals(empty_site, atlas):
    regions = [f"atlas.{region}" for region in REGION_NAMES]
    names = np.array([["Grey Matter", "CSF", *regions, "networks.Front"]], dtype=object)
    for number, scan in enumerate(empty_site.scans.values(), start=1):
        cells = np.empty(names.shape, dtype=object)
        for column, cell in enumerate([scan[:, :1], scan, *np.hsplit(scan, 12), scan[:, :1]]):
            cells[0, column] = cell
        path = empty_site.prepare_path(
            f"timeseries/{atlas}/ROI_Subject{number:03}_Condition000.mat"
        )
        savemat(path, {"names": names, "data": cells})
    empty_site.write_table(
        empty_site.read_table().assign(participant_id=[f"sub-00{index}" for index in range(1, 7)])
    )
    assert "sub-001 has no" in empty_site.read_error()  # CONN's numbers are not BIDS labels.
    empty_site.write_table(
        empty_site.read_table().assign(
            participant_id=[f"Subject00{index}" for index in range(1, 7)]
        )
    )
    site = empty_site.read_site()
    assert site.regions == {atlas: tuple(regions)}
    empty_site.assert_same_scans(site.series[atlas])


@pytest.mark.parametrize("mode", ["abcd", "linc"])
@pytest.mark.parametrize("hash_suffix", ["", "_hash-0a1b2c3d"])
def test_xcp_d_reader_drops_outliers_and_hash_suffixes_and_reads_motion(
    empty_site, mode, hash_suffix
):
    for number, (participant, scan) in enumerate(empty_site.scans.items()):
        run, outlier_mask = (
            f"{participant}/func/{participant}{hash_suffix}_task-rest",
            np.arange(len(scan)) % 5 == number % 5,
        )
        series = f"{run}_space-MNI_atlas-Toy_stat-mean_timeseries"
        values = scan if mode == "abcd" else scan[~outlier_mask]
        write_tsv(
            empty_site, f"{series}.tsv", values, [region + hash_suffix for region in REGION_NAMES]
        )
        empty_site.prepare_path(f"{series}.json").write_text('{"SamplingFrequency": "TR"}')
        empty_site.prepare_path(f"{run}_space-MNI_desc-denoised_bold.json").write_text(
            '{"RepetitionTime": 0.8}'
        )
        write_tsv(
            empty_site,
            f"{run}_outliers.tsv",
            outlier_mask.astype(int),
            [f"framewise_displacement{hash_suffix}"],
        )
        if mode == "abcd":
            write_tsv(
                empty_site,
                f"{run}_motion.tsv",
                ["n/a", 0, number],
                [f"framewise_displacement{hash_suffix}"],
            )
        else:
            write_tsv(
                empty_site, f"{run}_space-MNI_desc-linc_qc.tsv", [[9, number / 2]], ["n", "mean_fd"]
            )
        empty_site.scans[participant] = centre_columns(scan[~outlier_mask])
    site = empty_site.read_site()
    empty_site.assert_same_scans(site.series["toy"])
    assert site.regions == {"toy": tuple(REGION_NAMES)}
    assert site.participants["mean_fd"].tolist() == [0, 0.5, 1, 1.5, 2, 2.5]
    assert set(site.repetition_times) == {0.8}

    write_tsv(empty_site, f"{run}_outliers.tsv", [0, 1, 0], ["framewise_displacement"])
    assert "_outliers.tsv has 3" in empty_site.read_error()


@pytest.mark.parametrize(
    ("series", "sidecar", "sidecar_fields", "expected_mean_fd"),
    [
        (
            "feature-a_atlas-toy",
            "feature-a_atlas-toy",
            {"FDMean": 0.2, "SamplingFrequency": 2.5},
            0.2,
        ),
        ("atlas-toy_desc-12Simple", "atlas-toy", {"SamplingFrequency": 0.4}, np.nan),
    ],
    ids=["HALFpipe", "giga_connectome 0.5"],
)
def test_sidecars_provide_repetition_time_and_motion(
    empty_site, series, sidecar, sidecar_fields, expected_mean_fd
):
    for participant, scan in empty_site.scans.items():
        write_tsv(
            empty_site, f"{participant}/{participant}_task-rest_{series}_timeseries.tsv", scan
        )
        empty_site.prepare_path(
            f"{participant}/{participant}_task-rest_{sidecar}_timeseries.json"
        ).write_text(json.dumps(sidecar_fields))
        empty_site.prepare_path(
            f"{participant}/{participant}_task-faces_timeseries.json"
        ).write_text('{"RepetitionTime": 1}')
    site = empty_site.read_site()
    assert set(site.repetition_times) == {2.5}
    np.testing.assert_array_equal(site.participants["mean_fd"], expected_mean_fd)


def test_bids_label_may_contain_dot(empty_site):
    write_bids_scans(empty_site, "desc-scrubbing.2", lambda scan: scan[:65])
    write_bids_scans(empty_site, "desc-scrubbing.5")
    assert "`bids: {desc: scrubbing.2}`" in empty_site.read_error()
    empty_site.write_site_file("bids: {desc: scrubbing.5}")
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


@pytest.mark.parametrize(("first_session", "later_session"), [("pre", "post"), ("'2'", "10")])
def test_sessions_are_joined_only_with_join_sessions(empty_site, first_session, later_session):
    write_bids_scans(empty_site, "ses-" + first_session.strip("'"))
    write_bids_scans(empty_site, f"ses-{later_session}", lambda scan: scan[::-1])
    assert f"ses-{later_session}" in empty_site.read_error()
    assert " more" not in empty_site.read_error()
    assert f"`bids: {{ses: {first_session}}}`" in empty_site.read_error()
    empty_site.write_site_file(f"bids: {{ses: {first_session}}}")
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])
    empty_site.write_site_file("join_sessions: true")
    assert len(empty_site.read_site().series["toy"][0]) == 2 * len(
        empty_site.scans[empty_site.ids[0]]
    )


def test_follow_up_does_not_replace_missing_baseline(empty_site):
    write_bids_scans(empty_site, "ses-baseline", subject_slice=slice(5))
    write_bids_scans(empty_site, "ses-followup", subject_slice=slice(5, 6))
    assert "`bids: {ses: baseline}`" in empty_site.read_error()


@pytest.mark.parametrize("runs", [("restAP", "restPA"), ("rest1", "rest2")])
def test_resting_runs_marked_in_task_label_are_joined(empty_site, runs):
    write_bids_scans(empty_site, f"task-{runs[0]}", lambda scan: scan[:70])
    write_bids_scans(empty_site, f"task-{runs[1]}", lambda scan: scan[70:])
    empty_site.scans = {
        participant: np.concatenate([centre_columns(scan[:70]), centre_columns(scan[70:])])
        for participant, scan in empty_site.scans.items()
    }
    for settings in ("", "bids: {task: rest}"):
        empty_site.write_site_file(settings)
        empty_site.assert_same_scans(empty_site.read_site().series["toy"])


def test_task_scans_are_reported_and_never_mixed_with_resting_scans(empty_site, caplog):
    write_bids_scans(empty_site, "task-nback", lambda scan: scan[::-1])
    empty_site.read_site()
    assert "no scan is a resting scan, according to the name task-nback" in caplog.text
    write_bids_scans(empty_site, "task-rest", subject_slice=slice(5))
    assert (
        f"{empty_site.ids[5]} has no toy time series or matrix of a resting scan"
        in empty_site.read_error()
    )
    write_bids_scans(empty_site, "task-rest")
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])
    assert "only resting scans are used, and not those of task-nback" in caplog.text


def test_directory_identifies_participant_when_file_name_is_generic(empty_site):
    empty_site.write_table(empty_site.read_table().assign(participant_id=range(1, 7)))
    for number, scan in enumerate(empty_site.scans.values(), start=1):
        write_tsv(empty_site, f"timeseries/toy/{number}/func/roi_2.tsv", scan)
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


def test_transposition_is_detected_by_autocorrelation(empty_site):
    empty_site.scans[empty_site.ids[1]][:, 4] = (
        0  # A missing region, which looks like a censored volume.
    )
    for participant, scan in empty_site.scans.items():
        np.save(empty_site.prepare_path(f"timeseries/toy/{participant}.npy"), scan.T)
    assert "`atlases: {toy: {transposed: true}}`" in empty_site.read_error()
    empty_site.write_site_file("atlases: {toy: {transposed: true}}")
    empty_site.assert_same_scans(empty_site.read_site().series["toy"])


def test_white_noise_with_correlated_region_blocks_is_not_detected_as_transposed(empty_site):
    rng = np.random.default_rng(0)
    for participant in empty_site.ids:
        scan = rng.normal(size=(80, 4)).repeat(10, axis=1) + rng.normal(size=(80, 40))
        np.save(empty_site.prepare_path(f"timeseries/toy/{participant}.npy"), scan)
    assert empty_site.read_site().series["toy"][0].shape == (80, 40)


@pytest.mark.parametrize("first_line", ["# {}", "Smith\t{}"], ids=["commented volume", "header"])
def test_region_names_require_header_in_majority_of_files(disk_site, first_line):
    lines = disk_site.get_scan_path(2).read_text().splitlines()
    cells = lines[0] if "#" in first_line else "\t".join(REGION_NAMES[1:])
    disk_site.get_scan_path(2).write_text("\n".join([first_line.format(cells), *lines]))
    site = disk_site.read_site()
    assert site.regions == {"atlas12": ()}
    disk_site.assert_same_scans(site.series["atlas12"])
    disk_site.write_site_file(f"exclude: {disk_site.ids[:2] + disk_site.ids[3:]}")
    assert bool(disk_site.read_site().regions["atlas12"]) == ("#" not in first_line)


def test_rest_meta_mdd_requires_one_branch_and_accepts_additional_atlases(empty_site):
    identifiers = [f"S1-1-000{number}" for number in range(6)]
    empty_site.write_table(empty_site.read_table().assign(participant_id=identifiers))
    rng = np.random.default_rng(0)
    for branch in ("ARglobalCWF", "ARCWF"):
        for participant in identifiers:
            all_atlas_series = rng.normal(size=(60, 450))
            savemat(
                empty_site.prepare_path(f"Results/{branch}/ROISignals_{participant}.mat"),
                {"ROISignals": all_atlas_series},
            )
    error = empty_site.read_error()
    assert "in ARCWF and in ARglobalCWF. Choose one directory" in error
    assert "`timeseries: Results/ARCWF`" in error
    assert " more" not in error
    empty_site.write_site_file("timeseries: Results/ARCWF\natlases: {mine: {columns: 431-450}}")
    series = read_site(empty_site.path).series
    assert list(series) == ["aal", "cc200", "ho", "mine"]
    np.testing.assert_allclose(
        series["mine"][-1], centre_columns(all_atlas_series[:, 430:]), atol=1e-6
    )
