"""Dates in the usual spellings, as days since 1970. The time of day is not used.

A two-digit year is put in 1969 to 2068, as `strptime` puts it, until a cohort's other dates settle its century.
"""

import re
from collections.abc import Callable, Iterable
from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from surlon.core.spelling import MISSING, value_key
from surlon.data.tables.numbers import Numbers
from surlon.data.tables.table import Table, contains, distinct

_TIME_OF_DAY = r"(?i)([T:]|,? +)[0-9]{1,2}:[0-9]{2}.*$"
_MONTHS = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:n]: number for number, name in enumerate(_MONTHS.split(), 1) for n in (3, 4, len(name))}
_YEAR_FIRST = re.compile(r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)|((?:19|20)\d\d)(\d\d)(\d\d)")
YEAR_LAST = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(?P<year>\d{4}|\d\d)")
_DAY_THEN_NAME = re.compile(r"(?P<day>\d\d?)(?:st|nd|rd|th)?[-/. ]*(?P<month>[a-z]+)[-/., ]*(?P<year>\d{4}|\d\d)")
_NAME_THEN_DAY = re.compile(r"(?P<month>[a-z]+)[-/. ]+(?P<day>\d\d?)(?:st|nd|rd|th)?[-/, ]+(?P<year>\d{4}|\d\d)")
_ZEROS = re.compile(r"0{2,4}[-/.]00[-/.]0{2,4}")
_SHORT_NUMBER = r"^-?[0-9]{1,7}([.,][0-9]+)?$"
_EPOCH = date(1970, 1, 1).toordinal()
_SAMPLE = 1000
_ZERO_DATES = {date.min, date(1753, 1, 1), date(1899, 12, 30), date(1899, 12, 31), date(1900, 1, 1), date.max}
_NO_DATE = _ZERO_DATES | {date(year, 1, 1) for year in (1000, 1582, 1601, 1800, 3000, 4000)}
_NO_DATE |= {date(1111, 11, 11), date(1582, 10, 14), date(1840, 12, 31), date(2099, 12, 31), date(2999, 12, 31)}
_NO_DATE |= {date(4712, 12, 31), date(8888, 8, 8)}
"""What databases and spreadsheets write for an empty date."""


def _is_blank(day: date) -> bool:
    return day in _NO_DATE or day.year == date.max.year


def is_blank_even_if_trusted(day: date) -> bool:
    return _is_blank(day) and not 1800 <= day.year <= 2200


def was_blank_in_first_release(day: date) -> bool:
    return day in _ZERO_DATES


def _day_number(is_blank: Callable[[date], bool], year: str, month: str | int, day: str) -> float | None:
    number = int(year)
    if len(year) == 2:
        number += 2000 if number < 69 else 1900
    try:
        found = date(number, int(month), int(day))
    except ValueError:
        return None
    return np.nan if is_blank(found) else found.toordinal() - _EPOCH


def parse_date(text: str, is_blank: Callable[[date], bool] = _is_blank) -> tuple[float | None, float | None]:
    """The date if the day comes first, and if the month does. `None` where that is no date; NaN if it is missing."""
    text = value_key(text)
    if text in MISSING or _ZEROS.fullmatch(text):
        return np.nan, np.nan
    if match := YEAR_LAST.fullmatch(text):
        first, separator, second, year = match.groups()
        day_first = _day_number(is_blank, year, second, first)
        # Nobody writes the month first with dots.
        return day_first, day_first if separator == "." else _day_number(is_blank, year, first, second)
    day = None
    if match := _YEAR_FIRST.fullmatch(text):
        day = _day_number(is_blank, *filter(None, match.groups()))
    elif match := _DAY_THEN_NAME.fullmatch(text) or _NAME_THEN_DAY.fullmatch(text):
        day = _day_number(is_blank, match["year"], _MONTH_NUMBERS.get(match["month"], 0), match["day"])
    return day, day


def _has_short_year(text: str) -> bool:
    text = value_key(text)
    match = YEAR_LAST.fullmatch(text) or _DAY_THEN_NAME.fullmatch(text) or _NAME_THEN_DAY.fullmatch(text)
    return match is not None and len(match["year"]) == 2


def date_spellings(cells: pa.Array) -> tuple[np.ndarray, list[str]]:
    text = cells.cast(pa.string())
    if contains(text, ":"):
        text = pc.replace_substring_regex(text, _TIME_OF_DAY, "")
    codes, values = distinct(text)
    return codes, [value or "" for value in values.to_pylist()]


def _readings(table: Table, column: str) -> tuple[np.ndarray, list[tuple[float | None, float | None]]]:
    codes, values = date_spellings(table.cells[column])
    is_blank = table.blank_dates.get(column, _is_blank)
    return codes, [parse_date(value, is_blank) for value in values]


def short_years(table: Table, column: str) -> np.ndarray:
    """Which rows write the year with two digits."""
    codes, values = date_spellings(table.cells[column])
    return np.array(list(map(_has_short_year, values)), bool)[codes]


def holds_dates(table: Table, column: str) -> bool:
    """Whether most of a column's first values are dates."""
    sample = table.cells[column].drop_null()[:_SAMPLE].cast(pa.string())
    if not pc.match_substring_regex(sample, _SHORT_NUMBER).false_count:
        return False
    _, values = date_spellings(sample)
    readings = [parse_date(value) for value in values if value_key(value) not in MISSING]
    return 2 * sum(reading != (None, None) for reading in readings) > len(readings)


def date_order_shown(table: Table, columns: Iterable[str]) -> str | None:
    """`dmy` or `mdy`, if some date in these columns can only be read that way and none only the other way."""
    readings = [reading for column in columns for reading in _readings(table, column)[1]]
    orders = {"dmy" if mdy is None else "mdy" for dmy, mdy in readings if (dmy is None) != (mdy is None)}
    return orders.pop() if len(orders) == 1 else None


def read_dates(table: Table, column: str, order: str | None) -> Numbers:
    codes, readings = _readings(table, column)
    first, last = {"dmy": (0, 1), "mdy": (1, 2), None: (0, 2)}[order]
    unreadable = np.array([all(day is None for day in reading[first:last]) for reading in readings], bool)
    dmy, mdy = np.array(readings, float).reshape(-1, 2).T
    days = {"dmy": dmy, "mdy": mdy, None: np.fmin(dmy, mdy)}[order]
    ambiguous = (np.abs(dmy - mdy) > 0) & (order is None)
    return Numbers(days[codes], unreadable[codes], ambiguous[codes])
