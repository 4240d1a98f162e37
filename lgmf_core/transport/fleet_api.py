"""Flower's Fleet protocol over HTTP: its routes, its encodings and its node authentication.

This is the only module that imports Flower's private API. Messages carry their content inline,
so each costs one request and no object store is needed.
"""

import time
from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from flwr.common.serde import message_from_proto as message_from_proto
from flwr.common.serde import message_to_proto as message_to_proto
from flwr.proto import fleet_pb2 as fleet_pb2
from flwr.proto import heartbeat_pb2 as heartbeat_pb2
from flwr.supercore.run import Run as Run
from flwr.supercore.task_identity import TaskIdentity

from lgmf_core.transport.routes import RejectedError, RejectionReason

ACTIVATE_ROUTE = "/v1/fleet/activate-node"
DEACTIVATE_ROUTE = "/v1/fleet/deactivate-node"
HEARTBEAT_ROUTE = "/v1/fleet/send-node-heartbeat"
PULL_ROUTE = "/v1/fleet/pull-messages"
PUSH_ROUTE = "/v1/fleet/push-messages"
MEDIA_TYPE = "application/protobuf"

PUBLIC_KEY_HEADER = "flwr-public-key"
SIGNATURE_HEADER = "flwr-signature"
TIMESTAMP_HEADER = "flwr-timestamp"
MIN_SIGNATURE_AGE_SECONDS, MAX_SIGNATURE_AGE_SECONDS = -5, 240

RUN_ID = SERVER_NODE_ID = 1


def start_run() -> Run:
    """Set the process-wide run identity, which `flwr.app.Message` reads, and return the run."""
    TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, SERVER_NODE_ID, 1
    return Run.create_empty(RUN_ID)


def encode_public_key(public_key: ec.EllipticCurvePublicKey) -> bytes:
    """Return the PEM form by which Flower identifies a node."""
    return public_key.public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def build_auth_headers(private_key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    """Return the headers that authenticate one request: the public key and a signed timestamp."""
    timestamp = datetime.now(UTC).isoformat()
    signature = private_key.sign(timestamp.encode(), ec.ECDSA(hashes.SHA256()))
    return {
        PUBLIC_KEY_HEADER: b64encode(encode_public_key(private_key.public_key())).decode(),
        SIGNATURE_HEADER: b64encode(signature).decode(),
        TIMESTAMP_HEADER: timestamp,
    }


def verify_auth_headers(headers: Mapping[str, str]) -> str:
    """Return the PEM public key that signed a request.

    Raises:
        RejectedError: If the signature is missing, invalid or outside the allowed age.
    """
    try:
        key = serialization.load_pem_public_key(b64decode(headers[PUBLIC_KEY_HEADER]))
        if not (isinstance(key, ec.EllipticCurvePublicKey) and isinstance(key.curve, ec.SECP384R1)):
            raise RejectedError(RejectionReason.UNSIGNED)
        timestamp, signature = headers[TIMESTAMP_HEADER], b64decode(headers[SIGNATURE_HEADER])
        key.verify(signature, timestamp.encode(), ec.ECDSA(hashes.SHA256()))
        age_seconds = time.time() - datetime.fromisoformat(timestamp).timestamp()
    except KeyError, ValueError, OverflowError, UnsupportedAlgorithm, InvalidSignature:
        raise RejectedError(RejectionReason.UNSIGNED) from None
    if not MIN_SIGNATURE_AGE_SECONDS < age_seconds < MAX_SIGNATURE_AGE_SECONDS:
        raise RejectedError(RejectionReason.CLOCK)
    return encode_public_key(key).decode()
