"""DPABI's ROISignals files, including REST-meta-MDD's, which concatenate several atlases."""

import re
from pathlib import Path

from lgmf_core.cohort.readers.scan_file import ScanFile

SERIES_PREFIX = "ROISignals_"
MATRIX_PREFIX = "ROICorrelation"
AUXILIARY_PREFIXES = ("ROI_OrderKey", "ROI_CenterOfMass")
REST_META_MDD_SUBJECT = re.compile(r"(S\d+)-[12]-\d{4}")  # S<site>-<group>-<number>
REST_META_MDD_COLUMNS = {"aal": "1-116", "ho": "117-228", "cc200": "229-428"}


class DpabiFile(ScanFile):
    def is_recognised(self) -> bool:
        return self.path.name.startswith((SERIES_PREFIX, MATRIX_PREFIX, *AUXILIARY_PREFIXES))

    def is_scan(self) -> bool:
        """Reject the copies that DPABI writes: a .txt of each .mat, and Fisher's z of a matrix."""
        path = self.path
        originals = {path.with_suffix(".mat"), path.with_name(path.name.replace("_FisherZ", ""))}
        is_copy = any(map(Path.exists, originals - {path}))
        prefix = MATRIX_PREFIX if path.parent.parent.name == "connectivity" else SERIES_PREFIX
        return super().is_scan() and path.name.startswith(prefix) and not is_copy

    def get_atlas_columns(self, atlas_directory: str | None) -> dict[str, str | None]:
        if not REST_META_MDD_SUBJECT.fullmatch(self.path.stem.removeprefix(SERIES_PREFIX)):
            return super().get_atlas_columns(atlas_directory)
        name = (atlas_directory or self.path.parent.name).lower()
        if name in REST_META_MDD_COLUMNS:
            return {name: REST_META_MDD_COLUMNS[name]}
        return dict(REST_META_MDD_COLUMNS)
