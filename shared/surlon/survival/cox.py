"""The Cox partial likelihood and Breslow's hazard, from sums over cells of patients.

A cell is a run of time intervals. Sites report Σ exp(r) over the patients whose follow-up ends in each cell, and that
sum is spread over the cell's intervals by the share of its patients still at risk. With one interval to a cell, every
result is that of the pooled data with Breslow's handling of ties. `TruncatedRiskSets` allows for delayed entry.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.survival.grid import snap

_COMPETING, _ENTRIES = 3, 4
"""Columns that only some studies' counts have. A late entrant is in the first interval that they are at risk in."""


def merge_small_cells(exits: Floats, min_cell: int, breaks: NDArray[np.int64]) -> NDArray[np.int64]:
    """The first interval of each cell, such that at every landmark a cell holds no patient or at least `min_cell`.

    `exits` is (landmarks, intervals), and each row sums to 0 or at least `min_cell`. Cells start at the intervals in
    `breaks` where they can: a cell across a landmark would show, by difference, the few patients before it.
    """

    def allowed(cell: Floats) -> bool:
        return bool(((cell == 0) | (cell >= min_cell)).all())

    cells: list[tuple[int, Floats]] = []
    open_cell = np.zeros(len(exits))
    forced = {0, *breaks.tolist()}
    for interval in reversed(range(exits.shape[1])):
        open_cell = open_cell + exits[:, interval]
        while interval in forced and cells and not allowed(open_cell):
            open_cell = open_cell + cells.pop()[1]
        if open_cell.any() and allowed(open_cell):
            cells.append((interval, open_cell))
            open_cell = np.zeros(len(exits))
    return np.array([first for first, _ in reversed(cells)], np.int64)


def distinct_landmarks(enough: NDArray[np.bool_], differing: Floats, min_cell: int) -> tuple[NDArray[np.bool_], Floats]:
    """Which landmarks are summed, and (landmarks, intervals) how many patients tell each from the next that is.

    A patient tells two landmarks apart by leaving, entering or having a visit between them. If only a few do, the
    difference between the two landmarks' sums would be theirs, so the later one stands for both.
    """
    used, apart, since = enough.copy(), np.zeros_like(differing), None
    for landmark in reversed(range(len(enough))):
        if since is not None:
            since = since + differing[landmark]
            used[landmark] &= not 0 < since.sum() < min_cell
            apart[landmark] = since * used[landmark]
        if used[landmark]:
            since = np.zeros(differing.shape[1])
    return used, apart


def intervals_hiding_the_censored(counts: Floats, min_cell: int) -> int | None:
    """How many intervals to learn from, if only a few patients are free of the events that are summed. Else None.

    The sum over everyone, less the sums over the events, would be theirs. Ending follow-up early adds to their number,
    and like any end of a study it biases nothing. `counts` may be those of several sets of patients, stacked.
    """
    events, exits, competing = counts[..., 0], counts[..., 1], counts[..., _COMPETING:_ENTRIES].sum(-1)
    summed = events + competing * (competing.max(axis=-2).sum() >= min_cell)
    free = (exits.sum(axis=-1, keepdims=True) - summed.cumsum(axis=-1)).max(axis=-2).reshape(-1, exits.shape[-1])
    if not ((free[:, -1] > 0) & (free[:, -1] < min_cell)).any():
        return None
    return max(int(np.count_nonzero(free.min(axis=0) >= min_cell)), 1)


def censored_after(counts: Floats, intervals: int) -> Floats:
    """(…, intervals, columns) the counts when follow-up ends with so many intervals."""
    kept, later = counts[..., :intervals, :].copy(), counts[..., intervals:, :].sum(axis=-2)
    kept[..., -1, 1] += later[..., 1] - later[..., _ENTRIES:].sum(-1)
    kept[..., -1, 2] += later[..., 2]
    return kept


@dataclass(frozen=True)
class CoxFit:
    negative_log_likelihood: Floats
    """(members,) Σ_k D_k log R_k − Σ_i δ_i r_i, summed over landmarks."""
    cumulative_hazard: Floats
    """(members, landmarks, intervals) H(t_k) = Σ_{j ≤ k} D_j / R_j."""
    cell_hazard: Floats
    """(members, landmarks, cells) the derivative in each cell's sum: without entry, the mean of H(T_i) there."""
    mean_risk: Floats
    """(members, landmarks) the mean of exp(r)."""


