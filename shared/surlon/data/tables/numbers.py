"""Numbers with either decimal mark, with or without grouped thousands."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from surlon.core.spelling import MISSING, narrow, value_key
from surlon.data.tables.table import Table, as_numpy, where

_PLAIN = r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"
_GROUPED = re.compile(r"([+-]?[1-9][0-9]{0,2}([.,' ’])[0-9]{3}(?:\2[0-9]{3})*)(?:(?!\2)[.,]([0-9]+))?")
_EITHER = r"^[<>≤≥= ]*[+−-]?[1-9][0-9]{0,2}%s[0-9]{3}$"
# A mark is surely decimal unless it has one to three digits before it, and exactly three after.
_SURELY_DECIMAL = (
    r"^\s*[+-]?(([0-9]*|[0-9]{1,3}(\%(other)s[0-9]{3})+)\%(mark)s([0-9]{1,2}|[0-9]{4,})"
    r"|(0|[0-9]{4,}|[0-9]{1,3}(\%(other)s[0-9]{3})+)\%(mark)s[0-9]{3})\s*$"
)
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
    values = np.full(len(cells), np.nan)
    unreadable, ambiguous = np.zeros((2, len(cells)), bool)
    recodable = np.ones(len(cells), bool)
    try:
        values[where(pc.is_valid(cells))] = as_numpy(cells.drop_null().cast(pa.float64(), safe=False))
    except pa.ArrowInvalid:
        cells = pc.utf8_trim_whitespace(cells)
        plain = pc.match_substring_regex(cells, _PLAIN)
        values[where(plain)] = as_numpy(pc.replace_substring(cells.filter(plain), ",", ".").cast(pa.float64()))
        odd = pc.invert(plain)
        encoded = cells.filter(odd).dictionary_encode()
        parsed = [
            parse_number(replacements.get(value_key(text), text), limits=limits)
            for text in encoded.dictionary.to_pylist()
        ]
        values[where(odd)] = np.array(parsed, float)[as_numpy(encoded.indices)]
        unreadable[where(odd)] = np.array([number is None for number in parsed], bool)[as_numpy(encoded.indices)]
        recodable[where(odd)] = False
    if column in table.written:
        _settle_lone_marks(table, column, values, ambiguous, decimal)
    written = values.copy()
    for old, new in replacements.items():
        code = float(old) if old.lstrip("+-") == "inf" else parse_number(old)
        if code is not None and (replacement := parse_number(new)) is not None:
            values[recodable & (written == code)] = replacement
    unreadable |= np.isinf(values)
    values[unreadable] = np.nan
    return Numbers(values, unreadable, ambiguous)


def _settle_lone_marks(table: Table, column: str, values: NDArray, ambiguous: NDArray, decimal: str | None) -> None:
    """`1,234` and `1.234` follow the other numbers in their column, then the setting, then the rest of the table."""
    if table.delimiter != ";" and decimal != "," and not table.has_commas:
        return
    cells = pc.utf8_trim_whitespace(table.written[column])
    for mark in ".,":
        either = where(pc.match_substring_regex(cells, _EITHER % re.escape(mark)))
        if not len(either):
            continue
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
            if pc.match_substring(text, mark).true_count
        )
    }
