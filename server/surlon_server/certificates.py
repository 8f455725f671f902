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
from surlon.service.tls import trusting

_AUTHORITY = "surlon federation authority"
_AUTHORITY_LIFE = timedelta(days=20 * 365)
_CERTIFICATE_LIFE = timedelta(days=397)


def new_authority(earlier: str | None = None) -> str:
    """A certificate authority, as its certificate and its private key in one PEM text.

    An `earlier` authority signs the new one's key too, so sites that trust only that stay connected. Those link
    certificates follow the key. Their subject is their issuer, so they count against no path length.
    """
    key = ec.generate_private_key(ec.SECP256R1())

    def signed_by(issuer: ec.EllipticCurvePrivateKey) -> x509.Certificate:
        return _signed(_draft(_AUTHORITY, key, _AUTHORITY_LIFE, signs_certificates=True), issuer)

    links = _text(signed_by(_key(earlier))) + _links(earlier) if earlier else ""
    return _pem(signed_by(key), key) + links


def root(authority: str) -> str:
    """What sites are given to trust."""
    return _text(x509.load_pem_x509_certificate(authority.encode()))


def issue(authority: str, host: str) -> str:
    """A certificate for `host` and its new private key, in one PEM text."""
    subject: x509.GeneralName
    try:
        subject = x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        subject = x509.DNSName(host)
    key = ec.generate_private_key(ec.SECP256R1())
    draft = (
        _draft("surlon coordinator", key, _CERTIFICATE_LIFE, signs_certificates=False)
        .add_extension(x509.SubjectAlternativeName([subject]), critical=False)
        .add_extension(x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    return _pem(_signed(draft, _key(authority)), key) + _links(authority)


def expiry(pem: str) -> datetime:
    return x509.load_pem_x509_certificate(pem.encode()).not_valid_after_utc


def is_accepted(identity: str, ca: str, host: str) -> bool:
    try:
        require_accepted(identity, ca, host, "")
    except UserError:
        return False
    return True


def require_accepted(identity: str, ca: str, host: str, source: str, *, strictly: bool = True) -> None:
    """Shake hands in memory, as a site will, with the certificate chain and key in `identity`.

    A site on Python 3.13 or later checks `strictly`, whichever Python the coordinator has.
    """
    try:
        server_side, client_side = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), trusting(ca)
        client_side.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if strictly:
            client_side.verify_flags |= ssl.VERIFY_X509_STRICT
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
        if strictly:
            require_accepted(identity, ca, host, source, strictly=False)
            raise UserError(
                f"{source}: sites on Python 3.13 or later would refuse it: {error.verify_message}. "
                "Ask for a certificate chain that follows RFC 5280."
            ) from error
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


def _signed(draft: x509.CertificateBuilder, issuer: ec.EllipticCurvePrivateKey) -> x509.Certificate:
    identifier = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key())
    return draft.issuer_name(_name(_AUTHORITY)).add_extension(identifier, critical=False).sign(issuer, SHA256())


def _key(authority: str) -> ec.EllipticCurvePrivateKey:
    key = load_pem_private_key(authority.encode(), None)
    assert isinstance(key, ec.EllipticCurvePrivateKey)
    return key


def _links(authority: str) -> str:
    return "".join(map(_text, x509.load_pem_x509_certificates(authority.encode())[1:]))


def _text(certificate: x509.Certificate) -> str:
    return certificate.public_bytes(Encoding.PEM).decode()


def _pem(certificate: x509.Certificate, key: ec.EllipticCurvePrivateKey) -> str:
    return _text(certificate) + key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode()
