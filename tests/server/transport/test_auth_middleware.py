"""The requests that the coordinator rejects."""

import http.client
import re
import ssl
from datetime import UTC, datetime

import httpx
import pytest
from flwr.app import Message
from flwr.common.serde import message_from_proto, message_to_proto
from flwr.proto import fleet_pb2, heartbeat_pb2
from flwr.superlink.main import create_app
from flwr.supernode.fleet_http_client import FleetHttpClient
from flwr.supernode.node_auth_http_interceptor import NodeAuthHttpInterceptor

from lgmf_client.transport.connection_errors import ConnectionFailedError
from lgmf_core.transport import fleet_api, routes
from lgmf_core.transport.invite import Invite
from lgmf_core.transport.routes import RejectionReason
from lgmf_server.transport import auth_middleware
from server.transport.toy_federation import TIMEOUT_SECONDS, build_content, get_payload


def get_rejection_reason(function, *arguments) -> RejectionReason:
    with pytest.raises(ConnectionFailedError) as error_info:
        function(*arguments)
    return error_info.value.reason


def create_client_context(toy) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=toy.federation.authority.certificate)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context


@pytest.fixture
def anonymous_client(toy):
    url = f"https://{toy.address}"
    with httpx.Client(
        base_url=url, verify=create_client_context(toy), timeout=TIMEOUT_SECONDS
    ) as client:
        yield client


def test_control_and_runtime_routes_are_not_served(toy, anonymous_client):
    flower_routes = {re.sub("{.*?}", "1", route) for route in create_app().openapi()["paths"]}
    assert any(route.startswith("/v1/control/") for route in flower_routes)
    assert any(route.startswith("/v1/runtime/") for route in flower_routes)
    site_client = toy.activate_site("A")._http
    other_routes = {"/v1/fleet/%2e%2e/control/list-runs", "/docs", "/openapi.json", "/"}

    for route in (flower_routes | other_routes) - auth_middleware.SIZE_LIMITS.keys():
        assert anonymous_client.get(route).status_code == 404, route
        assert anonymous_client.post(route).status_code == 404, route
        assert site_client.post(route).status_code == 404, route


def test_every_route_requires_a_signature(anonymous_client):
    for route in auth_middleware.SIZE_LIMITS:
        assert anonymous_client.post(route).json()["reason"] == RejectionReason.UNSIGNED


def test_public_key_without_its_private_key_is_rejected(toy):
    enrolled_client, other_client = toy.activate_site("A"), toy.create_client("B")
    key_header = fleet_api.build_auth_headers(enrolled_client._node_key)[
        fleet_api.PUBLIC_KEY_HEADER
    ]
    other_client._http.event_hooks["request"] = [
        lambda request: request.headers.update({fleet_api.PUBLIC_KEY_HEADER: key_header})
    ]
    assert get_rejection_reason(other_client.activate_node) == RejectionReason.UNSIGNED


def test_flower_fleet_client_completes_an_exchange(toy):
    toy.enrol_site("A")
    node_key = toy.load_keys("A").node_key
    signer = NodeAuthHttpInterceptor(node_key, node_key.public_key())
    client = FleetHttpClient(
        f"https://{toy.address}", interceptors=[signer], verify=create_client_context(toy)
    )
    with client._client as http_client:
        http_client.headers[routes.VERSION_HEADER] = routes.VERSION
        node = {"node_id": client.ActivateNode(fleet_pb2.ActivateNodeRequest()).node_id}
        assert client.SendNodeHeartbeat(heartbeat_pb2.SendNodeHeartbeatRequest(node=node)).success
        message_ids = toy.grid.push_messages([toy.build_instruction("A", b"query")])
        (pulled,) = client.PullMessages(fleet_pb2.PullMessagesRequest(node=node)).messages_list
        reply = message_to_proto(
            Message(build_content(b"reply"), reply_to=message_from_proto(pulled))
        )
        client.PushMessages(fleet_pb2.PushMessagesRequest(node=node, messages_list=[reply]))
        client.DeactivateNode(fleet_pb2.DeactivateNodeRequest(**node))

    assert [get_payload(reply) for reply in toy.grid.pull_messages(message_ids)] == [b"reply"]
    assert toy.grid.get_node_ids() == []


def test_plaintext_http_is_not_served(toy):
    with pytest.raises(httpx.TransportError):
        httpx.post(f"http://{toy.address}{routes.STUDY_OFFER_ROUTE}")


def test_unknown_key_is_rejected(toy):
    assert get_rejection_reason(toy.create_client("A").activate_node) == RejectionReason.UNKNOWN_KEY


def test_revoked_key_stays_revoked_after_a_new_invite(toy):
    old_client = toy.activate_site("A")
    old_request = toy.load_keys("A").build_enrolment_request(toy.invites["A"])
    toy.federation.revoke_site("A")
    assert get_rejection_reason(old_client.send_heartbeat) == RejectionReason.REVOKED

    toy.federation.invite_sites(["A"])
    toy.invites["A"] = Invite.read(toy.federation.get_invite_path("A"))

    assert toy.activate_site("A").node_id != old_client.node_id
    assert get_rejection_reason(old_client.activate_node) == RejectionReason.REVOKED
    assert get_rejection_reason(old_client.enrol_site, old_request) == RejectionReason.REVOKED


