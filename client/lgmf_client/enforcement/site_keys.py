"""A site's private keys, which are generated locally and never sent."""

import hashlib
from pathlib import Path
from typing import Annotated, Self

from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import Field

from lgmf_core.privacy.secure_aggregation.identity import Identity
from lgmf_core.support.serialisation import StoredFile
from lgmf_core.transport.invite import Invite
from lgmf_core.transport.routes import EnrolmentRequest


class SiteKeys(StoredFile):
    """The identity that partners pin, and the P-384 key that authenticates the node to Flower."""

    description = "a site's keys"
    remedy = "Restore it, or ask the coordinator to revoke this site and invite it again."

    identity_secret: Annotated[str, Field(pattern="^[0-9a-f]{64}$", repr=False)]
    node_secret: Annotated[str, Field(pattern="^[0-9a-f]{96}$", repr=False)]

    @classmethod
    def from_invite(cls, invite: Invite, state_directory: Path) -> Self:
        """Load the keys for `invite`, generating them on first use.

        They are written before enrolment, so a crash cannot waste the invite. Every invite has
        separate keys, so a site that is invited again does not reuse revoked ones.
        """
        digest = hashlib.sha256(b"lgmf/keys/" + invite.token.encode()).hexdigest()
        return cls.load_or_create(state_directory / "keys" / f"{invite.site}-{digest[:12]}.key")

    @classmethod
    def load_or_create(cls, path: Path) -> Self:
        if not path.exists():
            node_secret = ec.generate_private_key(ec.SECP384R1()).private_numbers().private_value
            keys = cls(
                identity_secret=Identity.generate().secret.hex(), node_secret=f"{node_secret:096x}"
            )
            keys.write(path)
        return cls.read(path)

    @property
    def identity(self) -> Identity:
        return Identity(bytes.fromhex(self.identity_secret))

    @property
    def node_key(self) -> ec.EllipticCurvePrivateKey:
        return ec.derive_private_key(int(self.node_secret, 16), ec.SECP384R1())

    def build_enrolment_request(self, invite: Invite) -> EnrolmentRequest:
        return EnrolmentRequest(
            token=invite.token, public_identity=self.identity.build_public_identity(invite.site)
        )
