"""The structures of FSL's FIRST, and the tissue totals of SPM and CAT12."""

import re

# WM alone is excluded, because it could also be a working-memory score.
MEASURE = re.compile(r"[LR]_(Thal|Caud|Puta|Pall|Hipp|Amyg|Accu)|BrStem|TIV|GMV|WMV", re.IGNORECASE)


def is_volumetry_measure(name: str) -> bool:
    return bool(MEASURE.fullmatch(name))
