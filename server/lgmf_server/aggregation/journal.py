"""The coordinator's checkpoint: the plan, every finished aggregate and every attempt.

A study is a deterministic function of its aggregates, so a restart replays them and continues.
"""

import hashlib
import logging
import sqlite3
from collections import Counter
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from lgmf_core.privacy.accounting import LedgerEntry
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.support.database import DamagedDatabaseError, open_database
from lgmf_core.support.storage import write_atomically
from lgmf_server.aggregation.planning import ValidatedPlan

log = logging.getLogger(__name__)

FORMAT_VERSION = 3
# Stored names: `sums` are the aggregates, `pool` is the partition, `cost` μ² and `noise` σ.
SCHEMA = """
CREATE TABLE IF NOT EXISTS sums (label TEXT PRIMARY KEY, reply BLOB);
CREATE TABLE IF NOT EXISTS attempts (sequence INTEGER PRIMARY KEY AUTOINCREMENT, label TEXT);
CREATE TABLE IF NOT EXISTS charges (label TEXT, model TEXT, pool TEXT, cost REAL);
CREATE TABLE IF NOT EXISTS timings (label TEXT PRIMARY KEY, seconds REAL, sent REAL);
CREATE TABLE IF NOT EXISTS receipts (label TEXT PRIMARY KEY, noise REAL, checksum BLOB);
CREATE TABLE IF NOT EXISTS keys (site TEXT PRIMARY KEY, signed_key TEXT);
CREATE TABLE IF NOT EXISTS withheld_seeds (site TEXT);
"""
PLAN_LABEL = "agreement"
MAX_WITHHELD_SEEDS = 2  # One may be an outage. At this count, the site is banned.
SELECT_AGGREGATES = """
SELECT label, reply, noise, checksum FROM sums LEFT JOIN receipts USING (label) ORDER BY sums.rowid
"""


