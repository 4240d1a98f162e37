"""Stop a study without DP, before any analysis, if one site's data contradicts the others'."""

import numpy as np

from lgmf_core.features.site_findings import FindingKind, SiteFinding
from lgmf_core.protocol.messages import (
    SiteComparisonQuery,
    SiteFindingQuery,
    SiteFindingSums,
    SiteProfileQuery,
)
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.protocol.study_scope import compares_sites
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.aggregator import Aggregator

PROFILE_LABEL = "site profiles"


def compare_sites(aggregator: Aggregator, plan: Plan) -> None:
    """Send each site the sum of all profiles, and stop the one that differs from the rest.

    Raises:
        LgmfError: If a site differs in a way that its site.yaml does not confirm.
    """
    journal, stage_config = aggregator.journal, StageConfig(plan=plan)
    # A study that an earlier release began is replayed without sites, so it cannot gain a step.
    predates_check = journal.has_aggregates and not journal.read_reply(f"results/{PROFILE_LABEL}")
    if not compares_sites(plan.privacy_mode) or len(plan.layout.sites) < 2 or predates_check:
        return
    total = aggregator.aggregate_query(PROFILE_LABEL, stage_config, SiteProfileQuery())
    query = SiteComparisonQuery(total=total)
    sums = aggregator.aggregate_query("site findings", stage_config, query)
    if finding := select_finding(sums, plan.layout.sites):
        aggregator.query_connected_sites(stage_config, SiteFindingQuery(finding=finding))
        raise LgmfError(
            f"{finding.build_error(plan.layout)} Either way, start a new study afterwards with "
            "`lgmf-server run --new`."
        )


def select_finding(sums: SiteFindingSums, sites: tuple[str, ...]) -> SiteFinding | None:
    """Return the strongest finding of the first kind that has any.

    A faulty site distorts the others' reference, so weaker findings may be about correct sites.
    """
    for kind in FindingKind:
        row = int(np.abs(sums.scores[:, kind]).argmax())
        if score := float(sums.scores[row, kind]):
            index = round(sums.indices[row, kind])
            return SiteFinding(site=sites[row], kind=kind, score=score, index=index)
    return None
