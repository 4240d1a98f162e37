"""The participants table: group sizes, demographics and exclusions, with small cells suppressed.

A site scales each value to t in [0, 1] and sums the Bernstein basis (1 − t)², 2t(1 − t) and t².
The three sums give the count, the mean and the variance.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from lgmf_core.features.subjects import Mask
from lgmf_core.protocol.messages import EXCLUSION_REASONS, ParticipantsQuery
from lgmf_core.stats.histograms import FloatArray
from lgmf_server.analyses.context import AnalysisContext, AnalysisResult
from lgmf_server.analyses.private_participants import (
    FIRST_MOMENT_WEIGHTS,
    SECOND_MOMENT_WEIGHTS,
    SITE_UNAVAILABLE_REASON,
    Row,
    query_private_rows,
)

# Values are clipped to these ranges.
RANGES = {"age": (0, 150), "sex": (0, 1), "education": (0, 100), "mean_fd": (0, 100)}
COLUMNS = ["measure", "group", "n", "mean", "sd", "low", "high", "p", "note"]
TOO_FEW_NOTE, SUPPRESSED_NOTE = "too few to show", "hidden, to protect a small group"


class MeanEstimate(NamedTuple):
    """A mean, with the statistics of its t interval."""

    value: float
    std: float
    standard_error: float
    degrees_of_freedom: float


class CellSuppression(NamedTuple):
    """The rules of small-cell suppression.

    Attributes:
        min_group_size: The study's `privacy.smallest_group`.
        rounds_counts: Whether to round counts, because exact ones would disclose a small cell.
    """

    min_group_size: int
    rounds_counts: bool = False

    def is_small_cell(self, subject_count: float) -> bool:
        """Return whether `subject_count` is positive and below `min_group_size`."""
        return 0 < round(subject_count) < self.min_group_size

    def build_count_cells(self, subject_count: float) -> Row:
        """Return the `n` and `note` cells that show `subject_count`."""
        step = 2 * self.min_group_size if self.rounds_counts else 1
        note = f"n is rounded to {step}" if self.rounds_counts else ""
        return {"n": round(subject_count / step) * step, "note": note}


def describe_participants(context: AnalysisContext) -> AnalysisResult:
    """Compute the participants table from one aggregate query."""
    context.report_progress("describing the participants", 0)
    rows = query_private_rows(context) if context.plan.study.private else _query_rows(context)
    dtypes = {"n": "Int64"} | dict.fromkeys(COLUMNS[3:-1], float)
    table = pd.DataFrame(rows, columns=COLUMNS).fillna({"note": ""}).astype(dtypes)
    return AnalysisResult(tables={"participants": table})


def _query_rows(context: AnalysisContext) -> list[Row]:
    study = context.plan.study
    query = ParticipantsQuery(ranges={**RANGES, **study.tables.columns})
    sums = context.aggregator.aggregate_query("participants", context.stage_config, query)
    subject_counts = sums.subject_counts / query.entry_scale
    unavailable_count = context.validated_plan.subject_count - subject_counts.sum()
    if unavailable_count > 0.5:
        subject_counts = np.append(subject_counts, unavailable_count)
    return build_participant_rows(
        subject_counts,
        dict(zip(query.ranges, sums.bernstein_sums / query.entry_scale, strict=True)),
        query.ranges,
        (study.task.negative_name, study.task.positive_name),
        CellSuppression(study.privacy.smallest_group),
    )


def build_participant_rows(
    subject_counts: FloatArray,
    bernstein_sums: dict[str, FloatArray],
    ranges: dict[str, tuple[float, float]],
    group_names: tuple[str, str],
    suppression: CellSuppression,
) -> list[Row]:
    """Build the rows of participants.csv.

    Args:
        subject_counts: The counts of controls, of patients, of each of `EXCLUSION_REASONS` and,
            optionally, of subjects whose site was unavailable.
        bernstein_sums: For each column, shape [2 groups, 3].
        ranges: For each column, the range that was scaled to [0, 1].
        group_names: The names of the controls and the patients.
        suppression: The rules of small-cell suppression.
    """
    # The total is public, so a lone suppressed count could be recovered by subtraction.
    suppressed_mask = _build_suppression_mask(subject_counts, suppression)
    suppressed_count = float(subject_counts[suppressed_mask].sum())
    suppression = suppression._replace(rounds_counts=suppression.is_small_cell(suppressed_count))
    names = [("subjects", group) for group in group_names]
    names += [("left out", reason) for reason in (*EXCLUSION_REASONS, SITE_UNAVAILABLE_REASON)]
    rows = []
    for (measure, group), count, is_suppressed in zip(
        names, subject_counts, suppressed_mask, strict=False
    ):
        row: Row = (
            {"note": SUPPRESSED_NOTE} if is_suppressed else suppression.build_count_cells(count)
        )
        rows.append({"measure": measure, "group": group} | row)
    for column, sums in bernstein_sums.items():
        measure, is_proportion = ("male", True) if column == "sex" else (column, False)
        measure_rows = _iter_measure_rows(
            sums, subject_counts[:2], ranges[column], suppression, is_proportion=is_proportion
        )
        for group, row in zip([*group_names, "difference"], measure_rows, strict=False):
            rows.append({"measure": measure, "group": group} | row)
    return rows


def _build_suppression_mask(subject_counts: FloatArray, suppression: CellSuppression) -> Mask:
    """Mask the small counts and, while their total is small, the next smallest exclusion count."""
    mask = np.array([suppression.is_small_cell(count) for count in subject_counts])
    exclusion_indices = [
        index for index in subject_counts.argsort() if index >= 2 and round(subject_counts[index])
    ]
    for index in exclusion_indices:
        mask[index] |= suppression.is_small_cell(float(subject_counts[mask].sum()))
    return mask


def _iter_measure_rows(
    bernstein_sums: FloatArray,
    group_sizes: FloatArray,
    bounds: tuple[float, float],
    suppression: CellSuppression,
    is_proportion: bool,
) -> Iterator[Row]:
    """Yield each group's row and, if neither is suppressed, the row of their difference."""
    means, is_coarse = [], suppression.rounds_counts
    for sums, group_size in zip(bernstein_sums, group_sizes, strict=True):
        observed_count = sums.sum()
        if round(observed_count) < suppression.min_group_size:
            yield {"note": TOO_FEW_NOTE if round(observed_count) else "not recorded"}
        elif is_proportion and any(map(suppression.is_small_cell, sums)):
            yield {"note": "too few of one sex to show"}
        else:
            means.append(mean := _estimate_mean(sums, bounds))
            has_few_missing = suppression.is_small_cell(group_size - observed_count)
            is_coarse |= has_few_missing
            row = _build_mean_cells(
                mean, bounds, is_coarse=suppression.rounds_counts or has_few_missing
            )
            row |= (
                {"note": "a few lack it"}
                if has_few_missing
                else suppression.build_count_cells(observed_count)
            )
            yield row | ({"sd": math.nan} if is_proportion else {})
    if len(means) == 2:
        controls, patients = means
        standard_error = math.hypot(controls.standard_error, patients.standard_error)
        if standard_error:  # Welch's t-test.
            degrees_of_freedom = standard_error**4 / sum(
                mean.standard_error**4 / mean.degrees_of_freedom for mean in means
            )
            difference = MeanEstimate(
                patients.value - controls.value, math.nan, standard_error, degrees_of_freedom
            )
            p_value = 2 * stdtr(degrees_of_freedom, -abs(difference.value) / standard_error)
            yield _build_mean_cells(difference, (-math.inf, math.inf), is_coarse=is_coarse) | {
                "p": float(f"{p_value:.{2 if is_coarse else 4}g}")
            }


