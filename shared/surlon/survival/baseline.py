"""A cumulative baseline hazard for each landmark, and what it implies between landmarks."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.survival.grid import Schedule, snap, time_grid


class Baseline(Bundle):
    """The hazard of a patient whose score is 0. Scores are centred on the training patients."""

    edges: Array
    """(intervals,) times since the origin."""
    cumulative_hazard: Array
    """(landmarks, intervals) from the landmark to each edge."""
    follow_up: Array
    """(landmarks,) the last time at which a training patient was at risk."""
    advance: Array | None = None
    """(landmarks − 1,) how much later the mean patient's latest visit is at the next landmark. 0.1.0 stored none."""

    def equivalent_time(self, prediction: Schedule, at: Floats, latest_visit: Callable[[Floats], Floats]) -> Floats:
        """(n,) where each history lies between the landmarks on either side of its time in `at`.

        Scores move with visits, and not with the calendar. So a patient without a new visit is still at the earlier
        landmark, and one whose latest visit has advanced as far as is usual has reached the later one.
        `latest_visit` gives the time of each patient's by the times given, or NaN.
        """
        if self.advance is None:
            return at
        starts, landmark = snap(prediction.starts), _latest_landmark(prediction, at)
        since = starts[landmark]
        advanced = np.nan_to_num(latest_visit(at) - np.fmin(latest_visit(since), since)).clip(0)
        usual = np.append(self.advance, np.inf)[landmark]
        share = np.divide(advanced, np.maximum(usual, advanced), out=np.zeros(len(at)), where=advanced > 0)
        return since + share * np.diff(starts, append=starts[-1])[landmark]

    def between(self, prediction: Schedule, at: Floats, horizons: Floats, equivalent: Floats | None = None) -> Floats:
        """(n, h) the hazard from each time in `at` to each horizon after it.

        On one landmark's baseline that is H(t + h) − H(t), as in SurLonFormer's equation 3. The scores' level and
        spread differ between landmarks, and each baseline suits its own. So this is the geometric mean over the two on
        either side, weighted by the `equivalent_time`, which by default is `at`.
        """
        starts, landmark = snap(prediction.starts), _latest_landmark(prediction, at)
        hazard = self._ahead(landmark, at, horizons)
        passed = snap((at if equivalent is None else equivalent) - starts[landmark])[:, None]
        if not passed.any():
            return hazard
        if self.advance is None:
            return hazard * np.exp(self._drift(prediction)[landmark, None] * passed)
        share = passed.clip(0) / np.diff(starts, append=np.inf)[landmark, None]
        return hazard ** (1 - share) * self._of_next_landmarks(prediction)._ahead(landmark, at, horizons) ** share

    def jumps(self, prediction: Schedule, at: Floats, other: Self) -> list[tuple[NDArray[np.bool_], Floats]]:
        """For each landmark: which of `at` follow it, and how long after it this baseline or the `other` rises."""
        landmark, starts = _latest_landmark(prediction, at), snap(prediction.starts)

        def of(own: int) -> Floats:
            rises = (each.edges[np.diff(each.cumulative_hazard[own], prepend=0) > 0] for each in (self, other))
            return snap(np.union1d(*rises) - starts[own])

        return [(landmark == own, of(own)) for own in np.unique(landmark)]

    def _of_next_landmarks(self, prediction: Schedule) -> Self:
        """Each landmark gets the next one's baseline, continued backwards in proportion to its own.

        The ratio of the two changes over follow-up, so it is taken soon after the later one begins.
        """
        hazard, starts = self.cumulative_hazard.copy(), snap(prediction.starts)
        for landmark, (start, end) in enumerate(pairwise(starts)):
            own, later = self.cumulative_hazard[landmark : landmark + 2]
            by_then = self._at(np.array(landmark), end)
            if len(shared := np.flatnonzero((own > by_then) & (later > 0))):
                soon = snap(end + max(end - start, prediction.horizons[0]))
                edge = shared[np.searchsorted(self.edges[shared[:-1]], soon)]
                hazard[landmark] = later + np.minimum(own, by_then) * later[edge] / (own[edge] - by_then)
        return self.replace(cumulative_hazard=hazard)

    def _drift(self, prediction: Schedule) -> Floats:
        """(landmarks,) for 0.1.0's models: the log ratio to the next baseline, for each unit of time until it."""
        starts = snap(prediction.starts)
        later, end = np.arange(1, len(starts)), np.minimum(starts[1:] + prediction.horizons[-1], self.follow_up[1:])
        earlier_hazard, later_hazard = self._at(later - 1, end) - self._at(later - 1, starts[1:]), self._at(later, end)
        comparable = (earlier_hazard > 0) & (later_hazard > 0)
        ratio = np.divide(later_hazard, earlier_hazard, out=np.ones(len(later)), where=comparable)
        return np.append(np.log(ratio) / np.diff(starts), 0)

    def _ahead(self, landmark: NDArray[np.int64], at: Floats, horizons: Floats) -> Floats:
        times, first, which = np.unique(at, return_index=True, return_inverse=True)
        hazard = self._at(landmark[first, None], times[:, None] + np.append(0, horizons))
        return (hazard[:, 1:] - hazard[:, :1])[which]

    def _at(self, landmark: NDArray[np.int64], time: Floats) -> Floats:
        steps = np.pad(self.cumulative_hazard, ((0, 0), (1, 0)))
        return steps[landmark, np.searchsorted(self.edges, snap(time), side="right")]


def _latest_landmark(prediction: Schedule, at: Floats) -> NDArray[np.int64]:
    return np.maximum(np.searchsorted(snap(prediction.starts), snap(at), side="right") - 1, 0)


@dataclass(frozen=True, eq=False)
class PiecewiseHazard:
    """A baseline hazard that is constant within each of a few pieces of time after every landmark."""

    pieces: tuple[float, ...]
    """The edges, counted from the landmark."""
    log_hazard: Floats
    """(landmarks, pieces) the log of each piece's cumulative hazard."""

    def on_grid(self, prediction: Schedule) -> Baseline:
        """On the study's time grid. Being a sum of exponentials, it always rises. Visits keep pace with landmarks."""
        starts, end = prediction.starts, prediction.starts[-1] + prediction.horizons[-1]
        edges = np.union1d(time_grid(prediction, end), snap(np.add.outer(starts, self.pieces[1:])))
        at_pieces = np.pad(np.exp(self.log_hazard).cumsum(1), ((0, 0), (1, 0)))
        hazard = [np.interp(edges - start, self.pieces, row) for start, row in zip(starts, at_pieces, strict=True)]
        follow_up = np.full(len(hazard), snap(end))
        return Baseline(edges=edges, cumulative_hazard=np.array(hazard), follow_up=follow_up, advance=np.diff(starts))
