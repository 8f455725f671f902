"""Patterns that a column shows only if it was filled in during follow-up, as functions of arrays.

Each must hold almost without exception, which sets it apart from a strong predictor, and be less likely than `chance`
among unrelated columns.
"""

from dataclasses import dataclass
from functools import cached_property
from math import log

import numpy as np

from surlon.core.arrays import Flags, Floats
from surlon.data.cohort.leakage import EXCEPTIONS, log_choose

_UNITS = np.array([7, 12, 24, 365.25 / 84, 365.25 / 12, 365.25 / 7, 365.25])
_FACTORS = np.concatenate([[1], _UNITS, 1 / _UNITS])
"""A second time may be in hours, days, weeks, months or years."""
_SLACK = np.where(_FACTORS == 1, 1 + 1e-6, 1.016)
"""A month may have 30 days."""
_SOME, _NEAR, _BESIDE = 0.03, 1.25, 1.15
_FEWEST_VALUES = 6


def _log_poisson_tail(seen: Floats, expected: Floats) -> Floats:
    """Chernoff's bound on a count that lies this far from what is expected."""
    return seen - expected - seen * np.log(np.maximum(seen, 1e-9) / np.maximum(expected, 1e-9))


def avoids(marked: Flags, group: Flags, chance: float) -> bool:
    """Whether hardly any of the group is marked."""
    count, marks, size, both = len(marked), int(marked.sum()), int(group.sum()), int((marked & group).sum())
    if not marks or both > EXCEPTIONS * marks * size / count:
        return False
    ways = log_choose(marks, both) + log_choose(count - marks, size - both) - log_choose(count, size)
    return ways + log(both + 1) < log(chance)


