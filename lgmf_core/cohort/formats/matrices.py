"""Read one scan's .npy, .mat or delimited text file as a matrix with column names."""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
lazy from scipy.io import loadmat, whosmat

from lgmf_core.cohort.aliases import MISSING_VALUE_TOKENS, normalise_header
from lgmf_core.cohort.formats import filesystem
from lgmf_core.cohort.formats.delimiters import detect_delimiter
from lgmf_core.cohort.formats.numerals import (
    describe_parse_failure,
    parse_number_leniently,
    parse_numbers,
)
from lgmf_core.cohort.problems import UnusableFileError, format_count, format_items

SUFFIXES = (".npy", ".mat", ".1d", ".tsv", ".csv", ".txt")
MAX_PREAMBLE_LINES = 50
# A spreadsheet's #N/A or #DIV/0! is a value, so a line that starts with one is a time point.
COMMENT = re.compile(r"\s*#(?!N/A|[A-Z/0]+[!?])")
# Index columns that pandas, R, AFNI or users put before the regions.
NON_REGION_HEADERS = frozenset(
    {"", "unnamed0", "file", "subbrick", "time", "timepoint", "volume", "tr", "node"}
)
# Numeric codes such as -999 are valid signal values in a scan.
SERIES_MISSING_MARKERS = frozenset(
    marker for marker in MISSING_VALUE_TOKENS if not marker[-1:].isdigit()
)
TWO_LETTERS = re.compile(r"[^\W\d_]{2}")  # Occurs in names, and never in numbers.
NUMBER_PREFIX = re.compile(r"[-+−\uff0d]?([.,]?\d|inf)", re.IGNORECASE)
INFINITY_SPELLINGS = ("inf", "+inf", "infinity")

type MatrixValues = NDArray[np.float64]


@dataclass(frozen=True)
class Matrix:
    """Values of shape [row, column], with the columns' names if the file has any."""

    values: MatrixValues
    names: tuple[str, ...] = ()

    def select_columns(self, indices: Sequence[int]) -> Matrix:
        names = tuple(self.names[index] for index in indices if self.names)
        return Matrix(self.values[:, list(indices)], names)


def read_matrix(path: Path, decimal_mark: str | None = None) -> Matrix:
    """Read a matrix in the file's own orientation, with NaN for missing values.

    Args:
        path: The file. Any suffix but .npy and .mat is read as delimited text.
        decimal_mark: "." or "," as declared in site.yaml, or None to infer it.

    Raises:
        UnusableFileError: If the file is unreadable, too large or not one numeric matrix.
    """
    if path.suffix.lower() not in (".npy", ".mat"):
        return _read_text_matrix(path, decimal_mark)
    with translate_array_errors(path):
        array = _read_npy(path) if path.suffix.lower() == ".npy" else _read_mat(path)
    return Matrix(validate_matrix_values(path, array))


def validate_matrix_values(path: Path, array: NDArray[np.generic]) -> MatrixValues:
    """Check that `array` is a real 2-D array within the size limits, and copy it as float64."""
    if array.ndim != 2 or array.dtype.kind not in "fiu":
        cause = f"contains {array.dtype} values of shape {array.shape}"
        raise UnusableFileError(path, cause, "Save one matrix of real numbers, time by region")
    check_matrix_size(path, *array.shape)
    return np.array(array, dtype=np.float64, order="C")


@contextmanager
def translate_array_errors(path: Path) -> Iterator[None]:
    """Check that `path` is readable, and re-raise the block's errors as `UnusableFileError`."""
    filesystem.check_readable(path, filesystem.MAX_SERIES_BYTES)
    try:
        yield
    except UnusableFileError:
        raise
    except NotImplementedError:
        fix = "Save it with MATLAB's -v7 option, or use DPABI's .txt file"
        raise UnusableFileError(path, "is in MATLAB's v7.3 format", fix) from None
    except Exception:  # NumPy and SciPy raise many exception types for a corrupt file.
        cause = f"not a readable {path.suffix} array"
        raise UnusableFileError(path, cause, "Copy or export it again") from None


def check_matrix_size(path: Path, row_count: int, column_count: int) -> None:
    """Raise `UnusableFileError` if a matrix of this shape exceeds the limits for a scan."""
    filesystem.check_limit(path, row_count, filesystem.MAX_TIME_POINTS, "time points")
    filesystem.check_limit(path, column_count, filesystem.MAX_SCAN_COLUMNS, "columns")
    filesystem.check_limit(path, row_count * column_count, filesystem.MAX_TABLE_CELLS, "values")


def _read_npy(path: Path) -> MatrixValues:
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))


