"""Aggregation under dropouts, invalid responses, divergence and coordinator crashes."""

import numpy as np
import pytest

import toy
from lgmf_client import trainer
from lgmf_core.privacy.accounting import compose_mu_squared
from lgmf_core.protocol import envelope
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.handshake import negotiate_plan
from lgmf_server.aggregation.journal import Journal
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.simulation import simulator
from manual_coordinator import (
    SubjectCountQuery,
    register_subject_count_query,  # noqa: F401
)
from server.transport.live_federation import query_rows

SITES = toy.make_cohort(site_count=5, subject_count=120)
QUERY = SubjectCountQuery()


@pytest.fixture(autouse=True)
def disable_waits(monkeypatch):
    monkeypatch.setattr("lgmf_server.aggregation.client_manager.POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("lgmf_server.aggregation.aggregator.RESTART_GRACE_SECONDS", 0)


def get_request_kind(requests):
    return envelope.Request.from_bytes(envelope.get_message_part(requests[0], "request")).kind


def build_stage_config(plan):
    return StageConfig(plan=plan, fold=plan.folds[0])


def count_subjects(aggregator, plan):
    return aggregator.aggregate_query("count", build_stage_config(plan), QUERY).values[0]


def run_coordinator(study, nodes, intercept, journal_path=None):
    outcomes = []
    coordinator = StudyCoordinator(
        study, simulator.get_public_identities(nodes), journal_path, on_outcome=outcomes.append
    )
    with simulator.open_local_grid(nodes) as grid:
        coordinator.run(toy.InterceptingGrid(grid, intercept))
    return outcomes[0]


@pytest.mark.parametrize("kind", ["Muster", QUERY.kind, "Reveal"])
def test_aggregation_tolerates_a_dropout_at_any_step(kind):
    def drop_first_site(requests, send_request):
        return [
            reply
            for reply in send_request(requests)
            if get_request_kind(requests) != kind or reply.metadata.src_node_id != 2
        ]

    study = toy.make_study(evaluation__split="none")
    with toy.open_aggregator(SITES, study) as (aggregator, plan, nodes, grid):
        grid.intercept = drop_first_site
        assert count_subjects(aggregator, plan) == 120 - len(SITES[nodes[2].name])
        grid.intercept = lambda requests, send: send(requests)
        assert count_subjects(aggregator, plan) == 120


def test_three_sites_wait_for_a_disconnected_site():
    kinds = []

    def drop_two_replies(requests, send_request):
        kinds.append(get_request_kind(requests))
        return send_request(requests)[1 < len(kinds) < 4 :]

    study = toy.make_study(evaluation__split="none")
    with toy.open_aggregator(toy.make_cohort(), study) as (aggregator, plan, _, grid):
        grid.intercept = drop_two_replies
        assert count_subjects(aggregator, plan) == 90
    assert kinds == ["Muster", QUERY.kind, "Muster", "Muster", QUERY.kind, "Reveal"]


@pytest.mark.parametrize("fault", ["malformed", "replayed", "other site"])
def test_unauthenticated_response_is_rejected_and_logged(fault, caplog):
    original_contents = []

    def corrupt_reply(requests, send_request):
        replies = send_request(requests)
        if get_request_kind(requests) == QUERY.kind:
            original_contents.append(replies[0].content)
            if len(original_contents) == 2:
                replies[0].content = {
                    "malformed": envelope.build_content(response=b"malformed"),
                    "replayed": original_contents[0],
                    "other site": replies[1].content,
                }[fault]
        return replies

    study = toy.make_study(evaluation__split="none")
    with toy.open_aggregator(SITES, study) as (aggregator, plan, _, grid):
        grid.intercept = corrupt_reply
        assert count_subjects(aggregator, plan) == 120
        assert count_subjects(aggregator, plan) == 120 - len(next(iter(SITES.values())))
    assert f"Rejected a reply from {next(iter(SITES))}" in caplog.text


def test_restarted_coordinator_repeats_no_finished_aggregation(tmp_path):
    study, journal_path = toy.make_study(library__enabled=False), tmp_path / "journal"
    nodes, seed_requests = simulator.create_simulated_sites(study, toy.make_loaders(SITES)), []

    def interrupt_sixth_unmasking(requests, send_request):
        replies = send_request(requests)
        if get_request_kind(requests) == "Reveal":
            seed_requests.append(True)
            if len(seed_requests) == 6:
                raise KeyboardInterrupt
        return replies

    with pytest.raises(KeyboardInterrupt):
        run_coordinator(study, nodes, interrupt_sixth_unmasking, journal_path)
    outcome = run_coordinator(study, nodes, interrupt_sixth_unmasking, journal_path)
    assert len(seed_requests) == len(query_rows(journal_path, "SELECT * FROM attempts"))
    repeat_count_sql = "SELECT count(*) - count(DISTINCT label) FROM attempts"
    assert query_rows(journal_path, repeat_count_sql) == [(1,)]
    expected = toy.run_simulation(SITES, library__enabled=False)
    assert toy.has_same_weights(outcome.model, expected.model)
    with pytest.raises(LgmfError, match="other settings"):
        run_coordinator(toy.make_study(), nodes, interrupt_sixth_unmasking, journal_path)


@pytest.mark.parametrize(("kind", "charge_count"), [(QUERY.kind, 1), ("Reveal", 2)])
def test_retry_is_charged_twice_only_if_the_first_attempt_reached_unmasking(kind, charge_count):
    def drop_first_reply(requests, send_request):
        return send_request(requests)[get_request_kind(requests) == kind and len(requests) == 5 :]

    study = toy.make_study(privacy__epsilon=8)
    with toy.open_aggregator(SITES, study) as (aggregator, plan, nodes, grid):
        grid.intercept = drop_first_reply
        aggregator.aggregate_query("count", build_stage_config(plan), QUERY, lambda _: 0.25)
    assert compose_mu_squared(aggregator.journal.get_entries()) == 0.25 * charge_count
    assert max(site.ledger.get_total_spent() for site in nodes.values()) == 0.25 * charge_count


@pytest.mark.parametrize(("offline_count", "variance"), [(0, 2 + 3 / 4), (1, 2 + 2 / 3)])
def test_journalled_noise_std_matches_the_added_noise(tmp_path, offline_count, variance):
    study, journal_path = toy.make_study(privacy__epsilon=8), tmp_path / "journal"
    with toy.open_aggregator(SITES, study, journal_path) as (aggregator, plan, nodes, grid):
        for site in list(nodes.values())[-2:]:
            site.update_policy(site.policy.model_copy(update={"local_noise": True}))
        grid.get_node_ids = lambda: list(nodes)[offline_count:]
        total = aggregator.aggregate_query("count", build_stage_config(plan), QUERY, lambda _: 1)
    restarted_aggregator = Aggregator(None, Journal(journal_path), None)
    noise_std = restarted_aggregator.get_noise_std("count", build_stage_config(plan))
    assert noise_std**2 == pytest.approx(variance)
    assert total.values[1:].var() == pytest.approx(variance, rel=0.1)


@pytest.mark.parametrize(
    ("fault", "recovered_count"),
    [("restored", 1), ("overwritten", 0), ("emptied", 0), ("one aggregate", 2)],
)
def test_study_resumes_from_a_corrupt_journal_and_charges_repeats(tmp_path, fault, recovered_count):
    study, journal_path = toy.make_study(privacy__epsilon=8), tmp_path / "journal"

    def run_steps(aggregator, steps):
        return [
            aggregator.aggregate_query(
                f"step {step}", build_stage_config(plan), QUERY, lambda _: 0.125
            )
            for step in steps
        ]

    with toy.open_aggregator(SITES, study, journal_path) as (aggregator, plan, nodes, grid):
        original_totals, backup = run_steps(aggregator, [0]), journal_path.read_bytes()
        original_totals += run_steps(aggregator, [1, 2, 3])
        target_bytes = original_totals[2].values[2000:2002].tobytes()
        contents = {
            "restored": backup,
            "overwritten": b"?" * 999,
            "emptied": b"",
            "one aggregate": journal_path.read_bytes().replace(target_bytes, bytes(16)),
        }
        journal_path.write_bytes(contents[fault])

        identities = simulator.get_public_identities(nodes)
        aggregator = Aggregator(Channel(grid, identities, 1), Journal(journal_path), lambda _: None)
        validated_plan = negotiate_plan(aggregator, study, identities.values(), final_fit=True)
        assert validated_plan.plan.id == plan.id
        resumed_totals = run_steps(aggregator, range(4))

    pairs = zip(original_totals, resumed_totals, strict=True)
    assert sum(toy.has_same_weights(*pair) for pair in pairs) == recovered_count
    spent_amounts = {
        compose_mu_squared(aggregator.journal.get_entries()),
        *(site.ledger.get_total_spent() for site in nodes.values()),
    }
    assert spent_amounts == {0.125 * (8 - recovered_count)}


def test_repeated_site_failure_raises_instead_of_waiting(monkeypatch):
    with toy.open_aggregator(SITES, toy.make_study()) as (aggregator, plan, nodes, _):
        for site in nodes.values():
            site.on_error = lambda error: None
        monkeypatch.setattr(
            "lgmf_client.enforcement.request_handler.handle_query", lambda *_: 1 / 0
        )
        with pytest.raises(LgmfError, match="Its own log"):
            count_subjects(aggregator, plan)


def test_divergence_keeps_the_best_finite_checkpoint(monkeypatch):
    expected = toy.run_simulation(SITES, training__rounds=5, library__enabled=False)
    original_train = trainer.Trainer.train

    def diverge_after_round_6(self, query, logit_offsets):
        update = original_train(self, query, logit_offsets)
        if query.round_index > 6:
            return update.model_copy(update={"gradient": update.gradient * np.nan})
        return update

    monkeypatch.setattr(trainer.Trainer, "train", diverge_after_round_6)
    outcome = toy.run_simulation(SITES, training__rounds=10, library__enabled=False)
    assert outcome.histories[0].best_round == 5
    assert toy.has_same_weights(outcome.model, expected.model)


def test_simulated_private_model_is_marked_as_having_seeded_noise():
    assert toy.run_simulation(SITES, privacy__epsilon=8, model__name="linear").model.seeded_noise
