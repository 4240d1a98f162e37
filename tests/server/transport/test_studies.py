"""Complete studies over loopback TLS, with the coordinator and the sites in threads."""

import re
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from lgmf_client.cli import main as client_main
from lgmf_client.enforcement.audit_log import AUDIT_LOG_NAME, read_audit_log
from lgmf_client.enforcement.consent import ApprovalOptions
from lgmf_core.features.region_order import RegionOrderError
from lgmf_core.support.errors import LgmfError
from lgmf_core.transport.fleet_api import PUSH_ROUTE
from lgmf_server.cli import main as server_main
from lgmf_server.transport.auth_middleware import SIZE_LIMITS
from lgmf_server.transport.studies import StudyDirectory
from server.transport.live_federation import query_rows
from server.transport.threaded_federation import run_in_thread, wait_for_all
from server.transport.toy_federation import TIMEOUT_SECONDS, wait_until


def test_repeated_study_with_the_same_seed_draws_new_noise(deployment):
    first_aggregates = []
    for _ in range(2):
        deployment.run_study("ABC", new=True)
        query = "SELECT label, reply FROM sums WHERE label GLOB '*/*' ORDER BY rowid"
        first_aggregates.append(query_rows(deployment.study.journal_path, query)[0])
    (label, total), (same_label, other_total) = first_aggregates
    assert label == same_label
    assert total != other_total


def test_every_site_receives_an_identical_model_file(deployment):
    deployment.run_study("ABC")
    model = (deployment.federation.results_directory / "model.safetensors").read_bytes()
    for site in "ABC":
        results_directory = deployment.create_session(site).results_directory
        assert (results_directory / "model.safetensors").read_bytes() == model


def test_atlas_mismatch_is_reported_and_correctable_without_rejoining(deployment):
    valid_data = deployment.data["B"]
    series = {atlas: [scan[:, 1:] for scan in scans] for atlas, scans in valid_data.series.items()}
    deployment.data["B"] = replace(valid_data, series=series, regions=dict.fromkeys(series, ()))
    sites = [deployment.start_client(site) for site in "ABC"]

    with pytest.raises(LgmfError, match=r"B/timeseries/.* has 7 regions"):
        deployment.start_server().result(TIMEOUT_SECONDS)
    assert query_rows(deployment.study.journal_path, "SELECT * FROM attempts") == []

    deployment.data["B"] = replace(valid_data, denoising="scrubbing")
    wait_for_all([deployment.start_server(), *sites])
    assert any("scrubbing at B" in note for note in deployment.runner.outcome.notes)


def test_policy_change_after_a_refusal_needs_no_restart(deployment, caplog):
    shown_texts = []
    deployment.set_policy("A", "largest_epsilon: 2")
    approval = ApprovalOptions(auto_approve=True, show_text=shown_texts.append)
    futures = [deployment.start_client("A", approval)]
    futures += [deployment.start_server(), *map(deployment.start_client, "BC")]
    wait_until(lambda: re.search(r"for A \(refuses.*epsilon is 2", str(deployment.activities)))
    assert "this site will refuse it" in shown_texts[0] and "Waiting for a change" in caplog.text

    deployment.set_policy("A", "largest_epsilon: [")
    wait_until(lambda: "still applies" in caplog.text)
    deployment.set_policy("A", "largest_epsilon: 8")

    wait_for_all(futures)


def test_near_chance_forecast_stops_before_spending_unless_allowed(deployment):
    deployment.federation.study_file.write_text("privacy: {epsilon: 0.5}")
    sites = [deployment.start_client(site) for site in "ABC"]
    with pytest.raises(LgmfError, match=r"(?s)Nothing has been spent.*--yes"):
        deployment.start_server(allow_near_chance=False).result(TIMEOUT_SECONDS)
    assert [deployment.get_spent_budget(site) for site in "ABC"] == [0, 0, 0]

    deployment.federation.study_file.write_text("{training: {rounds: 2}, privacy: {epsilon: 1}}")
    wait_for_all([deployment.start_server(allow_near_chance=True), *sites])
    assert deployment.study.path.name == "1"


def test_status_commands_report_spending_and_sent_messages(deployment, capsys):
    deployment.run_study("ABC")
    assert server_main(["status", str(deployment.federation.path)]) == 0
    [spent] = re.findall(r"ε = (\S+) of 8 spent", capsys.readouterr().out)
    assert client_main(["status", "--home", str(deployment.directory / "A")]) == 0
    status = " ".join(capsys.readouterr().out.split())
    assert f"Spent ε = {spent}." in status and 6 < float(spent) <= 8
    assert f"Finished. Its results are in {deployment.directory / 'A/results/study'}." in status
    assert "× CountScores, part of a sum. A histogram" in status
    assert "1 × Describe, in the open" in status
    assert f"ε = {spent} of the lifetime budget of 20" in status


def test_region_order_error_is_reported_only_locally_and_on_every_join(
    deployment, monkeypatch, capsys
):
    checked_sites = []

    def check_region_order(site, *_, **__):
        checked_sites.append(site)
        if site == "B":
            raise RegionOrderError(site, "atlas8")

    monkeypatch.setattr("lgmf_client.handlers.held_out.check_region_order", check_region_order)
    client_future = deployment.start_client("B")
    deployment.run_study("AC")

    for join_study in (
        partial(client_future.result, TIMEOUT_SECONDS),
        lambda: deployment.create_session("B").join_study(0),
    ):
        with pytest.raises(LgmfError, match=r"region order.*run --new"):
            join_study()
    assert sorted(checked_sites) == ["A", "B", "C"]
    assert not deployment.runner.undelivered_nodes and not deployment.runner.outcome.failures
    sent_kinds = [
        [entry.kind for entry in read_audit_log(deployment.directory / site / AUDIT_LOG_NAME)]
        for site in "AB"
    ]
    assert sent_kinds[0][-2:] == sent_kinds[1][-2:]
    saved_files = {file.name for file in (deployment.directory / "B/results/study").iterdir()}
    assert not (deployment.directory / "B/latest").is_symlink()
    assert saved_files == {"model.safetensors", "report.html", "scan-fingerprints.json"}
    assert client_main(["status", "--home", str(deployment.directory / "B")]) == 0
    assert "region order" in " ".join(capsys.readouterr().out.split())


