"""Average a BOLD image within an atlas's regions, and regress out fMRIPrep's confounds."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import nibabel as nib
import numpy as np
import pandas as pd
from nilearn import image, signal
from nilearn.interfaces.fmriprep import load_confounds_strategy
from numpy.typing import NDArray
from scipy import sparse

from lgmf_client.extraction.images import RESAMPLING_OPTIONS, open_image
from lgmf_core.cohort.formats.filesystem import MAX_SCAN_COLUMNS, check_limit
from lgmf_core.cohort.problems import UnusableFileError
from lgmf_core.cohort.runs import MIN_TIME_POINTS
from lgmf_core.cohort.site_file import MAX_REPETITION_TIME_SECONDS

VOLUMES_PER_CHUNK = 32
# Explicit because nilearn's defaults differ between its versions.
SCRUBBING_OPTIONS = {"fd_threshold": 0.5, "std_dvars_threshold": 1.5, "scrub": 5}


@dataclass(frozen=True)
class AtlasImage:
    """An integer label image, with its non-zero labels in ascending order."""

    path: Path
    image: nib.Nifti1Image
    labels: list[int]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        source = nib.squeeze_image(open_image(path, dimension_count=3))
        voxels = np.nan_to_num(source.get_fdata())
        labels = np.unique(voxels.round())
        # NIfTI scale factors can leave labels slightly off integers.
        if np.abs(voxels - voxels.round()).max() > 0.01 or labels[0] < 0 or len(labels) < 3:
            cause = "not an atlas of two or more regions labelled with positive integers"
            raise UnusableFileError(path, cause, "Give a label image, with 0 for the background")
        check_limit(path, len(labels), MAX_SCAN_COLUMNS, "regions")
        label_image = nib.Nifti1Image(voxels.round().astype(np.int32), source.affine)
        return cls(path, label_image, [int(label) for label in labels if label])


def extract_regional_series(
    bold_path: Path, atlases: dict[str, AtlasImage], denoising: str
) -> dict[str, pd.DataFrame]:
    """Compute the denoised mean signal of every region.

    Returns:
        A [time, region] table per atlas, with NaN for regions that the scan does not cover.

    Raises:
        UnusableFileError: If the image or its confounds are unusable, or the scan covers under half
            of an atlas's regions.
    """
    scan = open_image(bold_path, dimension_count=4)
    confounds, retained_indices = _load_confounds(bold_path, denoising, volume_count=scan.shape[3])
    averaging = {name: _build_averaging_matrix(atlas, scan) for name, atlas in atlases.items()}
    chunks: dict[str, list[NDArray[np.float64]]] = {name: [] for name in atlases}
    # Decompression dominates the run time, so all atlases share one pass over the image.
    for start in range(0, scan.shape[3], VOLUMES_PER_CHUNK):
        volumes = np.asarray(scan.dataobj[..., start : start + VOLUMES_PER_CHUNK])
        voxels = np.nan_to_num(volumes.reshape(-1, volumes.shape[3], order="F"), posinf=0, neginf=0)
        for name, weights in averaging.items():
            chunks[name].append((weights @ voxels).T)

    tables = {}
    for name, atlas in atlases.items():
        means = np.concatenate(chunks[name])
        covered_mask = np.ptp(means, axis=0) > 0
        if covered_mask.mean() < 0.5:
            cause = (
                f"has signal in only {covered_mask.sum()} of {name}'s {len(covered_mask)} regions"
            )
            raise UnusableFileError(
                bold_path, cause, "Check that scan and atlas are both in MNI space"
            )
        # Amplitudes are informative, so the signals are centred but not standardised.
        cleaned = signal.clean(
            means - means.mean(axis=0),
            confounds=confounds,
            sample_mask=retained_indices,
            detrend=False,
            standardize=None,
            filter=False,
        )
        tables[name] = pd.DataFrame(np.where(covered_mask, cleaned, np.nan), columns=atlas.labels)
    return tables


def read_scan_metadata(bold_path: Path) -> dict[str, float]:
    """Read `RepetitionTime` (s) and `MeanFramewiseDisplacement` (mm), where they are recorded."""
    metadata = {}
    sidecar = bold_path.with_name(bold_path.name.split(".nii")[0] + ".json")
    seconds = json.loads(sidecar.read_bytes()).get("RepetitionTime") if sidecar.is_file() else None
    header = open_image(bold_path, dimension_count=4).header
    # Many tools write a placeholder time step of 1 without a unit, which is ignored.
    seconds_per_unit = {"sec": 1, "msec": 0.001}.get(header.get_xyzt_units()[1], 0)
    seconds = seconds or float(header.get_zooms()[3]) * seconds_per_unit
    if 0 < seconds <= MAX_REPETITION_TIME_SECONDS:
        metadata["RepetitionTime"] = round(seconds, 4)
    for table_path in find_confound_tables(bold_path):
        displacement = pd.read_csv(table_path, sep="\t").get("framewise_displacement")
        if displacement is not None and displacement.notna().any():
            metadata["MeanFramewiseDisplacement"] = round(float(displacement.mean()), 6)
    return metadata


def find_confound_tables(bold_path: Path) -> list[Path]:
    """Find the image's confounds tables, under fMRIPrep's current and legacy names."""
    prefix = bold_path.name.split("_space-")[0].split("_desc-")[0]
    names = (f"{prefix}_desc-confounds_{suffix}.tsv" for suffix in ("timeseries", "regressors"))
    return [path for path in map(bold_path.with_name, names) if path.is_file()]


def get_denoising_options(denoising: str) -> dict[str, object]:
    """Convert a `--denoising` choice to arguments of nilearn's `load_confounds_strategy`."""
    strategy, _, gsr_suffix = denoising.partition("+")
    options: dict[str, object] = {"denoise_strategy": strategy}
    options |= {"global_signal": "basic"} if gsr_suffix else {}
    return options | (SCRUBBING_OPTIONS if strategy == "scrubbing" else {})


