"""Numbers with either decimal mark, with or without grouped thousands."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, narrow, value_key
from surlon.data.tables.table import Table, as_numpy, contains, distinct, where

_PLAIN = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,' ’])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_EITHER = r"^[<>≤≥= ]*[+−-]?[1-9][0-9]{0,2}%s[0-9]{3}$"
# A mark is surely decimal unless it has one to three digits before it, and exactly three after.
_SURELY_DECIMAL = (
    r"^\s*[+-]?(([0-9]*|[0-9]{1,3}(\%(other)s[0-9]{3})+)\%(mark)s([0-9]{1,2}|[0-9]{4,})"
    r"|(0|[0-9]{4,}|[0-9]{1,3}(\%(other)s[0-9]{3})+)\%(mark)s[0-9]{3})\s*$"
)
_TRIED_FIRST = 1000
LIMIT = re.compile(r"[<>≤≥]=? ?")


class Numbers(NamedTuple):
    values: NDArray[np.float64]
    """NaN where missing or unreadable."""
    unreadable: NDArray[np.bool_]
    ambiguous: NDArray[np.bool_]
    """Such as `1,234`, where nothing shows whether that is a little over one, or over a thousand."""


def is_plain_number(text: str) -> bool:
    return bool(re.match(_PLAIN, text))


def parse_number(text: str, *, limits: bool = False) -> float | None:
    """One cell: NaN if it is missing, `None` if it is no number. A lone mark is read as decimal."""
    text = " ".join(narrow(text).split()).replace("−", "-")
    if value_key(text) in MISSING:
        return np.nan
    if limits and (limit := LIMIT.match(text)):
        text = text[limit.end() :]
    if is_plain_number(text):
        return float(text.replace(",", "."))
    if grouped := _GROUPED.fullmatch(text):
        return float(f"{grouped[1].replace(grouped[2], '')}.{grouped[3] or 0}")
    return {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}.get(text.lower())


def read_numbers(
    table: Table, column: str, replacements: Mapping[str, str], decimal: str | None, limits: bool = False
) -> Numbers:
    cells = table.cells[column]
    unreadable, ambiguous = np.zeros((2, len(cells)), bool)
    recodable = np.ones(len(cells), bool)
    try:
        # Arrow words an error for every cell that it cannot read, which takes far longer than reading one.
        cells[:_TRIED_FIRST].cast(pa.float64(), safe=False)
        values = _as_floats(cells)
    except pa.ArrowInvalid:
        codes, spelled = distinct(cells)
        values, unreadable, recodable = (each[codes] for each in _read_text(spelled, replacements, limits))
    if column in table.written:
        _settle_lone_marks(table, column, values, ambiguous, decimal)
    written = values.copy() if replacements else values
    for old, new in replacements.items():
        code = float(old) if old.lstrip("+-") == "inf" else parse_number(old)
        if code is not None and (replacement := parse_number(new)) is not None:
            values[recodable & (written == code)] = replacement
    unreadable |= np.isinf(values)
    values[unreadable] = np.nan
    return Numbers(values, unreadable, ambiguous)


def _as_floats(cells: pa.Array) -> NDArray[np.float64]:
    """A copy, with NaN for a blank."""
    numbers = cells.cast(pa.float64(), safe=False)
    if not numbers.null_count:
        return as_numpy(numbers).copy()
    values = np.full(len(cells), np.nan)
    values[as_numpy(pc.is_valid(numbers))] = as_numpy(numbers.drop_null())
    return values


def _read_text(cells: pa.Array, replacements: Mapping[str, str], limits: bool) -> tuple[NDArray, NDArray, NDArray]:
    """The values; which cells are unreadable; and which are plain numbers, to be recoded by their value."""
    cells, values = pc.utf8_trim_whitespace(cells), np.full(len(cells), np.nan)
    plain, (unreadable, odd) = pc.match_substring_regex(cells, _PLAIN), np.zeros((2, len(cells)), bool)
    values[where(plain)] = as_numpy(pc.replace_substring(cells.filter(plain), ",", ".").cast(pa.float64()))
    odd[where(pc.invert(plain))] = True
    texts = cells.filter(pc.invert(plain)).to_pylist()
    parsed = [parse_number(replacements.get(value_key(text), text), limits=limits) for text in texts]
    values[odd], unreadable[odd] = np.array(parsed, float), [number is None for number in parsed]
    return values, unreadable, ~odd


def _settle_lone_marks(table: Table, column: str, values: NDArray, ambiguous: NDArray, decimal: str | None) -> None:
    """`1,234` and `1.234` follow the other numbers in their column, then the setting, then the rest of the table."""
    if table.delimiter != ";" and decimal != "," and not table.has_commas:
        return
    if not (marks := [mark for mark in ".," if contains(table.written[column], mark)]):
        return
    codes, cells = distinct(table.written[column])
    cells = pc.utf8_trim_whitespace(cells)
    for mark in marks:
        if not len(spellings := where(pc.match_substring_regex(cells, _EITHER % re.escape(mark)))):
            continue
        either = np.isin(codes, spellings)
        shown = _decimal_marks([cells]) or set(decimal or _decimal_marks(table.written.values()))
        settled = shown.pop() if len(shown) == 1 else decimal
        if settled is None:
            ambiguous[either] = mark == "," or bool(shown) or table.delimiter == ";"
        elif settled != mark:
            values[either] = np.round(values[either] * 1000)


def _decimal_marks(texts: Collection[pa.Array]) -> set[str]:
    return {
        mark
        for mark, other in (".,", ",.")
        if any(
            pc.match_substring_regex(text, _SURELY_DECIMAL % {"mark": mark, "other": other}).true_count
            for text in texts
            if contains(text, mark)
        )
    }
