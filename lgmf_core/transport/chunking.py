"""Transfer a large message as a sequence of chunks, each requested by the receiver."""

from collections.abc import Iterator

from flwr.app import Message, RecordDict

from lgmf_core.protocol.envelope import build_content, get_message_part, get_message_parts

CHUNK_BYTES = 32 * 2**20
MAX_CHUNKS = 512
CHUNK_KEY, NEXT_KEY = "$piece", "$next"


class MessageChunker:
    """The chunking state of one endpoint of a connection between the coordinator and a site."""

    def __init__(self) -> None:
        self._outgoing: Iterator[RecordDict] = iter(())
        self._received: list[tuple[str, bytes]] = []

    def split_message(self, message: Message) -> Message:
        """Replace the content of `message` with its first chunk, if it exceeds `CHUNK_BYTES`."""
        parts = get_message_parts(message)
        if sum(map(len, parts.values())) > CHUNK_BYTES:
            self._outgoing = _iterate_chunks(parts)
            message.content = next(self._outgoing)
        return message

    def receive_chunk(self, message: Message) -> RecordDict | None:
        """Process a chunk, a request for the next chunk, or an unchunked message.

        Returns:
            The content to send back, or None once `message` holds the complete content. That is
            empty if a chunk was lost, as when an endpoint restarts, or `MAX_CHUNKS` is exceeded.
        """
        if get_message_part(message, NEXT_KEY):
            return next(self._outgoing, build_content())
        parts = get_message_parts(message)
        if not (header := parts.pop(CHUNK_KEY, b"")):
            return None
        index, _, last_flag = header.partition(b" ")
        if index == b"0":
            self._received = []
        is_in_order = index == b"%d" % len(self._received) and len(parts) == 1
        if is_in_order and len(self._received) < MAX_CHUNKS:
            self._received += parts.items()
            if not last_flag:
                return build_content(**{NEXT_KEY: b"1"})
        chunks, self._received = self._received if is_in_order and last_flag else [], []
        names = {name for name, _ in chunks}
        complete_parts = {
            name: b"".join(chunk for part_name, chunk in chunks if part_name == name)
            for name in names
        }
        message.content = build_content(**complete_parts)
        return None


def _iterate_chunks(parts: dict[str, bytes]) -> Iterator[RecordDict]:
    offsets = [(name, start) for name in parts for start in range(0, len(parts[name]), CHUNK_BYTES)]
    for index, (name, start) in enumerate(offsets):
        header = b"%d" % index + b" last" * (index == len(offsets) - 1)
        yield build_content(**{CHUNK_KEY: header, name: parts[name][start : start + CHUNK_BYTES]})
