"""The ranges of inputs that have no public one, from noisy histograms.

An input's order of magnitude comes first. Then its histogram zooms in until the values fill several bins, which finds
a small spread around a large offset. A range need only be rough: the clipped moments close in from it.
"""

import numpy as np

from surlon.core.arrays import Floats
from surlon.core.bundle import Array, Bundle
from surlon.estimation.job import Job
from surlon.features.scaling import lacks_range
from surlon.questions.plan import private_plan
from surlon.questions.range_counts import BINS, BY_MAGNITUDE, BY_VALUE, DONE, MAGNITUDES, RangeCounts, points_of

_INDICATOR = (0.0, 1.0)
_STEPS_FOR_MOMENTS = 4
_SURE, _LIKELY, _SEEN = 4.5, 3.5, 2.5
"""Standard deviations of noise. Magnitudes need the most, since all cells of every indicator are noise alone."""
_FILLED_BINS = 4
_MOST_LOOKS = 4
_MEMORY = 0.8
"""Earlier looks count for less, because more inputs shared each patient's norm then."""
_NEGLIGIBLE = 0.03
"""A share of an input's values that need not lie in its range."""


class Search(Bundle):
    """For one input."""

    mode: int = BY_MAGNITUDE
    window: tuple[float, float] = _INDICATOR
    """What the next histogram covers, or in the end the range."""
    wider: tuple[float, float] | None = None
    """The last window that was seen to hold the values."""
    counts: Array | None = None
    """Summed over the `looks` at this window."""
    looks: int = 0


class Searches(Bundle):
    inputs: tuple[Search, ...]
    steps: int = 0
    unsized: tuple[float, ...] = ()
    """At each step, in units of noise: the patients with a value whose magnitude was yet to be found."""
    first_total: Array | None = None
    """The first step's answer, until the second has shown it to the sites."""


def find_ranges(job: Job) -> tuple[Floats, int]:
    """(inputs without a range, 2), and the steps spent. An input with hardly a value but 0 and 1 gets that range."""
    noise = job.noise("normalisation")
    most = private_plan(job.study).release("normalisation", job.training).answers - _STEPS_FOR_MOMENTS
    # Where the noise is shared, a site that took its own answer from the total would count as a colluder.
    compares = job.sites > 1 and job.study.privacy.honest_sites(job.sites) == 1

    def look(state: Searches) -> Searches:
        job.begin("ranges", state.steps, most)
        low, high = np.array([each.window for each in state.inputs]).T.copy()
        mode = np.array([each.mode for each in state.inputs], np.int64)
        question = RangeCounts(selection=job.training, step=state.steps, mode=mode, low=low, high=high)
        answer = job.ask(question.replace(first_total=state.first_total))
        histograms = answer[:-1].reshape(len(mode), -1) / noise
        inputs = tuple(map(_advanced, state.inputs, histograms))
        unsized, shown = (*state.unsized, answer[-1] / noise), answer if compares and not state.steps else None
        return Searches(inputs=inputs, steps=state.steps + 1, unsized=unsized, first_total=shown)

    def done(state: Searches) -> bool:
        modes = {each.mode for each in state.inputs}
        sizing = BY_MAGNITUDE in modes and (state.steps < 2 or sum(state.unsized[-2:]) > _SEEN)
        return state.steps >= most or not (sizing or BY_VALUE in modes)

    first = Searches(inputs=(Search(),) * int(lacks_range(job.study).sum()))
    found = job.checkpoint.iterate(job.stage("ranges"), first, look, done)
    return np.array([each.window for each in found.inputs]), found.steps


def _advanced(search: Search, histogram: Floats) -> Search:
    """`histogram` is in units of its noise."""
    if search.mode == DONE:
        return search
    counts = histogram if search.counts is None else _MEMORY * search.counts + histogram
    search = search.replace(counts=counts, looks=search.looks + 1)
    noise = np.linalg.norm(_MEMORY ** np.arange(search.looks))
    return (_by_magnitude if search.mode == BY_MAGNITUDE else _by_value)(search, counts / noise)


def _by_magnitude(search: Search, counts: Floats) -> Search:
    strength, start, end = _strongest(counts, widths=(1, 2, 3))
    if strength < _SURE:
        return search
    while end < len(counts) and counts[end] > max(_SEEN, _NEGLIGIBLE * counts[start:end].sum()):
        end += 1
    top = MAGNITUDES[min(end, len(MAGNITUDES)) - 1]
    return Search(mode=BY_VALUE, window=(-top, top))


def _by_value(search: Search, counts: Floats) -> Search:
    low, high = search.window
    bins, outside, on_points = counts[1 : BINS + 1], counts[0] + counts[BINS + 1], counts[BINS + 2 : BINS + 5]
    runs = _runs(bins)
    inside = sum(bins[start:end].sum() for start, end in runs) + on_points[on_points > _SEEN].sum()
    if outside > max(_SEEN, inside / 4):
        # The window was drawn around a peak, and missed the rest.
        if search.wider:
            return Search(mode=DONE, window=search.wider)
        return Search(mode=BY_VALUE, window=(4 * low, 4 * high))

    least, width = _NEGLIGIBLE * inside, (high - low) / BINS
    ends = [low + width * edge for run in runs if bins[slice(*run)].sum() > least for edge in run]
    points = points_of(np.array(low), np.array(high))[on_points > max(_SURE if runs else _LIKELY, least)].tolist()
    if not ends and set(points) <= set(_INDICATOR):
        if search.looks < _MOST_LOOKS:
            return search
        return Search(mode=DONE, window=_INDICATOR if set(points) == set(_INDICATOR) else search.window)
    if not ends and len(points) == 1:
        # A count or a code, whose other values are rare.
        return Search(mode=DONE, window=(points[0] - 1, points[0] + 1))
    lowest, highest = min(ends + points), max(ends + points)
    if not ends or highest - lowest > (_FILLED_BINS - 0.5) * width or width < 1e-13 * abs(high):
        return Search(mode=DONE, window=(lowest, highest))
    return Search(mode=BY_VALUE, window=(lowest - width / 3, highest + width / 3), wider=search.window)


def _runs(bins: Floats) -> list[tuple[int, int]]:
    """The stretches of bins that stand out of the noise, strongest first."""
    rest, runs = bins.copy(), list[tuple[int, int]]()
    while (best := _strongest(rest, widths=(1, 2, 3, 4, 6, 8, 12)))[0] > (_SURE if runs else _LIKELY):
        runs.append(best[1:])
        rest[slice(*best[1:])] = -np.inf
    return runs


def _strongest(counts: Floats, widths: tuple[int, ...]) -> tuple[float, int, int]:
    """The stretch of cells whose sum stands out most: by how many standard deviations, its start and its end."""
    sums = {width: np.convolve(counts, np.full(width, width**-0.5), "valid") for width in widths}
    return max((float(each.max()), int(each.argmax()), int(each.argmax()) + width) for width, each in sums.items())
