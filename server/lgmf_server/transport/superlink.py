"""The coordinator's in-memory SuperLink: the nodes of one run, and the messages in transit.

Flower's own SuperLink cannot be embedded through public API, and also serves routes that run code.
"""

import secrets
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass

from flwr.app import Context, Message, RecordDict

from lgmf_core.transport import fleet_api
from lgmf_core.transport.fleet_api import fleet_pb2
from lgmf_core.transport.routes import RejectedError, RejectionReason


@dataclass
class MessageState:
    """The delivery state of one instruction."""

    instruction: Message
    node_id: int
    is_delivered: bool = False
    reply: Message | None = None


class SuperLink:
    """State shared by the HTTP server's thread and the ServerApp's thread."""

    def __init__(self) -> None:
        self.run = fleet_api.start_run()
        self._lock = threading.RLock()
        self._node_ids: dict[str, int] = {}
        self._online_until: dict[int, float] = {}
        self._messages: dict[str, MessageState] = {}

    def create_context(self) -> Context:
        return Context(self.run.run_id, fleet_api.SERVER_NODE_ID, {}, RecordDict(), {})

    def get_node_id(self, node_key: str) -> int:
        """Return the ID of the node that holds `node_key`, registering it if it is new."""
        with self._lock:
            next_id = fleet_api.SERVER_NODE_ID + 1 + len(self._node_ids)
            return self._node_ids.setdefault(node_key, next_id)

    def get_online_node_ids(self) -> set[int]:
        now = time.monotonic()
        with self._lock:
            return {node_id for node_id, deadline in self._online_until.items() if deadline > now}

    def set_online(self, node_id: int, duration_seconds: float) -> None:
        """Count the node as online for `duration_seconds` from now. Zero takes it offline."""
        with self._lock:
            self._online_until[node_id] = time.monotonic() + duration_seconds

    def store_instruction(self, message: Message) -> str:
        """Queue `message` for its destination node, and return its new ID."""
        message_id = message.metadata.__dict__["_message_id"] = secrets.token_hex(32)
        with self._lock:
            self._messages[message_id] = MessageState(message, message.metadata.dst_node_id)
        return message_id

    def get_message_states(self) -> dict[str, MessageState]:
        with self._lock:
            return dict(self._messages)

    def get_unanswered_messages(self, node_id: int) -> dict[str, MessageState]:
        return {
            message_id: state
            for message_id, state in self.get_message_states().items()
            if state.node_id == node_id and state.reply is None
        }

    def delete_messages(self, message_ids: Collection[str]) -> None:
        """Delete these instructions and their replies."""
        with self._lock:
            for message_id in message_ids:
                self._messages.pop(message_id, None)

    def pull_instruction(self, node_id: int) -> fleet_pb2.PullMessagesResponse:
        """Return the node's oldest unanswered instruction, if it has one.

        A node pulls only after it has answered everything that it received, so a delivered but
        unanswered instruction was lost in transit and is sent again.
        """
        response = fleet_pb2.PullMessagesResponse()
        if state := next(iter(self.get_unanswered_messages(node_id).values()), None):
            state.is_delivered = True
            response.messages_list.append(fleet_api.message_to_proto(state.instruction))
        return response

    def store_reply(self, node_id: int, request_body: bytes) -> None:
        """Store a node's own reply to one of its unanswered instructions.

        Raises:
            RejectedError: If the body is anything else, such as an instruction to another site.
        """
        try:
            (encoded_reply,) = fleet_pb2.PushMessagesRequest.FromString(request_body).messages_list
            reply = fleet_api.message_from_proto(encoded_reply)
        except Exception:  # Protobuf and Flower raise many types.
            raise RejectedError(RejectionReason.MALFORMED) from None
        if reply.metadata.src_node_id != node_id:
            raise RejectedError(RejectionReason.WRONG_SENDER)
        with self._lock:
            state = self.get_unanswered_messages(node_id).get(reply.metadata.reply_to_message_id)
            if state is None:
                raise RejectedError(RejectionReason.UNEXPECTED_REPLY)
            state.reply = reply
