"""A site enforces its own policy on every request."""

import hashlib
import json
import stat
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import toy
from lgmf_client.dataset import LocalDataset, normalise_fold_names
from lgmf_client.enforcement import request_handler
from lgmf_core.cohort.site_data import ExclusionReason
from lgmf_core.features.splits import Fold
from lgmf_core.protocol import envelope, messages
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.protocol.plan import Plan
from lgmf_server.simulation import simulator
from manual_coordinator import (
    SITE_NAME,
    SITES,
    SubjectCountQuery,
    build_plan,
    build_proposal,
    build_site_handler,
    exchange_keys,
    register_subject_count_query,  # noqa: F401
    request_contribution,
    send_query,
)

SITE_DATA = SITES[SITE_NAME]
KEY_QUERY = messages.KeyExchangeQuery(accountant_state=AccountantState())
DESCRIPTION_QUERY = messages.SiteDescriptionQuery()


@pytest.mark.parametrize(
    ("changes", "policy", "policy_key"),
    [
        ({"privacy__epsilon": 9}, {}, "largest_epsilon"),
        ({"privacy__delta": 1e-3}, {}, "largest_epsilon"),
        ({"evaluation__split": "cv"}, {}, "largest_epsilon"),
        ({}, {"lifetime_epsilon": 5}, "lifetime_epsilon"),
        ({"privacy__epsilon": "off"}, {}, "allow_non_private"),
        ({"privacy__secure_aggregation": False}, {}, "allow_unmasked"),
        ({"site_count": 2}, {}, "fewest_partners"),
        ({}, {"fewest_partners": 3}, "fewest_partners"),
        ({"privacy__colluding_sites": 0}, {}, "colluding_sites"),
        (
            {"privacy__epsilon": "off", "privacy__colluding_sites": 2},
            {"allow_non_private": True, "colluding_sites": 2},
            "colluding_sites",
        ),
        ({"privacy__smallest_group": 2}, {}, "smallest_group"),
        (
            {"evaluation__split": "external", "evaluation__external_site": SITE_NAME},
            {"fewest_partners": 1},
            "share_site_results",
        ),
    ],
)
def test_policy_refusal_names_the_violated_key(tmp_path, changes, policy, policy_key):
    site = build_site_handler(tmp_path, **policy)
    refusal = send_query(site, build_plan(**changes), KEY_QUERY).refusal
    assert refusal.reason == "policy" and policy_key in refusal.detail


@pytest.mark.parametrize(
    ("query", "mu_squared"),
    [
        (messages.GlobalStatisticsQuery(), 0.1),
        (SubjectCountQuery(), None),
        (SubjectCountQuery(), 3.0),
        (SubjectCountQuery(), 1e-30),
        (messages.SiteResultQuery(), None),
    ],
)
def test_private_query_needs_a_sensitivity_and_a_valid_mu_squared(tmp_path, query, mu_squared):
    site = build_site_handler(tmp_path)
    response = request_contribution(site, build_plan(), mu_squared=mu_squared, query=query)
    assert response.refusal.reason == "policy"
    assert site.ledger.get_total_spent() == 0


def test_production_noise_is_not_seeded(tmp_path):
    plan = build_plan(privacy__secure_aggregation=False)
    sites = [build_site_handler(tmp_path / name, allow_unmasked=True) for name in "ab"]
    first, second = (request_contribution(site, plan, mu_squared=1).contribution for site in sites)
    assert (first.words == second.words).mean() < 0.01


def test_exception_text_is_logged_but_not_sent(tmp_path, caplog):
    def load_site():
        raise ValueError("S20-1-0042 is unreadable")

    site = build_site_handler(tmp_path, load_site)
    response = send_query(site, build_proposal(), DESCRIPTION_QUERY)
    assert response.refusal == envelope.Refusal(reason="failed")
    assert b"S20-1-0042" not in site.last_response and "S20-1-0042" in caplog.text


