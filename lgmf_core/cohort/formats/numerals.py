"""Parse text cells as numbers, with a decimal point or a decimal comma."""

import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from unicodedata import normalize

import numpy as np
from numpy.typing import NDArray

from lgmf_core.cohort.formats.conventions import infer_convention

type Cells = NDArray[np.object_]

UNPARSED = math.inf  # The sentinel for a cell that is neither a number nor a missing value.
OTHER_MARK = {".": ",", ",": "."}
# Depending on the locale, the mark in 1,234 or 1.234 is a decimal or a thousands separator.
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}")
DECIMAL_COMMA_NUMBER = re.compile(r"^(-?\d+),(\d\d?|\d{4,})$")
# Keyed by decimal mark.
NUMBER_PATTERNS = {
    mark: re.compile(
        rf"[-+]?(?=[{mark}]?\d)(\d*|[1-9]\d{{0,2}}([{other} '])\d{{3}}(\2\d{{3}})*)"
        rf"([{mark}]\d*)?([eE][-+]?\d+)?"
    )
    for mark, other in OTHER_MARK.items()
}


def parse_numbers(
    cells: Cells, missing_markers: Collection[str], decimal_mark: str | None
) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Parse an array of strings.

    Args:
        cells: Strings, of any shape. In a table, the first axis is the subject.
        missing_markers: Case-folded spellings of a missing value. A numeric one, such as -999,
            matches by value.
        decimal_mark: "." or "," as declared in site.yaml, or None to infer it from `cells`.

    Returns:
        The values, with NaN for missing and invalid cells, and a mask of the invalid cells, which
        are unparsable or outside the float32 range. Both have the shape of `cells`.
    """
    values = None
    if decimal_mark != ",":
        with suppress(ValueError):  # A much faster path, which suffices for most tables.
            values = np.where(np.isin(cells, ["", "n/a"]), "nan", cells).astype(np.float64)
    if values is None:
        values = _parse_cells(cells, missing_markers, decimal_mark)
    invalid_mask = np.abs(values) > np.finfo(np.float32).max
    missing_codes = []
    for marker in missing_markers:  # Both paths must agree, since any one cell selects the path.
        with suppress(ValueError):
            missing_codes.append(float(marker))
    values[invalid_mask | np.isin(values, missing_codes)] = np.nan
    return values, invalid_mask


def parse_number_leniently(cell: str) -> float:
    """Parse one cell in isolation, taking an ambiguous mark as decimal. Return NaN on failure."""
    number = _parse_number(_normalise_cell(cell), {".": True, ",": True})
    return math.nan if number == UNPARSED else number


def replace_decimal_comma(cell: str) -> str:
    """Rewrite `cell` with a decimal point if it is a number with an unambiguous decimal comma."""
    return DECIMAL_COMMA_NUMBER.sub(r"\1.\2", cell)


def describe_parse_failure(cell: str) -> tuple[str, str]:
    """Return the cause and the fix for a cell that `parse_numbers` marked as invalid."""
    if AMBIGUOUS_NUMBER.fullmatch(cell):
        return (
            f"{cell!r} could contain a decimal mark or a thousands mark",
            "Write `decimal: ','` or `decimal: '.'` in site.yaml, and use the same marks in "
            "every row",
        )
    return f"{cell[:40]!r} is not a usable number", "Correct it, or write n/a"


def _normalise_cell(cell: str) -> str:
    return normalize("NFKC", cell).replace("−", "-")


def _split_rows(cells: Cells) -> list[list[str]]:
    rows: list[list[str]] = cells.reshape(len(cells), math.prod(cells.shape[1:])).tolist()
    return rows


def _parse_cells(
    cells: Cells, missing_markers: Collection[str], decimal_mark: str | None
) -> NDArray[np.float64]:
    rows = [[_normalise_cell(cell) for cell in row] for row in _split_rows(cells)]
    is_decimal = _infer_decimal_marks(rows, decimal_mark)
    values = [
        math.nan if text.casefold() in missing_markers else _parse_number(text, is_decimal)
        for row in rows
        for text in row
    ]
    return np.reshape(values, cells.shape)


def _infer_decimal_marks(rows: Sequence[list[str]], declared_mark: str | None) -> dict[str, bool]:
    """Map each mark to whether it is decimal, where the rows' unambiguous cells decide that."""
    votes: dict[str, Counter[bool]] = {".": Counter(), ",": Counter()}
    for row in rows:
        for mark, is_decimal in {use for text in set(row) for use in _find_mark_uses(text)}:
            votes[mark][is_decimal] += 1
    if not declared_mark and not any(votes.values()):
        return {".": True}
    # The cells override site.yaml: a site may have decimal commas in its own tables and decimal
    # points in FreeSurfer's.
    inferred = {
        mark: infer_convention(mark_votes, declared_mark in (None, mark), len(rows))
        for mark, mark_votes in votes.items()
        if declared_mark or mark_votes
    }
    return {mark: is_decimal for mark, is_decimal in inferred.items() if is_decimal is not None}


def _find_mark_uses(text: str) -> list[tuple[str, bool]]:
    """Return each mark in `text` and whether it is decimal, if `text` has only one reading."""
    matching = [mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(text)]
    if len(matching) != 1:
        return []
    return [(mark, mark == matching[0]) for mark in NUMBER_PATTERNS if mark in text]


def _parse_number(text: str, is_decimal: dict[str, bool]) -> float:
    if ambiguous_match := AMBIGUOUS_NUMBER.fullmatch(text):
        mark = ambiguous_match[1]
        if mark not in is_decimal:
            return UNPARSED
        return float(text.replace(mark, "." if is_decimal[mark] else ""))
    for mark, pattern in NUMBER_PATTERNS.items():
        if pattern.fullmatch(text):
            ungrouped = text.replace(OTHER_MARK[mark], "").replace(" ", "").replace("'", "")
            return float(ungrouped.replace(mark, "."))
    return UNPARSED
