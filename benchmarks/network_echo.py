"""The ServerApp and ClientApp that `network_overhead.py` times. They only echo random bytes."""

import json
import os
import time
from pathlib import Path

from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

server = ServerApp()
client = ClientApp()


def build_content(byte_count: int) -> RecordDict:
    return RecordDict({"echo": ConfigRecord({"payload": os.urandom(byte_count)})})


@client.query()
def handle_echo(message: Message, context: Context) -> Message:
    return Message(build_content(len(message.content["echo"]["payload"])), reply_to=message)


@server.main()
def time_rounds(grid: Grid, context: Context) -> None:
    """Time secure aggregation's two exchanges: a large one, and a small one that unmasks it."""
    settings = context.run_config
    deadline = time.monotonic() + 120
    while len(node_ids := list(grid.get_node_ids())) < settings["sites"]:
        assert time.monotonic() < deadline, "a node never connected"
        time.sleep(0.1)
    seconds = []
    for _ in range(settings["rounds"] + 1):
        start_time = time.perf_counter()
        for byte_count in (settings["bytes"], 1000):
            content = build_content(byte_count)
            messages = [Message(content, node_id, "query") for node_id in node_ids]
            replies = grid.send_and_receive(messages, timeout=120)
            reply_sizes = [len(reply.content["echo"]["payload"]) for reply in replies]
            assert reply_sizes == [byte_count] * len(node_ids)
        seconds.append(time.perf_counter() - start_time)
    Path(settings["out"]).write_text(json.dumps(seconds[1:]))  # Round 0 is a warm-up.
