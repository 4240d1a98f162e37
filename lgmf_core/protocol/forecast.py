"""Forecast a private study's AUROC from public numbers, before any budget is spent.

Both curves are functions of the signal-to-noise ratio (SNR): training subjects divided by the σ of
a full-budget release. They are fitted to subsets of ABIDE, so they apply to a diagnosis whose
effect size is similar to that of autism there.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from lgmf_core.features.splits import HOLDOUT_FOLD_COUNT
from lgmf_core.protocol.messages import UNIT_VECTOR_SENSITIVITY
from lgmf_core.protocol.plan import Plan
from lgmf_core.study import Split

COMPONENTS_AT_500, MIN_COMPONENTS = 17, 10  # 500 is the SNR.
NEAR_CHANCE_AUROC = 0.60
# A local baseline scores about 0.70, which the global model must exceed by more than its error.
TARGET_AUROC = 0.72


class SaturationCurve(NamedTuple):
    """y = asymptote · snr² / (snr² + half_saturation²)."""

    asymptote: float
    half_saturation: float

    def compute_value(self, snr: float) -> float:
        return self.asymptote * snr**2 / (snr**2 + self.half_saturation**2)

    def compute_inverse(self, value: float) -> float:
        return self.half_saturation * math.sqrt(value / (self.asymptote - value))


GLOBAL_AUROC_CURVE = SaturationCurve(0.245, 140)  # AUROC − 0.5
PERSONALISED_GAIN_CURVE = SaturationCurve(0.075, 500)


class ExpectedUtility(NamedTuple):
    """The numbers of a forecast.

    Attributes:
        global_auroc: The global model's within-site AUROC.
        personalised_gain: The personalised model's AUROC minus the local baseline's.
        min_subject_count: The cohort size at which `global_auroc` is `NEAR_CHANCE_AUROC`.
        target_subject_count: The cohort size at which it is `TARGET_AUROC`.
    """

    global_auroc: float
    personalised_gain: float
    min_subject_count: int
    target_subject_count: int


class Forecast(NamedTuple):
    """`text` states the expected AUROC and the required cohort size."""

    text: str
    is_near_chance: bool


def choose_component_count(plan: Plan, subject_count: float) -> int:
    """Scale the component count with √SNR, because noise grows with the number of pairs."""
    snr = subject_count / plan.compute_total_noise_std(UNIT_VECTOR_SENSITIVITY, plan.budget)
    return max(round(COMPONENTS_AT_500 * (snr / 500) ** 0.5), MIN_COMPONENTS)


def estimate_utility(plan: Plan, subject_counts: Sequence[float]) -> ExpectedUtility:
    """Evaluate both curves for a private `plan` and each site's number of diagnosed subjects."""
    evaluation, total_count = plan.study.evaluation, sum(subject_counts)
    fold_counts = {
        Split.HOLDOUT: HOLDOUT_FOLD_COUNT,
        Split.CV: evaluation.folds,
        Split.NONE: math.inf,
    }
    training_fraction = 1 - 1 / fold_counts.get(evaluation.split, max(len(subject_counts), 2))
    noise_std = plan.compute_total_noise_std(UNIT_VECTOR_SENSITIVITY, plan.budget)
    snr_per_subject = training_fraction / noise_std
    snr = snr_per_subject * total_count
    # A site gains only from the subjects of other sites.
    remote_fraction = 1 - sum(count**2 for count in subject_counts) / max(total_count, 1) ** 2
    min_count, target_count = (
        10 * math.ceil(GLOBAL_AUROC_CURVE.compute_inverse(auroc - 0.5) / snr_per_subject / 10)
        for auroc in (NEAR_CHANCE_AUROC, TARGET_AUROC)
    )
    return ExpectedUtility(
        global_auroc=0.5 + GLOBAL_AUROC_CURVE.compute_value(snr),
        personalised_gain=remote_fraction**2 * PERSONALISED_GAIN_CURVE.compute_value(snr),
        min_subject_count=min_count,
        target_subject_count=target_count,
    )


def build_forecast(plan: Plan) -> Forecast | None:
    """Describe the expected utility, or return None if the plan trains no private model.

    A proposal has no subject counts yet, so its forecast gives only the required cohort sizes.
    """
    if not plan.budget or "classification" not in plan.study.analyses:
        return None
    epsilon_text, total_count = f"ε = {plan.study.epsilon:g}", sum(plan.subject_counts)
    utility = estimate_utility(plan, plan.subject_counts or [0] * plan.site_count)
    requirement = (
        f"about {utility.target_subject_count:,} people in all would be enough for the global "
        "model to beat a local baseline"
    )
    if not plan.subject_counts:
        text = (
            f"At {epsilon_text}, {requirement}. With under {utility.min_subject_count:,} it would "
            "be near chance."
        )
        return Forecast(text, is_near_chance=False)
    is_near_chance = utility.global_auroc < NEAR_CHANCE_AUROC
    if total_count >= utility.target_subject_count:
        summary = f"The cohort's {total_count:,} people are enough for {epsilon_text}"
    else:
        size = "too small" if is_near_chance else "small"
        summary = (
            f"The cohort is {size} for {epsilon_text}: it has {total_count:,}, and {requirement}"
        )
    return Forecast(
        f"{summary}. Going by ABIDE, where a local baseline has an AUROC of about 0.70, expect "
        f"{utility.global_auroc:.2f} from the global model"
        f"{', which is near chance' * is_near_chance}, and a personalised model to gain "
        f"{utility.personalised_gain:.2f} over the local baseline.",
        is_near_chance,
    )
