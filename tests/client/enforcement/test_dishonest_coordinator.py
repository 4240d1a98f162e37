"""A coordinator that violates the protocol obtains only masked values, refusals or charges."""

import itertools

import numpy as np
import pytest

from lgmf_client.enforcement import request_handler
from lgmf_client.enforcement.ledger import OutOfSyncError
from lgmf_core.features.splits import Fold
from lgmf_core.privacy.accounting import LedgerEntry
from lgmf_core.privacy.secure_aggregation.identity import Identity
from lgmf_core.privacy.secure_aggregation.masking import Masker, remove_self_masks
from lgmf_core.protocol import envelope, messages
from lgmf_core.protocol.accountant_state import AccountantState, PriorStudyAccount
from lgmf_core.protocol.plan import Plan
from manual_coordinator import (
    IDENTITIES,
    SITES,
    SubjectCountQuery,
    build_key_matrix,
    build_plan,
    build_proposal,
    build_site_handler,
    exchange_keys,
    register_subject_count_query,  # noqa: F401
    request_contribution,
    request_mask_seed,
    send_query,
    send_request,
    unmask_total,
)

NON_PRIVATE_PLAN = build_plan(site_count=5, privacy__epsilon="off", privacy__quorum=3)
PRIVATE_PLAN = build_plan(site_count=5, privacy__quorum=3)
SUBJECT_COUNTS = np.array([len(site) for site in SITES.values()])
QUERY = SubjectCountQuery()


def connect_sites(plan):
    """Return a handler for each site, and the matrix of their signed keys."""
    sites = [build_site_handler(None, name=name, allow_non_private=True) for name in SITES]
    return sites, np.stack([exchange_keys(site, plan).signed_key for site in sites])


def select_keys(keys, site_indices):
    return keys * np.isin(np.arange(len(keys)), site_indices)[:, None].astype(np.uint8)


def is_masked(values):
    return np.median(np.abs(values)) > 1e6


def test_inconsistent_participant_lists_unmask_no_subset():
    sites, keys = connect_sites(NON_PRIVATE_PLAN)
    # Site 0's list includes sites 1 and 2, whose own lists exclude site 0.
    participant_lists = [[0, 1, 2], [1, 2, 3], [1, 2, 3], [1, 2, 3, 4], [0, 3, 4]]
    responses = [
        send_query(site, NON_PRIVATE_PLAN, QUERY, signed_keys=select_keys(keys, participants))
        for site, participants in zip(sites, participant_lists, strict=True)
    ]
    seeds = [request_mask_seed(site, NON_PRIVATE_PLAN) for site in sites]
    for size in range(1, 6):
        for subset in itertools.combinations(zip(responses, seeds, strict=True), size):
            assert is_masked(unmask_total(*zip(*subset, strict=True)))


def test_single_contribution_is_unmasked_only_if_all_partners_collude():
    sites, keys = connect_sites(NON_PRIVATE_PLAN)
    responses = [
        send_query(site, NON_PRIVATE_PLAN, QUERY, signed_keys=select_keys(keys, [0, 1, 2]))
        for site in sites[:3]
    ]
    request_digest, words = sites[0].last_digest, responses[0].contribution.words
    seeds = [request_mask_seed(site, NON_PRIVATE_PLAN) for site in sites[:3]]
    assert unmask_total(responses, seeds)[0] == SUBJECT_COUNTS[:3].sum()
    for colluder in sites[1:3]:
        assert is_masked(unmask_total(responses[:1], seeds[:1]))
        partners = [(NON_PRIVATE_PLAN.public_identities[0], keys[0].tobytes())]
        colluder._masker.add_masks(words, partners, request_digest, bytes(32))
        remove_self_masks(words, [bytes(32)])
    assert unmask_total(responses[:1], seeds[:1])[0] == SUBJECT_COUNTS[0]


def test_retry_discards_the_seed_of_the_previous_attempt():
    sites, keys = connect_sites(NON_PRIVATE_PLAN)
    for site in sites:
        send_query(site, NON_PRIVATE_PLAN, QUERY, 1, signed_keys=keys)
    first_digest = sites[0].last_digest
    send_query(sites[1], NON_PRIVATE_PLAN, QUERY, 2, signed_keys=select_keys(keys, [1, 2, 3, 4]))
    response = request_mask_seed(sites[1], NON_PRIVATE_PLAN, first_digest)
    assert response.refusal.reason == "out of sync"


