"""What a spreadsheet does to a column that it takes for dates."""

import re
from collections.abc import Sequence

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


class SpelledDates:
    """The distinct dates of a column, each with the mark that stands between its numbers if its year comes last."""

    def __init__(self, table: Table, column: str) -> None:
        self.table, self.column = table, column
        self.codes, values = date_spellings(table.cells[column])
        matches = [YEAR_LAST.fullmatch(value_key(value)) for value in values]
        self.marks = np.array([match[2] if match else "" for match in matches])
        days = np.fmin(*np.array(list(map(parse_date, values)), float).reshape(-1, 2).T)
        dates = np.nan_to_num(days).astype("M8[D]")
        self.known, self.day = ~np.isnan(days), (dates - dates.astype("M8[M]")).astype(int) + 1
        self.can_swap = (self.day <= 12) & (self.day != dates.astype("M8[M]").astype(int) % 12 + 1)

    def written_with(self, mark: str) -> NDArray[np.bool_]:
        return self.known & (self.marks == mark)

    def cell(self, chosen: NDArray[np.bool_]) -> tuple[str, str]:
        """The place and the text of the first."""
        row = int(np.argmax(chosen[self.codes]))
        return self.table.place(row), str(self.table.cells[self.column][row].as_py())


def half_swapped(dates: SpelledDates, pool: Sequence[SpelledDates]) -> tuple[tuple[str, str], ...] | None:
    """A cell whose day and month seem to have changed places, and one that shows it, there or elsewhere in `pool`.

    A spreadsheet that expects the month first makes a wrong date of 11/01/2016, and leaves 15/01/2016 as text. So one
    spelling has only days after the 12th, and the days up to the 12th are all in another.
    """
    for mark in "/-.":
        text = dates.written_with(mark)
        # Under another slash or dash the two numbers still stand in their first order, and are read in it.
        converted = dates.known & ~text & np.isin(dates.marks, ["", "."])
        swapped = converted & dates.can_swap
        witnesses = [dates] if text.any() else [other for other in pool if other.written_with(mark).any()]
        if not (witnesses and swapped.any()):
            continue
        late = np.concatenate([each.day[each.written_with(mark)] for each in witnesses])
        if np.mean(late <= 12) > _STRAYS:
            continue
        is_swapped = bool(np.mean(dates.day[converted] > 12) <= _STRAYS)
        if text.any():
            is_swapped |= len(late) >= _TOO_MANY_FOR_CHANCE and len(np.unique(late)) >= _DIFFERENT_DAYS
        else:
            # Columns often come from different sources, and dates are rounded to the 1st to hide patients.
            is_typed = any(dates.table.typed.get(dates.column, ()))
            is_swapped &= bool((is_typed or swapped.sum() >= _DIFFERENT_DAYS) and (dates.day[converted] > 1).any())
        if is_swapped:
            witness = max(witnesses, key=lambda each: each.day[each.written_with(mark)].max())
            return dates.cell(swapped), witness.cell(witness.written_with(mark) & (witness.day > 12))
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
