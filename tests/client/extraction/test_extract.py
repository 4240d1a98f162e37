"""`lgmf-client extract`, on images derived from nilearn's bundled templates."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn import datasets
from nilearn.maskers import NiftiLabelsMasker

from lgmf_client.cli import main
from lgmf_client.commands.extract import FMRIPREP_PATTERNS
from lgmf_client.extraction import radiomics
from lgmf_client.extraction.images import find_images
from lgmf_core.cohort.reading import read_site
from lgmf_core.support.errors import LgmfError

VOLUME_COUNT = 80
LABELS = [11, 12, 21, 22, 31, 32, 41, 42]
MOTION_COLUMNS = [f"{kind}_{axis}" for kind in ("trans", "rot") for axis in "xyz"]


@pytest.fixture(scope="module")
def grey_template():
    return datasets.load_mni152_gm_template(resolution=8)


@pytest.fixture(scope="module")
def octant_labels(grey_template):
    x, y, z = np.indices(grey_template.shape) > np.reshape(grey_template.shape, (3, 1, 1, 1)) / 2
    return (np.take(LABELS, 4 * x + 2 * y + z) * (grey_template.get_fdata() > 0.3)).astype(np.int16)


class FmriprepDataset:
    """A synthetic fMRIPrep output directory with known regional signals."""

    def __init__(self, directory, labels, affine):
        self.image_directory, self.site_directory = directory / "fmriprep", directory / "site"
        self.atlas_path, self.labels, self.affine = directory / "atlas.nii.gz", labels, affine
        nib.Nifti1Image(labels, affine).to_filename(self.atlas_path)
        self.rng = np.random.default_rng(0)

    def add_scan(self, participant, run="", *, uncovered_label=None, space="MNI152NLin6Asym"):
        names = [
            f"{name}{suffix}"
            for name in MOTION_COLUMNS
            for suffix in ("", "_derivative1", "_power2", "_derivative1_power2")
        ] + ["csf", "white_matter", "global_signal", "cosine00"]
        confounds = pd.DataFrame(self.rng.normal(size=(VOLUME_COUNT, len(names))), columns=names)
        confounds["framewise_displacement"] = [np.nan] + [0.2] * (VOLUME_COUNT - 1)
        signals = self.rng.normal(size=(VOLUME_COUNT, len(LABELS))) * np.arange(1, 9)
        voxels = np.zeros((*self.labels.shape, VOLUME_COUNT), np.float32)
        for label, signal in zip(LABELS, signals.T, strict=True):
            if label != uncovered_label:
                voxels[self.labels == label] = 1000 + signal + 30 * confounds["trans_x"]
        directory = self.image_directory / participant / "func"
        directory.mkdir(parents=True, exist_ok=True)
        stem = f"{participant}_task-rest{run}"
        confounds.to_csv(
            directory / f"{stem}_desc-confounds_timeseries.tsv", sep="\t", na_rep="n/a", index=False
        )
        (directory / f"{stem}_desc-confounds_timeseries.json").write_text("{}")
        bold = directory / f"{stem}_space-{space}_desc-preproc_bold"
        bold.with_suffix(".json").write_text(json.dumps({"RepetitionTime": 2.5}))
        nib.Nifti1Image(voxels, self.affine).to_filename(bold.with_suffix(".nii"))
        return bold.with_suffix(".nii"), signals, confounds

    def run_extract(self, *options):
        atlas = f"octants={self.atlas_path}"
        return main(
            [
                "extract",
                str(self.image_directory),
                "--out",
                str(self.site_directory),
                "--atlas",
                atlas,
                *options,
            ]
        )


@pytest.fixture
def dataset(tmp_path, octant_labels, grey_template):
    return FmriprepDataset(tmp_path, octant_labels, grey_template.affine)


def test_confounds_are_regressed_out_and_signals_preserved(dataset):
    _, signals, confounds = dataset.add_scan("sub-01")
    assert dataset.run_extract() == 0

    site = read_site(dataset.site_directory)
    regressors = confounds.drop(columns=["global_signal", "framewise_displacement"]).assign(
        constant=1
    )
    expected = signals - regressors.to_numpy() @ np.linalg.lstsq(regressors, signals)[0]
    np.testing.assert_allclose(site.series["octants"][0], expected, atol=1e-3)
    assert site.regions["octants"] == tuple(map(str, LABELS))
    assert (site.repetition_times[0], site.denoising) == (2.5, "simple")
    assert site.participants.loc["sub-01", "mean_fd"] == pytest.approx(0.2)


def test_region_means_match_nilearn_for_atlas_on_different_grid(dataset):
    bold, _, _ = dataset.add_scan("sub-01")
    upsampled_labels = dataset.labels.repeat(2, 0).repeat(2, 1).repeat(2, 2)
    upsampled_affine = dataset.affine @ nib.affines.from_matvec(np.eye(3) / 2, [0.9, -0.2, 0.1])
    nib.Nifti1Image(upsampled_labels, upsampled_affine).to_filename(dataset.atlas_path)
    assert dataset.run_extract("--denoising", "none") == 0

    masker = NiftiLabelsMasker(dataset.atlas_path, standardize=None, reports=False)
    expected = masker.fit_transform(nib.load(bold)).astype(float)
    actual = read_site(dataset.site_directory).series["octants"][0]
    np.testing.assert_allclose(actual, expected - expected.mean(axis=0), atol=1e-3)


def test_runs_are_joined_and_uncovered_region_keeps_its_column(dataset):
    for run in ("_run-1", "_run-2"):
        dataset.add_scan("sub-01", run, uncovered_label=21)
    assert dataset.run_extract() == 0
    (scan,) = read_site(dataset.site_directory).series["octants"]
    assert len(scan) == 2 * VOLUME_COUNT
    assert scan.any(axis=0).tolist() == [label != 21 for label in LABELS]


def test_rerun_extracts_only_failed_or_changed_images(dataset, capsys):
    scans = [dataset.add_scan(f"sub-0{number}")[0] for number in (1, 2, 3)]
    scans[1].write_bytes(scans[1].read_bytes()[:5000])
    assert dataset.run_extract() == 1
    output = capsys.readouterr()
    assert "2 extracted, 0 up to date, 1 failed" in output.out
    assert f"error: {scans[1]}" in output.err
    assert "[3/3]" in output.err

    participants_text = "participant_id\tage\nsub-01\t30\nsub-02\t40\nsub-03\t50\n"
    (dataset.site_directory / "participants.tsv").write_text(participants_text)
    dataset.add_scan("sub-02")
    dataset.add_scan("sub-03")
    assert dataset.run_extract() == 0
    assert "2 extracted, 1 up to date, 0 failed" in capsys.readouterr().out
    assert read_site(dataset.site_directory).participants["age"].tolist() == [30, 40, 50]


def test_custom_bold_pattern_finds_images(dataset):
    bold, _, _ = dataset.add_scan("sub-01")
    bold.rename(dataset.image_directory / "Filtered_007.nii")
    assert dataset.run_extract("--bold", "Filtered_{id}.nii", "--denoising", "none") == 0
    assert read_site(dataset.site_directory).participants.index.tolist() == ["007"]


def _remove_confounds(dataset, bold):
    next(bold.parent.glob("*confounds*.tsv")).unlink()


def _add_second_space(dataset, bold):
    dataset.add_scan("sub-01", space="MNI152NLin2009cAsym")


def _translate_atlas(dataset, bold):
    shifted_affine = dataset.affine @ nib.affines.from_matvec(np.eye(3), [100, 0, 0])
    nib.Nifti1Image(dataset.labels, shifted_affine).to_filename(dataset.atlas_path)


def _make_labels_fractional(dataset, bold):
    nib.Nifti1Image(dataset.labels / 7, dataset.affine).to_filename(dataset.atlas_path)


def _declare_other_denoising(dataset, bold):
    dataset.site_directory.mkdir()
    (dataset.site_directory / "site.yaml").write_text("denoising: compcor")


@pytest.mark.parametrize(
    ("corrupt_input", "message"),
    [
        (_remove_confounds, "--denoising none"),
        (_add_second_space, "Narrow --bold"),
        (_translate_atlas, "both in MNI space"),
        (_make_labels_fractional, "positive integers"),
        (_declare_other_denoising, "declares the denoising 'compcor'"),
    ],
)
def test_invalid_input_is_reported_and_writes_no_series(dataset, capsys, corrupt_input, message):
    corrupt_input(dataset, dataset.add_scan("sub-01")[0])
    assert dataset.run_extract() == 1
    assert message in capsys.readouterr().err
    assert not list(dataset.site_directory.glob("timeseries/*/*.tsv"))


def test_tissue_map_with_wrong_range_or_space_is_rejected(tmp_path, grey_template):
    path = tmp_path / "map.nii"
    nib.Nifti1Image(grey_template.get_fdata() * 900, grey_template.affine).to_filename(path)
    with pytest.raises(LgmfError, match="not a tissue map"):
        radiomics.resample_to_mni_grid(path)
    shifted_affine = grey_template.affine @ nib.affines.from_matvec(np.eye(3), [0, 0, 8])
    nib.Nifti1Image(grey_template.get_fdata(), shifted_affine).to_filename(path)
    with pytest.raises(LgmfError, match="outside the MNI brain"):
        radiomics.resample_to_mni_grid(path)


@pytest.mark.parametrize(
    ("column", "name"),
    [
        ("stat_mean", "original_firstorder_mean"),
        ("log_s_2.0_cm_joint_max_d1_3d_v_mrg_fbn_n32", "log-sigma-2-mm_glcm_joint-max"),
        ("wavelet_coif1_hhl_level_1_ngl_lde_d1_a0.0_3d_fbn_n32", "wavelet-HHL_gldm_lde"),
        ("image_voxel_size_x", None),
    ],
)
def test_mirp_columns_are_renamed_to_image_family_measure(column, name):
    assert radiomics.convert_feature_name(column) == name


def test_radiomic_features_are_loaded_as_site_anatomy(dataset, grey_template, monkeypatch, capsys):
    monkeypatch.setattr(radiomics, "VOXEL_MM", 8)  # 1/64 of the voxels.
    dataset.add_scan("sub-01")
    directory = dataset.image_directory / "sub-01" / "anat"
    directory.mkdir()
    maps = {"GM": grey_template, "WM": datasets.load_mni152_wm_template(resolution=8)}
    for label, tissue in maps.items():
        tissue.to_filename(
            directory / f"sub-01_space-MNI152NLin2009cAsym_label-{label}_probseg.nii"
        )
    assert dataset.run_extract("--radiomics") == 0

    features = read_site(dataset.site_directory).anatomy.loc["sub-01"]
    assert len({tuple(name.split("_")[:3]) for name in features.index}) == 2 * 13 * 7
    for label in maps:
        voxels = nib.load(next(directory.glob(f"*-{label}_*"))).get_fdata()
        mean = features[f"{label.lower()}_original_firstorder_mean"]
        assert mean == pytest.approx(voxels[voxels > 0.2].mean(), rel=1e-3)
    dataset.run_extract("--radiomics")
    assert "0 extracted, 3 up to date" in capsys.readouterr().out


def test_symlinks_are_followed_and_output_is_owner_only(dataset, tmp_path):
    for participant in ("sub-01", "sub-02"):
        dataset.add_scan(participant)
    (dataset.image_directory / "sub-02").symlink_to(
        (dataset.image_directory / "sub-02").rename(tmp_path / "storage")
    )
    assert dataset.run_extract() == 0
    assert len(read_site(dataset.site_directory)) == 2
    assert {
        path.stat().st_mode & 0o077
        for path in [dataset.site_directory, *dataset.site_directory.rglob("*")]
    } == {0}


def test_scrubbing_thresholds_are_independent_of_nilearn_defaults(dataset):
    bold, _, confounds = dataset.add_scan("sub-01")
    for name in ("csf", "white_matter"):
        for term in ("derivative1", "power2", "derivative1_power2"):
            confounds[f"{name}_{term}"] = dataset.rng.normal(size=VOLUME_COUNT)
    confounds["framewise_displacement"] = [0.1] * 20 + [0.3] * 20 + [0.8] * 5 + [0.1] * 35
    confounds["std_dvars"] = [1.0] * 77 + [2.0] * 3
    confounds.to_csv(next(bold.parent.glob("*.tsv")), sep="\t", index=False)
    assert dataset.run_extract("--denoising", "scrubbing") == 0
    assert len(read_site(dataset.site_directory).series["octants"][0]) == VOLUME_COUNT - 5 - 3


@pytest.mark.parametrize("entities", ["label-GM", "label-GM_desc-preproc", "desc-preproc_label-GM"])
def test_tissue_maps_match_all_fmriprep_name_variants(tmp_path, entities):
    path = tmp_path / "sub-01" / "anat" / f"sub-01_space-MNI152_res-2_{entities}_probseg.nii.gz"
    path.parent.mkdir(parents=True)
    path.touch()
    (image,) = find_images(tmp_path, FMRIPREP_PATTERNS["--grey"], "--grey")
    assert (image.participant, image.path) == ("sub-01", path)


def test_broken_symlink_is_logged(tmp_path, caplog):
    (tmp_path / "sub-01.nii").touch()
    (tmp_path / "sub-02").symlink_to(tmp_path / "unmounted")
    assert len(find_images(tmp_path, "{id}.nii", "--bold")) == 1
    assert "sub-02: a broken symbolic link" in caplog.text
