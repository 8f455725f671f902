"""The century of each two-digit year, from the table's other dates and never from today's."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column
from surlon.data.tables.dates import read_dates, short_years
from surlon.study.data import DAYS_IN, FIRST_VISIT

_DECADE = 10
_CHILD, _OLD, _VERY_OLD, _ALMOST_A_CENTURY = 15, 60, 90, 99
"""Years since an origin."""


@dataclass(frozen=True, eq=False)
class _Dates:
    """One column, with an entry for each visit."""

    column: Column
    days: Floats
    short: NDArray[np.bool_]

    @cached_property
    def years(self) -> Floats:
        years = np.nan_to_num(self.days).astype("M8[D]").astype("M8[Y]").astype(np.float64) + 1970
        return np.where(np.isnan(self.days), np.nan, years)

    def years_until(self, last: float) -> Floats:
        """With every two-digit year in the hundred that end in `last`."""
        return np.where(self.short, last - (last - self.years) % 100, self.years)

    def moved(self, years: Floats) -> Self:
        """With each two-digit year that many years later. NaN makes it missing."""
        day = np.nan_to_num(self.days).astype("M8[D]")
        month = day.astype("M8[M]")
        moved = (month + 12 * np.nan_to_num(years).astype(np.int64)).astype("M8[D]") + (day - month)
        days = np.where(np.isnan(years + self.days), np.nan, moved.astype(np.float64))
        return replace(self, days=np.where(self.short, days, self.days))

    def by_table_row(self) -> Floats:
        days = np.full(len(self.column.table), np.nan)
        days[self.column.rows] = self.days
        return days


def in_their_centuries(visits: Visits, orders: dict[str, str | None]) -> dict[str, Floats]:
    """For each column of times with two-digit years, the date in each row of its table. NaN if it is in doubt."""
    data = visits.data
    times = data.visit_time, *data.follow_up_times
    names = *times, None if data.origin in (FIRST_VISIT, data.visit_time, data.entry) else data.origin
    columns = [column if name and (column := visits.column(name)).holds_dates else None for name in names]
    short = {column: short_years(column.table, column.name)[column.rows] for column in columns if column}
    if not any(rows.any() for rows in short.values()):
        return {}

    def read(column: Column) -> _Dates:
        dates = read_dates(column.table, column.name, orders[column.name])
        days = np.where(dates.ambiguous, np.nan, dates.values)[column.rows]
        return _Dates(column, days, short[column] & ~np.isnan(days))

    follow_up = [read(column) for column in columns[:-1] if column]
    origin = read(columns[-1]) if columns[-1] else None
    if any(dates.short.any() for dates in follow_up):
        last = _last_year(visits, follow_up, origin)
        follow_up = [dates.moved(dates.years_until(last) - dates.years) for dates in follow_up]
    settled = [*follow_up, _before(origin, follow_up, visits)] if origin and follow_up else follow_up
    return {dates.column.name: dates.by_table_row() for dates in settled if dates.short.any()}


def _last_year(visits: Visits, follow_up: list[_Dates], origin: _Dates | None) -> float:
    """The latest two-digit year of the visits and ends of follow-up. NaN if two readings are about as good."""
    short = np.unique(np.concatenate([dates.years[dates.short] for dates in follow_up])) % 100
    full = np.concatenate([_full_years(dates) for dates in follow_up])
    if len(full):
        candidates = (short + 100 * np.arange(18, 22)[:, None]).ravel()
    else:
        # Only the distance from the origins and the leap day of 2000 depend on this. Visits follow their origins, and
        # are taken to end neither before 1929 nor after 2068.
        origins = _full_years(origin) if origin else full
        earliest = np.clip(np.median(origins) // 1, 1929, 1969) if len(origins) else 1950
        candidates = earliest + (short - earliest) % 100

    def cost(last: float) -> tuple[int, float, float]:
        years = [dates.years_until(last) for dates in follow_up]
        first = np.fmin.reduceat(years[0], visits.starts)
        end = np.fmax.reduceat(np.fmax.reduce(years[1:] or years), visits.starts)
        # An end that is a little early is a slip, and must be reported as one.
        backwards = int((end < first - _DECADE).sum())
        return backwards, float(np.nanmax(years) - np.nanmin(years)), last

    if len(full):
        candidates = candidates[(candidates > full.min() - 100) & (candidates < full.max() + 100)]
    costs = sorted(map(cost, candidates.tolist()))
    if not costs:
        return np.nan
    in_doubt = len(costs) > 1 and costs[1][0] == costs[0][0] and costs[1][1] - costs[0][1] < _DECADE
    return np.nan if in_doubt else costs[0][2]


def _full_years(dates: _Dates) -> Floats:
    return dates.years[~dates.short & ~np.isnan(dates.days)]


def _before(origin: _Dates, follow_up: list[_Dates], visits: Visits) -> _Dates:
    """The origins, each within the century before its patient's last date unless the other patients say otherwise."""
    latest = np.fmax.reduce([dates.days for dates in follow_up])
    since = (np.fmax.reduceat(latest, visits.starts)[visits.group] - origin.days) / DAYS_IN["years"]
    # A patient without a last date has a problem of their own, so their origin stays as it is.
    shift = np.where(origin.short, 100 * np.floor(np.nan_to_num(since) / 100), 0)
    age = since - shift
    children, adults = age[(age >= 0) & (age < _CHILD)], age[age >= _CHILD]
    doubt = np.zeros(len(age), bool)
    if not (((age >= _OLD) & (age < _VERY_OLD)) | (~origin.short & (age >= _OLD))).any():
        # Nothing says that these are births, so 97 years before may as well be 3 years after.
        shift[age >= _VERY_OLD] += 100
        if not (age < _OLD).any():
            doubt = age < _ALMOST_A_CENTURY
    elif len(children):
        doubt = age >= _ALMOST_A_CENTURY
        # They would lie closer to the other patients as centenarians.
        if adults.min() - children.max() > children.min() + 100 - adults.max():
            doubt = age < _CHILD
        elif adults.max() >= _VERY_OLD and (origin.short & (age < _CHILD)).any():
            visits.findings.note(
                f"{origin.column.table.name}: '{origin.column.name}' has two-digit years, so a patient over 100 is "
                "read as a child. If there is one, write that year with four digits."
            )
    return origin.moved(np.where(doubt, np.nan, shift))
