"""Two cause-specific hazards, joined into each cause's cumulative incidence."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.survival.forecast import Curves, Forecast

_NUMBERS_IN_A_BLOCK = 2**18


def with_competing(event: Forecast, competing: Forecast, jumps: Sequence[tuple[NDArray[np.bool_], Floats]]) -> Forecast:
    """The forecast of both causes, from each one's as if the other did not exist.

    `jumps` divides the patients into groups, each with the ascending times at which their hazards may jump.
    """

    def incidence(horizons: Floats) -> Floats:
        risk = np.empty((len(event.score), len(horizons)))
        for rows, times in jumps:
            risk[rows] = cumulative_incidence(event.survival, competing.survival, times, horizons)[rows]
        return risk

    return Forecast(event.score, lambda horizons: event.survival(horizons) * competing.survival(horizons), incidence)


def cumulative_incidence(event: Curves, competing: Curves, jumps: Floats, horizons: Floats) -> Floats:
    """(n, h) F(t) = Σ_{t_k ≤ t} (S(t_{k−1}) − S(t_k)) · ΔH₁(t_k) / (ΔH₁(t_k) + ΔH₂(t_k)), with S = exp(−H₁ − H₂).

    `event` and `competing` give exp(−H₁) and exp(−H₂). Each fall in S is shared out between the causes, so the two
    incidences and S add up to 1. This is Aalen and Johansen's estimator as R's `survfit` gives it for a Cox model.

    Examples:
        >>> def constant(rate):
        ...     return lambda horizons: np.exp(-rate * horizons)[None]
        >>> cumulative_incidence(constant(1), constant(3), np.array([1.0]), np.array([50.0])).round(2).tolist()
        [[0.25]]
    """

    def hazards(times: Floats) -> Floats:
        return -np.log(np.maximum([event(times), competing(times)], np.finfo(np.float64).tiny))

    ends, jumps = hazards(horizons), jumps[jumps < horizons.max(initial=0)]
    passed, patients = np.searchsorted(jumps, horizons), ends.shape[1]
    latest, so_far, risk = np.zeros((2, patients, 1)), np.zeros((patients, 1)), np.empty(ends.shape[1:])
    size = max(_NUMBERS_IN_A_BLOCK // max(patients, 1), 16)
    for first in range(0, len(jumps) + 1, size):
        steps = np.concatenate([latest, hazards(jumps[first : first + size])], axis=2)
        by_step = np.hstack([so_far, _gain(steps[..., :-1], steps[..., 1:])]).cumsum(axis=1)
        own = (first <= passed) & (passed < first + size)
        at = passed[own] - first
        risk[:, own] = by_step[:, at] + _gain(steps[..., at], ends[..., own])
        latest, so_far = steps[..., -1:], by_step[:, -1:]
    return risk


def _gain(before: Floats, after: Floats) -> Floats:
    """The event's incidence between two times, from both causes' cumulative hazards at each."""
    own, other = np.maximum(after - before, 0)
    both = own + other
    return np.exp(-before.sum(0)) * -np.expm1(-both) * np.divide(own, both, out=np.zeros_like(own), where=both > 0)
