"""Kaplan-Meier and Aalen-Johansen estimates from counts, and the weights that they imply.

A life table is shaped (..., intervals, columns): the patients whose follow-up ends in each interval without an event,
and with the event. A third column has those with a competing event, and a fourth those who enter late, in the first
interval that they are at risk in. Within an interval, events come before censoring. A score table is a life table for
each score group, shaped (groups, intervals, columns), lowest scores first.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from surlon.survival.outcome import Outcome

CENSORED, EVENT, COMPETING, ENTERED = range(4)


def table_columns(*, competing: bool, entry: bool) -> int:
    return 4 if entry else 2 + competing


def tabulate(
    outcome: Outcome, edges: NDArray[np.float64], group: ArrayLike, groups: int, columns: int
) -> NDArray[np.int64]:
    """The score table of patients who are each in a `group`. Whoever outlasts the last edge is censored there."""
    row = np.asarray(group) * len(edges)
    interval, column = exit_cells(outcome, edges)
    cells = (row + interval) * columns + column
    if columns > ENTERED:
        first = np.minimum(outcome.first_interval(edges), interval)
        cells = np.append(cells, ((row + first) * columns + ENTERED)[first > 0])
    return np.bincount(cells, minlength=groups * len(edges) * columns).reshape(groups, len(edges), columns)


def exit_cells(outcome: Outcome, edges: NDArray[np.float64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The interval in which each patient's follow-up ends, and the column that says how."""
    interval, event = outcome.on_grid(edges)
    other = outcome.competing is not None and outcome.of("competing").on_grid(edges)[1]
    return interval, EVENT * event + COMPETING * other


def from_exits(counts: NDArray[np.float64]) -> Tensor:
    """A life table from counts shaped (..., intervals, 2 to 5): events, all exits, any, competing events, entries."""
    censored = counts[..., 1:2] - counts[..., :1] - counts[..., 3:4].sum(-1, keepdims=True)
    return torch.from_numpy(np.concatenate([censored, counts[..., :1], counts[..., 3:]], axis=-1))


def share(part: Tensor, whole: Tensor) -> Tensor:
    """part / whole, and 0 for 0 / 0: a term that no patient contributes to."""
    return part / torch.where(whole > 0, whole, 1.0)


def has_entry(table: Tensor) -> bool:
    return table.shape[-1] > ENTERED


def either_event(table: Tensor) -> Tensor:
    return table[..., EVENT] + table[..., COMPETING] if table.shape[-1] > COMPETING else table[..., EVENT]


def exits(table: Tensor) -> Tensor:
    """(..., intervals) the patients whose follow-up ends in each interval. Every patient is in one."""
    return table[..., CENSORED] + either_event(table)


def beyond(table: Tensor) -> Tensor:
    """(..., intervals) the patients who have entered by the end of the interval, and leave in a later one."""
    gone = (exits(table) - table[..., ENTERED] if has_entry(table) else exits(table)).cumsum(-1)
    return gone[..., -1:] - gone


def at_risk(table: Tensor) -> Tensor:
    """(..., intervals) the patients under observation in each interval."""
    return beyond(table) + exits(table)


def kaplan_meier(table: Tensor) -> Tensor:
    """S(t_k) = Π_{j≤k} (1 − d_j / n_j), the chance of being free of both events, shaped (..., intervals)."""
    return (1 - share(either_event(table), at_risk(table))).cumprod(-1)


def _just_before(survival: Tensor) -> Tensor:
    return torch.cat([torch.ones_like(survival[..., :1]), survival[..., :-1]], -1)


def aalen_johansen(table: Tensor, column: int = EVENT) -> Tensor:
    """F(t_k) = Σ_{j≤k} S(t_{j−1}) d_j / n_j, shaped (..., intervals). Without competing events it is 1 − S(t_k)."""
    survival = kaplan_meier(table)
    if table.shape[-1] <= COMPETING:
        return 1 - survival
    return (_just_before(survival) * share(table[..., column], at_risk(table))).cumsum(-1).clamp(max=1)


def is_known(table: Tensor) -> Tensor:
    """(..., intervals) whether follow-up reaches the end of the interval, or everyone has had an event by then.

    A curve that falls to 0 before some patients have entered says nothing about them.
    """
    gone = exits(table).cumsum(-1)
    return torch.where(kaplan_meier(table) > 0, at_risk(table) > 0, gone == gone[..., -1:])


def inverse_weights(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """(intervals,) how many patients one event in each interval stands for, and one patient followed beyond it.

    Each is one over the chance of being under observation, Y(t) / (N S(t−)). Without delayed entry they are 1 / G(t−)
    and 1 / G(t), with G the Kaplan-Meier curve of censoring. Geskus, Biometrics 2011.
    """
    patients, survival = exits(pooled).sum(), kaplan_meier(pooled)
    return patients * share(_just_before(survival), at_risk(pooled)), patients * share(survival, beyond(pooled))


class Outcomes(NamedTuple):
    """(groups,) the patients whose outcome at a horizon is known, weighted to stand for all."""

    cases: Tensor
    controls: Tensor
    """Followed beyond the horizon, or ruled out by a competing event."""
    events: Tensor
    """The cases, without weights."""


def outcomes_at(table: Tensor, last: int) -> Outcomes:
    """The `Outcomes` of a score table at the end of the interval `last`."""
    at_exit, followed = inverse_weights(table.sum(0))
    so_far, later = table[:, : last + 1], table[:, last + 1 :].sum(1)
    controls = (exits(later) - later[:, ENTERED] if has_entry(table) else exits(later)) * followed[last]
    if table.shape[-1] > COMPETING:
        controls = controls + so_far[..., COMPETING] @ at_exit[: last + 1]
    return Outcomes(so_far[..., EVENT] @ at_exit[: last + 1], controls, so_far[..., EVENT].sum(1))


def represented(table: Tensor, last: int) -> Tensor:
    """(groups,) the patients that each group stands for. Late entrants are survivors, so counting them would not do."""
    if not has_entry(table):
        return exits(table).sum(1)
    cases, controls, _ = outcomes_at(table, last)
    return cases + controls


def outcomes_known(table: Tensor, last: int) -> Tensor:
    """(...) the patients who had either event by the end of the interval `last`, or are followed beyond it."""
    return either_event(table)[..., : last + 1].sum(-1) + beyond(table)[..., last]
