"""A long-lived node: one process that handles every message and retries failed requests."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp

from lgmf_client.transport.connection_errors import FIREWALL_STEP, ConnectionFailedError
from lgmf_client.transport.fleet_client import FleetClient
from lgmf_core.support.errors import LgmfError
from lgmf_core.transport.chunking import MessageChunker
from lgmf_core.transport.garbage_collection import PeriodicCollector
from lgmf_core.transport.routes import HEARTBEAT_SECONDS, RejectionReason

log = logging.getLogger(__name__)

INITIAL_BACKOFF_SECONDS = 0.1
MAX_BACKOFF_SECONDS = 3.0
PROGRESS_LOG_SECONDS = 30.0


def retry_with_backoff[Result](
    operation: Callable[[], Result], timeout_seconds: float = math.inf
) -> Result:
    """Call `operation` until it succeeds, with exponential backoff and jitter.

    Raises:
        ConnectionFailedError: If the error is permanent, or `timeout_seconds` have elapsed.
    """
    deadline = time.monotonic() + timeout_seconds
    backoff_seconds = INITIAL_BACKOFF_SECONDS
    logged_steps: set[str] = set()
    while True:
        try:
            result = operation()
        except ConnectionFailedError as error:
            if error.is_permanent or time.monotonic() >= deadline:
                raise
            # The first failure is logged only if it is a timeout, which delays every round.
            should_log = backoff_seconds > INITIAL_BACKOFF_SECONDS or error.step == FIREWALL_STEP
            if should_log and error.step not in logged_steps:
                logged_steps.add(error.step)
                log.warning("%s Retrying.", error)
        else:
            if logged_steps:
                log.info("Connected.")
            return result
        time.sleep(backoff_seconds * random.uniform(0.5, 1))
        backoff_seconds = min(2 * backoff_seconds, MAX_BACKOFF_SECONDS)


def serve_messages(
    client: FleetClient,
    app: ClientApp,
    is_finished: Callable[[], bool],
    *,
    timeout_seconds: float = math.inf,
    on_server_restart: Callable[[], None] = lambda: None,
) -> None:
    """Activate the node, then pull messages and push the replies of `app`.

    Args:
        client: The connection of an enrolled site.
        app: Handles each complete message.
        is_finished: Ends the loop when it returns True.
        timeout_seconds: How long to retry each failed request.
        on_server_restart: Called before reactivation when the coordinator has restarted.
    """
    retry_with_backoff(client.activate_node, timeout_seconds)
    chunker, collector = MessageChunker(), PeriodicCollector()
    reply_count, last_log_time = 0, time.monotonic()
    with _send_heartbeats(client):
        while not is_finished():
            try:
                if message := retry_with_backoff(client.pull_message, timeout_seconds):
                    context = Context(message.metadata.run_id, client.node_id, {}, RecordDict(), {})
                    if (continuation := chunker.receive_chunk(message)) is None:
                        reply = chunker.split_message(app(message, context))
                    else:
                        reply = Message(continuation, reply_to=message)
                    _push_reply(client, reply, timeout_seconds, is_last=is_finished())
                    collector.collect_garbage()
                    reply_count += 1
                    if time.monotonic() > last_log_time + PROGRESS_LOG_SECONDS:
                        log.info("Training. Messages handled so far: %d.", reply_count)
                        last_log_time = time.monotonic()
            except ConnectionFailedError as error:
                if error.reason != RejectionReason.INACTIVE:
                    raise
                on_server_restart()
                retry_with_backoff(client.activate_node, timeout_seconds)
    with suppress(ConnectionFailedError):  # Best effort: it saves the coordinator a timeout.
        client.deactivate_node()


def _push_reply(
    client: FleetClient, reply: Message, timeout_seconds: float, *, is_last: bool
) -> None:
    try:
        # The last reply is only an acknowledgement, and the coordinator exits on receiving it.
        retry_with_backoff(
            partial(client.push_message, reply), MAX_BACKOFF_SECONDS if is_last else timeout_seconds
        )
    except ConnectionFailedError as error:
        if error.reason == RejectionReason.UNEXPECTED_REPLY:
            log.info("The coordinator no longer needed a reply, and continued without it.")
        elif not is_last:
            raise


@contextmanager
def _send_heartbeats(client: FleetClient) -> Iterator[None]:
    """Keep the node online from a background thread while the main thread computes or uploads."""
    stop_event = threading.Event()

    def run_heartbeat_loop() -> None:
        while not stop_event.wait(HEARTBEAT_SECONDS):
            with suppress(LgmfError):  # The main loop gets the same error, and reports it.
                client.send_heartbeat()

    thread = threading.Thread(target=run_heartbeat_loop, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join(HEARTBEAT_SECONDS)
