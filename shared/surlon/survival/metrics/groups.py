"""Quantile groups of the pooled scores, found from counts alone. Group g holds cuts[g − 1] < score ≤ cuts[g]."""

from bisect import bisect
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from surlon.core.arrays import Floats

SCORE_LIMIT = 20.0
MAX_GROUPS = 1024
MAX_RANKS = 8192
"""The most groups of a sum that has no time axis, where `min_cell` is 1."""
_MOST_CELLS = 2**22
_MAX_ROUNDS = 8
_PIECES_IN_GROUP = 3
_SAME_SCORE = 1e-8

Enough = Callable[[int, int], bool]
"""Whether the groups from one bound up to another may be joined into a group of their own."""


class Grouping(NamedTuple):
    """A bound is a place between groups: the number of groups below it."""

    cuts: Floats
    sizes: Floats
    constant: bool
    """Whether every patient was found to have the same score."""
    spread: Floats
    """(groups,) the mean distance between two patients of a group, over that between two of different groups.

    Distances are between the normal scores of the patients' ranks, so they need only the counts. 0 is a true tie.
    """
    marks: NDArray[np.int64]
    """The bound at each score that was wanted as a cut, or −1 where that score lies within a group."""

    def coarser(self, size: int, min_cell: int) -> "Grouping":
        """With at least `size` patients in a group, or `min_cell` between two marks."""
        below = np.append(0, self.sizes.cumsum()).tolist()
        bounds = with_marks([0, len(self.sizes)], self.marks, lambda low, high: below[high] - below[low] >= min_cell)
        return self.joined(divided(bounds, lambda low, high: below[high] - below[low] >= size))

    def joined(self, bounds: Sequence[int]) -> "Grouping":
        """With only these bounds, less those of empty groups."""
        below = np.append(0, self.sizes.cumsum())
        ends, first = np.unique(below[list(bounds)], return_index=True)
        at = np.searchsorted(ends, below[self.marks])
        return Grouping(
            cuts=self.cuts[np.array(bounds)[first[1:-1]] - 1],
            sizes=np.diff(ends),
            constant=self.constant,
            spread=_spread(self.sizes.round().astype(np.int64), self.spread == 0, np.diff(ends).astype(np.int64)),
            marks=np.where((self.marks >= 0) & (ends[at] == below[self.marks]), at, -1),
        )


def with_marks(bounds: Sequence[int], marks: Iterable[int], enough: Enough) -> list[int]:
    """`bounds`, and each of `marks` in turn that leaves enough on both sides."""
    kept = list(bounds)
    for mark in marks:
        at = bisect(kept, mark)
        if 0 < at < len(kept) and enough(kept[at - 1], mark) and enough(mark, kept[at]):
            kept.insert(at, int(mark))
    return kept


def divided(bounds: Sequence[int], enough: Enough) -> list[int]:
    """`bounds` and more, from the top down, so that those left over join the lowest scores, where events are fewest."""
    kept = list(bounds)
    for low, top in pairwise(bounds):
        high = top
        for bound in range(top - 1, low, -1):
            if enough(bound, high) and enough(low, bound):
                kept.append(high := bound)
    return sorted(kept)


def group_size(patients: int, intervals: int, min_cell: int, columns: int = 2) -> int:
    """The fewest patients in a group. A long time axis gets fewer groups, so that the table fits in a message."""
    groups = min(int(np.clip(2**18 // intervals, MAX_GROUPS // 4, MAX_GROUPS)), _MOST_CELLS // (intervals * columns))
    return max(min_cell, ceil(patients / groups))


def find_cuts(
    count: Callable[[list[Floats]], list[Floats]],
    patients: Sequence[int],
    sizes: Sequence[int],
    wanted: Sequence[Floats],
    min_cell: int,
) -> list[Grouping]:
    """For several rankings at once, cuts that leave at least sizes[i] patients in each group.

    `count` gives the patients between given cuts. Each round divides only the ranges that hold more than a group,
    so the search learns a score no more finely than the groups need. Each of the scores wanted[i] becomes a cut if
    that leaves `min_cell` patients on both sides.
    """
    cuts: list[Floats] = [np.empty(0) for _ in patients]
    counts = [np.array([float(total)]) for total in patients]
    for round_ in range(_MAX_ROUNDS):
        finer = [_divide(*ranking) for ranking in zip(cuts, counts, sizes, strict=True)]
        if not round_:
            finer = [np.union1d(*both) for both in zip(finer, wanted, strict=True)]
        if all(len(new) == len(old) for new, old in zip(finer, cuts, strict=True)):
            break
        for index, (tried, found) in enumerate(zip(finer, count(finer), strict=True)):
            useful = found[:-1] + found[1:] > 0
            cuts[index], counts[index] = tried[useful], found[np.append(useful, True)].round()
    groupings = []
    for tried, found, size, scores in zip(cuts, counts, sizes, wanted, strict=True):
        constant = bool(found.sum() >= 2 * size and np.count_nonzero(found) == 1)
        # A range that the search could not divide holds one score.
        ranges = Grouping(tried, found, constant, (found <= size).astype(float), np.searchsorted(tried, scores) + 1)
        groupings.append(ranges.coarser(size, min_cell))
    return groupings


def _spread(pieces: NDArray[np.int64], tied: NDArray[np.bool_], sizes: NDArray[np.int64]) -> Floats:
    """`Grouping.spread` for groups of `sizes` patients, made of `pieces` of which some hold only one score."""
    if len(sizes) < 2:
        return np.zeros(len(sizes))
    piece, group = np.repeat(np.arange(len(pieces)), pieces), np.repeat(np.arange(len(sizes)), sizes)
    patients, rank = len(piece), np.arange(len(piece))
    place = ndtri((rank + 0.5) / patients)
    place = np.where(tied[piece], np.bincount(piece, place)[piece] / pieces[piece], place)
    # The gap below a patient lies between all those before them and all the rest.
    gap, before = np.diff(place, prepend=place[0]), rank - (sizes.cumsum() - sizes)[group]
    distance, pairs = np.bincount(group, gap * before * (sizes[group] - before)), sizes * (sizes - 1) / 2
    between = (gap @ (rank * (patients - rank)) - distance.sum()) / (patients * (patients - 1) / 2 - pairs.sum())
    return distance / np.maximum(pairs, 1) / between


def _divide(cuts: Floats, counts: Floats, size: int) -> Floats:
    if counts.sum() < 2 * size:
        return cuts
    bounds = np.concatenate([[-SCORE_LIMIT], cuts, [SCORE_LIMIT]])
    crowded = np.flatnonzero((counts > size) & (np.diff(bounds) > _SAME_SCORE))
    pieces = np.ceil(_PIECES_IN_GROUP * counts / size).astype(np.int64)
    added = [np.linspace(bounds[i], bounds[i + 1], pieces[i] + 1)[1:-1] for i in crowded]
    return np.unique(np.concatenate([cuts, *added]))


def quantile_labels(sizes: NDArray[np.float64], parts: int) -> NDArray[np.int64]:
    """Which of `parts` equal shares of the patients each ordered, non-empty group belongs to, by its middle."""
    return ((np.cumsum(sizes) - sizes / 2) * parts / np.sum(sizes)).astype(np.int64)
