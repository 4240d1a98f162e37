"""The ASGI application that authenticates and routes every request to the coordinator's port.

It serves five routes of Flower's Fleet API and two of its own. Before it reads a body it checks
the route, the size, the signature, the version and the site registry.
"""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.transport import fleet_api, routes
from lgmf_core.transport.fleet_api import fleet_pb2, heartbeat_pb2
from lgmf_core.transport.routes import (
    EnrolmentRequest,
    EnrolmentResponse,
    RejectedError,
    Rejection,
    RejectionReason,
)
from lgmf_server.transport.federation_directory import FederationDirectory
from lgmf_server.transport.grid import FleetGrid
from lgmf_server.transport.superlink import SuperLink

log = logging.getLogger(__name__)

SIZE_LIMITS = {
    routes.STUDY_OFFER_ROUTE: routes.MAX_CONTROL_REQUEST_BYTES,
    routes.ENROLMENT_ROUTE: routes.MAX_CONTROL_REQUEST_BYTES,
    fleet_api.ACTIVATE_ROUTE: routes.MAX_CONTROL_REQUEST_BYTES,
    fleet_api.DEACTIVATE_ROUTE: routes.MAX_CONTROL_REQUEST_BYTES,
    fleet_api.HEARTBEAT_ROUTE: routes.MAX_CONTROL_REQUEST_BYTES,
    fleet_api.PULL_ROUTE: routes.MAX_CONTROL_REQUEST_BYTES,
    fleet_api.PUSH_ROUTE: routes.MAX_MESSAGE_BYTES,
}
HTTP_STATUS_CODES = {
    RejectionReason.NO_ROUTE: 404,
    RejectionReason.OVERSIZED: 413,
    RejectionReason.MALFORMED: 400,
    RejectionReason.VERSION: 400,
    RejectionReason.UNSIGNED: 401,
    RejectionReason.CLOCK: 401,
    RejectionReason.UNKNOWN_KEY: 401,
    RejectionReason.INACTIVE: 409,
    RejectionReason.UNEXPECTED_REPLY: 409,
}
FORBIDDEN = 403

OFFLINE_TIMEOUT_SECONDS = 20.0  # A site that sends no request for this long is offline.
RECONNECT_GRACE_SECONDS = 5.0  # So is one that disconnects and has not reconnected by then.
BODY_TIMEOUT_SECONDS = 60.0


