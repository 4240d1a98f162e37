"""The only path by which a response leaves a site: policy, ledger, noise, masks, signature, log."""

import logging
import math
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.audit_log import AUDIT_LOG_NAME, append_audit_entry
from lgmf_client.enforcement.cohort_snapshot import bind_study_data
from lgmf_client.enforcement.erasure import erase_participants
from lgmf_client.enforcement.ledger import Ledger, OutOfSyncError
from lgmf_client.enforcement.participation import ParticipationRecord
from lgmf_client.enforcement.policy import Policy
from lgmf_client.handlers import handle_query
from lgmf_client.handlers.context import QueryContext
from lgmf_client.site_results import save_study_results
from lgmf_core.privacy.accounting import LedgerEntry
from lgmf_core.privacy.mechanisms import MAX_NOISE_Z, add_gaussian_noise
from lgmf_core.privacy.secure_aggregation import fixed_point, masking
from lgmf_core.privacy.secure_aggregation.identity import KEY_BYTES, Identity, PublicIdentity
from lgmf_core.protocol import envelope, messages, query_validation, study_scope
from lgmf_core.protocol.envelope import Contribution, Refusal, ReplySchema, Request, Response
from lgmf_core.protocol.messages import AggregateQuery
from lgmf_core.protocol.noise_calibration import compute_required_noise_std
from lgmf_core.protocol.plan import Plan, StageConfig
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.study import Split
from lgmf_core.support.errors import LgmfError, RefusedError
from lgmf_core.support.serialisation import Record
from lgmf_core.support.storage import make_private_directory

log = logging.getLogger(__name__)

# Allowed only while the plan is a proposal.
HANDSHAKE_QUERIES = (
    messages.SiteDescriptionQuery,
    messages.FoldCountQuery,
    messages.ScanFilterQuery,
    messages.SharedScanCountQuery,
)
ABORTED_MESSAGE = (
    "an aggregation failed here, which ends a private study at this site. Its log has the cause. "
    "Continue without it, or start a new study with `lgmf-server run --new`."
)


