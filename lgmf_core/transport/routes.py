"""The two routes that LGMF adds to Flower's Fleet API, and the limits on every request."""

from enum import StrEnum
from importlib.metadata import version
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from lgmf_core.privacy.secure_aggregation.identity import PublicIdentity
from lgmf_core.protocol.accountant_state import PriorStudyAccount
from lgmf_core.transport.invite import SiteName

# The paths are fixed, so that a site of any release gets a version error and not a 404.
STUDY_OFFER_ROUTE = "/v1/lgmf/prospectus"
ENROLMENT_ROUTE = "/v1/lgmf/enrol"

# Releases that differ only in their patch number are compatible.
VERSION = ".".join(version("lgmf").split(".")[:2])
VERSION_HEADER = "lgmf-version"

MAX_MESSAGE_BYTES = 128 * 2**20
MAX_CONTROL_REQUEST_BYTES = 16 * 2**10

# Proxies commonly close a connection that has been idle for 30 or 60 seconds.
LONG_POLL_SECONDS = 15.0
HEARTBEAT_SECONDS = 4.0

# Flower's own SuperNodes never enrol, so the coordinator queries each for its public identity.
IDENTITY_ACTION = "identity"


class WireModel(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class EnrolmentRequest(WireModel):
    """The request body of both LGMF routes. The site's node key is in the signed headers."""

    token: str
    public_identity: PublicIdentity


class EnrolmentResponse(WireModel):
    """The study that the coordinator offers to a site.

    Attributes:
        study_id: The coordinator's random ID for the study.
        study: The study's settings.
        partners: Each other site's public identity, or None until that site enrols.
        participation_status: "deferred" if the study began without the site, and "delivered" once
            the site has the model.
        prior_accounts: The site's spending on earlier studies, in case its state directory was
            restored from an older backup.
    """

    study_id: str
    study: dict[str, Any]
    partners: dict[SiteName, PublicIdentity | None]
    participation_status: Literal["member", "deferred", "delivered"] = "member"
    prior_accounts: tuple[PriorStudyAccount, ...] = ()


class RejectionReason(StrEnum):
    """Why the coordinator rejected a request. Other releases parse these values."""

    NO_ROUTE = "no such route"
    OVERSIZED = "oversized body"
    MALFORMED = "malformed request"
    UNSIGNED = "missing or false signature"
    VERSION = "different version"
    CLOCK = "wrong clock"
    UNKNOWN_KEY = "unknown key"
    REVOKED = "revoked key"
    UNKNOWN_INVITE = "unknown invite"
    USED_INVITE = "invite already used"
    EXPIRED_INVITE = "expired invite"
    INACTIVE = "node not active"
    UNEXPECTED_REPLY = "late or repeated reply"
    WRONG_SENDER = "reply in another's name"


class Rejection(WireModel):
    """The body of every rejection, with the server's version and Unix time for diagnosis."""

    model_config = ConfigDict(extra="ignore")  # Other versions must be able to read it.

    reason: RejectionReason
    version: str
    time: float


class RejectedError(Exception):
    def __init__(self, reason: RejectionReason) -> None:
        super().__init__(reason)
        self.reason = reason
