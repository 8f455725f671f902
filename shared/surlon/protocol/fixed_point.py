"""Sums in two's-complement fixed point, which are exact and so let masks cancel.

Numbers are rows of 64-bit words, least significant first: one word with 32 fractional bits, or two with 64.
"""

import math

import numpy as np
from numpy.typing import NDArray

from surlon.protocol.codes import Code, Refusal

Words = NDArray[np.uint64]
WORD = np.dtype("<u8")


def words_per_number(wide: bool) -> int:
    return 2 if wide else 1


def encoded_size(count: int, wide: bool) -> int:
    """The bytes that `count` values take, with the check number."""
    return (count + 1) * words_per_number(wide) * WORD.itemsize


def encode(values: NDArray[np.float64], wide: bool, sites: int) -> Words:
    """One site's values, followed by a check number of 1 that shows whether the masks cancelled.

    Wrap-around cannot be seen in a sum, so each site keeps within its share of the range.
    """
    flat = np.empty(values.size + 1)
    flat[:-1], flat[-1] = values.ravel(), 1
    size = np.abs(flat)
    if not math.isfinite(largest := float(size.max())):
        raise Refusal(Code.NON_FINITE)
    if largest > (2 ** (63 if wide else 31) - 2**12) // sites:
        raise Refusal(Code.OVERFLOW)
    if not wide:
        flat *= 2.0**32
        return np.rint(flat, out=flat).astype("<i8").view(WORD)[:, None]
    parts = np.empty((len(flat), 2))
    np.modf(size, parts[:, 0], parts[:, 1])
    parts[:, 0] *= 2.0**64
    words = np.rint(parts, out=parts).astype(WORD)
    if (negative := flat < 0).any():
        words[negative] = negate(words[negative])
    return words


def decode(total: Words, sites: int) -> NDArray[np.float64]:
    """The values in a sum over `sites` encodings. Raises `ValueError` if the check number is wrong."""
    if total.shape[1] == 1:
        values = total[:, 0].view("<i8") * 2.0**-32
    else:
        negative = total[:, 1].view("<i8") < 0
        magnitude = np.where(negative[:, None], negate(total), total)
        values = np.where(negative, -1.0, 1.0) * (magnitude[:, 1] + magnitude[:, 0] * 2.0**-64)
    if values[-1] != sites:
        raise ValueError("the masks did not cancel")
    return values[:-1]


def from_bytes(data: bytes, wide: bool) -> Words:
    return np.frombuffer(data, WORD).reshape(-1, words_per_number(wide))


def add(left: Words, right: Words) -> Words:
    total = left + right
    if total.shape[1] == 2:
        total[:, 1] += total[:, 0] < left[:, 0]
    return total


def negate(words: Words) -> Words:
    negative = -words
    if words.shape[1] == 2:
        negative[:, 1] -= words[:, 0] != 0
    return negative
