"""A cumulative baseline hazard for each landmark, and what it implies between landmarks."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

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

    def between(
        self, prediction: Schedule, at: NDArray[np.float64], horizons: NDArray[np.float64]
    ) -> NDArray[np.float64]:
        """(n, h) the hazard from each time in `at` to each horizon after it.

        That is H(t + h) − H(t) on the baseline of the latest landmark, as in SurLonFormer's equation 3. Each landmark
        has its own baseline, so the level of the scores is free to drift from one to the next. The ratio of the two
        baselines over their common follow-up measures that drift, which is applied in proportion.
        """
        starts = snap(prediction.starts)
        landmark = np.maximum(np.searchsorted(starts, snap(at), side="right") - 1, 0)
        hazard = self._at(landmark[:, None], at[:, None] + horizons) - self._at(landmark, at)[:, None]

        later = np.arange(1, len(starts))
        end = np.minimum(starts[1:] + prediction.horizons[-1], self.follow_up[1:])
        earlier_hazard, later_hazard = self._at(later - 1, end) - self._at(later - 1, starts[1:]), self._at(later, end)
        comparable = (earlier_hazard > 0) & (later_hazard > 0)
        ratio = np.divide(later_hazard, earlier_hazard, out=np.ones(len(later)), where=comparable)
        drift = np.append(np.log(ratio) / np.diff(starts), 0)
        return hazard * np.exp(drift[landmark] * (at - starts[landmark]))[:, None]

    def _at(self, landmark: NDArray[np.int64], time: NDArray[np.float64]) -> NDArray[np.float64]:
        steps = np.pad(self.cumulative_hazard, ((0, 0), (1, 0)))
        return steps[landmark, np.searchsorted(self.edges, snap(time), side="right")]


@dataclass(frozen=True, eq=False)
class PiecewiseHazard:
    """A baseline hazard that is constant within each of a few pieces of time after every landmark."""

    pieces: tuple[float, ...]
    """The edges, counted from the landmark."""
    log_hazard: NDArray[np.float64]
    """(landmarks, pieces) the log of each piece's cumulative hazard."""

    def on_grid(self, prediction: Schedule) -> Baseline:
        """On the study's time grid. Being a sum of exponentials, it always rises."""
        starts, end = prediction.starts, prediction.starts[-1] + prediction.horizons[-1]
        edges = np.union1d(time_grid(prediction, end), snap(np.add.outer(starts, self.pieces[1:])))
        at_pieces = np.pad(np.exp(self.log_hazard).cumsum(1), ((0, 0), (1, 0)))
        hazard = [np.interp(edges - start, self.pieces, row) for start, row in zip(starts, at_pieces, strict=True)]
        return Baseline(edges=edges, cumulative_hazard=np.array(hazard), follow_up=np.full(len(hazard), snap(end)))
