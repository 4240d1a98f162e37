"""The terms page holds what an ethics board needs, without the program's internal names."""

import re
from pathlib import Path

import pytest

from lgmf_client.enforcement.disclosure import PER_SITE_QUERIES, build_disclosure
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.terms import StudyTerms
from lgmf_client.enforcement.terms_page import render_terms_page
from lgmf_core.protocol.messages import QUERY_TYPES
from lgmf_core.study import Study
from lgmf_server.commands.init import STUDY_TEMPLATE
from server.report.browser import ParsedHtml

STATEMENTS = {
    "purpose": "To find <b>markers</b> of depression.",
    "investigator": "Dr A. Müller",
    "contact": "study@example.org",
    "retention": "Ten years",
}


def build_terms(changes):
    return StudyTerms.from_study(Study().changed(changes), dict.fromkeys("ABC"))


def render_text(changes, **policy):
    page = render_terms_page(build_terms(changes), "A", Policy(**policy), 0, "code")
    return ParsedHtml(page).text


def test_statements_are_shown_as_text_and_covered_by_the_digest():
    text = render_text(STATEMENTS).partition("Appendix")[0]
    assert all(f": {statement}" in text for statement in STATEMENTS.values())
    variants = [{}, *({key: statement} for key, statement in STATEMENTS.items())]
    assert len({build_terms(changes).compute_digest() for changes in variants}) == 5


def test_empty_statements_of_the_template_are_flagged_and_change_no_digest(tmp_path):
    (tmp_path / "study.yaml").write_text(STUDY_TEMPLATE)
    assert not STATEMENTS.keys() & Study.read(tmp_path / "study.yaml").model_dump().keys()
    assert render_text({}).count("NOT STATED") == 4


@pytest.mark.parametrize("epsilon", [8, "off"])
def test_page_has_no_internal_names_and_states_the_limits_of_withdrawal(epsilon):
    text = render_text({"privacy.epsilon": epsilon})
    assert not {"hsic", "cmd", "gradient", "mean_fd", "sensitivity"} & set(text.lower().split())
    assert not QUERY_TYPES.keys() & set(text.split()) and "`" not in text
    assert "Withdrawal cannot undo what has already left" in text
    has_warning = "Masks alone cannot protect a person from a dishonest coordinator" in text
    assert has_warning == (epsilon == "off")


@pytest.mark.parametrize("is_shared", [False, True])
def test_reply_table_follows_the_study_and_the_policy(is_shared):
    changes = {"privacy.epsilon": "off", "analyses": ["effects"]}
    text = render_text(changes, share_site_results=is_shared)
    assert "train and tune" not in text and "train and tune" in render_text({})
    assert ("its own differences between the groups" in text) == is_shared


def test_per_site_queries_match_the_protocol_page():
    rows = (Path(__file__).parents[3] / "docs" / "protocol.md").read_text().splitlines()
    cells = [row.split("|") for row in rows if "| By site |" in row]
    documented_kinds = {kind for row in cells for kind in re.findall(r"`(\w+)`", row[1])}
    assert {query_type.kind for query_type in PER_SITE_QUERIES} == documented_kinds


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"privacy.epsilon": 8}, "its number of participants in each group, by scanner"),
        ({"privacy.epsilon": "off"}, "Digital fingerprints of the scans"),
        ({"evaluation.split": "external", "evaluation.external_site": "A"}, "those of A alone"),
    ],
)
def test_consent_names_every_output_that_is_not_a_joint_sum(changes, expected_text):
    sections = build_disclosure(build_terms(changes), "A", Policy(), 0)
    assert expected_text in " ".join(sections["What will leave this site"])


def test_budget_arithmetic_is_explained():
    assert "two studies at ε = 8 together cost 12.3, not 16" in render_text({})
