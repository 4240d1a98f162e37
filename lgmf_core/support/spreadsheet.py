"""Write CSV files that are safe from formula injection in spreadsheets."""

from pathlib import Path

import pandas as pd

from lgmf_core.support.storage import write_atomically

FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def write_csv(
    table: pd.DataFrame, path: Path, *, private: bool = False, digits: int | None = None
) -> None:
    """Write `table` atomically, without its index. Formula-like text gets a leading apostrophe.

    Args:
        table: The table to write.
        path: The output file.
        private: Whether only the file's owner may read it.
        digits: The significant digits of floats, or None for full precision.
    """
    escaped = table.apply(
        lambda cells: cells if cells.dtype.kind in "fiub" else cells.map(_escape_formula)
    )
    float_format = f"%.{digits}g" if digits else None
    text = escaped.rename(columns=_escape_formula).to_csv(index=False, float_format=float_format)
    write_atomically(path, text.encode(), private=private)


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_PREFIXES) else cell
