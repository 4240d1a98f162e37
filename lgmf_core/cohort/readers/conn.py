"""CONN's ROI_Subject001_Condition000.mat files, whose cell arrays hold all of a project's ROIs."""

import re

import numpy as np
lazy from scipy.io import loadmat

from lgmf_core.cohort.formats.matrices import Matrix, check_matrix_size, translate_array_errors
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, UnusableFileError, format_items
from lgmf_core.cohort.readers.scan_file import ScanFile

FILE_NAME_PATTERN = re.compile(r"ROI_(Subject\d+)_(Condition|Session)\d+\.mat")
BUILT_IN_NETWORKS = "networks"


class ConnFile(ScanFile):
    def is_recognised(self) -> bool:
        return bool(FILE_NAME_PATTERN.fullmatch(self.path.name))

    def is_scan(self) -> bool:
        """Reject Session files, which contain the signals before denoising."""
        return "_Condition" in self.path.name

    def infer_atlas_name(self) -> str:
        return "atlas"

    def match_participants(self, participant_index: ParticipantIndex, stem: str) -> list[str]:
        """Match exactly: CONN numbers subjects as they are added, so Subject001 is not sub-001."""
        return participant_index.match_exactly(self.path.name.split("_")[1])

    def read_matrix(self, decimal_mark: str | None, problems: Problems) -> Matrix:
        with translate_array_errors(self.path):
            variables = loadmat(self.path, variable_names=["names", "data"])
            cells = zip(variables["names"].ravel(), variables["data"].ravel(), strict=True)
            # A cell's first column is the mean signal. Later columns are principal components.
            signals = {str(name.item()): values[:, 0] for name, values in cells if values.size}
            values = np.column_stack(list(signals.values())).astype(np.float64)
        check_matrix_size(self.path, *values.shape)
        return Matrix(values, tuple(signals))

    def select_atlas_regions(self, atlas: str, matrix: Matrix) -> Matrix:
        """Select by name: regions are <atlas>.<region>, and tissues and effects have no dot."""
        prefixes = [name.partition(".")[0].lower() if "." in name else "" for name in matrix.names]
        atlases = sorted(set(prefixes) - {""})
        candidates = (
            [atlas] if atlas in atlases else sorted(set(atlases) - {BUILT_IN_NETWORKS}) or atlases
        )
        if len(candidates) != 1:
            cause = (
                f"contains the atlases {format_items(atlases) or 'of no name'}, "
                f"and none is called {atlas}"
            )
            raise UnusableFileError(
                self.path,
                cause,
                f"Name the directory after one of them, or write {SETTING_PLACEHOLDER}",
                atlases={name: {"files": str(self.path.parent)} for name in candidates[:1]},
            )
        return matrix.select_columns(
            [index for index, prefix in enumerate(prefixes) if prefix == candidates[0]]
        )
