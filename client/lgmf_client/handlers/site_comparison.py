"""Handlers that compare a site with the others, before a study without DP analyses anything."""

import numpy as np

from lgmf_client.handlers.context import QueryContext, handle_query
from lgmf_core.features.site_findings import FindingKind
from lgmf_core.features.site_profile import SiteComparison
from lgmf_core.features.splits import split_subjects
from lgmf_core.features.subjects import Column
from lgmf_core.protocol import messages


@handle_query.register
def handle_site_profile(
    query: messages.SiteProfileQuery, context: QueryContext
) -> messages.SiteProfileSums:
    """Sum the profiles of the local sites."""
    comparisons = context.get_state(_build_comparisons)
    profiles = [comparison.build_profile() for comparison in comparisons.values()]
    return messages.SiteProfileSums(
        site_flags=np.isin(context.plan.layout.sites, list(comparisons)).astype(float),
        profile={name: np.sum([terms[name] for terms in profiles], 0) for name in profiles[0]},
    )


@handle_query.register
def handle_site_comparison(
    query: messages.SiteComparisonQuery, context: QueryContext
) -> messages.SiteFindingSums:
    """Return each local site's first finding of each kind, and zeros for any other entry."""
    sites = context.plan.layout.sites
    scores, indices = np.zeros((2, len(sites), len(FindingKind)))
    for site, comparison in context.get_state(_build_comparisons).items():
        row = sites.index(site)
        is_in_total = bool(query.total.site_flags[row] > 0.5)
        findings = comparison.list_findings(query.total.profile, is_in_total=is_in_total)
        for finding in reversed(findings):
            scores[row, finding.kind], indices[row, finding.kind] = finding.score, finding.index
    return messages.SiteFindingSums(scores=scores, indices=indices)


@handle_query.register
def handle_site_finding(
    query: messages.SiteFindingQuery, context: QueryContext
) -> messages.EmptyReply:
    """Stop with the likely cause if the finding is about a local site."""
    if query.finding.site in context.dataset.site_names:
        raise query.finding.build_error(context.plan.layout)
    return messages.EmptyReply()


def _build_comparisons(context: QueryContext) -> dict[str, SiteComparison]:
    """Subjects on whom no model is trained are omitted, so they cannot decide whether one is."""
    subjects, plan = context.subjects, context.plan
    training_mask = subjects.labelled_mask
    if len(plan.folds) == 1:
        training_mask = split_subjects(subjects, context.study, plan.folds[0]).training_mask
    return {
        site: SiteComparison(
            site,
            subjects.select_rows(training_mask & np.array(subjects.table[Column.SITE] == site)),
            context.study,
            plan.layout,
            context.dataset.confirmed_checks[site],
        )
        for site in context.dataset.site_names
    }
