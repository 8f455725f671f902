"""Pairwise masks: each pair of sites derives a stream that one adds and the other subtracts."""

from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from surlon.protocol import fixed_point
from surlon.protocol.fixed_point import Words


class Masks:
    def __init__(self, site: str, key: X25519PrivateKey, roster: Mapping[str, X25519PublicKey]) -> None:
        self._pairs = [(site < other, key.exchange(public)) for other, public in roster.items() if other != site]

    def cover(self, words: Words, binding: bytes) -> Words:
        """`words` under this site's mask. The masks cancel only if every site used the same `binding`."""
        zeros = bytes(words.nbytes)
        for adds, secret in self._pairs:
            key = HKDF(SHA256(), 32, salt=b"surlon pairwise mask", info=binding).derive(secret)
            # Each key makes one stream only, so the nonce may be constant.
            stream = Cipher(ChaCha20(key, bytes(16)), None).encryptor().update(zeros)
            mask = fixed_point.from_bytes(stream, wide=words.shape[1] == 2)
            words = fixed_point.add(words, mask if adds else fixed_point.negate(mask))
        return words
