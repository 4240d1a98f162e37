"""Detect the delimiter of a text table, and split its lines into cells."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import median_high

# In order of preference: later characters are more likely to occur within a cell.
DELIMITERS = "\t;|, "
SPACE_SEPARATED_NUMBERS = re.compile(r"[-+−\deE,.]*\d( +[-+−\deE,.]+)+")

type NumberedRow = tuple[int, list[str]]  # The line number, from 1, and the cells.
type KeyPredicate = Callable[[str], bool]  # Whether a cell is a header that the caller expects.


def detect_delimiter(lines: Sequence[str], is_key: KeyPredicate | None = None) -> str:
    """Return the first of `DELIMITERS` that splits at least half of `lines`, or else a tab.

    A delimiter that yields a cell accepted by `is_key` takes precedence. A space stands for any
    run of spaces.
    """
    candidates = []
    for delimiter in DELIMITERS:
        try:
            rows = [cells for _, cells in split_rows(map(str.strip, lines), delimiter)]
        except csv.Error:  # With the wrong delimiter, a wide row exceeds csv's field size limit.
            continue
        width = median_high([len(cells) for cells in rows] or [0])
        if width < 2 or (delimiter == "," and SPACE_SEPARATED_NUMBERS.fullmatch(lines[-1].strip())):
            continue
        # Spaces also split prose, so a space-delimited header must be about as wide as the rows.
        headers = [cells for cells in rows if delimiter != " " or width - len(cells) in (0, 1)]
        if is_key is None or any(is_key(cell) for cells in headers for cell in cells):
            return delimiter
        candidates.append(delimiter)
    return candidates[0] if candidates else DELIMITERS[0]


def split_rows(
    lines: Iterable[str], delimiter: str, *, strict: bool = False
) -> Iterator[NumberedRow]:
    """Yield each non-empty row with its line number, collapsing whitespace within cells.

    Raises:
        csv.Error: If `strict` and a quotation mark is not closed. Without `strict`, the quoted
            cell includes all later lines.
    """
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    for cells in reader:
        cells = [" ".join(cell.split()) for cell in cells]
        if any(cells):
            yield reader.line_num, cells