class Journal:
    """An SQLite journal. With `path` None, the accounts are in memory and replies are not kept.

    A corrupt file is renamed, and its aggregates are recovered up to the first bad checksum.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path
        try:
            self._database = open_database(path, SCHEMA, FORMAT_VERSION)
            self._verify_checksums()
        except DamagedDatabaseError:
            assert path
            self._recover_aggregates(path)

    def read_reply(self, label: str) -> bytes | None:
        row = self._database.execute("SELECT reply FROM sums WHERE label = ?", [label]).fetchone()
        return row[0] if row else None

    def list_labels(self) -> list[str]:
        """Return the labels of the stored replies, in the order that they were written."""
        sql = "SELECT label FROM sums ORDER BY rowid"
        return [label for [label] in self._database.execute(sql)]

    def write_reply(
        self,
        label: str,
        reply: bytes,
        duration_seconds: float = 0,
        bytes_per_site: float = 0,
        noise_std: float = 0,
    ) -> None:
        """Store a finished aggregate. `bytes_per_site` is the mean upload size."""
        checksum = _compute_checksum(label, reply, noise_std) if self._path else None
        timing_row = [label, duration_seconds, bytes_per_site]
        with self._database as database:
            database.execute("REPLACE INTO timings VALUES (?, ?, ?)", timing_row)
            database.execute("REPLACE INTO receipts VALUES (?, ?, ?)", [label, noise_std, checksum])
            if self._path:
                database.execute("INSERT INTO sums VALUES (?, ?)", [label, reply])

    def get_noise_std(self, label: str) -> float:
        sql = "SELECT total(noise) FROM receipts WHERE label = ?"
        return float(self._database.execute(sql, [label]).fetchone()[0])

    def begin_attempt(self, label: str) -> int:
        """Record an attempt at an aggregation, and return its unique sequence number."""
        with self._database as database:
            return database.execute("INSERT INTO attempts VALUES (NULL, ?)", [label]).lastrowid or 0

    def add_entries(self, label: str, entries: list[LedgerEntry]) -> None:
        with self._database as database:
            rows = [(label, *entry) for entry in entries]
            database.executemany("INSERT INTO charges VALUES (?, ?, ?, ?)", rows)

    def get_entries(self) -> list[LedgerEntry]:
        """Return the total μ² of each model and partition."""
        sql = "SELECT model, pool, total(cost) FROM charges GROUP BY model, pool"
        return [LedgerEntry(*row) for row in self._database.execute(sql)]

    def get_state(self) -> AccountantState:
        [last_sequence] = self._database.execute("SELECT max(sequence) FROM attempts").fetchone()
        return AccountantState(sequence=last_sequence or 0, entries=tuple(self.get_entries()))

    def merge_state(self, state: AccountantState) -> bool:
        """Raise the totals and the sequence number to a site's. Return whether a total rose."""
        local_state = self.get_state()
        self.add_entries("forgotten", missing := state.get_excess_entries(local_state))
        if state.sequence > local_state.sequence:
            with self._database as database:
                database.execute("INSERT INTO attempts VALUES (?, 'forgotten')", [state.sequence])
        return bool(missing)

    def write_signed_key(self, site: str, signed_key: bytes) -> None:
        with self._database as database:
            database.execute("REPLACE INTO keys VALUES (?, ?)", [site, signed_key.hex()])

    def read_signed_keys(self) -> dict[str, str]:
        """Return each site's latest signed key, which proves to the site that it participated."""
        return dict(self._database.execute("SELECT site, signed_key FROM keys"))

    def add_withheld_seeds(self, sites: Iterable[str]) -> None:
        """Record that a charged attempt failed for lack of the mask seeds of `sites`."""
        with self._database as database:
            database.executemany("INSERT INTO withheld_seeds VALUES (?)", zip(sites))

    def get_withheld_seed_counts(self) -> Counter[str]:
        return Counter(site for [site] in self._database.execute("SELECT site FROM withheld_seeds"))

    def get_banned_sites(self) -> list[str]:
        """Return the sites that are excluded from all further aggregations."""
        counts = self.get_withheld_seed_counts()
        return sorted(site for site in counts if counts[site] >= MAX_WITHHELD_SEEDS)

    def get_durations(self, stage: str) -> list[float]:
        """Return the seconds taken by each aggregation labelled "<fold>/<stage> <number>"."""
        sql = "SELECT seconds FROM timings WHERE label GLOB ? AND seconds"
        return [seconds for [seconds] in self._database.execute(sql, [f"*/{stage} [0-9]*"])]

    def get_bytes_per_site(self) -> int:
        """Return the mean number of bytes that a site uploaded, over all finished aggregations."""
        [byte_count] = self._database.execute("SELECT total(sent) FROM timings").fetchone()
        return int(byte_count)

    def write_plan(self, validated_plan: ValidatedPlan) -> None:
        """Store the plan, with a backup file because the sites' ledgers are keyed by its ID."""
        if self._path:
            write_atomically(_get_backup_path(self._path), validated_plan.to_bytes(), private=True)
        self.write_reply(PLAN_LABEL, validated_plan.to_bytes())

    def read_plan(self) -> ValidatedPlan | None:
        """Return the stored plan or its backup, or None if no study has begun."""
        content = self.read_reply(PLAN_LABEL)
        if not content and self._path and _get_backup_path(self._path).exists():
            content = _get_backup_path(self._path).read_bytes()
        return ValidatedPlan.from_bytes(content) if content else None

    @property
    def has_aggregates(self) -> bool:
        """Whether any reply was stored after the plan."""
        sql = "SELECT 1 FROM sums WHERE rowid > (SELECT rowid FROM sums WHERE label = ?)"
        return bool(self._database.execute(sql, [PLAN_LABEL]).fetchone())

    @property
    def is_outdated(self) -> bool:
        """Whether it holds aggregates of format 1, which belong to a different model."""
        sql = "SELECT 1 FROM sums WHERE label NOT IN (SELECT label FROM receipts)"
        return bool(self._database.execute(sql).fetchone())

    def _verify_checksums(self) -> None:
        with suppress(sqlite3.DatabaseError, TypeError):
            rows = self._database.execute(SELECT_AGGREGATES)
            if all(checksum in (None, _compute_checksum(*row)) for *row, checksum in rows):
                return
        self._database.close()
        raise DamagedDatabaseError

    def _recover_aggregates(self, path: Path) -> None:
        damaged_path, recovered_count = path.replace(path.with_suffix(".damaged")), 0
        self._database = open_database(path, SCHEMA, FORMAT_VERSION)
        with (
            suppress(sqlite3.DatabaseError, TypeError),
            closing(sqlite3.connect(damaged_path)) as damaged_database,
        ):
            damaged_database.execute("PRAGMA writable_schema = ON")  # Allows a truncated file.
            for label, reply, noise_std, checksum in damaged_database.execute(SELECT_AGGREGATES):
                if checksum != _compute_checksum(label, reply, noise_std):
                    break  # Every later query depended on this aggregate.
                self.write_reply(label, reply, noise_std=noise_std)
                recovered_count += label != PLAN_LABEL
        log.warning(
            "%s was damaged, and is now %s. Its first %d aggregates were recovered. The rest will "
            "be repeated, which costs a private study more of its budget.",
            *(path, damaged_path.name, recovered_count),
        )


def _get_backup_path(journal_path: Path) -> Path:
    return journal_path.with_suffix(".agreement")


def _compute_checksum(label: str, reply: bytes, noise_std: float | None) -> bytes:
    checksum = hashlib.sha256(f"{label}/{float(noise_std or 0)}/".encode())
    checksum.update(reply)
    return checksum.digest()
