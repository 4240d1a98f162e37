"""The coordinator against one site that violates the protocol and signs its responses."""

from contextlib import contextmanager

import numpy as np
import pytest

import toy
from lgmf_core.privacy.accounting import LedgerEntry, compose_mu_squared
from lgmf_core.protocol import envelope, messages
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.journal import Journal
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.simulation import simulator

SITES = toy.make_cohort(site_count=5, subject_count=60)
DISHONEST_NAME = next(iter(SITES))
STUDY = toy.make_study(privacy__epsilon=8, model__name="linear")
MU_SQUARED = 0.125


@pytest.fixture(autouse=True)
def disable_waits(monkeypatch):
    monkeypatch.setattr("lgmf_server.aggregation.client_manager.POLL_INTERVAL_SECONDS", 0)
    monkeypatch.setattr("lgmf_server.aggregation.aggregator.RESTART_GRACE_SECONDS", 0)


def corrupt_responses(nodes, kind, corrupt):
    """Make the first site sign `corrupt(response)` for each request of `kind`."""
    site = next(iter(nodes.values()))
    dispatch_request = site._dispatch_request

    def dispatch_corrupt_reply(request, *arguments):
        response = dispatch_request(request, *arguments)
        return corrupt(response) if request.kind == kind and not response.refusal else response

    site._dispatch_request = dispatch_corrupt_reply


def refuse_request(_):
    return envelope.Response(refusal=envelope.Refusal(reason="out of sync"))


def replace_contribution(response, **changes):
    return envelope.Response(contribution=response.contribution.model_copy(update=changes))


def aggregate_means(aggregator, plan, label="means"):
    stage_config = StageConfig(plan=plan, fold=plan.folds[0])
    query = messages.MeanConnectivityQuery()
    aggregator.aggregate_query(label, stage_config, query, lambda _: MU_SQUARED)
    return aggregator.get_noise_std(label, stage_config)


def count_charges(aggregator):
    return compose_mu_squared(aggregator.journal.get_entries()) / MU_SQUARED


@contextmanager
def open_federation(kind, corrupt, journal_path=None, site_count=5):
    sites = dict(list(SITES.items())[:site_count])
    with toy.open_aggregator(sites, STUDY, journal_path) as (aggregator, plan, nodes, grid):
        corrupt_responses(nodes, kind, corrupt)
        yield aggregator, plan, Channel(grid, simulator.get_public_identities(nodes), 1)


def test_site_that_withholds_its_seed_twice_stays_banned_after_a_restart(tmp_path, caplog):
    journal_path = tmp_path / "journal"
    with open_federation("Reveal", refuse_request, journal_path) as (aggregator, plan, channel):
        for index in range(3):
            aggregate_means(aggregator, plan, f"step {index}")
        aggregator = Aggregator(channel, Journal(journal_path), lambda _: None)
        aggregate_means(aggregator, plan, "after the restart")
    assert count_charges(aggregator) == 4 + 2
    assert caplog.text.count(f"{DISHONEST_NAME} withheld its mask seed") == 1


def test_study_finishes_and_its_notes_name_the_banned_site():
    nodes, outcomes = simulator.create_simulated_sites(STUDY, toy.make_loaders(SITES)), []
    corrupt_responses(nodes, "Reveal", refuse_request)
    identities = simulator.get_public_identities(nodes)
    with simulator.open_local_grid(nodes) as grid:
        StudyCoordinator(STUDY, identities, None, on_outcome=outcomes.append).run(grid)
    assert f"{DISHONEST_NAME} withheld its mask seed" in outcomes[0].metrics()["notes"][-1]


def test_study_stops_if_a_ban_would_leave_no_quorum():
    with (
        open_federation("Reveal", refuse_request, site_count=3) as (aggregator, plan, _),
        pytest.raises(LgmfError, match=f"{DISHONEST_NAME} again withheld"),
    ):
        aggregate_means(aggregator, plan)
    assert count_charges(aggregator) == 2


def test_one_site_cannot_invent_spending_or_a_sequence_number():
    def claim_whole_budget(response):
        reply = messages.KeyExchangeReply.from_bytes(response.reply.tobytes())
        entries = (LedgerEntry(plan.folds[0].name, "training", plan.budget),)
        state = AccountantState(sequence=2**48 - 1, entries=entries)
        reply = reply.model_copy(update={"accountant_state": state})
        return envelope.Response(reply=envelope.serialise_record(reply))

    with open_federation("Muster", claim_whole_budget) as (aggregator, plan, _):
        aggregate_means(aggregator, plan)
    assert count_charges(aggregator) == aggregator.journal.get_state().sequence == 1


@pytest.mark.parametrize("noise_std", [0.0, 1e30])
def test_wrong_noise_declaration_is_rejected_before_any_charge(noise_std, caplog):
    def declare_noise(response):
        return replace_contribution(response, noise_std=noise_std)

    with open_federation("SumMeans", declare_noise) as (aggregator, plan, _):
        total_variance = aggregate_means(aggregator, plan) ** 2
    assert total_variance == pytest.approx(2**2 / MU_SQUARED * 4 / 3)
    assert count_charges(aggregator) == 1
    assert f"Rejected a contribution from {DISHONEST_NAME}: noise_std" in caplog.text


def send_wrong_seed(_):
    reply = messages.MaskSeedReply(value=np.zeros(32, np.uint8))
    return envelope.Response(reply=envelope.serialise_record(reply))


def add_100_to_each_value(response):
    return replace_contribution(response, words=response.contribution.words + 100 * 2**28)


@pytest.mark.parametrize(
    ("kind", "corrupt"), [("Reveal", send_wrong_seed), ("SumMeans", add_100_to_each_value)]
)
def test_impossible_total_stops_the_study_and_is_not_journalled(tmp_path, kind, corrupt):
    with (
        open_federation(kind, corrupt, tmp_path / "journal") as (aggregator, plan, _),
        pytest.raises(LgmfError, match="has L2 norm"),
    ):
        aggregate_means(aggregator, plan)
    assert aggregator.journal.read_reply(f"{plan.folds[0].name}/means") is None
    assert count_charges(aggregator) == 1
