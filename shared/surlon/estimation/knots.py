"""Histograms from counts of patients below round values, and the knots that turn a column into normal scores."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr, ndtri

from surlon.core.arrays import Floats
from surlon.data.cohort.roles import Selection
from surlon.features.question import Ask
from surlon.features.scaling import Scaling
from surlon.questions.summaries import MOST_CUTS, RANK_ROUNDS, RankCounts
from surlon.study.schema import Study
from surlon.survival.cox import merge_small_cells

_LARGEST_SCORE, _SCORE_STEP = 2.5, 0.25
_MOST_KNOTS = int(2 * _LARGEST_SCORE / _SCORE_STEP) + 1
_FIRST_CUTS = np.arange(-8, 9)
"""In steps of about half a standard deviation."""
_FEWEST_IN_A_CELL = 3
"""Where `min_cell` is lower, ranks still need some patients to rest on."""


class Histogram(NamedTuple):
    """One column's ascending cuts, and the patients who are below each, and at or below it."""

    cuts: Floats
    below: Floats
    up_to: Floats
    patients: float

    @property
    def sizes(self) -> Floats:
        """The patients below the first cut, at it, between it and the next, and so on."""
        return np.diff(np.column_stack([self.below, self.up_to]).ravel(), prepend=0, append=self.patients)

    def joined(self, cuts: Floats, below: Floats, up_to: Floats) -> "Histogram":
        every = np.hstack([self[:3], (cuts, below, up_to)])
        cuts, below, up_to = every[:, every[0].argsort()]
        return Histogram(cuts, below, up_to, self.patients)

    def scores(self, counts: Floats, min_cell: int) -> Floats:
        """The normal scores at which so many patients lie below. They end where a tail would be too small."""
        tail = min(max(min_cell / self.patients, ndtr(-_LARGEST_SCORE)), 0.5)
        return ndtri(np.clip(counts / self.patients, tail, 1 - tail))

    def finer_cuts(self, min_cell: int) -> Floats:
        """Each crowded interval in a power of two of equal parts, so that the cuts stay round."""
        starts, ends = self.up_to[:-1], self.below[1:]
        width = self.scores(ends, min_cell) - self.scores(starts, min_cell)
        wanted = np.minimum(2 * width / _SCORE_STEP, (ends - starts) / min_cell)
        parts = 2 ** np.floor(np.log2(np.maximum(wanted, 1))).astype(int)
        inner = (np.linspace(self.cuts[at], self.cuts[at + 1], parts[at] + 1)[1:-1] for at in np.flatnonzero(parts > 1))
        return np.concatenate([[], *inner])

    def cells(self, min_cell: int) -> int:
        """How many separate ranges of values hold `min_cell` patients each."""
        return len(merge_small_cells(self.sizes[None], min_cell, np.zeros(0, np.int64)))

    def common_values(self, min_cell: int) -> Floats:
        """Those that `min_cell` patients each have or are near, if that leaves fewer than `min_cell` others."""
        values = np.interp(np.arange(len(self.sizes)), 1 + 2 * np.arange(len(self.cuts)), self.cuts)
        common = self.sizes >= min_cell
        return values[common & (self.sizes[~common].sum() < min_cell)]

    def knots(self, min_cell: int) -> tuple[Floats, Floats]:
        """Cuts that are `min_cell` patients from each other and from the ends, and their rounded scores."""
        middle = (self.below + self.up_to) / 2
        exact = self.scores(middle, 0)
        rounded = np.rint(exact / _SCORE_STEP) * _SCORE_STEP
        inside = (self.up_to >= min_cell) & (self.patients - self.below >= min_cell)
        chosen: list[int] = []
        for score in np.unique(rounded[inside]):
            own = np.flatnonzero(inside & (rounded == score))
            nearest = own[np.abs(ndtr(score) * self.patients - middle[own]).argmin()]
            if not chosen or middle[nearest] - middle[chosen[-1]] >= min_cell:
                chosen.append(nearest)
        return self.cuts[chosen], rounded[chosen]


class Knots(NamedTuple):
    values: Floats
    """(numeric columns, knots) ascending, and the last repeated to fill the row."""
    scores: Floats
    cells: NDArray[np.int64]
    """(numeric columns,) `Histogram.cells`."""
    common: list[Floats]
    """Each column's `Histogram.common_values`."""


def fewest_in_a_cell(study: Study) -> int:
    return max(study.privacy.min_cell, _FEWEST_IN_A_CELL)


def find_histograms(
    ask: Ask, study: Study, training: Selection, scaling: Scaling, patients: Floats
) -> dict[int, Histogram]:
    """Of the columns that are used, and are ranked or have a spline. `patients` have a value in each column.

    A cut follows from the rounded mean and spread, and from counts alone.
    """
    columns, min_cell = len(study.data.numeric), fewest_in_a_cell(study)
    used = np.flatnonzero(scaling.table_gain[0, :columns] * RankCounts.columns(study))
    steps = 2.0 ** np.rint(-np.log2(scaling.table_gain[0, used]) - 1)
    cuts = [
        (np.rint(mean / step) + _FIRST_CUTS) * step for mean, step in zip(scaling.table_mean[used], steps, strict=True)
    ]
    none = np.zeros(0)
    histograms = [Histogram(none, none, none, count) for count in patients[used]]
    for _ in range(RANK_ROUNDS):
        asked, wanted = np.zeros((columns, MOST_CUTS)), np.zeros((columns, MOST_CUTS), bool)
        for column, own in zip(used, cuts, strict=True):
            asked[column, : len(own)], wanted[column, : len(own)] = own, True
        if not wanted.any():
            break
        counts = np.rint(ask(RankCounts(selection=training, cuts=asked, wanted=wanted)))
        histograms = [
            histogram.joined(own, *counts[:, column, : len(own)])
            for histogram, column, own in zip(histograms, used, cuts, strict=True)
        ]
        cuts = [histogram.finer_cuts(min_cell) for histogram in histograms]
    return dict(zip(used.tolist(), histograms, strict=True))


def rank_knots(study: Study, histograms: dict[int, Histogram]) -> Knots:
    columns, min_cell = len(study.data.numeric), fewest_in_a_cell(study)
    blank = np.zeros((columns, _MOST_KNOTS))
    found = Knots(blank, blank.copy(), np.zeros(columns, np.int64), [np.zeros(0)] * columns)
    for column, histogram in histograms.items():
        if len((knots := histogram.knots(min_cell))[0]) > 1:
            found.values[column], found.scores[column] = np.pad(
                knots, ((0, 0), (0, _MOST_KNOTS - len(knots[0]))), "edge"
            )
            found.cells[column], found.common[column] = histogram.cells(min_cell), histogram.common_values(min_cell)
    return found
