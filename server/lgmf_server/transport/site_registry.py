"""The registry of invited, enrolled and revoked sites."""

import hashlib
import re
import secrets
from datetime import UTC, datetime
from typing import Annotated

from pydantic import AwareDatetime, BaseModel, Field

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.support.errors import LgmfError
from lgmf_core.support.serialisation import STORED_BY_ALIAS, StoredFile
from lgmf_core.transport.invite import SITE_NAME_PATTERN
from lgmf_core.transport.routes import EnrolmentRequest, RejectedError, RejectionReason


class SiteRegistration(BaseModel):
    """One site's enrolment record. Only the token's digest is stored, so it is no credential."""

    model_config = STORED_BY_ALIAS

    token_digest: str
    expires_at: Annotated[AwareDatetime, Field(alias="expires")]
    node_key: str | None = None
    public_identity: Annotated[PublicIdentity | None, Field(alias="card")] = None
    is_revoked: Annotated[bool, Field(alias="revoked")] = False

    @property
    def is_expired(self) -> bool:
        return self.public_identity is None and self.expires_at <= datetime.now(UTC)


class SiteRegistry(StoredFile):
    """The content of roster.json: the coordinator's addresses and each site's registration."""

    description = "a federation's site registry"

    address: str
    bind: str | None = None
    registrations: Annotated[dict[str, SiteRegistration], Field(alias="seats")] = Field(
        default_factory=dict
    )
    revoked_keys: list[str] = Field(default_factory=list)

    @property
    def expected_sites(self) -> dict[str, PublicIdentity | None]:
        """The public identity of each enrolled site, and None for each that can still enrol."""
        return {
            name: registration.public_identity
            for name, registration in self.registrations.items()
            if not registration.is_revoked and not registration.is_expired
        }

    def invite_site(self, name: str, expires_at: datetime) -> str:
        """Return a new token for `name`. Any previous token becomes invalid."""
        if not re.fullmatch(SITE_NAME_PATTERN, name):
            raise LgmfError(
                f"{name!r} is not a valid site name. Use up to 64 letters, digits, dots, hyphens "
                "and underscores, and start with a letter or digit."
            )
        for other in self.registrations:
            if other != name and other.lower() == name.lower():
                raise LgmfError(f"{name!r} and {other!r} differ only in case. Pick another name.")
        if self.expected_sites.get(name):
            raise LgmfError(f"{name} has already enrolled. To replace its keys, revoke it first.")
        token = secrets.token_urlsafe(32)
        self.registrations[name] = SiteRegistration(
            token_digest=_hash_token(token), expires_at=expires_at
        )
        return token

    def revoke_site(self, name: str) -> None:
        if name not in self.registrations:
            raise LgmfError(
                f"No site is named {name!r}. Name one of {', '.join(self.registrations)}."
            )
        registration = self.registrations[name]
        if registration.node_key and not registration.is_revoked:
            self.revoked_keys.append(registration.node_key)
        registration.is_revoked = True

    def get_site_name(self, node_key: str) -> str:
        """Return the name of the enrolled site that holds `node_key`."""
        if node_key in self.revoked_keys:
            raise RejectedError(RejectionReason.REVOKED)
        for name, registration in self.registrations.items():
            if registration.node_key == node_key:
                return name
        raise RejectedError(RejectionReason.UNKNOWN_KEY)

    def authorise_enrolment(self, request: EnrolmentRequest, node_key: str) -> SiteRegistration:
        """Return the caller's registration, without changing it.

        Raises:
            RejectedError: Unless the caller has enrolled with these keys or holds a valid invite.
        """
        if node_key in self.revoked_keys:
            raise RejectedError(RejectionReason.REVOKED)
        identity, token_digest = request.public_identity, _hash_token(request.token)
        registration = self.registrations.get(identity.name)
        if (
            registration
            and registration.node_key == node_key
            and registration.public_identity == identity
        ):
            return registration
        if not registration or not secrets.compare_digest(registration.token_digest, token_digest):
            raise RejectedError(RejectionReason.UNKNOWN_INVITE)
        if registration.is_revoked:
            raise RejectedError(RejectionReason.REVOKED)
        if registration.public_identity:
            raise RejectedError(RejectionReason.USED_INVITE)
        if registration.is_expired:
            raise RejectedError(RejectionReason.EXPIRED_INVITE)
        if any(other.node_key == node_key for other in self.registrations.values()):
            raise RejectedError(RejectionReason.MALFORMED)  # A key identifies one site.
        return registration


def _hash_token(token: str) -> str:
    return hashlib.sha256(token.encode()).hexdigest()
