"""A site's recorded spending survives restarts, restores and file corruption."""

import json
import shutil
import time

import pytest

from lgmf_client.enforcement.ledger import Ledger
from lgmf_core.privacy.accounting import LedgerEntry
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.support.errors import LgmfError
from manual_coordinator import (
    build_plan,
    build_site_handler,
    exchange_keys,
    register_subject_count_query,  # noqa: F401
    request_contribution,
    request_mask_seed,
    run_release,
)

PLAN = build_plan()


def test_spending_accumulates_across_restarts_and_studies(tmp_path):
    def spend_budget(run_id, sequence_number, fraction):
        site = build_site_handler(tmp_path, lifetime_epsilon=13)  # Allows two studies at ε = 8.
        return run_release(site, build_plan(run_id), sequence_number, fraction * PLAN.budget)

    assert not spend_budget("first", 1, 0.6)
    assert "past the study's ε" in spend_budget("first", 2, 0.6).detail
    assert not spend_budget("first", 3, 0.4) and not spend_budget("second", 1, 1)
    site = build_site_handler(tmp_path, lifetime_epsilon=13)
    response = request_mask_seed(site, build_plan("third"), bytes(32))
    assert "lifetime_epsilon" in response.refusal.detail
    assert Ledger(tmp_path / "ledger.sqlite").get_total_spent() == pytest.approx(2 * PLAN.budget)


def test_seed_release_is_charged_once_even_after_a_restart(tmp_path):
    site = build_site_handler(tmp_path)
    request_contribution(site, PLAN, 1, 0.5)
    request_contribution(site, PLAN, 2, 0.25)
    assert site.ledger.get_total_spent() == 0
    first_response, second_response = (
        request_mask_seed(build_site_handler(tmp_path), PLAN, site.last_digest) for _ in range(2)
    )
    assert first_response.reply.tobytes() == second_response.reply.tobytes()
    assert Ledger(tmp_path / "ledger.sqlite").get_total_spent() == 0.25


def test_unmasked_aggregation_is_charged_before_its_handler_runs(tmp_path, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("lgmf_client.enforcement.request_handler.handle_query", raise_interrupt)
    plan = build_plan(privacy__secure_aggregation=False)
    site = build_site_handler(tmp_path, allow_unmasked=True)
    with pytest.raises(KeyboardInterrupt):
        request_contribution(site, plan, mu_squared=0.5)
    assert Ledger(tmp_path / "ledger.sqlite").get_total_spent() == 0.5


@pytest.mark.parametrize("is_restarted", [True, False])
@pytest.mark.parametrize("fault", ["restored", "emptied", "deleted"])
def test_missing_entries_are_rebuilt_from_the_audit_log(tmp_path, fault, is_restarted):
    site, ledger_path = build_site_handler(tmp_path), tmp_path / "ledger.sqlite"
    run_release(site, PLAN, 1, 0.5)
    backup = ledger_path.read_bytes()
    run_release(site, PLAN, 2, 1)
    run_release(site, build_plan("second"), 1, 0.25)
    with (tmp_path / "outbound.jsonl").open("a") as log_file:
        log_file.write('{"version": 2, "ti')
    time.sleep(0.02)  # File timestamps have a resolution of up to 10 ms.
    ledger_path.write_bytes(backup if fault == "restored" else b"")
    if fault == "deleted":
        ledger_path.unlink()

    site = build_site_handler(tmp_path) if is_restarted else site

    assert run_release(site, PLAN, 2, 0.1).reason == "out of sync"
    assert "past the study's ε" in run_release(site, PLAN, 3, PLAN.budget - 1).detail
    assert Ledger(ledger_path).get_total_spent() == 1.75


def test_restored_state_directory_merges_the_coordinator_state(tmp_path):
    site = build_site_handler(tmp_path / "state")
    run_release(site, PLAN, 1, 0.5)
    shutil.copytree(tmp_path / "state", tmp_path / "backup")
    run_release(site, PLAN, 2, 1)
    restored_site = build_site_handler(tmp_path / "backup")
    state = AccountantState(sequence=2, entries=[LedgerEntry(PLAN.folds[0].name, "training", 1.5)])
    exchange_keys(restored_site, PLAN, state)
    assert restored_site.ledger.get_state(PLAN.id) == site.ledger.get_state(PLAN.id)


def test_corrupt_ledger_raises_an_error_with_recovery_instructions(tmp_path):
    run_release(build_site_handler(tmp_path), PLAN, 1, 0.5)
    (tmp_path / "ledger.sqlite").write_bytes(b"?" * 5000)
    with pytest.raises(LgmfError, match="Move it away"):
        build_site_handler(tmp_path)
    (tmp_path / "ledger.sqlite").unlink()
    assert build_site_handler(tmp_path).ledger.get_total_spent() == 0.5


def test_private_study_known_only_from_a_format_1_log_is_charged_in_full(tmp_path):
    fields = {"version": 1, "time": "2026-01-01T00:00:00+00:00", "bytes": 1, "sha256": ""}
    releases = [("private", "SumMeans"), ("private", "Test"), ("non-private", "SumLibrary")]
    lines = [json.dumps(fields | {"study": plan_id, "kind": kind}) for plan_id, kind in releases]
    (tmp_path / "outbound.jsonl").write_text("\n".join(lines))
    for _ in range(2):
        spending = build_site_handler(tmp_path).ledger.get_spending_by_plan()
        assert spending == {"private": pytest.approx(PLAN.budget)}


@pytest.mark.parametrize("is_unmasked", [False, True])
def test_aggregations_are_limited_even_if_they_cost_nothing(tmp_path, is_unmasked):
    send_request = run_release if is_unmasked else lambda *args: request_contribution(*args).refusal
    limit = 1 + 2 * PLAN.study.training.rounds
    site = build_site_handler(tmp_path, most_aggregations=1)
    assert not any(send_request(site, PLAN, index + 1, 1e-9) for index in range(limit))
    restarted_site = build_site_handler(tmp_path, most_aggregations=1)
    assert send_request(restarted_site, PLAN, limit, 1e-9).reason == "out of sync"
    assert "most_aggregations" in send_request(restarted_site, PLAN, limit + 1, 1e-9).detail
    assert not send_request(build_site_handler(tmp_path), PLAN, limit + 1, 1e-9)
