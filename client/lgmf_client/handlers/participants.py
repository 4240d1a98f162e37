"""Handlers that describe the participants: their folds, exclusions and demographics."""

from collections import Counter

import numpy as np
import pandas as pd

from lgmf_client.dataset import normalise_fold_names
from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_core.features.subjects import Column
from lgmf_core.protocol.messages import (
    DEMOGRAPHIC_COLUMNS,
    EXCLUSION_REASONS,
    AggregateResult,
    FoldCountQuery,
    ParticipantsQuery,
    ParticipantSums,
)
from lgmf_core.stats.histograms import FloatArray


@handle_query.register
def handle_fold_count(query: FoldCountQuery, context: QueryContext) -> AggregateResult:
    """Count the participants under each possible value of the `fold` column."""
    sites = context.dataset.load_sites().values()
    counts = Counter(fold for site in sites for fold in normalise_fold_names(site, context.plan))
    return AggregateResult(values=[counts[name] for name in FoldCountQuery.fold_names])


@handle_query.register
def handle_participants(query: ParticipantsQuery, context: QueryContext) -> ParticipantSums:
    """Count participants by label or exclusion reason, and sum each column's moments by label."""
    table, labels = context.subjects.table, context.subjects.labels
    task_column = context.study.task.column
    diagnoses = _select_columns(
        table, task_column, "diagnosis_as_written" if task_column.casefold() == "diagnosis" else ""
    )
    # Controls, patients, then the first `EXCLUSION_REASONS`. The first true condition applies.
    conditions = [labels == 0, labels == 1, table[Column.EXCLUDED], diagnoses.notna().any(axis=1)]
    categories = np.select(conditions, range(len(conditions)), len(conditions))
    counts = np.bincount(categories, minlength=2 + len(EXCLUSION_REASONS))
    counts[2:] += [context.dataset.exclusion_counts[reason] for reason in EXCLUSION_REASONS]
    membership = np.stack([labels == 0, labels == 1]).astype(float)
    bernstein_sums = [
        membership @ _compute_bernstein_basis(table, name, *limits)
        for name, limits in query.ranges.items()
    ]
    return ParticipantSums(
        subject_counts=query.entry_scale * counts,
        bernstein_sums=query.entry_scale * np.stack(bernstein_sums),
    )


def _compute_bernstein_basis(table: pd.DataFrame, name: str, low: float, high: float) -> FloatArray:
    """Return [subject, 3]: (1 − t)², 2t(1 − t) and t², where t rescales [low, high] to [0, 1]."""
    columns, values = _select_columns(table, name), np.full(len(table), np.nan)
    if columns.shape[1]:
        text = columns.iloc[:, 0].astype("string").str.replace(",", ".")
        values = pd.to_numeric(text, errors="coerce").to_numpy(float, na_value=np.nan)
    if name not in DEMOGRAPHIC_COLUMNS:  # Elsewhere, an out-of-range value is a missing-value code.
        values = np.where((low <= values) & (values <= high), values, np.nan)
    t = (values.clip(low, high) - low) / (high - low)
    return np.asarray(np.nan_to_num(np.column_stack([(1 - t) ** 2, 2 * t * (1 - t), t**2])))


def _select_columns(table: pd.DataFrame, *names: str) -> pd.DataFrame:
    """Select columns by case-insensitive name, but never an internal `Column`."""
    requested = {name.casefold() for name in names if not name.startswith("$")}
    return table[[column for column in table if column.casefold() in requested]]
