"""BIDS derivatives, such as those of giga_connectome and `lgmf-client extract`."""

import math
import re
from pathlib import Path
from typing import Any

from lgmf_core.cohort.formats.sidecars import read_sidecar
from lgmf_core.cohort.problems import Problems
from lgmf_core.cohort.readers.scan_file import ScanFile
from lgmf_core.cohort.site_file import MAX_REPETITION_TIME_SECONDS

# A label may contain a dot, as giga_connectome's desc-denoiseScrubbing.5 does.
ENTITY = re.compile(r"(?:^|_)([a-z]+)-([^_]+(?=_)|[^_.]+(?:\.\d+\b)?)")
# The entities that identify a recording. All others describe its processing.
RECORDING_ENTITIES = ("sub", "ses", "task", "acq", "ce", "rec", "dir", "run", "echo")


def parse_bids_entities(name: str) -> dict[str, str]:
    """Parse a name such as sub-01_task-rest_bold.nii into {"sub": "01", "task": "rest"}."""
    return dict(ENTITY.findall(name))


class BidsFile(ScanFile):
    def is_recognised(self) -> bool:
        """Accept *_timeseries files, and others with a sidecar unless they are atlas outputs."""
        return self.path.stem.endswith("_timeseries") or (
            not self.entities.keys() & {"seg", "atlas"} and self.path.with_suffix(".json").is_file()
        )

    def is_scan(self) -> bool:
        return super().is_scan() and self.entities.get("desc") != "confounds"

    @property
    def entities(self) -> dict[str, str]:
        return parse_bids_entities(self.path.name)

    def infer_atlas_name(self) -> str | None:
        return self.entities.get("seg") or self.entities.get("atlas") or super().infer_atlas_name()

    def find_companion_files(self) -> list[Path]:
        """Return the sidecars that apply under BIDS inheritance, with the most specific last."""
        entities = self.entities.items()
        # Without `sub`, the entities cannot distinguish one participant's sidecar from another's.
        if "sub" not in self.entities or not self.path.stem.endswith("_timeseries"):
            return list(filter(Path.is_file, [self.path.with_suffix(".json")]))
        sidecars = [
            path
            for path in self.siblings
            if path.name.endswith("_timeseries.json")
            and parse_bids_entities(path.name).items() <= entities
        ]
        return [
            *self.find_recording_file("_bold.json"),
            *sorted(sidecars, key=lambda path: len(path.name)),
        ]

    def find_recording_file(self, *suffixes: str) -> list[Path]:
        """Return the first sibling of the same recording that ends in one of `suffixes`, or []."""
        entities = self.entities

        def is_same_recording(path: Path) -> bool:
            other_entities = parse_bids_entities(path.name)
            keys = (*RECORDING_ENTITIES, *{"hash"} & other_entities.keys())
            return all(other_entities.get(key) == entities.get(key) for key in keys)

        siblings = self.siblings if "sub" in entities else ()
        return [
            path for path in siblings if path.name.endswith(suffixes) and is_same_recording(path)
        ][:1]

    def read_metadata(self, problems: Problems) -> dict[str, float]:
        fields: dict[str, Any] = {}
        for path in self.find_companion_files():
            if path.suffix == ".json":
                fields |= read_sidecar(path, problems)
        numbers = {key: value for key, value in fields.items() if type(value) in (int, float)}
        repetition_time, mean_fd = self.parse_sidecar_fields(numbers)
        metadata = {}
        if 0 < repetition_time <= MAX_REPETITION_TIME_SECONDS:
            metadata["repetition_time"] = round(repetition_time, 4)
        if 0 <= mean_fd < math.inf:
            metadata["mean_fd"] = mean_fd
        return metadata

    def parse_sidecar_fields(self, fields: dict[str, float]) -> tuple[float, float]:
        """Return the repetition time (s) and mean framewise displacement (mm), NaN if absent."""
        seconds = fields.get("RepetitionTime", 1 / (fields.get("SamplingFrequency") or math.nan))
        return seconds, fields.get("MeanFramewiseDisplacement", fields.get("FDMean", math.nan))
