"""Run one study over the network: wait for enrolment, run the ServerApp and deliver the model."""

import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import cached_property

from lgmf_core.privacy.accounting import compose_mu_squared, compute_epsilon
from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol.forecast import build_forecast
from lgmf_core.protocol.messages import DeliveryQuery
from lgmf_core.protocol.plan import StageConfig
from lgmf_core.support.errors import LgmfError
from lgmf_core.transport.address import Address
from lgmf_core.transport.routes import EnrolmentResponse
from lgmf_server.aggregation.aggregator import Aggregator
from lgmf_server.aggregation.channel import Channel
from lgmf_server.aggregation.handshake import negotiate_plan
from lgmf_server.aggregation.planning import ValidatedPlan
from lgmf_server.console import format_remaining_time
from lgmf_server.outcome import Outcome
from lgmf_server.progress import Progress
from lgmf_server.report.files import MODEL_NAME, write_results
from lgmf_server.server_app import StudyCoordinator
from lgmf_server.transport.auth_middleware import FleetAuthMiddleware
from lgmf_server.transport.federation_directory import FederationDirectory
from lgmf_server.transport.finished_study import FinishedStudy
from lgmf_server.transport.https_server import serve_https
from lgmf_server.transport.status import CoordinatorStatus, publish_status
from lgmf_server.transport.studies import StudyDirectory
from lgmf_server.transport.superlink import SuperLink

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 0.1
RECONNECT_TIMEOUT_SECONDS = 10.0  # Running sites reconnect within this time of a restart.
DELIVERY_ATTEMPTS = 3


class _SiteRevokedError(Exception):
    """A site was revoked before the study began, so the others can begin without it."""


