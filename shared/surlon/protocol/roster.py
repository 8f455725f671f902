"""Who takes part: a site's request.json, the coordinator's federation.json, and a study's roster."""

import hashlib
import ipaddress
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from typing import Annotated, Self

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, PublicFormat
from pydantic import AfterValidator, Field, field_validator, model_validator

from surlon.core.errors import UserError
from surlon.core.settings import Section
from surlon.protocol.messages import PROTOCOL_VERSION
from surlon.service.documents import Document
from surlon.service.monitoring import Port, address
from surlon.study.federation import SiteName

FEWEST_SITES_TO_HIDE_AMONG = 3
"""Of two sites, each can subtract its own answer from the sum."""
REVOKED = "This surlon site has been revoked."
"""What the coordinator answers to a call with revoked keys."""


def _host(name: str) -> str:
    try:
        return str(ipaddress.ip_address(name.partition("%")[0]))
    except ValueError:
        label = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
        if len(name) > 253 or not re.fullmatch(rf"({label}\.)*(?![0-9]+$){label}", name):
            raise ValueError("give a DNS name or an IP address, without https:// or a port.") from None
        return name.lower()


Host = Annotated[str, AfterValidator(_host)]


class Member(Section):
    """A site's name and public keys, in base64."""

    name: SiteName
    node_key: str
    """A P-256 point. The site signs its calls to the SuperLink with it."""
    mask_key: str
    """An X25519 key, from which each other site derives the masks that it shares with this one."""

    @classmethod
    def of(cls, name: str, node: ec.EllipticCurvePublicKey, mask: X25519PublicKey) -> "Member":
        point = node.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
        return Member(
            name=name, node_key=b64encode(point).decode(), mask_key=b64encode(mask.public_bytes_raw()).decode()
        )

    @property
    def node_public(self) -> ec.EllipticCurvePublicKey:
        return ec.EllipticCurvePublicKey.from_encoded_point(ec.SECP256R1(), b64decode(self.node_key))

    @property
    def node_pem(self) -> bytes:
        """The form in which Flower knows a node."""
        return self.node_public.public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo)

    @property
    def mask_public(self) -> X25519PublicKey:
        return X25519PublicKey.from_public_bytes(b64decode(self.mask_key))

    @property
    def fingerprint(self) -> str:
        return _readable(roster_hash([self]))

    def shares_a_key_with(self, other: "Member") -> bool:
        return self.node_key == other.node_key or self.mask_key == other.mask_key

    @model_validator(mode="after")
    def _usable_keys(self) -> Self:
        try:
            # The exchange fails for a key that would give every partner the same secret.
            X25519PrivateKey.generate().exchange(self.mask_public)
            point = self.node_public.public_bytes(Encoding.X962, PublicFormat.CompressedPoint)
            written = b64encode(point).decode(), b64encode(self.mask_public.public_bytes_raw()).decode()
        except ValueError:
            written = None
        if written != (self.node_key, self.mask_key):
            raise ValueError(f"the keys of {self.name} are damaged. Get a new copy of the file.")
        return self


class _ProtocolDocument(Document):
    protocol: int = PROTOCOL_VERSION

    @field_validator("protocol")
    @classmethod
    def _same_protocol(cls, protocol: int) -> int:
        if protocol != PROTOCOL_VERSION:
            raise ValueError(f"it is {protocol}, and this surlon speaks {PROTOCOL_VERSION}. Install the same release.")
        return protocol


class Endorsement(Section):
    """A site's earlier keys, and their signature on its new ones: both are kept in one folder, with one ledger."""

    earlier: Member
    signature: str

    @classmethod
    def of(cls, site: Member, earlier: Member, key: ec.EllipticCurvePrivateKey) -> "Endorsement":
        signature = key.sign(_succession(site, earlier), ec.ECDSA(SHA256()))
        return Endorsement(earlier=earlier, signature=b64encode(signature).decode())

    def holds_for(self, site: Member) -> bool:
        try:
            signed = _succession(site, self.earlier)
            self.earlier.node_public.verify(b64decode(self.signature), signed, ec.ECDSA(SHA256()))
        except (InvalidSignature, ValueError):
            return False
        return True


def _succession(site: Member, earlier: Member) -> bytes:
    return f"surlon site {roster_hash([site])} succeeds {roster_hash([earlier])}".encode()


class EnrolmentRequest(_ProtocolDocument):
    site: Member
    endorsements: tuple[Endorsement, ...] = Field((), exclude_if=lambda endorsements: not endorsements)

    @model_validator(mode="after")
    def _truly_endorsed(self) -> Self:
        if not all(endorsement.holds_for(self.site) for endorsement in self.endorsements):
            raise ValueError(f"the earlier keys of {self.site.name} did not sign these. Get a new copy of the file.")
        return self


class FederationFile(_ProtocolDocument):
    host: Host
    port: Port
    ca: str
    """The PEM certificates that vouch for the coordinator."""
    sites: tuple[Member, ...] = ()
    """In the order of their enrolment."""
    revoked: tuple[Member, ...] = ()
    replaced: tuple[Member, ...] = Field((), exclude_if=lambda members: not members)
    """The earlier keys of sites that have renewed theirs. They open no connection, and serve only to finish the
    studies that were approved with them. Left out while empty, so that a file from 0.1.0 keeps its fingerprint."""

    @field_validator("ca")
    @classmethod
    def _only_certificates(cls, pem: str) -> str:
        try:
            certificates = x509.load_pem_x509_certificates(pem.encode())
        except ValueError:
            raise ValueError("it holds no PEM certificate.") from None
        # Written anew, so that a private key in the same PEM file is not passed on.
        return "".join(certificate.public_bytes(Encoding.PEM).decode() for certificate in certificates)

    @model_validator(mode="after")
    def _distinct_sites(self) -> Self:
        for values in zip(*((s.name.casefold(), s.node_key, s.mask_key) for s in self.sites), strict=True):
            if len(set(values)) < len(values):
                raise ValueError("two sites have the same name or the same key.")
        return self

    @property
    def address(self) -> str:
        return address(self.host, self.port)

    @property
    def fingerprint(self) -> str:
        return _readable(hashlib.sha256(self.model_dump_json().encode()).hexdigest())

    def vouches_for(self, member: Member) -> bool:
        """Whether a study that was approved with these keys may go on."""
        return member in self.sites or member in self.replaced

    def roster(self, names: Sequence[str]) -> tuple[Member, ...]:
        """The sites that a study names, or all if it names none, in the order of their names."""
        enrolled = {site.name: site for site in self.sites}
        for name in names:
            if name not in enrolled:
                state = "has been revoked" if any(site.name == name for site in self.revoked) else "is not enrolled"
                raise UserError(
                    f"[federation] sites: '{name}' {state}. federation.json lists: {', '.join(enrolled) or 'no site'}."
                )
        return tuple(enrolled[name] for name in sorted(names or enrolled))


def roster_hash(members: Iterable[Member]) -> str:
    rows = sorted((member.name, member.node_key, member.mask_key) for member in members)
    return hashlib.sha256(json.dumps(rows).encode()).hexdigest()


def _readable(digest: str) -> str:
    """160 bits of a hash, in groups that can be read over the telephone."""
    return " ".join(digest[start : start + 4] for start in range(0, 40, 4))
