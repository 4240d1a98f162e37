"""The real `StudyRunner` and `ClientSession` on loopback, in threads instead of processes."""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path

from lgmf_client.dataset import LocalDataset
from lgmf_client.enforcement.consent import ApprovalOptions
from lgmf_client.enforcement.ledger import Ledger
from lgmf_client.enforcement.policy import Policy
from lgmf_client.transport.session import ClientSession
from lgmf_core.cohort.synthetic import create_synthetic_sites
from lgmf_core.support.storage import write_atomically
from lgmf_core.transport.invite import Invite
from lgmf_server.transport.federation_directory import FederationDirectory
from lgmf_server.transport.https_server import serve_https
from lgmf_server.transport.runner import StudyRunner
from lgmf_server.transport.studies import StudyDirectory
from server.transport.toy_federation import TIMEOUT_SECONDS, reserve_address, wait_until

AUTO_APPROVE = ApprovalOptions(auto_approve=True)


def run_in_thread(function: Callable[[], object]) -> Future:
    future = Future()

    def resolve_future():
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=resolve_future, daemon=True).start()
    return future


def wait_for_all(futures: Iterable[Future]) -> None:
    for future in futures:
        future.result(TIMEOUT_SECONDS)


class ThreadedFederation:
    def __init__(self, directory: Path, site_names: str) -> None:
        self.directory, self.address = directory, reserve_address()
        self.federation = FederationDirectory.create(
            directory / "federation", self.address, site_names, ""
        )
        self.federation.study_file.write_text("{training: {rounds: 2}, model: {name: linear}}")
        loaders = create_synthetic_sites(
            site_count=4, subject_count=120, region_count=8, anatomy_feature_count=3
        )
        self.data = {name: load() for name, load in zip("ABCD", loaders.values(), strict=True)}
        self.activities, self.client_futures = [], []

    def start_server(
        self,
        *,
        new=False,
        linger_seconds=0,
        allow_near_chance=True,
        on_activity=lambda activity: None,
    ) -> Future:
        def record_progress(progress):
            self.activities.append(progress.activity)
            on_activity(progress.activity)

        self.study = StudyDirectory.resume_or_create(self.federation, rounds=None, new=new)
        self.runner = StudyRunner(self.federation, self.study, allow_near_chance)
        return run_in_thread(
            partial(self.runner.run_study, self.address, linger_seconds, record_progress)
        )

    def set_policy(self, site: str, text: str) -> None:
        write_atomically(self.directory / site / "policy.yaml", text.encode())

    def get_spent_budget(self, site: str) -> float:
        return Ledger(self.directory / site / "ledger.sqlite").get_total_spent()

    def create_session(self, site: str, approval=AUTO_APPROVE) -> ClientSession:
        invite = Invite.read(self.federation.get_invite_path(site))
        state_directory = self.directory / site
        dataset = LocalDataset({site: lambda: replace(self.data[site], name=site)})
        read_policy = partial(Policy.from_state_directory, state_directory)
        return ClientSession(invite, dataset, read_policy, state_directory, approval)

    def start_client(self, site: str, approval=AUTO_APPROVE) -> Future:
        session = self.create_session(site, approval)
        self.client_futures.append(run_in_thread(partial(session.join_study, TIMEOUT_SECONDS)))
        return self.client_futures[-1]

    def run_study(self, sites: str, **server_options) -> None:
        wait_for_all([self.start_server(**server_options), *map(self.start_client, sites)])

    def stop_clients(self) -> None:
        """Stop the clients that are still running, by serving them a revocation."""
        if not all(future.done() for future in self.client_futures):
            for site in self.federation.registry.registrations:
                self.federation.revoke_site(site)
            tls_context = self.federation.authority.create_server_context(self.address)
            with serve_https(self.runner._middleware, self.address, tls_context):
                wait_until(lambda: all(future.done() for future in self.client_futures))
