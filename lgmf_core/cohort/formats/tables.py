"""Read delimited text files and xlsx workbooks as tables of strings with row numbers."""

import csv
import io
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
lazy import openpyxl

from lgmf_core.cohort.formats.delimiters import (
    KeyPredicate,
    NumberedRow,
    detect_delimiter,
    split_rows,
)
from lgmf_core.cohort.formats.filesystem import (
    MAX_TABLE_CELLS,
    MAX_TABLE_ROWS,
    MEGABYTE,
    check_limit,
    check_readable,
    read_text,
)
from lgmf_core.cohort.formats.numerals import Cells
from lgmf_core.cohort.problems import Problems, UnusableFileError, format_count, format_items

SUFFIXES = (".tsv", ".csv", ".txt", ".xlsx")
MAX_PREAMBLE_ROWS = 50


@dataclass(frozen=True, eq=False)
class Table:
    """A text file's table, or one sheet of a workbook.

    Attributes:
        cells: The strings below the header, of shape [row, column].
        row_numbers: Each row's number in the file, from 1.
    """

    path: Path
    sheet: str | None
    header: list[str]
    cells: Cells
    row_numbers: list[int]

    def __str__(self) -> str:
        return f"{self.path}, sheet {self.sheet}" if self.sheet else str(self.path)

    def format_location(self, row_index: int) -> str:
        """Return the file, sheet and row number of `cells[row_index]`, for a diagnostic."""
        return f"{self}, row {self.row_numbers[row_index]}"


def read_tables(
    path: Path,
    is_key: KeyPredicate,
    max_bytes: int,
    problems: Problems,
    sheets: Collection[str] = (),
) -> list[Table]:
    """Read a text file's table, or a workbook's tables.

    The header is the fullest of the leading rows that have a cell accepted by `is_key`. Without
    such a row it is the first that spans the table, and only a workbook's first sheet is read.

    Args:
        path: The file. Any suffix but .xlsx is read as delimited text.
        is_key: Recognises the header of the identifier column.
        max_bytes: The limit on the file's size, and on a workbook's uncompressed size.
        problems: Receives an error for each text row whose width differs from the header's.
        sheets: The sheets to read, or empty for all.

    Raises:
        UnusableFileError: If the file is unreadable, empty or too large, or lacks one of `sheets`.
    """
    if path.suffix.lower() == ".xlsx":
        all_sheets = _read_workbook(path, max_bytes, sheets)
        keyed_sheets = {
            name: rows for name, rows in all_sheets.items() if _find_header_index(rows, is_key) >= 0
        }
        return [
            _build_table(path, name, rows, is_key, problems)
            for name, rows in (keyed_sheets.items() or islice(all_sheets.items(), 1))
        ]
    text = read_text(path, max_bytes)
    check_limit(path, text.count("\n"), MAX_TABLE_ROWS, "rows")
    leading_lines = list(islice(io.StringIO(text[: 5 * MEGABYTE]), MAX_PREAMBLE_ROWS))
    delimiter = detect_delimiter(leading_lines, is_key)
    try:
        rows = _collect_rows(path, split_rows(io.StringIO(text), delimiter, strict=True))
    except csv.Error as error:
        fix = "Close the quotation mark, or save the table again as CSV"
        raise UnusableFileError(path, f"cannot be split into cells ({error})", fix) from None
    _reject_quoted_rows(path, text, rows, delimiter)
    return [_build_table(path, None, rows, is_key, problems)]


def _reject_quoted_rows(path: Path, text: str, rows: list[NumberedRow], delimiter: str) -> None:
    """Raise if a cell spans whole rows, as it does between two subjects' stray quotation marks."""
    if '"' not in text:
        return
    lines, start = text.split("\n"), 0
    min_delimiter_count = max(1, max(len(cells) for _, cells in rows or [(0, [])]) - 1)
    for end, _ in rows:
        full_line_numbers = [
            number
            for number, line in enumerate(lines[start:end], start + 1)
            if line.count(delimiter) >= min_delimiter_count and line.strip(f'{delimiter}"\r ')
        ]
        if len(full_line_numbers) > 1:
            cause = f"a quotation mark joins lines {full_line_numbers[0]} to {end} into one row"
            raise UnusableFileError(path, cause, "Remove it, or the line breaks in that cell")
        start = end


