"""Read the participants table into the standard columns, with one row per subject."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from lgmf_core.cohort import aliases
from lgmf_core.cohort.aliases import COLUMN_ALIASES, normalise_header, normalise_label
from lgmf_core.cohort.column_parsing import CATEGORICAL_COLUMNS, LabelMapping, parse_columns
from lgmf_core.cohort.formats import filesystem
from lgmf_core.cohort.formats.sidecars import parse_levels, read_sidecar
from lgmf_core.cohort.formats.tables import Table, read_tables
from lgmf_core.cohort.identifiers import get_subject_key
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, UnusableFileError, format_items
from lgmf_core.cohort.readers.dpabi import REST_META_MDD_SUBJECT
from lgmf_core.cohort.site_data import WITHDRAWN_REASON, ExclusionReason, convert_to_text
from lgmf_core.cohort.site_file import SiteFile
from lgmf_core.cohort.visits import merge_visits

STANDARD_COLUMNS = ("diagnosis", "age", "sex", "education", "mean_fd", "fold", "scanner")


@dataclass(frozen=True)
class Participants:
    """A parsed participants table.

    Attributes:
        table: The standard columns of the included subjects, indexed by `participant_id`.
        locations: The file and row of every listed subject, by identifier.
        listing: The `site` of every listed subject, and the `reason` for any exclusion.
        has_fold_column: Whether the file has a fold column, even an empty one.
    """

    table: pd.DataFrame
    locations: dict[str, str]
    listing: pd.DataFrame
    has_fold_column: bool


def read_participants(path: Path, settings: SiteFile, problems: Problems) -> Participants:
    """Read and parse the table at `path`, with its JSON sidecar if there is one."""
    id_headers = _get_accepted_headers("participant_id", settings)
    tables = read_tables(
        path,
        lambda cell: normalise_header(cell) in id_headers,
        filesystem.MAX_PARTICIPANTS_BYTES,
        problems,
        settings.sheets,
    )
    sidecar_path = path.with_suffix(".json")
    sidecar = read_sidecar(sidecar_path, problems) if sidecar_path.exists() else {}
    return parse_participants(tables, sidecar, settings, problems)


def parse_participants(
    tables: list[Table], sidecar: dict[str, Any], settings: SiteFile, problems: Problems
) -> Participants:
    """Standardise the columns, merge visits, apply exclusions and parse the values.

    Args:
        tables: The file's table, or one for each sheet of a workbook.
        sidecar: The BIDS sidecar, whose `Levels` explain coded labels. It may be empty.
        settings: The site's column names, label mappings and exclusions.
        problems: Receives the problems of individual rows.

    Raises:
        UnusableFileError: If there are no participants, or a column is missing or ambiguous.
    """
    path = tables[0].path
    if not any(table.row_numbers for table in tables):
        raise UnusableFileError(path, "has no participants", "Add a row for each")
    rows = pd.concat(
        [_standardise_columns(table, settings) for table in tables if table.row_numbers]
    )
    if "diagnosis" not in rows and _has_diagnosis_sheets(tables, settings):
        rows["diagnosis"] = [table.sheet for table in tables for _ in table.row_numbers]
    has_fold_column = "fold" in rows
    rows = rows.reindex(columns=[*dict.fromkeys([*STANDARD_COLUMNS, *rows])])
    rows = merge_visits(rows, settings.bids.get("ses"), problems).apply(convert_to_text)
    if rows.empty:
        raise UnusableFileError(path, "has no participant_id in any row", "Fill in that column")
    identifiers = rows["participant_id"]
    sites = identifiers.str.extract(f"^{REST_META_MDD_SUBJECT.pattern}$")[0]
    if "site" not in rows and sites.notna().all() and _get_accepted_headers("site", settings):
        rows = rows.assign(site=sites)

    reasons = _find_exclusion_reasons(rows, path, settings, problems)
    listing = rows.reindex(columns=["participant_id", "site"]).assign(reason=reasons)
    label_mappings = {
        column: _build_label_mapping(column, tables[0], sidecar, settings)
        for column in CATEGORICAL_COLUMNS
    }
    table = parse_columns(rows[reasons.isna()], path, label_mappings, settings, problems)
    return Participants(
        table.set_index("participant_id").sort_index(),
        dict(zip(identifiers, rows.index, strict=True)),
        listing.set_index("participant_id").sort_index(),
        has_fold_column,
    )


def _get_accepted_headers(column: str, settings: SiteFile) -> tuple[str, ...]:
    declared_header = getattr(settings.columns, column)
    if declared_header is None and column in settings.columns.model_fields_set:
        return ()
    return (
        COLUMN_ALIASES[column] if declared_header is None else (normalise_header(declared_header),)
    )


def _standardise_columns(table: Table, settings: SiteFile) -> pd.DataFrame:
    """Return the text cells with known columns under standard names, indexed by location."""
    standard_names = {
        column_index: column
        for column in COLUMN_ALIASES
        if (column_index := _find_column_index(column, table, settings)) is not None
    }
    missing_tokens = settings.missing_value_tokens
    columns, name_counts = {}, Counter([*COLUMN_ALIASES, "diagnosis_as_written"])
    for column_index, name in enumerate(table.header):
        cells = [
            None if cell.casefold() in missing_tokens else cell
            for cell in table.cells[:, column_index]
        ]
        if column_index in standard_names:
            columns[standard_names[column_index]] = cells
        elif name:
            name_counts[name] += 1
            columns[name if name_counts[name] == 1 else f"{name} ({name_counts[name]})"] = cells
    locations = [table.format_location(row) for row in range(len(table.cells))]
    return pd.DataFrame(columns, index=locations, dtype=object)


def _find_column_index(column: str, table: Table, settings: SiteFile) -> int | None:
    headers = [normalise_header(name) for name in table.header]
    accepted_headers = _get_accepted_headers(column, settings)
    matches = [
        index for name in accepted_headers for index, header in enumerate(headers) if header == name
    ]
    fix = f"Name the right one, as in {SETTING_PLACEHOLDER}"
    declared_header = getattr(settings.columns, column)
    if not matches and (declared_header or column == "participant_id"):
        cause = f"no column {declared_header or column} among {format_items(table.header, 8)}"
        raise UnusableFileError(table, cause, fix, columns={column: "HEADER"})
    if not matches:
        return None
    # The standard name takes precedence. So does the highest-priority identifier, since the scans'
    # file names confirm it, and the most specific scanner column.
    if headers[matches[0]] == accepted_headers[0] or column in ("participant_id", "scanner"):
        matches = [index for index in matches if headers[index] == headers[matches[0]]]
    if any((table.cells[:, index] != table.cells[:, matches[0]]).any() for index in matches):
        candidates = " and ".join(table.header[index] for index in matches)
        cause = f"columns {candidates} could each be the {column}"
        raise UnusableFileError(table, cause, fix, columns={column: table.header[matches[0]]})
    return matches[0]


def _has_diagnosis_sheets(tables: list[Table], settings: SiteFile) -> bool:
    """Return whether sheet names are diagnoses. A single Patients sheet may be undiagnosed."""
    declared_labels = {normalise_label(label) for label in settings.diagnosis}
    sheet_names = {normalise_label(table.sheet) for table in tables if table.sheet}
    diagnoses = {aliases.DIAGNOSIS_ALIASES.get(name) for name in sheet_names}
    return bool(sheet_names & declared_labels) or (len(sheet_names) > 1 and diagnoses != {None})


def _find_exclusion_reasons(
    rows: pd.DataFrame, path: Path, settings: SiteFile, problems: Problems
) -> pd.Series:
    subject_keys = [get_subject_key(identifier) for identifier in rows["participant_id"]]
    excluded_names, known_keys = (
        {get_subject_key(name): name for name in settings.exclude},
        set(subject_keys),
    )
    if unknown_names := [
        name for subject_key, name in excluded_names.items() if subject_key not in known_keys
    ]:
        cause = f"site.yaml excludes {format_items(unknown_names)}, who is not in this table"
        problems.add_error(path, cause, "Spell each as the table does")
    withdrawn_names = {get_subject_key(name): name for name in settings.withdrawn}
    if unknown_names := [name for key, name in withdrawn_names.items() if key not in known_keys]:
        cause = f"site.yaml withdraws {format_items(unknown_names)}, who is not in this table"
        fix = (
            "Spell each as the table does. If you deleted the row, restore one with only the "
            "identifier, which keeps the site's public count unchanged"
        )
        problems.add_error(path, cause, fix)
    excluded_labels = {
        normalise_label(key) for key, group in settings.diagnosis.items() if group == "exclude"
    }

    def get_reason(subject_key: tuple[str, ...], diagnosis: str) -> str | None:
        if subject_key in excluded_names:
            return ExclusionReason.BY_NAME
        if subject_key in withdrawn_names:
            return WITHDRAWN_REASON
        return (
            ExclusionReason.BY_DIAGNOSIS if normalise_label(diagnosis) in excluded_labels else None
        )

    reasons = map(get_reason, subject_keys, rows["diagnosis"].fillna(""), strict=True)
    return convert_to_text(pd.Series(list(reasons), rows.index, dtype=object))


def _build_label_mapping(
    column: str, table: Table, sidecar: dict[str, Any], settings: SiteFile
) -> LabelMapping:
    """Merge label mappings: site.yaml overrides the sidecar, which overrides the aliases."""
    default_mapping, column_index = (
        CATEGORICAL_COLUMNS[column][0],
        _find_column_index(column, table, settings),
    )
    levels = (
        {}
        if column_index is None
        else parse_levels(sidecar, table.header[column_index], default_mapping)
    )
    overrides = [*levels.items(), *getattr(settings, column).items()]
    return {**default_mapping, **{normalise_label(label): meaning for label, meaning in overrides}}
