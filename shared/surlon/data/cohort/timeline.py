"""Dates, ages and elapsed times as time since each patient's origin, in the study's unit."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from surlon.core.arrays import Flags, Floats
from surlon.core.spelling import MISSING, quoted, value_key
from surlon.data.cohort import plausibility
from surlon.data.cohort.calendar import date_orders, lone_dates, refuse_swapped, refuse_unlikely_order, stand_ins
from surlon.data.cohort.centuries import in_their_centuries
from surlon.data.cohort.day_counts import today
from surlon.data.cohort.redcap import EVENT, title_in
from surlon.data.cohort.undated import place_undated, refuse_later_events
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column
from surlon.data.tables.dates import date_order_shown, read_dates
from surlon.data.tables.numbers import parse_number, read_numbers
from surlon.study.data import DAYS_IN, FIRST_VISIT
from surlon.survival.grid import snap

_NO_EVENT = " The row's REDCap event does not give it one time, and its name does not mark it as an enrolment form."


@dataclass(frozen=True, eq=False)
class Clock:
    origin: Floats
    """For each id, in the table's own terms."""
    dated: bool
    orders: dict[str, str | None]
    """For each column of dates, whether the day or the month comes first."""
    settled: dict[str, Floats]
    """For each column with two-digit years, the date in each row of its table. NaN if the century is in doubt."""
    seen: Floats
    """For each id, the date of the first visit, or NaN."""
    is_shifted: bool
    """Whether most visits are in the future."""
    stand_ins: dict[str, list[float]] = field(default_factory=dict)
    """For each column of dates, those that mean no date."""
    lone: dict[str, Floats] = field(default_factory=dict)
    """For each column of dates, those that lie decades from all others."""

    @property
    def date_order(self) -> str | None:
        """That of all the columns."""
        return orders.pop() if len(orders := set(self.orders.values())) == 1 else None

    def read(self, visits: Visits, column: Column, needed: str = "") -> Floats:
        """Each row's time since the origin. `needed` is the remedy for a blank, or empty if blanks are allowed."""
        written = self.written(visits, column)
        if needed:
            self.refuse_blank(column, self.blank(visits, column, written), needed)
        return self.checked(visits, column, written)

    def of_patients(self, visits: Visits, column: Column, needed: str, agree: str) -> Floats:
        """Each patient's time since the origin, from any of their rows."""
        written = self.written(visits, column)
        self.refuse_blank(column, visits.all_rows(self.blank(visits, column, written)), needed)
        return visits.per_patient(column, self.checked(visits, column, written), agree)

    def written(self, visits: Visits, column: Column) -> Floats:
        """Days for a column of dates, and otherwise the numbers as they stand."""
        if column.holds_dates:
            return self._dates(visits, column)
        values = column.numbers(visits.data.decimal, is_time=True)
        # A code such as 99 or -1 can be a true time too, so it is neither refused nor blanked.
        if (coded := np.isin(values, [parse_number(code) or np.nan for code in visits.data.missing])).any():
            at = int(coded.argmax())
            visits.findings.note(
                f"{column.place(at)}: '{column.name}' is {quoted(column.cell(at))}, a code in [data] "
                f"missing. Such rows ({coded.sum():,}) are read as true times: correct those that are not."
            )
        return values

    def _dates(self, visits: Visits, column: Column) -> Floats:
        days = column.dates(self.orders.get(column.name))
        if column.name in self.settled:
            settled = self.settled[column.name][column.rows]
            column.refuse(
                np.isnan(settled) & ~np.isnan(days),
                "and the other dates do not show its century. Write the year with four digits.",
            )
            days = settled
        if (empty := np.isin(days, self.stand_ins.get(column.name, []))).any():
            at = int(empty.argmax())
            visits.findings.note(
                f"{column.place(at)}: '{column.name}' is {quoted(column.cell(at))}, which is unlike the other dates "
                f"and is what software writes for none. Such cells ({empty.sum():,}) are read as blank. "
                "If the date is true, list the column in [data] trusted."
            )
            days = np.where(empty, np.nan, days)
        if visits.doubts(column):
            plausibility.refuse_future(column, days, self.is_shifted)
            # Those in the future have just been refused.
            lone = np.isin(days, self.lone.get(column.name, [])) & (self.is_shifted | (days <= today()))
            column.refuse(
                lone,
                "which lies decades from all other dates, so it may stand for none. Write the true date or, if there "
                "is none, leave it blank. If it is right as it is, list the column in [data] trusted.",
            )
        return days

    def blank(self, visits: Visits, column: Column, written: Floats) -> Flags:
        """The rows that give no time, without those that could not be read."""
        if not (gaps := np.isnan(written)).any() or column.absent:
            return gaps
        if column.holds_dates:
            read = read_dates(column.table, column.name, self.orders.get(column.name))
        else:
            read = read_numbers(column.table, column.name, column.replacements, visits.data.decimal)
        unread = read.unreadable | read.ambiguous
        if column.name in self.settled:
            unread |= np.isnan(self.settled[column.name]) & ~np.isnan(read.values)
        return gaps & ~unread[column.rows]

    @staticmethod
    def refuse_blank(column: Column, rows: Flags, needed: str) -> None:
        column.refuse(rows, lambda at: "which stands for none, " * (value_key(column.cell(at)) not in MISSING) + needed)

    def checked(self, visits: Visits, column: Column, written: Floats) -> Floats:
        """`elapsed`, and a problem for what no patient has."""
        elapsed = self.elapsed(visits, column, written)
        if not visits.doubts(column):
            return elapsed
        if not column.holds_dates:
            origin = self.origin[visits.owner] if self.dated else None
            if plausibility.refuse_day_counts(visits, column, written, origin, self.seen[visits.owner]):
                return elapsed * np.nan
            if plausibility.refuse_distant_ends(visits, column, written, elapsed - self._last_seen(visits, column)):
                return elapsed * np.nan
            if origin is not None and not self.is_shifted:
                plausibility.refuse_ending_in_the_future(visits, column, origin, elapsed)
        plausibility.refuse_beyond_life(visits, column, elapsed)
        return elapsed

    def _last_seen(self, visits: Visits, column: Column) -> Floats:
        """For each row, the time of the patient's last visit or of their entry. Infinite if `column` holds those."""
        entry = visits.column(visits.data.entry) if visits.data.entry else None
        if visits.time is None or (entry and entry.name == column.name):
            return np.full(len(visits.rows), np.inf)
        times = np.fmax(visits.time, self.elapsed(visits, entry, self.written(visits, entry))) if entry else visits.time
        return np.fmax.reduceat(times, visits.starts)[visits.group]

    def elapsed(self, visits: Visits, column: Column, written: Floats) -> Floats:
        data = visits.data
        if column.holds_dates and not self.dated:
            visits.findings.problem(
                f"{column.table.name}: '{column.name}' holds dates, so time needs a date to count from. Set [data] "
                f'origin to a column of dates, or to "{FIRST_VISIT}" if visit_time holds dates.'
            )
            return np.full(len(written), np.nan)
        # Beside an origin that is a date, a column of numbers can only be time that has passed since.
        origin = self.origin[visits.owner] if column.holds_dates == self.dated else 0
        unit = "days" if column.holds_dates else visits.local.time_unit or data.time_unit
        return snap((written - origin) * (DAYS_IN[unit] / DAYS_IN[data.time_unit]))