@pytest.mark.parametrize(("value", "reason"), [(np.nan, "not finite"), (1e12, "overflow")])
def test_non_private_reply_out_of_range_is_refused(tmp_path, monkeypatch, value, reason):
    reply = messages.AggregateResult(values=[value])
    monkeypatch.setattr(request_handler, "handle_query", lambda *_: reply)
    site = build_site_handler(tmp_path, allow_non_private=True)
    assert request_contribution(site, build_plan(privacy__epsilon="off")).refusal.reason == reason


def test_audit_log_records_every_response(tmp_path):
    expected = []
    for plan, query in [
        (build_proposal(), DESCRIPTION_QUERY),
        (build_plan(), KEY_QUERY),
        (build_plan(), SubjectCountQuery()),
    ]:
        site = build_site_handler(tmp_path)
        send_query(site, plan, query, mu_squared=0.1)
        expected.append((len(site.last_response), hashlib.sha256(site.last_response).hexdigest()))
    entries = [json.loads(line) for line in (tmp_path / "outbound.jsonl").read_text().splitlines()]
    assert [entry["kind"] for entry in entries] == ["Describe", "Muster", "Refusal"]
    assert [(entry["bytes"], entry["sha256"]) for entry in entries] == expected


@pytest.mark.parametrize(
    ("changes", "is_shared"),
    [
        ({"share_site_results": True}, True),
        ({"share_site_results": False}, False),
        ({"share_site_results": True, "smallest_group": 40}, False),
    ],
)
def test_site_result_is_sent_only_if_the_policy_allows(monkeypatch, changes, is_shared):
    policy = simulator.PERMISSIVE_POLICY.model_copy(update=changes)
    monkeypatch.setattr(simulator, "PERMISSIVE_POLICY", policy)
    outcome = toy.run_simulation(
        toy.make_cohort(subject_count=150),
        model__name="linear",
        privacy__smallest_group=changes.get("smallest_group", 2),
    )
    assert bool(outcome.evaluation.site_results) == is_shared


@pytest.mark.parametrize(
    ("encoders", "expected_text"), [([], "`encoders`"), (["other"], "not installed")]
)
def test_encoder_must_be_allowed_and_installed(encoders, expected_text):
    site = build_site_handler(None, encoders=encoders)
    response = send_query(site, build_proposal(model__encoder="other"), KEY_QUERY)
    assert expected_text in response.refusal.detail


def test_plan_without_the_site_identity_is_refused(tmp_path):
    site = replace(build_site_handler(tmp_path), name="another")
    assert "does not list" in send_query(site, build_plan(), DESCRIPTION_QUERY).refusal.detail


def test_invalid_query_is_refused_before_data_is_loaded(monkeypatch):
    def reject_query(*_):
        raise ValueError

    loads = []
    monkeypatch.setattr("lgmf_core.protocol.query_validation.validate_query", reject_query)
    site = build_site_handler(None, lambda: loads.append(True) or SITE_DATA)
    assert request_contribution(site, build_plan(), mu_squared=0.1).refusal and not loads


def test_hold_out_plan_cannot_test_a_single_site():
    plan = build_plan()
    fields = {name: getattr(plan, name) for name in Plan.model_fields}
    with pytest.raises(ValueError, match="does not belong"):
        Plan(**fields | {"folds": [Fold(name="hold-out", test_site=SITE_NAME)]})


def test_fold_column_with_subject_ids_is_not_sent(tmp_path):
    site_data = toy.assign_columns(SITE_DATA, fold=SITE_DATA.participants.index)
    site = build_site_handler(tmp_path, lambda: site_data, allow_non_private=True)
    reply = send_query(site, build_proposal(), DESCRIPTION_QUERY).reply
    assert messages.SiteDescriptionReply.from_bytes(reply.tobytes()).sites[SITE_NAME].folds == ()
    proposal = build_proposal(privacy__epsilon="off", evaluation__split="cv")
    assert send_query(site, proposal, DESCRIPTION_QUERY).refusal.reason == "failed"


