"""Whether a model works, judged from the 95% interval of its AUROC within sites."""

from enum import StrEnum

from lgmf_core.stats.metrics import Interval

CHANCE_AUROC = 0.5
MIN_USEFUL_AUROC = 0.6
# An interval with this half-width cannot contain both of the values above.
DECISIVE_MARGIN = (MIN_USEFUL_AUROC - CHANCE_AUROC) / 2


class Verdict(StrEnum):
    """Each value is stored in metrics.json, and completes the sentence "The model ..."."""

    WORKS = "works"
    DOES_NOT_WORK = "does not work"
    CANNOT_BE_JUDGED = "cannot be judged"


def classify_auroc_interval(interval: Interval | None) -> Verdict:
    """Return the verdict for the `interval` of an AUROC, which is None if there is no estimate."""
    if interval and interval[1] < MIN_USEFUL_AUROC:
        return Verdict.DOES_NOT_WORK
    return Verdict.WORKS if interval and interval[0] > CHANCE_AUROC else Verdict.CANNOT_BE_JUDGED


def explain_verdict(interval: Interval | None) -> str:
    """Return one sentence with the verdict for `interval` and its reason."""
    verdict = classify_auroc_interval(interval)
    reason = {
        Verdict.WORKS: f"its AUROC's interval is above chance ({CHANCE_AUROC:.2f})",
        Verdict.DOES_NOT_WORK: f"its AUROC's interval is below {MIN_USEFUL_AUROC:.2f}",
        Verdict.CANNOT_BE_JUDGED: (
            f"its AUROC's interval contains both chance ({CHANCE_AUROC:.2f}) and a useful value "
            f"({MIN_USEFUL_AUROC:.2f})"
        ),
    }[verdict]
    return f"The model {verdict}: {reason if interval else 'it has no AUROC within sites'}."