class RiskSets:
    """One set of patients' counts on the grid, and the cells that they are summed in."""

    weights: Floats | None = None
    """(landmarks, intervals) None if a cell's sum is over those who leave in it: see `TruncatedRiskSets`."""

    def __init__(
        self,
        edges: Floats,
        counts: Floats,
        starts: tuple[float, ...],
        min_cell: int,
        wanted: int = 1,
        finer: Floats | None = None,
    ) -> None:
        """`counts` is (landmarks, intervals, …): events, all exits, and those of patients who differ at the next.

        Cells hold `min_cell` patients, or the `wanted` number as far as every landmark has that many. They are unions
        of the cells that end at `finer`, if those are summed too: a difference could otherwise be one patient.
        """
        self.counts = counts
        self.enough = counts[..., 1].sum(axis=1) >= min_cell
        self.landmarks_used, differing = distinct_landmarks(self.enough, counts[..., 2], min_cell)
        counts = counts * self.landmarks_used[:, None, None]
        occupied = counts[..., 1].any(axis=0)
        self._occupied, self.edges = occupied, edges[occupied]
        self.events, self.exits = counts[:, occupied, 0], counts[:, occupied, 1]
        sized = np.vstack([self.exits, differing[:, occupied]])
        self.cell_size = int(max(min_cell, sized.sum(axis=1).min(where=sized.any(axis=1), initial=wanted)))
        units = np.searchsorted(self.edges if finer is None else finer, self.edges)
        firsts = np.flatnonzero(np.diff(units, prepend=-1))
        breaks = np.searchsorted(firsts, np.searchsorted(self.edges, starts, side="right"))
        self._first = firsts[merge_small_cells(np.add.reduceat(sized, firsts, axis=1), self.cell_size, breaks)]
        after = np.append(self._first[1:], len(self.edges))[: len(self._first)]
        self.cell_edges = self.edges[after - 1]
        self._cell = np.repeat(np.arange(len(after)), after - self._first)
        at_risk = np.pad(_reverse_cumsum(self.exits), ((0, 0), (0, 1)))
        self._null_sums = at_risk[:, self._first] - at_risk[:, after]
        self._size = np.maximum(self._null_sums, 1)
        self._share = (at_risk[:, :-1] - at_risk[:, after[self._cell]]) / self._size[:, self._cell]

    @property
    def event_terms(self) -> float:
        """The likelihood's terms: events, counted once for each landmark."""
        return float(self.events.sum())

    @property
    def distinct_events(self) -> float:
        """A lower bound on the patients with an event, as one patient may stand at several landmarks."""
        return float(self.events.max(axis=0).sum())

    @property
    def null_fit(self) -> CoxFit:
        """When every score is zero, which the counts alone give."""
        return self.fit(self._null_sums[None], np.zeros(1))

    @property
    def null_hazard(self) -> Floats:
        """(landmarks, cells)"""
        return self.null_fit.cell_hazard[0]

    def baseline(self, edges: Floats, starts: tuple[float, ...], fit: CoxFit) -> Floats:
        """(landmarks, len(edges)) Breslow's cumulative hazard of the first member, on the grid of the counts.

        Until the later landmark that stands for it, a landmark's patients all count with that one's mean risk.
        """
        steps = np.pad(fit.cumulative_hazard[0], ((0, 0), (1, 0)))
        hazard = steps[:, np.searchsorted(self.edges, edges, side="right")]
        for landmark in np.flatnonzero(self.enough & ~self.landmarks_used):
            later, counts = landmark + self.landmarks_used[landmark:].argmax(), self.counts[landmark]
            rate = counts[:, 0] * (edges <= snap(starts[later])) / np.maximum(_at_risk(counts), 1)
            hazard[landmark] = rate.cumsum() / fit.mean_risk[0, later] + hazard[later]
        return hazard

    def fit(self, exp_sums: Floats, event_scores: Floats) -> CoxFit:
        """From Σ exp(r), shaped (members, landmarks, cells), and Σ δ·r, shaped (members,)."""
        later = np.pad(_reverse_cumsum(exp_sums), ((0, 0), (0, 0), (0, 1)))[..., 1:]
        risk = np.where(self.events > 0, self._share * exp_sums[..., self._cell] + later[..., self._cell], 1)
        hazard = np.cumsum(self.events / risk, axis=-1)
        return CoxFit(
            negative_log_likelihood=(self.events * np.log(risk)).sum(axis=(1, 2)) - event_scores,
            cumulative_hazard=hazard,
            cell_hazard=np.add.reduceat(self.exits * hazard, self._first, axis=-1) / self._size,
            mean_risk=exp_sums.sum(-1) / np.maximum(self.exits.sum(-1), 1),
        )


class TruncatedRiskSets(RiskSets):
    """With delayed entry, risk sets are not nested, and sums over those who leave do not add up to them.

    A cell's sum is then Σ_k w_k Σ_{i at risk in k} exp(r_i), over its intervals k, where w_k is the number who leave
    in k. That gives the cell's mean risk, and each of its risk sets is so many patients of that risk.
    Entries are never summed by themselves, and any mix of cells holds all who leave in the first.
    """

    weights: Floats

    def __init__(self, edges: Floats, counts: Floats, *cells: Any) -> None:
        super().__init__(edges, counts, *cells)
        self._at_risk = np.maximum(_at_risk(counts)[:, self._occupied], 1)
        self.weights = self.exits
        self._null_sums = np.add.reduceat(self.exits * self._at_risk, self._first, axis=-1)
        self._size = np.maximum(self._null_sums, 1)

    def fit(self, exp_sums: Floats, event_scores: Floats) -> CoxFit:
        mean = np.maximum(exp_sums / self._size, np.finfo(np.float64).tiny)
        risk = np.where(self.events > 0, self._at_risk * mean[..., self._cell], 1)
        return CoxFit(
            negative_log_likelihood=(self.events * np.log(risk)).sum(axis=(1, 2)) - event_scores,
            cumulative_hazard=np.cumsum(self.events / risk, axis=-1),
            cell_hazard=np.add.reduceat(self.events, self._first, axis=-1) / self._size / mean,
            mean_risk=exp_sums.sum(-1) / np.maximum(self._null_sums.sum(-1), 1),
        )


def risk_sets(edges: Floats, counts: Floats, *cells: Any) -> RiskSets:
    """`RiskSets`, with the same arguments, or `TruncatedRiskSets` if the counts have late entries."""
    return (TruncatedRiskSets if counts[..., _ENTRIES:].any() else RiskSets)(edges, counts, *cells)


def _at_risk(counts: Floats) -> Floats:
    entries = counts[..., _ENTRIES:].sum(-1)
    return _reverse_cumsum(counts[..., 1] - entries) + entries


def _reverse_cumsum(values: Floats) -> Floats:
    return np.cumsum(values[..., ::-1], axis=-1)[..., ::-1]