def order_in_time(visits: Visits, cohort: Visits, measured: Sequence[str]) -> tuple[Visits, Clock]:
    """The rows with their times, each patient's in order.

    They are part of `cohort`, which shows how dates are written. `measured` are the columns that belong to a visit.
    """
    data, clock, written = visits.data, _clock(visits, cohort), np.zeros(len(visits.rows))
    at_origin = np.zeros(len(visits.rows), bool)
    if data.visit_time:
        column = visits.column(data.visit_time)
        written = clock.written(visits, column)
        if (blank := clock.blank(visits, column, written)).any():
            visits, written, blank, at_origin = place_undated(visits, cohort, written, blank, measured)
            clock.refuse_blank(
                visits.column(data.visit_time),
                blank,
                "but every visit needs a time. Fill it in. Values that hold from the start may instead take the time "
                "of the patient's first visit." + _NO_EVENT * bool(title_in(visits.table, EVENT)),
            )
        first = np.fmin.reduceat(written, visits.starts)
        clock.seen[visits.owner[visits.starts]] = first if column.holds_dates else np.nan
    elif not visits.approved:
        refuse_later_events(visits, measured)
    if data.origin:
        origins = first if data.origin == FIRST_VISIT else _origins(visits, clock)
        clock.origin[visits.owner[visits.starts]] = origins
        source = visits.column((data.visit_time or "") if data.origin == FIRST_VISIT else data.origin)
        if clock.orders and not clock.dated:
            plausibility.refuse_numbered_origin(source, origins[visits.group], clock.seen[visits.owner])
    time = clock.checked(visits, visits.column(data.visit_time), written) if data.visit_time else written
    time[at_origin] = 0
    return replace(visits, time=time).take(np.lexsort((time, visits.owner))), clock


