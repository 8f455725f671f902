"""What a spreadsheet does to a column that it takes for dates."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from surlon.core.spelling import value_key
from surlon.data.tables.dates import YEAR_LAST, date_spellings, parse_date
from surlon.data.tables.table import Table, where

_MONTH = "(Jan|Feb|Mar|Mrz|Apr|May|Mai|Jun|Jul|Aug|Sep|Oct|Okt|Nov|Dec|Dez)"
_SHAPES = r"\d\d?(-|\. ){0}(-\d\d)?|{0}[- ]\d\d"
_WAS_A_CODE = re.compile(_SHAPES.format(_MONTH))
_LIKE_IT = re.compile(_SHAPES.format("[A-Z][a-z][a-z]"))
_ISO = r"^[0-9]{4}-[0-9]{2}-[0-9]{2}( [0-9:]+)?$"
_STRAYS = 0.05
_TOO_MANY_FOR_CHANCE, _DIFFERENT_DAYS = 15, 5


def half_swapped(table: Table, column: str) -> tuple[int, int] | None:
    """A row whose day and month seem to have changed places, and a row that shows it.

    A spreadsheet that expects the month first makes a wrong date of 11/01/2016, and leaves 15/01/2016 as text. So one
    spelling has only days after the 12th, and the days up to the 12th are all in another.
    """
    codes, values = date_spellings(table.cells[column])
    matches = [YEAR_LAST.fullmatch(value_key(value)) for value in values]
    if not any(matches):
        return None
    marks = np.array([match[2] if match else "" for match in matches])
    dmy, mdy = np.array(list(map(parse_date, values)), float).T
    known = ~np.isnan(np.fmin(dmy, mdy))
    dates = np.nan_to_num(np.fmin(dmy, mdy)).astype("M8[D]")
    day, month = (dates - dates.astype("M8[M]")).astype(int) + 1, dates.astype("M8[M]").astype(int) % 12 + 1
    for mark in "/-.":
        text = known & (marks == mark)
        # Under another slash or dash the two numbers still stand in their first order, and are read in it.
        converted = known & ~text & np.isin(marks, ["", "."])
        swapped = converted & (day <= 12) & (day != month)
        if not (text.any() and swapped.any()) or np.mean(day[text] <= 12) > _STRAYS:
            continue
        many = text.sum() >= _TOO_MANY_FOR_CHANCE and len(np.unique(day[text])) >= _DIFFERENT_DAYS
        if many or np.mean(day[converted] > 12) <= _STRAYS:
            return int(np.argmax(swapped[codes])), int(np.argmax((text & (day > 12))[codes]))
    return None


def looks_like_a_date(cell: str) -> bool:
    """Such as `3-Jan` or `2024-01-03`, which may have been `1-3`."""
    return bool(_WAS_A_CODE.fullmatch(cell) or re.match(_ISO, cell))


def ids_turned_into_dates(table: Table, column: str) -> NDArray[np.bool_]:
    """The rows whose id a workbook holds as a date, or that is spelled as a spreadsheet shows one."""
    turned, text = np.zeros(len(table), bool), table.text(column)
    if column in table.typed:
        turned |= np.array(table.typed[column], bool) & _flags(pc.match_substring_regex(text, _ISO))
    alike = text.filter(pc.match_substring_regex(text, f"^({_LIKE_IT.pattern})$")).unique().to_pylist()
    # Beside Ber-01, Mar-01 is a patient from Marburg.
    if alike and all(map(_WAS_A_CODE.fullmatch, alike)):
        turned |= _flags(pc.match_substring_regex(text, f"^({_WAS_A_CODE.pattern})$"))
    return turned


def _flags(mask: pa.Array) -> NDArray[np.bool_]:
    flags = np.zeros(len(mask), bool)
    flags[where(mask)] = True
    return flags
