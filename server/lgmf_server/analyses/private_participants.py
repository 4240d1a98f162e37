"""A private study's participants table. It queries only the columns that the cohort can afford."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from lgmf_core.protocol.messages import EXCLUSION_REASONS, ParticipantsQuery, ParticipantSums
from lgmf_core.protocol.plan import Plan
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.stats.metrics import Z_95
from lgmf_core.stats.noise_limits import (
    MAX_MEAN_MARGIN,
    MAX_PROPORTION_MARGIN,
    describe_withheld,
    estimate_required_subjects,
)
from lgmf_server.analyses import table_budget
from lgmf_server.analyses.context import AnalysisContext

# Values are clipped to these ranges. Noise grows with a range's width, so they are narrow.
PRIVATE_RANGES = {"age": (5, 85), "sex": (0, 1), "education": (0, 24), "mean_fd": (0, 0.6)}
SITE_UNAVAILABLE_REASON = "their site was away"
NOISED_NOTE, UNDETECTED_NOTE = "n is noised", "not distinguishable from zero"
UNRECORDED_NOTE = "not recorded for most"
# The coefficients that map the three Bernstein sums to Σ t and Σ t².
FIRST_MOMENT_WEIGHTS, SECOND_MOMENT_WEIGHTS = np.array([0, 0.5, 1]), np.array([0, 0, 1])
# Intervals here are almost all noise. Widening it keeps their coverage above 95% after the counts
# are constrained and the rows are selected.
NOISE_INFLATION = 1.15
DETECTION_Z = 3.5  # About one table in 500 then shows an exclusion that did not occur.
MEAN_GRID = np.linspace(0, 1, 8001)

type Row = dict[str, object]
type Ranges = dict[str, tuple[float, float]]


class NoisedMean(NamedTuple):
    """A mean with its 95% interval. `std` is NaN if noise hides the variance."""

    mean: float
    low: float
    high: float
    std: float


def query_private_rows(context: AnalysisContext) -> list[Row]:
    """Return the rows of participants.csv from one noised aggregate."""
    plan, aggregator, stage_config = context.plan, context.aggregator, context.stage_config
    ranges: Ranges = {**PRIVATE_RANGES, **plan.study.tables.columns}
    label, unaffordable = "participants", {}  # The journals of release 0.2 hold every column.
    if not table_budget.read_stored_reply(aggregator, label):
        label, unaffordable = "affordable columns", find_unaffordable_columns(plan)
    query = ParticipantsQuery(
        ranges={name: bounds for name, bounds in ranges.items() if name not in unaffordable}
    )
    allocator = table_budget.build_table_allocator(plan, "participants")
    sums = aggregator.aggregate_query(label, stage_config, query, allocator)
    noise_std = aggregator.get_noise_std(label, stage_config)
    return build_private_rows(plan, query, sums, noise_std, unaffordable)


def find_unaffordable_columns(plan: Plan) -> dict[str, int]:
    """Return the cohort size that each column needs, if the plan lacks it. Sex is always queried.

    Each further column increases the noise in all of them, so they are added in a fixed order.
    """
    subject_count = max(sum(plan.subject_counts), 1)
    noise_std = table_budget.predict_table_noise_std(
        plan, "participants", ParticipantsQuery.sensitivity
    )
    names = dict.fromkeys(["sex", "age", *plan.study.tables.columns, "mean_fd", "education"])
    max_margin = table_budget.PLANNING_FRACTION * MAX_MEAN_MARGIN
    margins = {
        name: Z_95 * noise_std * math.sqrt(1 + column_count) / (subject_count / 2)
        for column_count, name in enumerate(names, 1)
    }
    return {
        name: estimate_required_subjects(subject_count, margin, max_margin)
        for name, margin in margins.items()
        if margin > max_margin and name != "sex"
    }


def build_private_rows(
    plan: Plan,
    query: ParticipantsQuery,
    sums: ParticipantSums,
    noise_std: float,
    unaffordable: dict[str, int],
) -> list[Row]:
    """Estimate the rows from the aggregate `sums` of `query`, which has noise of `noise_std`.

    `unaffordable` gives the cohort size that each column outside the query needs.
    """
    task, subject_count = plan.study.task, sum(plan.subject_counts)
    group_names, noise_std = [task.negative_name, task.positive_name], noise_std / query.entry_scale
    counts = sums.subject_counts / query.entry_scale
    rows = list(_iter_count_rows(counts, group_names, subject_count, noise_std))
    for (column, bounds), column_sums in zip(
        query.ranges.items(), sums.bernstein_sums / query.entry_scale, strict=True
    ):
        column_rows = _iter_column_rows(
            column_sums, counts[:2], bounds, subject_count, noise_std, is_binary=column == "sex"
        )
        for group, row in zip([*group_names, "difference"], column_rows, strict=False):
            rows.append({"measure": "male" if column == "sex" else column, "group": group} | row)
    return rows + [
        {"measure": column, "group": group, "note": describe_withheld(required_count)}
        for column, required_count in unaffordable.items()
        for group in group_names
    ]


def _iter_count_rows(
    counts: FloatArray, group_names: list[str], subject_count: int, noise_std: float
) -> Iterator[Row]:
    """Yield each count that is clearly positive. Together they never exceed `subject_count`."""
    names = [("subjects", group) for group in group_names]
    names += [("left out", reason) for reason in EXCLUSION_REASONS]
    stds = np.full(len(counts), noise_std)
    unavailable_std = noise_std * math.sqrt(len(counts))
    if (unavailable_count := subject_count - counts.sum()) > DETECTION_Z * unavailable_std:
        names.append(("left out", SITE_UNAVAILABLE_REASON))
        counts, stds = np.append(counts, unavailable_count), np.append(stds, unavailable_std)
    shown_mask = counts > DETECTION_Z * stds
    shown_total, shown_count = float(counts[shown_mask].sum()), int(shown_mask.sum())
    surplus = max(shown_total - subject_count, 0) / max(shown_count, 1)
    for (measure, group), count, std, is_shown in zip(names, counts, stds, shown_mask, strict=True):
        margin = Z_95 * NOISE_INFLATION * std
        estimate = math.floor(max(count - surplus * is_shown, 0))
        cells: Row = {
            "low": max(math.floor(estimate - margin), 0) if is_shown else 0,
            "high": min(math.ceil(estimate + margin), subject_count),
        }
        cells |= {"n": estimate, "note": NOISED_NOTE} if is_shown else {"note": UNDETECTED_NOTE}
        if measure == "subjects" and not is_shown:
            required_count = estimate_required_subjects(
                subject_count, (DETECTION_Z + Z_95) * std, max(count, std)
            )
            cells = {"note": describe_withheld(required_count)}
        yield {"measure": measure, "group": group} | cells


def _iter_column_rows(
    column_sums: FloatArray,
    group_sizes: FloatArray,
    bounds: tuple[float, float],
    subject_count: int,
    noise_std: float,
    *,
    is_binary: bool,
) -> Iterator[Row]:
    """Yield each group's row and, if both have a mean, the row of their difference."""
    # A binary column's middle sum is zero but for its noise.
    entry_mask = np.array([1, not is_binary, 1])
    max_margin = MAX_PROPORTION_MARGIN if is_binary else MAX_MEAN_MARGIN
    origin, width, means = bounds[0], bounds[1] - bounds[0], []
    for sums, group_size in zip(column_sums * entry_mask, group_sizes, strict=True):
        observed_count = sums.sum()
        is_mostly_missing = group_size / 2 - observed_count > 2 * Z_95 * noise_std
        margin = Z_95 * noise_std / max(observed_count, noise_std)
        if margin > max_margin:
            required_count = estimate_required_subjects(
                subject_count, margin, table_budget.PLANNING_FRACTION * max_margin
            )
            yield {
                "note": UNRECORDED_NOTE if is_mostly_missing else describe_withheld(required_count)
            }
            continue
        unit = _estimate_mean(sums, entry_mask * NOISE_INFLATION * noise_std)
        estimate, low, high = (origin + width * value for value in unit[:3])
        mean = NoisedMean(estimate, low, high, width * unit.std)
        means.append(mean)
        cells = {"mean": mean.mean, "low": mean.low, "high": mean.high}
        yield _round_cells(cells | ({} if is_binary else {"sd": mean.std}))
    if len(means) == 2:
        yield _round_cells(_estimate_difference(*means))


