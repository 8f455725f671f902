"""Looks through a diagnosis, and the columns that a study does not use, for deaths of patients who are censored."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Flags
from surlon.core.spelling import quoted, value_key, words
from surlon.data.cohort.deaths import NO_CODES, YES_CODES, Doubt, names_any_death, names_death
from surlon.data.cohort.leakage import tells
from surlon.data.cohort.timeline import Clock
from surlon.data.cohort.visits import Visits, with_more_columns
from surlon.data.tables.column import Column
from surlon.data.tables.reading import TableSource
from surlon.survival.outcome import Outcome

_STATUS = r"((patient|final|event|surv\w*|follow ?up|fu) )?(status|outcome)"
_VITAL = r"vital( ?stat\w*)?|(is )?alive"
_MOST_STATES = 12
_NEAR = 0.1
"""Of the longest follow-up. A death is near the end of follow-up within this, or within two gaps between visits."""


def censoring_doubts(visits: Visits, clock: Clock, outcome: Outcome, source: "TableSource | None") -> list[Doubt]:
    """Deaths come first. `outcome` has an entry for each patient of the visits."""
    data = visits.data
    censored = np.isfinite(outcome.time) & ~outcome.either_event
    if not censored.any():
        return []
    events = data.outcome.to if data.outcome else data.event_values or ()
    is_of_death = any(map(names_any_death, (*events, *[data.status] * (not data.outcome))))
    is_decided = data.censor_deaths or any(map(names_death, (*data.codes[0], data.competing_time or "")))
    names = [
        title
        for title in visits.unused_titles()
        if names_death(title) or re.fullmatch(f"{_STATUS}|{_VITAL}", words(title))
    ]
    visits = with_more_columns(visits, source, names)
    search = _Search(visits, clock, outcome, censored, [visits.column(name) for name in names])
    deaths = [] if is_decided or is_of_death else [*search.diagnosed(), *search.recorded()]
    return [*deaths, *search.third_statuses()]


def _states(column: Column) -> list[str]:
    """Its values, commonest first, if they are few. The first rows spare a look at each of a million dates."""
    if column.absent or len(column.table.cells[column.name][:5000].unique()) > 5 * _MOST_STATES:
        return []
    states = list(filter(None, column.counts()))
    return states if len(states) <= _MOST_STATES else []


def _is_usable_flag(column: Column) -> bool:
    """Whether `[data] competing_event` would read its deaths rightly."""
    states = _states(column)
    is_binary = bool(states) and set(map(value_key, states)) <= {*YES_CODES, *NO_CODES}
    return is_binary and any(map(names_death, (column.name, *states)))


@dataclass(frozen=True, eq=False)
class _Search:
    visits: Visits
    clock: Clock
    outcome: Outcome
    censored: Flags
    columns: list[Column]

    @cached_property
    def early(self) -> Flags:
        """Who is censored before the study ends. The others die after it."""
        return self.censored & (self.outcome.time < np.nanmax(self.outcome.time))

    def anywhere(self, rows: Flags) -> Flags:
        return np.logical_or.reduceat(rows, self.visits.starts)

    def finding(self, column: Column, rows: Flags, what: str = "died") -> str:
        at = int(rows.argmax())
        return (
            f"{column.place(at)}: '{column.name}' is {quoted(column.cell(at))}. Patients who {what} count as "
            f"censored ({self.anywhere(rows).sum():,} or more)."
        )

    def diagnosed(self) -> Iterator[Doubt]:
        if self.visits.data.outcome:
            column = self.visits.column(self.visits.data.status)
            states = list(filter(names_death, column.counts()))
            if (rows := (column.positions(states) >= 0) & self.censored[self.visits.group]).any():
                yield Doubt(column.name, self.finding(column, rows), {"outcome.competing": states})

    def third_statuses(self) -> Iterator[Doubt]:
        """A fuller status beside the event column, such as alive, dead or transplanted."""
        for column in self.columns if self.visits.data.time else ():
            if len(states := _states(column)) < 3 or not re.fullmatch(_STATUS, words(column.name)):
                continue
            state = np.maximum.reduceat(column.positions(states), self.visits.starts)
            events, rest = (
                [states[at] for at in np.unique(state[who]) if at >= 0] for who in (self.outcome.event, self.censored)
            )
            rest.sort(key=lambda state: not re.search("alive|cens|^0$", value_key(state)))
            if len(rest) > 1 and tells(state * 1.0, self.outcome.event) and not any(map(names_death, rest)):
                rows = (column.positions(rest[1:]) >= 0) & self.censored[self.visits.group]
                codes = {"event_values": events, "censored_values": rest[:1], "competing_values": rest[1:]}
                finding = self.finding(column, rows, "have a third status")
                yield Doubt(column.name, finding, {"event": column.name, **codes}, is_death=False)

    def recorded(self) -> Iterator[Doubt]:
        """Times of death near the end of follow-up, and flags of the deaths that have no time."""
        read = {column: values for column in self.columns if (values := self._read(column)) is not None}
        flags = {column: values > 0 for column, values in read.items() if values.dtype == bool}
        usable = [column for column in flags if _is_usable_flag(column)]
        timed = np.zeros(len(self.censored), bool)
        for column in (column for column in read if column not in flags):
            at, settings = np.fmax.reduceat(read[column], self.visits.starts), {"competing_time": column.name}
            timed |= np.isfinite(at)
            if usable and np.isfinite(at).all():
                at, settings["competing_event"] = np.where(self.anywhere(flags[usable[0]]), at, np.nan), usable[0].name
            if (died := self._died_at_the_end(at)[self.visits.group] & ~np.isnan(read[column])).any():
                yield Doubt(column.name, self.finding(column, died), settings)
        for column, flag in flags.items():
            if (died := flag & (self.early & ~timed)[self.visits.group]).any():
                settings = {"competing_event": column.name} if column in usable else {}
                yield Doubt(column.name, self.finding(column, died), settings)

    def _read(self, column: Column) -> NDArray[Any] | None:
        """Each row's time of death if the column gives that, or else whether the row shows a death."""
        states, is_named = _states(column), names_death(column.name)
        if _is_usable_flag(column):
            return column.positions(YES_CODES) >= 0
        if dead := list(filter(names_death, states)):
            return column.positions(dead) >= 0
        if not is_named and not re.fullmatch(_VITAL, words(column.name)):
            return None
        if 0 < len(states) <= 3 and not column.holds_dates and (not is_named or "" not in column.counts()):
            # Unknown codes show deaths only if the censored do not all have the same.
            codes = column.positions(states)
            usual = np.bincount(codes[self.censored[self.visits.group] & (codes >= 0)], minlength=1).argmax()
            return (codes >= 0) & (codes != usual)
        dated = column.holds_dates
        written = column.dates(self.clock.date_order or "dmy") if dated else column.numbers(self.visits.data.decimal)
        if is_named and self._is_on_the_clock(column, written):
            return self.clock.elapsed(self.visits, column, written)
        filled = ~np.isnan(written) if dated else written > 0
        # A number that everyone has is as likely to be a time of last contact.
        return filled if is_named and (dated or not self.anywhere(filled).all()) else None

    def _is_on_the_clock(self, column: Column, written: NDArray[np.float64]) -> bool:
        """Whether it counts as the study's times do. An age at death beside months of follow-up does not."""
        if column.holds_dates:
            return self.clock.dated
        data, unit = self.visits.data, re.findall(r"age|year|month|day", words(column.name))[:1]
        own = words(" ".join([self.visits.local.time_unit or data.time_unit, *data.follow_up_times, data.origin or ""]))
        is_calendar_year = unit == ["year"] and np.nanmin(written, initial=np.inf) > 1900
        return all(word in own for word in unit) and not is_calendar_year

    def _died_at_the_end(self, at: NDArray[np.float64]) -> Flags:
        assert self.visits.time is not None
        outcome, longest = self.outcome, np.nanmax(self.outcome.time)
        gap = at - outcome.time
        same = np.abs(gap) <= 1e-3 * longest
        if outcome.event.any() and same[outcome.event].mean() > 0.9:
            # The event is a death. Other deaths matter if they ended follow-up, unless the living have that time too.
            return self.early & same & ~same[self.censored].all()
        between = np.diff(self.visits.time)[np.diff(self.visits.owner) == 0]
        near = max(_NEAR * longest, 2 * np.nanmedian(between) if np.isfinite(between).any() else 0)
        return (self.early & (gap > 0) & (gap <= near)) | (self.censored & (at > 0) & (gap <= 0))
