"""The journal of a finished study, to which a replay may add nothing."""

from pathlib import Path
from typing import Any, override

from lgmf_server.aggregation.aggregator import DivergedError
from lgmf_server.aggregation.journal import Journal


class IncompleteJournalError(Exception):
    """A replay without sites needs a reply that the journal lacks."""


class ReplayJournal(Journal):
    """Raises `IncompleteJournalError` instead of storing a reply."""

    def __init__(self, path: Path | None) -> None:
        self._is_read_only = False  # Opening a damaged file rewrites its intact aggregates.
        super().__init__(path)
        self._is_read_only = True

    @override
    def read_reply(self, label: str) -> bytes | None:
        """Raise `DivergedError` again for a round that was attempted and ended training."""
        reply, sql = super().read_reply(label), "SELECT 1 FROM attempts WHERE label = ?"
        if reply is None and self._database.execute(sql, [label]).fetchone():
            raise DivergedError(f"The aggregation {label!r} did not finish.")
        return reply

    @override
    def write_reply(self, label: str, *args: Any, **kwargs: Any) -> None:
        if self._is_read_only:
            raise IncompleteJournalError(label)
        super().write_reply(label, *args, **kwargs)