def _read_workbook(
    path: Path, max_bytes: int, sheets: Collection[str]
) -> dict[str, list[NumberedRow]]:
    check_readable(path, max_bytes)
    try:
        with zipfile.ZipFile(path) as archive:
            megabytes = sum(member.file_size for member in archive.infolist()) // MEGABYTE
        check_limit(path, megabytes, max_bytes // MEGABYTE, "MB when unpacked")
        with warnings.catch_warnings(action="ignore"), path.open("rb") as file:
            workbook = openpyxl.load_workbook(file, read_only=True, data_only=True)
            if missing_sheets := set(sheets) - set(workbook.sheetnames):
                available = format_items(workbook.sheetnames)
                fix = f"List only these under `sheets` in site.yaml: {available}"
                raise UnusableFileError(path, f"has no sheet {format_items(missing_sheets)}", fix)
            return {
                sheet.title: _collect_rows(path, _iterate_sheet_rows(sheet))
                for sheet in workbook.worksheets
                if sheet.title in sheets or not sheets
            }
    except UnusableFileError:
        raise
    except Exception as error:  # A corrupt workbook can fail in its zip, XML or cell layer.
        cause = f"not a readable workbook ({error})"
        raise UnusableFileError(path, cause, "Save it again as .xlsx or CSV") from None


def _iterate_sheet_rows(sheet: Any) -> Iterator[NumberedRow]:
    sheet.reset_dimensions()  # Some programs store wrong dimensions, which would truncate rows.
    for row_number, cells in enumerate(sheet.iter_rows(), start=1):
        texts = [_format_cell(cell.value, cell.number_format) for cell in cells]
        if any(texts):
            yield row_number, texts


def _format_cell(value: object, number_format: str | None) -> str:
    if isinstance(value, int) and set(number_format or "") == {"0"}:
        return str(value).zfill(len(number_format or ""))  # Only the format has the leading zeros.
    return "" if value is None else " ".join(normalize("NFC", str(value)).split())


def _collect_rows(path: Path, rows: Iterable[NumberedRow]) -> list[NumberedRow]:
    """Collect `rows` into a list, stopping with an error at the row or cell limit."""
    collected: list[NumberedRow] = []
    max_width = 0
    for row in rows:
        collected.append(row)
        max_width = max(max_width, len(row[1]))
        check_limit(path, len(collected), MAX_TABLE_ROWS, "rows")
        check_limit(path, len(collected) * max_width, MAX_TABLE_CELLS, "cells")
    return collected


def _count_non_empty(cells: Sequence[str]) -> int:
    return len(cells) - cells.count("")


def _is_comment(cells: Sequence[str]) -> bool:
    """A row that starts with an identifier such as #12, or with #N/A, is not a comment."""
    return cells[0].split(" ")[0] == "#" or (
        cells[0].startswith("#") and _count_non_empty(cells) == 1
    )


def _find_header_index(rows: Sequence[NumberedRow], is_key: KeyPredicate) -> int:
    """Return the fullest row with a key, or -1. A title can contain the key "subject" too."""
    leading_rows = [cells for _, cells in rows[:MAX_PREAMBLE_ROWS]]
    candidates = [index for index, cells in enumerate(leading_rows) if any(map(is_key, cells))]
    return max(candidates, key=lambda index: _count_non_empty(leading_rows[index]), default=-1)


def _build_table(
    path: Path, sheet: str | None, rows: list[NumberedRow], is_key: KeyPredicate, problems: Problems
) -> Table:
    if not rows:
        raise UnusableFileError(path, "is empty", "Add a header and a row for each participant")
    header_index = _find_header_index(rows, is_key)
    if header_index < 0:
        counts = [_count_non_empty(cells) for _, cells in rows[:MAX_PREAMBLE_ROWS]]
        header_index = next(index for index, count in enumerate(counts) if count >= max(counts) - 1)
    header = rows[header_index][1]
    body = [
        (row_number, cells)
        for row_number, cells in rows[header_index + 1 :]
        if cells != header and not _is_comment(cells)
    ]
    width = max(index for index, name in enumerate(header) if name) + 1
    table = Table(
        path,
        sheet,
        header[:width],
        np.full((len(body), width), "", dtype=object),
        [row_number for row_number, _ in body],
    )
    for row_index, (_, cells) in enumerate(body):
        table.cells[row_index, : len(cells)] = cells[:width]
        # In a text file, a missing or extra delimiter shifts every later value by one column.
        if not sheet and (len(cells) < width or any(cells[len(header) :])):
            problems.add_error(
                table.format_location(row_index),
                f"{format_count(len(cells), 'cell')} under a header of {width}",
                "Give the row one cell for each column, with n/a for missing values, or remove it",
            )
    return table
