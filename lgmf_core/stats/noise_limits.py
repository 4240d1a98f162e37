"""The largest noise at which a private statistic is reported.

Each limit applies to a *noise margin*: the half-width of a 95% interval that has only the DP noise.
A statistic above its limit is withheld, with the cohort size that would bring it within the limit.
"""

import math

MAX_AUROC_MARGIN = 0.3
MAX_PROPORTION_MARGIN = 0.2
MAX_MEAN_MARGIN = 0.07  # As a fraction of the column's range: 5.6 years of age.
MAX_COHENS_D_MARGIN = 0.7


def estimate_required_subjects(subject_count: int, margin: float, max_margin: float) -> int:
    """Return the cohort size at which `margin`, which falls as 1 / size, reaches `max_margin`."""
    return round_up_count(max(subject_count * margin / max_margin, subject_count + 1))


def round_up_count(subject_count: float) -> int:
    """Round a positive `subject_count` up to two significant digits, and to a multiple of ten."""
    step = int(10 ** max(math.floor(math.log10(subject_count)) - 1, 1))
    return math.ceil(subject_count / step) * step


def describe_withheld(required_count: int) -> str:
    """Return the note that replaces a withheld statistic."""
    return f"withheld: needs about {required_count:,} subjects"
