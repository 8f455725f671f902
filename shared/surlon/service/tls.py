"""How the coordinator's certificate is checked, and when either end warns that it will expire."""

import ssl
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta

from cryptography import x509

CERTIFICATE_NOTICE = timedelta(days=30)
AUTHORITY_NOTICE = timedelta(days=180)
"""Longer, because every site must join again before then."""


def trusting(ca: str) -> ssl.SSLContext:
    """A client's context that trusts only the PEM certificates in `ca`."""
    context = ssl.create_default_context(cadata=ca)
    # As from Python 3.13 on. Without it, an issuing authority that one site accepts is refused by another.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    return context


def authority_expiry(ca: str) -> datetime:
    """When the last of the certificates in `ca` expires."""
    return max(certificate.not_valid_after_utc for certificate in x509.load_pem_x509_certificates(ca.encode()))


def expiry_warning(what: str, expires: datetime, notice: timedelta, remedy: str) -> Iterator[str]:
    """A warning, from `notice` before `expires` on."""
    if (left := expires - datetime.now(UTC)) < notice:
        yield f"{what} {'expires' if left > timedelta() else 'expired'} on {expires:%Y-%m-%d}. {remedy}"
