"""A site's two private keys. They are made here and never leave."""

from base64 import b64decode, b64encode
from functools import cached_property
from typing import Self

from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from pydantic import Field, model_validator

from surlon.protocol.roster import Member
from surlon.service.documents import Document


class SiteKeys(Document):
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
            raise ValueError("the keys are damaged. Make a new site with `surlon site init`, and enrol it.") from None
        return self
