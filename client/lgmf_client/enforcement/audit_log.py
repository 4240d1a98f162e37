"""An append-only log of every message that a site sent. The ledger can be rebuilt from it."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.protocol.envelope import compute_digest
from lgmf_core.support.serialisation import STORED_BY_ALIAS
from lgmf_core.support.storage import open_owner_only

AUDIT_LOG_NAME = "outbound.jsonl"


class AuditLogEntry(BaseModel):
    """One JSON line of the audit log.

    Attributes:
        accountant_state: The study's spending after this message. Format 1 lacks it.
    """

    model_config = STORED_BY_ALIAS | ConfigDict(extra="ignore")

    version: Literal[1, 2] = 2
    time: datetime
    plan_id: Annotated[str, Field(alias="study")]
    kind: str
    byte_count: Annotated[int, Field(alias="bytes")]
    sha256: str
    accountant_state: Annotated[AccountantState | None, Field(alias="books")] = None


def append_audit_entry(
    path: Path, *, plan_id: str, kind: str, content: bytes, accountant_state: AccountantState
) -> None:
    """Append an entry for `content` and flush it to disk. Call this before sending `content`."""
    entry = AuditLogEntry(
        time=datetime.now(UTC).replace(microsecond=0),
        plan_id=plan_id,
        kind=kind,
        byte_count=len(content),
        sha256=compute_digest(content).hex(),
        accountant_state=accountant_state,
    )
    with open(path, "a+b", opener=open_owner_only) as log_file:
        log_file.seek(max(log_file.tell() - 1, 0))
        is_truncated = log_file.read() not in (b"", b"\n")
        log_file.write(b"\n" * is_truncated + entry.model_dump_json().encode() + b"\n")
        log_file.flush()
        os.fsync(log_file.fileno())


def read_audit_log(path: Path) -> Iterator[AuditLogEntry]:
    """Yield the entries, skipping lines truncated by a crash, whose messages were never sent."""
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValidationError):
            yield AuditLogEntry.model_validate_json(line)