def _read_mat(path: Path) -> MatrixValues:
    shapes = {
        name: shape
        for name, shape, matlab_class in whosmat(path)
        if len(shape) == 2 and min(shape) > 1 and re.match("double|single|u?int", matlab_class)
    }
    if "ROISignals" not in shapes and len(shapes) != 1:
        cause = f"contains {f'the matrices {format_items(shapes)}' if shapes else 'no matrix'}"
        raise UnusableFileError(path, cause, "Save the time series as the variable ROISignals")
    name = "ROISignals" if "ROISignals" in shapes else next(iter(shapes))
    check_matrix_size(path, *shapes[name])  # A small file can decompress to a huge matrix.
    return np.asarray(loadmat(path, variable_names=[name])[name])


def _read_text_matrix(path: Path, decimal_mark: str | None) -> Matrix:
    text = filesystem.read_text(path, filesystem.MAX_SERIES_BYTES)
    check_matrix_size(path, text.count("\n") - MAX_PREAMBLE_LINES, 0)
    lines = {
        number: line
        for number, line in enumerate(text.split("\n"), start=1)
        if line.strip("\t;,| \x1a")
    }
    rows = {number: line for number, line in lines.items() if not COMMENT.match(line)}
    if not rows:
        raise UnusableFileError(path, "has no numbers", "Export the time series again")
    middle_row = list(rows.values())[len(rows) // 2]
    filesystem.check_limit(
        path, max(map(len, lines.values())), filesystem.MAX_LINE_LENGTH, "bytes a row"
    )
    delimiter = detect_delimiter([middle_row]).strip(" ") or None  # None means any whitespace.
    width = len(_split_cells(middle_row, delimiter))
    check_matrix_size(path, len(rows), width)

    body_start = _find_first_data_line(path, rows, delimiter)
    preamble = [
        _split_cells(line.lstrip("# "), delimiter)
        for number, line in lines.items()
        if number < body_start
    ]
    # Exclude commented-out time points.
    first_row = _extract_numbers(_split_cells(rows[body_start], delimiter))
    preamble = [cells for cells in preamble if _is_header(cells, next_row=first_row)]
    # Exclude titles that a spreadsheet padded with empty cells.
    preamble = [cells for cells in preamble if 2 * cells.count("") <= len(cells)]
    # R writes no header cell above its row names.
    headers = [[""] * (width - len(cells)) + cells for cells in preamble if len(cells) == width - 1]
    headers += [cells for cells in preamble if len(cells) == width]
    # The row of names has more distinct cells than a title or a row of units.
    header = [name.lstrip("#") for name in max(headers, key=lambda row: len(set(row)), default=[])]
    columns = [column for column in range(width) if not header or _is_region(header[column])]
    body = {number: line for number, line in rows.items() if number >= body_start}
    if columns[:1] == [0] and _has_row_names(body.values(), delimiter):
        columns.pop(0)  # A connectivity matrix may have row names too.
    if (
        not header
        and columns
        and delimiter
        and all(line.endswith(delimiter) for line in body.values())
    ):
        columns.pop()  # MATLAB ends each line with the delimiter.
    values = _parse_with_pandas(body.values(), delimiter, width, columns)
    if values is None:
        values = _parse_cell_by_cell(path, body, delimiter, width, columns, decimal_mark)
    return _drop_index_labels(values, [header[column] for column in columns] if header else [])


def _split_cells(line: str, delimiter: str | None) -> list[str]:
    if '"' in line:
        cells = next(csv.reader([line], delimiter=delimiter or " ", skipinitialspace=True))
        return [cell.strip() for cell in cells]
    return [cell.strip() for cell in line.split(delimiter)]


def _is_region(name: str) -> bool:
    return normalise_header(name) not in NON_REGION_HEADERS


def _has_row_names(lines: Iterable[str], delimiter: str | None) -> bool:
    cells = [line.split(delimiter, 1)[0] for line in lines]
    return 1 < len(cells) == len(set(cells)) and all(map(TWO_LETTERS.search, cells))


def _extract_numbers(cells: list[str]) -> list[float]:
    """Parse a row's numeric cells leniently, only to distinguish data from headers."""
    numbers = []
    for cell in filter(NUMBER_PREFIX.match, cells):
        try:
            numbers.append(float(cell))
        except ValueError:
            numbers.append(parse_number_leniently(cell))
    return [number for number in numbers if not math.isnan(number)]


def _find_first_data_line(path: Path, rows: dict[int, str], delimiter: str | None) -> int:
    """Return the number of the first line that is neither a title nor a header."""
    lines = list(rows.values())
    for index, line_number in enumerate(islice(rows, MAX_PREAMBLE_LINES)):
        later_rows = (
            _extract_numbers(_split_cells(line, delimiter)) for line in lines[index + 1 :]
        )
        if not _is_header(
            _split_cells(lines[index], delimiter), next(filter(None, later_rows), [])
        ):
            return line_number
    raise UnusableFileError(path, "has no rows of numbers", "Export the time series again")


def _is_header(cells: list[str], next_row: list[float]) -> bool:
    numbers = _extract_numbers(cells)
    word_count = sum(cell.casefold() not in SERIES_MISSING_MARKERS for cell in cells) - len(numbers)
    return (word_count > 0 and word_count >= len(numbers)) or _is_numeric_header(numbers, next_row)


def _is_numeric_header(row: list[float], next_row: list[float]) -> bool:
    """Distinguish integer labels, such as 0 1 2 or AAL's 2001 2002 2101, from a time point."""
    if len(row) < 2 or len(set(row)) < len(row) or not all(map(float.is_integer, row)):
        return False
    is_range = row[0] in (0, 1) and row[-1] - row[0] == len(row) - 1 and row == sorted(row)
    is_only_sorted_row = len(row) >= 10 and row == sorted(row) and next_row != sorted(next_row)
    non_integer_count = sum(not number.is_integer() for number in next_row)
    return (
        is_range or is_only_sorted_row or (min(row) >= 0 and non_integer_count > len(next_row) / 2)
    )


def _parse_with_pandas(
    lines: Iterable[str], delimiter: str | None, width: int, columns: list[int]
) -> MatrixValues | None:
    """Parse plain numbers, as pipelines write them, or return None for any other content."""
    # pandas reads full-precision numbers from one long column over twice as fast as from a wide
    # table, and over twice as fast as NumPy does.
    rows = [
        line.replace(delimiter, "\n") if delimiter else "\n".join(line.split()) for line in lines
    ]
    if not columns or any(row.count("\n") != width - 1 for row in rows):
        return None
    skip_left, skip_right = columns[0], width - 1 - columns[-1]
    text = "\n".join(
        [*(row.split("\n", skip_left)[-1].rsplit("\n", skip_right)[0] for row in rows), ""]
    )
    try:
        flat = pd.read_csv(
            io.BytesIO(text.encode()), sep="\t", header=None, dtype=float, skip_blank_lines=False
        )
        values: MatrixValues = flat.to_numpy().reshape(len(rows), len(columns))
    except ValueError:
        return None
    return None if np.isinf(values).any() else values


def _parse_cell_by_cell(
    path: Path,
    rows: dict[int, str],
    delimiter: str | None,
    width: int,
    columns: list[int],
    decimal_mark: str | None,
) -> MatrixValues:
    table = {number: _split_cells(line, delimiter) for number, line in rows.items()}
    for number, row in table.items():
        if len(row) != width:
            cause = f"{format_count(len(row), 'value')} where other rows have {width}"
            raise UnusableFileError(f"{path}, row {number}", cause, "Export the whole file again")
    cells = np.array(list(table.values()), dtype=object)[:, columns]
    values, invalid_mask = parse_numbers(cells, SERIES_MISSING_MARKERS, decimal_mark)
    if len(cells) == len(columns):  # The diagonal of a Fisher z matrix may be infinite.
        indices = np.flatnonzero(
            [cell.casefold() in INFINITY_SPELLINGS for cell in cells.diagonal()]
        )
        values[indices, indices], invalid_mask[indices, indices] = np.inf, False
    if invalid_mask.any():
        row_index, column_index = np.argwhere(invalid_mask)[0]
        location = f"{path}, row {list(table)[row_index]}"
        raise UnusableFileError(location, *describe_parse_failure(cells[row_index, column_index]))
    return values


def _drop_index_labels(values: MatrixValues, names: list[str]) -> Matrix:
    """Drop a first column that only indexes the rows, and a header that only indexes columns."""
    names = [re.sub(r"^(\d+)\.0+$", r"\1", name) for name in names]
    steps = np.diff(values[:, :1], axis=0)
    has_time_index = (
        steps.size > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-6, atol=0)
    )
    if has_time_index or _has_region_code_column(values, names):
        values, names = values[:, 1:], names[1:]
    if names and all(name.isdecimal() for name in names):
        numbers = np.array([float(name) for name in names])
        if numbers.min() <= 1 and (np.diff(np.sort(numbers)) == 1).all():
            order = np.argsort(numbers)
            is_symmetric = np.array_equal(values, values.T, equal_nan=True)
            return Matrix(values[np.ix_(order, order)] if is_symmetric else values[:, order])
    return Matrix(values, tuple(names))


def _has_region_code_column(values: MatrixValues, names: list[str]) -> bool:
    """Return whether a connectivity matrix's first column repeats the header's region codes."""
    return len(values) == len(names) - 1 and [f"{code:g}" for code in values[:, 0]] == names[1:]
