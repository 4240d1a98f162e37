"""The tables of ENIGMA's protocols, such as LandRvolumes.csv and CorticalMeasuresENIGMA_*.csv."""

import re

FAILED_QC_MARKER = "x"  # Marks a measure that failed quality control.
MEASURE = re.compile(
    r"[LR](LatVent|thal|caud|put|pal|hippo|amyg|accumb|Thickness|SurfArea)|ICV"
    r"|[LR]_[a-z]+_(thickavg|surfavg)",
    re.IGNORECASE,
)


def is_volumetry_measure(name: str) -> bool:
    return bool(MEASURE.fullmatch(name))
