"""The file that lets one site join one federation."""

import hashlib
from typing import Annotated

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import AwareDatetime, Field, field_validator

from lgmf_core.support.serialisation import StoredFile

# A site name is used as a file name, and is printed on other sites' terminals.
SITE_NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9_.-]{0,63}"
SiteName = Annotated[str, Field(pattern=f"^{SITE_NAME_PATTERN}$")]


class Invite(StoredFile):
    """The coordinator's address, its CA certificate in PEM form, and a single-use token."""

    description = "an invite"
    remedy = "Ask the coordinator for your site's .invite file."

    site: SiteName
    partners: list[SiteName]
    address: str
    ca_certificate: Annotated[str, Field(alias="authority")]
    token: str
    expires_at: Annotated[AwareDatetime, Field(alias="expires")]

    @field_validator("ca_certificate")
    @classmethod
    def _check_certificate(cls, ca_certificate: str) -> str:
        x509.load_pem_x509_certificate(ca_certificate.encode())
        return ca_certificate


def compute_ca_fingerprint(ca_certificate: str) -> str:
    """Return a federation's ID: 128 bits of its CA certificate's SHA-256, for comparing by eye."""
    certificate = x509.load_pem_x509_certificate(ca_certificate.encode())
    return hashlib.sha256(certificate.public_bytes(Encoding.DER)).digest()[:16].hex("-", 2)
