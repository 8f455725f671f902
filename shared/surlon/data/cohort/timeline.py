"""Dates, ages and elapsed times as time since each patient's origin, in the study's unit."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from surlon.core.spelling import quoted
from surlon.data.cohort.centuries import in_their_centuries
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column
from surlon.data.tables.dates import date_order_shown
from surlon.data.tables.numbers import parse_number
from surlon.study.data import DAYS_IN, FIRST_VISIT
from surlon.survival.grid import snap

_SPREADSHEET_DAYS = (25_000, 60_000)
"""The numbers that a spreadsheet holds for dates from 1968 to 2064."""


@dataclass(frozen=True, eq=False)
class Clock:
    origin: NDArray[np.float64]
    """For each id, in the table's own terms."""
    dated: bool
    date_order: str | None
    settled: dict[str, NDArray[np.float64]]
    """For each column with two-digit years, the date in each row of its table. NaN if the century is in doubt."""

    def read(self, visits: Visits, column: Column, needed: str) -> NDArray[np.float64]:
        """Each row's time since the origin. `needed` is the remedy for a blank, or empty if blanks are allowed."""
        return self.elapsed(visits, column, self.written(visits, column, needed))

    def written(self, visits: Visits, column: Column, needed: str) -> NDArray[np.float64]:
        """Days for a column of dates, and otherwise the numbers as they stand."""
        if column.holds_dates:
            days = column.dates(self.date_order, needed=needed)
            if column.name not in self.settled:
                return days
            settled = self.settled[column.name][column.rows]
            column.refuse(
                np.isnan(settled) & ~np.isnan(days),
                "and the other dates do not show its century. Write the year with four digits.",
            )
            return settled
        values = column.numbers(visits.data.decimal, needed=needed)
        known = values if needed else values[~np.isnan(values)]
        in_days = (visits.local.time_unit or visits.data.time_unit) == "days"
        if (self.dated or not in_days) and np.all((known > _SPREADSHEET_DAYS[0]) & (known < _SPREADSHEET_DAYS[1])):
            first = np.cumsum(~np.isnan(values)) == 1
            column.refuse(first & ~np.isnan(values), "a spreadsheet's number for a date. Format the column as dates.")
        # A code such as 99 or -1 can be a true time too, so it is neither refused nor blanked.
        if len(
            coded := np.flatnonzero(np.isin(values, [parse_number(code) or np.nan for code in visits.data.missing]))
        ):
            visits.findings.note(
                f"{column.place(coded[0])}: '{column.name}' is {quoted(column.cell(coded[0]))}, a code in [data] "
                f"missing. Such rows ({len(coded):,}) are read as true times: correct those that are not."
            )
        return values

    def elapsed(self, visits: Visits, column: Column, written: NDArray[np.float64]) -> NDArray[np.float64]:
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


def order_in_time(visits: Visits, cohort: Visits) -> tuple[Visits, Clock]:
    """The visits with their times, each patient's in order. They are part of `cohort`, which shows the centuries."""
    data = visits.data
    origin_name = data.visit_time if data.origin == FIRST_VISIT else data.origin
    dated = [visits.column(name) for name in (data.visit_time, origin_name, *data.follow_up_times) if name]
    dated = [column for column in dated if column.holds_dates]
    shown = {date_order_shown(column.table, [column.name]) for column in dated} - {None}
    order = data.date_order or (shown.pop() if len(shown) == 1 else None)
    clock = Clock(
        np.zeros(len(visits.ids)),
        dated=bool(origin_name and visits.column(origin_name).holds_dates),
        date_order=order,
        settled=in_their_centuries(cohort, order) if dated else {},
    )
    if data.origin and data.origin != FIRST_VISIT:
        column = visits.column(data.origin)
        written = clock.written(visits, column, "but the patient's times count from it. Fill it in.")
        clock.origin[visits.owner[visits.starts]] = visits.per_patient(column, written, "A patient has one origin.")
    time = np.zeros(len(visits.rows))
    if data.visit_time:
        column = visits.column(data.visit_time)
        written = clock.written(visits, column, "but every visit needs a time. Fill it in, or remove the row.")
        if data.origin == FIRST_VISIT:
            clock.origin[visits.owner[visits.starts]] = np.fmin.reduceat(written, visits.starts)
        time = clock.elapsed(visits, column, written)
    return replace(visits, time=time).take(np.lexsort((time, visits.owner))), clock


def one_row_a_visit(visits: Visits) -> Visits:
    assert visits.time is not None
    repeated = np.flatnonzero((np.diff(visits.owner) == 0) & (np.diff(visits.time) == 0))
    if not len(repeated):
        return visits
    table = visits.table
    if visits.data.same_time == "last":
        visits.findings.note(
            f"{table.name}: {len(repeated):,} rows give way to a lower row of the same patient and time, such as "
            f"{table.place(visits.rows[repeated[0]])}."
        )
    else:
        remedy = 'Keep one, or set [data] same_time = "last".' if visits.data.visit_time else "Set [data] visit_time."
        visits.findings.problem_at_each(
            repeated,
            lambda at: (
                f"{visits.place(at + 1)}: {table.place(visits.rows[at])} is of the "
                f"same patient at the same time. {remedy}"
            ),
        )
    return visits.take(np.delete(np.arange(len(visits.rows)), repeated))
