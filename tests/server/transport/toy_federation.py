"""A real coordinator and real nodes on loopback, in threads, with no study behind them."""

import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from lgmf_client.enforcement.site_keys import SiteKeys
from lgmf_client.transport.connection_errors import ConnectionFailedError
from lgmf_client.transport.fleet_client import FleetClient
from lgmf_client.transport.node import serve_messages
from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.transport.address import Address
from lgmf_core.transport.fleet_api import PULL_ROUTE
from lgmf_core.transport.invite import Invite
from lgmf_core.transport.routes import EnrolmentResponse
from lgmf_server.transport.auth_middleware import FleetAuthMiddleware
from lgmf_server.transport.federation_directory import FederationDirectory
from lgmf_server.transport.https_server import serve_https
from lgmf_server.transport.superlink import SuperLink

TIMEOUT_SECONDS = 300


def reserve_address() -> Address:
    """Return a free loopback port. It is left in TIME_WAIT, so other tests are not assigned it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with socket.create_connection(listener.getsockname()):
            listener.accept()[0].close()
        return Address(*listener.getsockname())


def wait_until(condition: Callable[[], object], timeout_seconds: float = TIMEOUT_SECONDS) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting for the condition"
        time.sleep(0.02)


def build_content(payload: bytes) -> RecordDict:
    return RecordDict({"toy": ConfigRecord({"payload": payload})})


def get_payload(message: Message) -> bytes:
    return message.content["toy"]["payload"]


class ToyFederation:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.address = reserve_address()
        self.federation = FederationDirectory.create(
            directory / "federation", self.address, "ABC", ""
        )
        self.invites = {site: Invite.read(self.federation.get_invite_path(site)) for site in "ABC"}
        self._server_stack = ExitStack()
        self._client_stack = ExitStack()

    def start_server(self) -> None:
        self.link = SuperLink()
        self.middleware = FleetAuthMiddleware(
            self.federation, self.link, self._build_enrolment_response
        )
        self.grid = self.middleware.grid
        tls_context = self.federation.authority.create_server_context(self.address)
        self._server_stack.enter_context(serve_https(self.middleware, self.address, tls_context))

    def restart_server(self) -> None:
        self._server_stack.close()
        self.start_server()

    def close(self) -> None:
        self._server_stack.close()
        self._client_stack.close()

    def _build_enrolment_response(self, identity: PublicIdentity) -> EnrolmentResponse:
        partners = self.federation.registry.expected_sites
        del partners[identity.name]
        return EnrolmentResponse(study_id="toy", study={}, partners=partners)

    def load_keys(self, site: str, state_name: str = "state") -> SiteKeys:
        return SiteKeys.from_invite(self.invites[site], self.directory / state_name)

    def create_client(
        self, site: str, state_name: str = "state", route: ConnectionRoute | None = None
    ) -> FleetClient:
        keys, ca_certificate = self.load_keys(site, state_name), self.invites[site].ca_certificate
        client = FleetClient(route or ConnectionRoute(self.address), ca_certificate, keys.node_key)
        return self._client_stack.enter_context(client)

    def enrol_site(
        self, site: str, state_name: str = "state", route: ConnectionRoute | None = None
    ) -> FleetClient:
        client = self.create_client(site, state_name, route)
        client.enrol_site(
            self.load_keys(site, state_name).build_enrolment_request(self.invites[site])
        )
        return client

    def activate_site(self, site: str, route: ConnectionRoute | None = None) -> FleetClient:
        client = self.enrol_site(site, route=route)
        client.activate_node()
        return client

    def run_node(
        self,
        site: str,
        handle_payload: Callable[[bytes], bytes],
        route: ConnectionRoute | None = None,
    ) -> None:
        self._client_stack.enter_context(
            _serve_node(self.enrol_site(site, route=route), handle_payload)
        )

    def build_instruction(self, site: str, payload: bytes = b"") -> Message:
        node_key = self.federation.registry.registrations[site].node_key
        return Message(build_content(payload), self.link.get_node_id(node_key), "query")

    def query_sites(
        self, sites: str, payload: bytes, timeout: float = TIMEOUT_SECONDS
    ) -> list[bytes]:
        messages = [self.build_instruction(site, payload) for site in sites]
        return sorted(map(get_payload, self.grid.send_and_receive(messages, timeout=timeout)))


@contextmanager
def _serve_node(client: FleetClient, handle_payload: Callable[[bytes], bytes]) -> Iterator[None]:
    """Yield once the node is polling, because it counts as offline during activation."""
    app = ClientApp()
    polling_event, stop_event = threading.Event(), threading.Event()

    @app.query()
    def handle_query(message: Message, context: object) -> Message:
        return Message(build_content(handle_payload(get_payload(message))), reply_to=message)

    def inspect_request(request: httpx.Request) -> None:
        """Stop a node that is retrying a closed port when its test ends."""
        if stop_event.is_set():
            raise ConnectionFailedError("test", "it has ended.", is_permanent=True)
        if request.url.path == PULL_ROUTE:
            polling_event.set()

    def run_message_loop() -> None:
        with suppress(ConnectionFailedError):
            serve_messages(client, app, stop_event.is_set, timeout_seconds=TIMEOUT_SECONDS)

    client._http.event_hooks["request"] = [inspect_request]
    thread = threading.Thread(target=run_message_loop, daemon=True)
    thread.start()
    try:
        assert polling_event.wait(TIMEOUT_SECONDS)
        yield
    finally:
        stop_event.set()
        thread.join(TIMEOUT_SECONDS)
