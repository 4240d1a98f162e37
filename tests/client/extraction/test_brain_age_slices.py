"""Extraction and loading of the brain-age encoder's T1 slices."""

import shutil

import nibabel as nib
import numpy as np
import pytest
from nilearn import datasets

from client.extraction.brain_age_cohort import simulate_t1_image, write_cohort
from lgmf_client.cli import main
from lgmf_client.extraction.brain_age_slices import extract_t1_slices
from lgmf_core.cohort.reading import read_site
from lgmf_core.cohort.t1 import SLICES_SHAPE
from lgmf_core.support.errors import LgmfError


@pytest.fixture
def extract_slices(tmp_path):
    def write_and_extract(voxels, affine):
        nib.Nifti1Image(voxels, affine).to_filename(tmp_path / "t1.nii")
        return extract_t1_slices(tmp_path / "t1.nii")

    return write_and_extract


@pytest.fixture
def site_directory(tmp_path):
    return write_cohort(tmp_path, site_count=1, subject_count=6) / "site-01"


def test_slices_are_difference_from_template_within_brain_mask(extract_slices):
    template = datasets.load_mni152_template()
    voxels = template.get_fdata(dtype=np.float32) * 700
    x, y, z = nib.affines.apply_affine(np.linalg.inv(template.affine), [-29, 8, 20]).astype(int)
    voxels[x - 2 : x + 3, y - 2 : y + 3, z - 2 : z + 3] = 0  # A lesion in the left hemisphere.
    voxels[:, -10:] = 5000  # A face.
    slices = extract_slices(voxels, template.affine)
    assert slices[3, 25, 60] < -0.9
    slices[3, 22:29, 57:64] = 0
    assert np.abs(slices).max() < 0.01


def test_slices_are_invariant_to_axis_orientation(extract_slices):
    original = simulate_t1_image(50, np.random.default_rng(0))
    reoriented = original.as_reoriented([[2, -1], [0, 1], [1, -1]])
    actual, expected = (
        extract_slices(image.get_fdata(), image.affine) for image in (reoriented, original)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


@pytest.mark.parametrize(("contrast", "shift"), [(-1, 0), (0, 0), (1, 10), (1, 500)])
def test_wrong_contrast_or_space_is_rejected(extract_slices, contrast, shift):
    image = simulate_t1_image(30, np.random.default_rng(0))
    shifted_affine = image.affine @ nib.affines.from_matvec(np.eye(3), [0, shift, shift])
    with pytest.raises(LgmfError, match="does not look like the MNI T1 template"):
        extract_slices(3000 + contrast * image.get_fdata(), shifted_affine)


def test_fmriprep_t1_image_is_found_and_extracted_once(tmp_path, capsys):
    anat_directory = tmp_path / "fmriprep" / "sub-01" / "anat"
    anat_directory.mkdir(parents=True)
    for space in ("", "_space-MNI152NLin2009cAsym"):
        image = simulate_t1_image(30, np.random.default_rng(0))
        image.to_filename(anat_directory / f"sub-01{space}_desc-preproc_T1w.nii.gz")
    for summary in ("1 extracted, 0 up to date", "0 extracted, 1 up to date"):
        assert (
            main(
                ["extract", str(anat_directory.parents[1]), "--out", str(tmp_path / "site"), "--t1"]
            )
            == 0
        )
        assert summary in capsys.readouterr().out
    assert np.load(tmp_path / "site" / "t1" / "sub-01.npy").shape == SLICES_SHAPE


def test_invalid_slice_files_are_reported_and_participants_retained(site_directory, capsys):
    t1_paths = read_site(site_directory).t1_paths
    assert read_site(site_directory).t1_paths == t1_paths  # From the cache.
    first, second, third, *valid_paths = t1_paths.values()
    first.write_bytes(first.read_bytes()[:1000])
    np.save(second, np.full(SLICES_SHAPE, np.nan))
    third.rename(third.with_stem("unknown"))
    shutil.copy(valid_paths[0], valid_paths[0].with_stem(f"{valid_paths[0].stem}_again"))

    assert (len(read_site(site_directory)), list(read_site(site_directory).t1_paths.values())) == (
        6,
        valid_paths,
    )
    assert main(["check", str(site_directory)]) == 0
    output = capsys.readouterr().out
    for line in (
        "for 3 participants",
        f"left out: t1/{first.name}: not readable",
        f"left out: t1/{second.name}: not the T1 slices",
        "left out: t1/unknown.npy: its name holds no single participant_id",
        f"a second T1 image of {valid_paths[0].stem}",
        f"warning: t1: no T1 slices of {first.stem}, {second.stem}, {third.stem}",
    ):
        assert line in output
