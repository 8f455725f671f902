"""The pooled counts at the times of events, and the smooth curves over them that stand in for risk-set sums.

A risk set's mean risk and mean inputs change slowly with time. A polynomial in the events' rank holds them, and its
coefficients come from sums over the whole cohort, so that no sum over a few patients is needed.
"""

from typing import Self

import numpy as np
from numpy.polynomial.legendre import legvander
from pydantic import model_validator

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle

MOST_DEGREE = 16
_CELLS_FOR_A_DEGREE = 2


class EventTimes(Bundle):
    """For one cause. Its slots are each landmark's `intervals` in turn."""

    intervals: Array
    """(times,) those of the grid that hold an event."""
    events: Array
    at_risk: Array
    """(landmarks, times)"""

    @model_validator(mode="after")
    def _are_counts(self) -> Self:
        events, at_risk, intervals = self.events, self.at_risk, self.intervals
        if events.ndim != 2 or events.shape != at_risk.shape or intervals.shape != events.shape[1:]:
            raise ValueError("the counts do not match the times")
        if any(each.dtype != np.int64 for each in (events, at_risk, intervals)) or (np.diff(intervals) <= 0).any():
            raise ValueError("the counts must be whole numbers, at ascending times")
        if not (events.size and events.any(axis=0).all() and (events >= 0).all() and (at_risk >= events).all()):
            raise ValueError("each time needs an event, and as many patients at risk")
        return self

    @property
    def kaplan_meier(self) -> Floats:
        """(slots,) 1 − S(t−) of all rows together, less its mean over the events: the time scale of R's cox.zph."""
        events = self.events.sum(axis=0)
        before = np.append(1, np.cumprod(1 - events / self.at_risk.sum(axis=0))[:-1])
        return np.tile(np.average(before, weights=events) - before, len(self.events))

    def highest_degree(self, min_cell: int) -> int:
        """Too low for any such polynomial to vanish at all but a few patients' times.

        One of degree d can dwell on no less than 1 / (d + 1)² of the events, which past a parabola is `min_cell`.
        """
        events, cells, held = self.events.max(axis=0), 0, 0
        for count in events.tolist():
            cells, held = (cells + 1, 0) if held + count >= min_cell else (cells, held + count)
        return min(cells // _CELLS_FOR_A_DEGREE, max(int((events.sum() / min_cell) ** 0.5) - 1, 2), MOST_DEGREE)

    def basis(self, degree: int, min_cell: int) -> Floats:
        """(slots, curves) 1, polynomials in time, and a level for each later landmark that has events enough."""
        events, landmarks = self.events.sum(axis=0), len(self.events)
        rank = (2 * events.cumsum() - events) / events.sum() - 1
        own_level = np.flatnonzero(self.events.sum(axis=1) >= min_cell)[1:]
        levels = np.repeat(np.eye(landmarks)[:, own_level], len(events), axis=0)
        return np.hstack([np.tile(legvander(rank, degree), (landmarks, 1)), levels])

    def moments(self, curves: Floats) -> Floats:
        """`CoxRows.moments` from `curves`, shaped (slots, 1 + columns): the log of the mean risk, and the means."""
        each = np.exp(curves[:, :1].clip(-30, 30)) * np.column_stack([np.ones(len(curves)), curves[:, 1:]])
        return np.stack([self.at_risk, self.events]).reshape(2, -1, 1) * each
