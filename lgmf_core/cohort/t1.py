"""Read the T1 slices that `lgmf-client extract --t1` writes to a site's `t1` directory."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.problems import Problems, UnusableFileError

SLICES_SHAPE = (5, 80, 96)  # [axial slice, left to right, posterior to anterior]
# Values are differences from the template, in units of the brain's mean intensity.
MAX_SLICE_VALUE = 10

type Slices = NDArray[np.float16]


def read_slices(path: Path) -> Slices:
    """Read one participant's slices, of shape `SLICES_SHAPE`.

    Raises:
        UnusableFileError: If the file is unreadable, or has another shape, type or range.
    """
    fix = "Delete it and run `lgmf-client extract --t1` again"
    try:
        array = np.lib.format.open_memmap(path, "r")  # Reads only the header, whatever the size.
    except OSError, ValueError:
        raise UnusableFileError(path, "not readable as T1 slices", fix) from None
    if (
        array.shape != SLICES_SHAPE
        or array.dtype.kind != "f"
        or not (abs(array) <= MAX_SLICE_VALUE).all()
    ):
        raise UnusableFileError(path, "not the T1 slices that LGMF extracts", fix)
    return np.array(array, dtype=np.float16)


def match_slices(
    paths: list[Path], participant_index: ParticipantIndex, problems: Problems
) -> dict[str, Path]:
    """Map participants to their valid slice files. T1 is optional, so other files are excluded."""
    files: dict[str, Path] = {}
    for path in paths:
        matches = participant_index.search_name(path.stem)
        if len(matches) != 1:
            problems.add_exclusion(path, "its name holds no single participant_id", "Rename it")
        elif matches[0] in files:
            problems.add_exclusion(path, f"a second T1 image of {matches[0]}", "Keep one of them")
        else:
            try:
                read_slices(path)
                files[matches[0]] = path
            except UnusableFileError as error:
                problems.add_exclusion(path, error.problem.cause, error.problem.fix)
    return files
