"""Kaplan-Meier estimates from counts.

A life table is shaped (..., intervals, 2): the patients whose follow-up ends in each interval, without and with the
event. Within an interval, events come before censoring. A score table is a life table for each score group, shaped
(groups, intervals, 2), lowest scores first.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CENSORED, EVENT = 0, 1


def from_exits(counts: NDArray[np.float64]) -> Tensor:
    """A life table from counts shaped (..., intervals, 2): events, and all exits."""
    return torch.from_numpy(np.stack([counts[..., 1] - counts[..., 0], counts[..., 0]], axis=-1))


def share(part: Tensor, whole: Tensor) -> Tensor:
    """part / whole, and 0 for 0 / 0: a term that no patient contributes to."""
    return part / torch.where(whole > 0, whole, 1.0)


def beyond(table: Tensor) -> Tensor:
    """(..., intervals) the patients whose follow-up ends in a later interval."""
    gone = (table[..., CENSORED] + table[..., EVENT]).cumsum(-1)
    return gone[..., -1:] - gone


def at_risk(table: Tensor) -> Tensor:
    """(..., intervals) the patients still followed at the start of each interval."""
    return beyond(table) + table[..., CENSORED] + table[..., EVENT]


def kaplan_meier(table: Tensor) -> Tensor:
    """S(t_k) = Π_{j≤k} (1 − d_j / n_j), shaped (..., intervals)."""
    return (1 - share(table[..., EVENT], at_risk(table))).cumprod(-1)


def greenwood_variance(table: Tensor) -> Tensor:
    """Var S(t_k) = S(t_k)² Σ_{j≤k} d_j / (n_j (n_j − d_j)), shaped (..., intervals)."""
    events, risk_set = table[..., EVENT], at_risk(table)
    return kaplan_meier(table) ** 2 * share(events, risk_set * (risk_set - events)).cumsum(-1)


def censoring_survival(table: Tensor) -> Tensor:
    """G(t_k) = Π_{j≤k} (1 − c_j / (n_j − d_j)), the chance of being followed beyond t_k, shaped (..., intervals)."""
    censored = table[..., CENSORED]
    return (1 - share(censored, beyond(table) + censored)).cumprod(-1)


def is_known(table: Tensor) -> Tensor:
    """(..., intervals) whether follow-up reaches the end of the interval, or everyone has had the event by then."""
    return (at_risk(table) > 0) | (kaplan_meier(table) == 0)
