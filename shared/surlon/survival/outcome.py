"""How each patient's follow-up ended. Every count, risk set and exposure is derived here."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from surlon.core.arrays import Floats
from surlon.survival.grid import snap

Cause = Literal["event", "competing"]
CAUSE_NAMES: dict[Cause, str] = {"event": "the event", "competing": "the competing event"}


@dataclass(frozen=True, eq=False)
class Outcome:
    """Follow-up over (entry, time]. It unpacks as `time, event`, the pair that other survival libraries take.

    Examples:
        >>> outcome = Outcome(time=np.array([2.0, 5.0, 9.0]), event=np.array([True, False, True]))
        >>> outcome.at_risk(2).tolist()
        [False, True, True]
        >>> outcome.life_table(edges=np.array([4.0, 8.0])).tolist()  # by interval: censored, events
        [[[0, 1], [2, 0]]]
    """

    time: Floats
    """When the patient left the risk set."""
    event: NDArray[np.bool_]
    """Whether they left by the event."""
    competing: NDArray[np.bool_] | None = None
    """Whether they left by a competing event. None in a study without any."""
    entry: Floats | None = None
    """When they joined the risk set, which is before `time`. None if everyone is at risk from the start."""

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return iter((self.time, self.event))

    def take(self, rows: NDArray[Any]) -> Self:
        return replace(self, **{name: values[rows] for name, values in vars(self).items() if values is not None})

    def of(self, cause: Cause | None) -> Self:
        """As one cause's hazard sees it: that cause is the event, and the other one censors. None changes nothing."""
        if cause is None or self.competing is None:
            return self
        return replace(self, event=self.competing if cause == "competing" else self.event, competing=None)

    @property
    def either_event(self) -> NDArray[np.bool_]:
        """Whether they left by the event or by a competing one, and not by censoring."""
        return self.event if self.competing is None else self.event | self.competing

    def at_risk(self, at: ArrayLike) -> NDArray[np.bool_]:
        """Who is free of both events, and followed at some time, after `at`. Some may enter only later."""
        return self.time > snap(at)

    def event_by(self, at: ArrayLike) -> NDArray[np.bool_]:
        return self.event & ~self.at_risk(at)

    def since(self, start: ArrayLike) -> Self:
        """The same on a clock that begins at `start`."""
        entry = None if self.entry is None else snap(self.entry - np.asarray(start))
        return replace(self, time=snap(self.time - np.asarray(start)), entry=entry)

    def enters_after(self, start: ArrayLike) -> NDArray[np.bool_]:
        return np.zeros(self.time.shape, bool) if self.entry is None else self.entry > snap(start)

    def first_interval(self, edges: Floats) -> NDArray[np.int64]:
        """The first in whose risk set each patient is: the least k with entry < edges[k], which may be len(edges)."""
        if self.entry is None:
            return np.zeros(self.time.shape, np.int64)
        return np.searchsorted(edges, self.entry, side="right")

    def hazard_bounds(self, edges: Floats, cumulative: Floats, landmark: NDArray[np.int64]) -> tuple[Floats, Floats]:
        """The `cumulative` hazard, shaped (landmarks, intervals), on entering and on leaving."""
        steps = np.pad(cumulative, ((0, 0), (1, 0)))
        return steps[landmark, self.first_interval(edges)], steps[landmark, self.on_grid(edges)[0] + 1]

    def on_grid(self, edges: Floats) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """The interval k, with edges[k − 1] < time ≤ edges[k], and the event flag. Later times are censored."""
        interval = np.searchsorted(edges, self.time)
        return np.minimum(interval, len(edges) - 1), self.event & (interval < len(edges))

    def life_table(self, edges: Floats, group: ArrayLike = 0, groups: int = 1) -> NDArray[np.int64]:
        """(groups, intervals, 2) how many of each `group` were censored, and had the event, in each interval."""
        interval, event = self.on_grid(edges)
        cell = (np.asarray(group) * len(edges) + interval) * 2 + event
        return np.bincount(cell, minlength=groups * len(edges) * 2).reshape(groups, len(edges), 2)

    def exposure(self, pieces: tuple[float, ...]) -> tuple[Floats, Floats]:
        """(…, K) the share of each piece spent at risk, and 1 in the piece of the event. `pieces` has K + 1 edges."""
        time, begins, ends = self.time[..., None], np.array(pieces[:-1]), np.array(pieces[1:])
        share = np.clip((time - begins) / (ends - begins), 0, 1)
        if self.entry is not None:
            share = share - np.clip((self.entry[..., None] - begins) / (ends - begins), 0, share)
        return share, (self.event[..., None] & (begins < time) & (time <= ends)).astype(np.float64)
