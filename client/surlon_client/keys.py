"""A site's two private keys. They are made here and never leave."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from functools import cached_property
from typing import Self

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import Field, model_validator

from surlon.core.settings import Section
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.roster import Endorsement, EnrolmentRequest, Member
from surlon.service.documents import Document


class Secrets(Section):
    """One key to sign calls with, and one to derive masks from."""

    node_secret: str = Field(repr=False)
    mask_secret: str = Field(repr=False)

    @classmethod
    def generate(cls) -> Self:
        node = ec.generate_private_key(ec.SECP256R1()).private_numbers().private_value.to_bytes(32)
        mask = X25519PrivateKey.generate().private_bytes_raw()
        return cls(node_secret=b64encode(node).decode(), mask_secret=b64encode(mask).decode())

    @cached_property
    def node(self) -> ec.EllipticCurvePrivateKey:
        return ec.derive_private_key(int.from_bytes(b64decode(self.node_secret)), ec.SECP256R1())

    @cached_property
    def mask(self) -> X25519PrivateKey:
        return X25519PrivateKey.from_private_bytes(b64decode(self.mask_secret))

    def public(self, name: str) -> Member:
        return Member.of(name, self.node.public_key(), self.mask.public_key())

    @model_validator(mode="after")
    def _usable(self) -> Self:
        try:
            self.public("site")
        except ValueError:
            raise ValueError("the keys are damaged. Restore them from a backup.") from None
        return self


class SiteKeys(Secrets, Document):
    earlier: tuple[Secrets, ...] = Field((), exclude_if=lambda secrets: not secrets)
    """From before a renewal, the latest first. They are kept while the coordinator or an approval may need them."""

    @property
    def newest_first(self) -> tuple[Secrets, ...]:
        return Secrets(node_secret=self.node_secret, mask_secret=self.mask_secret), *self.earlier

    def renewed(self) -> Self:
        return self.generate().model_copy(update={"earlier": self.newest_first})

    def request(self, name: str) -> EnrolmentRequest:
        site = self.public(name)
        endorsements = tuple(Endorsement.of(site, keys.public(name), keys.node) for keys in self.earlier)
        return EnrolmentRequest(site=site, endorsements=endorsements)

    def mask_for(self, roster: Iterable[Member]) -> X25519PrivateKey:
        """The key with which this site stands in an approved roster."""
        for member in roster:
            for secrets in self.newest_first:
                if secrets.public(member.name) == member:
                    return secrets.mask
        raise Refusal(Code.ROSTER_CHANGED, "the study was approved with keys that this site no longer has")
