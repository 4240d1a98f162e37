"""Allocate part of a private study's budget to the releases that describe all of its subjects.

Every choice here depends only on the plan, which is public.
"""

import math
from collections.abc import Iterable
from typing import Literal

from lgmf_core.features.yeo_networks import NetworkPairs
from lgmf_core.protocol.messages import MatchedPairsQuery
from lgmf_core.protocol.plan import Plan
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.stats.matched_pairs import predict_noise_margin
from lgmf_core.stats.noise_limits import MAX_COHENS_D_MARGIN, estimate_required_subjects
from lgmf_server.aggregation.aggregator import Aggregator, BudgetAllocator

type TableName = Literal["participants", "effects", "demographics"]

# The tables' fraction of the budget if the study also trains a model. Otherwise they have it all.
TABLE_BUDGET_FRACTION = 0.04
# The tables' relative weights, in execution order.
TABLE_WEIGHTS: dict[TableName, float] = {"participants": 1, "effects": 3, "demographics": 1}
# The fraction that one attempt spends. The rest is for a retry, or else for the next analysis.
ATTEMPT_FRACTION = 0.9
# A statistic is queried only if its predicted noise margin is within this fraction of its limit.
PLANNING_FRACTION = 0.85


def build_table_allocator(plan: Plan, table: TableName) -> BudgetAllocator:
    """Return a function from the remaining μ² to the μ² that one attempt at `table` may spend."""
    budgets = _divide_budget(plan, _list_affordable_tables(plan))
    reserved_budget = plan.budget - sum(list(budgets.values())[: list(budgets).index(table) + 1])
    return lambda remaining_budget: ATTEMPT_FRACTION * (remaining_budget - reserved_budget)


def predict_table_noise_std(plan: Plan, table: TableName, sensitivity: float) -> float:
    """Return the σ of `table`'s release if every site participates and nothing is repeated."""
    budget = _divide_budget(plan, {table, *_list_affordable_tables(plan)})[table]
    return plan.compute_total_noise_std(sensitivity, ATTEMPT_FRACTION * budget)


def estimate_subjects_for_effects(plan: Plan) -> int | None:
    """Return the cohort size that the network effects need, or None if the plan has it."""
    atlas_regions = resolve_regions(plan.layout.atlases, plan.study.regions).values()
    feature_count = max(len(NetworkPairs(regions).pairs) for regions in atlas_regions)
    budget = ATTEMPT_FRACTION * _divide_budget(plan, _list_requested_tables(plan))["effects"]
    noise_std = plan.compute_total_noise_std(MatchedPairsQuery.sensitivity, budget)
    subject_count = max(sum(plan.subject_counts), 1)
    margin = predict_noise_margin(subject_count, feature_count, noise_std)
    max_margin = PLANNING_FRACTION * MAX_COHENS_D_MARGIN
    if margin <= max_margin:
        return None
    return estimate_required_subjects(subject_count, margin, max_margin)


def read_stored_reply(aggregator: Aggregator, label: str) -> bytes | None:
    """Return the journal's aggregate for a `label` that belongs to no fold, if it has one."""
    return aggregator.journal.read_reply(f"results/{label}")


def _list_requested_tables(plan: Plan) -> set[str]:
    has_test = "classification" in plan.study.analyses and any(fold.has_test for fold in plan.folds)
    return {*plan.study.analyses, *["demographics"] * has_test}


def _list_affordable_tables(plan: Plan) -> set[str]:
    tables = _list_requested_tables(plan)
    if plan.budget and "effects" in tables and estimate_subjects_for_effects(plan):
        tables.remove("effects")
    return tables


def _divide_budget(plan: Plan, tables: Iterable[str]) -> dict[TableName, float]:
    has_model = "classification" in plan.study.analyses
    table_budget = plan.budget * (TABLE_BUDGET_FRACTION if has_model else 1)
    weights = {name: weight for name, weight in TABLE_WEIGHTS.items() if name in set(tables)}
    total_weight = math.fsum(weights.values())
    return {name: table_budget * weight / total_weight for name, weight in weights.items()}
