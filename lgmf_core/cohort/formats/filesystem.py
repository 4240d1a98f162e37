"""List and read a site's files within size limits.

The limits are far above real use. They reject a wrong file before it exhausts the memory.
"""

import os
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

from lgmf_core.cohort.problems import UnusableFileError

MEGABYTE = 1_000_000
MAX_PARTICIPANTS_BYTES = 100 * MEGABYTE
MAX_ANATOMY_BYTES = 500 * MEGABYTE
MAX_SERIES_BYTES = 200 * MEGABYTE
MAX_SIDECAR_BYTES = 10 * MEGABYTE
MAX_TABLE_ROWS = 200_000
MAX_TABLE_CELLS = 60_000_000
MAX_TIME_POINTS = 50_000
MAX_SCAN_COLUMNS = 5_000
MAX_LINE_LENGTH = 1_000_000
MAX_SITE_FILES = 2_000_000


def check_limit(path: Path, item_count: int, limit: int, unit: str) -> None:
    """Raise `UnusableFileError` if `item_count` exceeds `limit`. `unit` is a plural noun."""
    if item_count > limit:
        raise UnusableFileError(
            path, f"over the limit of {limit:,} {unit}", "Check that this is the right file"
        )


def is_visible(name: str) -> bool:
    """Return False for hidden files, Excel lock files and macOS archive metadata."""
    return not name.startswith((".", "~$", "__MACOSX"))


def walk_files(root: Path) -> Iterator[Path]:
    """Yield the visible files below `root` in order. Unlike pathlib's `**`, follow symlinks."""
    visited, entry_count = set(), 0
    for parent, directories, names in os.walk(root, followlinks=True):
        entry_count += len(directories) + len(names)
        check_limit(root, entry_count, MAX_SITE_FILES, "files")
        if (real_path := os.path.realpath(parent)) in visited:  # A symlink cycle.
            directories.clear()
            continue
        visited.add(real_path)
        directories[:] = sorted(filter(is_visible, directories))
        yield from (Path(parent, name) for name in sorted(names) if is_visible(name))


def check_readable(path: Path, max_bytes: int) -> None:
    """Raise `UnusableFileError` for a missing, special or oversized file, without reading it."""
    if not path.is_file():
        raise UnusableFileError(
            path, "no such file, or a broken symbolic link", "Check the path, or fetch the file"
        )
    check_limit(path, -(-path.stat().st_size // MEGABYTE), max_bytes // MEGABYTE, "MB")


def read_text(path: Path, max_bytes: int) -> str:
    """Read a UTF-8 file, with or without a byte-order mark, into Unicode form NFC.

    Raises:
        UnusableFileError: If the file is missing, unreadable, over `max_bytes` or not UTF-8.
    """
    check_readable(path, max_bytes)
    try:
        return normalize("NFC", path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        row_number = error.object.count(b"\n", 0, error.start) + 1
        cause = "the encoding is not UTF-8"
        raise UnusableFileError(f"{path}, row {row_number}", cause, "Save it as UTF-8") from None
    except OSError as error:
        raise UnusableFileError(path, str(error.strerror), "Check its permissions") from None
