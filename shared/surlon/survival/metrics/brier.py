"""The Brier score, from each patient's weighted squared error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from surlon.core.arrays import Floats
from surlon.core.blocks import row_blocks
from surlon.survival.metrics.life_table import (
    CENSORED,
    COMPETING,
    EVENT,
    aalen_johansen,
    beyond,
    either_event,
    exits,
    inverse_weights,
    outcomes_at,
)

_POINTS_BETWEEN_HORIZONS = 48


@dataclass(frozen=True)
class WeightedPatients:
    """Some of a cohort's patients, with the `inverse_weights` of their pooled life table."""

    members: NDArray[np.bool_] | slice
    first: NDArray[np.int64]
    """(members,) the first interval at risk."""
    interval: NDArray[np.int64]
    column: NDArray[np.int64]
    """(members,) with `interval`, the cell of the life table in which follow-up ends."""
    at_exit: Floats
    followed: Floats

    def at(self, points: NDArray[np.int64], block: slice = slice(None)) -> tuple[NDArray[np.bool_], Floats]:
        """(members, points) who is a case by the end of these intervals, and the weight: 0 for an unknown outcome."""
        first, interval, column = self.first[block, None], self.interval[block, None], self.column[block, None]
        ended, own = interval <= points, self.at_exit[interval] * (column != CENSORED)
        followed = (first <= points) * self.followed[points] if first.any() else self.followed[points]
        return ended & (column == EVENT), np.where(ended, own, followed)


def brier_losses(
    risk: Callable[[Floats], Floats], cohorts: Sequence[WeightedPatients], elapsed: Floats, lasts: NDArray[Any]
) -> list[Floats]:
    """For each cohort, (members, horizons, 2) the loss at the horizon, and its mean from the landmark to the horizon.

    L_i(t) = w_i(t) (1[i is a case by t] − F_i(t))². Graf et al., Statistics in Medicine 1999. `elapsed` is the time
    since the landmark at each edge, and `lasts` are the horizons' intervals. The mean is a trapezoid sum from
    L_i(0) = 0, over at most 48 edges between one horizon and the next.
    """
    losses = [np.zeros((len(cohort.interval), len(lasts) + 1, 2)) for cohort in cohorts]
    latest_time, first = 0.0, -1
    for position, last in enumerate(lasts):
        points = np.unique(np.ceil(np.linspace(first, last, _POINTS_BETWEEN_HORIZONS + 1)[1:]).astype(np.int64))
        predicted, times = risk(elapsed[points]), np.append(latest_time, elapsed[points])
        widths = np.diff(times)
        shares = (widths + np.append(widths[1:], 0)) / 2
        for cohort, own in zip(cohorts, losses, strict=True):
            members = np.arange(len(predicted))[cohort.members]
            for block in row_blocks(len(members), len(points)):
                case, weight = cohort.at(points, block)
                loss, (latest, mean) = weight * (case - predicted[members[block]]) ** 2, own[block, position].T
                area = mean * latest_time + latest * widths[0] / 2 + np.einsum("pt,t->p", loss, shares)
                own[block, position + 1] = np.column_stack([loss[:, -1], area / times[-1]])
        latest_time, first = times[-1], last
    return [own[:, 1:] for own in losses]


def grouped_brier(table: Tensor, last: int, risk: Tensor) -> Tensor:
    """The Brier score if each patient were given their group's `risk`."""
    cases, controls, _ = outcomes_at(table, last)
    return (cases @ (1 - risk) ** 2 + controls @ risk**2) / exits(table).sum()


def grouped_scaled_brier(table: Tensor, last: int, risk: Tensor) -> Tensor:
    """1 − `grouped_brier` over that of giving everyone the observed risk."""
    observed = aalen_johansen(table.sum(0))[last]
    return 1 - grouped_brier(table, last, risk) / (observed * (1 - observed))


def grouped_integrated_brier(table: Tensor, last: int, risk: Tensor, elapsed: Floats) -> Tensor:
    """The mean of `grouped_brier` over time, if each group's risk grew as the observed one does. For its error only."""
    pooled = table.sum(0)
    points = np.union1d(np.flatnonzero(either_event(pooled.detach())[:last]), last)
    hazard = -torch.log1p(-aalen_johansen(pooled.detach())[points].clamp(max=1 - 1e-9))
    risks = 1 - (1 - risk[:, None].clamp(max=1)) ** (hazard / hazard[-1])
    at_exit, followed = (weight[points] for weight in inverse_weights(pooled))
    cases, controls = (table[:, points, EVENT] * at_exit).cumsum(1), beyond(table)[:, points] * followed
    if table.shape[-1] > COMPETING:
        controls = controls + (table[:, points, COMPETING] * at_exit).cumsum(1)
    curve = (cases * (1 - risks) ** 2 + controls * risks**2).sum(0) / exits(pooled).sum()
    times = torch.from_numpy(np.append(0, elapsed[points]))
    return torch.trapezoid(torch.cat([curve.new_zeros(1), curve]), times) / times[-1]


def mean_and_error(total: float, squares: float, patients: int) -> tuple[float, float]:
    """A mean and its standard error, from a sum and a sum of squares."""
    mean = total / patients
    return mean, float(np.sqrt(max(squares / patients - mean**2, 0) / max(patients - 1, 1)))
