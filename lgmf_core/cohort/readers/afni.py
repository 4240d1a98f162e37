"""The .netts files of AFNI's `3dNetCorr -ts_out`: one row per region, with an optional label."""

import re

import numpy as np

from lgmf_core.cohort.formats.matrices import Matrix, read_matrix
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.problems import Problems
from lgmf_core.cohort.readers.scan_file import ScanFile


class NettsFile(ScanFile):
    def is_recognised(self) -> bool:
        return self.path.suffix.lower() == ".netts"

    def is_scan(self) -> bool:
        return True

    def match_participants(self, participant_index: ParticipantIndex, stem: str) -> list[str]:
        """Match first without the atlas volume's index, such as _000, that 3dNetCorr appends."""
        matches = participant_index.search_name(re.sub(r"_0\d\d$", "", stem))
        return matches or participant_index.search_name(stem)

    def read_matrix(self, decimal_mark: str | None, problems: Problems) -> Matrix:
        # The parser has already dropped evenly spaced labels as an index column.
        values = read_matrix(self.path, decimal_mark).values.T
        labels = values[0]
        if (labels == labels.round()).all() and (np.diff(labels) > 0).all():
            return Matrix(values[1:], tuple(f"{label:.0f}" for label in labels))
        return Matrix(values)
