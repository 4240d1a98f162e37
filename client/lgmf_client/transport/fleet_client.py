"""A site's client of the coordinator's Fleet API and enrolment routes.

No method downloads code: a site runs only what it has installed.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.app import Message
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as ProtobufMessage

from lgmf_client.transport.connection_errors import diagnose_error
from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.support.errors import LgmfError
from lgmf_core.transport import fleet_api, routes
from lgmf_core.transport.fleet_api import fleet_pb2, heartbeat_pb2
from lgmf_core.transport.routes import EnrolmentRequest, EnrolmentResponse

TIMEOUT = httpx.Timeout(routes.LONG_POLL_SECONDS + 15, connect=15)


class FleetClient:
    """One site's HTTPS connection. A failed request raises `ConnectionFailedError`."""

    def __init__(
        self, route: ConnectionRoute, ca_certificate: str, node_key: ec.EllipticCurvePrivateKey
    ) -> None:
        self.route = route
        self.node_id = 0
        self._node_key = node_key

        tls_context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # Trusts only the invite's CA.
        tls_context.minimum_version = ssl.TLSVersion.TLSv1_3
        tls_context.load_verify_locations(cadata=ca_certificate)
        # Flower's own HTTP client follows redirects to other hosts and reads a body of any size.
        self._http = httpx.Client(
            base_url=f"https://{route.coordinator}",
            verify=tls_context,
            proxy=route.proxy,
            trust_env=False,
            follow_redirects=False,
            timeout=TIMEOUT,
            headers={routes.VERSION_HEADER: routes.VERSION},
            event_hooks={"response": [_check_response_size]},
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._http.close()

    def fetch_study_offer(self, request: EnrolmentRequest) -> EnrolmentResponse:
        return self._post_enrolment(routes.STUDY_OFFER_ROUTE, request)

    def enrol_site(self, request: EnrolmentRequest) -> EnrolmentResponse:
        return self._post_enrolment(routes.ENROLMENT_ROUTE, request)

    def activate_node(self) -> None:
        request = fleet_pb2.ActivateNodeRequest(
            public_key=fleet_api.encode_public_key(self._node_key.public_key()),
            heartbeat_interval=routes.HEARTBEAT_SECONDS,
        )
        response = self._post_protobuf(
            fleet_api.ACTIVATE_ROUTE, request, fleet_pb2.ActivateNodeResponse
        )
        self.node_id = response.node_id

    def deactivate_node(self) -> None:
        request = fleet_pb2.DeactivateNodeRequest(node_id=self.node_id)
        self._post_protobuf(fleet_api.DEACTIVATE_ROUTE, request, fleet_pb2.DeactivateNodeResponse)

    def send_heartbeat(self) -> None:
        request = heartbeat_pb2.SendNodeHeartbeatRequest(
            heartbeat_interval=routes.HEARTBEAT_SECONDS
        )
        request.node.node_id = self.node_id
        self._post_protobuf(
            fleet_api.HEARTBEAT_ROUTE, request, heartbeat_pb2.SendNodeHeartbeatResponse
        )

    def pull_message(self) -> Message | None:
        """Return the next instruction, or None if the long poll expires."""
        request = fleet_pb2.PullMessagesRequest()
        request.node.node_id = self.node_id
        response = self._post_protobuf(
            fleet_api.PULL_ROUTE, request, fleet_pb2.PullMessagesResponse
        )
        with self._diagnose_errors():
            return next(map(fleet_api.message_from_proto, response.messages_list), None)

    def push_message(self, reply: Message) -> None:
        request = fleet_pb2.PushMessagesRequest(messages_list=[fleet_api.message_to_proto(reply)])
        request.node.node_id = self.node_id
        self._post_protobuf(fleet_api.PUSH_ROUTE, request, fleet_pb2.PushMessagesResponse)

    def _post_enrolment(self, route: str, request: EnrolmentRequest) -> EnrolmentResponse:
        with self._diagnose_errors():
            body = self._post_bytes(route, request.model_dump_json().encode(), "application/json")
            return EnrolmentResponse.model_validate_json(body)

    def _post_protobuf[Response: ProtobufMessage](
        self, route: str, request: ProtobufMessage, response_type: type[Response]
    ) -> Response:
        with self._diagnose_errors():
            body = self._post_bytes(route, request.SerializeToString(), fleet_api.MEDIA_TYPE)
            return response_type.FromString(body)

    def _post_bytes(self, route: str, body: bytes, media_type: str) -> bytes:
        headers = fleet_api.build_auth_headers(self._node_key) | {"content-type": media_type}
        return self._http.post(route, content=body, headers=headers).raise_for_status().content

    @contextmanager
    def _diagnose_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, ssl.SSLError, ValueError, DecodeError) as error:
            raise diagnose_error(error, self.route) from None


def _check_response_size(response: httpx.Response) -> None:
    if "content-length" not in response.headers or "content-encoding" in response.headers:
        raise httpx.RemoteProtocolError("the response body has no known size")
    if int(response.headers["content-length"]) > routes.MAX_MESSAGE_BYTES:
        raise LgmfError(
            f"The coordinator sent a message larger than {routes.MAX_MESSAGE_BYTES // 2**20} MiB. "
            "Install the same version of LGMF on both."
        )
