"""How much the linear score and the network each count, from their out-of-fold loss (stacking: Wolpert, 1992)."""

from typing import NamedTuple

import numpy as np
from scipy.interpolate import RectBivariateSpline

from surlon.core.arrays import Floats
from surlon.questions.out_of_fold import STACKING_WEIGHTS, StackingLoss

_FINE = np.linspace(STACKING_WEIGHTS[0], STACKING_WEIGHTS[-1], 76)
# Normal priors, which decide where events are few: the two weights add up to about 1, and the linear score leads.
_TOTAL, _TOTAL_SPREAD = 1.0, 0.2
_LEAD, _LEAD_SPREAD = 0.4, 0.35
_EVIDENCE = 2.0
"""In log likelihood. A network that gains less over equal risks has learnt nothing, or was lucky in its step."""


class Stack(NamedTuple):
    linear: float
    network: float
    share: float
    """The network's part of the variance of the training patients' scores."""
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
    loss, pairs = spline(_FINE, _FINE), np.stack(np.meshgrid(_FINE * has_linear, _FINE, indexing="ij"), axis=-1)
    learnt, (linear, network) = bool(loss[0, 0] - loss[0].min() > _EVIDENCE), np.moveaxis(pairs, -1, 0)
    of_means, ambiguity = _covariances(products)
    loss -= totals.events[:, 0, 0].sum() / terms_for_an_event * np.vecdot(pairs @ ambiguity, pairs) / 2
    loss += ((linear + network - _TOTAL) / _TOTAL_SPREAD) ** 2 / 2
    if has_linear and learnt:
        loss += ((linear - network - _LEAD) / _LEAD_SPREAD) ** 2 / 2
    elif has_linear:
        loss = loss[:, :1]
    weights = pairs[np.unravel_index(loss.round(6).argmin(), loss.shape)].round(2)
    parts = weights * (of_means @ weights)
    return Stack(float(weights[0]), float(weights[1]), float(np.clip(parts[1] / (parts.sum() or 1), 0, 1)), learnt)


def _covariances(products: Floats) -> tuple[Floats, Floats]:
    """Each (2, 2), for the linear score and the network: of the members' mean, and of a member about that mean.

    Validation sees single members. Their mean does better, by their spread about it (Krogh and Vedelsby, 1995). That
    is taken among those who have trained on a patient, as the one who has not would differ for that reason too.
    """
    members, rows, sums = len(products), products[:, :1, :1], products[:, 0, 1:]
    centred = products[:, 1:, 1:] - sums[:, None] * sums[..., None] / np.maximum(rows, 1)
    centred = centred.reshape(members, 2, members, 2, members) / max(rows.sum(), 1)
    others = 1 - np.eye(members)
    about_their_mean = others[:, None] * others[..., None] * (np.eye(members) - 1 / max(members - 1, 1))
    spread = np.einsum("fiajb,fab->ij", centred, about_their_mean) / max(members - 2, 1)
    return centred.sum(0).mean(axis=(1, 3)), spread * (members - 1) / members
