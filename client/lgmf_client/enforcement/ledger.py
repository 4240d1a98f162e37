"""The site's privacy ledger, in SQLite. Every change is committed before the response is sent."""

import json
import logging
import secrets
import sqlite3
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from lgmf_client.enforcement.audit_log import AUDIT_LOG_NAME, read_audit_log
from lgmf_client.enforcement.policy import Policy
from lgmf_core.privacy.accounting import LedgerEntry, compose_mu_squared, is_within_budget
from lgmf_core.privacy.secure_aggregation import masking
from lgmf_core.privacy.secure_aggregation.identity import KEY_BYTES, PublicIdentity
from lgmf_core.protocol.accountant_state import AccountantState, PriorStudyAccount
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.database import DamagedDatabaseError, open_database
from lgmf_core.support.errors import LgmfError, RefusedError

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
# Stored names: `study` is the plan ID, `pool` the partition, `cost` μ² and `exchange` the request
# digest. `last_sums` and `seeds` hold each plan's latest aggregation.
SCHEMA = """
CREATE TABLE IF NOT EXISTS charges (study TEXT, model TEXT, pool TEXT, cost REAL);
CREATE TABLE IF NOT EXISTS last_sums (
    study TEXT PRIMARY KEY, sequence INTEGER, exchange TEXT, unmasked INTEGER
);
CREATE TABLE IF NOT EXISTS seeds (study TEXT PRIMARY KEY, seed BLOB, charges TEXT);
"""
# An audit log of format 1 has no μ². Only a private study sent the first of these message kinds,
# and it was charged for each of them.
FORMAT_1_RELEASES = (
    *("SumMeans", "SumClippedErrors", "ValidateSteps", "SumClippedGradients"),
    *("SumLibrary", "ValidateNetwork", "Test", "SumSigns"),
)


class OutOfSyncError(Exception):
    """A request does not follow the previous one, as one party was restarted or restored."""