@dataclass
class SiteRequestHandler:
    """One site's handler of the coordinator's requests.

    Attributes:
        state_directory: The only state that must survive a restart, or None to write nothing.
        approve_plan: Called with each plan that passes the policy. It may raise RefusedError.
        on_finished: Called with the directory of a finished study's model and predictions.
        on_error: Called with the site's failures and refusals. A failure's text is never sent.
        exchange_secret: The ephemeral private key, for a node whose process does not persist
            between requests.
    """

    name: str
    dataset: LocalDataset
    identity: Identity
    policy: Policy
    state_directory: Path | None
    approve_plan: Callable[[Plan], None] = lambda plan: None
    on_finished: Callable[[Path], None] = lambda directory: None
    on_error: Callable[[Exception], None] = lambda error: log.error("%s", error)
    exchange_secret: bytes | None = field(default=None, kw_only=True, repr=False)
    _context: QueryContext | None = field(default=None, init=False)
    _config_digest: str | None = field(default=None, init=False)
    _participation: ParticipationRecord | None = field(default=None, init=False)
    _masker: masking.Masker | None = field(default=None, init=False)
    _aborted_plan_ids: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        if self.state_directory:
            make_private_directory(self.state_directory)
        self.ledger = Ledger.from_state_directory(self.state_directory, self.policy)

    def handle_request(self, request_bytes: bytes, config_bytes: bytes) -> bytes:
        """Return the signed response to a request, after appending it to the audit log.

        Args:
            request_bytes: A serialised Request.
            config_bytes: A serialised StageConfig, or empty if it was sent with an earlier request.
        """
        if not request_bytes:  # It was lost in transit, and the coordinator will retry.
            return b""
        request_digest, kind = envelope.compute_digest(request_bytes), "Refusal"
        self.ledger.reload_if_changed()
        try:
            request = Request.from_bytes(request_bytes)
            response = self._dispatch_request(request, config_bytes, request_digest)
            kind = kind if response.refusal else request.kind
        except OutOfSyncError:
            response = Response(refusal=Refusal(reason="out of sync"))
        except RefusedError as error:
            self.on_error(RefusedError(f"{self.name} refuses: {error}"))
            detail = str(error)[: envelope.MAX_DETAIL_LENGTH]
            response = Response(refusal=Refusal(reason="policy", detail=detail))
        except Exception as error:
            # An exception's text can contain a subject ID, which can encode a diagnosis.
            self.on_error(error)
            response = Response(refusal=Refusal(reason="failed"))
        signed_response = envelope.sign_response(response, request_digest, self.identity)
        if self.state_directory:
            plan_id = self._context.plan.id if self._context else ""
            append_audit_entry(
                self.state_directory / AUDIT_LOG_NAME,
                plan_id=plan_id,
                kind=kind,
                content=signed_response,
                accountant_state=self.ledger.get_state(plan_id),
            )
        return signed_response

    def update_policy(self, policy: Policy) -> None:
        """Replace the policy. If it differs, the plan is checked again at the next request."""
        if policy != self.policy:
            self.policy, self._config_digest = policy, None
            self.ledger = Ledger.from_state_directory(self.state_directory, policy)

    def generate_noise_key(self, request: Request) -> bytes:
        """Return the key of this request's noise. Only a simulation may override this."""
        return secrets.token_bytes(KEY_BYTES)

    def save_results(self, context: QueryContext, report: str) -> None:
        """Write the model, the report and the site's own predictions."""
        assert self.state_directory and self._participation
        directory = self._participation.get_results_directory(self.state_directory)
        save_study_results(context, self.name, report, directory)

    def _dispatch_request(
        self, request: Request, config_bytes: bytes, request_digest: bytes
    ) -> Response:
        if request.stage_config_digest != self._config_digest:
            self._context = None
        # A seed holds no data, and a reload could delay it until the aggregation is charged again.
        if self._context is None or request.kind != messages.MaskSeedQuery.kind:
            self._apply_withdrawals()
        if self._context is None:
            if envelope.compute_digest(config_bytes).hex() != request.stage_config_digest:
                return Response(refusal=Refusal(reason="missing config"))
            self._context = self._begin_stage(StageConfig.from_bytes(config_bytes))
            self._config_digest = request.stage_config_digest
        context, plan, query = self._context, self._context.plan, request.parse_query()
        is_key_query = isinstance(query, messages.KeyExchangeQuery | messages.MaskSeedQuery)
        if not is_key_query and plan.is_validated == isinstance(query, HANDSHAKE_QUERIES):
            stage = "after" if plan.is_validated else "before"
            raise RefusedError(
                f"{request.kind} is not allowed at this stage, {stage} the plan is validated."
            )
        study_scope.check_query_scope(query, plan)
        reply: Record = messages.EmptyReply()
        match query:
            case AggregateQuery():
                return self._handle_aggregate_query(context, query, request, request_digest)
            case messages.KeyExchangeQuery():
                self.ledger.merge_state(plan.id, plan.clip_accountant_state(query.accountant_state))
                reply = messages.KeyExchangeReply(
                    signed_key=np.frombuffer(self._get_masker(plan).signed_key, np.uint8),
                    accountant_state=self.ledger.get_state(plan.id),
                )
            case messages.MaskSeedQuery():
                seed = self.ledger.release_seed(plan, self.policy, query.request_digest)
                reply = messages.MaskSeedReply(value=np.frombuffer(seed, np.uint8))
            case messages.DeliveryQuery():
                self._handle_delivery(context, query)
            case _ if plan.study.private and not isinstance(query, messages.SiteDescriptionQuery):
                raise RefusedError(f"a private study may not ask for {request.kind}.")
            case _:
                reply = handle_query(query, context)
        return Response(reply=envelope.serialise_record(reply))

    def _apply_withdrawals(self) -> None:
        """After a new withdrawal, rebuild the stage without that person. No reply shows it."""
        if self.dataset.unload_if_withdrawn() and self._context:
            stage_config, self._context = self._context.stage_config, None
            self._context = self._begin_stage(stage_config)

    def _begin_stage(self, stage_config: StageConfig) -> QueryContext:
        """Check the plan against the policy and the consent, and return the handlers' context."""
        plan = stage_config.plan
        if self.identity.build_public_identity(self.name) not in plan.public_identities:
            raise RefusedError("the plan does not list this site's name and key among its sites.")
        _require_all_sites(plan)
        study_scope.check_stage_scope(stage_config)
        spent_mu_squared = self.ledger.get_total_spent(excluded_plan_id=plan.id)
        self.policy.check_plan(plan, self.name, spent_mu_squared=spent_mu_squared)
        if plan.study.private:
            query_validation.validate_stage_config(stage_config)
        self.approve_plan(plan)
        if self.state_directory and plan.is_validated:
            # This loads every subject now, so that no later query can fail on one record.
            self._participation = bind_study_data(self.state_directory, plan, self.dataset)
            erase_participants(self.state_directory, self.dataset.read_withdrawn_ids())
            if self._participation.is_aborted(self.state_directory):
                self._aborted_plan_ids.add(plan.id)
        allows_results = self.policy.allows_site_results(plan)
        min_group_size = self.policy.smallest_group if allows_results else math.inf
        return QueryContext(stage_config, self.dataset, min_group_size)

    def _handle_aggregate_query(
        self, context: QueryContext, query: AggregateQuery[Any], request: Request, digest: bytes
    ) -> Response:
        """Reserve the budget, then compute, noise, encode and mask the site's contribution."""
        plan = context.plan
        if plan.id in self._aborted_plan_ids:
            raise RefusedError(ABORTED_MESSAGE)
        entries, noise_std = _calibrate_release(context.stage_config, query, request.mu_squared)
        if plan.study.private:
            query_validation.validate_query(query, context.stage_config)
        site_count, partners = self._select_partners(plan, request)
        noise_std *= 1.0 if self.policy.local_noise else plan.compute_noise_fraction(site_count)
        seed = self.ledger.begin_aggregation(plan, self.policy, request.sequence, digest, entries)
        if not plan.is_masked:
            self.ledger.release_seed(plan, self.policy, digest.hex())
        try:
            schema, values = ReplySchema.flatten_reply(handle_query(query, context))
        except Exception:
            # A failure may depend on the data, so it is charged like a release, and cannot recur.
            if plan.study.private:
                self._abort_study(plan)
            self.ledger.release_seed(plan, self.policy, digest.hex())
            raise
        if plan.study.private:
            values = _clip_values(values, fixed_point.get_max_value(query.encoding) / 2)
        elif not np.isfinite(values).all():
            return Response(refusal=Refusal(reason="not finite"))
        elif _exceeds_site_bound(values, query, context):
            return Response(refusal=Refusal(reason="overflow"))
        if noise_std:
            values = add_gaussian_noise(values, noise_std, self.generate_noise_key(request))
        try:
            words = fixed_point.encode_values(values, query.encoding)
        except OverflowError:
            return Response(refusal=Refusal(reason="overflow"))
        if plan.is_masked:
            self._get_masker(plan).add_masks(words, partners, digest, seed)
        contribution = Contribution(reply_schema=schema, words=words, noise_std=noise_std)
        return Response(contribution=contribution)

    def _abort_study(self, plan: Plan) -> None:
        self._aborted_plan_ids.add(plan.id)
        if self.state_directory and self._participation:
            self._participation.mark_aborted(self.state_directory)

    def _select_partners(
        self, plan: Plan, request: Request
    ) -> tuple[int, list[tuple[PublicIdentity, bytes]]]:
        """Return the number of participating sites, and the neighbours with their verified keys."""
        keys, masker = request.signed_keys, self._get_masker(plan)
        expected_shape = (plan.site_count, masking.SIGNED_KEY_BYTES)
        if keys is None or keys.shape != expected_shape:
            actual = "is missing" if keys is None else f"has shape {keys.shape}"
            raise RefusedError(f"Request.signed_keys {actual}; expected shape {expected_shape}.")
        site_index = plan.site_names.index(self.name)
        if keys[site_index].tobytes() != masker.signed_key:
            raise OutOfSyncError
        active_rows = np.flatnonzero(keys.any(1)).tolist()
        if len(active_rows) < plan.quorum:
            raise RefusedError(
                f"Request.signed_keys lists {len(active_rows)} sites; expected at least the "
                f"quorum of {plan.quorum}."
            )
        neighbour_indices = masking.get_neighbour_indices(
            active_rows.index(site_index), len(active_rows), plan.study.privacy.colluding_sites
        )
        partner_rows = [active_rows[index] for index in neighbour_indices]
        partners = [(plan.public_identities[row], keys[row].tobytes()) for row in partner_rows]
        try:
            for partner in partners:
                masker.derive_shared_secret(*partner)
        except ValueError as error:
            raise RefusedError(f"{error}.") from None
        return len(active_rows), partners

    def _get_masker(self, plan: Plan) -> masking.Masker:
        if self._masker is None or self._masker.key_context != plan.key_context:
            self._masker = masking.Masker(self.identity, plan.key_context, self.exchange_secret)
        return self._masker

    def _handle_delivery(self, context: QueryContext, delivery: messages.DeliveryQuery) -> None:
        """No budget covers the outcome of local scoring, so it runs last and changes no reply."""
        state_directory, record, error_text = self.state_directory, self._participation, ""
        if not delivery.is_final:
            if state_directory and record and (models := context.stage_config.models):
                models[-1].save(record.get_results_directory(state_directory) / "model.safetensors")
            return
        if error := capture_scoring_error(self.save_results, context, delivery.report):
            self.on_error(error)
            error_text = str(error) if isinstance(error, LgmfError) else f"{error!r}."
        self._masker = None
        if state_directory and record:
            record.mark_finished(state_directory, error_text)
            self.on_finished(record.get_results_directory(state_directory))


