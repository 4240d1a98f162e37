"""Compute the paper's radiomic features of tissue maps with mirp.

Each feature family is computed on the original, Laplacian-of-Gaussian and wavelet images.
"""

import importlib.metadata
import logging
import re
import tempfile
from itertools import product
from pathlib import Path

import nibabel as nib
import numpy as np
from nilearn import datasets, image
lazy import mirp

from lgmf_client.extraction.images import RESAMPLING_OPTIONS, open_image
from lgmf_core.cohort.problems import UnusableFileError
from lgmf_core.support.errors import LgmfError

VOXEL_MM = 2
TISSUE_THRESHOLD = 0.2
MAX_TISSUE_VALUE = 20  # Modulated maps exceed 1, but never by this much.
FAMILIES = ["statistics", "intensity_histogram", "glcm", "glrlm", "glszm", "ngldm", "ngtdm"]
# The repr of this dict is hashed into SourceDigest, so any change invalidates stored results.
MIRP_SETTINGS = {
    "base_feature_families": FAMILIES,
    "base_discretisation_method": "fixed_bin_number",
    "base_discretisation_n_bins": 32,
    "response_map_feature_families": FAMILIES,
    "response_map_discretisation_method": "fixed_bin_number",
    "response_map_discretisation_n_bins": 32,
    "filter_kernels": ["laplacian_of_gaussian", "separable_wavelet"],
    "laplacian_of_gaussian_sigma": [2.0, 3.0, 4.0, 5.0],
    "separable_wavelet_families": "coif1",
    "separable_wavelet_set": ["".join(bands) for bands in product("lh", repeat=3)],
    "separable_wavelet_rotation_invariance": False,
}

# From mirp's prefixes to the family names of PyRadiomics and the paper.
FAMILY_NAMES = {
    "stat": "firstorder",
    "ih": "histogram",
    "cm": "glcm",
    "rlm": "glrlm",
    "szm": "glszm",
    "ngl": "gldm",
    "ngt": "ngtdm",
}
MIRP_FEATURE = re.compile(
    r"(?:log_s_(?P<sigma>\d+)\.0_|wavelet_coif1_(?P<bands>[lh]{3})_level_1_)?"
    rf"(?P<family>{'|'.join(FAMILY_NAMES)})_(?P<measure>.+?)(?:_(?:d1|3d|fbn)_.*)?"
)


def get_mirp_version() -> str:
    """Return mirp's version, or raise `LgmfError` if it is not installed."""
    try:
        return importlib.metadata.version("mirp")
    except importlib.metadata.PackageNotFoundError:
        fix = "Install LGMF with its `extract` extra."
        raise LgmfError(f"--radiomics needs mirp, which is not installed. {fix}") from None


def extract_radiomic_features(tissue_map: Path, scratch_directory: Path) -> dict[str, float]:
    """Compute the features of one grey- or white-matter map, with PyRadiomics-style names."""
    tissue = resample_to_mni_grid(tissue_map)
    mask = image.new_img_like(tissue, (tissue.get_fdata() > TISSUE_THRESHOLD).astype(np.uint8))
    # mirp reads voxel sizes only from files.
    with tempfile.TemporaryDirectory(dir=scratch_directory) as directory:
        tissue.to_filename(image_file := f"{directory}/tissue.nii")
        mask.to_filename(mask_file := f"{directory}/mask.nii")
        logging.disable(logging.INFO)  # mirp's log lines would interrupt the progress bar.
        try:
            (table,) = mirp.extract_features(image=image_file, mask=mask_file, **MIRP_SETTINGS)
        finally:
            logging.disable(logging.NOTSET)
    return {
        name: float(table[column].iloc[0])
        for column in table
        if (name := convert_feature_name(column))
    }


def resample_to_mni_grid(tissue_map: Path) -> nib.Nifti1Image:
    """Resample to a common MNI grid, since texture depends on voxel size and orientation.

    Raises:
        UnusableFileError: If the values are not those of a tissue map, or under 70% of the tissue
            volume is inside the MNI brain mask.
    """
    brain_mask = datasets.load_mni152_brain_mask(resolution=VOXEL_MM)
    original = nib.squeeze_image(open_image(tissue_map, dimension_count=3))
    voxels = np.nan_to_num(original.get_fdata(dtype=np.float32))
    if not TISSUE_THRESHOLD < voxels.max() <= MAX_TISSUE_VALUE:
        cause = (
            f"not a tissue map: its maximum is {voxels.max():g}, "
            f"outside ({TISSUE_THRESHOLD}, {MAX_TISSUE_VALUE}]"
        )
        raise UnusableFileError(tissue_map, cause, "Give a probability or modulated volume map")
    source = nib.Nifti1Image(voxels, original.affine)
    tissue: nib.Nifti1Image = image.resample_to_img(
        source, brain_mask, interpolation="linear", **RESAMPLING_OPTIONS
    )
    overlap_mask = (tissue.get_fdata() > TISSUE_THRESHOLD) & (brain_mask.get_fdata() > 0)
    volume_mm3 = (voxels > TISSUE_THRESHOLD).sum() * abs(np.linalg.det(original.affine))
    if overlap_mask.sum() * VOXEL_MM**3 < 0.7 * volume_mm3:
        cause = "over 30% of its tissue lies outside the MNI brain"
        raise UnusableFileError(tissue_map, cause, "Give the map that was normalised to MNI space")
    return tissue


def convert_feature_name(column: str) -> str | None:
    """Convert a mirp column name to image_family_measure, or return None if it is no feature."""
    match = MIRP_FEATURE.fullmatch(column)
    # With no offset configured, mirp's offset features duplicate the plain ones.
    if not match or match["measure"].endswith("_offset"):
        return None
    image_type = "original"
    if match["sigma"]:
        image_type = f"log-sigma-{match['sigma']}-mm"
    elif match["bands"]:
        image_type = f"wavelet-{match['bands'].upper()}"
    return f"{image_type}_{FAMILY_NAMES[match['family']]}_{match['measure'].replace('_', '-')}"
