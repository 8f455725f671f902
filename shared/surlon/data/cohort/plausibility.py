"""Times that can be read, but that no patient has."""

import re

import numpy as np
from numpy.typing import NDArray

from surlon.core.arrays import Floats
from surlon.core.spelling import quoted, words
from surlon.data.cohort.day_counts import day, seeming_dates, today
from surlon.data.cohort.visits import Visits
from surlon.data.tables.column import Column
from surlon.study.data import DAYS_IN

_YEAR = DAYS_IN["years"]
_LONGEST_LIFE, _FAR_FROM_THE_OTHERS = 125, 5
_CALENDAR_YEARS = (1800, 2200)
_EARLIEST_STUDY, _EARLIEST_BIRTH = day("1975-01-01"), day("1880-01-01")
_LONGEST_GAP = 3 * _YEAR
_LONG_SILENCE = 10_000
"""Days. No cohort has this long between every patient's last visit and their end of follow-up."""
_AS_DATES = "Format the column as dates in the program that wrote it, and export it again"
_TRUST = "If it is right as it is, list the column in [data] trusted."


def _own(column: Column, rows: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Without the rows that have their time from another."""
    return rows & column.filled if rows.any() else rows


def _apart(days: Floats, late: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """`late`, unless those dates go on from the others, as made-up and shifted ones do."""
    gap = days[late].min(initial=np.inf) - np.fmax.reduce(days[~late], initial=-np.inf)
    return late & (gap > _LONGEST_GAP)


def refuse_day_counts(visits: Visits, column: Column, values: Floats, origin: Floats | None, seen: Floats) -> bool:
    """Whether a column of numbers holds dates. If the origins are dates, `seen` is each patient's first other date."""
    data, known = visits.data, ~np.isnan(values)
    if not known.any():
        return False
    unit, latest, seems, remedy = visits.local.time_unit or data.time_unit, today() + _YEAR, "", _AS_DATES
    days = values * DAYS_IN[unit]
    if origin is not None:
        if (first := origin[origin > today()]).size > origin.size / 2:
            # The dates were shifted into the future, so today says nothing of when the study ended.
            latest = first.max() + _LONGEST_LIFE * _YEAR
        earliest = np.fmax(origin, seen) - _YEAR
        if np.mean(((origin + days < earliest) | (origin + days > latest))[known]) > 0.25:
            seems = seeming_dates(values, earliest, latest)
    elif not (unit == "years" and _CALENDAR_YEARS[0] < np.median(values[known]) < _CALENDAR_YEARS[1]):
        # Differences between counts of days are right, if the study is in days.
        is_right = unit == "days" and data.origin is not None
        if np.median(np.abs(days[known])) > (_LONGEST_LIFE - 15 * (unit == "days")) * _YEAR:
            seems = seeming_dates(values, _EARLIEST_STUDY, latest, in_days=not is_right)
            seems = seems or seeming_dates(values, _EARLIEST_BIRTH, latest, in_days=not is_right, latest_first=True)
        if "seconds" not in seems and "month" not in seems:
            remedy += ', or, if all times are counted alike, set time_unit = "days" and an origin'
    if seems:
        column.refuse_first(
            _own(column, known), f"and the column seems to hold {seems}, not {unit} that have passed. {remedy}."
        )
    return bool(seems)


def refuse_numbered_origin(column: Column, values: Floats, seen: Floats) -> None:
    """Beside times that are dates. `seen` is the date of each patient's first visit, or NaN."""
    if seems := seeming_dates(values, _EARLIEST_BIRTH, np.fmin(seen + _YEAR, today()), latest_first=True):
        column.refuse_first(
            _own(column, ~np.isnan(values)), f"and the column seems to hold {seems}, beside true dates. {_AS_DATES}."
        )


def refuse_distant_ends(visits: Visits, column: Column, values: Floats, silence: Floats) -> bool:
    """In a table of days, a date's number is also a follow-up that one patient could have, but not all."""
    data, known = visits.data, ~np.isnan(silence)
    if (visits.local.time_unit or data.time_unit) != "days" or not known.any():
        return False
    if (silence * DAYS_IN[data.time_unit] < _LONG_SILENCE).any():
        return False
    if not (seems := seeming_dates(values, _EARLIEST_STUDY, today() + _YEAR)):
        return False
    column.refuse_first(
        _own(column, known),
        f"so every follow-up goes on for decades after the last visit. The column seems to hold {seems}. {_AS_DATES}. "
        f"{_TRUST}",
    )
    return True


def refuse_future(column: Column, days: Floats, is_shifted: bool) -> None:
    """Dates are often shifted to hide who the patients are: by up to a year, or all of them by a century."""
    now = today()
    if not (ahead := days > now + 1).any():
        return
    if (far := _apart(days, days > now + _YEAR)).any() and not is_shifted:
        column.refuse(
            far,
            "which is in the future. Correct it or, if it means no date, leave it blank. If the dates were shifted on "
            "purpose, list the column in [data] trusted.",
        )
        return
    at = int(ahead.argmax())
    column.findings.note(
        f"{column.place(at)}: '{column.name}' is {quoted(column.cell(at))}, which is in the future. Such dates "
        f"({ahead.sum():,}) are read as they stand, as if shifted on purpose. Correct any that is only planned."
    )


def refuse_ending_in_the_future(visits: Visits, column: Column, origin: Floats, elapsed: Floats) -> None:
    """For numbers beside origins that are dates, where only some are codes or dates."""
    days = elapsed * DAYS_IN[visits.data.time_unit]
    column.refuse(
        _own(column, _apart(origin + days, origin + days > today() + 10 * _YEAR) & (days <= _LONGEST_LIFE * _YEAR)),
        lambda at: (
            f"which counted from the origin is in {1970 + (origin[at] + days[at]) / _YEAR:.0f}. It may be a date's "
            f"number, a code or another unit. Correct it. {_TRUST}"
        ),
    )


def refuse_beyond_life(visits: Visits, column: Column, elapsed: Floats) -> None:
    """Dates, and numbers far from the others, as a code is. Made-up times often have a tail that reaches so far."""
    years = np.abs(elapsed) * DAYS_IN[visits.data.time_unit] / _YEAR
    if not (beyond := _own(column, years > _LONGEST_LIFE)).any():
        return

    def finding(at: int) -> str:
        return f"which is {years[at]:,.0f} years from the patient's origin: longer than a life."

    within = years[years <= _LONGEST_LIFE]
    if column.holds_dates or 0 < _FAR_FROM_THE_OTHERS * within.max(initial=0) < years[beyond].min():
        column.refuse(beyond, lambda at: f"{finding(at)} Correct it or the origin, or check time_unit. {_TRUST}")
        return
    at = int(beyond.argmax())
    visits.findings.note(
        f"{column.place(at)}: '{column.name}' is {quoted(column.cell(at))}, {finding(at)} Such times "
        f"({beyond.sum():,}) are read as they stand. If the patients are real, check time_unit."
    )


def refuse_impossible_ages(column: Column, values: Floats) -> None:
    """A few values far beyond the others, in a column of ages in years."""
    name = words(column.name)
    if not re.search(r"\bage", name) or re.search(r"month|week|day|hour|agent", name):
        return
    beyond, human = values > _LONGEST_LIFE, values[values <= _LONGEST_LIFE]
    if 0 < beyond.sum() <= len(human) / 2 and np.median(human) >= 18 and values[beyond].min() > 1.4 * human.max():
        column.refuse(
            beyond,
            "an age that nobody reaches. Correct it or, if it is a code for a missing input, list the code in [data] "
            f"missing. {_TRUST}",
        )
