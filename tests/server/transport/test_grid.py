"""The embedded SuperLink delivers each message once, despite connection failures."""

import gc
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from flwr.app import Message

from lgmf_client.transport.connection_errors import ConnectionFailedError
from lgmf_client.transport.proxy import ConnectionRoute
from lgmf_core.transport import garbage_collection, routes
from lgmf_core.transport.routes import RejectionReason
from lgmf_server.transport import auth_middleware
from server.transport.loopback_proxy import LoopbackProxy
from server.transport.toy_federation import TIMEOUT_SECONDS, build_content, get_payload, wait_until

LONG_TIMEOUT_SECONDS = 10 * TIMEOUT_SECONDS


@pytest.fixture
def executor(toy):
    pool = ThreadPoolExecutor()
    yield pool
    pool.shutdown(wait=False)


def test_large_messages_round_trip_and_leave_no_state(toy):
    for site in "ABC":
        toy.run_node(site, lambda payload, site=site: site.encode() + payload[::-1])

    for payload in (b"", b"small", bytes(range(256)) * 30_000):
        assert toy.query_sites("ABC", payload) == [
            name + payload[::-1] for name in (b"A", b"B", b"C")
        ]

    assert toy.link.get_message_states() == {}


def test_messages_are_freed_without_automatic_garbage_collection(toy, monkeypatch):
    monkeypatch.setattr(garbage_collection, "MAX_TIME_FRACTION", float("inf"))
    toy.run_node("A", lambda payload: payload)
    payload_bytes, exchange_count = 1_000_000, 40
    gc.disable()
    tracemalloc.start()
    try:
        for _ in range(exchange_count):
            toy.query_sites("A", bytes(payload_bytes))
        retained_bytes, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert retained_bytes < payload_bytes * exchange_count / 2


def test_slow_site_times_out_and_joins_the_next_exchange(toy):
    release_event = threading.Event()
    toy.run_node("A", lambda payload: release_event.wait(TIMEOUT_SECONDS) and payload)

    assert toy.query_sites("A", b"first", timeout=0.3) == []
    release_event.set()
    assert toy.query_sites("A", b"second") == [b"second"]


def test_disconnected_site_is_not_waited_for(toy, executor, monkeypatch):
    monkeypatch.setattr(auth_middleware, "RECONNECT_GRACE_SECONDS", 0)
    monkeypatch.setattr(routes, "LONG_POLL_SECONDS", LONG_TIMEOUT_SECONDS)
    with LoopbackProxy(toy.address) as proxy:
        client = toy.activate_site("A", ConnectionRoute(toy.address, httpx.Proxy(proxy.url)))
        long_poll = executor.submit(client.pull_message)
        wait_until(lambda: toy.middleware._message_events)
        proxy.close_tunnels()
        assert long_poll.exception(TIMEOUT_SECONDS).step == "TCP"

    assert (
        executor.submit(toy.query_sites, "A", b"", LONG_TIMEOUT_SECONDS).result(TIMEOUT_SECONDS)
        == []
    )


def test_restarted_site_reconnects_without_redelivery(toy, executor):
    old_client = toy.activate_site("A")
    exchange = executor.submit(toy.query_sites, "A", b"first", LONG_TIMEOUT_SECONDS)
    assert get_payload(old_client.pull_message()) == b"first"

    toy.run_node("A", lambda payload: payload)

    assert exchange.result(TIMEOUT_SECONDS) == []
    assert toy.query_sites("A", b"second") == [b"second"]


def test_lost_instruction_is_redelivered(toy):
    client = toy.activate_site("A")
    message_ids = toy.grid.push_messages([toy.build_instruction("A", b"only")])
    client.pull_message()

    client.push_message(Message(build_content(b"answer"), reply_to=client.pull_message()))

    assert [get_payload(reply) for reply in toy.grid.pull_messages(message_ids)] == [b"answer"]


def test_closed_connections_cause_no_loss_or_duplication(toy, monkeypatch):
    monkeypatch.setattr(auth_middleware, "RECONNECT_GRACE_SECONDS", TIMEOUT_SECONDS)
    received = []
    with LoopbackProxy(toy.address) as proxy:

        def echo_and_disconnect(payload):
            received.append(payload)
            proxy.close_tunnels()
            return payload

        toy.run_node("A", echo_and_disconnect, ConnectionRoute(toy.address, httpx.Proxy(proxy.url)))
        payloads = [bytes([index]) for index in range(5)]
        for payload in payloads:
            proxy.close_tunnels()
            assert toy.query_sites("A", payload) == [payload]
    assert received == payloads


def test_sites_reconnect_after_a_coordinator_restart(toy):
    toy.run_node("A", lambda payload: payload)

    toy.restart_server()

    wait_until(toy.grid.get_node_ids)
    assert toy.query_sites("A", b"again") == [b"again"]


def test_revoked_site_is_disconnected_and_receives_no_messages(toy, executor):
    client = toy.activate_site("A")
    long_poll = executor.submit(client.pull_message)

    toy.federation.revoke_site("A")

    assert toy.grid.get_node_ids() == []
    toy.grid.push_messages([toy.build_instruction("A")])
    with pytest.raises(ConnectionFailedError) as error_info:
        long_poll.result(TIMEOUT_SECONDS)
    assert error_info.value.reason == RejectionReason.REVOKED