def _load_confounds(bold_path: Path, denoising: str, volume_count: int) -> tuple[Any, Any]:
    """Return the regressors (None for none) and the retained volumes' indices (None for all)."""
    if denoising == "none":
        return None, None
    if not find_confound_tables(bold_path):
        fix = "Copy it there, or use --denoising none if the image is already denoised"
        raise UnusableFileError(bold_path, "no fMRIPrep confounds table beside it", fix)
    # nilearn uses only the file's name, and expects it to end in .gz.
    name = f"{str(bold_path).removesuffix('.gz')}.gz"
    confounds, retained_indices = load_confounds_strategy(name, **get_denoising_options(denoising))
    if len(confounds) != volume_count:
        cause = f"has {volume_count} volumes, but its confounds table has {len(confounds)} rows"
        raise UnusableFileError(bold_path, cause, "Use the image that fMRIPrep wrote, untrimmed")
    retained_count = volume_count if retained_indices is None else len(retained_indices)
    if retained_count - confounds.shape[1] < MIN_TIME_POINTS:
        cause = f"{retained_count} usable volumes are too few for {confounds.shape[1]} confounds"
        raise UnusableFileError(
            bold_path, cause, "Choose a --denoising with fewer regressors, or exclude this scan"
        )
    return confounds, retained_indices


def _build_averaging_matrix(atlas: AtlasImage, scan: nib.Nifti1Image) -> sparse.csr_array:
    """Build the [region, voxel] matrix that averages each region, on the scan's grid."""
    try:
        resampled = image.resample_img(
            atlas.image, scan.affine, scan.shape[:3], interpolation="nearest", **RESAMPLING_OPTIONS
        )
        labels = np.asarray(resampled.dataobj).ravel(order="F")
    except image.resampling.BoundingBoxError:  # The scan is entirely outside the atlas.
        labels = np.zeros(np.prod(scan.shape[:3]))
    voxel_indices = np.flatnonzero(labels)
    region_indices = np.searchsorted(atlas.labels, labels[voxel_indices])
    weights = 1 / np.bincount(region_indices)[region_indices]
    return sparse.csr_array(
        (weights, (region_indices, voxel_indices)), shape=(len(atlas.labels), len(labels))
    )
