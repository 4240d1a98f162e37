import pytest
from flwr.app import Message

from lgmf_core.protocol.envelope import build_content, get_message_parts
from lgmf_core.transport import chunking
from lgmf_core.transport.chunking import MessageChunker
from lgmf_server.simulation.grid import LocalGrid

PARTS = {"request": bytes(range(25)), "stage_config": bytes(20)}


@pytest.fixture(autouse=True)
def use_small_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "CHUNK_BYTES", 10)
    LocalGrid({}, None)  # Starts a run, which `Message` requires.


def transfer_message(restart_after=None):
    sender, receiver, chunk_count = MessageChunker(), MessageChunker(), 1
    message = sender.split_message(Message(build_content(**PARTS), 2, "query"))
    while (request := receiver.receive_chunk(message)) is not None:
        receiver = MessageChunker() if chunk_count == restart_after else receiver
        message = Message(sender.receive_chunk(Message(request, 1, "query")), 2, "query")
        chunk_count += 1
    return get_message_parts(message), chunk_count


def test_chunks_reassemble_to_the_original_content():
    assert transfer_message() == (PARTS, 5)


@pytest.mark.parametrize("chunk_count", [1, 4])
def test_receiver_restart_gives_empty_content(chunk_count):
    assert transfer_message(restart_after=chunk_count)[0] == {}


def test_message_over_max_chunks_is_dropped(monkeypatch):
    monkeypatch.setattr(chunking, "MAX_CHUNKS", 3)
    assert transfer_message() == ({}, 4)
