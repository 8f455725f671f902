"""How much the linear score and the network each count, from their out-of-fold loss (stacking: Wolpert, 1992)."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.interpolate import RectBivariateSpline

from surlon.questions.out_of_fold import STACKING_WEIGHTS, StackingLoss

Floats = NDArray[np.float64]

_FINE = np.linspace(STACKING_WEIGHTS[0], STACKING_WEIGHTS[-1], 76)
# Normal priors, which decide where events are few: the two weights add up to about 1, and the linear score leads.
_TOTAL, _TOTAL_SPREAD = 1.05, 0.15
_LEAD, _LEAD_SPREAD = 0.2, 0.6
_EVIDENCE = 2.0
"""In log likelihood. A network that gains less over equal risks has learnt nothing, or was lucky in its step."""


class Stack(NamedTuple):
    linear: float
    network: float
    share: float
    """The network's part of the variance of the validation patients' scores."""
    learnt: bool
    """Whether the network alone does better than chance."""

    @classmethod
    def of_one(cls, *, has_linear: bool) -> "Stack":
        """The linear score alone if there is one, and otherwise the network as it is."""
        return cls(1, 0, 0, learnt=False) if has_linear else cls(0, 1, 1, learnt=False)


def stack(answer: Floats, terms_for_an_event: float, *, has_linear: bool) -> Stack:
    """The most probable weights, given a `StackingLoss`. An event has a term at each landmark before it."""
    totals, products = StackingLoss.split(answer)
    spline = RectBivariateSpline(STACKING_WEIGHTS, STACKING_WEIGHTS, totals.profiled.sum(0) / terms_for_an_event)
    loss, linear, network = spline(_FINE, _FINE), _FINE[:, None] * has_linear, _FINE
    learnt = bool(loss[0, 0] - loss[0].min() > _EVIDENCE)
    loss += ((linear + network - _TOTAL) / _TOTAL_SPREAD) ** 2 / 2
    loss += ((linear - network - _LEAD) / _LEAD_SPREAD) ** 2 / 2 * (has_linear and learnt)
    if has_linear and not learnt:
        loss = loss[:, :1]
    weights = _FINE[list(np.unravel_index(loss.round(6).argmin(), loss.shape))]
    sums = products[:, 0, 1:]
    covariance = (products[:, 1:, 1:] - sums[:, None] * sums[..., None] / np.maximum(products[:, :1, :1], 1)).sum(0)
    parts = weights * (covariance @ weights)
    share = float(np.clip(parts[1] / max(parts.sum(), 1e-300), 0, 1))
    return Stack(round(float(weights[0]), 2), round(float(weights[1]), 2), share, learnt)
