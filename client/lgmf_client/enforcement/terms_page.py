"""Render a study's terms as one printable page for an ethics board."""

from datetime import date
from pathlib import Path
from typing import Any

import yaml

from lgmf_client.enforcement.disclosure import PER_SITE_QUERIES, build_disclosure
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.terms import StudyTerms
from lgmf_core.protocol import messages
from lgmf_core.protocol.plan import Plan
from lgmf_core.protocol.study_scope import list_allowed_queries
from lgmf_core.support.pages import render_page

type QueryType = type[messages.Query[Any]]

SITE_RESULT_QUERIES = (messages.SiteResultQuery, messages.SiteEffectSizeQuery)
# Queries that the description of their partition would not cover.
QUERY_DESCRIPTIONS: dict[tuple[QueryType, ...], str] = {
    (messages.SiteDescriptionQuery,): "The number of participants and the layout of the files",
    (
        messages.KeyExchangeQuery,
        messages.MaskSeedQuery,
        messages.DeliveryQuery,
        messages.SiteFindingQuery,
    ): "Keys, receipts and the privacy budget spent, which hold nothing about any person",
    (messages.FoldCountQuery,): "The number of participants in each test group",
    (
        messages.GlobalStatisticsQuery,
        messages.AnatomyStatisticsQuery,
        messages.PartialFeatureQuery,
        messages.MeanConnectivityQuery,
    ): "Sums of brain measures and diagnoses, which put all scanners on one scale",
    (messages.ScanFilterQuery,): (
        "Digital fingerprints of the scans, merged, which find a person who is at two sites. "
        "Someone who has a person's scan can tell from them that the person takes part"
    ),
    (messages.SharedScanCountQuery,): "The number of scans that another site also holds",
    (messages.SiteProfileQuery,): (
        "Typical brain measures and age, and differences between the groups, which find a site "
        "whose files are faulty"
    ),
    (messages.SiteComparisonQuery,): "Whether this site's data contradicts the others', and how",
    (messages.BatchLabelCountQuery,): "The number of participants in each group, by scanner",
    (messages.OutlierCountQuery,): "The number of unusual scans, which shows a faulty file format",
    (messages.EmbeddingMomentsQuery,): "Sums that show how this site's scans differ from others'",
    (messages.PrototypeQuery,): "Sums over groups of participants, which form average profiles",
    (messages.ParticipantsQuery,): "Counts of participants, and sums of age and other columns",
    SITE_RESULT_QUERIES: "This site's own test result, and its own differences between the groups",
}
PARTITION_DESCRIPTIONS = {
    "training": "Sums that relate brain measures to diagnosis, which train and tune the model",
    "test": "Counts and sums that show how accurate the model is, and what it relies on",
    "everyone": "Sums of differences in brain measures between the two groups",
}


def render_terms_page(
    terms: StudyTerms, site_name: str, policy: Policy, spent_mu_squared: float, approval_code: str
) -> str:
    """Render the terms as HTML. Its table of replies covers every query that the study allows."""
    plan = terms.plan
    reply_rows = dict.fromkeys(
        (_describe_reply(query_type), _describe_visibility(query_type, plan))
        for query_type in list_allowed_queries(plan.privacy_mode)
        if query_type not in SITE_RESULT_QUERIES or policy.allows_site_results(plan)
    )
    settings = terms.study.model_dump(mode="json", exclude_defaults=True)
    return render_page(
        Path(__file__).with_suffix(".html"),
        synthetic=False,
        credit=None,
        site=site_name,
        today=date.today(),
        approval=approval_code,
        plan=plan,
        sections=build_disclosure(terms, site_name, policy, spent_mu_squared),
        reply_rows=list(reply_rows),
        settings=yaml.safe_dump(settings, sort_keys=False, allow_unicode=True) if settings else "",
        policy=policy.to_yaml(),
    )


def _describe_reply(query_type: QueryType) -> str:
    for query_types, description in QUERY_DESCRIPTIONS.items():
        if query_type in query_types:
            return description
    assert issubclass(query_type, messages.AggregateQuery)
    return PARTITION_DESCRIPTIONS[query_type.partition]


def _describe_visibility(query_type: QueryType, plan: Plan) -> str:
    if not issubclass(query_type, messages.AggregateQuery):
        return "This site's own"
    is_total = plan.is_masked and query_type not in PER_SITE_QUERIES
    has_noise = bool(plan.budget) or query_type is messages.PrototypeQuery
    return ("A total over sites" if is_total else "This site's own") + ", with noise" * has_noise
