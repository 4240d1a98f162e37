"""One site's session with a federation: enrolment, consent and participation in a study."""

import logging
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from lgmf_client.client_app import create_client_app
from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.consent import ApprovalOptions, ConsentManager
from lgmf_client.enforcement.participation import ParticipationRecord
from lgmf_client.enforcement.policy import Policy
from lgmf_client.enforcement.request_handler import SiteRequestHandler
from lgmf_client.enforcement.site_keys import SiteKeys
from lgmf_client.enforcement.terms import StudyTerms
from lgmf_client.enforcement.terms_page import render_terms_page
from lgmf_client.transport.connection_errors import ConnectionFailedError
from lgmf_client.transport.fleet_client import FleetClient
from lgmf_client.transport.node import retry_with_backoff, serve_messages
from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.protocol.plan import Plan
from lgmf_core.study import Study
from lgmf_core.support.errors import LgmfError, RefusedError
from lgmf_core.transport.address import Address
from lgmf_core.transport.invite import Invite, compute_ca_fingerprint
from lgmf_core.transport.routes import EnrolmentResponse

log = logging.getLogger(__name__)

IDLE_TIMEOUT_SECONDS = 60.0
# A policy file is briefly empty while an editor saves it, and an empty file means the defaults.
POLICY_DEBOUNCE_SECONDS = 0.3


