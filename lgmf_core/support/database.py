"""Open the SQLite databases that make ledgers and journals durable across crashes."""

import sqlite3
from pathlib import Path

from lgmf_core.support.errors import LgmfError

ENVIRONMENT_ERRORS = (
    "SQLITE_BUSY",
    "SQLITE_CANTOPEN",
    "SQLITE_FULL",
    "SQLITE_IOERR",
    "SQLITE_READONLY",
)


class DamagedDatabaseError(LgmfError):
    """The file is corrupt, truncated or not a database."""


def open_database(path: Path | None, schema: str, version: int) -> sqlite3.Connection:
    """Open or create a database with owner-only permissions.

    Args:
        path: The database file, or None for an in-memory database.
        schema: SQL that creates any missing tables. A format only ever adds tables, so running it
            upgrades an older file.
        version: The current format version.

    Raises:
        DamagedDatabaseError: If the file fails SQLite's integrity check.
        LgmfError: If the file is inaccessible, or its format is newer than `version`.
    """
    if path:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    try:
        database = sqlite3.connect(path or ":memory:", timeout=60, check_same_thread=False)
        [stored_version] = database.execute("PRAGMA user_version").fetchone()
        if stored_version > version:
            raise LgmfError(
                f"{path}: format {stored_version} is too new; the maximum is {version}. "
                "Upgrade LGMF."
            )
        # On macOS a plain fsync leaves the data in the drive's cache.
        database.executescript("PRAGMA synchronous = EXTRA; PRAGMA fullfsync = ON;")
        if stored_version < version:
            database.executescript(f"BEGIN; {schema} PRAGMA user_version = {version}; COMMIT;")
        if database.execute("PRAGMA quick_check").fetchone() != ("ok",):
            raise sqlite3.DatabaseError("the integrity check failed")
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(ENVIRONMENT_ERRORS):
            raise LgmfError(f"{path}: {error}. Check its permissions and the disk.") from None
        database.close()
        raise DamagedDatabaseError(f"{path}: damaged ({error}).") from None
    return database