class FleetAuthMiddleware:
    """Serves the enrolment and Fleet routes to authenticated sites.

    Args:
        federation: Provides the site registry, which is checked on every request.
        link: Holds the nodes and the messages in transit.
        build_enrolment_response: Describes the study to the site with the given identity.
    """

    def __init__(
        self,
        federation: FederationDirectory,
        link: SuperLink,
        build_enrolment_response: Callable[[PublicIdentity], EnrolmentResponse],
    ) -> None:
        self._federation = federation
        self._link = link
        self._build_enrolment_response = build_enrolment_response
        self._loop: asyncio.AbstractEventLoop | None = None
        self._message_events: dict[int, asyncio.Event] = defaultdict(asyncio.Event)
        self._active_node_ids: set[int] = set()
        self.grid = FleetGrid(link, federation)
        self.grid.on_push = self._notify_node

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._loop = asyncio.get_running_loop()
        request = Request(scope, receive)
        try:
            await self._route_request(request, send)
        except RejectedError as error:
            if error.reason != RejectionReason.INACTIVE:  # Routine after a restart.
                caller = scope.get("site") or scope["client"][0]
                log.warning("Rejected %.60r from %s: %s.", scope["path"], caller, error.reason)
            await _build_rejection(error.reason)(scope, receive, send)
        except ClientDisconnect, TimeoutError:
            await Response(status_code=408, headers={"connection": "close"})(scope, receive, send)
        except Exception:
            log.exception("Failed to serve %.60r.", scope["path"])
            raise

    async def _route_request(self, request: Request, send: Send) -> None:
        route = request.scope["path"]
        if request.method != "POST" or route not in SIZE_LIMITS:
            raise RejectedError(RejectionReason.NO_ROUTE)
        if int(request.headers.get("content-length", 0)) > SIZE_LIMITS[route]:
            raise RejectedError(RejectionReason.OVERSIZED)
        node_key = fleet_api.verify_auth_headers(request.headers)
        if request.headers.get(routes.VERSION_HEADER) != routes.VERSION:
            raise RejectedError(RejectionReason.VERSION)
        if route in (routes.STUDY_OFFER_ROUTE, routes.ENROLMENT_ROUTE):
            response = await self._handle_enrolment_request(request, node_key)
        else:
            body = await self._handle_fleet_request(request, node_key)
            response = Response(body, media_type=fleet_api.MEDIA_TYPE)
        await response(request.scope, request.receive, send)

    async def _handle_enrolment_request(self, request: Request, node_key: str) -> Response:
        try:
            enrolment_request = EnrolmentRequest.model_validate_json(await _read_body(request))
        except ValidationError:
            raise RejectedError(RejectionReason.MALFORMED) from None
        identity = enrolment_request.public_identity
        registration = self._federation.registry.authorise_enrolment(enrolment_request, node_key)
        if request.scope["path"] == routes.ENROLMENT_ROUTE and registration.public_identity is None:
            with self._federation.edit_registry() as registry:
                registration = registry.authorise_enrolment(enrolment_request, node_key)
                registration.node_key, registration.public_identity = node_key, identity
            log.info("%s enrolled with fingerprint %s.", identity.name, identity.fingerprint)
        return JSONResponse(self._build_enrolment_response(identity).model_dump(mode="json"))

    async def _handle_fleet_request(self, request: Request, node_key: str) -> bytes:
        route = request.scope["path"]
        request.scope["site"] = self._federation.registry.get_site_name(node_key)
        node_id = self._link.get_node_id(node_key)
        if route != fleet_api.ACTIVATE_ROUTE and node_id not in self._active_node_ids:
            raise RejectedError(RejectionReason.INACTIVE)
        if route == fleet_api.PUSH_ROUTE and not self._link.get_unanswered_messages(node_id):
            raise RejectedError(RejectionReason.UNEXPECTED_REPLY)
        body = await _read_body(request)

        match route:
            case fleet_api.ACTIVATE_ROUTE:
                self._activate_node(node_id)
                return fleet_pb2.ActivateNodeResponse(node_id=node_id).SerializeToString()
            case fleet_api.HEARTBEAT_ROUTE:
                self._link.set_online(node_id, OFFLINE_TIMEOUT_SECONDS)
                return heartbeat_pb2.SendNodeHeartbeatResponse(success=True).SerializeToString()
            case fleet_api.PULL_ROUTE:
                await self._wait_for_instruction(request, node_id)
                self._federation.registry.get_site_name(
                    node_key
                )  # It may have been revoked meanwhile.
                return self._link.pull_instruction(node_id).SerializeToString()
            case fleet_api.PUSH_ROUTE:
                self._link.store_reply(node_id, body)
                self.grid.reply_event.set()
            case fleet_api.DEACTIVATE_ROUTE:
                self._link.set_online(node_id, 0)
        return b""  # An empty protobuf message.

    def _activate_node(self, node_id: int) -> None:
        # A restarted site may have acted on a delivered instruction, so that is never sent again.
        unanswered = self._link.get_unanswered_messages(node_id)
        self._link.delete_messages([key for key, state in unanswered.items() if state.is_delivered])
        self._active_node_ids.add(node_id)
        self._link.set_online(node_id, OFFLINE_TIMEOUT_SECONDS)

    async def _wait_for_instruction(self, request: Request, node_id: int) -> None:
        """Hold a pull request open until an instruction is queued, or the long poll expires."""
        self._link.set_online(node_id, routes.LONG_POLL_SECONDS + RECONNECT_GRACE_SECONDS)
        self._message_events[node_id].clear()
        if not self._link.get_unanswered_messages(node_id):
            message_task = asyncio.ensure_future(self._message_events[node_id].wait())
            disconnect_task = asyncio.ensure_future(request.receive())
            done, pending = await asyncio.wait(
                [message_task, disconnect_task],
                timeout=routes.LONG_POLL_SECONDS,
                return_when=asyncio.FIRST_COMPLETED,
            )
            for task in pending:
                task.cancel()
            if disconnect_task in done:
                self._link.set_online(node_id, RECONNECT_GRACE_SECONDS)
                raise ClientDisconnect
        self._link.set_online(node_id, OFFLINE_TIMEOUT_SECONDS)

    def _notify_node(self, node_id: int) -> None:
        """Wake the node's long poll. Called from the ServerApp's thread."""
        if self._loop:
            self._loop.call_soon_threadsafe(lambda: self._message_events[node_id].set())


async def _read_body(request: Request) -> bytes:
    """Read up to the route's limit, whatever length the headers declared."""
    chunks, byte_count = [], 0
    async with asyncio.timeout(BODY_TIMEOUT_SECONDS) as timeout:
        async for chunk in request.stream():
            byte_count += len(chunk)
            if byte_count > SIZE_LIMITS[request.scope["path"]]:
                raise RejectedError(RejectionReason.OVERSIZED)
            chunks.append(chunk)
            timeout.reschedule(asyncio.get_running_loop().time() + BODY_TIMEOUT_SECONDS)
    return b"".join(chunks)


def _build_rejection(reason: RejectionReason) -> Response:
    rejection = Rejection(reason=reason, version=routes.VERSION, time=time.time())
    return JSONResponse(rejection.model_dump(), HTTP_STATUS_CODES.get(reason, FORBIDDEN))