class Ledger:
    """The μ² that a site has spent, and the state of each plan's latest aggregation.

    Args:
        path: The database file, or None for an in-memory ledger.
        state_directory: If given, entries that the file lacks are rebuilt from its audit log.
        policy: Its `largest_epsilon` is charged for a study whose log records no μ².
    """

    def __init__(
        self, path: Path | None, state_directory: Path | None = None, policy: Policy | None = None
    ) -> None:
        self._path, self._state_directory, self._policy = path, state_directory, policy or Policy()
        self._load_database()

    @classmethod
    def from_state_directory(cls, state_directory: Path | None, policy: Policy) -> Ledger:
        path = state_directory and policy.get_ledger_path(state_directory)
        return cls(path, state_directory, policy)

    def reload_if_changed(self) -> None:
        """Reopen the database if another process has modified or replaced the file."""
        if self._file_signature != self._read_file_signature():
            self._database.close()
            self._load_database()

    def get_state(self, plan_id: str) -> AccountantState:
        sql = "SELECT model, pool, total(cost) FROM charges WHERE study = ? GROUP BY model, pool"
        entries = tuple(LedgerEntry(*row) for row in self._database.execute(sql, [plan_id]))
        return AccountantState(sequence=self._get_last_sequence(plan_id), entries=entries)

    def get_spending_by_plan(self) -> dict[str, float]:
        """Return the composed μ² of each plan, by plan ID."""
        rows = self._database.execute("SELECT DISTINCT study FROM charges").fetchall()
        return {plan_id: compose_mu_squared(self.get_state(plan_id).entries) for [plan_id] in rows}

    def get_total_spent(self, *, excluded_plan_id: str = "") -> float:
        """Return the total μ² of all plans other than `excluded_plan_id`."""
        spending = self.get_spending_by_plan().items()
        return sum(mu_squared for plan_id, mu_squared in spending if plan_id != excluded_plan_id)

    def begin_aggregation(
        self,
        plan: Plan,
        policy: Policy,
        sequence_number: int,
        request_digest: bytes,
        entries: list[LedgerEntry],
    ) -> bytes:
        """Store `entries` as pending, and return a new self-mask seed.

        The previous aggregation's seed is discarded, whether or not it was released.

        Raises:
            OutOfSyncError: `sequence_number` is not greater than the previous one.
            RefusedError: `entries` would exceed a budget, or `sequence_number` the policy's limit.
        """
        if sequence_number <= self._get_last_sequence(plan.id):
            raise OutOfSyncError
        policy.check_aggregation_count(plan, sequence_number)
        self._check_budgets(plan, policy, entries)
        seed = secrets.token_bytes(KEY_BYTES)
        request_row = [plan.id, sequence_number, request_digest.hex()]
        seed_row = [plan.id, seed, json.dumps(entries)]
        with self._database as database:
            database.execute("REPLACE INTO last_sums VALUES (?, ?, ?, 0)", request_row)
            database.execute("REPLACE INTO seeds VALUES (?, ?, ?)", seed_row)
        self._file_signature = self._read_file_signature()
        return seed

    def release_seed(self, plan: Plan, policy: Policy, request_digest: str) -> bytes:
        """Charge the pending entries, at most once, and return the seed that unmasks the reply.

        Raises:
            OutOfSyncError: `request_digest` is not that of the latest aggregation.
            RefusedError: The entries would now exceed a budget.
        """
        with self._database as database:
            database.execute("BEGIN IMMEDIATE")  # Several state directories may share one ledger.
            row = database.execute(
                "SELECT seed, charges, unmasked FROM last_sums JOIN seeds USING (study) "
                "WHERE study = ? AND exchange = ?",
                [plan.id, request_digest],
            ).fetchone()
            if not row:
                raise OutOfSyncError
            seed, pending_json, is_charged = row
            if not is_charged:
                entries = [LedgerEntry(*fields) for fields in json.loads(pending_json)]
                self._check_budgets(plan, policy, entries)
                _insert_entries(database, plan.id, entries)
                database.execute("UPDATE last_sums SET unmasked = 1 WHERE study = ?", [plan.id])
        self._file_signature = self._read_file_signature()
        return bytes(seed)

    def merge_state(self, plan_id: str, state: AccountantState) -> bool:
        """Raise the totals and the sequence number to `state`'s. Return whether a total rose."""
        local_state = self.get_state(plan_id)
        with self._database as database:
            _insert_entries(database, plan_id, missing := state.get_excess_entries(local_state))
            if state.sequence > local_state.sequence:
                row = [plan_id, state.sequence]
                database.execute("REPLACE INTO last_sums VALUES (?, ?, '', 1)", row)
                # The pending seed has not been charged, so it must not be released.
                database.execute("DELETE FROM seeds WHERE study = ?", [plan_id])
        self._file_signature = self._read_file_signature()
        return bool(missing)

    def merge_prior_accounts(
        self, accounts: Iterable[PriorStudyAccount], public_identity: PublicIdentity
    ) -> None:
        """Merge the coordinator's accounts of earlier studies, up to the μ² signed for each."""
        for account in accounts:
            signed_key = bytes.fromhex(account.signed_key)
            if not masking.is_signed_key(public_identity, account.key_context, signed_key):
                continue
            plan_id, _, budget = account.key_context.partition("/")
            entries = (entry for entry in account.accountant_state.entries if entry.mu_squared > 0)
            state = AccountantState(entries=tuple(entries))
            missing = state.get_excess_entries(local_state := self.get_state(plan_id))
            merged = [*local_state.entries, *missing]
            if missing and is_within_budget(compose_mu_squared(merged), float(budget)):
                self.merge_state(plan_id, state)
                log.warning("Added spending for study %.12s, as the coordinator reports.", plan_id)

    def _load_database(self) -> None:
        try:
            self._database = open_database(self._path, SCHEMA, FORMAT_VERSION)
        except DamagedDatabaseError as error:
            raise LgmfError(
                f"{error} Move it away, and it will be rebuilt from {AUDIT_LOG_NAME}. If several "
                "--home directories share it, run `lgmf-client status` on each before any of them "
                "joins a study."
            ) from None
        self._database.execute("PRAGMA secure_delete = ON")  # Overwrite discarded seeds.
        self._file_signature = self._read_file_signature()
        states = self._read_logged_states(self._state_directory) if self._state_directory else {}
        if sum(self.merge_state(plan_id, state) for plan_id, state in states.items()):
            log.warning("%s lacked entries. They were rebuilt from %s.", self._path, AUDIT_LOG_NAME)

    def _read_logged_states(self, state_directory: Path) -> dict[str, AccountantState]:
        """A format 1 study with more logged releases than ledger entries is charged in full."""
        states: dict[str, AccountantState] = {}
        format_1_counts: dict[str, Counter[str]] = {}
        for log_entry in read_audit_log(state_directory / AUDIT_LOG_NAME):
            if log_entry.accountant_state:
                states[log_entry.plan_id] = log_entry.accountant_state
            elif log_entry.kind in FORMAT_1_RELEASES:
                format_1_counts.setdefault(log_entry.plan_id, Counter())[log_entry.kind] += 1
        for plan_id, counts in format_1_counts.items():
            sql = "SELECT count(*) FROM charges WHERE study = ?"
            [entry_count] = self._database.execute(sql, [plan_id]).fetchone()
            state = self.get_state(plan_id)
            if counts[FORMAT_1_RELEASES[0]] and min(entry_count, state.sequence) < counts.total():
                recorded_entries = (entry for entry in state.entries if entry.model != "forgotten")
                remainder = self._policy.max_study_mu_squared - compose_mu_squared(recorded_entries)
                missing_entry = LedgerEntry("forgotten", "training", remainder)
                states[plan_id] = AccountantState(entries=(missing_entry,))
        return states

    def _read_file_signature(self) -> object:
        status = self._path.stat() if self._path and self._path.exists() else None
        return status and (status.st_ino, status.st_size, status.st_ctime_ns)

    def _get_last_sequence(self, plan_id: str) -> int:
        sql = "SELECT coalesce(max(sequence), 0) FROM last_sums WHERE study = ?"
        return int(self._database.execute(sql, [plan_id]).fetchone()[0])

    def _check_budgets(self, plan: Plan, policy: Policy, new_entries: list[LedgerEntry]) -> None:
        if not new_entries:
            return
        entries = [*self.get_state(plan.id).entries, *new_entries]
        for model in {entry.model for entry in new_entries}:
            mu_squared = compose_mu_squared(entry for entry in entries if entry.model == model)
            if not is_within_budget(mu_squared, plan.budget):
                raise RefusedError(
                    f"this release would take the model {model!r} past the study's ε: its μ² would "
                    f"be {mu_squared:.4g}, and the budget is {plan.budget:.4g}."
                )
        spent_mu_squared = self.get_total_spent(excluded_plan_id=plan.id)
        policy.check_lifetime_budget(spent_mu_squared + compose_mu_squared(entries))


def _insert_entries(database: sqlite3.Connection, plan_id: str, entries: list[LedgerEntry]) -> None:
    rows = [(plan_id, *entry) for entry in entries]
    database.executemany("INSERT INTO charges VALUES (?, ?, ?, ?)", rows)
