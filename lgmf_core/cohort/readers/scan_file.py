"""The reader of a generic scan file, and the base class of the pipeline-specific readers."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from lgmf_core.cohort.aliases import ATLAS_REGION_COUNTS
from lgmf_core.cohort.formats import matrices
from lgmf_core.cohort.formats.matrices import Matrix
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.problems import Problems

AUXILIARY_SUFFIXES = ("_motion", "_outliers", "_qc", "_design", "_relmat", "_matrix")


@dataclass(frozen=True, eq=False)
class ScanFile:
    """A file that may contain one run.

    Attributes:
        siblings: The files in the same directory whose names are equal up to the first `_`.
    """

    path: Path
    siblings: Sequence[Path] = ()

    def is_recognised(self) -> bool:
        """Return whether this class is the reader for `path`."""
        return True

    def is_scan(self) -> bool:
        """Return whether the file is a scan, and not one of the pipeline's auxiliary outputs."""
        is_auxiliary = self.path.stem.endswith(AUXILIARY_SUFFIXES) and any(
            path.stem.endswith("_timeseries") for path in self.siblings
        )
        return self.path.suffix.lower() in matrices.SUFFIXES and not is_auxiliary

    def get_atlas_columns(self, atlas_directory: str | None) -> dict[str, str | None]:
        """Map each atlas in the file to its column range, such as "1-116", or None for all columns.

        Args:
            atlas_directory: The name of the atlas's directory, or None outside the standard layout.
        """
        name = atlas_directory or self.infer_atlas_name()
        return {name.lower(): None} if name else {}

    def infer_atlas_name(self) -> str | None:
        """Infer the atlas from the path of a file outside the standard layout."""
        return (
            self.path.parent.name if self.path.parent.name.lower() in ATLAS_REGION_COUNTS else None
        )

    def match_participants(self, participant_index: ParticipantIndex, stem: str) -> list[str]:
        """Return the identifiers in `stem`, which is the file's stem without the atlas's name."""
        return participant_index.search_name(stem)

    def find_companion_files(self) -> list[Path]:
        """Return every other file that `read_matrix` or `read_metadata` may open."""
        return []

    def read_matrix(self, decimal_mark: str | None, problems: Problems) -> Matrix:
        """Read a [time, column] matrix, with a row of NaN for each censored volume."""
        return matrices.read_matrix(self.path, decimal_mark)

    def select_atlas_regions(self, atlas: str, matrix: Matrix) -> Matrix:
        """Select the columns of `atlas`, if the format records each column's atlas."""
        return matrix

    def read_metadata(self, problems: Problems) -> dict[str, float]:
        """Read `repetition_time` (s) and `mean_fd` (mm), where the pipeline recorded them."""
        return {}
