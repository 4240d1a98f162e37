"""HALFpipe's time series, whose sidecars store the repetition time as SamplingFrequency."""

import math

from lgmf_core.cohort.readers.bids import BidsFile


class HalfpipeFile(BidsFile):
    def is_recognised(self) -> bool:
        return super().is_recognised() and "feature" in self.entities

    def parse_sidecar_fields(self, fields: dict[str, float]) -> tuple[float, float]:
        seconds = fields.get("SamplingFrequency", math.nan)
        return super().parse_sidecar_fields({"RepetitionTime": seconds} | fields)