def _origins(visits: Visits, clock: Clock) -> Floats:
    column = visits.column(visits.data.origin or "")
    written = clock.written(visits, column)
    blank = visits.all_rows(clock.blank(visits, column, written))
    clock.refuse_blank(column, blank, "but the patient's times count from it. Fill it in.")
    if visits.doubts(column) and not column.holds_dates:
        plausibility.refuse_impossible_ages(column, written)
        if not clock.orders and plausibility.refuse_day_counts(visits, column, written, None, written):
            written = written * np.nan
    return visits.per_patient(column, written, "A patient has one origin: make the rows agree.")


def _clock(visits: Visits, cohort: Visits) -> Clock:
    data, count = visits.data, len(visits.ids)
    origin_name = data.visit_time if data.origin == FIRST_VISIT else data.origin
    names = [name for name in dict.fromkeys((data.visit_time, origin_name, *data.follow_up_times)) if name]
    columns = {name: column for name in names if (column := cohort.column(name)).holds_dates}
    shown = {column.name: date_order_shown(column.table, [column.name]) for column in columns.values()}
    orders = date_orders(visits, shown)
    refuse_swapped(cohort, list(columns.values()))
    settled = in_their_centuries(cohort, orders) if columns else {}
    days = {}
    for name, column in columns.items():
        by_row = read_dates(column.table, column.name, orders[column.name]).values
        days[name] = settled.get(column.name, by_row)[column.rows]
    start = next(iter(days.values()), np.empty(0))
    is_shifted = bool(2 * np.sum(start > today()) > np.sum(~np.isnan(start)))
    clock = Clock(np.zeros(count), origin_name in columns, orders, settled, np.full(count, np.nan), is_shifted)
    own_origin = origin_name if origin_name != data.visit_time else None
    in_origin, in_others = stand_ins(
        cohort, days.get(own_origin or ""), [each for name, each in days.items() if name != own_origin]
    )
    for name, column in columns.items():
        if not (cohort.trusts(column) or cohort.legacy):
            clock.stand_ins[column.name] = in_origin if name == own_origin else in_others
        if (order := orders[column.name]) and not shown[column.name] and cohort.doubts(column) and name != own_origin:
            before = None
            if name not in (data.visit_time, data.stop):
                last = np.fmax.reduceat(start, cohort.starts)[cohort.group]
                before = last * np.nan if name == data.entry or start is days[name] else last
            refuse_unlikely_order(cohort, column, order, before)
    dates = {
        column.name: np.where(np.isin(days[name], clock.stand_ins.get(column.name, [])), np.nan, days[name])
        for name, column in columns.items()
    }
    clock.lone.update(lone_dates(cohort, dates, own_origin and cohort.local.title(own_origin)))
    return clock
