"""Time `lgmf-client extract` on synthetic BOLD images of two sizes."""

import tempfile
from pathlib import Path

import nibabel
import numpy as np
from nilearn.datasets import load_mni152_brain_mask

from everything import CLIENT, print_timing, time_command

SIZES = {"small": (4, 100), "large": (2, 200)}  # Voxel size in mm, and volume count.


def main():
    rng = np.random.default_rng(0)
    for name, (resolution, volume_count) in SIZES.items():
        mask_image = load_mni152_brain_mask(resolution)
        brain_mask = mask_image.get_fdata() > 0
        labels = np.zeros(brain_mask.shape, np.int16)
        labels[brain_mask] = 1 + np.arange(brain_mask.sum()) * 116 // brain_mask.sum()
        bold = np.zeros((*brain_mask.shape, volume_count), np.int16)
        bold[brain_mask] = rng.integers(900, 1100, (brain_mask.sum(), volume_count))
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory = Path(temporary_directory)
            (directory / "images").mkdir()
            nibabel.Nifti1Image(labels, mask_image.affine).to_filename(directory / "atlas.nii.gz")
            nibabel.Nifti1Image(bold, mask_image.affine).to_filename(
                directory / "images" / "sub-01.nii.gz"
            )
            options = ["--atlas", f"slabs={directory / 'atlas.nii.gz'}", "--denoising", "none"]
            options += ["--bold", "{id}.nii.gz", "--out", directory / "site"]
            seconds, gigabytes, _ = time_command(CLIENT, "extract", directory / "images", *options)
        print_timing(
            f"extract, {name}: {resolution} mm, {volume_count} volumes", seconds, gigabytes
        )


if __name__ == "__main__":
    main()
