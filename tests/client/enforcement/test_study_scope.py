"""A site refuses every query, layout and fold that does not follow from the approved study."""

from dataclasses import replace

import pytest

from lgmf_client.enforcement import request_handler
from lgmf_core.features.splits import Fold
from lgmf_core.protocol import messages
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.protocol.study_scope import QUERY_CONDITIONS, list_allowed_queries
from manual_coordinator import (
    SITE_NAME,
    SITES,
    build_plan,
    build_proposal,
    build_site_handler,
    request_contribution,
    send_query,
)

RANGES = {"age": (0, 150), "sex": (0, 1), "education": (0, 100), "mean_fd": (0, 100)}
FULL_LAYOUT = build_plan().layout
both_privacy_modes = pytest.mark.parametrize("epsilon", [8, "off"])


def build_table_plan(epsilon, **changes):
    settings = {"analyses": ["participants"], "data__anatomy": "off"} | changes
    return build_plan(privacy__epsilon=epsilon, **settings)


def send_aggregate_query(plan, query):
    site = build_site_handler(None, allow_non_private=True)
    return request_contribution(site, plan, mu_squared=0.1, query=query)


def test_every_query_has_a_condition():
    assert set(QUERY_CONDITIONS) == set(messages.QUERY_TYPES.values())


@both_privacy_modes
def test_participants_study_allows_only_its_own_aggregate(epsilon):
    plan = build_table_plan(epsilon)
    kinds = {query_type.kind for query_type in list_allowed_queries(plan.privacy_mode)}
    assert kinds == {"Muster", "Reveal", "Describe", "Deliver", "SumParticipants"}
    assert send_aggregate_query(plan, messages.ParticipantsQuery(ranges=RANGES)).contribution


@both_privacy_modes
@pytest.mark.parametrize(
    ("changes", "query"),
    [
        ({}, messages.AnatomyStatisticsQuery()),
        ({}, messages.GlobalStatisticsQuery()),
        ({}, messages.MeanConnectivityQuery()),
        ({}, messages.MatchedPairsQuery(atlas="atlas12")),
        ({}, messages.SiteResultQuery()),
        ({"analyses": ["classification"]}, messages.AnatomyStatisticsQuery()),
        ({"analyses": ["classification"]}, messages.ParticipantsQuery(ranges=RANGES)),
        ({}, messages.ParticipantsQuery(ranges=RANGES | {"bdi": (0, 63)})),
    ],
)
def test_query_outside_the_study_is_refused_before_its_handler_runs(
    monkeypatch, epsilon, changes, query
):
    monkeypatch.setattr(request_handler, "handle_query", lambda *_: 1 / 0)
    refusal = send_aggregate_query(build_table_plan(epsilon, **changes), query).refusal
    assert refusal.reason == "policy" and "the approved" in refusal.detail


@both_privacy_modes
@pytest.mark.parametrize(
    ("changes", "layout_changes", "folds", "field"),
    [
        ({}, {"anatomy": FULL_LAYOUT.anatomy}, None, "layout.anatomy"),
        (
            {"data__atlases": ["atlas12"]},
            {"atlases": FULL_LAYOUT.atlases | {"other": FULL_LAYOUT.atlases["atlas12"]}},
            None,
            "layout.atlases",
        ),
        ({"model__name": "gcn"}, {"has_regional_features": True}, None, "has_regional_features"),
        ({}, {}, [Fold(name="hold-out", test_fold="1")], "folds"),
        ({"analyses": ["classification"]}, {}, [Fold(name="hold-out", test_fold="2")], "folds"),
    ],
)
def test_plan_outside_the_study_is_refused_before_data_is_loaded(
    epsilon, changes, layout_changes, folds, field
):
    plan = build_table_plan(epsilon, **changes)
    layout = plan.layout.model_copy(update=layout_changes)
    plan = plan.model_copy(update={"layout": layout, "folds": tuple(folds or plan.folds)})
    site = build_site_handler(None, lambda: 1 / 0, allow_non_private=True)
    query = messages.KeyExchangeQuery(accountant_state=AccountantState())
    assert f"{field} does not follow" in send_query(site, plan, query).refusal.detail


@pytest.mark.parametrize(("atlas", "is_allowed"), [("atlas12", True), ("unapproved", False)])
def test_scan_hashes_are_limited_to_the_atlases_of_the_study(atlas, is_allowed):
    proposal = build_proposal(privacy__epsilon="off", data__atlases=["atlas12"])
    scan_filter = messages.ScanFilter(atlas=atlas, source="series", bucket_count=64)
    response = send_aggregate_query(proposal, messages.ScanFilterQuery(scan_filter=scan_filter))
    assert bool(response.contribution) == is_allowed
    assert is_allowed or "ScanFilter.atlas does not follow" in response.refusal.detail


def test_description_names_only_the_atlases_of_the_study():
    data = SITES[SITE_NAME]
    series = data.series | {"unapproved": data.series["atlas12"]}
    data = replace(data, series=series, regions=data.regions | {"unapproved": ()})
    site, proposal = (
        build_site_handler(None, lambda: data),
        build_proposal(data__atlases=["atlas12"]),
    )
    reply = send_query(site, proposal, messages.SiteDescriptionQuery()).reply.tobytes()
    assert b"atlas12" in reply and b"unapproved" not in reply
