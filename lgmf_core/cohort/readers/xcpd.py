"""XCP-D's time series, with motion and interpolated volumes in companion tables."""

import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lgmf_core.cohort.formats.filesystem import MAX_SERIES_BYTES
from lgmf_core.cohort.formats.matrices import SERIES_MISSING_MARKERS, Matrix
from lgmf_core.cohort.formats.numerals import parse_numbers
from lgmf_core.cohort.formats.tables import read_tables
from lgmf_core.cohort.problems import Problems, UnusableFileError
from lgmf_core.cohort.readers.bids import BidsFile

# `--output-layout multiverse` appends a hash of the settings to each column's name.
HASH_SUFFIX = re.compile(r"_hash-[^_]+$")
OUTLIER_SUFFIXES = ("_outliers.tsv",)
QC_SUFFIXES = ("_qc.tsv", "_qc.csv")
MOTION_SUFFIXES = ("_motion.tsv", "_desc-confounds_timeseries.tsv")  # The second is fMRIPrep's.
# In order of preference. If motion was filtered, XCP-D itself uses the filtered displacement.
FD_COLUMNS = ("mean_fd", "meanFD", "framewise_displacement_filtered", "framewise_displacement")


class XcpdFile(BidsFile):
    def is_recognised(self) -> bool:
        return super().is_recognised() and bool("hash" in self.entities or self._find_tables())

    def find_companion_files(self) -> list[Path]:
        return super().find_companion_files() + self._find_tables()

    def read_matrix(self, decimal_mark: str | None, problems: Problems) -> Matrix:
        matrix = super().read_matrix(decimal_mark, problems)
        values = matrix.values.copy()
        for path in self.find_recording_file(*OUTLIER_SUFFIXES):
            outlier_mask = _read_displacement(path, problems) > 0
            if len(outlier_mask) == len(values):
                values[outlier_mask] = np.nan
            elif (~outlier_mask).sum() != len(values):  # linc mode has already removed outliers.
                cause = f"has {len(values)} rows, but {path.name} has {len(outlier_mask)}"
                raise UnusableFileError(self.path, cause, "Copy both from one run of XCP-D")
        return Matrix(values, tuple(HASH_SUFFIX.sub("", name) for name in matrix.names))

    def read_metadata(self, problems: Problems) -> dict[str, float]:
        metadata = super().read_metadata(problems)
        for path in (
            *self.find_recording_file(*QC_SUFFIXES),
            *self.find_recording_file(*MOTION_SUFFIXES),
        ):
            with problems.collect_errors():
                if np.isfinite(displacement := _read_displacement(path, problems)).any():
                    return metadata | {"mean_fd": float(np.nanmean(displacement))}
        return metadata

    def _find_tables(self) -> list[Path]:
        return [
            path
            for suffixes in (OUTLIER_SUFFIXES, QC_SUFFIXES, MOTION_SUFFIXES)
            for path in self.find_recording_file(*suffixes)
        ]


def _read_displacement(path: Path, problems: Problems) -> NDArray[np.float64]:
    """Read the first of `FD_COLUMNS` that the table has, or return an empty array."""
    (table,) = read_tables(
        path, lambda cell: HASH_SUFFIX.sub("", cell) in FD_COLUMNS, MAX_SERIES_BYTES, problems
    )
    header = [HASH_SUFFIX.sub("", name) for name in table.header]
    columns = [header.index(name) for name in FD_COLUMNS if name in header]
    return parse_numbers(table.cells[:, columns[:1]].ravel(), SERIES_MISSING_MARKERS, None)[0]
