"""Merge a site's anatomy tables into one, with feature names that are comparable across sites.

A column is a feature only if a known tool measures it or site.yaml lists it under `features`. Any
other could be a rating or an outcome, which would leak the diagnosis. Selection depends only on
column names, never on values.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd

from lgmf_core.cohort.aliases import COLUMN_ALIASES, normalise_header, normalise_label
from lgmf_core.cohort.formats import filesystem, tables
from lgmf_core.cohort.formats.numerals import describe_parse_failure, parse_numbers
from lgmf_core.cohort.formats.tables import Table, read_tables
from lgmf_core.cohort.identifiers import ParticipantIndex
from lgmf_core.cohort.participants import Participants
from lgmf_core.cohort.problems import (
    SETTING_PLACEHOLDER,
    Problems,
    UnusableFileError,
    format_count,
    format_items,
)
from lgmf_core.cohort.readers import enigma, freesurfer, radiomics, volumetry
from lgmf_core.cohort.site_data import normalise_feature_name
from lgmf_core.cohort.site_file import SiteFile

TOOLS = (
    radiomics.is_volumetry_measure,
    freesurfer.is_volumetry_measure,
    enigma.is_volumetry_measure,
    volumetry.is_volumetry_measure,
)
ROW_NUMBER_HEADER = re.compile(r"index|unnamed: \d+|", re.IGNORECASE)
# These are never features, not even if a pattern under `features` matches them.
PARTICIPANT_HEADERS = frozenset(header for headers in COLUMN_ALIASES.values() for header in headers)
NON_TABLE_SUFFIXES = (".nii", ".gz", ".mgz", ".bak", ".old", ".orig", "~")
MAX_REPORTED_CELLS = 10


def is_volumetry_measure(name: str) -> bool:
    """Return whether `name` is a measure that one of the supported `TOOLS` outputs."""
    return any(is_tool_measure("_".join(name.split())) for is_tool_measure in TOOLS)


def read_anatomy_tables(paths: list[Path], problems: Problems) -> Iterator[Table]:
    """Yield the tables in `paths`, and report the files that hold none.

    FreeSurfer lets its user choose a table's file name, so a file with an unknown suffix is
    accepted if its header has an identifier column.
    """
    for path in paths:
        has_table_suffix, file_problems = path.suffix.lower() in tables.SUFFIXES, Problems()
        file_tables = []
        if has_table_suffix or not path.name.lower().endswith(NON_TABLE_SUFFIXES):
            with file_problems.collect_errors():
                file_tables = read_tables(
                    path, _is_identifier_header, filesystem.MAX_ANATOMY_BYTES, file_problems
                )
        if has_table_suffix or any(
            _is_identifier_header(name) for table in file_tables for name in table.header
        ):
            problems.extend(file_problems)
            yield from file_tables
        elif path.suffix.lower() != ".json":
            fix = "If it holds anatomy, save it in this directory as TSV, CSV or xlsx"
            problems.add_exclusion(path, "not read as a table of anatomy", fix)


def build_anatomy_features(
    anatomy_tables: Iterable[Table],
    participants: Participants,
    settings: SiteFile,
    problems: Problems,
) -> pd.DataFrame:
    """Select the feature columns of `anatomy_tables` and join them by participant.

    Returns:
        A float32 frame with the index of `participants.table` and one column per feature. It is
        NaN where no table has a value.
    """
    participant_index = ParticipantIndex(participants.locations)
    frames: dict[Table, pd.DataFrame] = {}
    for table in anatomy_tables:
        with problems.collect_errors():
            frames[table] = _parse_features(table, participant_index, settings, problems)
    # With one file per subject, the most common header sets the names' spelling and order.
    header_counts = Counter(tuple(table.header) for table in frames)
    frames = {
        table: frames[table]
        for table in sorted(frames, key=lambda table: -header_counts[tuple(table.header)])
    }
    if len(participants.table) > 1 and participants.table["diagnosis_as_written"].notna().any():
        frames = _drop_single_subject_columns(frames, problems)
    return _merge_frames(
        _prefix_conflicting_columns(frames, problems), participants.table.index, problems
    )


def _is_identifier_header(header: str) -> bool:
    is_known_alias = normalise_header(header) in (*COLUMN_ALIASES["participant_id"], "image")
    return is_known_alias or freesurfer.is_identifier_header(header)


def _parse_features(
    table: Table, participant_index: ParticipantIndex, settings: SiteFile, problems: Problems
) -> pd.DataFrame:
    id_columns = [
        column for column, name in enumerate(table.header) if _is_identifier_header(name)
    ] or [0]
    name_by_column = _select_feature_columns(table, id_columns, settings, problems)
    if not name_by_column:
        return pd.DataFrame()
    row_by_subject = _match_rows(table, id_columns, participant_index, problems)
    rows, columns = list(row_by_subject.values()), list(name_by_column)
    cells = table.cells[np.ix_(rows, columns)]
    missing_markers = settings.missing_value_tokens | {enigma.FAILED_QC_MARKER}
    # No private release reads anatomy, so the table is parsed as one record: any cell may decide
    # the decimal mark.
    [values], [unparsed_mask] = parse_numbers(cells[None], missing_markers, settings.decimal)
    for row, column in np.argwhere(unparsed_mask)[:MAX_REPORTED_CELLS]:
        cause, fix = describe_parse_failure(cells[row, column])
        problems.add_error(
            table.format_location(rows[row]), f"{table.header[columns[column]]} {cause}", fix
        )
    feature_names = pd.Index(list(name_by_column.values()))
    if (duplicate_mask := feature_names.map(normalise_feature_name).duplicated()).any():
        cause = f"repeats the column {format_items(feature_names[duplicate_mask])}"
        raise UnusableFileError(table, cause, "Give each feature its own name")
    return pd.DataFrame(values.astype(np.float32), list(row_by_subject), feature_names)


def _select_feature_columns(
    table: Table, id_columns: list[int], settings: SiteFile, problems: Problems
) -> dict[int, str]:
    """Return each feature's qualified name by column index, and report the other columns."""
    names = radiomics.qualify_names(f"{table.path.stem} {table.sheet}", table.header)
    names = freesurfer.qualify_names(table.header[id_columns[0]], names)
    patterns = [
        normalise_feature_name(pattern).replace("[", "[[]") for pattern in settings.features
    ]
    name_by_column, ignored_headers = {}, []
    for column, (header, name) in enumerate(zip(table.header, names, strict=True)):
        if column in id_columns or ROW_NUMBER_HEADER.fullmatch(name):
            continue
        matches_pattern = any(
            fnmatchcase(normalise_feature_name(spelling), pattern)
            for pattern in patterns
            for spelling in (header, name)
        )
        if is_volumetry_measure(header) or (
            matches_pattern and normalise_header(header) not in PARTICIPANT_HEADERS
        ):
            name_by_column[column] = freesurfer.update_legacy_name(name)
        else:
            ignored_headers.append(header)
    if ignored_headers:
        problems.add_exclusion(
            table,
            f"not used as features: {format_items(ignored_headers, 12)}",
            "No known tool measures these. If one is anatomy and not clinical, write "
            f"{SETTING_PLACEHOLDER}",
            features=["COLUMN"],
        )
    return name_by_column


