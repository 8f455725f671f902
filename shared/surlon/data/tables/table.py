"""A table whose cells are still as they were written, and which knows where each row came from."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from surlon.core.errors import UserError
from surlon.core.spelling import column_key, listed, tidy

MAX_FILE_BYTES = 2**32
MAX_UNPACKED_BYTES = 2**31
MAX_ROWS = 20_000_000
MAX_CELLS = 500_000_000
HEADER_SEARCH_ROWS = 50
_FIRST_CELLS = 1000


@dataclass(eq=False)
class Table:
    name: str
    header: list[str]
    """Every column of the file, read or not."""
    cells: dict[str, pa.Array]
    """The columns that were asked for and found, by the name asked for: text, or numbers if the file has types."""
    rows: NDArray[np.int64]
    """Each row's number as a spreadsheet or an editor shows it."""
    folder: Path = field(default_factory=Path)
    """What scan paths are relative to."""
    files: Sequence[str] | None = None
    """Each row's file, if the table was put together from several."""
    delimiter: str | None = None
    typed: Mapping[str, Sequence[bool]] = field(default_factory=dict)
    """Which cells a workbook or a data frame did not hold as text. Nobody chose their decimal mark."""
    titles: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """If a wide table was read as visits: for each column that was put together, each cell's column in the file."""
    aliases: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """For a column with value labels, by `value_key`: the code of a label in `cells`, or the label of a code."""
    unlisted: Mapping[int, str] = field(default_factory=dict)
    """For a row that stands in no file, as a BIDS session may: why its cells are blank, and the remedy."""
    blank_dates: Mapping[str, Callable[[date], bool]] = field(default_factory=dict)
    """For a column in which fewer dates than usual stand for none: which do."""

    def __len__(self) -> int:
        return len(self.rows)

    def place(self, row: int) -> str:
        file = self.files[row] if self.files else self.name
        return f"{file}, row {self.rows[row]}" if self.rows[row] >= 0 else file

    @cached_property
    def written(self) -> dict[str, pa.Array]:
        """The columns of text, without their typed cells."""
        return {
            column: pc.if_else(self.typed[column], None, values) if any(self.typed.get(column, ())) else values
            for column, values in self.cells.items()
            if pa.types.is_string(values.type)
        }

    @cached_property
    def has_commas(self) -> bool:
        return any(contains(values, ",") for values in self.written.values())

    def text(self, column: str) -> pa.Array:
        return self.cells[column].cast(pa.string())

    def spellings(self, column: str) -> tuple[NDArray[np.int64], list[str]]:
        """Each row's position in a list of the column's distinct values, which is all that Python has to look at."""
        codes, values = distinct(self.text(column))
        return codes.astype(np.int64), [value or "" for value in values.to_pylist()]


def as_numpy(values: pa.Array) -> NDArray[Any]:
    """An array without nulls. `to_numpy` would import pandas, which takes longer than reading most tables."""
    if pa.types.is_boolean(values.type):
        return as_numpy(values.cast(pa.uint8())).astype(bool)
    return np.from_dlpack(values)


def contains(text: pa.Array, mark: str) -> bool:
    """Whether any cell has this ASCII character. Most columns are cleared by one look at all of their bytes."""
    content = text.buffers()[2]
    if content is None or not (np.frombuffer(content, np.uint8) == ord(mark)).any():
        return False
    return bool(pc.match_substring(text[:_FIRST_CELLS], mark).true_count or pc.match_substring(text, mark).true_count)


def distinct(cells: pa.Array) -> tuple[NDArray[np.int32], pa.Array]:
    """Each cell's position among the different ones, of which a blank is one."""
    encoded = pc.dictionary_encode(cells, null_encoding="encode")
    return as_numpy(encoded.indices), encoded.dictionary


def where(mask: pa.Array) -> NDArray[np.int64]:
    """The positions at which `mask` is true. Null counts as false."""
    return as_numpy(pc.indices_nonzero(mask)).astype(np.int64)


def most_rows(columns: int) -> int:
    return min(MAX_ROWS, MAX_CELLS // max(columns, 1))


def refuse_oversized(name: str, rows: int, columns: int) -> None:
    if rows > most_rows(columns):
        raise UserError(
            f"{name} has {rows:,} rows of {columns:,} columns, past the limit of {MAX_ROWS:,} rows or "
            f"{MAX_CELLS:,} cells. Export only the study's patients and columns."
        )


def locate_columns(name: str, header: Sequence[str], wanted: Iterable[str] | None) -> dict[str, int]:
    """The position of each wanted column that the header has. `None` wants every named column."""
    positions: dict[str, list[int]] = {}
    for position, title in enumerate(header):
        positions.setdefault(column_key(title), []).append(position)
    found = {}
    for column in filter(None, map(tidy, header)) if wanted is None else wanted:
        alike = positions.get(column_key(column), [])
        matches = [position for position in alike if tidy(header[position]) == column] or alike
        if len(matches) == 1:
            found[column] = matches[0]
        elif matches and wanted is not None:
            titles = listed(header[position] for position in matches)
            raise UserError(f"{name} has more than one column '{column}' ({titles}). Rename or remove all but one.")
    return found


def header_score(row: Sequence[str], wanted: Iterable[str] | None) -> tuple[int, int]:
    """The header is the first row with the most wanted columns, and then the most distinct words."""
    words = {column_key(cell) for cell in row if any(map(str.isalpha, cell))}
    return len(words.intersection(map(column_key, wanted or ()))), len(words)


def _filled(columns: Iterable[pa.Array]) -> pa.Array | None:
    """Which rows have anything in these columns; `None` if all do."""
    filled = None
    for values in columns:
        here = pc.is_valid(values)
        if values.type in (pa.string(), pa.large_string()):
            here = pc.and_kleene(here, pc.binary_length(pc.utf8_trim_whitespace(values)).cast(pa.bool_()))
        filled = here if filled is None else pc.or_(filled, here)
        if filled.false_count == 0:
            return None
    return filled


def without_empty_rows(
    cells: Mapping[str, pa.Array], rows: NDArray[np.int64], every_column: Callable[[], Iterable[pa.Array]]
) -> tuple[dict[str, pa.Array], NDArray[np.int64]]:
    """A row with something in any other column is not empty: it may be a patient of whom nothing is known."""
    if _filled(cells.values()) is None or (filled := _filled(every_column())) is None:
        return dict(cells), rows
    return {column: values.filter(filled) for column, values in cells.items()}, rows[where(filled)]