@pytest.mark.parametrize("epsilon", ["off", 1])
def test_one_subject_fold_affects_neither_the_description_nor_other_folds(epsilon):
    plan = build_proposal(privacy__epsilon=epsilon, evaluation__split="cv")
    other_folds = [str(row % 5) for row in range(1, len(SITE_DATA))]
    baseline, *variants = (
        toy.assign_columns(SITE_DATA, fold=[first_fold, *other_folds])
        for first_fold in ("0", "Q", "47")
    )
    baseline_folds = normalise_fold_names(baseline, plan)
    for variant in variants:
        expected, actual = (
            LocalDataset(toy.make_loaders({SITE_NAME: site_data})).describe_sites(plan)
            for site_data in (baseline, variant)
        )
        assert actual == expected
        assert normalise_fold_names(variant, plan)[1:].equals(baseline_folds[1:])
    assert baseline_folds.nunique() == 5


def test_non_private_study_derives_its_folds_from_aggregated_counts():
    spellings = [["Fold_1", "fold 2"], ["2.0", "3"], ["1", "07"]]
    sites = {
        name: toy.assign_columns(SITES[name], fold=np.resize(folds, len(SITES[name])))
        for name, folds in zip(SITES, spellings, strict=False)
    }
    with toy.open_aggregator(sites, toy.make_study(evaluation__split="cv")) as (_, plan, _, _):
        assert [fold.test_fold for fold in plan.folds] == ["1", "2", "3", "7", None]


def test_dataset_lists_every_subject_in_the_public_count():
    exclusions = pd.DataFrame(
        {"site": SITE_NAME, "reason": list(ExclusionReason)}, ["named", "diagnosed", "no scan"]
    )
    dataset = LocalDataset(toy.make_loaders({SITE_NAME: replace(SITE_DATA, exclusions=exclusions)}))
    dataset.get_subjects(build_plan())
    expected_ids = sorted([*SITE_DATA.participants.index, "diagnosed", "no scan"])
    assert dataset.listed_ids == {SITE_NAME: expected_ids}


def modify_site_data(change):
    [(atlas, scans)] = SITE_DATA.series.items()
    participants, anatomy = SITE_DATA.participants, SITE_DATA.anatomy
    return {
        "label": toy.assign_columns(SITE_DATA, diagnosis=np.roll(participants["diagnosis"], 1)),
        "scan": replace(SITE_DATA, series={atlas: [scans[0][1:], *scans[1:]]}),
        "anatomy": replace(SITE_DATA, anatomy=anatomy * 2),
        "subjects": replace(
            SITE_DATA, participants=participants[1:], series={atlas: scans[1:]}, anatomy=anatomy[1:]
        ),
    }[change]


@pytest.mark.parametrize("change", ["subjects", "label", "scan", "anatomy"])
def test_study_resumes_only_on_unchanged_data(tmp_path, caplog, change):
    plan = build_plan(privacy__epsilon="off")
    site = build_site_handler(tmp_path, allow_non_private=True)
    assert request_contribution(site, plan).contribution
    site = build_site_handler(tmp_path, lambda: modify_site_data(change), allow_non_private=True)
    assert send_query(site, plan, KEY_QUERY).refusal == envelope.Refusal(reason="failed")
    assert "data has changed" in caplog.text and "run --new" in caplog.text
    assert exchange_keys(site, build_plan("second", privacy__epsilon="off"))
    site = build_site_handler(tmp_path, allow_non_private=True)
    assert request_contribution(site, plan, 2).contribution


def test_results_directory_uses_the_study_name_and_latest_links_to_it(tmp_path):
    site = build_site_handler(tmp_path)
    for index, name in enumerate(["Mood, 2027", "mood 2027", "../.."]):
        send_query(site, build_plan(str(index), name=name), messages.DeliveryQuery(report=name))
        assert (tmp_path / "latest" / "report.html").read_text().endswith(name)
    directory_names = {path.name for path in tmp_path.glob("results/*")}
    assert directory_names == {"Mood-2027", "mood-2027-2", "study"}


def test_state_directory_is_restricted_to_its_owner(tmp_path):
    tmp_path.chmod(0o755)
    request_contribution(build_site_handler(tmp_path), build_plan(), mu_squared=0.1)
    paths = [tmp_path, *(path for path in tmp_path.rglob("*") if path.is_file())]
    assert [path for path in paths if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