def test_truncated_policy_file_is_not_read_as_the_defaults(deployment, monkeypatch):
    deployment.set_policy("A", "largest_epsilon: 2")
    session = deployment.create_session("A")
    deployment.set_policy("A", "")
    clock = SimpleNamespace(sleep=lambda _: deployment.set_policy("A", "largest_epsilon: 3"))
    monkeypatch.setattr("lgmf_client.transport.session.time", clock)
    session._reload_policy()
    assert session._handler.policy.largest_epsilon == 3


def test_restored_state_directory_recovers_prior_spending(deployment):
    deployment.run_study("ABC")
    for name in ("ledger.sqlite", "outbound.jsonl"):
        (deployment.directory / "A" / name).unlink()
    deployment.run_study("ABC", new=True)
    assert deployment.get_spent_budget("A") == pytest.approx(deployment.get_spent_budget("B"))
    assert deployment.get_spent_budget("A") > 1.5 * deployment.runner.outcome.mu_squared


def test_chunked_messages_deliver_the_same_model(deployment, monkeypatch):
    monkeypatch.setattr("lgmf_core.transport.chunking.CHUNK_BYTES", 2000)
    monkeypatch.setitem(SIZE_LIMITS, PUSH_ROUTE, 3000)
    deployment.run_study("ABC")
    model_bytes = (deployment.federation.results_directory / "model.safetensors").read_bytes()
    assert len(model_bytes) > 3000
    assert (deployment.directory / "A/latest/model.safetensors").read_bytes() == model_bytes


@pytest.mark.parametrize("deployment", ["ABCD"], indirect=True)
def test_revoking_a_declining_site_lets_the_study_begin(deployment):
    futures = [deployment.start_server(), *map(deployment.start_client, "ABC")]
    always_decline = ApprovalOptions(confirm_prompt=lambda question: False)
    with pytest.raises(LgmfError, match="Declined"):
        deployment.start_client("D", always_decline).result(TIMEOUT_SECONDS)
    wait_until(lambda: "waiting for D to enrol" in deployment.activities)

    deployment.federation.revoke_site("D")

    wait_for_all(futures)
    assert list(deployment.runner.outcome.validated_plan.sites) == ["A", "B", "C"]


@pytest.mark.parametrize("deployment", ["ABCD"], indirect=True)
def test_revoking_a_disconnected_enrolled_site_lets_the_study_begin(deployment):
    identity = deployment.create_session("D")._enrolment_request.public_identity
    with deployment.federation.edit_registry() as registry:
        registry.registrations["D"].node_key = "a key that never connects"
        registry.registrations["D"].public_identity = identity
    futures = [deployment.start_server(), *map(deployment.start_client, "ABC")]
    wait_until(lambda: "waiting for D" in deployment.activities)

    deployment.federation.revoke_site("D")

    wait_for_all(futures)
    assert list(deployment.runner.outcome.validated_plan.sites) == ["A", "B", "C"]


def test_revocation_below_quorum_stops_the_study(deployment):
    def revoke_after_planning(activity):
        if deployment.study.read_plan():
            deployment.federation.revoke_site("C")

    for site in "ABC":
        deployment.start_client(site)
    with pytest.raises(LgmfError, match="leaves 2 sites, and this study needs 3"):
        deployment.start_server(on_activity=revoke_after_planning).result(TIMEOUT_SECONDS)

    select_study = partial(StudyDirectory.resume_or_create, deployment.federation)
    with pytest.raises(LgmfError, match="Study 1 is unfinished"):
        select_study(rounds=5, new=False)
    assert select_study(rounds=None, new=False).path.name == "1"
    assert select_study(rounds=5, new=True).path.name == "2"


@pytest.mark.parametrize("deployment", ["ABCD"], indirect=True)
def test_study_continues_without_a_failed_site_and_delivers_its_model_later(deployment, capsys):
    deployment.federation.study_file.write_text("{training: {rounds: 2}, privacy: {quorum: 3}}")
    failing_session = deployment.create_session("D")

    def raise_disk_error(*arguments):
        raise OSError("the disk is full")

    failing_session._handler.dataset.compute_digest = raise_disk_error
    failing_future = run_in_thread(partial(failing_session.join_study, TIMEOUT_SECONDS))
    deployment.run_study("ABC")
    assert isinstance(failing_future.exception(TIMEOUT_SECONDS), OSError)
    assert [identity.name for identity in deployment.runner.undelivered_nodes.values()] == ["D"]
    attempts = query_rows(deployment.study.journal_path, "SELECT * FROM attempts")

    deployment.run_study("D", linger_seconds=TIMEOUT_SECONDS)

    model = (deployment.federation.results_directory / "model.safetensors").read_bytes()
    results_directory = deployment.create_session("D").results_directory
    assert (results_directory / "model.safetensors").read_bytes() == model
    assert query_rows(deployment.study.journal_path, "SELECT * FROM attempts") == attempts

    # With nothing left to do, both commands succeed without the other side.
    deployment.create_session("D").join_study(timeout_seconds=0)
    assert server_main(["run", str(deployment.federation.path)]) == 0
    assert "This study has finished" in capsys.readouterr().out