def _estimate_mean(bernstein_sums: FloatArray, bounds: tuple[float, float]) -> MeanEstimate:
    """Estimate in the column's units."""
    count, (low, high) = bernstein_sums.sum(), bounds
    mean = FIRST_MOMENT_WEIGHTS @ bernstein_sums / count
    clipped_mean = np.clip(mean, 0, 1)
    variance_weights = (
        SECOND_MOMENT_WEIGHTS - 2 * clipped_mean * FIRST_MOMENT_WEIGHTS + clipped_mean**2
    )
    variance = np.clip(
        variance_weights @ bernstein_sums, 0, count * clipped_mean * (1 - clipped_mean)
    ) / (count - 1)
    std, standard_error = math.sqrt(variance), math.sqrt(variance / count)
    width = high - low
    return MeanEstimate(low + width * mean, width * std, width * standard_error, float(count - 1))


def _build_mean_cells(mean: MeanEstimate, bounds: tuple[float, float], *, is_coarse: bool) -> Row:
    """If `is_coarse`, drop digits and the interval, which would disclose a suppressed count."""
    margin = stdtrit(mean.degrees_of_freedom, 0.975) * mean.standard_error
    cells = {"mean": np.clip(mean.value, *bounds), "sd": mean.std}
    if not is_coarse:
        cells["low"], cells["high"] = np.clip([mean.value - margin, mean.value + margin], *bounds)
    return {name: float(f"{value:.{3 if is_coarse else 5}g}") for name, value in cells.items()}
