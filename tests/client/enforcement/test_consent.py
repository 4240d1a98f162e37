"""Consent applies to the plan that runs, whatever terms the coordinator showed before."""

import pytest

import toy
from lgmf_client.enforcement.consent import ApprovalOptions, ConsentManager
from lgmf_client.enforcement.disclosure import build_disclosure, format_sections
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.terms import StudyTerms
from lgmf_client.enforcement.terms_page import render_terms_page
from lgmf_core.features.splits import Fold
from lgmf_core.privacy.accounting import compute_epsilon
from lgmf_core.privacy.secure_aggregation.identity import Identity
from lgmf_core.protocol.plan import Plan
from lgmf_core.support.errors import LgmfError, RefusedError
from manual_coordinator import SITE_NAME, build_plan, build_proposal

PLAN, POLICY = build_plan(), Policy()
LOCAL_SITE, SECOND_SITE, THIRD_SITE = PLAN.public_identities
FORGED_SITE = Identity.generate().build_public_identity(THIRD_SITE.name)
FORGED_PROPOSAL = Plan(
    run_id="first",
    requested_study=PLAN.requested_study,
    public_identities=(LOCAL_SITE, SECOND_SITE, FORGED_SITE),
)


def load_consent(directory, **options):
    consent = ConsentManager(SITE_NAME, directory, ApprovalOptions(**options))
    consent.study_id = "shown"
    return consent


@pytest.mark.parametrize(
    "changed_plan",
    [
        build_proposal(privacy__epsilon=4),
        build_proposal(privacy__quorum=3),
        build_proposal(task__column="sex"),
        build_proposal(site_count=4),
        FORGED_PROPOSAL,
        build_plan("a second run, which has a new budget"),
    ],
)
def test_any_change_to_approved_terms_requires_new_consent(tmp_path, changed_plan):
    load_consent(tmp_path, auto_approve=True).approve_plan(PLAN, POLICY, 0)
    load_consent(tmp_path).approve_plan(PLAN, POLICY, 0)
    with pytest.raises(RefusedError, match="yet to consent"):
        load_consent(tmp_path).approve_plan(changed_plan, POLICY, 0)
    with pytest.raises(LgmfError, match="Declined"):
        load_consent(tmp_path, confirm_prompt=lambda _: False).approve_plan(changed_plan, POLICY, 0)
    load_consent(tmp_path, confirm_prompt=lambda _: True).approve_plan(changed_plan, POLICY, 0)
    load_consent(tmp_path).approve_plan(changed_plan, POLICY, 0)


@pytest.mark.parametrize(
    ("changed_plan", "expected_text"),
    [(FORGED_PROPOSAL, "changed its key"), (build_proposal(site_count=4), "was added")],
)
def test_auto_approve_excludes_changed_keys_and_added_sites(tmp_path, changed_plan, expected_text):
    consent = load_consent(tmp_path, auto_approve=True)
    consent.approve_terms(StudyTerms.from_plan(PLAN), POLICY, 0)
    with pytest.raises(RefusedError, match=expected_text):
        consent.approve_plan(changed_plan, POLICY, 0)
    policy = Policy(partners=[site.fingerprint for site in changed_plan.public_identities])
    consent.approve_plan(changed_plan, policy, 0)


def test_proposal_shows_required_size_and_validated_plan_shows_forecast(tmp_path):
    shown_texts = []
    consent = load_consent(tmp_path, auto_approve=True, show_text=shown_texts.append)
    for plan in (build_proposal(), PLAN, PLAN):
        consent.approve_plan(plan, POLICY, 0)
    terms, forecast = (" ".join(text.split()) for text in shown_texts)
    assert "it would be near chance" in terms
    assert f"it has {sum(PLAN.subject_counts)}," in forecast and "which is near chance" in forecast


def test_plan_with_more_models_than_its_settings_is_refused(tmp_path):
    plan = PLAN.model_copy(update={"folds": (*PLAN.folds, Fold(name="extra"))})
    with pytest.raises(RefusedError, match="more models"):
        load_consent(tmp_path, auto_approve=True).approve_plan(plan, POLICY, 0)


def test_approval_code_with_roster_code_accepts_only_those_keys(tmp_path):
    approval_code = load_consent(tmp_path).build_approval_code(StudyTerms.from_plan(PLAN))
    consent = load_consent(tmp_path, approval_code=approval_code)
    terms_without_keys = StudyTerms.from_study(PLAN.requested_study, dict.fromkeys(PLAN.site_names))
    consent.approve_terms(terms_without_keys, POLICY, 0)
    with pytest.raises(RefusedError, match="keys are not those that were approved"):
        consent.approve_plan(FORGED_PROPOSAL, POLICY, 0)
    consent.approve_plan(PLAN, POLICY, 0)


@pytest.mark.parametrize("partner_names", [[], [THIRD_SITE.name]])
def test_policy_fingerprints_disable_trust_on_first_use(tmp_path, partner_names):
    policy = Policy(partners=[SECOND_SITE.fingerprint, THIRD_SITE.fingerprint, *partner_names])
    with pytest.raises(RefusedError, match=FORGED_SITE.fingerprint):
        load_consent(tmp_path, auto_approve=True).approve_plan(FORGED_PROPOSAL, policy, 0)
    load_consent(tmp_path, auto_approve=True).approve_plan(PLAN, policy, 0)


@pytest.mark.parametrize(
    "fingerprint",
    [THIRD_SITE.fingerprint[:-1], THIRD_SITE.fingerprint.replace("-", " ")],
    ids=["short", "spaced"],
)
def test_malformed_fingerprint_is_not_parsed_as_a_name(fingerprint):
    with pytest.raises(LgmfError, match="eight groups"):
        Policy.from_dict({"partners": [fingerprint]}, "policy.yaml")


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"evaluation__split": "cv"}, "In total ε = 25"),
        ({}, "Now: ε = 8 of the lifetime budget of 20 is spent"),
        ({}, f"After this study: ε = {compute_epsilon(2 * PLAN.budget, delta=1e-5):.3g} of"),
        ({"privacy__epsilon": "off"}, "The model will reveal who took part"),
        ({"evaluation__severity": "hamd"}, "scanner, hamd"),
    ],
)
def test_disclosure_states_epsilon_risks_and_columns(changes, expected_text):
    terms = StudyTerms.from_plan(build_proposal(**changes))
    text = format_sections(build_disclosure(terms, SITE_NAME, POLICY, PLAN.budget))
    assert expected_text in " ".join(text.split())


def test_study_name_is_escaped_in_html_and_terminal_output():
    terms = StudyTerms.from_study(toy.make_study(name="<script>\x1b[2J"), {SITE_NAME: LOCAL_SITE})
    assert "<script>" not in render_terms_page(terms, SITE_NAME, POLICY, 0, "code")
    assert "\x1b" not in format_sections(build_disclosure(terms, SITE_NAME, POLICY, 0))
