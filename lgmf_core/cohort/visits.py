"""Merge a subject's rows into one, where REDCap events or BIDS sessions give several."""

import re
from collections import defaultdict
from collections.abc import Iterable

import pandas as pd

from lgmf_core.cohort.aliases import (
    COLUMN_ALIASES,
    DIAGNOSIS_ALIASES,
    SEX_ALIASES,
    normalise_header,
    normalise_label,
)
from lgmf_core.cohort.identifiers import IdentifierKey, get_subject_key, normalise_identifier
from lgmf_core.cohort.problems import Problems

VISIT_HEADERS = [
    prefix + suffix
    for prefix in ("redcapevent", "session", "ses", "visit", "timepoint", "wave", "event")
    for suffix in ("name", "id", "", "number", "num", "no", "label", "code")
]
REPEAT_HEADERS = ("redcaprepeatinstance", "repeatinstance")
BASELINE_PATTERN = re.compile(r"(?<![a-z])pre(?!sent)|base|before|^bl$", re.IGNORECASE)
VISIT_INVARIANT_COLUMNS = ("diagnosis", "sex", "site", "fold")

type RowCells = dict[str, str]


def sort_visit_labels(labels: Iterable[str]) -> list[str]:
    """Sort baseline labels first, and the rest in natural order."""
    return sorted(
        labels, key=lambda label: (not BASELINE_PATTERN.search(label), get_natural_sort_key(label))
    )


def get_natural_sort_key(text: str) -> str:
    """Zero-pad the numbers in `text`, so that 2 sorts before 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(9), text)


def merge_visits(table: pd.DataFrame, session: str | None, problems: Problems) -> pd.DataFrame:
    """Keep each subject's row for `session`, or else their baseline row.

    Other visits fill missing values in the standard columns only, since a clinical rating is
    specific to its visit.

    Args:
        table: Text cells under the standard column names, indexed by each row's location.
        session: The session label that site.yaml selects, if any.
        problems: Receives rows with no identifier, and rows of one subject that conflict.

    Returns:
        One row per subject, indexed by the location of the selected row.
    """
    visit_column = next(
        (name for header in VISIT_HEADERS for name in table if normalise_header(name) == header), ""
    )
    rows_by_subject: dict[IdentifierKey, dict[str, RowCells]] = defaultdict(dict)
    for location, cells in table.to_dict("index").items():
        row = {name: cell for name, cell in cells.items() if isinstance(cell, str)}
        # REDCap gives each entry of a repeating form, such as each medicine, a row of its own.
        if any(
            normalise_header(name) in REPEAT_HEADERS and cell != "1" for name, cell in row.items()
        ):
            row = {
                name: cell for name, cell in row.items() if name in (*COLUMN_ALIASES, visit_column)
            }
        if subject_key := get_subject_key(row.get("participant_id", "")):
            rows_by_subject[subject_key][location] = row
        else:
            problems.add_error(location, "no participant_id", "Fill it in, or remove the row")
    merged = dict(
        _merge_subject_rows(rows, visit_column, session, problems)
        for rows in rows_by_subject.values()
    )
    return pd.DataFrame(list(merged.values()), list(merged), table.columns, dtype=object)


def _merge_subject_rows(
    rows: dict[str, RowCells], visit_column: str, session: str | None, problems: Problems
) -> tuple[str, RowCells]:
    labels = [row.get(visit_column, "") for row in rows.values()]
    # Labels that differ in more than their numbers keep the file's order, after any baseline.
    stems = {re.sub(r"\d+", "", label) for label in labels}
    sorted_labels = sort_visit_labels(labels) if len(stems) == 1 else _sort_baseline_first(labels)
    session_labels = [label for label in labels if session and _is_same_session(label, session)]
    primary, *other_locations = sorted(
        rows,
        key=lambda location: (session_labels + sorted_labels).index(
            rows[location].get(visit_column, "")
        ),
    )
    merged = dict(rows[primary])
    for location in other_locations:
        is_same_visit = rows[location].get(visit_column) == rows[primary].get(visit_column)
        row = {
            name: cell
            for name, cell in rows[location].items()
            if is_same_visit or name in COLUMN_ALIASES
        }
        compared_columns = (
            row.keys() - {"participant_id"} if is_same_visit else VISIT_INVARIANT_COLUMNS
        )
        common_columns = sorted(row.keys() & merged.keys() & set(compared_columns))
        if conflicts := [
            name
            for name in common_columns
            if _normalise_cell(row[name]) != _normalise_cell(merged[name])
        ]:
            problems.add_error(
                location,
                f"{row['participant_id']} is a duplicate of the participant in "
                f"{primary.split(', ', 1)[-1]}, with another {conflicts[0]}",
                "Keep one row for each participant; their runs are joined by file name",
            )
        merged = row | merged
    return primary, merged


def _sort_baseline_first(labels: list[str]) -> list[str]:
    return sorted(labels, key=lambda label: not BASELINE_PATTERN.search(label))


def _is_same_session(label: str, session: str) -> bool:
    return normalise_identifier(label.removeprefix("ses-")) == normalise_identifier(session)


def _normalise_cell(cell: str) -> str:
    label = normalise_label(cell)
    return DIAGNOSIS_ALIASES.get(label) or SEX_ALIASES.get(label) or label