def _match_rows(
    table: Table, id_columns: list[int], participant_index: ParticipantIndex, problems: Problems
) -> dict[str, int]:
    """Return each participant's row index, using the identifier column that matches most."""
    matches_by_column = {
        id_column: [
            _match_participants(cell, participant_index) for cell in table.cells[:, id_column]
        ]
        for id_column in id_columns
    }
    id_column = max(
        id_columns,
        key=lambda id_column: sum(len(matches) == 1 for matches in matches_by_column[id_column]),
    )
    _reject_row_numbers(table, id_column, participant_index)
    row_by_subject: dict[str, int] = {}
    unmatched_rows = []
    for row, matches in enumerate(matches_by_column[id_column]):
        if len(matches) != 1:
            unmatched_rows.append(row)
        elif row_by_subject.setdefault(matches[0], row) != row:
            problems.add_error(
                table.format_location(row),
                f"a second row for {matches[0]}, "
                f"after row {table.row_numbers[row_by_subject[matches[0]]]}",
                "Keep one row for each participant, with a table for each tissue or mask",
            )
    if unmatched_rows and not row_by_subject:
        examples = format_items(table.cells[:, id_column], 3)
        cause = f"none of its identifiers ({examples}) is a participant_id"
        raise UnusableFileError(table, cause, "Name their column participant_id, and match them")
    for row in unmatched_rows:
        cause = (
            f"{table.cells[row, id_column]!r} matches no single participant, so the row is not used"
        )
        problems.add_warning(
            table.format_location(row), cause, "Spell it as the participants table does"
        )
    return row_by_subject


def _reject_row_numbers(table: Table, id_column: int, participant_index: ParticipantIndex) -> None:
    """Raise if the identifiers are row numbers: 0-based (FreeSurfer, pandas) or 1-based (R)."""
    header, cells = (
        table.header[id_column],
        [normalise_label(cell) for cell in table.cells[:, id_column]],
    )
    starts = (0, 1) if ROW_NUMBER_HEADER.fullmatch(header) else (0,)
    is_consecutive = any(
        cells == [str(start + row) for row in range(len(cells))] for start in starts
    )
    has_id_header = normalise_header(header) in COLUMN_ALIASES["participant_id"]
    has_subject_zero = participant_index.match_exactly("0")
    # After rows are sorted or deleted, a 0 that matches no participant still indicates numbering.
    has_unmatched_zero = (
        "0" in cells and all(map(str.isdecimal, cells)) and not (has_id_header or has_subject_zero)
    )
    if has_unmatched_zero or (
        cells and is_consecutive and not (has_id_header and has_subject_zero)
    ):
        raise UnusableFileError(
            table,
            f"holds the row numbers {format_items(cells, 3)} in place of identifiers",
            "Make it with FreeSurfer's --subjects and not --inputs, or add a column of "
            "identifiers named participant_id",
        )