@pytest.mark.parametrize("participants", [[0, 1, 2], [0, 1, 2, 3, 4]])
def test_total_has_full_noise_after_one_colluder_subtracts_its_own(participants):
    sites, keys = connect_sites(PRIVATE_PLAN)
    sites, keys = sites[: len(participants)], select_keys(keys, participants)
    responses = [send_query(site, PRIVATE_PLAN, QUERY, 1, 0.25, keys) for site in sites]
    noise = unmask_total(responses, [request_mask_seed(site, PRIVATE_PLAN) for site in sites])[1:]
    honest_fraction = (len(participants) - 1) / len(participants)
    assert noise.var() * honest_fraction == pytest.approx(1 / 0.25, rel=0.12)
    assert [site.ledger.get_total_spent() for site in sites] == [0.25] * len(participants)


def test_aggregation_below_quorum_is_refused():
    sites, keys = connect_sites(NON_PRIVATE_PLAN)
    response = send_query(sites[0], NON_PRIVATE_PLAN, QUERY, signed_keys=select_keys(keys, [0, 1]))
    assert "quorum" in response.refusal.detail


@pytest.mark.parametrize(
    ("signer", "key_context"),
    [
        (Identity.generate(), NON_PRIVATE_PLAN.key_context),
        ([*IDENTITIES.values()][1], PRIVATE_PLAN.key_context),
    ],
    ids=["other signer", "other plan"],
)
def test_key_signed_by_another_site_or_for_another_plan_is_refused(signer, key_context):
    sites, keys = connect_sites(NON_PRIVATE_PLAN)
    keys[1] = np.frombuffer(Masker(signer, key_context).signed_key, np.uint8)
    response = send_query(sites[0], NON_PRIVATE_PLAN, QUERY, signed_keys=keys)
    assert "did not sign" in response.refusal.detail


def test_repeated_sequence_number_is_refused_so_noise_cannot_be_averaged(tmp_path):
    site = build_site_handler(tmp_path)
    keys = build_key_matrix(site, PRIVATE_PLAN)
    assert send_query(site, PRIVATE_PLAN, QUERY, 5, 0.1, keys).contribution
    assert send_query(site, PRIVATE_PLAN, QUERY, 5, 0.1, keys).refusal.reason == "out of sync"
    response = request_contribution(build_site_handler(tmp_path), PRIVATE_PLAN, 5, 0.1)
    assert response.refusal.reason == "out of sync"


def test_ephemeral_key_is_not_derivable_from_the_state_directory(tmp_path):
    site = build_site_handler(tmp_path)
    first_key = exchange_keys(site, PRIVATE_PLAN).signed_key
    restarted_key = exchange_keys(build_site_handler(tmp_path), PRIVATE_PLAN).signed_key
    assert not np.array_equal(restarted_key, first_key)
    assert not np.array_equal(exchange_keys(site, build_plan("second")).signed_key, first_key)
    send_query(site, build_plan("second"), messages.DeliveryQuery())
    assert site._masker is None


def test_coordinator_state_raises_site_spending_at_most_to_the_plan_budget():
    site, model = build_site_handler(None), PRIVATE_PLAN.folds[0].name
    entries = [(model, "training", 1e9), ("other", "training", 1), (model, "test", -5)]
    exchange_keys(site, PRIVATE_PLAN, AccountantState(entries=entries))
    exchange_keys(site, PRIVATE_PLAN, AccountantState())
    assert site.ledger.get_total_spent() == PRIVATE_PLAN.budget


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e12])
def test_private_aggregation_succeeds_for_out_of_range_values(monkeypatch, value):
    reply = messages.AggregateResult(values=[value])
    monkeypatch.setattr(request_handler, "handle_query", lambda *_: reply)
    assert request_contribution(build_site_handler(None), PRIVATE_PLAN, mu_squared=0.1).contribution


def test_handler_failure_under_dp_is_charged_and_has_no_detail(monkeypatch):
    site = build_site_handler(None)
    monkeypatch.setattr(request_handler, "handle_query", lambda *_: 1 / 0)
    refusal = request_contribution(site, PRIVATE_PLAN, mu_squared=0.1).refusal
    assert (refusal.reason, refusal.detail, site.ledger.get_total_spent()) == ("failed", "", 0.1)


@pytest.mark.parametrize("is_restarted", [False, True])
def test_handler_failure_ends_a_private_study_at_that_site(tmp_path, monkeypatch, is_restarted):
    site = build_site_handler(tmp_path if is_restarted else None)
    with monkeypatch.context() as patch:
        patch.setattr(request_handler, "handle_query", lambda *_: 1 / 0)
        assert request_contribution(site, PRIVATE_PLAN, 1, 1e-6).refusal.reason == "failed"
    send_query(site, PRIVATE_PLAN, messages.DeliveryQuery())
    site = build_site_handler(tmp_path) if is_restarted else site
    refusal = request_contribution(site, PRIVATE_PLAN, 2, 1e-6).refusal
    assert "ends a private study" in refusal.detail
    assert request_contribution(site, build_plan("second"), 1, 0.1).contribution


