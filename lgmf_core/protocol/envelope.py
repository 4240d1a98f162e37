"""Request and response envelopes, their signatures, and their encoding in Flower messages."""

import hashlib
from typing import Any, Literal

import numpy as np
from flwr.app import ConfigRecord, Message, RecordDict
from pydantic import Field

from lgmf_core.privacy.secure_aggregation.identity import SIGNATURE_BYTES, Identity, PublicIdentity
from lgmf_core.protocol import messages
from lgmf_core.protocol.accountant_state import SequenceNumber
from lgmf_core.stats.histograms import FloatArray
from lgmf_core.support.serialisation import Array, Record

MESSAGE_TYPE = "query"
MAX_DETAIL_LENGTH = 1000


class Request(Record):
    """One serialised query, identical for every site that receives it.

    Attributes:
        stage_config_digest: The hexadecimal SHA-256 of the StageConfig that the query assumes.
        sequence: A number that increases with every aggregation, so that no mask is reused.
        mu_squared: The privacy cost of an aggregation under DP, which determines its noise.
        signed_keys: For an aggregation, one row per site of the plan: the site's signed key, or
            zeros if it does not participate.
    """

    stage_config_digest: str
    sequence: SequenceNumber
    nonce: str
    mu_squared: float | None = Field(gt=0, allow_inf_nan=False)
    kind: str
    body: Array
    signed_keys: Array | None = None

    def parse_query(self) -> messages.Query[Any]:
        return messages.QUERY_TYPES[self.kind].from_bytes(self.body.tobytes())


class ReplySchema(Record):
    """A reply without its array values: the JSON of its fields, and each array's shape."""

    fields: str
    shapes: dict[str, tuple[int, ...]]

    @classmethod
    def flatten_reply(cls, reply: Record) -> tuple[ReplySchema, FloatArray]:
        """Return the schema of `reply`, and its arrays concatenated into one vector."""
        fields, arrays = reply.split_arrays()
        schema = cls(fields=fields, shapes={name: array.shape for name, array in arrays.items()})
        return schema, np.concatenate([array.ravel() for array in arrays.values()], dtype=float)

    @property
    def sizes(self) -> list[int]:
        return [int(np.prod(shape)) for shape in self.shapes.values()]

    def unflatten_reply[Reply: Record](self, reply_type: type[Reply], values: FloatArray) -> Reply:
        """Invert `flatten_reply`."""
        chunks = zip(self.shapes.items(), np.split(values, np.cumsum(self.sizes)[:-1]), strict=True)
        arrays = {name: chunk.reshape(shape) for (name, shape), chunk in chunks}
        return reply_type.from_parts(self.fields, arrays)


class Contribution(Record):
    """A site's fixed-point term of an aggregate, and the standard deviation of its noise."""

    reply_schema: ReplySchema
    words: Array
    noise_std: float = Field(ge=0, le=1e30)


class Refusal(Record):
    """The reason for not replying. `detail` comes only from a RefusedError, so it holds no data."""

    reason: Literal["missing config", "out of sync", "policy", "not finite", "overflow", "failed"]
    detail: str = Field("", max_length=MAX_DETAIL_LENGTH)


class Response(Record):
    """Exactly one of a contribution, a serialised plaintext reply and a refusal."""

    contribution: Contribution | None = None
    reply: Array | None = None
    refusal: Refusal | None = None


def serialise_record(record: Record) -> Array:
    """Return the bytes of `record` as a uint8 array, for nesting in another Record."""
    return np.frombuffer(record.to_bytes(), np.uint8)


def compute_digest(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def sign_response(response: Response, request_digest: bytes, identity: Identity) -> bytes:
    """Return signature + body. The signature covers `request_digest`, which prevents replay."""
    body = response.to_bytes()
    return identity.sign_statement(_build_statement(request_digest, body)) + body


def verify_response(
    signed_response: bytes, request_digest: bytes, public_identity: PublicIdentity
) -> Response:
    """Parse the output of `sign_response`.

    Raises:
        ValueError: It is malformed, or was not signed by this site for this request.
    """
    signature, body = signed_response[:SIGNATURE_BYTES], signed_response[SIGNATURE_BYTES:]
    if not public_identity.is_valid_signature(_build_statement(request_digest, body), signature):
        raise ValueError(f"the response is not signed by {public_identity.name!r} for this request")
    return Response.from_bytes(body)


def build_content(**parts: bytes) -> RecordDict:
    """Wrap named byte strings as the content of a Flower Message."""
    return RecordDict({"lgmf": ConfigRecord(dict(parts))})


def get_message_parts(message: Message) -> dict[str, bytes]:
    """Invert `build_content`, ignoring any other content."""
    record = message.content.get("lgmf") if message.has_content() else None
    parts = record.items() if isinstance(record, ConfigRecord) else ()
    return {name: part for name, part in parts if isinstance(part, bytes)}


def get_message_part(message: Message, name: str) -> bytes:
    """Return the part called `name`, or empty bytes if there is none."""
    return get_message_parts(message).get(name, b"")


def _build_statement(request_digest: bytes, body: bytes) -> bytes:
    return b"lgmf/answer/" + request_digest + compute_digest(body)
