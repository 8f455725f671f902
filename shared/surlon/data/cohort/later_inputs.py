"""Inputs that were filled in during follow-up: a later visit's column, or the time and status of another endpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Flags, Floats
from surlon.core.spelling import MISSING, value_key, words
from surlon.data.cohort.hindsight import FollowUp, SecondTime, avoids, begins_at, goes_with, one_cycle
from surlon.data.cohort.leakage import CHANCE, EXCEPTIONS, divides, inputs_at, tells
from surlon.data.cohort.records import Records
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.visits import Visits, with_more_columns
from surlon.data.tables.reading import TableSource
from surlon.study.data import DataSettings

_SAMPLE = 5000
_MOST_STATES, _MOST_PAIRED = 8, 200
_CHEAP_CELLS = 2_000_000
_EARLIEST = 6


def later_inputs(
    records: Records, visits: Visits, clock: Clock, first_landmark: float, source: "TableSource | None"
) -> dict[str, str]:
    """Each input that cannot have been known at the first landmark, and what shows it."""
    data = visits.data
    search = Search(records, data, first_landmark, CHANCE)
    if not len(search.patients) or not data.inputs:
        return {}
    first = visits.take(visits.starts[search.patients])
    origin = clock.origin[first.owner]
    search = replace(search, origin=origin if origin.any() and not clock.dated else None)
    found = search.gaps() | search.thresholds() | search.times() | search.statuses(search.second_times)
    if search.flags.keys() - found.keys() - set(data.trusted):
        found |= search.statuses(dict(_unused_times(search, first, clock, source))) | found
    return {name: found[name] for name in data.inputs if name in found and name not in data.trusted}


def _unused_times(
    search: "Search", first: Visits, clock: Clock, source: "TableSource | None"
) -> Iterator[tuple[str, SecondTime]]:
    """A status gives the outcome away even if its time is no input. A slow table is read again only on suspicion."""
    unused = first.unused_titles()
    if (first.table.files or len(unused) * len(first.table) > _CHEAP_CELLS) and not search.one_sided():
        return
    wider = with_more_columns(first, source, unused := unused[:_MOST_PAIRED])
    for column in map(wider.column, unused):
        if column.holds_dates and clock.dated:
            found = search.follow_up.second_time(
                clock.elapsed(wider, column, column.dates(clock.date_order or "dmy")), search.chance
            )
        else:
            found = search.as_time(column.numbers(first.data.decimal))
        # The follow-up itself, in another form, has no status of its own.
        if found and found.same.mean() < 1 - EXCEPTIONS:
            yield column.name, found


def _named_alike(status: str, time: str, data: DataSettings) -> bool:
    """`os_event` is to `pfs_event` as `os_days` is to `pfs_days`."""
    own = set(words(status).split()) - set(words(data.status).split())
    return bool(own) and own == set(words(time).split()) - set(words(data.time or "").split())


@dataclass(frozen=True, eq=False)
class Search:
    """The first visits of a sample of the patients at risk. Each method gives some inputs, with what shows them."""

    records: Records
    data: DataSettings
    first_landmark: float
    chance: float
    origin: Floats | None = None
    """For the sample, if times are ages."""

    @cached_property
    def _start(self) -> Floats:
        entry = self.records.outcome.entry
        first = self.records.visit_time[self.records.offsets[:-1]]
        return np.maximum(first if entry is None else np.maximum(first, entry), self.first_landmark)

    @cached_property
    def patients(self) -> NDArray[np.int64]:
        at_risk = np.flatnonzero(self.records.outcome.time > self._start)
        return at_risk[:: len(at_risk) // _SAMPLE + 1]

    @cached_property
    def follow_up(self) -> FollowUp:
        return FollowUp(self.records.outcome.time[self.patients], self._start[self.patients])

    @cached_property
    def event(self) -> Flags:
        return self.records.outcome.event[self.patients]

    @cached_property
    def inputs(self) -> dict[str, Floats]:
        values = inputs_at(self.records, self.records.offsets[self.patients])
        inputs = dict(zip(self.data.inputs, values.T, strict=True))
        for name, levels in self.data.categorical.items():
            # A gap that the study lists as a level is still a gap.
            gaps = [at for at, level in enumerate(levels) if value_key(level) in MISSING - {"none", "nil", "-"}]
            inputs[name][np.isin(inputs[name], gaps)] = np.nan
        return inputs

    @cached_property
    def flags(self) -> dict[str, list[Flags]]:
        """The inputs with very few values, and who has each of them."""
        states = {
            name: np.unique(np.nan_to_num(each, nan=np.inf), return_inverse=True) for name, each in self.inputs.items()
        }
        return {
            name: [codes == at for at in range(len(levels))]
            for name, (levels, codes) in states.items()
            if 1 < len(levels) <= _MOST_STATES
        }

    def gaps(self) -> dict[str, str]:
        found, time = dict(self._carried_forward()), self.follow_up.time
        for name, values in self.inputs.items():
            # A gap may be written as 0 or -99.
            patterns = {"missing": ~np.isnan(values)}
            if name not in self.flags and name not in self.data.categorical and patterns["missing"].all():
                extremes = (each for each in (values.min(), values.max()) if np.mean(values == each) >= EXCEPTIONS)
                patterns = {f"{filler:g}": values != filler for filler in extremes}
            for filler, known in patterns.items():
                if not known.all() and tells(known * 1.0, self.event):
                    found[name] = f"is {filler} or not according to the event"
                own = slice(None) if filler == "missing" else one_cycle(values, time)
                if start := begins_at(known[own], time[own], self.event[own], self.chance):
                    found[name] = (
                        f"is {filler} wherever follow-up ended before {start:.4g} {self.data.time_unit}, as a later "
                        "visit's column is ([data.wide] reads such columns as visits)"
                    )
        return found

    def _carried_forward(self) -> Iterator[tuple[str, str]]:
        """A gap may be filled with the value before. Such columns agree for the shortest follow-ups."""
        time, previous = self.follow_up.time, dict[bytes, str]()
        earliest = np.argsort(time)[:_EARLIEST]
        for name in self.data.numeric:
            values = np.nan_to_num(self.inputs[name], nan=np.inf)
            # Two scores may both be at their worst in the very ill.
            if len(np.unique(values[earliest])) < _EARLIEST / 2:
                continue
            other, previous[values[earliest].tobytes()] = previous.get(values[earliest].tobytes()), name
            if other is None:
                continue
            is_new, own = values != np.nan_to_num(self.inputs[other], nan=np.inf), one_cycle(values, time)
            if start := begins_at(is_new[own], time[own], self.event[own], self.chance):
                cause = f"equals '{other}' wherever follow-up ended before {start:.4g} {self.data.time_unit}"
                yield name, f"{cause}, so the later of the two is a later visit's column, carried forward"

    def thresholds(self) -> dict[str, str]:
        """Such as death within a year, or a count of visits."""
        time = self.follow_up.time
        return {
            name: "tells the early events from the late ones"
            for name, states in self.flags.items()
            if any(divides(time[self.event], each[self.event]) and avoids(each, ~self.event, 1) for each in states)
        } | {
            name: "tells the short follow-ups from the long ones"
            for name, values in self.inputs.items()
            if any(divides(time, values == extreme.reduce(values)) for extreme in (np.fmin, np.fmax))
        }

    def as_time(self, values: Floats) -> SecondTime | None:
        found = self.follow_up.second_time(values, self.chance)
        return found or (None if self.origin is None else self._since(values, self.origin))

    def _since(self, values: Floats, origin: Floats) -> SecondTime | None:
        is_whole = all(np.all(np.nan_to_num(each) % 1 == 0) for each in (values, origin))
        return self.follow_up.second_time(values - origin, self.chance, 1 if is_whole else None)

    @cached_property
    def second_times(self) -> dict[str, SecondTime]:
        numbers = {name: self.inputs[name] for name in self.data.numeric if name not in self.flags}
        found = {name: second for name, values in numbers.items() if (second := self.as_time(values))}
        for name in filter(lambda name: name not in found and self.follow_up.ends_alike(numbers[name]), numbers):
            early = numbers[name] < self.follow_up.time.max()
            if any(tells(self.inputs[flag], early) for flag in self.flags):
                found[name] = SecondTime("ends where the follow-up does", early, ~early, may_be_entry=False)
        # Less a column that is known to follow the outcome, any other would too.
        others = {name: each for name, each in numbers.items() if name not in (*found, *self.data.trusted)}
        for later, earlier in _pairs(others):
            if later not in found and (second := self._since(numbers[later], numbers[earlier])):
                found[later] = replace(second, cause=f"less '{earlier}' {second.cause}")
        return found

    def times(self) -> dict[str, str]:
        return {
            name: f"is a time after the origin: it {second.cause}"
            + " (a time of delayed entry belongs in [data] entry)" * (second.may_be_entry and not second.same.any())
            for name, second in self.second_times.items()
        }

    def statuses(self, times: dict[str, SecondTime]) -> dict[str, str]:
        return {
            name: f"is the status that goes with '{time}', a time that {second.cause}"
            for name, states in self.flags.items()
            for time, second in times.items()
            if _named_alike(name, time, self.data)
            or any(goes_with(state, second, self.event, self.chance) for state in states)
        }

    def one_sided(self) -> dict[str, str]:
        """Another endpoint has such a value, but so may a fatal stage or a gene that the event needs."""
        return {
            name: f"has a value that only patients {side} the event have"
            for name, states in self.flags.items()
            for side, others in (("without", self.event), ("with", ~self.event))
            if any(avoids(state, others, self.chance) for state in states)
        }


def _pairs(numbers: dict[str, Floats]) -> Iterator[tuple[str, str]]:
    """Columns that rise together, of which the first is never the smaller: perhaps two ages, or two years."""
    names = list(numbers)[:_MOST_PAIRED]
    if not names:
        return
    values = np.column_stack([numbers[name][:500] for name in names]).clip(-1e100, 1e100)
    known = ~np.isnan(values)
    centred = np.where(known, values - np.nansum(values, axis=0) / known.sum(axis=0).clip(1), 0)
    centred /= np.linalg.norm(centred, axis=0).clip(1e-100)
    for one, other in np.argwhere(centred.T @ centred > 0.3):
        if one != other and np.mean(values[:, one] < values[:, other]) < 0.01:
            yield names[one], names[other]
