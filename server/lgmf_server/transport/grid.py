"""The Grid through which the ServerApp reaches real sites."""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol.envelope import MESSAGE_TYPE
from lgmf_core.transport.chunking import MAX_CHUNKS, MessageChunker
from lgmf_core.transport.fleet_api import Run
from lgmf_core.transport.garbage_collection import PeriodicCollector
from lgmf_server.transport.federation_directory import FederationDirectory
from lgmf_server.transport.superlink import SuperLink

DISCONNECT_CHECK_SECONDS = 0.25
SLOW_REPLY_SECONDS = 2.0


class FleetGrid(Grid):
    """Exchanges messages with enrolled sites, and waits only for those that are online."""

    def __init__(self, link: SuperLink, federation: FederationDirectory) -> None:
        self._link = link
        self._federation = federation
        self.reply_event = threading.Event()
        self.pending_sites: list[str] = []  # Sites whose reply is slow, for `status`.
        self.on_push: Callable[[int], None] = lambda node_id: None
        self._collector = PeriodicCollector()

    @property
    def run(self) -> Run:
        return self._link.run

    def set_run(self, run: Run) -> None:
        self._link.run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_enrolled_nodes(self) -> dict[int, PublicIdentity]:
        """Return the public identity of every unrevoked node, by node ID."""
        return {
            self._link.get_node_id(registration.node_key): registration.public_identity
            for registration in self._federation.registry.registrations.values()
            if registration.node_key
            and registration.public_identity
            and not registration.is_revoked
        }

    def get_connected_nodes(self) -> dict[int, str]:
        """Return the site name of every enrolled node that is online, by node ID."""
        identities = self.get_enrolled_nodes()
        return {
            node_id: identities[node_id].name
            for node_id in self._link.get_online_node_ids() & identities.keys()
        }

    def get_node_ids(self) -> list[int]:
        return list(self.get_connected_nodes())

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        message_ids = []
        for message in messages:
            message_ids.append(self._link.store_instruction(message))
            self.on_push(message.metadata.dst_node_id)
        return message_ids

    def pull_messages(
        self,
        reply_to_message_ids: Iterable[str] | None = None,
        *,
        message_ids: Iterable[str] | None = None,
    ) -> list[Message]:
        """Remove and return the replies to the given instructions, or to all of them."""
        requested_ids = message_ids if reply_to_message_ids is None else reply_to_message_ids
        states = self._link.get_message_states()
        selected_ids = set(states if requested_ids is None else requested_ids)
        replies = {
            message_id: state.reply
            for message_id, state in states.items()
            if message_id in selected_ids and state.reply is not None
        }
        self._link.delete_messages(replies)
        return list(replies.values())

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Exchange messages, chunking large ones. `timeout` is in seconds per chunk."""
        chunkers: dict[int, MessageChunker] = defaultdict(MessageChunker)
        outgoing = [
            chunkers[message.metadata.dst_node_id].split_message(message) for message in messages
        ]
        complete_replies = []
        for _ in range(2 * MAX_CHUNKS):
            replies, outgoing = self._exchange_messages(outgoing, timeout), []
            for reply in replies:
                node_id = reply.metadata.src_node_id
                if (continuation := chunkers[node_id].receive_chunk(reply)) is None:
                    complete_replies.append(reply)
                else:
                    outgoing.append(Message(continuation, node_id, MESSAGE_TYPE))
            if not outgoing:
                break
        return complete_replies

    def _exchange_messages(self, messages: list[Message], timeout: float | None) -> list[Message]:
        start_time = time.monotonic()
        deadline = start_time + (math.inf if timeout is None else timeout)
        message_ids = self.push_messages(messages)
        try:
            while (pending := self._get_pending_sites(message_ids)) and (
                now := time.monotonic()
            ) < deadline:
                self.pending_sites = pending if now > start_time + SLOW_REPLY_SECONDS else []
                self.reply_event.wait(min(deadline - now, DISCONNECT_CHECK_SECONDS))
                self.reply_event.clear()
            return self.pull_messages(message_ids)
        finally:
            self.pending_sites = []
            self._link.delete_messages(message_ids)  # From here on, a reply is rejected as late.
            self._collector.collect_garbage()

    def _get_pending_sites(self, message_ids: list[str]) -> list[str]:
        connected = self.get_connected_nodes()
        return sorted(
            connected[state.node_id]
            for message_id, state in self._link.get_message_states().items()
            if message_id in message_ids and state.reply is None and state.node_id in connected
        )
