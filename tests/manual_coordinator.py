"""A scripted coordinator with which a test can violate the protocol, and a test-only query."""

import numpy as np
import pytest

import toy
from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.request_handler import SiteRequestHandler
from lgmf_client.handlers import handle_query
from lgmf_core.privacy.secure_aggregation import fixed_point, masking
from lgmf_core.privacy.secure_aggregation.identity import Identity
from lgmf_core.protocol import envelope, messages, query_validation, study_scope
from lgmf_core.protocol.accountant_state import AccountantState
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_server.aggregation.planning import build_validated_plan

SITES = toy.make_cohort(site_count=5, subject_count=100)
SITE_NAME = next(iter(SITES))
IDENTITIES = {name: Identity.generate() for name in SITES}


class SubjectCountQuery(messages.AggregateQuery[messages.AggregateResult], kind="CountSubjects"):
    """The subject count, followed by 4,000 zeros from which the noise can be estimated."""

    sensitivity = 1.0


del messages.QUERY_TYPES[SubjectCountQuery.kind]
query_validation.validate_query.register(SubjectCountQuery, lambda query, stage_config: None)


@handle_query.register(SubjectCountQuery)
def count_subjects(query, context):
    return messages.AggregateResult(values=[len(context.subjects), *[0] * 4000])


@pytest.fixture(autouse=True)
def register_subject_count_query(monkeypatch):
    monkeypatch.setitem(messages.QUERY_TYPES, SubjectCountQuery.kind, SubjectCountQuery)
    monkeypatch.setitem(study_scope.QUERY_CONDITIONS, SubjectCountQuery, lambda mode: True)


def build_proposal(run_id="first", site_count=3, **changes):
    site_names = list(SITES)[:site_count]
    return Plan(
        run_id=run_id,
        requested_study=toy.make_study(**{"privacy__epsilon": 8} | changes),
        public_identities=[IDENTITIES[name].build_public_identity(name) for name in site_names],
    )


def build_plan(run_id="first", site_count=3, **changes):
    proposal = build_proposal(run_id, site_count, **changes)
    dataset = LocalDataset(toy.make_loaders(dict(list(SITES.items())[:site_count])))
    return build_validated_plan(proposal, dataset.describe_sites(proposal)).plan


def build_site_handler(state_directory, load_site=None, name=SITE_NAME, **policy):
    dataset = LocalDataset({name: load_site or (lambda: SITES[name])})
    return SiteRequestHandler(name, dataset, IDENTITIES[name], Policy(**policy), state_directory)


def serialise_stage_config(plan):
    return StageConfig(plan=plan, fold=plan.folds[0] if plan.folds else None).to_bytes()


def send_query(site, plan, query, sequence_number=1, mu_squared=None, signed_keys=None):
    """Return the verified response. Sets `site.last_digest` and `site.last_response` (bytes)."""
    config_bytes = serialise_stage_config(plan)
    config_digest = envelope.compute_digest(config_bytes).hex()
    return send_request(
        site, query, config_digest, config_bytes, sequence_number, mu_squared, signed_keys
    )


def send_request(
    site,
    query,
    config_digest,
    config_bytes=b"",
    sequence_number=1,
    mu_squared=None,
    signed_keys=None,
):
    """As `send_query`, but `config_digest` need not match `config_bytes`."""
    request = envelope.Request(
        stage_config_digest=config_digest,
        sequence=sequence_number,
        nonce="",
        mu_squared=mu_squared,
        kind=query.kind,
        body=envelope.serialise_record(query),
        signed_keys=signed_keys,
    ).to_bytes()
    site.last_digest = envelope.compute_digest(request)
    site.last_response = site.handle_request(request, config_bytes)
    public_identity = site.identity.build_public_identity(site.name)
    return envelope.verify_response(site.last_response, site.last_digest, public_identity)


def exchange_keys(site, plan, accountant_state=None):
    query = messages.KeyExchangeQuery(accountant_state=accountant_state or AccountantState())
    return messages.KeyExchangeReply.from_bytes(send_query(site, plan, query).reply.tobytes())


def build_key_matrix(site, plan):
    """Stack the site's signed key on valid keys of partners that never respond."""
    partner_keys = [
        np.frombuffer(masking.Masker(IDENTITIES[partner.name], plan.key_context).signed_key, "u1")
        for partner in plan.public_identities[1:]
    ]
    return np.stack([exchange_keys(site, plan).signed_key, *partner_keys])


def request_contribution(site, plan, sequence_number=1, mu_squared=None, query=None):
    signed_keys = build_key_matrix(site, plan)
    return send_query(
        site, plan, query or SubjectCountQuery(), sequence_number, mu_squared, signed_keys
    )


def request_mask_seed(site, plan, request_digest=None):
    query = messages.MaskSeedQuery(request_digest=(request_digest or site.last_digest).hex())
    return send_query(site, plan, query)


def run_release(site, plan, sequence_number=1, mu_squared=None):
    """Request a contribution and then its mask seed. Return the first refusal, or None."""
    response = request_contribution(site, plan, sequence_number, mu_squared)
    return response.refusal or request_mask_seed(site, plan).refusal


def unmask_total(contribution_responses, seed_responses):
    total = sum(response.contribution.words for response in contribution_responses)
    seeds = [
        messages.MaskSeedReply.from_bytes(response.reply.tobytes()).value.tobytes()
        for response in seed_responses
    ]
    masking.remove_self_masks(total, seeds)
    return fixed_point.decode_words(total, fixed_point.NARROW)
