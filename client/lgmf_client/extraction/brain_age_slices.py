"""Resample a T1 image to the axial slices that the brain-age encoder takes as input."""

from functools import cache
from pathlib import Path

import nibabel as nib
import numpy as np
from nilearn import datasets, image
from numpy.typing import NDArray

from lgmf_client.extraction.images import RESAMPLING_OPTIONS, open_image
from lgmf_core.cohort.problems import UnusableFileError
from lgmf_core.cohort.t1 import MAX_SLICE_VALUE, SLICES_SHAPE, Slices

PIXEL_MM = 2
# Maps array indices to MNI millimetres. The slices are 12 mm apart, from the hippocampus at
# z = −16 to the roof of the ventricles at z = 32.
SLICE_AFFINE = np.array(
    [[0, PIXEL_MM, 0, -79], [0, 0, PIXEL_MM, -112], [12, 0, 0, -16], [0, 0, 0, 1]]
)
MIN_TEMPLATE_CORRELATION = 0.3


def extract_t1_slices(path: Path) -> Slices:
    """Compute image / mean(image) − template / mean(template) within the MNI brain mask.

    Returns:
        Shape `SLICES_SHAPE`, clipped to ±`MAX_SLICE_VALUE`. The skull and the face are zero.

    Raises:
        UnusableFileError: If the image is unreadable, or its correlation with the MNI T1 template
            is below `MIN_TEMPLATE_CORRELATION`.
    """
    t1_image = nib.squeeze_image(open_image(path, dimension_count=3))
    template, brain_mask = _load_template()
    try:
        slices = _resample_to_slices(t1_image).clip(min=0)
    except image.resampling.BoundingBoxError:  # The image is entirely outside the slices.
        slices = np.zeros(SLICES_SHAPE, np.float32)
    voxels, template_voxels = slices[brain_mask], template[brain_mask]
    if not voxels.std() or np.corrcoef(voxels, template_voxels)[0, 1] < MIN_TEMPLATE_CORRELATION:
        fix = "Give the T1-weighted image that was normalised to MNI space"
        raise UnusableFileError(path, "does not look like the MNI T1 template", fix)
    # Anatomy common to all brains would dominate individual differences and slow convergence.
    difference = slices / voxels.mean() - template / template_voxels.mean()
    return np.asarray(
        (difference * brain_mask).clip(-MAX_SLICE_VALUE, MAX_SLICE_VALUE), dtype=np.float16
    )


@cache
def _load_template() -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    brain_mask = _resample_to_slices(datasets.load_mni152_brain_mask()) > 0.5
    return _resample_to_slices(datasets.load_mni152_template()), brain_mask


def _resample_to_slices(source: nib.Nifti1Image) -> NDArray[np.float32]:
    voxels = np.nan_to_num(source.get_fdata(dtype=np.float32), posinf=0, neginf=0)
    # Smoothing to the pixel size prevents aliasing of a high-resolution image's noise.
    smoothed = image.smooth_img(nib.Nifti1Image(voxels, source.affine), PIXEL_MM)
    return np.asarray(
        image.resample_img(
            smoothed, SLICE_AFFINE, SLICES_SHAPE, interpolation="linear", **RESAMPLING_OPTIONS
        ).dataobj
    )