def test_local_scoring_error_is_logged_but_not_sent(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(request_handler, "save_study_results", lambda *_: 1 / 0)
    response = send_query(build_site_handler(tmp_path), PRIVATE_PLAN, messages.DeliveryQuery())
    assert not response.refusal
    assert "division by zero" in caplog.text


def test_data_is_loaded_once_per_study(tmp_path):
    loads = []
    site = build_site_handler(tmp_path, lambda: loads.append(True) or next(iter(SITES.values())))
    exchange_keys(site, PRIVATE_PLAN)
    assert len(loads) == 1
    response = send_query(site, PRIVATE_PLAN, messages.SiteDescriptionQuery())
    assert response.refusal.reason == "policy"
    assert request_contribution(site, PRIVATE_PLAN, mu_squared=0.1).contribution and len(loads) == 1


def test_aggregation_is_refused_before_the_plan_is_validated():
    site = build_site_handler(None, allow_non_private=True)
    response = request_contribution(site, build_proposal(privacy__epsilon="off"))
    assert "this stage" in response.refusal.detail


def test_advancing_the_sequence_number_releases_no_uncharged_seed():
    site = build_site_handler(None)
    request_contribution(site, PRIVATE_PLAN, 1, 0.1)
    request_digest = site.last_digest
    exchange_keys(site, PRIVATE_PLAN, AccountantState(sequence=2))
    assert request_mask_seed(site, PRIVATE_PLAN, request_digest).refusal
    empty_digest_query = messages.MaskSeedQuery.model_construct(request_digest="")
    assert send_query(site, PRIVATE_PLAN, empty_digest_query).refusal
    with pytest.raises(OutOfSyncError):
        site.ledger.release_seed(PRIVATE_PLAN, site.policy, "")


def test_every_valid_sequence_number_fits_the_ledger(tmp_path):
    with pytest.raises(ValueError, match="sequence"):
        request_contribution(build_site_handler(tmp_path), PRIVATE_PLAN, 2**48, 0.1)
    site = build_site_handler(tmp_path, most_aggregations=2**48)
    response = request_contribution(site, PRIVATE_PLAN, 2**48 - 1, 0.1)
    assert response.contribution
    reply = exchange_keys(build_site_handler(tmp_path), PRIVATE_PLAN)
    assert reply.accountant_state.sequence == 2**48 - 1


def test_prior_account_requires_the_site_signature_and_stays_within_its_budget():
    site, proposal = build_site_handler(None), build_proposal()

    def merge_account(plan, signed_key, mu_squared):
        state = AccountantState(entries=[LedgerEntry(str(mu_squared), "training", mu_squared)])
        account = PriorStudyAccount(
            key_context=plan.key_context,
            signed_key=signed_key.tobytes().hex(),
            accountant_state=state,
        )
        site.ledger.merge_prior_accounts([account], PRIVATE_PLAN.public_identities[0])
        return site.ledger.get_total_spent()

    signed_key = exchange_keys(site, PRIVATE_PLAN).signed_key
    assert merge_account(build_plan("forged"), signed_key, 1) == 0
    assert merge_account(proposal, exchange_keys(site, proposal).signed_key, 1) == 0
    assert merge_account(PRIVATE_PLAN, signed_key, 2) == 2
    assert merge_account(PRIVATE_PLAN, signed_key, 1) == 2


def test_plaintext_query_is_refused_under_dp_before_its_handler_runs(monkeypatch):
    monkeypatch.setattr(request_handler, "handle_query", lambda *_: 1 / 0)
    response = send_query(build_site_handler(None), PRIVATE_PLAN, messages.SiteResultQuery())
    assert response.refusal.reason == "policy"


def test_plan_that_isolates_one_site_is_refused():
    plan = build_plan(site_count=5, privacy__epsilon=1, evaluation__split="loso")
    assert exchange_keys(build_site_handler(None), plan)
    fields = {name: getattr(plan, name) for name in Plan.model_fields}
    query = messages.KeyExchangeQuery(accountant_state=AccountantState())
    for changes, expected_text in [
        ({"folds": (plan.folds[0], Fold(name="final"))}, "each site out"),
        ({"layout": plan.layout.model_copy(update={"sites": plan.layout.sites[:1]})}, "layout"),
    ]:
        response = send_query(build_site_handler(None), Plan(**fields | changes), query)
        assert expected_text in response.refusal.detail


def test_empty_config_digest_does_not_bypass_a_changed_policy():
    site = build_site_handler(None, allow_non_private=True)
    query = messages.DeliveryQuery(is_final=False)
    assert send_query(site, NON_PRIVATE_PLAN, query).refusal is None
    site.update_policy(site.policy.model_copy(update={"allow_non_private": False}))
    assert send_request(site, query, config_digest="").refusal == envelope.Refusal(
        reason="missing config"
    )
