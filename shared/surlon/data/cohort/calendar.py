"""What a table's dates show of one another: which comes first of day and month, and which dates stand for none."""

import re
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.spelling import quoted, words
from surlon.data.cohort.day_counts import day
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column
from surlon.data.tables.dates import read_dates
from surlon.data.tables.spreadsheet_damage import SpelledDates, half_swapped

_ZEROS = [day(text) for text in ("1901-01-01", "1904-01-01", "1960-01-01", "1969-12-31", "1970-01-01", "2100-01-01")]
"""Where packages count from, so what a 0 turns into. Unlike 9999-12-31, each can also be true."""
_FAR, _ADULT = 5 * 365, 15 * 365
_HEAP = 5
_DECADES, _FEW_DATES, _MANY_DATES = 20 * 365, 3, 20
_BIRTH = r"birth|\b(dob|born)\b|\bgeb|naiss|nacim|nasc"
_SPELLED = {"dmy": "the day first", "mdy": "the month first"}


def date_orders(visits: Visits, shown: Mapping[str, str | None]) -> dict[str, str | None]:
    """Each column's order, given what its own dates show."""
    given, orders = visits.data.date_order, set(shown.values()) - {None}
    if len(orders) < 2:
        return dict.fromkeys(shown, given or (orders.pop() if orders else None))
    each = " and ".join(f"'{name}' has {_SPELLED[order]}" for name, order in shown.items() if order)
    visits.findings.note(f"{visits.table.name}: {each}. Each is read as its own dates show.")
    return {name: order or given for name, order in shown.items()}


def refuse_swapped(visits: Visits, columns: Sequence[Column]) -> None:
    """`columns` are all of the study's dates, since a spreadsheet may have converted the whole of one."""
    if visits.approved:
        return
    pool = [SpelledDates(column.table, column.name) for column in columns]
    for column, dates in zip(columns, pool, strict=True):
        if visits.doubts(column) and (cells := half_swapped(dates, pool)):
            (place, swapped), (other_place, intact) = cells
            visits.findings.problem(
                f"{place}: '{column.name}' is {quoted(swapped)}, but its day and month may be swapped. The dates that "
                f"are spelled like {quoted(intact)} ({other_place.removeprefix(f'{column.table.name}, ')}) have days "
                "after the 12th, and earlier days are spelled otherwise. A spreadsheet that expects the other order "
                "does that. Take the column from the original export again, and import it as text. Failing that, "
                "check each date up to the 12th against its source, then write the whole column as 2020-03-31. If "
                "the dates are right as they are, list the column in [data] trusted."
            )


def refuse_unlikely_order(visits: Visits, column: Column, order: str, before: Floats | None) -> None:
    """For a column whose dates fit either order. Each should follow `before` or, without it, the row above."""
    other = "mdy" if order == "dmy" else "dmy"
    chosen, swapped = (read_dates(column.table, column.name, each).values[column.rows] for each in (order, other))
    known = np.flatnonzero(~np.isnan(chosen + swapped))
    if not (chosen != swapped)[known].any():
        return

    def backwards(days: Floats) -> NDArray[np.bool_]:
        if before is not None:
            return days[known] < before[known]
        return (np.diff(days[known], prepend=0) < 0) & (np.diff(visits.owner[known], prepend=-1) == 0)

    wrong, finding = backwards(chosen) & ~backwards(swapped).any(), "puts this patient's dates out of order"
    distinct = np.unique(chosen[known]).astype("M8[D]")
    months = distinct.astype("M8[M]")
    is_one_month = len(np.unique(months.astype(int) % 12)) == 1 < len(np.unique(months))
    if is_one_month and len(np.unique(distinct - months)) >= _HEAP:
        wrong, finding = (chosen != swapped)[known], "puts every year's dates in the first days of one month"
    column.refuse(
        np.isin(np.arange(len(chosen)), known[wrong][:1]),
        f"and reading {_SPELLED[order]} {finding}, which reading {_SPELLED[other]} does not. Correct date_order, or "
        "write this column's dates as 2020-03-31.",
    )


def stand_ins(visits: Visits, origin: Floats | None, others: Sequence[Floats]) -> tuple[list[float], list[float]]:
    """The dates that mean no date: among the origins, and in the other columns. Each has a value for every row."""
    every = [*others, *([] if origin is None else [origin])]
    if not (found := [zero for zero in _ZEROS if any((days == zero).any() for days in every)]):
        return [], []
    *later, first = (
        np.where(np.isin(days, found), np.nan, days)
        for days in [*others, every[0] * np.nan if origin is None else origin]
    )
    origins = np.fmin.reduceat(first, visits.starts)
    ages = np.fmin.reduceat(np.fmin.reduce(later or [first * np.nan]), visits.starts) - origins
    ages = ages[~np.isnan(ages)]
    are_births = len(ages) > 0 and np.median(ages) >= _ADULT

    def is_far(zero: float, among: Sequence[Floats], days: float = _FAR) -> bool:
        return days < min((np.nanmin(np.abs(each - zero), initial=np.inf) for each in among), default=np.inf) < np.inf

    def is_no_origin(zero: float) -> bool:
        sharing = np.logical_or.reduceat(origin == zero, visits.starts).sum()
        if not are_births:
            return bool(len(ages) or sharing >= _HEAP) and is_far(zero, [first, *later])
        # Somebody is born on that day, but not a crowd. Where only the year is known, every 1 January has one.
        rival = np.unique(origins[~np.isnan(origins)], return_counts=True)[1].max()
        return sharing >= max(_HEAP, 4 * rival) or (len(ages) >= 4 * _HEAP and is_far(zero, [first], 6 * _FAR))

    return (
        [zero for zero in found if origin is not None and is_no_origin(zero)],
        [zero for zero in found if is_far(zero, later if are_births else [first, *later])],
    )


def lone_dates(visits: Visits, days: Mapping[str, Floats], origin: str | None) -> dict[str, Floats]:
    """For each column, its dates that lie decades from all others. Births may, and so may a column as a whole."""
    others = {name: each for name, each in days.items() if name != origin}
    if origin and origin in days:
        origins = np.fmin.reduceat(days[origin], visits.starts)
        ages = np.fmin.reduceat(np.fmin.reduce([*others.values(), days[origin] * np.nan]), visits.starts) - origins
        known = ~np.isnan(ages)
        # Each date counts once, since most patients may share a stand-in.
        ages = ages[known][np.unique(origins[known], return_index=True)[1]]
        if re.search(_BIRTH, words(origin)) or (len(ages) and np.median(ages) >= _ADULT):
            days = others
    distinct = {name: np.unique(each[~np.isnan(each)]) for name, each in days.items()}
    pooled = np.unique(np.concatenate([np.empty(0), *distinct.values()]))
    # A few dates can lie far apart by chance.
    gap = _DECADES if len(pooled) >= _MANY_DATES else 2 * _DECADES
    periods = np.split(pooled, np.flatnonzero(np.diff(pooled) > gap) + 1)
    main = max(periods, key=len)
    lone = np.concatenate([np.empty(0), *(each for each in periods if len(each) <= min(_FEW_DATES, len(main) - 1))])
    return {name: lone for name, each in distinct.items() if len(lone) and np.isin(each, main).any()}