class ClientSession:
    """Connects a site's ClientApp to the coordinator that its invite names.

    Args:
        invite: The site's invite.
        dataset: The site's data.
        read_policy: Called again after each refusal, so a policy change needs no restart.
        state_directory: Holds the site's keys, ledger, consent records and results.
        approval: How the site's administrator approves a study.
    """

    def __init__(
        self,
        invite: Invite,
        dataset: LocalDataset,
        read_policy: Callable[[], Policy],
        state_directory: Path,
        approval: ApprovalOptions,
    ) -> None:
        self._invite, self._state_directory = invite, state_directory
        self._read_policy, self._approval = read_policy, approval
        self._keys = SiteKeys.from_invite(invite, state_directory)
        self._enrolment_request = self._keys.build_enrolment_request(invite)
        self._federation_id = compute_ca_fingerprint(invite.ca_certificate)
        self._consent = ConsentManager(
            invite.site, state_directory / "federations" / self._federation_id, approval
        )
        self._is_finished = False
        self._fatal_error: Exception | None = None
        self._logged_warnings: set[str] = set()
        self._handler = SiteRequestHandler(
            invite.site,
            dataset,
            self._keys.identity,
            read_policy(),
            state_directory,
            approve_plan=self._approve_plan,
            on_finished=self._mark_finished,
            on_error=self._handle_error,
        )

    @property
    def results_directory(self) -> Path | None:
        """The directory that holds the last study's model, or None if it has not finished."""
        relative_path = self._consent.record.results_directory
        return relative_path and self._state_directory / relative_path

    def render_terms(self, study: Study | None) -> tuple[str, str]:
        """Render a study's terms without enrolling the site.

        Args:
            study: The settings, with the invite's partners and no network request. If None,
                the settings and partners are fetched from the coordinator.

        Returns:
            The HTML page, and the code that approves its terms.
        """
        if study:
            sites = dict.fromkeys([self._invite.site, *self._invite.partners])
            terms = StudyTerms.from_study(study, sites)
        else:
            with self._create_client() as client:
                terms = self._build_terms(client.fetch_study_offer(self._enrolment_request))
        approval_code, handler = self._consent.build_approval_code(terms), self._handler
        page = render_terms_page(
            terms, handler.name, handler.policy, handler.ledger.get_total_spent(), approval_code
        )
        return page, approval_code

    def join_study(self, timeout_seconds: float | None) -> None:
        """Enrol, then handle the coordinator's messages until the model is saved.

        Args:
            timeout_seconds: How long to retry a failed request. None means no limit during a
                study, and `IDLE_TIMEOUT_SECONDS` outside one.
        """
        with self._create_client() as client:
            try:
                self._enrol_site(client, timeout_seconds)
                if not self._is_finished:
                    serve_messages(
                        client,
                        create_client_app(self._handler),
                        is_finished=lambda: self._is_finished or self._fatal_error is not None,
                        timeout_seconds=self._resolve_timeout(timeout_seconds),
                        on_server_restart=partial(self._enrol_site, client, timeout_seconds),
                    )
            except ConnectionFailedError as error:
                if error.is_permanent or not self.results_directory:
                    raise
                log.info("The last study has finished, and the coordinator is unreachable.")
        records = ParticipationRecord.read_all(self._state_directory)
        record = records.get(self._consent.record.plan_id or "")
        if record and record.scoring_error and (self._is_finished or not self._fatal_error):
            raise LgmfError(record.describe_scoring_error(self._state_directory))
        if self._fatal_error:
            raise self._fatal_error

    def _create_client(self) -> FleetClient:
        route = ConnectionRoute.from_environment(Address.parse(self._invite.address))
        proxy_note = f" through {route.proxy_address}" if route.proxy else ""
        log.info(
            "Connecting to federation %s at %s%s.",
            self._federation_id,
            route.coordinator,
            proxy_note,
        )
        log.info("This site's fingerprint: %s", self._enrolment_request.public_identity.fingerprint)
        return FleetClient(route, self._invite.ca_certificate, self._keys.node_key)

    def _resolve_timeout(self, timeout_seconds: float | None) -> float:
        if timeout_seconds is not None:
            return timeout_seconds
        has_active_study = self._consent.study_id and not self.results_directory
        return math.inf if has_active_study else IDLE_TIMEOUT_SECONDS

    def _build_terms(self, offer: EnrolmentResponse) -> StudyTerms:
        study = Study.from_dict(offer.study, "the coordinator's study")
        local_site = {self._invite.site: self._enrolment_request.public_identity}
        return StudyTerms.from_study(study, offer.partners | local_site)

    def _enrol_site(self, client: FleetClient, timeout_seconds: float | None) -> None:
        request = self._enrolment_request
        offer = retry_with_backoff(
            partial(client.fetch_study_offer, request), self._resolve_timeout(timeout_seconds)
        )
        if offer.participation_status == "delivered":
            if not self.results_directory:
                raise LgmfError(
                    f"This study has finished, and {self._state_directory} has no record of its "
                    "results. Ask the coordinator for a copy of the model."
                )
            self._is_finished = True
            return
        self._reload_policy()
        self._consent.study_id = offer.study_id
        self._approve_terms(self._build_terms(offer))
        self._handler.ledger.merge_prior_accounts(offer.prior_accounts, request.public_identity)
        retry_with_backoff(
            partial(client.enrol_site, request), self._resolve_timeout(timeout_seconds)
        )
        if offer.participation_status == "deferred":
            log.info("Enrolled. This study began without this site, so it waits for the next.")
        else:
            log.info("Enrolled. Training runs whenever enough sites are connected.")

    def _approve_terms(self, terms: StudyTerms) -> None:
        record, approval, handler = self._consent.record, self._approval, self._handler
        is_enrolled = bool(record.study_id)
        if record.plan_id and record.study_id == self._consent.study_id:
            log.info("Resuming the study %r.", terms.study.name)
            return  # `_approve_plan` checks the plan when it arrives.
        is_interactive = approval.confirm_prompt and not approval.auto_approve
        if is_enrolled and is_interactive and not terms.roster_code:
            log.info("The study will be shown once every site has enrolled.")
            return
        try:
            self._consent.approve_terms(terms, handler.policy, handler.ledger.get_total_spent())
        except RefusedError as error:
            # With --yes, only a partner's key can be refused, and the policy may still list it.
            if not (is_enrolled and approval.auto_approve):
                raise RefusedError(f"{self._invite.site} refuses: {error}") from None

    def _approve_plan(self, plan: Plan) -> None:
        spent_mu_squared = self._handler.ledger.get_total_spent(excluded_plan_id=plan.id)
        try:
            self._consent.approve_plan(plan, self._handler.policy, spent_mu_squared)
        except RefusedError:
            raise
        except LgmfError as error:
            self._fatal_error = error
            raise RefusedError("its administrator has declined.") from None

    def _mark_finished(self, results_directory: Path) -> None:
        self._consent.mark_finished(results_directory.relative_to(self._state_directory))
        self._is_finished = True

    def _handle_error(self, error: Exception) -> None:
        """Keep serving after a refusal. After a data or disk error, stop once the reply is sent."""
        if isinstance(error, RefusedError):
            if not self._fatal_error:
                self._log_warning_once(
                    f"{error}\nWaiting for a change to the study or to the policy."
                )
                self._reload_policy()
        elif isinstance(error, LgmfError | OSError):
            self._fatal_error = error
        else:
            self._log_warning_once(f"This site failed to handle a message: {error!r}", error)

    def _reload_policy(self) -> None:
        try:
            if self._read_policy() != self._handler.policy:
                time.sleep(POLICY_DEBOUNCE_SECONDS)
                self._handler.update_policy(self._read_policy())
        except LgmfError as error:
            self._log_warning_once(f"{error} The last valid policy still applies.")

    def _log_warning_once(self, text: str, error: Exception | None = None) -> None:
        if text not in self._logged_warnings:
            self._logged_warnings.add(text)
            log.warning("%s", text, exc_info=error)
