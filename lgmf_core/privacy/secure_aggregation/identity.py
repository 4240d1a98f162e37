"""A site's long-term private keys, and the self-signed public identity that its partners pin."""

import functools
import hashlib
import secrets
from collections.abc import Mapping
from typing import Annotated, Self

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from pydantic import BaseModel, ConfigDict, Field, model_validator

KEY_BYTES, SIGNATURE_BYTES = 32, 64
PublicKey = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def derive_key(secret: bytes, purpose: bytes) -> bytes:
    """Derive a 32-byte key with HKDF-SHA256. Each `purpose` gives an independent key."""
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=b"lgmf/" + purpose).derive(secret)


class PublicIdentity(BaseModel):
    """A site's name and long-term public keys, in hexadecimal. The field names are stored.

    Attributes:
        signing_key: The Ed25519 key that verifies the site's responses and ephemeral keys.
        exchange_key: An X25519 key that only completes the fingerprint. Masks use ephemeral keys.
        signature: The signature of `name` and `exchange_key` under `signing_key`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    name: str
    signing_key: PublicKey
    exchange_key: PublicKey
    signature: str

    @model_validator(mode="after")
    def _check_signature(self) -> Self:
        if not _is_self_signed(self):
            raise ValueError(f"the keys of {self.name!r} are not signed by its signing_key")
        return self

    @property
    def fingerprint(self) -> str:
        return compute_short_digest(bytes.fromhex(self.signing_key + self.exchange_key))

    def is_valid_signature(self, statement: bytes, signature: bytes) -> bool:
        public_key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(self.signing_key))
        try:
            public_key.verify(signature, statement)
        except InvalidSignature:
            return False
        return True


class Identity:
    """The private keys derived from one secret, which never leaves the site."""

    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._signing_key = Ed25519PrivateKey.from_private_bytes(derive_key(secret, b"signing"))
        self._exchange_key = X25519PrivateKey.from_private_bytes(derive_key(secret, b"exchange"))

    @classmethod
    def generate(cls) -> Self:
        return cls(secrets.token_bytes(KEY_BYTES))

    def build_public_identity(self, name: str) -> PublicIdentity:
        exchange_key = self._exchange_key.public_key().public_bytes_raw().hex()
        return PublicIdentity(
            name=name,
            signing_key=self._signing_key.public_key().public_bytes_raw().hex(),
            exchange_key=exchange_key,
            signature=self.sign_statement(_build_statement(name, exchange_key)).hex(),
        )

    def sign_statement(self, statement: bytes) -> bytes:
        return self._signing_key.sign(statement)


def compute_short_digest(content: bytes, group_count: int = 8) -> str:
    """Return a SHA-256 prefix in groups of four hexadecimal digits, for comparison by phone."""
    return hashlib.sha256(content).digest()[: 2 * group_count].hex("-", 2)


def compute_roster_code(fingerprints: Mapping[str, str]) -> str:
    """Return one 128-bit digest of all site names and their fingerprints.

    A coordinator who forges keys for two rosters needs 2⁶⁴ trials to find a collision.
    """
    return compute_short_digest(repr(sorted(fingerprints.items())).encode())


@functools.lru_cache(4096)  # Every StageConfig repeats every public identity.
def _is_self_signed(public_identity: PublicIdentity) -> bool:
    return public_identity.is_valid_signature(
        _build_statement(public_identity.name, public_identity.exchange_key),
        bytes.fromhex(public_identity.signature),
    )


def _build_statement(name: str, exchange_key: str) -> bytes:
    return f"lgmf/card/{exchange_key}/{name}".encode()