class StudyRunner:
    """Runs or resumes one study of a federation.

    Args:
        federation: The federation's directory, whose run lock the caller holds.
        study: The study's directory.
        allow_near_chance: Whether to start a study whose forecast is near chance.
    """

    def __init__(
        self, federation: FederationDirectory, study: StudyDirectory, allow_near_chance: bool
    ) -> None:
        self.outcome: Outcome | None = None
        self._allow_near_chance, self._report_html = allow_near_chance, ""
        self._stage_config: StageConfig | None = None
        self._federation, self._study, self._record = federation, study, study.record
        self._link = SuperLink()
        self._middleware = FleetAuthMiddleware(
            federation, self._link, self._build_enrolment_response
        )
        self._grid = self._middleware.grid
        self._plan = study.read_plan()
        self._study_sites: Collection[PublicIdentity] | None = (
            self._plan.public_identities if self._plan else None
        )
        self._progress, self._spent_mu_squared = Progress("starting", 0.0), 0.0
        self._on_progress: Callable[[Progress], None] = lambda progress: None

    @property
    def undelivered_nodes(self) -> dict[int, PublicIdentity]:
        """By node ID, the study's unrevoked sites that have not received the model."""
        return {
            node_id: site
            for node_id, site in self._grid.get_enrolled_nodes().items()
            if site in (self._study_sites or ()) and site.name not in self._record.delivered_sites
        }

    @property
    def can_deliver(self) -> bool:
        """After `run_study`, whether another run could deliver the model to a late site."""
        return self._stage_config is not None

    @cached_property
    def finished_study(self) -> FinishedStudy:
        """The stored results. Only a finished study has them."""
        if self._plan is None:
            raise LgmfError(
                f"This study has finished, and {self._study.journal_path} is lost. Restore it from "
                "a backup, or pass --new to start another study."
            )
        results_directory = self._federation.results_directory
        return FinishedStudy(self._study, self._plan, results_directory, self._grid)

    def run_study(
        self, bind_address: Address, linger_seconds: float, on_progress: Callable[[Progress], None]
    ) -> None:
        """Listen until every site has the model or stays offline for `linger_seconds`."""
        self._on_progress = on_progress
        if self._record.is_finished:
            self._stage_config = self.finished_study.load_stage_config()
            self._report_html = self.finished_study.read_report()
            if self._stage_config is None:
                return
        public_address = Address.parse(self._federation.registry.address)
        tls_context = self._federation.authority.create_server_context(public_address)
        with (
            serve_https(self._middleware, bind_address, tls_context),
            publish_status(self._federation.status_file, self._get_status),
        ):
            log.info("Listening on %s for sites that connect to %s.", bind_address, public_address)
            if self._record.is_finished:
                self._wait_for_reconnection(RECONNECT_TIMEOUT_SECONDS)
                self._deliver_results()
            elif self._plan:
                log.info("Resuming the study %r.", self._study.settings.name)
                self._wait_for_reconnection(RECONNECT_TIMEOUT_SECONDS)
                self._run_server_app()
            else:
                self._begin_study()
                self._run_server_app()
            for _ in range(DELIVERY_ATTEMPTS):
                if not self._wait_for_reconnection(linger_seconds):
                    break
                self._deliver_results()
            self._report_progress(Progress("finished", 1.0))

    def _begin_study(self) -> None:
        while True:
            self._study_sites = None
            self._study_sites = self._wait_for_enrolment()
            with suppress(_SiteRevokedError):
                self._plan = self._negotiate_plan().plan
                return

    def _negotiate_plan(self) -> ValidatedPlan:
        study, nodes = self._study.settings, self.undelivered_nodes

        def report_wait(pending_sites: list[str]) -> None:
            self._handle_progress(Progress(f"waiting for {', '.join(pending_sites)}", 0.0))

        self._report_progress(Progress("reading the sites' files", 0.0))
        channel = Channel(self._grid, nodes, study.deadline_seconds)
        aggregator = Aggregator(channel, self._study.journal, report_wait)
        return negotiate_plan(
            aggregator, study, nodes.values(), final_fit=True, check_plan=self._check_forecast
        )

    def _check_forecast(self, validated_plan: ValidatedPlan) -> None:
        forecast = build_forecast(validated_plan.plan)
        if forecast and forecast.is_near_chance and not self._allow_near_chance:
            raise LgmfError(
                f"{forecast.text}\nNothing has been spent, and the sites are waiting. You can:\n"
                "  - add subjects, or sites with `lgmf-server invite`;\n"
                f"  - raise privacy.epsilon in {self._federation.study_file}, as far as the sites' "
                "policies allow;\n"
                "  - set privacy.epsilon to `off`, if every site's policy has allow_non_private;\n"
                "  - continue regardless, by repeating this command with --yes."
            )
        if forecast and forecast.text not in validated_plan.notes:  # Notes are logged later.
            log.warning("%s", forecast.text)

    def _wait_for_enrolment(self) -> list[PublicIdentity]:
        while expected_sites := self._federation.registry.expected_sites:
            pending = [name for name, identity in expected_sites.items() if identity is None]
            if not pending:
                return [identity for identity in expected_sites.values() if identity]
            self._report_progress(Progress(f"waiting for {', '.join(pending)} to enrol", 0.0))
            time.sleep(POLL_INTERVAL_SECONDS)
        raise LgmfError("Every invite has expired or been revoked. Run `lgmf-server invite`.")

    def _wait_for_reconnection(self, timeout_seconds: float) -> bool:
        """Wait for all undelivered nodes to connect, and return whether at least one has."""
        deadline = time.monotonic() + timeout_seconds
        while True:
            nodes, connected = self.undelivered_nodes, self._grid.get_connected_nodes()
            offline = sorted(nodes[node_id].name for node_id in nodes if node_id not in connected)
            if not offline or time.monotonic() >= deadline:
                return len(offline) < len(nodes)
            activity = f"waiting for {', '.join(offline)}"
            self._report_progress(Progress(activity, self._progress.completed_fraction))
            time.sleep(POLL_INTERVAL_SECONDS)

    def _run_server_app(self) -> None:
        nodes = self.undelivered_nodes
        model_path = self._federation.results_directory / MODEL_NAME
        coordinator = StudyCoordinator(
            self._study.settings,
            nodes,
            self._study.journal_path,
            self._handle_progress,
            self._save_outcome,
            on_model=lambda model: model.save(model_path),
        )
        coordinator.create_server_app()(self._grid, self._link.create_context())
        self._stage_config = coordinator.stage_config
        site_names = {site.name for site in nodes.values()}
        self._mark_delivered(site_names - set(coordinator.undelivered_sites))

    def _deliver_results(self) -> None:
        """Send the models and the report to the connected sites that lack them."""
        assert self._stage_config
        channel = Channel(self._grid, self.undelivered_nodes, self._study.settings.deadline_seconds)
        aggregator = Aggregator(channel, self._study.journal, on_wait=lambda sites: None)
        query = DeliveryQuery(report=self._report_html)
        self._mark_delivered(set(aggregator.query_connected_sites(self._stage_config, query)))

    def _mark_delivered(self, site_names: set[str]) -> None:
        # A new set, because the status and HTTP threads read the current one.
        self._record.delivered_sites = self._record.delivered_sites | site_names
        self._study.save_record()

    def _handle_progress(self, progress: Progress) -> None:
        """Report progress, and interrupt the ServerApp if it would wait for a revoked site."""
        if progress.activity != "finished":  # `run_study` reports that after the last delivery.
            self._report_progress(progress)
        site_count = len(self.undelivered_nodes)
        if self._plan is None:
            if site_count < len(self._study_sites or ()):
                raise _SiteRevokedError
        elif not self._record.is_finished and site_count < self._plan.quorum:
            raise LgmfError(
                f"Revocation leaves {site_count} sites, and this study needs {self._plan.quorum}. "
                "Invite others, then start a new study with `lgmf-server run --new`."
            )

    def _save_outcome(self, outcome: Outcome) -> str:
        self._report_html = write_results(outcome, self._federation.results_directory)
        # After a failed write the study stays unfinished, so the sites wait for the next run.
        outcome.failures.raise_blocking_error()
        self.outcome, self._record.is_finished = outcome, True
        self._study.save_record()
        return self._report_html

    def _report_progress(self, progress: Progress) -> None:
        previous, self._progress = self._progress, progress
        if (
            progress.activity != previous.activity
            or f"{progress.completed_fraction:.0%}" != f"{previous.completed_fraction:.0%}"
        ):
            self._spent_mu_squared = compose_mu_squared(self._study.journal.get_entries())
            self._on_progress(progress)

    def _build_enrolment_response(self, caller: PublicIdentity) -> EnrolmentResponse:
        study_sites = self._study_sites
        identities = (
            {site.name: site for site in study_sites}
            if study_sites
            else self._federation.registry.expected_sites
        )
        response = EnrolmentResponse(
            study_id=self._record.id,
            study=self._record.settings,
            partners={name: site for name, site in identities.items() if name != caller.name},
            prior_accounts=tuple(
                account for name, account in self._record.prior_accounts if name == caller.name
            ),
        )
        if study_sites and caller not in study_sites:
            return response.model_copy(update={"participation_status": "deferred"})
        if caller.name in self._record.delivered_sites:
            return response.model_copy(update={"participation_status": "delivered"})
        return response

    def _get_status(self) -> CoordinatorStatus:
        return CoordinatorStatus(
            study=f"{self._study.path.name} ({self._study.settings.name})",
            activity=self._progress.activity,
            completed_fraction=self._progress.completed_fraction,
            connected_sites=sorted(self._grid.get_connected_nodes().values()),
            delivered_sites=sorted(self._record.delivered_sites),
            time_left=format_remaining_time(self._progress.remaining_seconds),
            spending=self._format_spending(),
            pending_sites=tuple(self._grid.pending_sites),
        )

    def _format_spending(self) -> str:
        if not self._plan:
            return "nothing spent"
        if not self._plan.budget:
            return "NOT differentially private"
        delta = self._plan.study.privacy.delta
        spent_epsilon = compute_epsilon(self._spent_mu_squared, delta=delta)
        total_epsilon = compute_epsilon(self._plan.budget * len(self._plan.folds), delta=delta)
        return f"ε = {spent_epsilon:.3g} of {total_epsilon:.3g} spent"
