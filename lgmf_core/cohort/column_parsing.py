"""Parse the text of the participants table into labels and numbers."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from lgmf_core.cohort import aliases
from lgmf_core.cohort.aliases import COLUMN_ALIASES, normalise_label
from lgmf_core.cohort.formats.numerals import (
    describe_parse_failure,
    parse_numbers,
    replace_decimal_comma,
)
from lgmf_core.cohort.problems import SETTING_PLACEHOLDER, Problems, format_count, format_items
from lgmf_core.cohort.site_data import convert_to_text
from lgmf_core.cohort.site_file import MAX_REPETITION_TIME_SECONDS, SiteFile

type LabelMapping = Mapping[str, str | None]

# Each column's default labels, and the values that site.yaml may map a label to.
CATEGORICAL_COLUMNS: dict[str, tuple[LabelMapping, str]] = {
    "diagnosis": (aliases.DIAGNOSIS_ALIASES, "patient, control or exclude"),
    "sex": (aliases.SEX_ALIASES, "male, female or null"),
}
PLAUSIBLE_RANGES = {
    "age": (1, 110, "years"),
    "education": (0, 40, "years"),
    "mean_fd": (0, 20, "mm"),
    "repetition_time": (0.01, MAX_REPETITION_TIME_SECONDS, "seconds"),
}
RARE_AGE_YEARS, MAX_RARE_AGE_FRACTION = 100, 0.1
MIN_AGE_MONTHS = 60
# Cohorts bin ages for anonymity: 20-25, or 89+ for the oldest. DICOM writes 031Y.
YEARS_PATTERN = re.compile(
    r"(?:[>≥]=? ?)?(?P<low>\d[\d.,]*)(?: ?(?:[-\u2013]|to) ?(?P<high>\d[\d.,]*))? ?\+?"
    r" ?(?:y|yrs?|years?)?(?: (?:or|and) (?:older|over|above))?",
    re.IGNORECASE,
)


def parse_columns(
    table: pd.DataFrame,
    path: Path,
    label_mappings: Mapping[str, LabelMapping],
    settings: SiteFile,
    problems: Problems,
) -> pd.DataFrame:
    """Convert the standard columns of `table` to the types that `SiteData.participants` has.

    Args:
        table: Text cells under the standard column names, indexed by each row's location.
        path: The table's file, for messages.
        label_mappings: For `diagnosis` and `sex`, each normalised label's standard value.
        settings: Gives the decimal mark.
        problems: Receives unknown labels, unparsable numbers and implausible values.

    Returns:
        The parsed table, with the original diagnosis labels in `diagnosis_as_written`.
    """
    diagnosis, sex = (
        _parse_labels(table[column], label_mappings[column], problems)
        for column in CATEGORICAL_COLUMNS
    )
    parsed_columns = {
        "diagnosis": diagnosis,
        "sex": sex.map({"male": 1, "female": 0}).astype(float),
        "fold": table["fold"].str.replace(r"(?<=\d)[.,]0+$", "", regex=True),
        "diagnosis_as_written": table["diagnosis"],
    }
    for column in table.columns.intersection(list(PLAUSIBLE_RANGES)):
        parsed_columns[column] = _parse_measurements(table[column], settings, problems)
    for column in table.columns.difference(list(COLUMN_ALIASES)):
        # A score such as BDI stays text, but needs a decimal point for later conversion. Each cell
        # is converted alone, so that no subject's value depends on another's.
        parsed_columns[column] = convert_to_text(
            table[column].map(replace_decimal_comma, na_action="ignore")
        )
    for column in ("age", "sex"):
        if missing_ids := list(table.loc[table[column].isna(), "participant_id"]):
            problems.add_warning(
                path,
                f"no {column} for {format_count(len(missing_ids), 'participant')} "
                f"({format_items(missing_ids)})",
                "They are used without it. Fill it in, or name its column under `columns` in "
                "site.yaml",
            )
    return pd.DataFrame(dict(table.items()) | parsed_columns)


def _parse_labels(
    raw_values: pd.Series, label_mapping: LabelMapping, problems: Problems
) -> pd.Series:
    column = str(raw_values.name)
    for label in raw_values.dropna().unique():
        if normalise_label(label) not in label_mapping:
            locations = raw_values.index[raw_values == label]
            other_rows = f" (also in {format_count(len(locations) - 1, 'other row')})" * (
                len(locations) > 1
            )
            code_note = ", and cohorts use codes in opposite ways" * bool(
                re.fullmatch(r"-?\d+", label)
            )
            problems.add_error(
                locations[0],
                f"unknown {column} {label[:40]!r}{other_rows}{code_note}",
                f"Correct it, or write {SETTING_PLACEHOLDER}, where MEANING is "
                f"{CATEGORICAL_COLUMNS[column][1]}",
                **{column: {label[:40]: "MEANING"}},
            )
    return convert_to_text(
        raw_values.fillna("").map(lambda label: label_mapping.get(normalise_label(label)))
    )


def _parse_measurements(raw_values: pd.Series, settings: SiteFile, problems: Problems) -> pd.Series:
    """Parse numbers. A range of years becomes its midpoint, and an implausible value NaN."""
    column = str(raw_values.name)
    minimum, maximum, unit = PLAUSIBLE_RANGES[column]
    texts = raw_values.fillna("").tolist()
    ranges = [_split_year_range(text) if unit == "years" else (text, text) for text in texts]
    cells = np.array(ranges, dtype=object).reshape(-1, 2)
    bounds, unparsed_mask = parse_numbers(cells, aliases.MISSING_VALUE_TOKENS, settings.decimal)
    values = bounds.mean(axis=1)
    for row in np.flatnonzero(unparsed_mask.any(axis=1) | (bounds[:, 0] > bounds[:, 1])):
        cause, fix = describe_parse_failure(texts[row])
        problems.add_error(raw_values.index[row], f"{column} {cause}", fix)
    if column == "age" and "age" not in settings.confirmed:
        _report_age_unit(pd.Series(values, raw_values.index), problems)
    for row in np.flatnonzero((values < minimum) | (values > maximum)):
        problems.add_warning(
            raw_values.index[row],
            f"{column} {values[row]:g} is implausible, and is treated as missing",
            f"Give it in {unit}, from {minimum:g} to {maximum:g}",
        )
        values[row] = np.nan
    return pd.Series(values, index=raw_values.index)


def _report_age_unit(ages: pd.Series, problems: Problems) -> None:
    """Report a column that is not in years. Otherwise its values up to 110 would pass as years."""
    code_mask = ages.astype(str).str.fullmatch(r"(\d)\1{2,}\.0")  # Such as 888 or 999.
    ages = ages[(ages > 0) & ~code_mask]
    rare_ages = ages[ages > RARE_AGE_YEARS]
    is_frequent = rare_ages.nunique() > 1 and len(rare_ages) >= MAX_RARE_AGE_FRACTION * len(ages)
    if (is_frequent and ages.median() > MIN_AGE_MONTHS) or ages.min() > PLAUSIBLE_RANGES["age"][1]:
        problems.add_error(
            rare_ages.index[0],
            f"age is not in years, and may be in months: {len(rare_ages)} of {len(ages)} values "
            f"exceed {RARE_AGE_YEARS}",
            "Convert the column to years. If it is in years, write `confirmed: [age]` in site.yaml",
        )


def _split_year_range(text: str) -> tuple[str, str]:
    match = YEARS_PATTERN.fullmatch(text)
    return (match["low"], match["high"] or match["low"]) if match else (text, text)
