"""A Flower Grid whose nodes are ClientApps in this process."""

from collections.abc import Iterable, Mapping
from concurrent.futures import Executor
from typing import NoReturn

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid

from lgmf_core.transport.fleet_api import RUN_ID, start_run


class LocalGrid(Grid):
    """Runs `client_apps` concurrently in `executor`, and returns replies in the mapping's order."""

    def __init__(self, client_apps: Mapping[int, ClientApp], executor: Executor) -> None:
        self._client_apps, self._executor = client_apps, executor
        self._node_indices = {node_id: index for index, node_id in enumerate(client_apps)}
        start_run()

    def get_node_ids(self) -> Iterable[int]:
        return list(self._client_apps)

    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        queue = sorted(
            messages, key=lambda message: self._node_indices[message.metadata.dst_node_id]
        )
        return self._executor.map(self._deliver_message, queue)

    def _deliver_message(self, message: Message) -> Message:
        node_id = message.metadata.dst_node_id
        return self._client_apps[node_id](message, create_node_context(node_id))

    def _raise_unsupported_error(self, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError("LocalGrid supports only get_node_ids and send_and_receive")

    set_run = create_message = push_messages = pull_messages = _raise_unsupported_error
    run = property(_raise_unsupported_error)


def create_node_context(node_id: int) -> Context:
    """Create a Flower Context with empty state and configuration."""
    return Context(RUN_ID, node_id, {}, RecordDict(), {})
