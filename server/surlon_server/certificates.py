"""The coordinator's TLS certificate: from its own authority, or the institution's."""

import ipaddress
import ssl
import tempfile
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key

from surlon.core.errors import UserError

_AUTHORITY_LIFE = timedelta(days=20 * 365)
_CERTIFICATE_LIFE = timedelta(days=397)


def new_authority() -> str:
    """A certificate authority, as its certificate and its private key in one PEM text."""
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _draft("surlon federation authority", key, _AUTHORITY_LIFE, signs_certificates=True)
        .issuer_name(_name("surlon federation authority"))
        .sign(key, SHA256())
    )
    return _pem(certificate, key)


def issue(authority: str, host: str) -> str:
    """A certificate for `host` and its new private key, in one PEM text."""
    issuer = x509.load_pem_x509_certificate(authority.encode())
    issuer_key = load_pem_private_key(authority.encode(), None)
    assert isinstance(issuer_key, ec.EllipticCurvePrivateKey)
    subject: x509.GeneralName
    try:
        subject = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    key = ec.generate_private_key(ec.SECP256R1())
    certificate = (
        _draft("surlon coordinator", key, _CERTIFICATE_LIFE, signs_certificates=False)
        .issuer_name(issuer.subject)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()), critical=False)
        .sign(issuer_key, SHA256())
    )
    return _pem(certificate, key)


def expiry(pem: str) -> datetime:
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc


def require_accepted(identity: str, ca: str, host: str, source: str) -> None:
    """Shake hands in memory, as a site will, with the certificate chain and key in `identity`."""
    try:
        server_side, client_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.create_default_context(cadata=ca)
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.write(identity)
            file.flush()
            server_side.load_cert_chain(file.name, password=lambda: b"")
        up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
        ends = client_side.wrap_bio(down, up, server_hostname=host), server_side.wrap_bio(up, down, server_side=True)
        for end in ends * 3:
            with suppress(ssl.SSLWantReadError):
                end.do_handshake()
    except ssl.SSLCertVerificationError as error:
        raise UserError(
            f"{source}: the sites would refuse it for {host}: {error.verify_message}. "
            "Give the certificate with its intermediates, and in --ca the root that signed them."
        ) from error
    except ssl.SSLError as error:
        raise UserError(f"{source}: give a PEM certificate and its own unencrypted PEM key ({error}).") from error


def _name(common_name: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, common_name)])


def _draft(
    name: str, key: ec.EllipticCurvePrivateKey, life: timedelta, *, signs_certificates: bool
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    usage = x509.KeyUsage(
        digital_signature=not signs_certificates,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(_name(name))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + life)
        .add_extension(x509.BasicConstraints(signs_certificates, 0 if signs_certificates else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def _pem(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> str:
    private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return (certificate.public_bytes(Encoding.PEM) + private).decode()
