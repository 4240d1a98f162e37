"""Synthetic T1 images, based on nilearn's templates, whose grey-matter intensity falls with age."""

from functools import cache

import nibabel as nib
import numpy as np
from nilearn import datasets
from scipy import ndimage

from lgmf_client.cli import main
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.cohort.writing import write_site

VOXEL_MM = 4
INTENSITY_LOSS_PER_YEAR = 0.01


@cache
def load_templates():
    t1 = datasets.load_mni152_template(resolution=VOXEL_MM)
    grey = datasets.load_mni152_gm_template(resolution=VOXEL_MM)
    return t1.get_fdata().clip(min=0), grey.get_fdata(), t1.affine


def simulate_t1_image(age, rng):
    """Simulate an image at `age`, with a random misalignment, bias field, noise and gain."""
    t1, grey, affine = load_templates()
    aged = t1 * (1 - INTENSITY_LOSS_PER_YEAR * (age - 18) * grey)
    shifted = ndimage.shift(aged, rng.normal(size=3) / VOXEL_MM, order=1)
    bias_field = 1 + np.tensordot(rng.normal(0, 0.002, 3), np.indices(t1.shape), 1)
    voxels = shifted * bias_field + rng.normal(0, 0.03, t1.shape)
    return nib.Nifti1Image((voxels * rng.uniform(100, 2000)).astype(np.float32), affine)


def write_cohort(directory, *, site_count, subject_count):
    """Write sites under `directory`/data, with T1 slices from `lgmf-client extract`."""
    rng = np.random.default_rng(0)
    loaders = create_synthetic_sites(
        site_count=site_count, subject_count=subject_count, region_count=12, anatomy_feature_count=4
    )
    for name, load_site in loaders.items():
        site, image_directory, site_directory = (
            load_site(),
            directory / "images" / name,
            directory / "data" / name,
        )
        write_site(site, site_directory)
        image_directory.mkdir(parents=True)
        for participant, age in site.participants["age"].items():
            simulate_t1_image(age, rng).to_filename(image_directory / f"{participant}.nii")
        assert (
            main(
                ["extract", str(image_directory), "--out", str(site_directory), "--t1", "{id}.nii"]
            )
            == 0
        )
    return directory / "data"
