"""A private study's demographics baseline: how well age, sex or education alone ranks the groups.

Nothing is fitted, so the baseline can use every subject, at a twenty-fifth of the budget that the
same precision would cost on a held-out fifth. It runs before training, which spends the rest.
"""

import math

from lgmf_core.privacy.accounting import compose_mu_squared
from lgmf_core.protocol.messages import DemographicConcordanceQuery
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.stats.concordance import CONCORDANCE_SENSITIVITY, NoisedConcordance
from lgmf_core.stats.metrics import Z_95, Interval
from lgmf_server.aggregation.aggregator import MIN_MU_SQUARED, Aggregator
from lgmf_server.analyses import table_budget

LABEL = "demographics"
# Education is included if the predicted noise margin with three covariates is at most this.
MAX_MARGIN_WITH_EDUCATION = 0.1

type Demographics = dict[str, NoisedConcordance]


def query_demographics(aggregator: Aggregator, stage_config: StageConfig) -> Demographics | None:
    """Return each covariate's concordance, or None if the tables' budget is already spent."""
    plan = stage_config.plan
    allocator = table_budget.build_table_allocator(plan, "demographics")
    remaining_budget = plan.budget - compose_mu_squared(aggregator.journal.get_entries())
    is_stored = table_budget.read_stored_reply(aggregator, LABEL)
    if not is_stored and allocator(remaining_budget) < MIN_MU_SQUARED:
        return None
    noise_std = table_budget.predict_table_noise_std(plan, "demographics", CONCORDANCE_SENSITIVITY)
    max_weight = max(sum(plan.subject_counts), 1) / 4
    has_education = Z_95 * math.sqrt(3) * noise_std / max_weight <= MAX_MARGIN_WITH_EDUCATION
    query = DemographicConcordanceQuery(includes_education=has_education)
    sums = aggregator.aggregate_query(LABEL, stage_config, query, allocator)
    concordances = NoisedConcordance.from_release(
        sums.values, aggregator.get_noise_std(LABEL, stage_config)
    )
    return dict(zip(query.covariates, concordances, strict=True))


def estimate_best_auroc(demographics: Demographics) -> tuple[float, Interval]:
    """Estimate the highest AUROC of any covariate, in either direction, with a 95% interval.

    The null variance is subtracted, since the largest of several estimates is biased upwards.
    """
    estimates, lows, highs = [], [], []
    for concordance in demographics.values():
        auroc, (low, high) = concordance.estimate_auroc()
        estimates.append(math.sqrt(max((auroc - 0.5) ** 2 - concordance.null_variance, 0)))
        lows.append(max(low, 1 - high, 0.5))
        highs.append(max(high, 1 - low))
    return max(0.5 + max(estimates), *lows), (max(lows), max(highs))
