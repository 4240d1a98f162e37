"""The Preprocessed Connectomes Project's files, such as Pitt_0050003_rois_aal.1D."""

from lgmf_core.cohort.readers.scan_file import ScanFile


class AbideFile(ScanFile):
    def is_recognised(self) -> bool:
        return "_rois_" in self.path.stem and self.infer_atlas_name().isalnum()

    def infer_atlas_name(self) -> str:
        return self.path.stem.rpartition("_rois_")[2]