def begins_at(known: Flags, time: Floats, event: Flags, chance: float) -> float | None:
    """The follow-up that a patient needs in order to have a value, if there is one.

    Early events must lack the value too. A test that was dropped over the years is missing in the last recruits, who
    are all censored early.
    """
    if known.all() or not known.any():
        return None
    times = np.sort(time[known])
    # A stray value or two must not hide the pattern.
    for start in np.unique(times[[0, len(times) // 500, len(times) // 200]]):
        early = time < start
        events_too = (early & event).sum() * known.mean() >= 3 or avoids(known[event], early[event], 0.05)
        if events_too and early.mean() >= EXCEPTIONS and avoids(known, early, chance):
            return float(start)
    return None


def is_rare_early(marked: Flags, time: Floats, chance: float) -> bool:
    """Whether the shortest follow-ups have under half their share of the marks."""
    seen = np.cumsum(marked[np.argsort(time)], dtype=float)
    expected = np.arange(1, len(time) + 1) * marked.sum() / max(len(time), 1)
    return bool(np.any((seen < expected / 2) & (_log_poisson_tail(seen, expected) < log(chance))))


def one_cycle(values: Floats, time: Floats) -> Flags:
    """All patients, unless a few pairs of value and time recur equally often, as in a made-up table: then each pair
    once, since its repeats are no evidence."""
    _, first, counts = np.unique(np.nan_to_num(values) + 1j * time, return_index=True, return_counts=True)
    is_cyclic = counts.min() > 1 and counts.max() <= 1.25 * counts.min() + 1
    return np.isin(np.arange(len(time)), first) if is_cyclic else np.ones(len(time), bool)


def _half_step(values: Floats) -> float:
    """How far rounding may have moved a value."""
    steps = np.diff(np.unique(values[np.isfinite(values)]))
    return float(np.min(steps[steps > 1e-9], initial=1)) / 2


@dataclass(frozen=True, eq=False)
class SecondTime:
    """A column of times after the origin."""

    cause: str
    earlier: Flags
    """Where it comes before the end of follow-up."""
    same: Flags
    may_be_entry: bool


@dataclass(frozen=True, eq=False)
class FollowUp:
    time: Floats
    start: Floats
    """Up to this time, anything is rightly known of a patient."""

    @cached_property
    def _rounding(self) -> float:
        return _half_step(self.time)

    @cached_property
    def _shuffled(self) -> Floats:
        return np.random.default_rng(0).permutation(self.time)

    def _ratios(self, values: Floats, time: Floats, rounding: float) -> tuple[Floats, Floats]:
        """The least and the most that each value can be, as a multiple of the time."""
        return (values - rounding) / (time + self._rounding), (values + rounding) / np.maximum(
            time - self._rounding, 1e-12
        )

    def ends_alike(self, values: Floats) -> bool:
        """Whether many values stop just where many follow-ups do, as at the end of a trial. So may a score."""
        end = self.time.max()
        is_shared = np.fmax.reduce(values) == end and min(np.mean(values == end), np.mean(self.time == end)) > 0.1
        return bool(is_shared) and len(np.unique(values[values > 0])) >= 2 * _FEWEST_VALUES

    def second_time(self, values: Floats, chance: float, rounding: float | None = None) -> SecondTime | None:
        """Whether the values, in some unit, equal the follow-up for many patients, or closely bound it for all."""
        usable = values > 0
        if len(np.unique(values[usable])) < _FEWEST_VALUES or ((values < 0).mean() > _SOME and values.min() != -1):
            return None
        usable &= one_cycle(values, self.time)
        rounding = _half_step(values) if rounding is None else rounding
        own, count = values[usable], usable.sum()

        def counts(time: Floats, shift: float = 1) -> tuple[Floats, Floats, Floats]:
            """For each unit: how many values are clearly below the time, equal to it, and clearly above it."""
            least, most = map(np.sort, self._ratios(own, time[usable], rounding))
            below = np.searchsorted(most, shift * _FACTORS / _SLACK)
            above = count - np.searchsorted(least, shift * _FACTORS * _SLACK)
            return below * 1.0, (count - below - above) * 1.0, above * 1.0

        def bounds(beyond: Floats, expected: Floats, within_reach: Floats) -> Flags:
            is_close = within_reach >= np.maximum(_SOME * count, 10 * (beyond + 0.5))
            return is_close & (beyond <= EXCEPTIONS * expected) & (_log_poisson_tail(beyond, expected) < log(chance))

        below, same, above = counts(self.time)
        below_by_chance, same_by_chance, above_by_chance = counts(self._shuffled)
        usual = np.max([same_by_chance, counts(self.time, _BESIDE)[1], counts(self.time, 1 / _BESIDE)[1]], axis=0) + 1
        is_equal = (same >= np.maximum(_SOME * count, 2 * usual)) & (_log_poisson_tail(same, usual) < log(chance))
        is_above = bounds(below, below_by_chance, count - counts(self.time, _NEAR)[2] - below)
        is_below = bounds(above, above_by_chance, count - counts(self.time, 1 / _NEAR)[0] - above)
        for unit in sorted(np.flatnonzero(is_equal | is_above | is_below), key=lambda unit: -same[unit]):
            factor = _FACTORS[unit]
            if np.mean((own - rounding) / factor > self.start[usable] * _SLACK[unit]) < _SOME:
                continue
            least, most = self._ratios(values, self.time, rounding)
            earlier = (values > 0) & (most < factor / _SLACK[unit])
            equal = (values > 0) & ~earlier & (least <= factor * _SLACK[unit])
            side = "less" if is_above[unit] else "more"
            cause = f"equals the follow-up for {equal.mean():.0%} of patients"
            cause = cause if is_equal[unit] else f"is never {side} than the follow-up, and often close to it"
            return SecondTime(cause + ", in another unit" * bool(unit), earlier, equal, bool(is_below[unit]))
        return None


def goes_with(flag: Flags, second: SecondTime, event: Flags, chance: float) -> bool:
    """Whether a flag is the status of a second time: the same for all whose two times show what happened."""
    groups = second.earlier, second.same & event, second.same & ~event, event, ~event
    return any(avoids(marked, group, chance) for marked in (flag, ~flag) for group in groups)