def _match_participants(cell: str, participant_index: ParticipantIndex) -> list[str]:
    """Match the last component that names a subject, as FreeSurfer and PyRadiomics give paths."""
    parts = reversed(re.split(r"[/\\]", cell))
    return next(filter(None, map(participant_index.search_name, parts)), [])


def _drop_single_subject_columns(
    frames: dict[Table, pd.DataFrame], problems: Problems
) -> dict[Table, pd.DataFrame]:
    """Drop the features of only one subject, since a training site discloses its column names."""
    subjects_by_feature: dict[str, set[str]] = defaultdict(set)
    for frame in frames.values():
        for name in frame:
            subjects_by_feature[normalise_feature_name(name)].update(frame.index[:2])
    filtered_frames = {}
    for table, frame in frames.items():
        if dropped_names := [
            name for name in frame if len(subjects_by_feature[normalise_feature_name(name)]) < 2
        ]:
            cause = (
                f"not used, since only one participant has them: {format_items(dropped_names, 3)}"
            )
            problems.add_exclusion(table, cause, "Measure the same features for everyone")
        filtered_frames[table] = frame.drop(columns=dropped_names)
    return filtered_frames


def _build_mismatch_mask(first: pd.DataFrame, second: pd.DataFrame) -> pd.DataFrame:
    """Mark the cells that differ, over the subjects and features that both frames have."""
    first, second = (frame.rename(columns=normalise_feature_name) for frame in (first, second))
    first, second = first.align(second, join="inner")
    return (first - second).abs() > 1e-4 * first.abs()


def _prefix_conflicting_columns(
    frames: dict[Table, pd.DataFrame], problems: Problems
) -> dict[Table, pd.DataFrame]:
    """Number the tables that differ for most subjects, as two tissue masks would, by file name.

    Feature names leave the site, and a file's or sheet's name may identify a subject, so the prefix
    has only the number.
    """
    conflicts: dict[Table, set[str]] = defaultdict(set)
    for first, second in combinations([table for table in frames if len(frames[table]) > 1], 2):
        mismatch_mask = _build_mismatch_mask(frames[first], frames[second])
        if (mismatch_mask.sum() > max(1, len(mismatch_mask) / 2)).any():
            conflicts[first].update(mismatch_mask.columns)
            conflicts[second].update(mismatch_mask.columns)
    renamed = dict(frames)
    for number, table in enumerate(sorted(conflicts, key=lambda table: str(table).casefold()), 1):
        prefix, feature_keys = f"table{number}", conflicts[table]
        names = [name for name in frames[table] if normalise_feature_name(name) in feature_keys]
        renamed[table] = frames[table].rename(columns={name: f"{prefix}:{name}" for name in names})
        problems.add_warning(
            table,
            f"another table has other values for {format_count(len(names), 'column')} "
            f"({format_items(names, 3)}), so their names now start with {prefix}:",
            "Rename the columns, or have every site use the same file names, which set the numbers",
        )
    return renamed


def _merge_frames(
    frames: dict[Table, pd.DataFrame], index: pd.Index, problems: Problems
) -> pd.DataFrame:
    """Merge equally named columns, such as FreeSurfer's eTIV or two batches of subjects."""
    spellings: dict[str, str] = {}
    for frame in frames.values():
        for name in frame:
            spellings.setdefault(normalise_feature_name(name), name)
    feature_keys = pd.Index(list(spellings))
    merged = np.full((len(index), len(feature_keys)), np.nan, dtype=np.float32)
    for table, frame in frames.items():
        included = frame[frame.index.isin(index)]
        cells = np.ix_(
            index.get_indexer(included.index),
            feature_keys.get_indexer(included.columns.map(normalise_feature_name)),
        )
        existing, incoming = merged[cells], included.to_numpy(np.float32)
        for row, column in np.argwhere(np.abs(incoming - existing) > 1e-4 * np.abs(existing))[:1]:
            cause = (
                "another file has other values for the same participant, such as "
                f"{included.index[row]}'s {included.columns[column]}"
            )
            problems.add_error(table, cause, "Keep one value for each participant")
        merged[cells] = np.fmax(existing, incoming)
    return pd.DataFrame(merged, index, list(spellings.values()))
