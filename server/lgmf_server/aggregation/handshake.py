"""Begin a study: collect the sites' descriptions and build the plan, or load the stored plan."""

import secrets
from collections.abc import Callable, Iterable
from itertools import compress

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol.messages import FoldCountQuery, SiteDescription, SiteDescriptionQuery
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.regions.naming import resolve_regions
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.duplicates import check_shared_scans
from lgmf_server.aggregation.planning import ValidatedPlan, build_validated_plan


def negotiate_plan(
    aggregator: Aggregator,
    study: Study,
    public_identities: Iterable[PublicIdentity],
    *,
    final_fit: bool,
    check_plan: Callable[[ValidatedPlan], None] = lambda validated_plan: None,
) -> ValidatedPlan:
    """Return the journal's plan if it has one. Otherwise build a plan and store it there.

    Args:
        aggregator: The connection to the sites, and the journal.
        study: The requested settings.
        public_identities: The participating sites.
        final_fit: Whether to plan a model without test subjects, where the split has one.
        check_plan: Called with a new plan before it is stored. It may raise to cancel the study.

    Raises:
        LgmfError: The journal belongs to another study or version, or the sites are incompatible.
    """
    if aggregator.journal.is_outdated:
        raise LgmfError("An earlier version of LGMF began this study. Start a new one.")
    if validated_plan := aggregator.journal.read_plan():
        if validated_plan.plan.requested_study != study:
            raise LgmfError(
                "The journal belongs to a study with other settings. Restore them, or start a new "
                "study."
            )
        return validated_plan
    identities = tuple(sorted(public_identities, key=lambda identity: identity.name))
    if (quorum := study.privacy.compute_quorum(len(identities))) > len(identities):
        raise LgmfError(
            f"privacy.quorum is {quorum}, which is more than the {len(identities)} sites. Lower it."
        )
    proposal = Plan(
        run_id=secrets.token_hex(16), requested_study=study, public_identities=identities
    )
    descriptions = _collect_descriptions(aggregator, proposal)
    validated_plan = build_validated_plan(proposal, descriptions, final_fit=final_fit)
    resolve_regions(validated_plan.plan.layout.atlases, study.regions)  # Fail before training.
    check_plan(validated_plan)
    check_shared_scans(aggregator, proposal, validated_plan)
    aggregator.journal.write_plan(validated_plan)
    return validated_plan


def _collect_descriptions(aggregator: Aggregator, proposal: Plan) -> dict[str, SiteDescription]:
    stage_config = StageConfig(plan=proposal)
    replies = aggregator.query_all_sites(stage_config, SiteDescriptionQuery())
    for name, reply in replies.items():
        if proposal.site_count > 1 and list(reply.sites) != [name]:
            raise LgmfError(f"{name} answered in another site's name. Revoke it.")
    sites = {name: site for reply in replies.values() for name, site in reply.sites.items()}
    if proposal.budget or not all(site.folds for site in sites.values()):
        return sites
    label = f"folds of {proposal.run_id}"
    fold_sizes = aggregator.aggregate_query(label, stage_config, FoldCountQuery()).values
    folds = tuple(compress(FoldCountQuery.fold_names, fold_sizes))
    return {name: site.model_copy(update={"folds": folds}) for name, site in sites.items()}
