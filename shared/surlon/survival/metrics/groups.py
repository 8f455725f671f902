"""Quantile groups of the pooled scores, found from counts alone. Group g holds cuts[g − 1] < score ≤ cuts[g]."""

from collections.abc import Callable, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

SCORE_LIMIT = 20.0
MAX_GROUPS = 1024
_MAX_ROUNDS = 8
_PIECES_IN_GROUP = 3
_SAME_SCORE = 1e-8

Floats = NDArray[np.float64]


class Grouping(NamedTuple):
    cuts: Floats
    constant: bool
    """Whether every patient was found to have the same score."""
    spread: Floats
    """(groups,) the mean distance between two patients of a group, over that between two of different groups.

    Distances are between the normal scores of the patients' ranks, so they need only the counts. 0 is a true tie.
    """


def group_size(patients: int, intervals: int, min_cell: int) -> int:
    """The fewest patients in a group. A long time axis gets fewer groups, so that the table stays a few megabytes."""
    groups = int(np.clip(2**18 // intervals, MAX_GROUPS // 4, MAX_GROUPS))
    return max(min_cell, ceil(patients / groups))


def find_cuts(
    count: Callable[[list[Floats]], list[Floats]], patients: Sequence[int], sizes: Sequence[int]
) -> list[Grouping]:
    """For several rankings at once, cuts that leave at least sizes[i] patients in each group.

    `count` gives the patients between given cuts. Each round divides only the ranges that hold more than a group,
    so the search learns a score no more finely than the groups need.
    """
    cuts: list[Floats] = [np.empty(0) for _ in patients]
    counts = [np.array([float(total)]) for total in patients]
    for _ in range(_MAX_ROUNDS):
        finer = [_divide(*ranking) for ranking in zip(cuts, counts, sizes, strict=True)]
        if all(len(new) == len(old) for new, old in zip(finer, cuts, strict=True)):
            break
        for index, (tried, found) in enumerate(zip(finer, count(finer), strict=True)):
            useful = found[:-1] + found[1:] > 0
            cuts[index], counts[index] = tried[useful], found[np.append(useful, True)]
    return [_grouping(*ranking) for ranking in zip(cuts, counts, sizes, strict=True)]


def _grouping(tried: Floats, counts: Floats, size: int) -> Grouping:
    cuts = _merge(tried, counts, size)
    constant = len(tried) > 0 and np.count_nonzero(counts) == 1
    if not len(cuts):
        return Grouping(cuts, constant, np.zeros(1))
    piece = np.repeat(np.arange(len(counts)), counts.round().astype(np.int64))
    place = ndtri((np.arange(len(piece)) + 0.5) / len(piece))
    # A range that the search could not divide holds one score.
    place = np.where(counts[piece] > size, np.bincount(piece, place)[piece] / counts[piece], place)
    groups = np.split(place, np.searchsorted(piece, np.searchsorted(tried, cuts), side="right"))
    distance, pairs = np.array([_distances(group) for group in groups]).T
    between = np.subtract(_distances(place), (distance.sum(), pairs.sum()))
    return Grouping(cuts, constant, distance / np.maximum(pairs, 1) / (between[0] / between[1]))


def _distances(ascending: Floats) -> tuple[float, float]:
    """The sum of the distances over all pairs, and the number of pairs."""
    count = len(ascending)
    below = np.arange(1, count)
    return float(np.diff(ascending) @ (below * (count - below))), count * (count - 1) / 2


def _divide(cuts: Floats, counts: Floats, size: int) -> Floats:
    if counts.sum() < 2 * size:
        return cuts
    bounds = np.concatenate([[-SCORE_LIMIT], cuts, [SCORE_LIMIT]])
    crowded = np.flatnonzero((counts > size) & (np.diff(bounds) > _SAME_SCORE))
    pieces = np.ceil(_PIECES_IN_GROUP * counts / size).astype(np.int64)
    added = [np.linspace(bounds[i], bounds[i + 1], pieces[i] + 1)[1:-1] for i in crowded]
    return np.unique(np.concatenate([cuts, *added]))


def _merge(cuts: Floats, counts: Floats, size: int) -> Floats:
    """From the top down, so that the patients left over join the lowest scores, where events are fewest."""
    kept, closed, total = [], 0.0, counts.sum()
    for cut, above in zip(cuts[::-1], counts[::-1].cumsum(), strict=False):
        if above - closed >= size and total - above >= size:
            kept.append(cut)
            closed = above
    return np.array(kept[::-1], np.float64)


def quantile_labels(sizes: NDArray[np.float64], parts: int) -> NDArray[np.int64]:
    """Which of `parts` equal shares of the patients each ordered, non-empty group belongs to, by its middle."""
    return ((np.cumsum(sizes) - sizes / 2) * parts / np.sum(sizes)).astype(np.int64)
