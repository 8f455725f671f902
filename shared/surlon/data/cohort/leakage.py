"""Inputs that restate the outcome under another name, such as a status in words or an age at death.

Only a match that is both almost exact and far too good for chance is refused, so a strong predictor passes, and so
does a coincidence at a small site.
"""

from collections.abc import Iterator
from math import lgamma, log

import numpy as np
from numpy.typing import NDArray

from surlon.data.cohort.records import Records
from surlon.study.data import DataSettings
from surlon.survival.outcome import Outcome

CHANCE = 1e-7
EXCEPTIONS = 0.02
"""The share of the rarer outcome that a restatement may get wrong."""
_FEW_VALUES = 12
_EXACT = 0.999
_SAMPLE = 20_000


def find_leaks(records: Records, data: DataSettings, reached: NDArray[np.float64] | None) -> dict[str, str]:
    """Each input that restates something, and what. `reached` is 1 at a visit whose diagnosis is the event's, 0 at
    one with another diagnosis, and NaN without one."""
    return {name: restated for name, restated in _leaks(records, data, reached) if name not in data.trusted}


def _stride(values: NDArray[np.generic]) -> int:
    return len(values) // _SAMPLE + 1


def inputs_at(records: Records, visits: NDArray[np.int64]) -> NDArray[np.float64]:
    """(len(visits), inputs) each number or level's position, or NaN."""
    numeric, categories = records.numeric.take(visits, axis=0), records.categorical.take(visits, axis=0)
    return np.hstack([numeric, np.where(categories < 0, np.nan, categories)]) if categories.shape[1] else numeric


def _leaks(records: Records, data: DataSettings, reached: NDArray[np.float64] | None) -> Iterator[tuple[str, str]]:
    outcome, episodes, first = records.outcome, records.episodes, records.offsets[:-1]
    ending = f"the follow-up time ('{data.time or data.stop or data.status}')"
    times = {ending: outcome.time}
    if outcome.entry is not None:
        times |= {f"the entry ('{data.entry}')": outcome.entry, "the time at risk": outcome.time - outcome.entry}
    yield from _restatements(records, data, first, outcome, times)
    if episodes:
        # Later rows are compared with their length: a count of rows, or an age, rightly grows with their stop.
        length = {f"the row's length ('{data.stop}')": episodes.time - records.visit_time}
        yield from _restatements(records, data, np.arange(len(episodes.time)), episodes, length)
        yield from _restatements(records, data, first, episodes.take(first), {ending: episodes.time[first]})
    if reached is not None:
        visits = np.flatnonzero(~np.isnan(reached))[:: _stride(reached)]
        for name, values in zip(data.inputs, inputs_at(records, visits).T, strict=True):
            known = ~np.isnan(values)
            if tells(values[known], reached[visits][known] == 1):
                yield name, f"the diagnosis ('{data.status}')"


def _restatements(
    records: Records,
    data: DataSettings,
    visits: NDArray[np.int64],
    outcome: Outcome,
    times: dict[str, NDArray[np.float64]],
) -> Iterator[tuple[str, str]]:
    """The inputs at these visits against their outcomes, and against some times by name."""
    sample = np.flatnonzero(np.isfinite([outcome.time, *times.values()]).all(axis=0))[:: _stride(visits)]
    inputs, event, competing = inputs_at(records, visits[sample]), outcome.event[sample], outcome.competing
    happening = f"the event ('{data.status}')"
    contrasts = [(happening, event, np.ones_like(event))]
    if competing is not None:
        # A flag of death is also raised after the event, so each cause is compared with censoring alone.
        contrasts += [(happening, event, ~competing[sample]), ("the competing event", competing[sample], ~event)]
    for position, (name, values) in enumerate(zip(data.inputs, inputs.T, strict=True)):
        numeric = position < len(data.numeric)
        told = [what for what, ends, among in contrasts if _gives_away(values[among], ends[among], numeric)]
        told += [what for what, time in times.items() if numeric and not told and ranks_alike(values, time[sample])]
        yield from ((name, what) for what in told[:1])
    for what, time in times.items():
        yield from ((data.numeric[at], what) for at in adds_up_to(inputs[:, : len(data.numeric)], time[sample]))


def _gives_away(values: NDArray[np.float64], outcome: NDArray[np.bool_], numeric: bool) -> bool:
    return tells(values, outcome) or tells(np.isnan(values) * 1.0, outcome) or (numeric and divides(values, outcome))


def log_choose(n: int, k: int) -> float:
    return lgamma(n + 1) - lgamma(k + 1) - lgamma(n - k + 1)


def _beyond_chance(outcome: NDArray[np.bool_], wrong: int, log_rules: float) -> bool:
    """By a union bound: of all ways to deal out the outcomes, hardly any fit one of the rules this well."""
    count, rarer = len(outcome), int(min(outcome.sum(), (~outcome).sum()))
    if wrong > EXCEPTIONS * rarer:
        return False
    return log_rules + log(wrong + 1) + log_choose(count, wrong) - log_choose(count, rarer) < log(CHANCE)


def tells(values: NDArray[np.float64], outcome: NDArray[np.bool_]) -> bool:
    """Whether each of a few values, missing among them, goes with one outcome."""
    levels, codes = np.unique(values, return_inverse=True)
    if len(levels) > _FEW_VALUES:
        return False
    table = np.bincount(2 * codes + outcome, minlength=2 * len(levels)).reshape(-1, 2)
    return _beyond_chance(outcome, int(table.min(axis=1).sum()), len(levels) * log(2))


def divides(values: NDArray[np.float64], outcome: NDArray[np.bool_]) -> bool:
    """Whether one threshold parts the outcomes without exception."""
    known = ~np.isnan(values)
    one, other = values[known & outcome], values[known & ~outcome]
    apart = len(one) and len(other) and (one.max() < other.min() or other.max() < one.min())
    return bool(apart) and _beyond_chance(outcome[known], 0, log(2))


def ranks_alike(values: NDArray[np.float64], time: NDArray[np.float64]) -> bool:
    """Whether the values put patients in the order of their follow-up, whatever the unit or the curve."""
    ranks = []
    for series in (values[~np.isnan(values)], time[~np.isnan(values)]):
        levels, codes, counts = np.unique(series, return_inverse=True, return_counts=True)
        if len(levels) <= _FEW_VALUES:
            return False
        ranks.append((np.cumsum(counts) - counts / 2)[codes])
    return abs(np.corrcoef(ranks[0], ranks[1])[0, 1]) > _EXACT


def adds_up_to(inputs: NDArray[np.float64], time: NDArray[np.float64]) -> list[int]:
    """The columns of a weighted sum that equals the follow-up, as an age at death less an age at entry does."""
    usable = np.flatnonzero(np.isnan(inputs).sum(axis=0) <= 0.05 * len(inputs))
    complete = ~np.isnan(inputs[:, usable]).any(axis=1)
    inputs, time = inputs[complete][:, usable], time[complete]
    if len(time) < 2 * len(usable) + 20 or len(np.unique(time)) <= _FEW_VALUES or np.abs(inputs).max(initial=0) > 1e100:
        return []
    spread = inputs.std(axis=0)
    inputs, time = (inputs - inputs.mean(axis=0)) / np.where(spread > 0, spread, 1), (time - time.mean()) / time.std()
    weights = np.linalg.lstsq(inputs.T @ inputs, inputs.T @ time)[0]
    return usable[np.abs(weights) > 0.1].tolist() if np.var(time - inputs @ weights) < 1 - _EXACT else []