def _estimate_mean(sums: FloatArray, noise_stds: FloatArray) -> NoisedMean:
    """Estimate a mean in [0, 1] from its Bernstein sums, with Fieller's interval."""
    count = sums.sum()
    mean = float(np.clip(FIRST_MOMENT_WEIGHTS @ sums / count, 0, 1))
    variance_weights = SECOND_MOMENT_WEIGHTS - 2 * mean * FIRST_MOMENT_WEIGHTS + mean**2
    variance = float(np.clip(variance_weights @ sums / count, 0, mean * (1 - mean)))
    weights = FIRST_MOMENT_WEIGHTS - MEAN_GRID[:, None]
    variances = weights**2 @ noise_stds**2 + count * variance
    accepted = np.append(MEAN_GRID[(weights @ sums) ** 2 <= Z_95**2 * variances], mean)
    variance_margin = Z_95 * np.linalg.norm(variance_weights * noise_stds) / count
    std = math.sqrt(variance) if variance_margin <= variance / 2 else math.nan
    return NoisedMean(mean, float(accepted.min()), float(accepted.max()), std)


def _estimate_difference(controls: NoisedMean, patients: NoisedMean) -> dict[str, float]:
    """Combine the two intervals by Zou and Donner's method. `p` < 0.05 if it excludes zero."""
    difference = patients.mean - controls.mean
    lower_margin = math.hypot(patients.mean - patients.low, controls.high - controls.mean)
    upper_margin = math.hypot(patients.high - patients.mean, controls.mean - controls.low)
    margin = lower_margin if difference > 0 else upper_margin
    return {
        "mean": difference,
        "low": difference - lower_margin,
        "high": difference + upper_margin,
        "p": float(2 * ndtr(-Z_95 * abs(difference) / margin)) if margin else 1.0,
    }


def _round_cells(cells: dict[str, float]) -> Row:
    return {name: float(f"{value:.5g}") for name, value in cells.items()}
