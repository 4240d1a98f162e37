"""Summarise a site's past studies from its ledger and its audit log."""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from lgmf_client.enforcement.audit_log import AUDIT_LOG_NAME, AuditLogEntry, read_audit_log
from lgmf_client.enforcement.disclosure import Sections
from lgmf_client.enforcement.ledger import Ledger
from lgmf_client.enforcement.participation import ParticipationRecord
from lgmf_client.enforcement.policy import Policy
from lgmf_core.cohort.problems import format_count
from lgmf_core.privacy.accounting import compute_epsilon
from lgmf_core.protocol import messages

HANDSHAKE_KINDS = {"Describe", "CountFolds", "Muster", "Reveal", "Refusal"}
DATA_FREE_KINDS = {"Muster", "Reveal", "Deliver", "Refusal", "RollCall", "Unmask"}


def build_history(state_directory: Path, policy: Policy) -> Sections:
    """Return one section per study, with its status, ε and messages, then the lifetime budget."""
    spending = Ledger.from_state_directory(state_directory, policy).get_spending_by_plan()
    records = ParticipationRecord.read_all(state_directory)
    entries = list(read_audit_log(state_directory / AUDIT_LOG_NAME))
    started_ids = {entry.plan_id for entry in entries if entry.kind not in HANDSHAKE_KINDS}
    started_ids |= records.keys()
    entries_by_plan: dict[str, list[AuditLogEntry]] = defaultdict(list)
    for entry in entries:
        entries_by_plan[entry.plan_id if entry.plan_id in started_ids else ""].append(entry)

    sections: Sections = {}
    non_private_count = 0
    for plan_id in filter(None, entries_by_plan | spending):
        kinds, record = {entry.kind for entry in entries_by_plan[plan_id]}, records.get(plan_id)
        if plan_id in spending:
            cost = f"Spent ε = {compute_epsilon(spending[plan_id], delta=policy.delta):.3g}."
        elif (record and record.is_private) or not kinds - DATA_FREE_KINDS:
            cost = "Spent nothing."
        else:
            cost = "NOT differentially private, so no ε covers it."
            non_private_count += 1
        name = f"{record.study_name!r} ({plan_id[:12]})" if record else plan_id[:12]
        status = _describe_status(state_directory, plan_id, record)
        sections[f"Study {name}"] = [status, cost, *_describe_entries(entries_by_plan[plan_id])]
    if entries_by_plan[""]:
        sections["Before any plan was agreed"] = list(_describe_entries(entries_by_plan[""]))
    sections["Privacy budget"] = [
        policy.describe_budget(sum(spending.values())),
        policy.explain_composition(),
    ]
    if non_private_count:
        sections["Privacy budget"] += [f"This excludes non-private studies: {non_private_count}."]
    return sections


def _describe_status(
    state_directory: Path, plan_id: str, record: ParticipationRecord | None
) -> str:
    if record is None:
        directory = state_directory / "results" / plan_id[:12]
        is_finished = directory.exists()
    elif record.scoring_error:
        return record.describe_scoring_error(state_directory)
    else:
        directory, is_finished = record.get_results_directory(state_directory), record.is_finished
    return f"Finished. Its results are in {directory}." if is_finished else "Not finished here."


def _describe_message_kind(kind: str) -> str:
    """Return the first paragraph of the query's docstring, or "" for an unknown `kind`."""
    docstring = messages.QUERY_TYPES[kind].__doc__ if kind in messages.QUERY_TYPES else None
    return " ".join(inspect.cleandoc(docstring or "").partition("\n\n")[0].split())


def _describe_entries(entries: list[AuditLogEntry]) -> Iterator[str]:
    if not entries:
        return
    start, end = (f"{entry.time:%Y-%m-%d %H:%M}" for entry in (entries[0], entries[-1]))
    megabytes = sum(entry.byte_count for entry in entries) / 1e6
    count_text = format_count(len(entries), "message")
    yield f"Sent {count_text}, {megabytes:.2f} MB, from {start} to {end} UTC."
    kinds = [entry.kind for entry in entries]
    for kind in dict.fromkeys(kind for kind in kinds if kind not in DATA_FREE_KINDS):
        is_aggregate = issubclass(
            messages.QUERY_TYPES.get(kind, messages.AggregateQuery), messages.AggregateQuery
        )
        visibility = "part of a sum" if is_aggregate else "in the open"
        yield f"{kinds.count(kind)} × {kind}, {visibility}. {_describe_message_kind(kind)}"
    if data_free_count := sum(kind in DATA_FREE_KINDS for kind in kinds):
        yield f"{data_free_count} × keys, receipts and refusals, which hold no subject data."