def test_enrolment_is_idempotent_and_binds_the_invite_to_one_key(toy):
    toy.enrol_site("A")
    toy.enrol_site("A")
    assert get_rejection_reason(toy.enrol_site, "A", "other-state") == RejectionReason.USED_INVITE
    assert toy.federation.registry.registrations["A"].public_identity == toy.load_keys(
        "A"
    ).identity.build_public_identity("A")


def test_fetching_the_study_offer_does_not_consume_the_invite(toy):
    offer = toy.create_client("A").fetch_study_offer(
        toy.load_keys("A").build_enrolment_request(toy.invites["A"])
    )
    assert offer.partners == {"B": None, "C": None}
    assert toy.federation.registry.registrations["A"].public_identity is None


def test_expired_replaced_revoked_and_mismatched_invites_are_rejected(toy):
    with toy.federation.edit_registry() as registry:
        registry.registrations["A"].expires_at = datetime.now(UTC)
    assert get_rejection_reason(toy.enrol_site, "A") == RejectionReason.EXPIRED_INVITE

    toy.federation.invite_sites(["A"])
    assert get_rejection_reason(toy.enrol_site, "A") == RejectionReason.UNKNOWN_INVITE

    toy.federation.revoke_site("B")
    assert get_rejection_reason(toy.enrol_site, "B") == RejectionReason.REVOKED

    toy.invites["A"] = toy.invites["C"].model_copy(update={"site": "A"})
    assert get_rejection_reason(toy.enrol_site, "A") == RejectionReason.UNKNOWN_INVITE


def test_one_key_cannot_enrol_as_two_sites(toy):
    client = toy.enrol_site("A")
    request = toy.load_keys("B").build_enrolment_request(toy.invites["B"])
    assert get_rejection_reason(client.enrol_site, request) == RejectionReason.MALFORMED


@pytest.mark.parametrize("route", [fleet_api.PUSH_ROUTE, routes.ENROLMENT_ROUTE])
def test_oversized_content_length_is_rejected_before_the_body_is_sent(toy, route):
    connection = http.client.HTTPSConnection(
        toy.address.host,
        toy.address.port,
        context=create_client_context(toy),
        timeout=TIMEOUT_SECONDS,
    )
    connection.request(
        "POST", route, headers={"Content-Length": auth_middleware.SIZE_LIMITS[route] + 1}
    )
    assert connection.getresponse().status == 413
    connection.close()


def test_oversized_body_without_content_length_is_rejected(toy):
    client = toy.activate_site("A")
    requests = []
    client._http.event_hooks["request"] = [requests.append]
    client.send_heartbeat()
    headers = {
        name: value for name, value in requests[0].headers.items() if name.startswith("flwr")
    }

    chunks = iter([bytes(routes.MAX_CONTROL_REQUEST_BYTES), b"!"])
    response = client._http.post(fleet_api.HEARTBEAT_ROUTE, content=chunks, headers=headers)

    assert response.status_code == 413


def test_reply_with_wrong_sender_is_rejected_and_logged(toy, caplog):
    addressee, other_client = toy.activate_site("A"), toy.activate_site("B")
    message_ids = toy.grid.push_messages([toy.build_instruction("A"), toy.build_instruction("B")])
    instruction = addressee.pull_message()

    forged = Message(build_content(b"forged"), reply_to=instruction)
    assert get_rejection_reason(other_client.push_message, forged) == RejectionReason.WRONG_SENDER
    addressee.push_message(Message(build_content(b"true"), reply_to=instruction))

    assert [get_payload(reply) for reply in toy.grid.pull_messages(message_ids)] == [b"true"]
    assert f"from B: {RejectionReason.WRONG_SENDER}" in caplog.text


def test_site_cannot_send_an_instruction_to_another_site(toy):
    sender, _ = toy.activate_site("A"), toy.activate_site("B")
    message_ids = toy.grid.push_messages([toy.build_instruction("A")])

    assert (
        get_rejection_reason(sender.push_message, toy.build_instruction("B"))
        == RejectionReason.WRONG_SENDER
    )
    assert list(toy.link.get_message_states()) == message_ids


def test_replayed_reply_is_rejected_and_logged(toy, caplog):
    client = toy.activate_site("A")
    toy.grid.push_messages([toy.build_instruction("A")])
    reply = Message(build_content(b"once"), reply_to=client.pull_message())
    client.push_message(reply)
    later_ids = toy.grid.push_messages([toy.build_instruction("A")])

    assert get_rejection_reason(client.push_message, reply) == RejectionReason.UNEXPECTED_REPLY
    assert toy.grid.pull_messages(later_ids) == []
    assert f"from A: {RejectionReason.UNEXPECTED_REPLY}" in caplog.text


def test_malformed_reply_is_rejected_and_logged(toy, caplog):
    client = toy.activate_site("A")
    toy.grid.push_messages([toy.build_instruction("A")])
    reply = Message(build_content(b"garbled in transit"), reply_to=client.pull_message())

    def corrupt_body(request):
        request.stream = httpx.ByteStream(b"\xff" * len(request.content))

    client._http.event_hooks["request"] = [corrupt_body]

    assert get_rejection_reason(client.push_message, reply) == RejectionReason.MALFORMED
    assert f"from A: {RejectionReason.MALFORMED}" in caplog.text
