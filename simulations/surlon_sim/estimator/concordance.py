"""Harrell's concordance index of pooled patients, in O(n log n)."""

import numpy as np
from numpy.typing import NDArray

from surlon_sim.estimator.errors import InputError

_TIED_WITHIN = 1e-8


def concordance_index(event: NDArray[np.bool_], time: NDArray[np.float64], risk: NDArray[np.float64]) -> float:
    """The share of comparable pairs in which the earlier event has the higher risk. Tied risks count a half.

    An event is comparable with every later time, and with a censoring at its own.
    """
    exits = 2 * np.unique(time, return_inverse=True)[1] + ~event
    latest_first = np.argsort(-exits)
    outlived_by = np.searchsorted(-exits[latest_first], -exits[event])
    if not outlived_by.any():
        raise InputError("y has no comparable pair: nobody is followed beyond an event. Score more patients.")
    ascending = np.sort(risk)
    ranks = np.searchsorted(ascending, risk[latest_first])
    lower = _count_below(ranks, outlived_by, np.searchsorted(ascending, risk[event] - _TIED_WITHIN))
    not_higher = _count_below(ranks, outlived_by, np.searchsorted(ascending, risk[event] + _TIED_WITHIN, "right"))
    return (lower + not_higher) / (2 * int(outlived_by.sum()))


def _count_below(ranks: NDArray[np.int64], lengths: NDArray[np.int64], limits: NDArray[np.int64]) -> int:
    """Σ_i #{j < lengths[i] : ranks[j] < limits[i]}, with a wavelet matrix: one pass for each bit, from the highest."""
    total, ranges = 0, np.stack([np.zeros_like(lengths), lengths])
    for bit in reversed(range(len(ranks).bit_length())):
        is_one, limit_is_one = (ranks >> bit) & 1 == 1, (limits >> bit) & 1 == 1
        zeros = np.concatenate([[0], np.cumsum(~is_one)])
        before = zeros[ranges]
        total += int((before[1] - before[0])[limit_is_one].sum())
        # Each range follows the ranks that agree with its limit so far.
        ranges = np.where(limit_is_one, zeros[-1] + ranges - before, before)
        ranks = np.concatenate([ranks[~is_one], ranks[is_one]])
    return total
