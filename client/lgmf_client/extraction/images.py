"""Find each participant's NIfTI images by pattern, and validate their headers."""

import logging
import math
import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import nibabel as nib

from lgmf_core.cohort.formats.filesystem import check_limit, walk_files
from lgmf_core.cohort.identifiers import RUN_MARKER
from lgmf_core.cohort.problems import UnusableFileError, format_items
from lgmf_core.support.errors import LgmfError

logger = logging.getLogger(__name__)

MAX_VOXELS = 100_000_000  # A head at 0.5 mm has 58 million.
MAX_VOLUMES = 50_000
# Explicit because nilearn's defaults differ between its versions.
RESAMPLING_OPTIONS = {"force_resample": True, "copy_header": True}


@dataclass(frozen=True)
class ImageFile:
    participant: str
    name: str  # The participant with any session and run, such as sub-01_ses-1_run-2.
    path: Path


def find_images(directory: Path, pattern: str, option: str) -> list[ImageFile]:
    """Find the NIfTI files that match a glob pattern.

    Args:
        directory: The directory to search, following symbolic links.
        pattern: A glob relative to `directory`, in which {id} matches the participant's identifier.
        option: The command-line option that set `pattern`, for error messages.

    Raises:
        LgmfError: If `pattern` is invalid, matches no image, or matches several images of one run.
    """
    if "{id}" not in pattern or Path(pattern).is_absolute():
        raise LgmfError(f"{option} {pattern}: give a path inside {directory} that contains {{id}}.")
    regex = _compile_glob(Path(pattern).as_posix())
    images_by_name = defaultdict(list)
    for path in sorted(walk_files(directory)):
        if not (path.suffix or path.exists()):
            logger.warning(
                f"{path}: a broken symbolic link, so it is skipped. Is its storage mounted?"
            )
        match = regex.fullmatch(path.relative_to(directory).as_posix())
        if match and path.name.endswith((".nii", ".nii.gz")):
            name = "_".join(dict.fromkeys([match["id"], *RUN_MARKER.findall(match[0])]))
            images_by_name[name].append(ImageFile(match["id"], name, path))
    if not images_by_name:
        raise LgmfError(
            f"{directory}: no image matches {pattern}. Give your files' pattern with {option}."
        )
    for name, images in images_by_name.items():
        if len(images) > 1:
            file_names = format_items((image.path.name for image in images), 3)
            raise LgmfError(
                f"{directory}: {name} has {file_names}. Narrow {option} to one of them."
            )
    return [image for (image,) in images_by_name.values()]


def open_image(path: Path, dimension_count: int) -> nib.Nifti1Image:
    """Open a NIfTI image, reading only its header.

    Raises:
        UnusableFileError: If the file is not readable as NIfTI, is too large, or does not have
            `dimension_count` axes longer than 1.
    """
    try:
        image = nib.load(path, keep_file_open=True)
    except (OSError, EOFError, nib.filebasedimages.ImageFileError) as error:
        raise UnusableFileError(path, f"not a readable image ({error})", "Copy it again") from None
    if not isinstance(image, nib.Nifti1Image):
        raise UnusableFileError(path, "not a NIfTI image", "Convert it to .nii or .nii.gz")
    check_limit(path, math.prod(image.shape[:3]), MAX_VOXELS, "voxels")
    check_limit(path, math.prod(image.shape[3:]), MAX_VOLUMES, "volumes")
    if sum(size > 1 for size in image.shape) != dimension_count:
        cause = f"has shape {image.shape}; expected a {dimension_count}-D image"
        raise UnusableFileError(path, cause, "Check that this is the right file")
    return image


def _compile_glob(pattern: str) -> re.Pattern[str]:
    """Translate a glob to a regex in which the first {id} is a group and later ones repeat it."""
    wildcards = {"**/": "(?:.*/)?", "*": "[^/]*", "?": "[^/]", "{id}": "(?P=id)"}
    parts = re.split(r"(\*\*/|\*|\?|\{id\})", pattern)
    expression = "".join(wildcards.get(part) or re.escape(part) for part in parts)
    return re.compile(expression.replace("(?P=id)", "(?P<id>[^/]+?)", 1))
