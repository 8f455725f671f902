from fractions import Fraction
from functools import reduce

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from surlon.protocol import fixed_point
from surlon.protocol.codes import Code, Refusal
from surlon.protocol.masks import Masks


def masks_for(sites):
    keys = {f"site {index}": X25519PrivateKey.generate() for index in range(sites)}
    return [Masks(name, key, {other: k.public_key() for other, k in keys.items()}) for name, key in keys.items()]


def total(parts):
    return fixed_point.decode(reduce(fixed_point.add, parts), len(parts))


@st.composite
def answers(draw):
    wide, sites = draw(st.booleans()), draw(st.integers(1, 5))
    limit = 0.999 * 2.0 ** (63 if wide else 31) / sites
    values = st.floats(-limit, limit) | st.floats(-2, 2) | st.floats(-1e-9, 1e-9)
    return wide, draw(arrays(np.float64, (sites, 6), elements=values))


@given(answers())
def test_a_masked_sum_equals_the_sum_in_whole_numbers(case):
    wide, values = case
    scale = 2 ** (64 if wide else 32)
    expected = [float(Fraction(sum(round(Fraction(v) * scale) for v in column), scale)) for column in values.T]
    plain = [fixed_point.encode(row, wide, len(values)) for row in values]
    masked = [masks.cover(words, b"binding") for masks, words in zip(masks_for(len(values)), plain, strict=True)]
    np.testing.assert_allclose(total(plain), expected, rtol=3e-16, atol=0)
    np.testing.assert_array_equal(total(masked), total(plain))


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("sites", [1, 2, 3, 7, 1000])
def test_nothing_that_a_site_accepts_can_wrap_the_sum(wide, sign, sites):
    accepted, refused = 0.0, 2.0**64
    while (middle := (accepted + refused) / 2) not in (accepted, refused):
        try:
            fixed_point.encode(np.array([sign * middle]), wide, sites)
            accepted = middle
        except Refusal as refusal:
            assert refusal.code is Code.OVERFLOW
            refused = middle
    assert accepted > 0.999 * 2.0 ** (63 if wide else 31) / sites
    largest = total([fixed_point.encode(np.array([sign * accepted]), wide, sites)] * sites)
    assert largest == pytest.approx([sign * accepted * sites], rel=1e-15)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_refused(value):
    with pytest.raises(Refusal) as refusal:
        fixed_point.encode(np.array([0, value, 1]), False, 3)
    assert refusal.value.code is Code.NON_FINITE


@pytest.mark.parametrize("wide", [False, True])
def test_every_bit_of_a_masked_answer_is_as_often_set_as_not(wide):
    zeros = fixed_point.encode(np.zeros(4000), wide, 3)
    for masks in masks_for(3):
        bits = np.unpackbits(masks.cover(zeros, b"binding").view(np.uint8), axis=1)
        assert np.abs(bits.mean(axis=0) - 0.5).max() < 0.06


@pytest.mark.parametrize("wide", [False, True])
def test_masks_that_do_not_cancel_are_an_error_and_never_a_wrong_sum(wide):
    words, (first, second, third) = fixed_point.encode(np.ones(3), wide, 3), masks_for(3)
    for parts in (
        [first.cover(words, b"a"), second.cover(words, b"a")],
        [first.cover(words, b"a"), second.cover(words, b"a"), third.cover(words, b"b")],
        [first.cover(words, b"a"), second.cover(words, b"a"), masks_for(3)[2].cover(words, b"a")],
    ):
        with pytest.raises(ValueError, match="did not cancel"):
            total(parts)
