"""How each patient's follow-up ended. Every count, risk set and exposure is derived here."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.survival.grid import snap

Floats = NDArray[np.float64]


@dataclass(frozen=True, eq=False)
class Outcome:
    """Right-censored follow-up. It unpacks as `time, event`, the pair that other survival libraries take.

    Example:
        >>> outcome = Outcome(time=np.array([2.0, 5.0, 9.0]), event=np.array([True, False, True]))
        >>> outcome.at_risk(2).tolist()
        [False, True, True]
        >>> outcome.life_table(edges=np.array([4.0, 8.0])).tolist()  # by interval: censored, events
        [[[0, 1], [2, 0]]]
    """

    time: Floats
    """When the patient left the risk set."""
    event: NDArray[np.bool_]
    """Whether they left by the event, and not by censoring."""

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.time, self.event))

    def take(self, rows: NDArray[Any]) -> Self:
        return type(self)(self.time[rows], self.event[rows])

    def at_risk(self, at: ArrayLike) -> NDArray[np.bool_]:
        """Who is still followed, and free of the event, just after `at`."""
        return self.time > snap(at)

    def event_by(self, at: ArrayLike) -> NDArray[np.bool_]:
        return self.event & ~self.at_risk(at)

    def since(self, start: ArrayLike) -> Self:
        """The same on a clock that begins at `start`."""
        return type(self)(snap(self.time - np.asarray(start)), self.event)

    def on_grid(self, edges: Floats) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The interval k, with edges[k − 1] < time ≤ edges[k], and the event flag. Later times are censored."""
        interval = np.searchsorted(edges, self.time)
        return np.minimum(interval, len(edges) - 1), self.event & (interval < len(edges))

    def life_table(self, edges: Floats, group: ArrayLike = 0, groups: int = 1) -> NDArray[np.int64]:
        """(groups, intervals, 2) how many of each `group` were censored, and had the event, in each interval."""
        interval, event = self.on_grid(edges)
        cell = (np.asarray(group) * len(edges) + interval) * 2 + event
        return np.bincount(cell, minlength=groups * len(edges) * 2).reshape(groups, len(edges), 2)

    def outlasting_table(self, edges: Floats, group: ArrayLike = 0, groups: int = 1) -> NDArray[np.int64]:
        """`life_table` with one more interval, in which whoever outlasts the last edge is censored."""
        return type(self)(self.time, self.event_by(edges[-1])).life_table(np.append(edges, np.inf), group, groups)

    def exposure(self, pieces: tuple[float, ...]) -> tuple[Floats, Floats]:
        """(…, K) the share of each piece spent at risk, and 1 in the piece of the event. `pieces` has K + 1 edges."""
        time, begins, ends = self.time[..., None], np.array(pieces[:-1]), np.array(pieces[1:])
        share = np.clip((time - begins) / (ends - begins), 0, 1)
        return share, (self.event[..., None] & (begins < time) & (time <= ends)).astype(np.float64)
