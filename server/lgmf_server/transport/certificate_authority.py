"""The federation's private certificate authority (CA), which signs only the coordinator's key."""

import secrets
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from lgmf_core.support.errors import LgmfError
from lgmf_core.support.storage import write_atomically
from lgmf_core.transport.address import Address

CA_LIFETIME = timedelta(days=3650)
SERVER_CERTIFICATE_LIFETIME = timedelta(days=365)
CLOCK_SKEW_MARGIN = timedelta(days=1)


class CertificateAuthority:
    def __init__(self, directory: Path) -> None:
        self._certificate_file = directory / "authority.pem"
        self._key_file = directory / "authority.key"
        self._server_chain_file = directory / "coordinator.key"

    def create_root_certificate(self) -> None:
        key = ec.generate_private_key(ec.SECP256R1())
        name = _build_x509_name(f"LGMF federation {secrets.token_hex(4)}")
        certificate = (
            _start_certificate(name, key, CA_LIFETIME, is_ca=True)
            .issuer_name(name)
            .sign(key, hashes.SHA256())
        )
        write_atomically(self._key_file, _encode_private_key(key), private=True)
        write_atomically(
            self._certificate_file, certificate.public_bytes(serialization.Encoding.PEM)
        )

    @property
    def certificate(self) -> str:
        return self._certificate_file.read_text(encoding="ascii")

    def create_server_context(self, address: Address) -> ssl.SSLContext:
        """Issue a new certificate for `address`. Every start does so, so none needs renewal."""
        try:
            ca_certificate = x509.load_pem_x509_certificate(self._certificate_file.read_bytes())
            ca_key = serialization.load_pem_private_key(self._key_file.read_bytes(), None)
        except ValueError:
            raise LgmfError(
                f"{self._key_file.parent}: the CA's files are damaged. Restore them from a backup."
            ) from None
        assert isinstance(ca_key, ec.EllipticCurvePrivateKey)
        key = ec.generate_private_key(ec.SECP256R1())
        host = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
        issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
        certificate = (
            _start_certificate(
                _build_x509_name("LGMF coordinator"),
                key,
                SERVER_CERTIFICATE_LIFETIME,
                is_ca=False,
            )
            .issuer_name(ca_certificate.subject)
            .add_extension(issuer, critical=False)
            .add_extension(x509.SubjectAlternativeName([host]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .sign(ca_key, hashes.SHA256())
        )
        chain = _encode_private_key(key) + certificate.public_bytes(serialization.Encoding.PEM)
        write_atomically(self._server_chain_file, chain, private=True)

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.load_cert_chain(self._server_chain_file)
        return context


def _start_certificate(
    name: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    lifetime: timedelta,
    *,
    is_ca: bool,
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    constraints = x509.BasicConstraints(is_ca, 0 if is_ca else None)
    usage = x509.KeyUsage(
        digital_signature=not is_ca,
        key_cert_sign=is_ca,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - CLOCK_SKEW_MARGIN)
        .not_valid_after(now + lifetime)
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _build_x509_name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])


def _encode_private_key(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