def capture_scoring_error[**P](
    score: Callable[P, None], *args: P.args, **kwargs: P.kwargs
) -> Exception | None:
    """Call `score` and return its exception instead of raising it, as it may depend on the data.

    Raises:
        OSError: The results could not be written, so the delivery must fail.
    """
    try:
        score(*args, **kwargs)
    except OSError:
        raise
    except Exception as error:
        return error
    return None


def _require_all_sites(plan: Plan) -> None:
    """Refuse a plan that isolates one site, which the policy would treat as a joint study."""
    layout_sites, names = sorted(plan.layout.sites), sorted(plan.site_names)
    if plan.is_validated and len(names) > 1 and layout_sites != names:
        raise RefusedError(f"Plan.layout.sites is {layout_sites}; expected {names}.")
    test_sites = {fold.test_site for fold in plan.folds if fold.test_site is not None}
    if plan.study.evaluation.split == Split.LOSO and test_sites not in (set(), set(layout_sites)):
        raise RefusedError(
            f"Plan.folds tests only {sorted(test_sites)}; it must leave each site out in turn."
        )


def _calibrate_release(
    stage_config: StageConfig, query: AggregateQuery[Any], mu_squared: float | None
) -> tuple[list[LedgerEntry], float]:
    """Return the ledger entries of `query`, and the noise σ that its total requires."""
    study = stage_config.plan.study
    noise_std = compute_required_noise_std(study, query, mu_squared)
    if not study.private:
        return [], noise_std
    entries = stage_config.build_ledger_entries(query.partition, mu_squared or 0)
    if query.sensitivity is None or mu_squared is None or not entries:
        raise RefusedError(
            f"{query.kind} has sensitivity {query.sensitivity}, mu_squared {mu_squared} and "
            f"{len(entries)} partitions to charge. A private study requires all three."
        )
    if not 0 < MAX_NOISE_Z * noise_std < fixed_point.get_max_value(query.encoding) / 2:
        raise RefusedError(
            f"mu_squared {mu_squared:g} requires noise of σ = {noise_std:.3g}, which would "
            f"overflow the fixed-point encoding of {query.kind}."
        )
    return entries, noise_std


def _exceeds_site_bound(
    values: FloatArray, query: AggregateQuery[Any], context: QueryContext
) -> bool:
    """A bounded total cannot wrap if every site stays within the bound for its own subjects."""
    if not isinstance(query, messages.BoundedAggregateQuery):
        return False
    bound = query.max_value_per_subject * len(context.subjects)
    return bool(max(values.max(), -values.min()) > bound)


def _clip_values(values: FloatArray, bound: float) -> FloatArray:
    """Clip to ±`bound` and zero any NaN, since a refusal would be an unnoised release."""
    if not np.abs(values).max(initial=0) < bound:
        log.warning("A reply had values out of range. Run `lgmf-client check` on the site's data.")
    return np.nan_to_num(values).clip(-bound, bound)
